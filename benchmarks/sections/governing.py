"""What the audit trail and rules cost a call through the bridge."""

import itertools
import sys
import time
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks import report, usage, work
from benchmarks.comparison import prepared
from benchmarks.subjects import PaddockBridge
from benchmarks.turns import in_turns, median, ratio
from tests.support.daemon import data
from tests.support.governing import set_rules

IN_FLIGHT = 32
SECONDS = 0.3
TURNS_IN_A_ROUND = 8

# The trail cannot be turned off, so the daemon without one is patched to make no event of a call.
_WITHOUT_TRAIL = """
from paddock_agent.cli.main import main
from paddock_supervisor.observe.monitor import Monitor
assert Monitor.report_call
Monitor.report_call = lambda *_: None
main()
"""

# Under the systemd unit, whose `RestrictSUIDSGID` takes the call away, each path needs a thread.
_WITHOUT_OPENAT2 = """
from paddock_agent.cli.main import main
from paddock_supervisor.pipeline.rules import cached_lookup
assert cached_lookup._OPENAT2
cached_lookup._OPENAT2 = -1
main()
"""

_TEXT = {"type": "string", "maxLength": 100, "pattern": "^[a-z0-9 ]+$"}
ON_A_PATH = {"tools": ["echo"], "paths": {"path": ["/usr"]}, "otherwise": "ask"}
ASKING = {"tools": ["merge_*"], "ask": True}
TEN_RULES = [
    {"tools": ["drop_*"], "deny": True},
    {"tools": ["delete_*", "remove_*"], "deny": True},
    ASKING,
    ON_A_PATH,
    {"tools": ["create_issue"], "arguments": {"properties": {"repo": {"enum": ["site"]}}}},
    {"tools": ["query"], "timeoutSeconds": 120, "record": True},
    {"tools": ["send_*"], "rate": {"calls": 10, "seconds": 60}},
    {"tools": ["echo"], "arguments": {"required": ["text"], "properties": {"text": _TEXT}}},
    {"tools": ["*"], "rate": {"calls": 100_000_000, "seconds": 60}},
    {"tools": ["*"], "timeoutSeconds": 600},
]
# The server's `echo` is declared read-only, and has left its mark by the time of the first turn.
WITH_NEW_KEYS = [
    *(rule for rule in TEN_RULES if rule not in (ON_A_PATH, ASKING)),
    ASKING | {"tools": ["*"], "when": "destructive", "askSeconds": 600},
    ON_A_PATH | {"except": ["**/.env", "**/.git"], "after": [{"server": "*", "tools": ["ec*"]}]},
]
UNSEEN = "The ten, with a new file's name in each call"
IN_THREAD = "The ten, without `openat2`, as under systemd"
NINE = "The nine that are not on a path"
ONE_PATH, NEW_KEYS = "One rule, on a path", "The ten, with `when`, `except` and `after`"
NO_TRAIL, TRAIL, TEN = "No events of calls", "The trail", "Ten rules, of which four apply"
RULES = {
    NO_TRAIL: [],
    TRAIL: [],
    ONE_PATH: [ON_A_PATH],
    TEN: TEN_RULES,
    NEW_KEYS: WITH_NEW_KEYS,
    UNSEEN: TEN_RULES,
    IN_THREAD: TEN_RULES,
    NINE: [rule for rule in TEN_RULES if rule != ON_A_PATH],
    "The ten, and `record`": [*TEN_RULES, {"tools": ["echo"], "record": True}],
}


class Turn(NamedTuple):
    rate: float
    cpu_us: float


def measure(options):
    turns = []
    # New daemons in each round, since one process can be slower than its twin all its life.
    for _ in range(options.rounds):
        with ExitStack() as stack:
            subjects = {name: _started(stack, name) for name in RULES}
            turns += in_turns(subjects, _turn, TURNS_IN_A_ROUND)

    def cost(name):
        return 100 - 100 * ratio(turns, "rate", name, NO_TRAIL if name == TRAIL else TRAIL)

    yield report.table(
        ["Daemon", "Calls a second", "CPU µs a call", "Cost"],
        [
            [
                name,
                f"{median(turns, 'rate', name):,.0f}",
                f"{median(turns, 'cpu_us', name):.0f}",
                "" if name == NO_TRAIL else f"{cost(name):.0f}%",
            ]
            for name in RULES
        ],
    )
    yield report.Target("Percent of calls that the trail costs", cost(TRAIL), 15)
    yield report.Target("Percent more that nine rules cost, none on a path", cost(NINE), 15)
    yield report.Target("Percent more that a rule on a path costs", cost(ONE_PATH), 25)
    yield report.Target("Percent more that ten rules cost, one on a path", cost(TEN), 25)
    more = cost(NEW_KEYS) - cost(TEN)
    yield report.Target("Percent more that `when`, `except` and `after` cost", more, 5)


def _started(stack, name):
    subject = stack.enter_context(prepared(PaddockBridge))
    program, *arguments = subject.daemon.command
    patch = {NO_TRAIL: _WITHOUT_TRAIL, IN_THREAD: _WITHOUT_OPENAT2}.get(name)
    patched = [sys.executable, "-c", patch] if patch else [program]
    subject.launch([*patched, *arguments])
    subject.settle()
    (server,) = data(subject.daemon.api.get("mcp-servers"))
    set_rules(subject.daemon, server, *RULES[name])
    # A name that the kernel has not cached is looked up in a thread.
    numbers = itertools.count(time.time_ns()) if name == UNSEEN else itertools.cycle(range(1000))
    return subject, _WithPath(subject.client("echo").initialize(), numbers)


def _turn(started):
    subject, client = started
    before = usage.cpu_seconds(*subject.processes)
    durations, seconds = work.echoes(client, IN_FLIGHT, SECONDS)
    # A read of the trail has it written, which would otherwise happen during the next one's turn.
    began = time.perf_counter()
    data(subject.daemon.api.get("events", params={"limit": 1}))
    seconds += time.perf_counter() - began
    used = usage.cpu_seconds(*subject.processes) - before
    return Turn(len(durations) / seconds, 1e6 * used / len(durations))


class _WithPath:
    """A client whose calls each have a path, as of a file to be made."""

    def __init__(self, client, numbers):
        self.ids, self.receive, self._send = client.ids, client.receive, client.send
        self.common_params, self._numbers = client.common_params, numbers

    def send(self, message):
        path = b'"path":"/usr/share/doc/notes-%d.txt"' % next(self._numbers)
        self._send(message.replace(b'{"text"', b'{%b,"text"' % path))
