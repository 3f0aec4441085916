"""Answers the DNS queries of a process in a network namespace, whichever server they are for."""

import importlib
import logging
import socket
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Final

import trio

from paddock_protocol.confinement import address_of, canonical_host
from paddock_supervisor.egress.hosts import Denied
from paddock_supervisor.egress.resolver import Resolver
from paddock_supervisor.egress.streams import CONNECTION_LOST
from paddock_supervisor.observe.denials import Denials

if TYPE_CHECKING:
    from paddock_supervisor.egress.dns_messages import Query

_UDP_BYTES: Final = 512
_TCP_BYTES: Final = 65535
_ANCILLARY_BYTES: Final = 64
_QUERIES_AT_ONCE: Final = 256
_CONNECTIONS_AT_ONCE: Final = 16
_FORWARDED_AT_ONCE: Final = 8
_IDLE_SECONDS: Final = 10
_PAUSE_SECONDS: Final = 0.1
_REVERSE_ZONES: Final = (".in-addr.arpa", ".ip6.arpa")
_DNS_MESSAGES: Final = "paddock_supervisor.egress.dns_messages"

_log: Final = logging.getLogger("paddock")


class NameService:
    """Queries and connections past its limits wait in the kernel's queues."""

    def __init__(self, resolver: Resolver, denials: Denials) -> None:
        self._resolver = resolver
        self._denials = denials
        self._threads = trio.CapacityLimiter(_FORWARDED_AT_ONCE)

    async def serve(self, listening: socket.socket) -> None:
        with trio.socket.from_stdlib_socket(listening) as served:
            await trio.lowlevel.wait_readable(served)
            await trio.to_thread.run_sync(importlib.import_module, _DNS_MESSAGES)
            is_udp = served.type == socket.SOCK_DGRAM
            await (self._serve_udp(served) if is_udp else self._serve_tcp(served))

    async def _serve_udp(self, udp: trio.socket.SocketType) -> None:
        room = trio.Semaphore(_QUERIES_AT_ONCE)

        async def answer(packet: bytes, addressed_to: list[Any], client: Any) -> None:
            with suppress(OSError):
                if reply := await self._answer(packet, _UDP_BYTES):
                    # A client accepts a reply only from the address to which it sent the query.
                    await udp.sendmsg([reply], addressed_to, 0, client)
            room.release()

        async with trio.open_nursery() as queries:
            while True:
                await room.acquire()
                packet, ancillary, _, client = await udp.recvmsg(_UDP_BYTES, _ANCILLARY_BYTES)
                queries.start_soon(answer, packet, ancillary, client)

    async def _serve_tcp(self, listener: trio.socket.SocketType) -> None:
        """A client uses TCP for a long reply, or for all with `use-vc` in resolv.conf."""
        room = trio.Semaphore(_CONNECTIONS_AT_ONCE)

        async def answer(tcp: trio.socket.SocketType) -> None:
            with tcp, suppress(*CONNECTION_LOST), trio.move_on_after(_IDLE_SECONDS) as idle:
                stream, unread = trio.SocketStream(tcp), b""
                async for data in stream:
                    unread += data
                    # Each message follows its length, which takes two bytes.
                    while len(unread) >= (end := 2 + int.from_bytes(unread[:2])):
                        packet, unread = unread[2:end], unread[end:]
                        if reply := await self._answer(packet, _TCP_BYTES):
                            await stream.send_all(len(reply).to_bytes(2) + reply)
                            idle.relative_deadline = _IDLE_SECONDS
                        await trio.lowlevel.checkpoint()
            room.release()

        async with trio.open_nursery() as connections:
            while True:
                await room.acquire()
                try:
                    tcp, _ = await listener.accept()
                except OSError:
                    room.release()
                    await trio.sleep(_PAUSE_SECONDS)
                else:
                    connections.start_soon(answer, tcp)

    async def _answer(self, packet: bytes, most_bytes: int) -> bytes | None:
        """None for a packet that is no query."""
        from paddock_supervisor.egress.dns_messages import Query

        try:
            query = Query(packet)
            await self._resolve(query)
            return query.reply(most_bytes)
        except ValueError:
            return None
        except Exception:
            _log.exception("a server's DNS query could not be answered")
            return None

    async def _resolve(self, query: "Query") -> None:
        """A query that is given no answer here is told that its name does not exist."""
        try:
            name = canonical_host(query.name)
        except ValueError:
            self._denials.deny("it looked up a name that no host can have", None)
            return
        try:
            if name.endswith(_REVERSE_ZONES) or address_of(name):
                return
            if query.wants_ipv4:
                if addresses := await self._resolver.resolve(name):
                    query.answer_with(addresses)
            elif self._resolver.is_listed(name):
                query.answer_with([])
                if query.is_forwarded:
                    await trio.to_thread.run_sync(
                        query.forward, name, abandon_on_cancel=True, limiter=self._threads
                    )
        except Denied as denial:
            self._denials.deny(str(denial), denial.entry)
