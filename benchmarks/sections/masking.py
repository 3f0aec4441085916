"""What masking adds to a call, with 64 credentials."""

import secrets
from typing import NamedTuple

from benchmarks import report, work
from benchmarks.comparison import IN_FLIGHT, LARGE_MIB, prepared
from benchmarks.subjects import PaddockBridge
from benchmarks.turns import in_turns, median, ratio
from benchmarks.usage import ECHO

CREDENTIALS = 64
SMALL_TURNS = 20
LARGE_TURNS = 5
BUSY_SECONDS = 0.1


class Pair(PaddockBridge):
    """Two servers of one daemon that differ in `maskResults` alone."""

    def add(self, name, further_tools=0):
        env = {f"TOKEN_{n}": secrets.token_urlsafe(30) for n in range(CREDENTIALS)}
        for each, masked in ((name, True), ("unmasked", False)):
            server = self.daemon.add(each, command=ECHO[0], args=ECHO[1:], material={"env": env})
            self.daemon.put_settings(server, maskResults=masked)


class Turn(NamedTuple):
    seconds: float


def measure(options):
    small, large = [], []
    for _ in range(options.rounds):
        with prepared(Pair) as subject:
            on, off = subject.start().initialize(), subject.bridge("unmasked").initialize()
            small += in_turns({"on": on, "off": off}, _small_call, SMALL_TURNS)
            large += in_turns({"on": on, "off": off}, _large_result, LARGE_TURNS)
    rows, targets = [], []
    for name, turns, bound in ("A small call", small, 15), (f"A {LARGE_MIB} MiB result", large, 30):
        times = (f"{1000 * median(turns, 'seconds', side):.3g}" for side in ("off", "on"))
        added = 100 * (ratio(turns, "seconds", "on", "off") - 1)
        rows.append([name, *times, f"{added:.0f}%"])
        targets.append(report.Target(f"Percent that masking adds. {name}", added, bound))
    yield report.table(["Through the bridge", "Masking off, ms", "On, ms", "Added"], rows)
    yield from targets


def _small_call(client):
    durations, seconds = work.echoes(client, IN_FLIGHT, BUSY_SECONDS)
    return Turn(seconds / len(durations))


def _large_result(client):
    return Turn(work.large_result(client, LARGE_MIB))
