"""Folders and servers of different users."""

import json
import os
import subprocess

import pytest

from paddock_protocol.advice import advice
from tests.support.checkouts import new_checkout, new_worktree
from tests.support.harness import refusal_of, text_of
from tests.support.resident import ask, change
from tests.support.users import AGENT, HARNESS_GID, PYTHON, SERVER, needs_root, open_sandbox

pytestmark = needs_root

KEY = "sk-4f9a8b7c6d5e4f3a2b1c"
CLIENT = """
import json, os, socket, sys
_, path, server, cwd, params = sys.argv
found = os.stat(cwd)
hello = {"version": 1, "server": server, "cwd": cwd, "inode": [found.st_dev, found.st_ino]}
call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": json.loads(params)}
connection = socket.socket(socket.AF_UNIX)
connection.connect(path)
connection.sendall(f"{json.dumps(hello)}\\n{json.dumps(call)}\\n".encode())
replies = connection.makefile()
replies.readline()
print(replies.readline())
"""


@pytest.fixture(scope="module")
def sandbox():
    with open_sandbox() as sandbox:
        new_worktree(new_checkout(sandbox.agent_home / "app"), sandbox.agent_home / "feature")
        subprocess.run(["chown", "-R", str(AGENT.uid), sandbox.agent_home], check=True)
        for name in ("shown", "private"):
            (sandbox.root / name / "project").mkdir(parents=True)
        yield sandbox


@pytest.fixture(scope="module")
def daemon(sandbox):
    script = f'mount --bind {sandbox.root}/private {sandbox.root}/shown && exec "$@"'
    with sandbox.daemon(launcher=["sh", "-c", script, "sh"]) as daemon:
        daemon.add("plain", **sandbox.server("resident"))
        daemon.add("keyed", **sandbox.server("resident", key=KEY))
        yield daemon


def call_as(user, daemon, server, cwd, params=None):
    socket, params = daemon.runtime_dir / "mcp.sock", json.dumps(params or {"name": "where"})
    command = [PYTHON, "-c", CLIENT, socket, server, cwd, params]
    ids = {"user": user.uid, "group": user.uid, "extra_groups": [HARNESS_GID]}
    return json.loads(subprocess.check_output(command, cwd="/", **ids))


def folder_for(*args):
    return json.loads(text_of(call_as(*args)))["cwd"]


def test_only_a_server_of_the_bridges_own_user_follows(daemon, sandbox):
    app = sandbox.agent_home / "app"
    assert folder_for(AGENT, daemon, "plain", app) == str(app)
    assert ask(daemon.harness("plain", "http", cwd=app))["cwd"] == str(app)
    assert folder_for(SERVER, daemon, "plain", sandbox.server_home) == str(sandbox.workspace)
    assert folder_for(AGENT, daemon, "keyed", app).startswith(str(sandbox.homes))
    assert ask(daemon.harness("keyed", "http", cwd=app))["cwd"].startswith(str(sandbox.homes))


def test_a_worktree_in_the_agents_closed_home_is_recognized(daemon, sandbox):
    server = daemon.add("own", **sandbox.server("resident", key=KEY))
    change(daemon, server, settings={"project": str(sandbox.agent_home / "app")})
    assert folder_for(AGENT, daemon, "own", sandbox.agent_home / "feature")
    assert refusal_of(call_as(AGENT, daemon, "own", sandbox.workspace)) == "mcp_unavailable"


def test_a_folder_is_resolved_with_the_rights_of_the_servers_user(daemon, sandbox):
    """This daemon can read every folder, and must not tell the agent where a link there leads."""
    os.symlink(sandbox.workspace, link := sandbox.server_home / "link")
    answer = daemon.harness("plain", "http", "2026-07-28", cwd=link, greet=False).call("where")
    assert refusal_of(answer) == "mcp_unavailable"
    assert str(sandbox.workspace) not in answer["error"]["message"]


def test_a_folder_that_the_daemon_sees_differently_is_refused(daemon, sandbox):
    answer = call_as(AGENT, daemon, "plain", sandbox.root / "shown/project")
    assert refusal_of(answer) == "mcp_unavailable"
    assert "private /tmp" in answer["error"]["message"]


def test_gits_refusal_of_the_agents_repository_is_explained(daemon, sandbox):
    sandbox.as_agent("git init --quiet repository")
    daemon.add("committer", **sandbox.server("resident", key=KEY))
    git = {"name": "git", "arguments": {"repository": str(sandbox.workspace / "repository")}}
    gits, ours = call_as(AGENT, daemon, "committer", "/", git)["result"]["content"]
    assert "dubious ownership" in gits["text"]
    assert advice("use_keyless_server", "operator") in ours["text"]
