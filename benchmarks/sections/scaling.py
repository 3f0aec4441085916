"""Growth with the work."""

from benchmarks import report
from benchmarks.scaling import scale

# A round takes over a minute, and already repeats the sizes that are quick.
ROUNDS_FOR_ONE = 3


def measure(options):
    costs = scale(max(1, options.rounds // ROUNDS_FOR_ONE))
    yield report.additions(costs)
    yield report.growth(costs)
    yield from report.linearity(costs)
    [bridges] = costs["bridges"]
    yield report.Target(
        "Private MiB of a bridge, with its session", bridges.mib / bridges.size, 4.5
    )
