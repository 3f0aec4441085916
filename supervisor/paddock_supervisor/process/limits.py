"""Enforces a server's memory and process limits.

They are polled, because Docker and gVisor give no writable cgroup. Only a server that has a limit
is polled. A process must run in order to fork or to take memory, so a tree whose CPU clocks stand
still is not measured again. Reading those clocks costs a hundredth of what a measurement does.
"""

import contextlib
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Final

import trio

from paddock_protocol.confinement import Confinement
from paddock_protocol.remedies import Remedy

from .failure import CannotStart
from .keeper import tree
from .server import ServerProcess

_POLL_SECONDS: Final = 0.25
_MIB: Final = 1 << 20
# The kernel can add a little to an idle process, as when it merges its pages into huge ones.
_LONGEST_IDLE_SECONDS: Final = 60

# The nanoseconds of CPU time that each process has used, by its pid.
_Clocks = dict[int, int]


class SizeLimits:
    """One task watches the clocks of all limited servers, so the daemon wakes once for them all."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._waiting: dict[trio.Event, _Clocks | None] = {}
        self._is_polling = False

    async def enforce(
        self, server: ServerProcess, limits: Confinement, report: Callable[[str, str], None]
    ) -> None:
        """Poll until the process tree is gone. That includes a stop, during which it can grow."""
        excess = None
        gauge = _Gauge(server, limits)
        # Trio's shared threads can all be taken by slow work, and the limit must hold even then.
        in_thread = partial(trio.to_thread.run_sync, limiter=trio.CapacityLimiter(1))
        while True:
            await self._wait_for_change(gauge.clocks)
            if await server.is_gone_within(0):
                return
            # Reading /proc takes a descriptor, which the daemon may lack for the moment.
            with contextlib.suppress(OSError):
                if not excess and (excess := await in_thread(gauge.measure)):
                    server.set_ending(f"was killed, because {excess}")
                    report("process.limited", f"process {server.pid} was killed, because {excess}")
                if excess:
                    # This is repeated, to catch what was forked while the tree was being listed.
                    await in_thread(server.kill)

    async def _wait_for_change(self, clocks: _Clocks | None) -> None:
        """Wait for a poll at which the clocks have moved. Without any, that is the next poll."""
        self._waiting[changed := trio.Event()] = clocks
        if not self._is_polling:
            self._is_polling = True
            self._nursery.start_soon(self._poll)
        with trio.move_on_after(_LONGEST_IDLE_SECONDS):
            await changed.wait()
        del self._waiting[changed]

    async def _poll(self) -> None:
        while self._waiting:
            await trio.sleep(_POLL_SECONDS)
            for changed, clocks in self._waiting.items():
                if not clocks or _read_clocks(clocks) != clocks:
                    changed.set()
        self._is_polling = False


class _Gauge:
    """Measures one tree. If there are `clocks`, it is within its limits until they move."""

    def __init__(self, server: ServerProcess, limits: Confinement) -> None:
        self._server = server
        self._limits = limits
        self._pids: set[int] = set()
        self._last_clocks: _Clocks | None = None
        self.clocks: _Clocks | None = None

    def measure(self) -> str | None:
        """Returns a phrase that says which limit is exceeded, if one is. This blocks."""
        self.clocks = None
        # They are read first, so that whatever happens during the measurement moves them.
        clocks = _read_clocks(self._pids)
        earlier, self._last_clocks = self._last_clocks, clocks
        members = self._server.keeper.descendants()
        self._pids = {self._server.keeper.pid, *(member.pid for member in members)}
        if self._limits.processes and len(members) > self._limits.processes:
            return f"it had {len(members)} processes, past its limit of {self._limits.processes}"
        # RSS is quick to read, but counts a shared page once for each process that has it.
        mib = self._limits.memory_mib
        if mib and sum(member.memory_bytes(pss=False) for member in members) > mib * _MIB:
            # PSS grows when other processes let go of a shared page, so no clocks are kept.
            if (used := self._server.usage()[0]) > mib * _MIB:
                return f"it used {-(-used // _MIB)} MiB, past its memory limit of {mib} MiB"
        elif members and clocks and clocks == earlier and clocks.keys() == self._pids:
            # Two measurements must agree, since one that lacks a descriptor misses processes.
            # A kernel that counts in whole ticks, such as gVisor's, can miss a short run.
            self.clocks = clocks if all(each % 1_000_000 for each in clocks.values()) else None
        return None


def _read_clocks(pids: Iterable[int]) -> _Clocks | None:
    """None if a process has gone. Any user may read these, and they count all of its threads."""
    try:
        # This is the id that `clock_getcpuclockid` returns, which Python lacks.
        return {pid: time.clock_gettime_ns(~pid << 3 | 2) for pid in pids}
    except OSError:
        return None


def require_visible(server: ServerProcess, limits: Confinement, name: str) -> None:
    if tree.is_hidden(server.pid):
        parts = {"memory": limits.memory_mib, "processes": limits.processes}
        raise CannotStart(
            "a memory or process limit needs to see its processes, which /proc hides (hidepid)",
            Remedy("lift_limit", name, tuple(part for part in parts if parts[part])),
        )
