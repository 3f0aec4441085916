"""How the clients send a request to `control.sock`.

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

READ_BYTES: Final = 256 * 1024


class SocketSender:
    def __init__(self, address: SocketAddress, timeout: float | None) -> None:
        self._address = address
        self._timeout = timeout

    @contextlib.contextmanager
    def send(self, request: ApiRequest) -> Iterator[tuple[ReplyHead, Iterator[bytes]]]:
        """Gives the head of the reply, and the pieces of its body as they arrive."""
        reply = ReplyParser()

        def receive() -> None:
            with reply_errors(self._address):
                reply.feed(connection.recv(READ_BYTES))

        def body() -> Iterator[bytes]:
            yield reply.take_body()
            while not reply.is_complete:
                receive()
                yield reply.take_body()

        with connect(self._address, self._timeout) as connection:
            # The daemon may refuse a request, and hang up, before it has read the whole body.
            with reply_errors(self._address), contextlib.suppress(ConnectionError):
                connection.sendall(encode_request(request))
            if request.is_slow:
                connection.settimeout(None)
            while reply.head is None:
                receive()
            yield reply.head, body()

    def close(self) -> None:
        """No connection outlasts its request."""


class ReplyParser:
    """Parses one reply. httptools calls the methods whose names begin with `on_`."""

    def __init__(self) -> None:
        self.head: ReplyHead | None = None
        self.is_complete = False
        self._parser = httptools.HttpResponseParser(self)
        self._request_id: str | None = None
        self._pieces: list[bytes] = []

    def feed(self, data: bytes) -> None:
        if not data:
            raise ConnectionError("the connection ended before the reply did")
        self._parser.feed_data(data)

    def take_body(self) -> bytes:
        """What has arrived of the body since the last call."""
        pieces, self._pieces = self._pieces, []
        return b"".join(pieces)

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"x-request-id":
            self._request_id = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self.head = ReplyHead(self._parser.get_status_code(), self._request_id)

    def on_body(self, piece: bytes) -> None:
        self._pieces.append(piece)

    def on_message_complete(self) -> None:
        self.is_complete = True


def connect(address: SocketAddress, timeout: float | None) -> socket.socket:
    """With any timeout, even 0, a Unix socket connects at once or fails."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(timeout)
    try:
        connection.connect(address.where)
    except OSError as error:
        connection.close()
        raise address.unreachable(error) from error
    return connection


def encode_request(request: ApiRequest) -> bytes:
    headers = {"Host": "paddock", "Content-Length": len(request.body), **request.headers}
    fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{request.method} {request.target} HTTP/1.1\r\n{fields}\r\n".encode() + request.body


@contextlib.contextmanager
def reply_errors(address: SocketAddress) -> Iterator[None]:
    try:
        yield
    except (OSError, httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
        raise lost_reply(address, timed_out=isinstance(error, TimeoutError)) from error
