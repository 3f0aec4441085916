"""The features that change something, and so need preparing before each use.

Each is a generator. It prepares a use and yields its `Feature`. When it is resumed, it checks the
effect of that use and prepares the next. Only the use is timed.
"""

import itertools
import secrets
from contextlib import closing, contextmanager

from benchmarks.features import Feature
from benchmarks.usage import ECHO
from benchmarks.workload import MAIN
from tests.support.daemon import data, definition
from tests.support.governing import approvals
from tests.support.harness import text_of
from tests.support.harness_files import write
from tests.support.oauth_provider import ProtectedServer, Provider, callback_of, consent
from tests.support.terminal import environment
from tests.support.waiting import eventually

PACKAGE = "notes-server"
_LAUNCH = {"command": "uvx", "args": [PACKAGE]}


def add(daemon, client, size):
    body = definition("added", **_LAUNCH)
    arguments = {key.replace("toolPolicy", "tool_policy"): value for key, value in body.items()}
    while True:
        yield Feature(
            "Add a server",
            "added",
            f"add added -- uvx {PACKAGE}",
            api=("create_server", {"definition": body}),
            tool=("management", "create_server", arguments),
        )
        client.delete_server("added")


def edit(daemon, client, size):
    for level in map(str, itertools.count()):
        _start(daemon, "server-0")
        patch = {"settings": {"env": {"LEVEL": level}}}
        yield Feature(
            "Change a running server",
            "server-0",
            f"edit server-0 --set LEVEL={level}",
            api=("patch_config", {"server_id": "server-0", "patch": patch}),
        )
        assert client.get_config("server-0").settings.env == {"LEVEL": level}


def remove(daemon, client, size):
    while True:
        daemon.add("doomed", command=ECHO[0], args=ECHO[1:])
        _start(daemon, "doomed")
        yield Feature(
            "Remove a running server",
            "",
            "remove doomed",
            api=("delete_server", {"server_id": "doomed"}),
            tool=("management", "delete_server", {"server": "doomed"}),
        )
        assert daemon.api.get("mcp-servers/doomed").status_code == 404


def rotate(daemon, client, size):
    while True:
        before, key = _start(daemon, "server-1"), secrets.token_urlsafe(30)
        yield Feature(
            "Rotate its key",
            "",
            f"rotate server-1 --env TOKEN=file:{write(daemon.home / 'key', key)}",
            api=(
                "rotate_credentials",
                {"server_id": "server-1", "material": {"env": {"TOKEN": key}}},
            ),
        )
        assert _start(daemon, "server-1") != before


def approve(daemon, client, size):
    with closing(daemon.harness(MAIN)) as harness:
        while True:
            call = harness.send_call("letters", {"count": 3})
            [held] = eventually(lambda: approvals(daemon)[size.held_calls :])
            arguments = {"approval_id": held["id"], "decision": "allow"}
            yield Feature(
                "Approve a held call",
                "",
                f"approve {held['id']}",
                api=("decide_approval", arguments),
            )
            assert text_of(harness.response(call)) == "xxx"


def log_in(daemon, client, size):
    with Provider() as provider, ProtectedServer(provider) as server:
        daemon.add("notes", url=server.url, authentication="oauth")
        while True:
            callback = callback_of(consent(client.start_authorization("notes").authorization_url))
            api = "complete_authorization", {"server_id": "notes", **callback}
            yield Feature("Log in with OAuth", "notes", "login notes", api=api, opens_browser=True)
            assert client.check_server("notes").status == "connected"
            client.remove_credentials("notes")


def plan_upgrade(daemon, client, size):
    _publish(daemon.registry, "1.0.0", size)
    daemon.add("locked", **_LAUNCH)
    assert client.check_server("locked").status == "connected"
    _publish(daemon.registry, "1.1.0", size)
    api = "upgrade_package", {"server_id": "locked", "dry_run": True}
    feature = Feature("Plan an upgrade", "1.1.0", "upgrade locked --dry-run", api=api)
    yield from (feature for _ in itertools.count())


def import_(daemon, client, size):
    while True:
        with _claude_file(daemon, size):
            yield Feature("Import from Claude Code", f"Imported {size.servers} of", "import claude")


def move_claude(daemon, client, size):
    with _claude_file(daemon, size) as path:
        own_entries = path.read_text()
        daemon.cli("import", "claude", env=environment(daemon), check=True)
        while True:
            path.write_text(own_entries)
            yield Feature("Move Claude Code over", "Wrote", "harness claude --replace --yes")
            assert PACKAGE not in path.read_text()


def register_codex(daemon, client, size):
    while True:
        path = write(daemon.home / ".codex/config.toml", "")
        yield Feature("Register with Codex", "Wrote", "harness codex")
        assert path.read_text().count("paddock-connect") >= size.servers


CHANGES = [
    *(add, edit, rotate, remove, approve, log_in, plan_upgrade),
    *(import_, move_claude, register_codex),
]
# A fork stops every server and drops the keys, so a daemon can show only one that has this work.
FORK = Feature("Fork", "child", api=("fork", {"environment_id": "child"}))


def _start(daemon, name):
    """Calls the server, and returns the pid of its process."""
    with closing(daemon.harness(name)) as harness:
        assert text_of(harness.call("echo", {"text": "start"})) == "start"
    servers = data(daemon.api.get("status", params={"usage": False}))["servers"]
    return next(each["pid"] for each in servers if each["name"] == name)


def _publish(registry, version, size):
    """A release of the package, which needs as many others as the daemon has servers."""
    needs = {f"library-{number}": "1" for number in range(size.servers)}
    for name in needs:
        registry.publish("uvx", name, version)
    registry.publish("uvx", PACKAGE, version, needs=needs)


@contextmanager
def _claude_file(daemon, size):
    """Claude Code's file, with as many servers as the daemon has. Afterwards they are removed."""
    before = data(daemon.api.get("mcp-config"))
    entries = {
        f"imported-{number}": {
            "command": "uvx",
            "args": [PACKAGE, "--data", str(daemon.home / "data" / str(number))],
            "env": {"API_KEY": secrets.token_urlsafe(30)} if number % 2 else {},
        }
        for number in range(size.servers)
    }
    try:
        yield write(daemon.home / ".claude.json", {"mcpServers": entries})
    finally:
        data(daemon.api.put("mcp-config", json=before))
