"""The figures as Markdown, with a verdict on each target."""

import operator
import platform
import statistics
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.subjects import PEERS, TITLES
from tests.support.node import node_bin

COLUMNS = {
    "calls_per_second": ("Calls/s, 32 in flight", ",.0f"),
    "cpu_us": ("CPU µs a call", ",.0f"),
    "median_ms": ("Median ms, 1 in flight", ".2f"),
    "p99_ms": ("99th percentile ms", ".2f"),
    "large_ms": ("16 MiB result, ms", ",.0f"),
    "idle_mib": ("Idle MiB", ".1f"),
    "idle_cpu_percent": ("Idle CPU %", ".2f"),
    "start_ms": ("Start to ready, ms", ",.0f"),
}
# The work; Paddock's row; the figure; the rows of which the best is the yardstick; the bound.
RATIOS = (
    ("Calls a second through the bridge", "bridge", "calls_per_second", PEERS, 3),
    ("The same, across eras", "eras", "calls_per_second", PEERS, 3),
    ("Calls a second over HTTP", "http", "calls_per_second", PEERS, 2.5),
    ("A 16 MiB result through the bridge", "bridge", "large_ms", ["direct"], 1.5),
    ("Idle memory, with a bridge", "bridge", "idle_mib", PEERS, 1),
    ("Start to ready", "http", "start_ms", PEERS, 1),
)
NOISE = 1.3
# Python takes memory from the system in arenas of this size, so less growth may not show.
ARENA_MIB = 1.0


class Target(NamedTuple):
    """A figure that should be at most `bound`, or at least that."""

    work: str
    figure: float
    bound: float
    at_least: bool = False

    @property
    def is_met(self):
        return self.figure >= self.bound if self.at_least else self.figure <= self.bound


def machine():
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0]
    cpu = cpu.strip(": \t") or platform.machine()
    node = subprocess.check_output([node_bin() / "node", "--version"], text=True).strip()
    return (
        f"Measured on {datetime.now(UTC):%Y-%m-%d}, on {psutil.cpu_count()} "
        f"cores ({cpu}), with Python "
        f"{platform.python_version()} and Node {node.removeprefix('v')}."
    )


def medians(samples):
    return {
        name: {key: None if None in each else statistics.median(each) for key, each in got.items()}
        for name, got in samples.items()
    }


def against_the_best(samples):
    """For each ratio that these samples give, the best rival's title and the `Target`.

    It is the median of each turn's own ratio, in which a drift of the machine cancels out.
    """
    figures = medians(samples)
    for work, ours, figure, rivals, bound in RATIOS:
        if all(figures.get(name, {}).get(figure) for name in (ours, *rivals)):
            at_least = figure == "calls_per_second"
            best = (max if at_least else min)(rivals, key=lambda name: figures[name][figure])
            ratios = map(operator.truediv, samples[ours][figure], samples[best][figure])
            yield TITLES[best], Target(work, statistics.median(ratios), bound, at_least)


def verdicts(targets):
    rows = [
        [
            target.work,
            f"{target.figure:.2f}",
            f"at {'least' if target.at_least else 'most'} {target.bound:g}",
            "met" if target.is_met else "**missed**",
        ]
        for target in targets
    ]
    return table(["Work", "Figure", "Target", "Verdict"], rows)


def subjects(figures):
    shown = [key for key in COLUMNS if any(key in row for row in figures.values())]

    def cell(name, key):
        value = figures[name][key]
        if name == "direct" and key in ("cpu_us", "idle_mib", "idle_cpu_percent"):
            return ""
        return "fails" if value is None else format(value, COLUMNS[key][1])

    rows = [[TITLES[name], *(cell(name, key) for key in shown)] for name in figures]
    return table(["Subject", *(COLUMNS[key][0] for key in shown)], rows)


def additions(costs):
    kinds = {
        "servers": "Server, with its helper process",
        "bridges": "Session, with its bridge",
        "socket sessions": "Session on `mcp.sock`, in the daemon alone",
        "HTTP sessions": "Session over HTTP",
    }
    rows = [
        [title, f"{1024 * cost.mib / cost.size:,.0f}", f"{cost.ms / cost.size:.1f}"]
        for name, title in kinds.items()
        for cost in costs[name][-1:]
    ]
    return table(["Each further", "KiB", "ms to its first answered call"], rows)


def growth(costs):
    rows = [
        [
            f"{small.size:,g} to {large.size:,g} {name}",
            f"{small.ms:,.1f} to {large.ms:,.1f} ({large.ms / small.ms:.1f} times)",
            f"{small.mib:.1f} to {large.mib:.1f}",
        ]
        for name, small, large in _pairs(costs)
    ]
    return table(["Ten times the work", "Time, ms", "Memory added, MiB"], rows)


def linearity(costs):
    for name, small, large in _pairs(costs):
        worst = max(large.ms / small.ms, large.mib / max(small.mib, ARENA_MIB))
        yield Target(f"Growth of time or memory: {name}", worst, NOISE * large.size / small.size)


def _pairs(costs):
    return [(name, *sizes) for name, sizes in costs.items() if len(sizes) == 2]


def table(head, rows):
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    lines = [head, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
