"""Each feature through each interface."""

import compileall
import random
import statistics
import time
from collections import defaultdict
from contextlib import closing
from typing import NamedTuple

import paddock_agent
import paddock_protocol
from benchmarks import report, usage, workload
from benchmarks.changes import CHANGES, FORK
from benchmarks.features import features
from benchmarks.interfaces import Interfaces, Tui
from benchmarks.workload import TENFOLD, USUAL

IDLE_SECONDS = 5
# The TUI has the servers measured once in this time, which a shorter one could miss.
WATCHED_SECONDS = 15
# The column; the field of a `Feature` that it needs; how it is timed.
COLUMNS = [
    ("CLI", "cli", Interfaces.cli),
    ("TUI", "tui", Interfaces.tui),
    ("Python", "api", Interfaces.python),
    ("Control API", "api", Interfaces.control_api),
    ("Bridge", "mcp", Interfaces.bridge),
    ("HTTP", "mcp", Interfaces.http),
    ("Tool sets", "tool", Interfaces.tool_set),
]


class Timing(NamedTuple):
    median_ms: float
    first_ms: float


def measure(options):
    # An installation has bytecode, which a checkout may lack.
    for package in paddock_agent, paddock_protocol:
        compileall.compile_dir(package.__path__[0], quiet=1)
    seed, every = random.randrange(10_000), features()
    with workload.busy_daemon(USUAL, seed) as usual:
        times = {USUAL: _times(usual, every, options.rounds)}
        with workload.busy_daemon(TENFOLD, seed) as tenfold:
            times[TENFOLD] = _times(tenfold, every, options.rounds)
            idle = _idle(usual, tenfold, seed)
            times[TENFOLD] |= _times_of_changes(tenfold, TENFOLD, options.rounds)
        times[USUAL] |= _times_of_changes(usual, USUAL, options.rounds)

    def cell(title, column):
        pair = [times[size].get((title, column)) for size in times]
        return "" if None in pair else " / ".join(f"{ms:,.{int(ms < 10)}f}" for ms, _ in pair)

    names = [name for name, *_ in COLUMNS]
    yield f"Median milliseconds with {_describe(USUAL)} / with ten times each (seed {seed})."
    titles = dict.fromkeys([*(each.title for each in every), *(title for title, _ in times[USUAL])])
    rows = [[title, *(cell(title, name) for name in names)] for title in titles]
    yield report.table(["Feature", *names], rows)
    (title, column), slowest = max(times[TENFOLD].items(), key=lambda item: item[1].first_ms)
    yield f"The slowest first use took {slowest.first_ms:,.0f} ms: {title} ({column})."
    yield report.table(["Idle", "% of a core"], [[what, f"{n:.2f}"] for what, n in idle.items()])
    reading = [each for each in every if each.cli and each.only_reads]
    for size, found in times.items():
        ms, command = max((found[each.title, "CLI"].median_ms, each.cli) for each in reading)
        work = f"Milliseconds of the slowest reading command, {size.servers} servers: `{command}`"
        yield report.Target(work, ms, 100)
    for what, percent in idle.items():
        yield report.Target(f"Idle percent of a core: {what}", percent, 1)


def _describe(size):
    return (
        f"{size.servers} running servers, {size.tools} tools and {size.rules} rules on one of "
        f"them, {size.held_calls} held calls and {size.events:,} events"
    )


def _times(daemon, every, rounds):
    """One interface is timed at a time, so that an open TUI does not slow the others down."""
    times = {}
    for column, field, use in COLUMNS:
        with Interfaces(daemon) as interfaces:
            for feature in every:
                if getattr(feature, field) is not None:
                    turns = [1000 * use(interfaces, feature) for _ in range(rounds)]
                    times[feature.title, column] = Timing(statistics.median(turns), turns[0])
    return times


def _times_of_changes(daemon, size, rounds):
    turns = defaultdict(list)
    with Interfaces(daemon) as interfaces:
        for change in CHANGES:
            with closing(change(daemon, interfaces.client, size)) as uses:
                feature = next(uses)
                for column, field, use in COLUMNS:
                    for _ in range(rounds if getattr(feature, field) else 0):
                        turns[feature.title, column].append(1000 * use(interfaces, feature))
                        feature = next(uses)
        turns[FORK.title, "Python"].append(1000 * interfaces.python(FORK))
    return {key: Timing(statistics.median(each), each[0]) for key, each in turns.items()}


def _idle(usual, tenfold, seed):
    few, many = (f"{size.servers} confined servers" for size in (USUAL, TENFOLD))
    daemons = {few: usual.process, many: tenfold.process}
    idle = _percents({f"The daemon, {k}": v for k, v in daemons.items()}, IDLE_SECONDS, time.sleep)
    workload.add_crowded_server(usual, seed)
    with closing(Tui(usual)) as on_tools, closing(Tui(tenfold)) as on_servers:
        on_tools.press("\x1b[F")
        on_tools.send("\r")
        on_tools.expect_exact("Answers according to text")

        def watch(seconds):
            for tui in [on_tools, on_servers] * seconds:
                tui.wait_for(0.5)

        roots = {f"The TUI on {workload.CROWD:,} tools": on_tools, f"The TUI on {many}": on_servers}
        roots |= {f"The daemon under a TUI, {k}": v for k, v in daemons.items()}
        idle |= _percents(roots, WATCHED_SECONDS, watch)
    usual.api.delete(f"mcp-servers/{workload.CROWDED}").raise_for_status()
    return idle


def _percents(roots, seconds, wait):
    """The share of a core that each process takes, with all its descendants but the servers."""
    wait(1)
    before = {name: (usage.cpu_seconds(root), time.monotonic()) for name, root in roots.items()}
    wait(seconds)
    return {
        name: 100 * (usage.cpu_seconds(roots[name]) - used) / (time.monotonic() - began)
        for name, (used, began) in before.items()
    }
