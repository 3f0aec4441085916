"""One connection through a server's proxy.

A connection begins in one of three ways: with CONNECT, with a request for a whole URL, or at a
listed loopback port, which is a CONNECT that goes without saying. A tunnel to a host that gets no
key is carried as it is, so HTTP/2, WebSockets and databases pass untouched; only its opening is
read, which must name no other host. One to a brokered host ends here: the proxy answers the TLS
handshake itself, and forwards request by request.
"""

from http import HTTPStatus
from typing import TYPE_CHECKING, Final, NamedTuple

import trio

from paddock_protocol.confinement import Destination, canonical_host, is_loopback
from paddock_supervisor.base.http1 import BadMessage, RequestHead, RequestReader, encode_head
from paddock_supervisor.egress.broker import Broker
from paddock_supervisor.egress.dialing import Dialer, Line, Unreachable
from paddock_supervisor.egress.forwarding import Forwarding
from paddock_supervisor.egress.hosts import Denied
from paddock_supervisor.egress.peers import SharedLoopback
from paddock_supervisor.egress.requests import Origin, prepare, tunnel_destination
from paddock_supervisor.egress.server_names import HANDSHAKE_RECORD, server_names_of
from paddock_supervisor.egress.streams import End, join, until_either_speaks
from paddock_supervisor.observe.denials import Denials

if TYPE_CHECKING:
    from paddock_supervisor.egress.authority import Authority

_IDLE_SECONDS: Final = 120
_HTTP_PORT: Final = 80
_HTTP2_PREFACE: Final = b"PRI * HTTP/2.0\r\n"
_ESTABLISHED: Final = b"HTTP/1.1 200 Connection established\r\n\r\n"


class Brokerage(NamedTuple):
    broker: Broker
    authority: "Authority"


class Conversation:
    """It keeps one line to a host open. `shared` is for a server with no network of its own."""

    def __init__(
        self,
        client: End,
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
        self._line: Line | None = None
        self._line_origin: Origin | None = None

    async def run(self, leads_to: Destination | None) -> None:
        try:
            if leads_to:
                await self._tunnel(leads_to, b"")
            else:
                await self._serve_requests(None)
            return
        except Denied as denial:
            status, reason = 403, self._denials.deny(str(denial), denial.entry)
        except Unreachable as failure:
            status, reason = 502, self._denials.fail(str(failure))
        except BadMessage as error:
            status, reason = error.status, str(error)
        # A database's client would take an HTTP error for a message of its own protocol.
        if not leads_to or self._line_origin:
            await self._refuse(status, reason)

    def close(self) -> None:
        self._client.close()
        self._hang_up()

    async def _serve_requests(self, tunnel: Origin | None) -> None:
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
                return await self._tunnel(tunnel_destination(head), _ESTABLISHED)
            if not await self._forward(requests, head, tunnel):
                return await self._client.linger()

    async def _tunnel(self, destination: Destination, greeting: bytes) -> None:
        line = await self._dial(destination)
        await self._client.send_all(greeting)
        if self._brokerage and self._brokerage.broker.serves(destination):
            return await self._stand_in_for(destination, self._brokerage.authority)
        if self._dialer.allows_by_name(destination):
            # Sites share addresses. A host that speaks first is of a protocol that chooses none.
            await until_either_speaks(self._client, line)
            if _is_plain_http(destination, self._client.unread):
                self._line_origin = Origin(destination, is_secure=False)
                return await self._serve_requests(self._line_origin)
            if self._client.unread:
                await self._require_server_name(destination)
        return await join(self._client, line)

    async def _require_server_name(self, destination: Destination) -> None:
        try:
            with trio.fail_after(_IDLE_SECONDS):
                names = set(map(canonical_host, await server_names_of(self._client)))
        except ValueError:
            raise Denied(f"a tunnel to {destination} began with a malformed TLS hello") from None
        if others := names - {destination.host}:
            raise Denied(f"a tunnel to {destination} named another host, {min(others)}")

    async def _stand_in_for(self, destination: Destination, authority: "Authority") -> None:
        with trio.fail_after(_IDLE_SECONDS):
            # Node asks for a tunnel for plain HTTP too.
            first = await self._client.receive_some()
            self._client.put_back(first)
            self._line_origin = origin = Origin(destination, first[:1] == HANDSHAKE_RECORD[:1])
            if origin.is_secure:
                try:
                    await self._client.start_tls(authority.context_for(destination))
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
        """Whether the client may send another request."""
        broker = self._broker
        request = prepare(head, tunnel, broker)
        # Taken with the values that were filled in, before a rotation can come between.
        is_brokered = broker and broker.serves(request.origin.destination)
        scrubber = broker.scrubber() if broker and is_brokered else None
        line = await self._line_to(request.origin)
        forwarding = Forwarding(self._client, requests, head, line, scrubber)
        await forwarding.run(request)
        if not forwarding.keeps_line:
            self._hang_up()
        return forwarding.keeps_client

    async def _line_to(self, origin: Origin) -> Line:
        destination, is_secure = origin
        line = self._line
        if not (line and self._line_origin == origin and line.is_quiet):
            line = await self._dial(destination, plain_http=not is_secure)
            self._line_origin = origin
        if is_secure and not line.is_verified:
            await line.secure(destination.host)
        return line

    async def _dial(self, destination: Destination, *, plain_http: bool = False) -> Line:
        self._hang_up()
        self._line = line = await self._dialer.dial(destination, plain_http=plain_http)
        # On loopback a key goes out with no certificate asked, so a server could pose as the host.
        shared = self._shared if is_loopback(destination.host) else None
        is_brokered = self._broker and self._broker.serves(destination)
        if shared and is_brokered and await shared.server_holds(destination.port):
            raise Denied(f"a brokered key is not sent to {destination}, where the server listens")
        return line

    def _hang_up(self) -> None:
        if self._line:
            self._line.close()
        self._line = None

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


def _is_plain_http(destination: Destination, opening: bytes) -> bool:
    """The port decides, since a request that is sent byte by byte looks like none."""
    is_other = opening.startswith((HANDSHAKE_RECORD, _HTTP2_PREFACE))
    return destination.port == _HTTP_PORT and bool(opening) and not is_other
