"""The server's side of an HTTP/1.1 connection, which serves one request after another.

Each connection has a task, but a run of quick calls never wakes it. While it sleeps, the task that
gets an answer writes it, and the task of `Arrivals` ends that request and begins the next. The
connection's task takes over for anything that must be awaited.

A write that fails, stalls or is cancelled halfway closes the connection's slot, which cancels the
handler. So a handler need not catch any error of the connection. Reading a body can raise
`BadMessage`, which `serve_requests` answers.
"""

import hmac
import math
import os
import re
import select
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import closing, suppress
from functools import lru_cache
from http import HTTPStatus
from typing import Any, Final, TypeAlias

import trio
from msgspec import Struct

from paddock_agent.gateway.arrivals import Arrivals, Incoming
from paddock_agent.gateway.connections import IDLE_SECONDS, Slot
from paddock_supervisor.base import http1
from paddock_supervisor.base.budget import ARRIVAL_SECONDS, STALLED_SECONDS
from paddock_supervisor.base.http1 import BadMessage, RequestHead, RequestReader
from paddock_supervisor.base.tasks import do_nothing

_LINGER_SECONDS: Final = 1.0
_JOINED_BYTES: Final = 256 * 1024
_JSON: Final = b"content-type: application/json\r\n"
_LENGTH: Final = b"%bcontent-length: %d\r\n"
_ABSOLUTE_TARGET: Final = re.compile(
    rb"(?i)https?://([\w.~%-]+|\[[0-9a-f:.]+\])(:[0-9]*)?([/?].*)?"
)


# What is left of a request for the connection's task to await.
Work: TypeAlias = Coroutine[Any, Any, None]


class HttpRequest(Struct, eq=False):
    """One request and its response. `extra_headers` are added to the response.

    `on_end` is called once, when the connection is done with the request or is lost. `is_complete`
    is true once `respond_at_once` has written everything, and the next request is still unread.
    For `resume`, see `Handler`, and for `arrived_at`, see `Session.submit`.
    """

    head: RequestHead
    headers: Mapping[str, str]
    reader: RequestReader
    incoming: Incoming
    stream: trio.SocketStream
    slot: Slot
    keep_alive: bool
    arrived_at: float
    _awaits_continue: bool = False
    extra_headers: http1.Fields = []
    begun: bool = False
    is_complete: bool = False
    resume: Callable[[], Work] | None = None
    on_end: Callable[[], None] = do_nothing
    _chunked: bool = False
    _unsent: bytes = b""

    def accepts(self, media_type: str) -> bool:
        accepted = self.headers.get("accept", "*/*").lower()
        return media_type in accepted or "*/*" in accepted

    def bearer_token(self) -> str:
        """Empty if the request has none."""
        scheme, _, given = self.headers.get("authorization", "").partition(" ")
        return given.strip() if scheme.lower() == "bearer" else ""

    def has_token(self, token: str) -> bool:
        return hmac.compare_digest(self.bearer_token().encode(), token.encode())

    def is_disconnected(self) -> bool:
        """Whether the client is known to have gone, and has not merely stopped sending.

        Over TCP the two look alike until something has been written.
        """
        poll = select.poll()
        poll.register(self.stream.socket, select.POLLHUP)
        return bool(poll.poll(0))

    async def read_some(self) -> bytes:
        """The next piece of the body. Empty at its end."""
        if self._awaits_continue:
            self._awaits_continue = False
            await self._send(http1.CONTINUE)
        with trio.move_on_after(STALLED_SECONDS):
            return await self.reader.read_some()
        raise BadMessage(f"the body stopped midway for {STALLED_SECONDS} s", 408)

    async def discard_body(self) -> None:
        """Read the rest of the body, since a client that is still sending would miss a refusal.

        A client that waits for `100 Continue` is not asked to send it.
        """
        with trio.move_on_after(ARRIVAL_SECONDS):
            while self.reader.within_body and not self._awaits_continue:
                await self.read_some()
            return
        raise BadMessage(f"the body took more than {ARRIVAL_SECONDS} s to arrive", 408)

    async def respond(self, status: int, body: bytes = b"", type_line: bytes = _JSON) -> None:
        """Send a whole response. `type_line` is its Content-Type header, with the line break."""
        head = self._head(status, _LENGTH % (type_line if body else b"", len(body)))
        if self.head.method == "HEAD":
            await self._send(head)
        elif len(body) <= _JOINED_BYTES:
            await self._send(head + body)
        else:
            await self._send(head, body)

    def respond_at_once(self, status: int, body: bytes) -> None:
        """Send a short JSON response from any task. `flush` sends what the socket did not take."""
        data = self._head(status, _LENGTH % (_JSON, len(body))) + body
        try:
            written = 0 if self.slot.closed else os.write(self.stream.socket.fileno(), data)
        except OSError:
            written = 0
        self._unsent = data[written:]
        self.is_complete = self.keep_alive and not self._unsent and not self.reader.has_unread

    async def flush(self) -> None:
        if self._unsent:
            await self._send(self._unsent)

    async def begin(self, status: int, length: int | None = None) -> None:
        """Begin a response whose body follows through `write`, up to `end`."""
        if length is not None:
            framing = b"" if status == 204 else b"content-length: %d\r\n" % length
        else:
            self._chunked = self.head.version == "1.1"
            self.keep_alive &= self._chunked
            framing = b"transfer-encoding: chunked\r\n" if self._chunked else b""
        await self._send(self._head(status, framing))

    async def write(self, data: bytes) -> None:
        if not self._chunked:
            await self._send(data)
        elif len(data) <= _JOINED_BYTES:
            await self._send(http1.encode_chunk(data))
        else:
            await self._send(b"%x\r\n" % len(data), data, b"\r\n")

    async def end(self) -> None:
        if self._chunked:
            await self._send(http1.LAST_CHUNK)

    def _head(self, status: int, lines: bytes) -> bytes:
        self.begun = True
        self.keep_alive &= not self._awaits_continue
        if not self.keep_alive:
            lines += b"connection: close\r\n"
        elif self.head.version == "1.0":
            lines += b"connection: keep-alive\r\n"
        start = _status_and_date(status, int(time.time()))
        if self.extra_headers:
            first, _, date = start.partition(b"\r\n")
            start = http1.encode_head(first, self.extra_headers)[:-2] + date
        return b"%b%b\r\n" % (start, lines)

    async def _send(self, *parts: bytes) -> None:
        """Most writes fit the socket's buffer, and then cost no turn of the event loop."""
        socket = self.stream.socket
        try:
            for part in parts:
                rest: bytes | memoryview = part
                while rest and not self.slot.closed:
                    try:
                        written = os.write(socket.fileno(), rest)
                        rest = memoryview(rest)[written:] if written < len(rest) else b""
                    except BlockingIOError:
                        with trio.fail_after(IDLE_SECONDS):
                            await trio.lowlevel.wait_writable(socket)
        except (OSError, trio.TooSlowError):
            self.slot.close()
        except trio.Cancelled:
            self.slot.close()
            raise
        if self.slot.closed:
            await trio.lowlevel.checkpoint()


# Begins a request, in any task, and returns the work that is left. If another task is expected to
# `respond_at_once`, the handler or its work sets the request's `resume`, and the connection's task
# sleeps. If it is woken before the next request has begun, it calls `resume` for the rest.
Handler: TypeAlias = Callable[[HttpRequest], Work | None]


async def serve_requests(
    handle: Handler, arrivals: Arrivals, stream: trio.SocketStream, slot: Slot
) -> None:
    with closing(Incoming(stream, arrivals)) as incoming:
        await _HttpConnection(handle, incoming, stream, slot).serve()


class _HttpConnection:
    def __init__(
        self, handle: Handler, incoming: Incoming, stream: trio.SocketStream, slot: Slot
    ) -> None:
        self._handle = handle
        self._incoming = incoming
        self._stream = stream
        self._slot = slot
        self._reader = RequestReader(incoming)
        # This stands in between requests, and carries the refusal of one that cannot be read.
        self._no_request = self._request_for(RequestHead())
        self._http = self._no_request
        self._work: Work | None = None

    async def serve(self) -> None:
        reader, slot = self._reader, self._slot
        try:
            while head := await reader.next_head():
                await self._answer(head)
                if reader.within_body:
                    await self._http.discard_body()
                if not self._http.keep_alive:
                    break
                self._http = self._no_request
                slot.mark_idle()
                if reader.has_unread or slot.closed:
                    await trio.lowlevel.checkpoint()
            else:
                return
        except BadMessage as error:
            if not self._http.begun:
                text = b"content-type: text/plain\r\n"
                await self._no_request.respond(error.status, f"{error}\n".encode(), text)
        slot.mark_idle()
        await _linger(self._stream)

    async def _answer(self, head: RequestHead) -> None:
        """Answer a request, and those that `_begin_next` begins meanwhile."""
        try:
            self._begin(head)
            while self._work or self._http.resume:
                if work := self._work:
                    self._work = None
                    await work
                    continue
                await self._incoming.wait(self._begin_next)
                if resume := self._http.resume:
                    self._http.resume, self._work = None, resume()
        finally:
            if self._work:
                self._work.close()
            self._end()

    def _begin_next(self, arrived_at: float) -> bool:
        """Begin the next request if it has arrived whole. Returns whether the task may sleep on.

        Waking the connection's task for each request would be a tenth of the cost of a call.
        """
        if not self._http.is_complete or self._slot.limiter.stopping:
            return False
        try:
            head = self._reader.next_if_whole(self._incoming.receive_at_once(http1.READ_BYTES))
        except OSError:
            return False
        if head is None:
            return False
        self._end()
        self._begin(head, arrived_at)
        return self._work is None

    def _begin(self, head: RequestHead, arrived_at: float = math.inf) -> None:
        if not head.target.startswith(b"/"):
            _to_origin_form(head)
        self._http = self._request_for(head, arrived_at)
        self._work = self._handle(self._http)

    def _end(self) -> None:
        http = self._http
        on_end, http.on_end, http.resume = http.on_end, do_nothing, None
        on_end()

    def _request_for(self, head: RequestHead, arrived_at: float = math.inf) -> HttpRequest:
        reader, incoming, stream, slot = self._reader, self._incoming, self._stream, self._slot
        awaits_continue = "expect" in head.headers and head.expects_continue and reader.within_body
        return HttpRequest(
            head,
            head.headers,
            reader,
            incoming,
            stream,
            slot,
            head.keep_alive,
            arrived_at,
            awaits_continue,
        )


def _to_origin_form(head: RequestHead) -> None:
    """Turn `GET http://host/path` into `GET /path`. RFC 9112 has that host replace `Host`."""
    if not (url := _ABSOLUTE_TARGET.fullmatch(head.target)):
        raise BadMessage("the request's target must be a path, or an http URL")
    host, port, rest = url.groups(b"")
    head.headers["host"] = (host + port).decode()
    head.target = b"/" + rest.removeprefix(b"/")


async def _linger(stream: trio.SocketStream) -> None:
    """Closing with bytes unread would reset the connection, and the peer could lose its answer."""
    with trio.move_on_after(_LINGER_SECONDS), suppress(trio.BrokenResourceError):
        await stream.send_eof()
        while await stream.receive_some():
            pass


@lru_cache(maxsize=8)
def _status_and_date(status: int, second: int) -> bytes:
    date = time.strftime("%a, %d %b %Y %H:%M:%S GMT", time.gmtime(second))
    return f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ndate: {date}\r\n".encode()
