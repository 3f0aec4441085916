"""The status of many servers at once."""

from collections.abc import Iterable

import trio

from paddock_protocol.status import ServerStatus
from paddock_supervisor.environment.server import ManagedServer


async def statuses_of(
    servers: Iterable[ManagedServer], *, usage: bool = True
) -> list[ServerStatus]:
    """One thread measures all their processes. That is most of the work, unless `usage` is off."""
    servers = list(servers)
    processes = [process for server in servers for process in server.processes] if usage else []
    if not processes:
        return [server.status({}) for server in servers]
    usages = await trio.to_thread.run_sync(lambda: {each: each.usage() for each in processes})
    return [server.status(usages) for server in servers]


async def status_of(server: ManagedServer) -> ServerStatus:
    return (await statuses_of([server]))[0]
