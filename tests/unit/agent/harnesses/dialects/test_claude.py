"""Claude Code's projects, and the rules in its settings."""

import json

import pytest

from paddock_agent.harnesses.importing.entries import read_entry
from tests.support.daemon import ALL_TOOLS, allow, deny
from tests.support.harness_files import URL, body


@pytest.mark.parametrize(
    ("denied", "policy"),
    [
        (["mcp__s__a", "mcp__other__b", "Bash(rm *)"], deny("a")),
        (["mcp__s"], allow()),
        (["mcp__s__*"], allow()),
        (["mcp__*"], allow()),
        (["mcp__s2"], ALL_TOOLS),
    ],
)
@pytest.mark.parametrize("folder", ["home", "app"])
def test_claude_denies_tools_in_its_settings(read, tmp_path, folder, denied, policy):
    path = tmp_path / folder / ".claude/settings.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"permissions": {"deny": denied}}))
    assert body(read({"command": "x"}, "app/.mcp.json"))["toolPolicy"] == policy


def test_claude_has_servers_for_each_project(source_of, tmp_path):
    projects = {
        str(tmp_path): {"mcpServers": {"here": {"url": URL}}, "disabledMcpServers": ["user"]},
        "/srv/app": {"mcpServers": {"there": {"url": URL}}},
    }
    content = {"mcpServers": {"user": {"url": URL}}, "projects": projects}
    source = source_of(content, "home/.claude.json")
    assert list(source.entries) == ["user", "here"]
    assert not read_entry(source, "user", "user").definition.enabled
    assert source.notes == ["not imported: there of another project; give --project /srv/app"]

    shared = source_of({"mcpServers": {"user": {"url": URL}}}, ".mcp.json")
    assert not read_entry(shared, "user", "user").definition.enabled
