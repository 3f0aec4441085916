"""Against no gateway."""

import secrets
import shutil
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from benchmarks import install, report, usage
from benchmarks.clients import BadAnswer
from benchmarks.comparison import prepared
from benchmarks.subjects import Paddock, Subject
from tests.support.daemon import deny

IN_USE, ITS_TOOL = "filesystem", "list_allowed_directories"
# Those that Paddock declares for all sessions, since one of the servers lists tools by them.
CAPABILITIES = {"sampling": {}, "elicitation": {"form": {}, "url": {}}}
# What the harness lists before the tools, of a server that declares it.
KINDS = ("prompts",)
TITLES = {
    "direct": "No gateway",
    "warm": "Paddock, listings remembered",
    "alone": "The same, before any control request",
    "resources": "Listings remembered, but the harness lists resources",
    "cold": "Paddock, nothing remembered",
}


class Boot(NamedTuple):
    lists_ms: float
    call_ms: float
    mib: float


def measure(options):
    boots = {name: [] for name in TITLES}
    with prepared(Paddock) as paddock:
        commands = install.published_servers(paddock.home)
        _configure(paddock.daemon, commands)
        # One start that is not counted fills the page cache, and says which tools to expect.
        _, expected = _direct(paddock, commands)
        for number in range(options.rounds):
            print(f"round {number + 1} of {options.rounds}: six servers", file=sys.stderr)
            # A cold boot leaves the listings that the next round's warm one uses.
            ways = {
                "warm": _warm,
                "alone": partial(_warm, controlled=False),
                "resources": partial(_warm, kinds=(*KINDS, "resources")),
                "direct": _direct,
                "cold": _cold,
            }
            for name, boot in ways.items():
                figures, tools = boot(paddock, commands)
                if tools != expected:
                    raise BadAnswer(f"{name}: the tools differ from the first direct listing")
                boots[name].append(figures)
    medians = {
        name: Boot(*map(statistics.median, zip(*each, strict=True))) for name, each in boots.items()
    }
    direct, warm, cold = medians["direct"], medians["warm"], medians["cold"]
    head = ["Six servers", "To six tool lists, ms", "Ratio", "First call, ms", "MiB", "Ratio"]
    yield report.table(head, [_row(TITLES[name], boot, direct) for name, boot in medians.items()])
    yield report.Target("Six tool lists, warm", warm.lists_ms / direct.lists_ms, 0.2)
    yield report.Target("Six tool lists, cold", cold.lists_ms / direct.lists_ms, 1.2)
    yield report.Target("Memory with one of six servers in use", warm.mib / direct.mib, 0.5)


def _row(title, boot, direct):
    lists = [f"{boot.lists_ms:,.0f}", f"{boot.lists_ms / direct.lists_ms:.2f}"]
    return [
        title,
        *lists,
        f"{boot.call_ms:,.0f}",
        f"{boot.mib:.0f}",
        f"{boot.mib / direct.mib:.2f}",
    ]


def _configure(daemon, commands):
    with daemon:
        for name, (command, *args) in commands.items():
            material = {"env": {"API_TOKEN": secrets.token_urlsafe(30)}}
            server = daemon.add(
                name, command=command, args=args, toolPolicy=deny("forbidden"), material=material
            )
            if (check := daemon.check(server))["status"] != "connected":
                raise BadAnswer(f"{name}: {check}")


def _direct(paddock, commands):
    with Subject(paddock.home) as harness:
        return _boot(harness, commands)


def _warm(paddock, commands, kinds=KINDS, controlled=True):
    with paddock.daemon as daemon, Subject(paddock.home) as harness:
        # A daemon in service has had a control request, and has loaded what that needs.
        if controlled:
            daemon.status()
        harness.processes.append(daemon.process)
        return _boot(harness, {name: daemon.bridge_command(name) for name in commands}, kinds)


def _cold(paddock, commands):
    shutil.rmtree(paddock.daemon.state_dir / "remembered")
    return _warm(paddock, commands)


def _boot(harness, commands, kinds=KINDS):
    """Start all servers at once, as harnesses do. Returns the figures, and each server's tools."""

    def list_tools(client):
        offered = client.initialize(CAPABILITIES).offered
        if "logging" in offered:
            client.request("logging/setLevel", {"level": "info"})
        for kind in filter(offered.__contains__, kinds):
            client.request(f"{kind}/list", {})
        tools = client.request("tools/list", {})["tools"]
        return {tool["name"] for tool in tools}

    began = time.perf_counter()
    clients = {name: harness.over_stdio(command) for name, command in commands.items()}
    with ThreadPoolExecutor(len(clients)) as threads:
        tools = dict(zip(clients, threads.map(list_tools, clients.values()), strict=True))
    listed = time.perf_counter()
    result = clients[IN_USE].request("tools/call", {"name": ITS_TOOL, "arguments": {}})
    called = time.perf_counter()
    if str(harness.home) not in str(result):
        raise BadAnswer(f"{ITS_TOOL}: {result!s:.300}")
    mib = usage.memory_mib(*harness.processes)
    return Boot(1000 * (listed - began), 1000 * (called - listed), mib), tools
