"""The runtime set's sessions: one for each server, kept open so that it keeps its state."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import trio

from paddock_agent.client import gateway, listings
from paddock_agent.client.gateway import GatewaySession
from paddock_protocol.hello import ListedServer


@dataclass(eq=False)
class _SharedSession:
    """A session that is closed once it is retired and its last user has its answer."""

    session: GatewaySession
    closing: trio.Event = field(default_factory=trio.Event)
    users: int = 0
    retired: bool = False

    def close_if_done(self) -> None:
        if self.retired and not self.users:
            self.closing.set()


@dataclass
class _Slot:
    opening: trio.Lock = field(default_factory=trio.Lock)
    held: _SharedSession | None = None

    def retire(self) -> None:
        if self.held:
            self.held.retired = True
            self.held.close_if_done()
            self.held = None


class SessionPool:
    """A new call goes to a server's current revision. Only calls in flight are fenced."""

    def __init__(self, runtime_dir: str | None, nursery: trio.Nursery) -> None:
        self._runtime_dir = runtime_dir
        self._nursery = nursery
        self._slots: dict[ListedServer, _Slot] = {}

    async def servers(self) -> list[ListedServer]:
        """List the enabled servers, and end the sessions of all others and of older revisions."""
        servers = await trio.to_thread.run_sync(
            listings.list_servers, self._runtime_dir, abandon_on_cancel=True
        )
        for gone in self._slots.keys() - set(servers):
            self._slots.pop(gone).retire()
        return servers

    @contextlib.asynccontextmanager
    async def session_by_name(self, name_or_id: str) -> AsyncIterator[GatewaySession]:
        server = next((s for s in await self.servers() if name_or_id in (s.name, s.id)), None)
        # For a server that is not listed, the daemon's refusal says why.
        opened = (
            self.session(server) if server else gateway.open_session(self._runtime_dir, name_or_id)
        )
        async with opened as session:
            yield session

    @contextlib.asynccontextmanager
    async def session(self, server: ListedServer) -> AsyncIterator[GatewaySession]:
        slot = self._slots.setdefault(server, _Slot())
        async with slot.opening:
            if slot.held is None or slot.held.session.ended:
                slot.retire()
                slot.held = await self._nursery.start(self._hold, server)
            held = slot.held
            assert held
            held.users += 1
        if self._slots.get(server) is not slot:
            slot.retire()
        try:
            yield held.session
        finally:
            held.users -= 1
            held.close_if_done()

    async def _hold(
        self, server: ListedServer, task_status: trio.TaskStatus[_SharedSession]
    ) -> None:
        async with gateway.open_session(self._runtime_dir, server.id) as session:
            held = _SharedSession(session)
            task_status.started(held)
            await held.closing.wait()
