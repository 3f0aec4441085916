"""Serves the two sockets of a network namespace that take no connections.

One gets the process's DNS queries, whichever name server they are addressed to. The other gets a
copy of each packet with which the kernel refuses a connection to a port that nobody listens on.
keeper/network.py makes both.
"""

import importlib
import logging
import socket
import struct
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Final

import trio

from paddock_protocol.confinement import Destination, address_of, canonical_host
from paddock_supervisor.egress.hosts import Denied
from paddock_supervisor.egress.resolver import Resolver
from paddock_supervisor.observe.denials import Denials

if TYPE_CHECKING:
    from paddock_supervisor.egress.dns_messages import Query

_PACKET_BYTES: Final = 512
_ANCILLARY_BYTES: Final = 64
_QUERIES_AT_ONCE: Final = 256
_REFUSALS_AT_ONCE: Final = 32
_REVERSE_ZONES: Final = (".in-addr.arpa", ".ip6.arpa")
_DNS_MESSAGES: Final = "paddock_supervisor.egress.dns_messages"

_log: Final = logging.getLogger("paddock")


async def answer_queries(listening: socket.socket, resolver: Resolver, denials: Denials) -> None:
    """Queries past the limit wait in the kernel's queue."""
    room = trio.Semaphore(_QUERIES_AT_ONCE)

    async def answer(packet: bytes, addressed_to: list[Any], client: Any) -> None:
        try:
            with suppress(ValueError, OSError):
                query = messages.Query(packet)
                reply = query.reply(await _addresses_for(query, resolver, denials))
                # A client accepts a reply only from the address to which it sent the query.
                await udp.sendmsg([reply], addressed_to, 0, client)
        except Exception:
            _log.exception("a server's DNS query could not be answered")
        finally:
            room.release()

    with trio.socket.from_stdlib_socket(listening) as udp:
        await trio.lowlevel.wait_readable(udp)
        messages = await trio.to_thread.run_sync(importlib.import_module, _DNS_MESSAGES)
        async with trio.open_nursery() as queries:
            while True:
                await room.acquire()
                packet, ancillary, _, client = await udp.recvmsg(_PACKET_BYTES, _ANCILLARY_BYTES)
                queries.start_soon(answer, packet, ancillary, client)


async def _addresses_for(query: "Query", resolver: Resolver, denials: Denials) -> list[str] | None:
    """None if the name does not exist. A listed name has no records but its IPv4 addresses."""
    try:
        name = canonical_host(query.name)
    except ValueError:
        denials.deny("it looked up a name that no host can have", None)
        return None
    if name.endswith(_REVERSE_ZONES) or address_of(name):
        return None
    try:
        if query.wants_ipv4:
            return await resolver.resolve(name) or None
        return [] if resolver.is_listed(name) else None
    except Denied as denial:
        denials.deny(str(denial), denial.entry)
        return None


async def report_closed_ports(raw: socket.socket, resolver: Resolver, denials: Denials) -> None:
    """Record the connections to unlisted ports, which never reach a listener of the proxy."""

    def collect() -> None:
        with suppress(BlockingIOError):
            for _ in range(_REFUSALS_AT_ONCE):
                packet, (address, _) = raw.recvfrom(_PACKET_BYTES, socket.MSG_DONTWAIT)
                # The TCP header follows the IP header, and begins with the port that refused.
                (port,) = struct.unpack_from("!H", packet, (packet[0] & 0xF) * 4)
                meant = [
                    each.destination for each in resolver.routes_to(Destination(address, port))
                ]
                if not any(each in resolver.hosts for each in meant):
                    denial = Denied.unlisted(meant[0])
                    denials.deny(str(denial), denial.entry)

    with raw, denials.collecting(collect):
        while True:
            await trio.lowlevel.wait_readable(raw)
            collect()
