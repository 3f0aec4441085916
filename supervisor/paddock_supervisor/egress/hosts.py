"""Which hosts a server may reach, and which addresses their names may stand for."""

from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

from paddock_protocol.confinement import (
    WEB_PORTS,
    Destination,
    HostPattern,
    address_of,
    is_loopback,
)
from paddock_supervisor.base.addresses import is_public

LOOPBACK: Final = "127.0.0.1"


class Denied(Exception):
    """The proxy refuses. `entry` is what to add to `network.allow`, if that would help."""

    def __init__(self, reason: str, entry: str | None = None) -> None:
        super().__init__(reason)
        self.entry = entry

    @classmethod
    def unlisted(cls, destination: Destination) -> "Denied":
        return cls(f"{destination} is not among its hosts", destination.entry)


class Route(NamedTuple):
    """A destination, and the addresses of its host. They are None until it has been looked up."""

    destination: Destination
    addresses: Sequence[str] | None = None

    @property
    def is_by_name(self) -> bool:
        """Whether it leads to one site. An address leads to whichever sites it serves."""
        host = self.destination.host
        return not (address_of(host) or is_loopback(host))


class Hosts:
    """The hosts that are in every one of some lists, such as a server's and the baseline's.

    `localhost` and 127.0.0.1 are one host, since programs mix them freely.
    """

    def __init__(self, *lists: Iterable[str]) -> None:
        self.replace(*lists)

    def replace(self, *lists: Iterable[str]) -> None:
        self._lists = [list(map(HostPattern.parse, entries)) for entries in lists]

    def __contains__(self, destination: Destination) -> bool:
        if address_of(destination.host) and not self._is_usable(destination):
            return False
        return all(_covers(patterns, destination) for patterns in self._lists)

    def ports_of(self, host: str) -> list[int]:
        ports = {port for patterns in self._lists for each in patterns for port in each.ports}
        return [port for port in sorted(ports) if Destination(host, port) in self]

    def listeners(self) -> set[tuple[str, int]]:
        """Where the daemon must listen in the namespace, to get the connections to these hosts.

        The web's ports are always among them, so that most hosts can be added without a restart.
        """
        found = {("0.0.0.0", port) for port in WEB_PORTS}
        for host, ports, _ in (each for patterns in self._lists for each in patterns):
            found |= {("::" if ":" in host else "0.0.0.0", port) for port in ports}
        return found

    def require(self, destination: Destination) -> None:
        if destination not in self:
            raise Denied.unlisted(destination)

    def allows(self, route: Route) -> bool:
        """Whether the destination is listed, and may lead to every one of the route's addresses."""
        destination, addresses = route
        usable = (self._is_usable(Destination(each, destination.port)) for each in addresses or ())
        return destination in self and all(usable)

    def usable_addresses(self, destination: Destination, addresses: Sequence[str]) -> list[str]:
        """The addresses that a listed name may lead to: the public ones, and those listed too.

        The owner of a name could otherwise point it at the sandbox's own services.
        """
        port = destination.port
        usable = [each for each in addresses if self._is_usable(Destination(each, port))]
        if addresses and not usable:
            private = Destination(addresses[0], port)
            reason = f"{destination} leads to the private address {private}, which is not listed"
            raise Denied(reason, private.entry)
        return usable

    def _is_usable(self, target: Destination) -> bool:
        address = address_of(target.host)
        if address and is_public(address):
            return True
        exact = ([each for each in patterns if not each.wildcard] for patterns in self._lists)
        return all(_covers(patterns, target) for patterns in exact)


def spellings_of(destination: Destination) -> list[Destination]:
    if destination.host in ("localhost", LOOPBACK):
        return [Destination(host, destination.port) for host in ("localhost", LOOPBACK)]
    return [destination]


def _covers(patterns: list[HostPattern], destination: Destination) -> bool:
    return any(pattern.covers(each) for each in spellings_of(destination) for pattern in patterns)
