"""What confinement adds to a server's start."""

import compileall
import statistics
import time
from typing import NamedTuple

import psutil

from benchmarks import report, usage
from paddock_supervisor.process import keeper
from tests.support.users import confine, open_sandbox
from tests.support.waiting import eventually

STARTS_IN_A_ROUND = 5
FILES = {"files": {"read": ["/var"], "write": ["${project}"], "hide": ["${project}/.env"]}}
NETWORK = {"network": {"allow": ["api.example"]}}
EVERYTHING = {**FILES, **NETWORK, "broker": {"API_KEY": ["api.example"]}, "memoryMiB": 512}
KINDS = {"None": {}, "Files": FILES, "Network": NETWORK, "All, with a brokered key": EVERYTHING}


class Start(NamedTuple):
    """Until the tools are listed. CPU time is the daemon's, the keeper's and the server's."""

    ms: float
    cpu_ms: float
    processes: float


def _start(daemon, server):
    itself = psutil.Process(daemon.process.pid)
    cpu_before, began = usage.cpu_seconds(daemon.process), time.perf_counter()
    check = daemon.check(server)
    seconds = time.perf_counter() - began
    assert check["status"] == "connected", check
    tree = itself.children(recursive=True)
    cpu = usage.cpu_seconds(daemon.process) - cpu_before
    start = Start(1000 * seconds, 1000 * cpu, len(tree))
    for method in "PUT", "DELETE":
        daemon.api.request(method, f"mcp-servers/{server['id']}/suspension").raise_for_status()
    eventually(lambda: not itself.children())
    return start


def _median_starts(starts):
    """The median start of each kind. They take turns, so that a change of pace hits all alike."""
    # An installation has bytecode, and the daemon's user cannot write that into a checkout.
    compileall.compile_dir(keeper.__path__[0], quiet=1)
    with open_sandbox() as sandbox, sandbox.daemon() as daemon:
        sandbox.as_agent("git init -q; mkdir .claude; touch .env .mcp.json")
        servers = {}
        for number, (kind, limits) in enumerate(KINDS.items()):
            fields = sandbox.server("prying", key="kT9x2LmQ7vB4nR8sW1zY")
            servers[kind] = daemon.add(f"server-{number}", **fields)
            confine(daemon, servers[kind], **limits)
        rounds = [[_start(daemon, server) for server in servers.values()] for _ in range(starts)]
    return {
        kind: Start(*map(statistics.median, zip(*each, strict=True)))
        for kind, each in zip(KINDS, zip(*rounds, strict=True), strict=True)
    }


def measure(options):
    starts = _median_starts(STARTS_IN_A_ROUND * options.rounds)
    rows = [[kind, *(f"{figure:.0f}" for figure in start)] for kind, start in starts.items()]
    yield report.table(["Confinement", "Start, ms", "CPU, ms", "Processes"], rows)
    free = starts.pop("None")
    added = max(start.ms for start in starts.values()) - free.ms
    yield report.Target("Milliseconds that confinement adds to a start", added, 15)
    more = max(start.processes for start in starts.values()) - free.processes
    yield report.Target("Processes that confinement adds", more, 0)
