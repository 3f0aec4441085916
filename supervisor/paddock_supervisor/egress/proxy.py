"""The proxy of one server's process: it takes so many connections, and only the server's."""

import logging
import socket
from contextlib import suppress
from typing import Final

import trio

from paddock_protocol.confinement import Destination
from paddock_supervisor.egress.conversation import Brokerage, Conversation
from paddock_supervisor.egress.dialing import Dialer
from paddock_supervisor.egress.peers import SharedLoopback
from paddock_supervisor.egress.streams import CONNECTION_LOST, End
from paddock_supervisor.observe.denials import Denials

MOST_CONNECTIONS: Final = 128

_ACCEPT_PAUSE_SECONDS: Final = 0.1

_log: Final = logging.getLogger("paddock")


class Proxy:
    """`only_uid` is for a listener that others can reach too."""

    def __init__(
        self, dialer: Dialer, brokerage: Brokerage | None, denials: Denials, only_uid: int | None
    ) -> None:
        self._dialer = dialer
        self._brokerage = brokerage
        self._denials = denials
        self._shared = None if only_uid is None else SharedLoopback(only_uid)
        self._room = trio.Semaphore(MOST_CONNECTIONS)

    async def serve(self, listening: socket.socket, leads_to: Destination | None) -> None:
        """Connections past the limit wait in the kernel's queue."""
        listener = trio.SocketListener(trio.socket.from_stdlib_socket(listening))
        async with listener, trio.open_nursery() as connections:
            while True:
                try:
                    tcp = await listener.accept()
                except OSError:
                    await trio.sleep(_ACCEPT_PAUSE_SECONDS)
                    continue
                try:
                    await self._room.acquire()
                except trio.Cancelled:
                    tcp.socket.close()
                    raise
                connections.start_soon(self._attend, tcp, leads_to)

    async def _attend(self, tcp: trio.SocketStream, leads_to: Destination | None) -> None:
        conversation = Conversation(
            End(tcp), self._dialer, self._brokerage, self._denials, self._shared
        )
        try:
            with suppress(*CONNECTION_LOST, trio.TooSlowError):
                if await self._is_from_server(tcp.socket):
                    await conversation.run(leads_to)
        except Exception:
            _log.exception("a connection through a server's proxy failed")
        finally:
            conversation.close()
            self._room.release()

    async def _is_from_server(self, tcp: trio.socket.SocketType) -> bool:
        if not self._shared:
            return True
        uid = await self._shared.uid_of_peer(tcp)
        if uid not in (None, self._shared.uid):
            self._denials.report_stranger(f"a process of uid {uid} tried to use its proxy")
        return uid == self._shared.uid
