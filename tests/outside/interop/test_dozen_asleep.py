"""A real harness starts with a dozen published servers, has all their tools, and wakes none."""

import shutil

import pytest

from tests.support.daemon import BIN, Daemon
from tests.support.node import node_bin, npm_install
from tests.support.real_harnesses import converse
from tests.support.users import needs_root

pytestmark = [needs_root, pytest.mark.timeout(900)]

# Each package, with its program and that program's arguments.
FROM_NPM = {
    "@modelcontextprotocol/server-everything@2026.8.31": "mcp-server-everything",
    "@modelcontextprotocol/server-filesystem@2026.8.31": "mcp-server-filesystem .",
    "@modelcontextprotocol/server-github@2025.4.8": "mcp-server-github",
    "@modelcontextprotocol/server-memory@2026.8.31": "mcp-server-memory",
    # It has no database here, so it fails to list its resources.
    "@modelcontextprotocol/server-postgres@0.6.2": "mcp-server-postgres postgres://127.0.0.1:9/db",
    "@modelcontextprotocol/server-sequential-thinking@2026.8.31": "mcp-server-sequential-thinking",
    "@notionhq/notion-mcp-server@2.5.2": "notion-mcp-server",
    "@playwright/mcp@0.0.88": "playwright-mcp",
    "@upstash/context7-mcp@4.7.1": "context7-mcp",
    "chrome-devtools-mcp@1.17.0": "chrome-devtools-mcp",
    "tavily-mcp@0.2.22": "tavily-mcp",
}
FROM_PYPI = ("mcp-server-git", "mcp-server-time")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "project").mkdir()
    return home


@pytest.fixture(scope="module")
def all_tools(daemon, home):
    """Adds and checks each, as `paddock add` would."""
    programs = npm_install(*FROM_NPM) / ".bin"
    commands = [(programs, *each.split()) for each in FROM_NPM.values()]
    tools = set()
    for folder, program, *args in (*commands, *((BIN, each) for each in FROM_PYPI)):
        name = program.replace("mcp", "").replace("server", "").strip("-")
        check = daemon.check(daemon.add(name, command=str(folder / program), args=args))
        assert check["status"] == "connected", check
        tools |= {f"mcp_{name}_{tool['name']}" for tool in check["tools"]}
    return tools


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, home):
    """These servers have hosts of their own, so they get loopback alone, and no variables."""
    isolated = [shutil.which("unshare"), "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]
    variables = ["env", "-i", f"HOME={home}", f"PATH={node_bin()}:/usr/bin:/bin"]
    flags = "--workdir", home / "project", "--connect-timeout", 120
    folder = tmp_path_factory.mktemp("daemon")
    with Daemon(folder, *flags, launcher=[*isolated, *variables]) as daemon:
        yield daemon


def running(daemon):
    return [server["name"] for server in daemon.status()["servers"] if server["state"] != "idle"]


@pytest.mark.parametrize("name", ["claude", "gemini"])
def test_the_first_turn_has_every_tool_and_no_server_starts(daemon, all_tools, home, name):
    registered = daemon.cli("harness", name, env={"HOME": str(home)})
    assert registered.returncode == 0, registered.stderr
    daemon.stop()
    daemon.start()

    tools, _ = converse(name, home, [])

    assert running(daemon) == []
    assert all_tools - {tool.replace("__", "_") for tool in tools} == set()
