"""How the blocking client sends a request to `control.sock`.

Loading httpx takes longer than all else that a command does, and a local socket needs none of its
proxies, TLS or pooling. Each request gets a connection of its own, so threads share nothing.
"""

import contextlib
import socket
from collections.abc import Iterator
from typing import Final

import httptools

from paddock_agent.client.address import SocketAddress
from paddock_agent.client.wire import ApiRequest, ReplyHead, lost_reply

_READ_BYTES: Final = 256 * 1024


class SocketSender:
    def __init__(self, address: SocketAddress, timeout: float | None) -> None:
        self._address = address
        self._timeout = timeout

    @contextlib.contextmanager
    def send(self, request: ApiRequest) -> Iterator[tuple[ReplyHead, Iterator[bytes]]]:
        """Gives the head of the reply, and the pieces of its body as they arrive."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(self._timeout)
            try:
                connection.connect(self._address.where)
            except OSError as error:
                raise self._address.unreachable(error) from error
            # The daemon may refuse a request, and hang up, before it has read the whole body.
            with self._reply_errors(), contextlib.suppress(ConnectionError):
                connection.sendall(_encode(request))
            if request.is_slow:
                connection.settimeout(None)
            reader = _ReplyReader(connection)
            with self._reply_errors():
                head = reader.read_head()
            yield head, self._body(reader)

    def close(self) -> None:
        """No connection outlasts its request."""

    def _body(self, reader: "_ReplyReader") -> Iterator[bytes]:
        with self._reply_errors():
            yield from reader.read_body()

    @contextlib.contextmanager
    def _reply_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise lost_reply(self._address, timed_out=isinstance(error, TimeoutError)) from error


class _ReplyReader:
    """Reads one reply. httptools calls the methods whose names begin with `on_`."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._parser = httptools.HttpResponseParser(self)
        self._request_id: str | None = None
        self._head: ReplyHead | None = None
        self._pieces: list[bytes] = []
        self._is_complete = False

    def read_head(self) -> ReplyHead:
        while self._head is None:
            self._receive()
        return self._head

    def read_body(self) -> Iterator[bytes]:
        while True:
            pieces, self._pieces = self._pieces, []
            yield from pieces
            if self._is_complete:
                return
            self._receive()

    def _receive(self) -> None:
        if not (data := self._connection.recv(_READ_BYTES)):
            raise ConnectionError("the connection ended before the reply did")
        self._parser.feed_data(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"x-request-id":
            self._request_id = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self._head = ReplyHead(self._parser.get_status_code(), self._request_id)

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        self._is_complete = True


def _encode(request: ApiRequest) -> bytes:
    headers = {"Host": "paddock", "Content-Length": len(request.body), **request.headers}
    fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{request.method} {request.target} HTTP/1.1\r\n{fields}\r\n".encode() + request.body
