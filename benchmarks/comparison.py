"""The same work for each subject, in short turns, so that a change of pace hits all alike."""

import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks import usage, work
from benchmarks.clients import BadAnswer, HttpClient
from benchmarks.subjects import PEERS, SUBJECTS
from benchmarks.turns import in_turns

IN_FLIGHT = 32
LARGE_MIB = 16
IDLE_SECONDS = 1.0
# Node compiles its hot paths only after some thousands of calls.
WARM_UP_SECONDS = 2.0
RUN_UP_SECONDS = 0.1
BUSY_SECONDS = 0.4
LATENCY_SECONDS = 0.2


@contextmanager
def prepared(make, **options):
    with (
        tempfile.TemporaryDirectory(prefix="paddock-") as home,
        make(Path(home), **options) as subject,
    ):
        yield subject


def compare(names, parts, rounds):
    """For each subject, the samples of each figure. Those of one turn have the same index.

    A sample that a subject fails to give is None.
    """
    samples = {name: defaultdict(list) for name in names}
    for number in range(1, rounds + 1):
        print(f"round {number} of {rounds}", file=sys.stderr)
        alone = {name: _alone(name, parts) for name in names}
        for turn in alone, *_together(names, parts):
            for name, figures in turn.items():
                for figure, value in figures.items():
                    samples[name][figure].append(value)
    return samples


def _alone(name, parts):
    """Other subjects would share its pages, and so lower its PSS."""
    with prepared(SUBJECTS[name]) as subject:
        began = time.perf_counter()
        work.echoes(subject.start().initialize())
        figures = {"start_ms": 1000 * (time.perf_counter() - began)}
        subject.settle()
        return figures | (_idle(subject) if "idle" in parts else {})


def _together(names, parts):
    with ExitStack() as stack:
        started = {}
        for name in names:
            subject = stack.enter_context(prepared(SUBJECTS[name]))
            started[name] = name, subject, (client := subject.start().initialize())
            subject.settle()
            work.echoes(client, IN_FLIGHT, WARM_UP_SECONDS)
            _hang_up(client)
        for part, (measure, count) in IN_TURNS.items():

            def take_turn(each, measure=measure):
                figures = measure(*each)
                _hang_up(each[-1])
                return figures

            yield from in_turns(started, take_turn, count) if part in parts else ()


def _hang_up(client):
    """A peer closes a connection that waits too long for its next turn."""
    if isinstance(client, HttpClient):
        client.close()


def _idle(subject):
    time.sleep(IDLE_SECONDS / 4)
    before = usage.cpu_seconds(*subject.processes)
    time.sleep(IDLE_SECONDS)
    spent = max(0, usage.cpu_seconds(*subject.processes) - before)
    memory = usage.memory_mib(*subject.processes)
    return {"idle_cpu_percent": 100 * spent / IDLE_SECONDS, "idle_mib": memory}


def _calls(name, subject, client):
    work.echoes(client, IN_FLIGHT, RUN_UP_SECONDS)
    before = usage.cpu_seconds(*subject.processes)
    durations, seconds = work.echoes(client, IN_FLIGHT, BUSY_SECONDS)
    spent = usage.cpu_seconds(*subject.processes) - before
    return {"calls_per_second": len(durations) / seconds, "cpu_us": 1e6 * spent / len(durations)}


def _latency(name, subject, client):
    durations, _ = work.echoes(client, 1, LATENCY_SECONDS)
    slowest = statistics.quantiles(durations, n=100, method="inclusive")[98]
    return {"median_ms": 1000 * statistics.median(durations), "p99_ms": 1000 * slowest}


def _large(name, subject, client):
    if subject.has_failed:
        return {"large_ms": None}
    try:
        return {"large_ms": 1000 * work.large_result(client, LARGE_MIB)}
    except (BadAnswer, ConnectionError) as failure:
        if name not in PEERS:
            raise
        print(f"  {name} fails a large result: {failure}", file=sys.stderr)
        subject.has_failed = True
        return {"large_ms": None}


# How a part is measured, and in how many turns of a round. A peer may not survive the last.
IN_TURNS = {"calls": (_calls, 6), "latency": (_latency, 4), "large": (_large, 4)}
PARTS = ("idle", *IN_TURNS)
