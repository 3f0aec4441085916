"""Reports a process's connections to ports on which nothing listens in its network namespace.

The kernel refuses those itself. keeper/network.py makes a raw socket that gets a copy of each
packet with which it does so.
"""

import socket
import struct
from contextlib import suppress
from typing import Final

import trio

from paddock_protocol.confinement import Destination
from paddock_supervisor.egress.resolver import Resolver
from paddock_supervisor.observe.denials import Denials

_PACKET_BYTES: Final = 512
_REFUSALS_AT_ONCE: Final = 32


async def report_closed_ports(raw: socket.socket, resolver: Resolver, denials: Denials) -> None:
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
                    denial = resolver.hosts.denial_of(meant[0])
                    denials.deny(str(denial), denial.entry)

    with raw, denials.collecting(collect):
        while True:
            await trio.lowlevel.wait_readable(raw)
            collect()
