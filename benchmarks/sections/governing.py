"""What the audit trail and rules cost a call through the bridge."""

import itertools
import statistics
import sys
from contextlib import ExitStack

from benchmarks import report, usage, work
from benchmarks.comparison import prepared
from benchmarks.subjects import PaddockBridge
from tests.support.daemon import data
from tests.support.governing import set_rules

IN_FLIGHT = 32
SECONDS = 0.3
TURNS_IN_A_ROUND = 3

# The trail cannot be turned off, so the daemon without one is patched to make no event of a call.
_WITHOUT_TRAIL = """
from paddock_agent.cli.main import main
from paddock_supervisor.observe.monitor import Monitor
assert Monitor.report_call
Monitor.report_call = lambda *_: None
main()
"""

_TEXT = {"type": "string", "maxLength": 100, "pattern": "^[a-z0-9 ]+$"}
ON_A_PATH = {"tools": ["echo"], "paths": {"path": ["/usr"]}, "otherwise": "ask"}
TEN_RULES = [
    {"tools": ["drop_*"], "deny": True},
    {"tools": ["delete_*", "remove_*"], "deny": True},
    {"tools": ["merge_*"], "ask": True},
    ON_A_PATH,
    {"tools": ["create_issue"], "arguments": {"properties": {"repo": {"enum": ["site"]}}}},
    {"tools": ["query"], "timeoutSeconds": 120, "record": True},
    {"tools": ["send_*"], "rate": {"calls": 10, "seconds": 60}},
    {"tools": ["echo"], "arguments": {"required": ["text"], "properties": {"text": _TEXT}}},
    {"tools": ["*"], "rate": {"calls": 100_000_000, "seconds": 60}},
    {"tools": ["*"], "timeoutSeconds": 600},
]
NO_TRAIL, TRAIL, TEN = "No events of calls", "The trail", "Ten rules, of which four apply"
RULES = {
    NO_TRAIL: [],
    TRAIL: [],
    TEN: TEN_RULES,
    "The same, with `record`": [*TEN_RULES, {"tools": ["echo"], "record": True}],
    "The nine that are not on a path": [rule for rule in TEN_RULES if rule != ON_A_PATH],
    "The one on a path": [ON_A_PATH],
}


def measure(options):
    with ExitStack() as stack:
        subjects = {name: _started(stack, name) for name in RULES}
        turns = [
            {name: _turn(*subject) for name, subject in subjects.items()}
            for _ in range(1 + TURNS_IN_A_ROUND * options.rounds)
        ][1:]
    rate = {name: statistics.median(turn[name][0] for turn in turns) for name in RULES}
    cpu = {name: statistics.median(turn[name][1] for turn in turns) for name in RULES}
    yield report.table(
        ["Daemon", "Calls a second", "CPU for a call (µs)"],
        [[name, f"{rate[name]:,.0f}", f"{cpu[name]:.1f}"] for name in RULES],
    )
    yield report.Target(
        "Percent of calls that the trail costs", 100 - 100 * rate[TRAIL] / rate[NO_TRAIL], 15
    )
    yield report.Target("Percent more that ten rules cost", 100 - 100 * rate[TEN] / rate[TRAIL], 15)


def _started(stack, name):
    subject = stack.enter_context(prepared(PaddockBridge))
    program, *arguments = subject.daemon.command
    patched = [sys.executable, "-c", _WITHOUT_TRAIL] if name == NO_TRAIL else [program]
    subject.launch([*patched, *arguments])
    subject.settle()
    (server,) = data(subject.daemon.api.get("mcp-servers"))
    set_rules(subject.daemon, server, *RULES[name])
    return subject, _WithPath(subject.client("echo").initialize())


def _turn(subject, client):
    before = usage.cpu_seconds(*subject.processes)
    durations, seconds = work.echoes(client, IN_FLIGHT, SECONDS)
    used = usage.cpu_seconds(*subject.processes) - before
    return len(durations) / seconds, 1e6 * used / len(durations)


class _WithPath:
    """A client whose every call has a path of its own, as of a file to be made."""

    def __init__(self, client):
        self.ids, self.receive, self._send = client.ids, client.receive, client.send
        self._files = itertools.count()

    def send(self, message):
        path = b'"path":"/usr/share/doc/notes-%d.txt"' % (next(self._files) % 1000)
        self._send(message.replace(b'{"text"', b'{%b,"text"' % path))
