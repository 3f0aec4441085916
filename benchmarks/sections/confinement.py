"""What confinement adds to a server's start."""

from benchmarks import confined_start, report

STARTS_IN_A_ROUND = 5


def measure(options):
    starts = confined_start.measure(STARTS_IN_A_ROUND * options.rounds)
    yield confined_start.table(starts)
    free = starts.pop("None")
    added = max(start.ms for start in starts.values()) - free.ms
    yield report.Target("Milliseconds that confinement adds to a start", added, 30)
    more = max(start.processes for start in starts.values()) - free.processes
    yield report.Target("Processes that confinement adds", more, 0)
