"""Finding a file's entries, and its project."""

import pytest

from paddock_agent.harnesses.importing.entries import read_entry
from tests.support.daemon import definition
from tests.support.harness_files import body


@pytest.mark.parametrize(
    "content",
    [
        '// VS Code\n{"servers": {"s": {"command": "x",},}, "inputs": []}',
        '{"mcp": {"servers": {"s": {"command": "x"}}}}',
        '{"mcp": {"s": {"command": ["x"]}}}',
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
    assert (candidate.definition.args, candidate.notes) == ([f"{project}/a"], [])
    assert read({"command": "./x"}, file).settings.cwd == str(project)
    assert read({"command": "x", "cwd": "sub"}, file).settings.cwd == f"{project}/sub"
    assert read({"command": "x", "cwd": "~/sub"}, file).settings.cwd == f"{home}/sub"
