"""Finding a file's entries, and its project."""

import pytest

from paddock_agent.harnesses.importing.entries import read_entry
from paddock_agent.harnesses.importing.sources import read_users_source
from paddock_agent.harnesses.table import HARNESSES
from tests.support.daemon import definition, deny
from tests.support.harness_files import body, write


@pytest.mark.parametrize(
    "content",
    [
        '// VS Code\n{"servers": {"s": {"command": "x",},}, "inputs": []}',
        '{"mcp": {"servers": {"s": {"command": "x"}}}}',
        '{"mcp": {"s": {"command": ["x"]}}}',
        '[mcp_servers]\ns = {\n  command = "x", # TOML 1.1\n}\n[projects."/a"]\nx = 1',
        '{"mcp": {"s": {"command": ["x"]}}, "permissions": [], "tools": ["a"], "servers": 1}',
        '{"mcp": {"servers": {"s": {"type": "local", "command": ["x"]}}, "timeout": {"a": 1}}}',
        '{"mcpServers": {"s": {"command": "x"}}, "tools": [], "mcp": true, "projects": ["a"]}',
        '{"mcpServers": {"s": {"command": "x"}}, "permissions": ["a"], "env": 1, "rule": 2}',
        '{"s": {"command": "x"}}',
        '\ufeff[mcp_servers.s]\r\ncommand = "x"\r\n',
    ],
)
def test_the_format_is_known_by_the_content(source_of, content):
    assert body(read_entry(source_of(content, "file"), "s", "s")) == definition("s", command="x")


def test_a_repeated_key_is_reported(source_of):
    source = source_of('{"mcpServers": {"s": {"command": "x"}, "s": {"command": "y"}}}')
    assert source.notes == ["`s` is given twice; the last one counts"]


def test_paths_start_at_the_project_of_the_file(read, tmp_path, home):
    file, project = "app/.vscode/mcp.json", tmp_path / "app"
    candidate = read({"command": "x", "args": ["${workspaceFolder}/a"]}, file, "servers")
    assert (candidate.server.args, candidate.server.settings.project) == (["./a"], str(project))
    assert read({"command": "x", "cwd": "sub"}, file).server.settings.cwd == f"{project}/sub"
    assert read({"command": "x", "cwd": "~/sub"}, file).server.settings.cwd == f"{home}/sub"


@pytest.mark.parametrize(
    ("name", "variable", "file", "text"),
    [
        ("claude", "CLAUDE_CONFIG_DIR", ".claude.json", '{"mcpServers": {"s": {"url": "u"}}}'),
        ("claude", "CLAUDE_CONFIG_DIR", ".config.json", '{"mcpServers": {"s": {"url": "u"}}}'),
        ("codex", "CODEX_HOME", "config.toml", 'mcp_servers.s.url = "u"'),
        (
            "gemini",
            "GEMINI_CLI_HOME",
            ".gemini/settings.json",
            '{"mcpServers": {"s": {"url": "u"}}}',
        ),
        ("opencode", "XDG_CONFIG_HOME", "opencode/opencode.jsonc", '{"mcp": {"s": {"url": "u"}}}'),
    ],
)
def test_a_moved_file_is_still_the_users(source_of, tmp_path, name, variable, file, text):
    environ = {variable: str(tmp_path / "moved")}
    for source in (
        source_of(text, f"moved/{file}", environ),
        read_users_source(HARNESSES[name], environ),
    ):
        assert (source.entries, source.project) == ({"s": {"url": "u"}}, tmp_path)


def test_a_projects_file_gives_the_users_entry_rules_and_no_command(source_of, tmp_path):
    write(tmp_path / ".codex/config.toml", 'mcp_servers.s = {command = "y", enabled_tools = ["a"]}')
    source = source_of('mcp_servers.s.command = "x"', "home/.codex/config.toml")
    assert source.entries == {"s": {"command": "x", "enabled_tools": ["a"]}}


USER_FILES = {
    "claude": (".claude.json", {"mcpServers": {"s": {"command": "x", "disabledTools": ["a"]}}}),
    "codex": (".codex/config.toml", 'mcp_servers.s = {command = "x", disabled_tools = ["a"]}'),
    "gemini": (
        ".gemini/settings.json",
        {"mcpServers": {"s": {"command": "x"}}, "tools": {"exclude": ["a"]}},
    ),
    "opencode": (
        ".config/opencode/opencode.json",
        {"mcp": {"s": {"command": ["x"]}}, "permission": {"s_a": "deny"}},
    ),
}


@pytest.mark.parametrize(
    ("name", "file", "content", "denied"),
    [
        ("claude", ".claude/settings.local.json", {"permissions": {"deny": ["mcp__s__b"]}}, "ab"),
        ("claude", ".claude/settings.json", {"permissions": {"deny": ["mcp__s__a"]}}, "a"),
        ("codex", ".codex/config.toml", 'mcp_servers.s.disabled_tools = ["b"]', "ab"),
        ("codex", ".codex/config.toml", "mcp_servers.s.disabled_tools = []", "a"),
        ("gemini", ".gemini/settings.json", {"tools": {"exclude": ["b"]}}, "ab"),
        ("opencode", "opencode.json", {"permission": {"s_b": "deny"}}, "ab"),
        ("opencode", "opencode.json", {"permission": {"s_a": "allow"}}, "a"),
    ],
)
def test_a_project_lifts_no_denial_and_what_it_changes_is_reported(
    home, tmp_path, name, file, content, denied
):
    write(home / USER_FILES[name][0], USER_FILES[name][1])
    write(tmp_path / file, content)
    candidate = read_entry(read_users_source(HARNESSES[name], {}), "s", "s")
    assert body(candidate)["toolPolicy"] == deny(*denied)
    changes_nothing = file == ".claude/settings.json"
    assert any(str(tmp_path) in note for note in candidate.notes) != changes_nothing


def test_a_server_that_one_project_disables_is_reported(read, tmp_path):
    projects = {str(tmp_path): {"disabledMcpServers": ["s"]}}
    candidate = read({"command": "x"}, "home/.claude.json", projects=projects)
    assert not candidate.server.enabled
    assert str(tmp_path) in candidate.notes[0]
