"""Connects to a host for a server: directly, or through the sandbox's own proxy.

A name is judged before it is looked up, so a refused one never reaches DNS either. It is looked up
once, and the addresses that were judged are the ones dialled.

Whatever blocks runs in threads that are counted apart from the daemon's. A lookup can't be
cancelled, so a server that asked for many slow names would otherwise take them all.
"""

import base64
import math
import os
import ssl
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from socket import IPPROTO_TCP, SO_KEEPALIVE, SOCK_STREAM, SOL_SOCKET, TCP_KEEPIDLE, getaddrinfo
from typing import TYPE_CHECKING, Final, Literal

import trio

from paddock_protocol.confinement import WEB_PORTS, Destination, address_of, is_loopback
from paddock_supervisor.base.http1 import BadMessage, Fields, ResponseReader, encode_head
from paddock_supervisor.egress.hosts import LOOPBACK, HostRoute, Hosts
from paddock_supervisor.egress.streams import CONNECTION_LOST, ProxyStream

if TYPE_CHECKING:
    import httpx

# What a connection carries. The sandbox's proxy gets plain HTTP as whole URLs, and not in a tunnel,
# since many allow tunnels only to port 443.
Traffic = Literal["http", "tls", "other"]

_CONNECT_SECONDS: Final = 30
_PAST_PROXY_SECONDS: Final = 3
_NEXT_ADDRESS_SECONDS: Final = 0.25
_LOOKUP_BEHIND_PROXY_SECONDS: Final = 1
_KEEPALIVE_SECONDS: Final = 60
_LOOKUPS_AT_ONCE: Final = 8
# httpx and the root certificates are loaded in a thread at first need, which takes 0.1 s.
_LOADING: Final = trio.CapacityLimiter(1)


class Unreachable(Exception):
    """An allowed host could not be reached or understood. The message says why."""


class HostStream(ProxyStream):
    """A connection that leads to a host.

    With `proxy_fields` it ends at the sandbox's proxy, which wants those and whole URLs.
    """

    route: HostRoute
    proxy_fields: Fields | None = None
    is_verified = False

    def __init__(self, tcp: trio.SocketStream) -> None:
        super().__init__(tcp)
        # The server's own keepalive probes end at the daemon. Without any, a NAT would forget an
        # idle connection to a database, and the next query would hang.
        tcp.setsockopt(SOL_SOCKET, SO_KEEPALIVE, True)
        tcp.setsockopt(IPPROTO_TCP, TCP_KEEPIDLE, _KEEPALIVE_SECONDS)

    async def secure(self, host: str) -> None:
        context = await trio.to_thread.run_sync(_tls_context, limiter=_LOADING)
        try:
            with trio.fail_after(_CONNECT_SECONDS):
                await self.start_tls(context, host)
        except (*CONNECTION_LOST, trio.TooSlowError) as error:
            if isinstance(cause := error.__cause__, ssl.SSLCertVerificationError):
                problem = f"the daemon does not trust its certificate ({cause.verify_message})"
            else:
                problem = "the TLS handshake failed"
            raise Unreachable(f"cannot reach {host}: {problem}") from None
        self.is_verified = True


class Dialer:
    """`allowed` is None for a server whose network is not limited."""

    def __init__(self, allowed: Hosts | None) -> None:
        self._allowed = allowed
        self._lookups = trio.CapacityLimiter(_LOOKUPS_AT_ONCE)
        # Lookups of outside names may hang, and that of the sandbox's proxy must not wait for them.
        self._proxy_lookups = trio.CapacityLimiter(_LOOKUPS_AT_ONCE)

    async def is_proxied(self, destinations: list[Destination]) -> bool:
        """Whether the sandbox's proxy would be used for any of them."""
        try:
            for destination in destinations:
                if await _proxy_for(destination, "http" if destination.port == 80 else "tls"):
                    return True
        except OSError:
            # A proxy is set, but is unusable. The attempt to connect will say so.
            return True
        return False

    async def look_up(self, host: str, *, is_proxied: bool) -> list[str]:
        # In many sandboxes only the proxy can look up outside names.
        with trio.move_on_after(_LOOKUP_BEHIND_PROXY_SECONDS if is_proxied else math.inf):
            return await _look_up(host, self._lookups)
        return []

    async def dial(self, route: HostRoute, traffic: Traffic) -> HostStream:
        """Raises `Denied` or `Unreachable`."""
        destination = route.destination
        if self._allowed and destination not in self._allowed:
            raise self._allowed.denial_of(destination)
        try:
            with trio.fail_after(_CONNECT_SECONDS):
                proxy = await _proxy_for(destination, traffic)
                addresses = await self._addresses(route, traffic, is_proxied=bool(proxy))
                host_stream = await self._open(destination, addresses, proxy, traffic)
        except trio.TooSlowError:
            problem = f"no answer within {_CONNECT_SECONDS} s"
        except OSError as error:
            problem = error.strerror or str(error)
        except (BadMessage, *CONNECTION_LOST):
            problem = "the sandbox's proxy broke off"
        else:
            host_stream.route = HostRoute(destination, addresses)
            # The list may have changed meanwhile.
            if self._allowed and not self._allowed.allows(host_stream.route):
                host_stream.close()
                raise self._allowed.denial_of(destination)
            return host_stream
        raise Unreachable(f"cannot reach {destination}: {problem}")

    async def _addresses(
        self, route: HostRoute, traffic: Traffic, *, is_proxied: bool
    ) -> Sequence[str]:
        destination, addresses = route
        # A direct connection needs an address, and the earlier lookup may only have been slow.
        is_direct = not is_proxied or _prefers_direct(destination, traffic)
        if addresses is None or (is_direct and not addresses):
            if is_proxied and not self._allowed:
                return []
            addresses = await self.look_up(destination.host, is_proxied=is_proxied)
        return (
            self._allowed.usable_addresses(destination, addresses) if self._allowed else addresses
        )

    async def _open(
        self,
        destination: Destination,
        addresses: Sequence[str],
        proxy: "httpx.Proxy | None",
        traffic: Traffic,
    ) -> HostStream:
        if proxy is None:
            return await _connect(addresses, destination.port)
        if _prefers_direct(destination, traffic):
            with suppress(OSError), trio.move_on_after(_PAST_PROXY_SECONDS):
                return await _connect(addresses, destination.port)
        at = await _look_up(proxy.url.raw_host.decode(), self._proxy_lookups)
        return await _connect_through(proxy, at, None if traffic == "http" else destination)


def _prefers_direct(destination: Destination, traffic: Traffic) -> bool:
    """A database's client ignores the proxy variables, and most proxies refuse its port."""
    return traffic == "other" and destination.port not in WEB_PORTS


async def _proxy_for(destination: Destination, traffic: Traffic) -> "httpx.Proxy | None":
    # Without a proxy, the daemon is spared a thread and the loading of httpx.
    has_proxy = any(name.lower().endswith("_proxy") and os.environ[name] for name in os.environ)
    if not has_proxy or is_loopback(destination.host):
        return None
    url = f"{'http' if traffic == 'http' else 'https'}://{destination}"
    return await trio.to_thread.run_sync(_sandbox_proxy, url, limiter=_LOADING)


def _tls_context() -> ssl.SSLContext:
    from paddock_supervisor.transports.network import tls_context

    return tls_context()


def _sandbox_proxy(url: str) -> "httpx.Proxy | None":
    import httpx

    from paddock_supervisor.transports.network import proxy_for

    try:
        return proxy_for(httpx.URL(url))
    except (httpx.ProxyError, httpx.InvalidURL, UnicodeError) as error:
        raise OSError(str(error)) from None


async def _look_up(host: str, threads: trio.CapacityLimiter) -> list[str]:
    if address_of(host):
        return [host]
    if host == "localhost":
        return [LOOPBACK, "::1"]
    ask = partial(getaddrinfo, host.encode(), 0, type=SOCK_STREAM)
    try:
        answers = await trio.to_thread.run_sync(ask, abandon_on_cancel=True, limiter=threads)
    except OSError:
        return []
    found = (str(address[0]) for *_, address in answers)
    return list(dict.fromkeys(str(address_of(each) or each) for each in found))


async def _connect(addresses: Sequence[str], port: int) -> HostStream:
    """Each address gets a head start on the next, so that a dead one costs little."""
    failure = OSError("its name has no address")
    opened: list[HostStream] = []

    async def attempt(address: str, failed: trio.Event) -> None:
        nonlocal failure
        try:
            opened.append(HostStream(await trio.open_tcp_stream(address, port)))
            nursery.cancel_scope.cancel()
        except OSError as error:
            causes = error.__cause__
            first = causes.exceptions[0] if isinstance(causes, ExceptionGroup) else error
            failure = first if isinstance(first, OSError) else error
            failed.set()

    try:
        async with trio.open_nursery() as nursery:
            for address in addresses:
                failed = trio.Event()
                nursery.start_soon(attempt, address, failed)
                with trio.move_on_after(_NEXT_ADDRESS_SECONDS):
                    await failed.wait()
        if not opened:
            raise failure
        return opened.pop(0)
    finally:
        for spare in opened:
            spare.close()


async def _connect_through(
    proxy: "httpx.Proxy", addresses: list[str], tunnel_to: Destination | None
) -> HostStream:
    host, is_secure = proxy.url.raw_host.decode(), proxy.url.scheme == "https"
    try:
        host_stream = await _connect(addresses, proxy.url.port or (443 if is_secure else 80))
    except OSError as error:
        raise OSError(f"the sandbox's proxy is not there ({error.strerror or error})") from None
    try:
        if proxy.ssl_context:
            await host_stream.start_tls(proxy.ssl_context, host)
        login = proxy.raw_auth and b"Basic " + base64.b64encode(b":".join(proxy.raw_auth))
        fields = [(b"Proxy-Authorization", login)] if login else []
        if tunnel_to:
            await _ask_for_tunnel(host_stream, str(tunnel_to).encode(), fields)
        else:
            host_stream.proxy_fields = fields
    except BaseException:
        host_stream.close()
        raise
    return host_stream


async def _ask_for_tunnel(host_stream: HostStream, authority: bytes, fields: Fields) -> None:
    start = b"CONNECT %b HTTP/1.1" % authority
    await host_stream.send_all(encode_head(start, [(b"Host", authority), *fields]))
    reader = ResponseReader(host_stream)
    answer = await reader.next_head("CONNECT")
    if answer is None:
        raise OSError("the sandbox's proxy broke off")
    if answer.status // 100 != 2:
        raise OSError(f"the sandbox's proxy answered {answer.status}")
    host_stream.put_back(reader.take_unread())
