"""`SocketSender` for asyncio and trio."""

import contextlib
from collections.abc import AsyncIterator

import anyio

from paddock_agent.client.address import SocketAddress
from paddock_agent.client.control_socket import (
    READ_BYTES,
    ReplyParser,
    connect,
    encode_request,
    reply_errors,
)
from paddock_agent.client.wire import ApiRequest, ReplyHead


class AsyncSocketSender:
    def __init__(self, address: SocketAddress, timeout: float | None) -> None:
        self._address = address
        self._timeout = timeout

    @contextlib.asynccontextmanager
    async def send(
        self, request: ApiRequest
    ) -> AsyncIterator[tuple[ReplyHead, AsyncIterator[bytes]]]:
        """Gives the head of the reply, and the pieces of its body as they arrive."""
        reply = ReplyParser()

        async def receive() -> None:
            timeout = None if request.is_slow else self._timeout
            with reply_errors(self._address), anyio.fail_after(timeout):
                await anyio.wait_readable(connection)
                reply.feed(connection.recv(READ_BYTES))

        async def body() -> AsyncIterator[bytes]:
            yield reply.take_body()
            while not reply.is_complete:
                await receive()
                yield reply.take_body()

        with connect(self._address, 0) as connection:
            unsent = memoryview(encode_request(request))
            with reply_errors(self._address), contextlib.suppress(ConnectionError):
                while unsent := unsent[connection.send(unsent) :]:
                    with anyio.fail_after(self._timeout):
                        await anyio.wait_writable(connection)
            while reply.head is None:
                await receive()
            yield reply.head, body()

    async def aclose(self) -> None:
        """No connection outlasts its request."""
