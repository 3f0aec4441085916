"""Gemini CLI's references, and the rules in its settings."""

import pytest

from paddock_agent.harnesses.importing.entries import read_entry
from tests.support.daemon import allow, deny
from tests.support.harness_files import body, write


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
    assert read(entry, file, mcp={"allowed": ["s"]}).definition.enabled
    assert read(entry, file, mcp={"allowed": []}).definition.enabled
    assert not read(entry, file, mcp={"allowed": ["S"]}).definition.enabled
    assert not read(entry, file, mcp={"allowed": ["other"]}).definition.enabled
    assert not read(entry, file, mcp={"excluded": ["s"]}).definition.enabled
    (home / ".gemini/mcp-server-enablement.json").write_text('{"s": {"enabled": false}}')
    assert not read(entry, file).definition.enabled


@pytest.mark.parametrize(
    ("server", "full_name"),
    [("acme.db", "mcp_acme.db_rm"), ("mcp_git", "mcp_git_rm"), ("My DB", "mcp_My_DB_rm")],
)
def test_a_tools_full_name_is_formed_as_gemini_forms_it(source_of, server, full_name):
    content = {"mcpServers": {server: {"command": "x"}}, "tools": {"exclude": [full_name]}}
    source = source_of(content, "home/.gemini/settings.json")
    assert body(read_entry(source, server, "s"))["toolPolicy"] == deny("rm")


def test_a_projects_server_obeys_the_users_settings_and_policies(read, tmp_path):
    user = tmp_path / "moved/.gemini"
    write(user / "settings.json", {"tools": {"exclude": ["a"]}})
    write(user / ".env", "FROM_FILE=v4lue")
    rules = [
        'mcpName = "s", toolName = ["b", "c"], decision = "deny", priority = 5',
        'toolName = "mcp_s_c", decision = "ask_user", priority = 6',
        'mcpName = "other", toolName = "*", decision = "deny", priority = 7',
        'toolName = "mcp_s_d", argsPattern = "x", decision = "deny", priority = 8',
    ]
    write(user / "policies/mine.toml", f"rule = [{', '.join(f'{{{rule}}}' for rule in rules)}]")
    entry = {"command": "x", "env": {"V": "$FROM_FILE"}}
    found = read(entry, "app/.gemini/settings.json", environ={"GEMINI_CLI_HOME": str(user.parent)})
    assert body(found)["toolPolicy"] == deny("a", "b")
    assert found.definition.material.env == {"V": "v4lue"}
