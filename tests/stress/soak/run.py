"""Rounds of load on one daemon, which is measured at rest after each."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from typing import NamedTuple

import psutil

from paddock_protocol import limits
from paddock_supervisor.base.budget import TRIM_SECONDS
from tests.stress.soak.load import BURST, Load
from tests.support.harness import LEGACY, BridgeHarness
from tests.support.stalls import StallWatch, memory_mib
from tests.support.waiting import eventually

EVENTS_KEPT = 5000
# A server keeps 64 former secrets, and one of the servers gets only every fourth PUT.
PUTS_TO_FILL = 4 * 65
PUT_SECONDS = 0.25
KILL_SECONDS = 1.0
# The allocator's slack. In the long form, it comes to about 300 bytes an abandoned session.
FLAT_MIB = 2.5
STALL_SECONDS = 1.0
PEAK_MIB = 600


class Sample(NamedTuple):
    processes: int
    descriptors: int
    tasks: int
    buffered_bytes: int
    memory_mib: float

    def counts_above(self, other):
        return [
            f"{name} grew from {getattr(other, name)} to {getattr(self, name)}"
            for name in ("processes", "descriptors", "tasks", "buffered_bytes")
            if getattr(self, name) > getattr(other, name)
        ]


def soak(daemon, remote, *, rounds, seconds, sessions, report=print):
    """Returns the work done, and what is amiss. `seconds` and `sessions` are for all rounds."""
    load = Load(daemon, remote)
    _connect_all(load)
    start = eventually(lambda: _steady_sample(daemon))
    report(f"start: {start}")
    _fill_bounded_tables(load)
    samples, watches = [], []
    for number in range(1, rounds + 1):
        with StallWatch(daemon, "steady") as watch:
            _round(load, seconds / rounds, sessions // rounds)
        watches.append(watch)
        samples.append(_sample_at_rest(load, start))
        report(f"round {number}: {samples[-1]}")
    growth = samples[-1].counts_above(start)
    # The first round loads the code and sizes the heap for the load.
    before, after = samples[0].memory_mib, samples[-1].memory_mib
    if after > before + FLAT_MIB:
        growth.append(f"memory grew from {before} to {after} MiB")
    waited = max(watch.seconds for watch in watches)
    worked = max(watch.cpu_seconds for watch in watches)
    peak = memory_mib(daemon, "VmHWM")
    report(f"longest stall: {waited:.3f} s by the clock, {worked:.3f} s of the loop's CPU time")
    report(f"peak memory: {peak:.1f} MiB")
    if worked > STALL_SECONDS:
        growth.append(f"the event loop stalled for {worked:.3f} s")
    if peak > PEAK_MIB:
        growth.append(f"memory peaked at {peak:.1f} MiB")
    return load.done, growth


def _fill_bounded_tables(load):
    """Memory may grow until the trail, the sessions and the former secrets are at their bounds."""
    with closing(BridgeHarness(load.daemon, "steady", LEGACY)) as harness:
        for _ in range(EVENTS_KEPT // BURST):
            load.burst(harness, "steady")
    while load.done["abandoned sessions"] < limits.SESSIONS:
        load.abandon()
    while load.done["PUTs"] < PUTS_TO_FILL:
        load.put()
    load.done.clear()


def _round(load, seconds, sessions):
    began = time.monotonic()
    already = load.done["abandoned sessions"]

    def abandon_evenly():
        for _ in range(2 * sessions):
            count = load.done["abandoned sessions"] - already
            time.sleep(max(0, began + seconds * count / sessions - time.monotonic()))
            if count == sessions:
                return
            load.abandon()
        raise AssertionError("most sessions were refused")

    def repeat(work, pause):
        while not abandoning.done():
            work()
            time.sleep(pause)

    others = [(load.converse, 0), (load.put, PUT_SECONDS), (load.kill, KILL_SECONDS)]
    with ThreadPoolExecutor(1 + len(others)) as pool:
        abandoning = pool.submit(abandon_evenly)
        for worker in [abandoning, *(pool.submit(repeat, *each) for each in others)]:
            worker.result()


def _connect_all(load):
    """The same state each time: one process a stdio server, but none for the isolated one."""
    for name in ("steady", "changed", "killed"):
        server = load.servers[name]
        eventually(lambda server=server: load.daemon.check(server)["status"] == "connected")
    # How many idle connections a pool has is chance, so ours and the daemon's are emptied.
    load.daemon.api.close()
    load.daemon.reconnect()
    load.daemon.put(load.servers["remote"])
    load.daemon.put(load.servers["isolated"])


def _sample_at_rest(load, start):
    """What is winding down gets time to. What is still there after that has leaked."""
    _connect_all(load)
    with suppress(AssertionError):
        eventually(lambda: not _sample(load.daemon).counts_above(start))
    # Otherwise the figure would depend on when the daemon last returned its free memory.
    time.sleep(TRIM_SECONDS)
    return eventually(lambda: _steady_sample(load.daemon))


def _steady_sample(daemon):
    first = _sample(daemon)
    time.sleep(0.2)
    return first if first == _sample(daemon) else None


def _sample(daemon):
    gauges = dict(re.findall(r"^paddock_(\w+) (\d+)$", daemon.metrics(), re.MULTILINE))
    process = psutil.Process(daemon.process.pid)
    return Sample(
        processes=len(process.children(recursive=True)),
        descriptors=int(gauges["descriptors"]),
        tasks=int(gauges["tasks"]),
        buffered_bytes=int(gauges["buffered_bytes"]),
        memory_mib=round(process.memory_info().rss / limits.MIB, 1),
    )
