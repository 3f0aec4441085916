"""Which addresses OAuth may reach.

A name is trusted only through TLS. One that resolves to a public address here and to a private
one a moment later reaches a host that has no certificate for it, so no request is sent. For the
same reason plain HTTP, and a server's claim to be private itself, need a literal address.
"""

from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Final, Literal

import httpx
import trio

from paddock_supervisor.base.addresses import behind, is_public
from paddock_supervisor.oauth.failures import OAuthFailure, override_remedy, quote_url

_LOOKUP_SECONDS: Final = 5

Zone = Literal["public", "private", "loopback", "link-local", "reserved"]


def parse_url(text: str) -> httpx.URL:
    """Parse with the library that will connect, so the host that is checked is the one reached."""
    try:
        url = httpx.URL(text)
        usable = url.scheme in ("http", "https") and url.host and (url.port or 0) in range(65536)
    except (httpx.InvalidURL, UnicodeError):
        usable = False
    if not usable or url.userinfo:
        raise OAuthFailure(f"`{quote_url(text)}` is not an http(s) URL without a user name")
    return url


def same_origin(one: httpx.URL, other: httpx.URL) -> bool:
    return (one.scheme, one.raw_host, one.port) == (other.scheme, other.raw_host, other.port)


def same_issuer(one: str, other: str) -> bool:
    """An empty path may be written with its slash or without. All else must be identical."""
    short, long = sorted((one, other), key=len)
    return short == long or (f"{short}/" == long and short.count("/") == 2)


def literal_zone(url: httpx.URL) -> Zone | None:
    """The zone of a host that needs no lookup."""
    if url.host == "localhost":
        return "loopback"
    try:
        return _zone(ip_address(url.host))
    except ValueError:
        return None


class AddressGuard:
    """Checks the URLs that one server's metadata and redirects name."""

    def __init__(self, server: httpx.URL, *, allow_private: bool) -> None:
        self._server = server
        self._allowed: set[Zone | None] = {"public"}
        if (own := literal_zone(server)) in ("private", "loopback"):
            self._allowed.add(own)
        if allow_private:
            self._allowed |= {"private", "loopback"}
        self._approved_hosts = {server.raw_host}

    async def approve(self, url: httpx.URL, *, at_server: bool = False) -> None:
        """`at_server` is for what the server itself serves: the operator chose its origin."""
        if at_server and same_origin(url, self._server):
            return
        literal, shown = literal_zone(url), quote_url(str(url))
        if url.raw_host not in self._approved_hosts:
            for zone in [literal] if literal else await _look_up(url):
                if zone not in self._allowed:
                    problem = f"the server leads to {shown}, which is at a {zone} address"
                    remedy = override_remedy("allowPrivateProvider=true")
                    raise OAuthFailure(problem, remedy if zone in ("private", "loopback") else None)
            self._approved_hosts.add(url.raw_host)
        if url.scheme != "https" and literal != "loopback":
            raise OAuthFailure(f"{shown} is plain HTTP, and OAuth needs HTTPS")


async def _look_up(url: httpx.URL) -> list[Zone]:
    """A name that does not resolve passes: in many sandboxes only the proxy resolves names."""
    try:
        with trio.fail_after(_LOOKUP_SECONDS):
            answers = await trio.socket.getaddrinfo(url.raw_host, 0, type=trio.socket.SOCK_STREAM)
    except (OSError, trio.TooSlowError):
        return []
    return [_zone(ip_address(address[0])) for *_, address in answers]


def _zone(address: IPv4Address | IPv6Address) -> Zone:
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    if address.is_loopback:
        return "loopback"
    if behind(address).is_link_local:
        return "link-local"
    if address.is_unspecified or address.is_multicast:
        return "reserved"
    return "public" if is_public(address) else "private"
