"""The streams on both sides of the proxy, and the copying between two."""

import select
import socket
import ssl
import struct
from contextlib import suppress
from typing import Final

import trio

CONNECTION_LOST: Final = (trio.BrokenResourceError, trio.ClosedResourceError)

_READ_BYTES: Final = 64 * 1024
_LINGER_SECONDS: Final = 1


class ProxyStream(trio.abc.Stream):
    """A TCP connection, under as many layers of TLS as were started. It reads in small pieces."""

    def __init__(self, tcp: trio.SocketStream) -> None:
        self._tcp = tcp
        self._stream: trio.abc.Stream = tcp
        self.unread = b""
        self.last_used = trio.current_time()
        self.peer_sent_last = False

    @property
    def peer_has_closed(self) -> bool:
        """Whether the peer has closed its side, even if what it sent before is still unread."""
        poll = select.poll()
        poll.register(self._tcp.socket, select.POLLRDHUP)
        return bool(poll.poll(0))

    @property
    def is_quiet(self) -> bool:
        """Whether the peer has neither closed nor sent anything since the last read."""
        return not self._tcp.socket.is_readable()

    def put_back(self, data: bytes) -> None:
        self.unread = data + self.unread

    async def peek(self) -> None:
        """Wait until the peer sends something or closes. What it sent is left `unread`."""
        with suppress(*CONNECTION_LOST):
            self.put_back(await self.receive_some())

    async def start_tls(self, context: ssl.SSLContext, host: str | None = None) -> None:
        """Start TLS as the client of `host`, or without one as a server."""
        below = ProxyStream(self._tcp)
        below._stream, below.unread, self.unread = self._stream, self.unread, b""
        self._stream = secured = trio.SSLStream(
            below, context, server_hostname=host, server_side=not host, https_compatible=True
        )
        await secured.do_handshake()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        size = min(max_bytes or _READ_BYTES, _READ_BYTES)
        if self.unread:
            data, self.unread = self.unread[:size], self.unread[size:]
            return data
        if data := bytes(await self._stream.receive_some(size)):
            self.last_used, self.peer_sent_last = trio.current_time(), True
        return data

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        self.last_used, self.peer_sent_last = trio.current_time(), False
        await self._stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def send_eof(self) -> None:
        await self._tcp.send_eof()

    async def linger(self) -> None:
        """Read to the end: closing on unread bytes resets the connection, and loses our reply."""
        with trio.move_on_after(_LINGER_SECONDS), suppress(*CONNECTION_LOST):
            await self._tcp.send_eof()
            async for _ in self._tcp:
                pass

    def reset_at_close(self) -> None:
        self._tcp.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def close(self) -> None:
        self._tcp.socket.close()

    async def aclose(self) -> None:
        self.close()


async def join(one: ProxyStream, other: ProxyStream) -> None:
    """Carry bytes both ways, until both have ended or either fails."""

    async def carry(source: ProxyStream, sink: ProxyStream) -> None:
        try:
            while data := await receive(source, sink):
                await sink.send_all(data)
            await sink.send_eof()
        except CONNECTION_LOST:
            # What is on its way in the other direction, such as an error, may still arrive.
            nursery.cancel_scope.relative_deadline = _LINGER_SECONDS

    async def receive(source: ProxyStream, sink: ProxyStream) -> bytes:
        try:
            return await source.receive_some()
        except CONNECTION_LOST:
            # A reset is passed on as one, or the sink would take what it has read for the whole.
            sink.reset_at_close()
            nursery.cancel_scope.cancel()
            raise

    async with trio.open_nursery() as nursery:
        nursery.start_soon(carry, one, other)
        await carry(other, one)
