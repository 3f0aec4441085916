"""The proxy of one server's process: it accepts connections, and limits how many there are."""

import logging
import resource
import socket
from contextlib import suppress
from typing import Final

import trio

from paddock_protocol.confinement import Destination, canonical_host
from paddock_supervisor.egress.closed_ports import report_closed_ports
from paddock_supervisor.egress.connection import Brokerage, Dialled, ProxyConnection
from paddock_supervisor.egress.dialing import Dialer
from paddock_supervisor.egress.hosts import DNS_PORT, Hosts
from paddock_supervisor.egress.name_service import NameService
from paddock_supervisor.egress.peers import SharedLoopback
from paddock_supervisor.egress.resolver import Resolver
from paddock_supervisor.egress.streams import CONNECTION_LOST, ProxyStream
from paddock_supervisor.observe.denials import Denials

MOST_CONNECTIONS: Final = 512
# When a connection is waiting for room, one that has been unused for this long is closed.
UNUSED_SECONDS: Final = 2

_ALWAYS_ALLOWED: Final = 128
_PAUSE_SECONDS: Final = 0.1

_log: Final = logging.getLogger("paddock")


class Proxy:
    """Serves one process. Creating one blocks.

    A process in a network namespace has `hosts`. For any other, `only_uid` restricts the listener,
    which other users can reach too.
    """

    def __init__(
        self,
        hosts: Hosts | None,
        brokerage: Brokerage | None,
        denials: Denials,
        only_uid: int | None,
    ) -> None:
        self._dialer = Dialer(hosts)
        self.resolver = Resolver(hosts, self._dialer) if hosts else None
        self._brokerage = brokerage
        self._denials = denials
        self._shared = None if only_uid is None else SharedLoopback(only_uid)
        self._connections: dict[ProxyConnection, trio.CancelScope] = {}
        self._one_closed = trio.Event()
        # Each takes two of the daemon's file descriptors.
        share = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16
        self._most = min(MOST_CONNECTIONS, max(_ALWAYS_ALLOWED, share))

    async def serve(self, listening: socket.socket) -> None:
        """Serve a socket of the process's namespace, or the shared listener, until cancelled."""
        if self.resolver and listening.type == socket.SOCK_RAW:
            await report_closed_ports(listening, self.resolver, self._denials)
        elif self.resolver and _is_for_dns(listening, self.resolver.hosts):
            await NameService(self.resolver, self._denials).serve(listening)
        else:
            await self._accept(listening)

    def close_unlisted(self, hosts: Hosts) -> None:
        for connection, scope in self._connections.items():
            if not connection.is_allowed_by(hosts):
                connection.mark_broken()
                scope.cancel()

    async def _accept(self, listening: socket.socket) -> None:
        """Connections past the limit wait in the kernel's queue."""
        listener = trio.SocketListener(trio.socket.from_stdlib_socket(listening))
        async with listener, trio.open_nursery() as connections:
            while True:
                try:
                    tcp = await listener.accept()
                except OSError:
                    await trio.sleep(_PAUSE_SECONDS)
                    continue
                try:
                    await self._make_room()
                except trio.Cancelled:
                    tcp.socket.close()
                    raise
                connection = ProxyConnection(
                    ProxyStream(tcp), self._dialer, self._brokerage, self._denials, self._shared
                )
                scope = self._connections[connection] = trio.CancelScope()
                connections.start_soon(self._run, connection, scope, tcp.socket)

    async def _make_room(self) -> None:
        """Wait for a free slot, or close an unused connection: pools and hung hosts keep theirs."""
        while len(self._connections) >= self._most:
            idlest = max(self._connections, key=ProxyConnection.unused_seconds)
            if idlest.unused_seconds() >= UNUSED_SECONDS:
                self._connections.pop(idlest).cancel()
                continue
            with trio.move_on_after(_PAUSE_SECONDS):
                await self._one_closed.wait()

    async def _run(
        self, connection: ProxyConnection, scope: trio.CancelScope, tcp: trio.socket.SocketType
    ) -> None:
        try:
            with scope, suppress(*CONNECTION_LOST, trio.TooSlowError):
                if self.resolver:
                    routes = self.resolver.routes_to(_dialled(tcp))
                    await connection.run(Dialled(routes, self.resolver.hosts))
                elif await self._is_from_server(tcp):
                    await connection.run(None)
        except Exception:
            _log.exception("a connection through a server's proxy failed")
        finally:
            connection.close()
            self._connections.pop(connection, None)
            self._one_closed.set()
            self._one_closed = trio.Event()

    async def _is_from_server(self, tcp: trio.socket.SocketType) -> bool:
        if not self._shared:
            return True
        uid = await self._shared.uid_of_peer(tcp)
        if uid not in (None, self._shared.uid):
            self._denials.report_other_user(f"a process of uid {uid} tried to use its proxy")
        return uid == self._shared.uid


def _is_for_dns(listening: socket.socket, hosts: Hosts) -> bool:
    """If a host is listed with the port of DNS, TCP connections to that port are for the host."""
    address, port, *_ = listening.getsockname()
    is_free = port == DNS_PORT and (address, port) not in hosts.listeners()
    return is_free or listening.type == socket.SOCK_DGRAM


def _dialled(tcp: trio.socket.SocketType) -> Destination:
    """Every address is local in the namespace, so our end has the one that the server dialled."""
    address, port, *_ = tcp.getsockname()
    return Destination(canonical_host(address.partition("%")[0]), port)
