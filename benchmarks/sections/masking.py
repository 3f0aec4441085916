"""What masking adds to a call, with 64 credentials."""

import secrets
import statistics

from benchmarks import report, work
from benchmarks.comparison import IN_FLIGHT, LARGE_MIB, prepared
from benchmarks.subjects import PaddockBridge
from benchmarks.usage import ECHO

CREDENTIALS = 64
TURNS_IN_A_ROUND = 5
BUSY_SECONDS = 0.25


class Pair(PaddockBridge):
    """Two servers of one daemon that differ in `maskResults` alone."""

    def add(self, name, further_tools=0):
        env = {f"TOKEN_{n}": secrets.token_urlsafe(30) for n in range(CREDENTIALS)}
        for each, masked in ((name, True), ("unmasked", False)):
            server = self.daemon.add(each, command=ECHO[0], args=ECHO[1:], material={"env": env})
            self.daemon.put_settings(server, maskResults=masked)


def measure(options):
    with prepared(Pair) as subject:
        clients = subject.start().initialize(), subject.bridge("unmasked").initialize()
        turns = [list(map(_costs, clients)) for _ in range(1 + TURNS_IN_A_ROUND * options.rounds)]
    rows, targets = [], []
    for index, (name, bound) in enumerate(
        (("A small call", 15), (f"A {LARGE_MIB} MiB result", 30))
    ):
        on, off = (statistics.median(turn[side][index] for turn in turns[1:]) for side in (0, 1))
        added = 100 * (on / off - 1)
        rows.append([name, f"{1000 * off:.3g}", f"{1000 * on:.3g}", f"{added:.0f}%"])
        targets.append(report.Target(f"Percent that masking adds. {name}", added, bound))
    yield report.table(["Through the bridge", "Masking off, ms", "On, ms", "Added"], rows)
    yield f"The two take turns. A small call's time is that of one among {IN_FLIGHT} in flight."
    yield from targets


def _costs(client):
    durations, seconds = work.echoes(client, IN_FLIGHT, BUSY_SECONDS)
    return seconds / len(durations), work.large_result(client, LARGE_MIB)
