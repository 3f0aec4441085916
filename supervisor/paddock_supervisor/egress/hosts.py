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
DNS_PORT: Final = 53


class Denied(Exception):
    """The proxy refuses. `entry` is what to add to `network.allow`, if that would help."""

    def __init__(self, reason: str, entry: str | None = None) -> None:
        super().__init__(reason)
        self.entry = entry


class HostRoute(NamedTuple):
    """A destination, and the addresses of its host. They are None until it has been looked up."""

    destination: Destination
    addresses: Sequence[str] | None = None

    @property
    def is_by_name(self) -> bool:
        """Whether it leads to one site. An address leads to whichever sites it serves."""
        host = self.destination.host
        return not (address_of(host) or is_loopback(host))


class Hosts:
    """The hosts that some entries list. With a `baseline`, only those that it lists too."""

    def __init__(self, entries: Iterable[str], baseline: "Hosts | None" = None) -> None:
        self._baseline = baseline
        self.replace(entries)

    def replace(self, entries: Iterable[str]) -> None:
        self._patterns = list(map(HostPattern.parse, entries))

    def __contains__(self, destination: Destination) -> bool:
        if address_of(destination.host) and not self._is_usable(destination):
            return False
        is_listed = any(each.covers(destination) for each in self._patterns)
        return is_listed and self._baseline_allows(destination)

    def ports_of(self, host: str) -> list[int]:
        ports = {port for each in self._patterns for port in each.ports}
        return [port for port in sorted(ports) if Destination(host, port) in self]

    def listeners(self) -> set[tuple[str, int]]:
        """Where the daemon must listen in the namespace, to get the connections to these hosts.

        The web's ports are always among them, so that most hosts can be added without a restart.
        """
        found = {("0.0.0.0", port) for port in WEB_PORTS}
        for host, ports, _ in self._patterns:
            found |= {("::" if ":" in host else "0.0.0.0", port) for port in ports}
        return found

    def denial_of(self, destination: Destination) -> Denied:
        """The refusal of a destination that is not listed."""
        if not self._baseline_allows(destination):
            return Denied(f"{destination} is not among the baseline's hosts")
        return Denied(f"{destination} is not among its hosts", destination.entry)

    def denial_of_name(self, name: str) -> Denied:
        """The refusal of a lookup, which does not tell the port that the server wants."""
        ports = self._baseline.ports_of(name) if self._baseline else WEB_PORTS
        if not ports:
            return Denied(f"{name} is not among the baseline's hosts")
        return Denied(f"{name} is not among its hosts", Destination(name, ports[0]).entry)

    def allows(self, route: HostRoute) -> bool:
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
            denial = self.denial_of(private)
            raise Denied(f"{destination} leads to a private address, and {denial}", denial.entry)
        return usable

    def _is_usable(self, target: Destination) -> bool:
        address = address_of(target.host)
        if address and is_public(address):
            return True
        is_named = any(each.covers(target) for each in self._patterns if not each.wildcard)
        return is_named and (not self._baseline or self._baseline._is_usable(target))

    def _baseline_allows(self, destination: Destination) -> bool:
        return not self._baseline or destination in self._baseline


def spellings_of(destination: Destination) -> list[Destination]:
    if destination.host in ("localhost", LOOPBACK):
        return [Destination(host, destination.port) for host in ("localhost", LOOPBACK)]
    return [destination]
