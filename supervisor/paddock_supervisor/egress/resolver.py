"""Resolves names for a process in a network namespace, and remembers what it has answered.

A connection in the namespace shows only the address that was dialled. The answers that were given
lead back from that address to the names for which the process may have dialled it.
"""

import functools
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Address
from typing import Final

from paddock_protocol.confinement import Destination, address_of, canonical_host
from paddock_supervisor.egress.dialing import Dialer
from paddock_supervisor.egress.hosts import HostRoute, Hosts

HOSTS_FILE = "/etc/hosts"
RESOLV_CONF = "/etc/resolv.conf"

# A name that has no IPv4 address, or that only the sandbox's proxy can resolve, gets one from
# 11.0.0.0/8. That block has no public services, yet clients that refuse private and reserved
# addresses accept it. Such an address never leaves the namespace.
_MADE_UP: Final = IPv4Address("11.0.0.0")
_MADE_UP_COUNT: Final = 2**24
_MOST_REMEMBERED: Final = 4096
# This many fit in a DNS message of 512 bytes, beside the longest name.
_MOST_ADDRESSES: Final = 8


class Resolver:
    """Creating one reads resolv.conf, which blocks."""

    def __init__(self, hosts: Hosts, dialer: Dialer) -> None:
        self.hosts = hosts
        self._dialer = dialer
        # Maps an address and the name that it was given for to that name's real addresses.
        self._answers: dict[tuple[str, str], list[str]] = {}
        settings = list(_lines_of(RESOLV_CONF))
        domains = (each for key, *rest in settings if key in ("search", "domain") for each in rest)
        self._suffixes = sorted((f".{each.lower().strip('.')}" for each in domains), key=len)
        # A resolver passes over a name server that it has no route to, if there is another.
        name_servers = ["".join(rest) for key, *rest in settings if key == "nameserver"]
        self.needs_ipv6 = bool(name_servers) and all(":" in each for each in name_servers)

    def is_listed(self, name: str) -> bool:
        """Raises `Denied` for an unlisted name, except for a listed one with a search domain.

        A resolver tries each name with every search domain appended, which is no attempt of the
        server's own.
        """
        if self.hosts.ports_of(name):
            return True
        if not self.hosts.ports_of(meant := self._without_search_domain(name)):
            raise self.hosts.denial_of_name(meant)
        return False

    async def resolve(self, name: str) -> list[str]:
        """The IPv4 addresses to answer with, or none if there is no such name. Raises `Denied`.

        An unlisted name is never looked up, since it could spell data for its name server.
        """
        if not self.is_listed(name):
            return []
        destinations = [Destination(name, port) for port in self.hosts.ports_of(name)]
        is_proxied = await self._dialer.is_proxied(destinations)
        made_up = str(_MADE_UP + zlib.crc32(name.encode()) % _MADE_UP_COUNT)
        # Where there is no DNS a lookup may take a second to fail, so it is not repeated.
        is_unknown = self._answers.get((made_up, name)) == []
        real = [] if is_unknown else await self._dialer.look_up(name, is_proxied=is_proxied)
        if not real and (not is_proxied or self._is_guess(name)):
            return []
        usable = self._usable(destinations, real)
        answer = [each for each in usable if ":" not in each][:_MOST_ADDRESSES] or [made_up]
        for address in answer:
            self._answers.pop((address, name), None)
            self._answers[address, name] = real
        while len(self._answers) > _MOST_REMEMBERED:
            del self._answers[next(iter(self._answers))]
        return answer

    def routes_to(self, dialled: Destination) -> list[HostRoute]:
        """What the process may have meant: the latest name first, and the address itself last."""
        address, port = dialled
        routes, is_real = [], True
        for (given, name), real in reversed(self._answers.items()):
            if given == address:
                # The others are tried if the one that the process chose does not answer.
                ordered = sorted(real, key=lambda each: each != address)
                routes.append(HostRoute(Destination(name, port), ordered))
                is_real = is_real and address in real
        routes += [HostRoute(Destination(name, port)) for name in _names_in_hosts_file(address)]
        return [*routes, HostRoute(dialled)] if is_real else routes

    def _usable(self, destinations: list[Destination], addresses: list[str]) -> list[str]:
        """The addresses that are usable on any of the ports. Raises `Denied` if none is."""
        usable = [
            address
            for address in addresses
            if any(self.hosts.allows(HostRoute(each, [address])) for each in destinations)
        ]
        return usable or self.hosts.usable_addresses(destinations[-1], addresses)

    def _is_guess(self, name: str) -> bool:
        """Whether it is a whole listed name with a search domain appended, as `*` lets through."""
        meant = self._without_search_domain(name)
        return meant != name and "." in meant and bool(self.hosts.ports_of(meant))

    def _without_search_domain(self, name: str) -> str:
        longest = next((each for each in reversed(self._suffixes) if name.endswith(each)), "")
        return name.removesuffix(longest)


def _names_in_hosts_file(address: str) -> list[str]:
    """A process finds these without asking DNS."""
    try:
        status = os.stat(HOSTS_FILE)
    except OSError:
        return []
    return _read_hosts_file((status.st_ino, status.st_mtime_ns, status.st_size)).get(address, [])


@functools.lru_cache(1)
def _read_hosts_file(version: object) -> dict[str, list[str]]:
    """Maps addresses to their names. `version` is only the key of the cache."""
    table: dict[str, list[str]] = {}
    for address, *names in _lines_of(HOSTS_FILE):
        for name in names:
            with suppress(ValueError):
                table.setdefault(str(address_of(address)), []).append(canonical_host(name))
    return table


def _lines_of(path: str) -> Iterator[list[str]]:
    """The words of each line that has any outside a comment."""
    with suppress(OSError), open(path, encoding="ascii", errors="replace") as file:
        yield from filter(None, (line.partition("#")[0].split() for line in file))
