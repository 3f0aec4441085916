"""A daemon in the middle of a day's work. Its tools, rules and trail are drawn from a seed."""

import json
import random
import secrets
import socket
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.usage import ECHO
from paddock_protocol.callers import Caller
from paddock_protocol.shapes import now
from paddock_protocol.status import Event
from paddock_supervisor.observe.event_store import EventStore
from tests.support.daemon import Daemon, data, definition
from tests.support.governing import approvals, set_rules
from tests.support.harness import text_of
from tests.support.package_registry import PackageRegistry
from tests.support.waiting import eventually

# The server with the tools and the rules sorts first, so that the TUI's cursor begins on it.
MAIN, FOLLOWER, CROWDED = "a-main", "follower", "zz-crowded"
# Only the oldest event has these, so a search for one of them must read the whole trail.
OLD_FOLDER, OLD_FILE = "/work/retired", "report-1999.pdf"
CROWD = 5000

_TRAIL_MIB = 1024
_VERBS = ["get", "list", "create", "update", "delete", "search", "merge", "send", "export"]
_NOUNS = ["issue", "branch", "page", "invoice", "channel", "table", "ticket", "file", "alert"]
_WORDS = [*_VERBS, *_NOUNS, "the", "of", "each", "with", "naïve", "日本語", "→", "`id`", '"a"\n']


class Size(NamedTuple):
    servers: int
    tools: int
    rules: int
    held_calls: int
    events: int


USUAL = Size(servers=10, tools=50, rules=10, held_calls=3, events=100_000)
TENFOLD = Size(*(10 * each for each in USUAL))


@contextmanager
def busy_daemon(size, seed):
    """All its servers are running, and have limits on their files, network and memory.

    It gets its packages from `daemon.registry`, which is on loopback.
    """
    chance = random.Random(seed)
    with TemporaryDirectory(prefix="paddock-") as home, PackageRegistry() as registry:
        # uv connects many times at once, and a connection that finds the queue full waits a second.
        registry._server.socket.listen(256)
        with socket.create_server(("127.0.0.1", 0)) as unused:
            redirect = f"--oauth-redirect-uri=http://127.0.0.1:{unused.getsockname()[1]}/"
        daemon = Daemon(home, "--audit-size", _TRAIL_MIB, redirect, env=registry.env)
        daemon.registry = registry
        _write_trail(daemon.state_dir, size.events, chance)
        with daemon:
            others = [f"server-{number}" for number in range(size.servers - 2)]
            tools = _tools(size.tools - 2, chance)
            servers = [
                _server(daemon, MAIN, tools, pinTools=True),
                _server(daemon, FOLLOWER, _tools(10, chance)),
                *(_server(daemon, name, _tools(10, chance)) for name in others),
            ]
            data(daemon.api.post("mcp-config", json={"version": 1, "servers": servers}))
            for name in MAIN, *others:
                with closing(daemon.harness(name)) as harness:
                    assert text_of(harness.call("echo", {"text": "start"})) == "start"
            set_rules(daemon, {"id": MAIN}, *_rules(size.rules, tools, chance))
            data(daemon.api.post("tokens", json={"name": "dashboard", "role": "read"}), 201)
            _hold_calls(daemon, size.held_calls)
            yield daemon


def add_crowded_server(daemon, seed):
    server = _server(daemon, CROWDED, _tools(CROWD - 2, random.Random(seed)))
    data(daemon.api.post("mcp-config", json={"version": 1, "servers": [server]}))


def _server(daemon, name, tools, **settings):
    """The one that has no secrets follows the project."""
    listed = daemon.home / "tools" / f"{name}.json"
    listed.parent.mkdir(exist_ok=True)
    listed.write_text(json.dumps(tools))
    readable = [str(listed), str(Path(ECHO[-1]).parent)]
    return definition(
        name,
        command=ECHO[0],
        args=[*ECHO[1:], str(listed)],
        material={"env": {} if name == FOLLOWER else {"TOKEN": secrets.token_urlsafe(30)}},
        settings=settings,
        confinement={
            "files": {"read": readable + ["${project}"] * (name == FOLLOWER)},
            "network": {"allow": ["api.example"]},
            "memoryMiB": 512,
        },
    )


def _tool_name(chance):
    return f"{chance.choice(_VERBS)}_{chance.choice(_NOUNS)}"


def _tools(count, chance):
    def prose(most):
        return " ".join(chance.choices(_WORDS, k=chance.randint(3, most)))

    def tool(number):
        names = chance.sample(_NOUNS, chance.randint(1, 6))
        properties = {name: {"type": "string", "description": prose(15)} for name in names}
        return {
            "name": f"{_tool_name(chance)}_{number}",
            "description": prose(80),
            "inputSchema": {"type": "object", "properties": properties, "required": names[:1]},
            "annotations": {"readOnlyHint": chance.random() < 0.5},
        }

    return [tool(number) for number in range(count)]


def _rules(count, tools, chance):
    def rule(tool):
        name = chance.choice([*tool["inputSchema"]["properties"]])
        kinds = [
            {"deny": True, "when": "destructive"},
            {"rate": {"calls": 60, "seconds": 60}},
            {"paths": {name: ["/usr"]}, "except": ["**/.env"], "otherwise": "ask"},
            {"arguments": {"properties": {name: {"enum": ["main"]}}}},
            {"timeoutSeconds": 120, "record": True},
        ]
        return {"tools": [tool["name"] + chance.choice(["", "*"])], **chance.choice(kinds)}

    return [
        {"tools": ["letters"], "ask": True},
        {"tools": ["send_*"], "deny": True, "after": [{"server": MAIN, "tools": ["echo"]}]},
        *map(rule, chance.sample(tools, count - 2)),
    ]


def _hold_calls(daemon, count):
    harness = daemon.harness(MAIN)
    harness.call("echo", {"text": "This leaves a mark."})
    for number in range(count):
        harness.send_call("letters", {"count": number})
    eventually(lambda: len(approvals(daemon)) == count)


def _write_trail(state_dir, count, chance):
    """A week of calls, which ends an hour ago."""
    state_dir.mkdir(0o700)
    store = EventStore(state_dir / "audit", "local", _TRAIL_MIB * 1024 * 1024)
    began, step = now() - timedelta(days=7, hours=1), timedelta(days=7) / count
    callers = [
        Caller(secrets.token_hex(8), "claude-code", 1000, pid + 1, pid, f"/work/{noun}")
        for noun, pid in zip(_NOUNS, chance.sample(range(99_999), len(_NOUNS)), strict=True)
    ]
    kinds = [
        {
            "type": "tool.called" if chance.random() < 0.98 else "tool.denied",
            "server_id": f"{(server := chance.randrange(8)):032x}",
            "server": f"server-{server}",
            "revision": 1,
            "tool": _tool_name(chance),
            "outcome": "ok",
            "duration_ms": round(chance.expovariate(0.01), 3),
            "call_id": secrets.token_hex(8),
            "caller": chance.choice(callers),
            "environment_id": "local",
        }
        for _ in range(5000)
    ]
    oldest = {"caller": Caller("old", project=OLD_FOLDER), "arguments": {"path": OLD_FILE}}
    store.append([Event(1, began, **kinds[0] | oldest)], [])
    for first in range(2, count, 10_000):
        drawn = enumerate(chance.choices(kinds, k=10_000), first)
        store.append([Event(seq, began + seq * step, **kind) for seq, kind in drawn], [])
    store.mark_complete()
