"""Each real harness, in a checkout and in its worktrees, with published servers."""

import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tomlkit

from tests.support.checkouts import git, new_checkout, new_worktree
from tests.support.daemon import BIN, SERVERS
from tests.support.harness_files import write
from tests.support.published import npm_server
from tests.support.real_harnesses import HARNESSES, converse

pytestmark = pytest.mark.timeout(900)

OWN = {"command": sys.executable, "args": ["./server.py"]}
WHERE = ["where", {}]


def plan(name, folder):
    # Gemini CLI has a write_file of its own.
    return [
        [
            "files_write_file" if name == "gemini" else "write_file",
            {"path": "note.txt", "content": f"from {folder}"},
        ],
        ["read_text_file", {"path": "note.txt"}],
        ["list_allowed_directories", {}],
        ["git_add", {"repo_path": ".", "files": ["note.txt"]}],
        ["git_commit", {"repo_path": ".", "message": f"Work in {folder}"}],
        ["git_status", {"repo_path": "."}],
    ]


def comparable(results, folder):
    """Without the folder, its branch, commit hashes and the time that Codex reports."""
    varying = rf"\b({folder}|main|[0-9a-f]{{40}})\b|Wall time: [0-9.]+"
    return [re.sub(varying, "*", result) for result in results]


def register(name, home, servers):
    if name == "codex":
        # Otherwise Codex begins without a server that is slow to start.
        required = {n: {**server, "required": True} for n, server in servers.items()}
        write(home / ".codex/config.toml", tomlkit.dumps({"mcp_servers": required}))
    elif name == "opencode":
        local = {
            n: {"type": "local", "command": [s["command"], *s["args"]]} for n, s in servers.items()
        }
        write(home / ".config/opencode/opencode.json", {"mcp": local})
    else:
        file = {"claude": ".claude.json", "gemini": ".gemini/settings.json"}[name]
        write(home / file, {"mcpServers": servers})


@pytest.fixture
def home(scratch):
    home = scratch / "home"
    write(home / "app/.gitignore", ".gemini\n")
    shutil.copy(SERVERS / "resident.py", home / "app/server.py")
    app = new_checkout(home / "app")
    git(app, "config", "user.name", "Test")
    git(app, "config", "user.email", "test@localhost")
    for folder in ("direct", "feature", "third"):
        new_worktree(app, home / folder)
    shutil.copy(SERVERS / "resident.py", new_checkout(home / "unrelated") / "server.py")
    return home


@pytest.mark.parametrize("name", HARNESSES)
def test_each_session_works_in_its_own_worktree(start_daemon, home, name):
    daemon = start_daemon(env={"HOME": str(home)})
    git_server = {"command": str(BIN / "mcp-server-git"), "args": []}
    register(name, home, {"files": npm_server("filesystem", "."), "git": git_server})
    _, direct = converse(name, home, plan(name, "direct"), folder="direct")

    def paddock(*args):
        ran = daemon.cli(*args, env={"HOME": str(home)}, cwd=home / "app")
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    def starts():
        return sorted(event["server"] for event in daemon.events("process.started"))

    paddock("import", name)
    paddock("import", write(home / "app/.mcp.json", {"mcpServers": {"own": OWN}}))
    (home / "app/.mcp.json").unlink()
    paddock("harness", name, "--replace")
    if name == "codex":
        entries = tomlkit.loads((home / ".codex/config.toml").read_text()).unwrap()["mcp_servers"]
        register(name, home, entries)

    with ThreadPoolExecutor() as pool:
        sessions = {
            folder: pool.submit(converse, name, home, [*plan(name, folder), WHERE], folder=folder)
            for folder in ("app", "feature")
        }
    for folder, session in sessions.items():
        *results, where = session.result()[1]
        assert comparable(results, folder) == comparable(direct, "direct")
        assert str(home / folder) in where
        assert git(home / folder, "log", "--format=%s") == f"Work in {folder}\nFirst\n"
        assert git(home / folder, "show", "HEAD:note.txt") == f"from {folder}"
        events = json.loads(paddock("events", "--json", "--project", home / folder))
        (harness,) = {event["caller"]["parentPid"] for event in events}
        assert json.loads(paddock("events", "--json", "--parent-pid", harness)) == events
        assert [event["server"] for event in events] == ["files"] * 3 + ["git"] * 3 + ["own"]
    both = sorted(["files", "git", "own"] * 2)
    assert starts() == both

    # Another session in a folder uses its process. A third worktree and another project start none.
    _, (again,) = converse(name, home, [WHERE], folder="feature")
    assert re.findall(r"pid\W+(\d+)", again) == re.findall(r"pid\W+(\d+)", where) != []
    for folder, has_own in ("third", True), ("unrelated", False):
        tools, _ = converse(name, home, [], folder=folder)
        assert any(tool.endswith("git_status") for tool in tools)
        assert any(tool.endswith("where") for tool in tools) == has_own
    assert starts() == both


def test_claude_codes_roots_reach_a_process_of_its_own(start_daemon, home):
    daemon = start_daemon()
    server = daemon.add("files", **npm_server("filesystem"))
    daemon.put_settings(server, isolation="session", cwd="/")
    assert daemon.cli("harness", "claude", env={"HOME": str(home)}, cwd=home).returncode == 0
    _, (allowed,) = converse("claude", home, [["list_allowed_directories", {}]], folder="feature")
    assert str(home / "feature") in allowed
