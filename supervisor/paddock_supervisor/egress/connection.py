"""One connection from a server, and how it is carried to its host.

In a network namespace, the server dials its host as it would anywhere, and the connection arrives
here. A server that has only a broker is told to use a proxy, and sends CONNECT or whole URLs.

A connection to a host that gets no key is carried as it is, so HTTP/2, WebSockets and databases
pass untouched. Only its opening is read, which must name no other host. Plain HTTP can name
another host in every request, so it is forwarded request by request. So is all that goes to a
brokered host, for which the proxy answers the TLS handshake itself.
"""

from http import HTTPStatus
from typing import TYPE_CHECKING, Final, NamedTuple

import trio

from paddock_protocol.confinement import WEB_PORTS, Destination, is_loopback
from paddock_supervisor.base.http1 import BadMessage, RequestHead, RequestReader, encode_head
from paddock_supervisor.egress.broker import Broker
from paddock_supervisor.egress.dialing import Dialer, HostStream, Traffic, Unreachable
from paddock_supervisor.egress.forwarding import Forwarding, Origin, prepare, tunnel_destination
from paddock_supervisor.egress.hosts import Denied, HostRoute, Hosts
from paddock_supervisor.egress.opening import HANDSHAKE_RECORD, choose_route, read_opening
from paddock_supervisor.egress.peers import SharedLoopback
from paddock_supervisor.egress.streams import ProxyStream, join
from paddock_supervisor.observe.denials import Denials

if TYPE_CHECKING:
    from paddock_supervisor.egress.authority import Authority

_IDLE_SECONDS: Final = 120
# How long a client may be silent before its host is dialled in case that one speaks first, as
# MySQL and SMTP do. On the web's ports that is rare, and browsers connect ahead of their requests.
_SILENCE_SECONDS: Final = 0.02
_WEB_SILENCE_SECONDS: Final = 2
_ESTABLISHED: Final = b"HTTP/1.1 200 Connection established\r\n\r\n"


class Brokerage(NamedTuple):
    broker: Broker
    authority: "Authority"


class Dialled(NamedTuple):
    """What the server may have meant by the address that it dialled, and what it may reach."""

    routes: list[HostRoute]
    hosts: Hosts


class ProxyConnection:
    """One connection from the server, and the one to a host that it uses at the moment.

    `shared` is given for a server that has no network namespace of its own.
    """

    def __init__(
        self,
        client: ProxyStream,
        dialer: Dialer,
        brokerage: Brokerage | None,
        denials: Denials,
        shared: SharedLoopback | None,
    ) -> None:
        self._client = client
        self._shared = shared
        self._dialer = dialer
        self._brokerage = brokerage
        self._broker = brokerage.broker if brokerage else None
        self._denials = denials
        self._route: HostRoute | None = None
        self._host_stream: HostStream | None = None
        self._host_origin: Origin | None = None
        self._expects_http = False
        self._is_forwarding = False

    async def run(self, dialled: Dialled | None) -> None:
        """`dialled` is given in a namespace. Without it, the client's requests name the hosts."""
        try:
            await (self._serve_dialled(*dialled) if dialled else self._serve_requests(None))
            return
        except Denied as denial:
            status, reason = 403, self._denials.deny(str(denial), denial.entry)
        except Unreachable as failure:
            status, reason = 502, self._denials.fail(str(failure))
        except BadMessage as error:
            status, reason = error.status, str(error)
        # Any other client would take an HTTP error for a message of its own protocol.
        if self._expects_http:
            await self._refuse(status, reason)
        else:
            self.mark_broken()

    def is_allowed_by(self, hosts: Hosts) -> bool:
        if self._host_stream:
            return hosts.allows(self._host_stream.route)
        return self._route is None or self._route.destination in hosts

    def unused_seconds(self) -> float:
        """Zero while the server waits for an answer.

        The proxy cannot see the requests in a tunnel, so there it goes by which side sent last.
        """
        client = self._client
        if (self._is_forwarding or client.peer_sent_last) and not client.peer_has_closed:
            return 0
        return trio.current_time() - client.last_used

    def mark_broken(self) -> None:
        """End with a reset, so that the server does not take what it has read for the whole."""
        self._client.reset_at_close()

    def close(self) -> None:
        self._client.close()
        self._close_host_stream()

    async def _serve_dialled(self, routes: list[HostRoute], hosts: Hosts) -> None:
        allowed = [each for each in routes if each.destination in hosts]
        if allowed and not any(each.is_by_name or self._is_brokered(each) for each in allowed):
            return await join(self._client, await self._dial(allowed[0], "other"))
        await self._wait_for_first_bytes((allowed or routes)[0])
        with trio.fail_after(_IDLE_SECONDS):
            opening = await read_opening(self._client, routes[0].destination)
        self._expects_http = opening.traffic == "http"
        self._route = route = choose_route(routes, hosts, opening)
        early = self._host_stream
        if early and opening.traffic == "other" and not self._is_brokered(route):
            return await join(self._client, early)
        self._close_host_stream()
        if self._is_brokered(route):
            return await self._intercept(route.destination)
        if opening.traffic == "http" and route.is_by_name:
            return await self._serve_requests(Origin(route.destination, is_secure=False))
        traffic: Traffic = "other" if opening.traffic == "other" else "tls"
        return await join(self._client, await self._dial(route, traffic))

    def _is_brokered(self, route: HostRoute) -> bool:
        return bool(self._broker and self._broker.serves(route.destination))

    async def _wait_for_first_bytes(self, guess: HostRoute) -> None:
        """Wait until the client sends or closes, or until its most likely host does."""
        is_web = guess.destination.port in WEB_PORTS
        failure: Exception | None = None

        async def wait_for_client() -> None:
            nonlocal failure
            await self._client.peek()
            failure = None
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(wait_for_client)
            await trio.sleep(_WEB_SILENCE_SECONDS if is_web else _SILENCE_SECONDS)
            try:
                await (await self._dial(guess, "other")).peek()
            except (Denied, Unreachable) as error:
                # The client may only be slow, and may yet name a host that can be reached.
                failure = error
                await trio.sleep(0 if is_web else _WEB_SILENCE_SECONDS)
            nursery.cancel_scope.cancel()
        if failure:
            raise failure

    async def _serve_requests(self, tunnel: Origin | None) -> None:
        self._expects_http = True
        requests = RequestReader(self._client)
        while True:
            with trio.fail_after(_IDLE_SECONDS):
                head = await requests.next_head()
            if head is None:
                return None
            if head.method == "CONNECT":
                if tunnel:
                    raise BadMessage("there is no tunnel within a tunnel")
                self._client.put_back(requests.take_unread())
                return await self._tunnel(HostRoute(tunnel_destination(head)))
            self._is_forwarding = True
            keeps_client = await self._forward(requests, head, tunnel)
            self._is_forwarding = False
            if not keeps_client:
                return await self._client.linger()

    async def _tunnel(self, route: HostRoute) -> None:
        host_stream = await self._dial(route, "tls")
        await self._client.send_all(_ESTABLISHED)
        if self._is_brokered(route):
            return await self._intercept(route.destination)
        return await join(self._client, host_stream)

    async def _intercept(self, destination: Destination) -> None:
        assert self._brokerage
        with trio.fail_after(_IDLE_SECONDS):
            # Node asks for a tunnel for plain HTTP too.
            await self._client.peek()
            is_secure = self._client.unread[:1] == HANDSHAKE_RECORD[:1]
            self._host_origin = origin = Origin(destination, is_secure)
            if is_secure:
                try:
                    await self._client.start_tls(self._brokerage.authority.context_for(destination))
                except trio.BrokenResourceError:
                    self._denials.fail(
                        f"it broke off TLS for {destination}; it must trust the broker's "
                        "certificate in SSL_CERT_FILE or NODE_EXTRA_CA_CERTS"
                    )
                    raise
        await self._serve_requests(origin)

    async def _forward(
        self, requests: RequestReader, head: RequestHead, tunnel: Origin | None
    ) -> bool:
        """Forward one request, and return whether the client may send another."""
        broker = self._broker
        request = prepare(head, tunnel, broker)
        # Taken before anything is awaited, so it knows the value that was just filled in.
        is_brokered = broker and broker.serves(request.origin.destination)
        scrubber = broker.scrubber() if broker and is_brokered else None
        host_stream = await self._host_stream_to(request.origin)
        forwarding = Forwarding(self._client, requests, head, host_stream, scrubber)
        try:
            await forwarding.run(request)
        except Unreachable as failure:
            if not forwarding.is_answered:
                raise
            # The reply is under way, so all that the client can be shown is that it breaks off.
            self._denials.fail(str(failure))
        if not forwarding.keeps_host:
            self._close_host_stream()
        return forwarding.keeps_client

    async def _host_stream_to(self, origin: Origin) -> HostStream:
        destination, is_secure = origin
        host_stream = self._host_stream
        if not (host_stream and self._host_origin == origin and host_stream.is_quiet):
            route = HostRoute(destination, self._route.addresses if self._route else None)
            host_stream = await self._dial(route, "tls" if is_secure else "http")
            self._host_origin = origin
        if is_secure and not host_stream.is_verified:
            await host_stream.secure(destination.host)
        return host_stream

    async def _dial(self, route: HostRoute, traffic: Traffic) -> HostStream:
        self._close_host_stream()
        self._host_stream = host_stream = await self._dialer.dial(route, traffic)
        # On loopback a key is sent without a certificate, so the server could pose as the host.
        host, port = destination = route.destination
        shared = self._shared if is_loopback(host) and self._is_brokered(route) else None
        if shared and await shared.server_holds(port):
            raise Denied(f"a brokered key is not sent to {destination}, where the server listens")
        return host_stream

    def _close_host_stream(self) -> None:
        if self._host_stream:
            self._host_stream.close()
        self._host_stream = None

    async def _refuse(self, status: int, reason: str) -> None:
        body = f"Paddock's proxy: {reason}\n".encode()
        fields = [
            (b"Content-Type", b"text/plain; charset=utf-8"),
            (b"Content-Length", b"%d" % len(body)),
            (b"Connection", b"close"),
        ]
        start = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode()
        with trio.fail_after(_IDLE_SECONDS):
            await self._client.send_all(encode_head(start, fields) + body)
        await self._client.linger()
