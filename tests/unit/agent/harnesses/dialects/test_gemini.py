"""Gemini CLI's references, and the rules in its settings."""

from tests.support.daemon import allow, deny
from tests.support.harness_files import body


def test_a_bare_reference_is_one_to_gemini_alone(read):
    entry = {"command": "x", "env": {"V": "$TOKEN"}}
    assert read(entry, ".gemini/settings.json").definition.material.env == {"V": "s3cret"}
    assert read(entry).definition.material.env == {"V": "$TOKEN"}
    assert "kept as text" in read(entry).notes[0]


def test_gemini_restricts_outside_the_entry(read, home):
    entry, file = {"command": "x"}, "home/.gemini/settings.json"
    excluded = {"exclude": ["a", "mcp_s_b", "mcp_other_c", "run_shell_command(rm)"]}
    assert body(read(entry, file, tools=excluded))["toolPolicy"] == deny("a", "b")
    assert body(read(entry, file, tools={"exclude": ["mcp_s_*"]}))["toolPolicy"] == allow()
    assert read(entry, file, mcp={"allowed": ["S"]}).definition.enabled
    assert not read(entry, file, mcp={"allowed": ["other"]}).definition.enabled
    assert not read(entry, file, mcp={"excluded": ["s"]}).definition.enabled
    (home / ".gemini/mcp-server-enablement.json").write_text('{"s": {"enabled": false}}')
    assert not read(entry, file).definition.enabled
