"""Holds a server to its memory and process limits.

They are polled, because Docker and gVisor give no writable cgroup. Only this module's caller knows
of a limit, so a server without one costs nothing.
"""

import contextlib
from collections.abc import Callable
from typing import Final

import psutil
import trio

from paddock_protocol.confinement import Confinement

from .server import ServerProcess

_POLL_SECONDS: Final = 0.25
_MIB: Final = 1 << 20


async def enforce(
    server: ServerProcess, limits: Confinement, report: Callable[[str, str], None]
) -> None:
    """Returns when the tree is gone. That includes a stop, in which a server could still grow."""
    excess = None
    while not await server.is_gone_within(_POLL_SECONDS):
        # Reading /proc takes a descriptor, which the daemon may lack for the moment.
        with contextlib.suppress(OSError):
            if not excess and (excess := await trio.to_thread.run_sync(_excess, server, limits)):
                server.blame(f"was killed, because {excess}")
                report("process.limited", f"process {server.pid} was killed, because {excess}")
            if excess:
                # Again each time, for whatever was forked while the tree was being listed.
                await trio.to_thread.run_sync(server.kill)


def _excess(server: ServerProcess, limits: Confinement) -> str | None:
    members = server.keeper.descendants()
    if limits.processes and len(members) > limits.processes:
        return f"it had {len(members)} processes, past its limit of {limits.processes}"
    if limits.memory_mib:
        most, resident = limits.memory_mib * _MIB, 0
        for member in members:
            with contextlib.suppress(psutil.Error):
                resident += psutil.Process(member.pid).memory_info().rss
        # RSS is quick to read, but counts a shared page once for each process that has it.
        if resident > most and (used := server.usage()[0]) > most:
            return f"it used {-(-used // _MIB)} MiB, past its memory limit of {most // _MIB} MiB"
    return None
