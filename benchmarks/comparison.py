"""The same work for each subject, in rounds that take turns so that drift hits all alike."""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

from benchmarks import usage, work
from benchmarks.clients import BadAnswer, HttpClient
from benchmarks.subjects import PEERS, SUBJECTS

IN_FLIGHT = 32
LARGE_MIB = 16
IDLE_SECONDS = 1.0
# Node compiles its hot paths only after some thousands of calls.
WARM_UP_SECONDS = 2.0
BUSY_SECONDS = 1.5
LATENCY_SECONDS = 1.0


@contextmanager
def prepared(make, **options):
    with (
        tempfile.TemporaryDirectory(prefix="paddock-") as home,
        make(Path(home), **options) as subject,
    ):
        yield subject


def compare(names, parts, rounds):
    """For each subject, the median of each figure. A figure that it fails to give is None."""
    samples = {name: defaultdict(list) for name in names}
    for number in range(rounds):
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            print(f"round {number + 1} of {rounds}: {name}", file=sys.stderr)
            for figure, value in _visit(name, parts):
                samples[name][figure].append(value)
    return {
        name: {key: None if None in each else statistics.median(each) for key, each in got.items()}
        for name, got in samples.items()
    }


def _visit(name, parts):
    with prepared(SUBJECTS[name]) as subject:
        began = time.perf_counter()
        client = subject.start().initialize()
        work.echoes(client)
        yield "start_ms", 1000 * (time.perf_counter() - began)
        subject.settle()
        for part in filter(parts.__contains__, PARTS):
            try:
                yield from PARTS[part](subject, client)
            except (BadAnswer, ConnectionError) as failure:
                if name not in PEERS or part != "large":
                    raise
                print(f"  {name} fails a large result: {failure}", file=sys.stderr)
                yield "large_ms", None
            if isinstance(client, HttpClient):
                client.close()


def _idle(subject, client):
    time.sleep(IDLE_SECONDS / 4)
    before = usage.cpu_seconds(*subject.processes)
    time.sleep(IDLE_SECONDS)
    spent = max(0, usage.cpu_seconds(*subject.processes) - before)
    yield "idle_cpu_percent", 100 * spent / IDLE_SECONDS
    yield "idle_mib", usage.memory_mib(*subject.processes)


def _calls(subject, client):
    work.echoes(client, IN_FLIGHT, WARM_UP_SECONDS)
    before = usage.cpu_seconds(*subject.processes)
    durations, seconds = work.echoes(client, IN_FLIGHT, BUSY_SECONDS)
    yield "calls_per_second", len(durations) / seconds
    yield "cpu_us", 1e6 * (usage.cpu_seconds(*subject.processes) - before) / len(durations)


def _latency(subject, client):
    durations, _ = work.echoes(client, 1, LATENCY_SECONDS)
    yield "median_ms", 1000 * statistics.median(durations)
    yield "p99_ms", 1000 * statistics.quantiles(durations, n=100, method="inclusive")[98]


def _large(subject, client):
    """Several calls where they are quick, so that one pause does not decide the round."""
    durations = []
    while sum(durations) < 1:
        durations.append(work.large_result(client, LARGE_MIB))
    yield "large_ms", 1000 * statistics.median(durations)


# In this order: memory before any load, and last what a peer may not survive.
PARTS = {"idle": _idle, "calls": _calls, "latency": _latency, "large": _large}
