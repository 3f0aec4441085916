"""The proxy of one server's process.

A connection begins in one of three ways: with CONNECT, with a request for a whole URL, or at a
listed loopback port, which is a CONNECT that goes without saying. A tunnel to a host that gets no
key is carried blindly, so HTTP/2, WebSockets and databases pass untouched. One to a brokered host
ends here: the proxy answers the TLS handshake itself, and forwards request by request.
"""

import logging
import socket
from contextlib import suppress
from http import HTTPStatus
from typing import TYPE_CHECKING, Final, NamedTuple

import trio

from paddock_protocol.confinement import Destination
from paddock_supervisor.base.http1 import BadMessage, RequestHead, RequestReader, encode_head
from paddock_supervisor.egress.broker import Broker
from paddock_supervisor.egress.dialing import Dialer, Line, Unreachable
from paddock_supervisor.egress.forwarding import Forwarding
from paddock_supervisor.egress.hosts import Denied
from paddock_supervisor.egress.peers import uid_of_peer
from paddock_supervisor.egress.requests import Origin, prepare, tunnel_destination
from paddock_supervisor.egress.streams import CONNECTION_LOST, End, join
from paddock_supervisor.observe.denials import Denials

if TYPE_CHECKING:
    from paddock_supervisor.egress.authority import Authority

MOST_CONNECTIONS: Final = 128
IDLE_SECONDS: Final = 120

_ACCEPT_PAUSE_SECONDS: Final = 0.1
_TLS_HANDSHAKE: Final = b"\x16"
_ESTABLISHED: Final = b"HTTP/1.1 200 Connection established\r\n\r\n"

_log: Final = logging.getLogger("paddock")


class Brokerage(NamedTuple):
    broker: Broker
    authority: "Authority"


class Proxy:
    """`only_uid` is for a listener that others can reach too."""

    def __init__(
        self, dialer: Dialer, brokerage: Brokerage | None, denials: Denials, only_uid: int | None
    ) -> None:
        self._dialer = dialer
        self._brokerage = brokerage
        self._denials = denials
        self._only_uid = only_uid
        self._room = trio.Semaphore(MOST_CONNECTIONS)
        # Anyone can connect to a shared listener, and must not take all of the daemon's threads.
        self._lookups = trio.CapacityLimiter(1)

    async def serve(self, listening: socket.socket, leads_to: Destination | None) -> None:
        """Connections past the limit wait in the kernel's queue."""
        listener = trio.SocketListener(trio.socket.from_stdlib_socket(listening))
        async with listener, trio.open_nursery() as connections:
            while True:
                try:
                    tcp = await listener.accept()
                except OSError:
                    await trio.sleep(_ACCEPT_PAUSE_SECONDS)
                    continue
                try:
                    await self._room.acquire()
                except trio.Cancelled:
                    tcp.socket.close()
                    raise
                connections.start_soon(self._attend, tcp, leads_to)

    async def _attend(self, tcp: trio.SocketStream, leads_to: Destination | None) -> None:
        conversation = _Conversation(End(tcp), self._dialer, self._brokerage, self._denials)
        try:
            with suppress(*CONNECTION_LOST, trio.TooSlowError):
                if await self._is_from_server(tcp.socket):
                    await conversation.run(leads_to)
        except Exception:
            _log.exception("a connection through a server's proxy failed")
        finally:
            conversation.close()
            self._room.release()

    async def _is_from_server(self, tcp: trio.socket.SocketType) -> bool:
        if self._only_uid is None:
            return True
        try:
            ends = tcp.getpeername(), tcp.getsockname()
        except OSError:
            return False
        uid = await trio.to_thread.run_sync(uid_of_peer, *ends, limiter=self._lookups)
        if uid not in (None, self._only_uid):
            self._denials.report_stranger(f"a process of uid {uid} tried to use its proxy")
        return uid == self._only_uid


class _Conversation:
    """One connection of the server's, and the one line that is kept open for it."""

    def __init__(
        self, client: End, dialer: Dialer, brokerage: Brokerage | None, denials: Denials
    ) -> None:
        self._client = client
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
            with trio.fail_after(IDLE_SECONDS):
                head = await requests.next_head()
            if head is None:
                return None
            if head.method == "CONNECT":
                if tunnel:
                    raise BadMessage("there is no tunnel within a tunnel to a brokered host")
                self._client.put_back(requests.take_unread())
                return await self._tunnel(tunnel_destination(head), _ESTABLISHED)
            if not await self._forward(requests, head, tunnel):
                return await self._client.linger()

    async def _tunnel(self, destination: Destination, greeting: bytes) -> None:
        self._hang_up()
        self._line = await self._dialer.dial(destination)
        await self._client.send_all(greeting)
        if not (self._brokerage and self._brokerage.broker.serves(destination)):
            return await join(self._client, self._line)
        with trio.fail_after(IDLE_SECONDS):
            # Node asks for a tunnel for plain HTTP too.
            first = await self._client.receive_some()
            self._client.put_back(first)
            self._line_origin = origin = Origin(destination, first.startswith(_TLS_HANDSHAKE))
            if origin.is_secure:
                try:
                    await self._client.start_tls(self._brokerage.authority.context_for(destination))
                except trio.BrokenResourceError:
                    self._denials.fail(
                        f"it broke off TLS for {destination}; it must trust the broker's "
                        "certificate in SSL_CERT_FILE or NODE_EXTRA_CA_CERTS"
                    )
                    raise
        return await self._serve_requests(origin)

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
        if not (self._line and self._line_origin == origin and self._line.is_quiet):
            self._hang_up()
            self._line = await self._dialer.dial(destination, plain_http=not is_secure)
            self._line_origin = origin
        if is_secure and not self._line.verified_as:
            await self._line.secure(destination.host)
        return self._line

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
        with trio.fail_after(IDLE_SECONDS):
            await self._client.send_all(encode_head(start, fields) + body)
        await self._client.linger()
