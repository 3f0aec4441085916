"""One HTTP request and its response, on plain ASGI: a web framework would double a call's cost."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Final, TypeAlias

import trio
from msgspec import Raw

from paddock_protocol import jsonrpc, limits
from paddock_protocol.errors import INVALID_REQUEST, RpcError
from paddock_protocol.framing import EDGE_BYTES
from paddock_supervisor.base.buffers import Budget, Outbox, no_room, too_large

Event: TypeAlias = dict[str, Any]
Headers: TypeAlias = Iterable[tuple[bytes, bytes]]

_KEEPALIVE_SECONDS: Final = 15
_STALLED_SECONDS: Final = 30
_STREAM_HEADERS: Final = (
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
)


class HttpFailure(Exception):
    """Ends a request with a JSON-RPC error."""

    def __init__(
        self, status: int, error: RpcError | str, request_id: Raw = jsonrpc.NULL_ID
    ) -> None:
        super().__init__(status)
        error = RpcError(INVALID_REQUEST, error) if isinstance(error, str) else error
        self.status = status
        self.error = error
        self.request_id = request_id


class Disconnected(Exception):
    pass


class Http:
    """The names in `headers` are in lower case. `extra_headers` go into the response."""

    def __init__(
        self,
        scope: Event,
        receive: Callable[[], Awaitable[Event]],
        send: Callable[[Event], Awaitable[None]],
    ) -> None:
        self.scope = scope
        self.headers: dict[str, str] = {}
        for name, value in scope["headers"]:
            key, text = name.decode("latin-1"), value.decode("latin-1")
            # Joined as HTTP says, so that a repeated header cannot agree with the body.
            self.headers[key] = f"{self.headers[key]}, {text}" if key in self.headers else text
        self.extra_headers: list[tuple[bytes, bytes]] = []
        self._receive = receive
        self._send = send
        self._more_body = True
        self._gone = False

    def accepts(self, media_type: str) -> bool:
        accepted = self.headers.get("accept", "*/*").lower()
        return media_type in accepted or "*/*" in accepted

    async def read_body(self, budget: Budget) -> bytes:
        chunks: list[bytes] = []
        size = 0
        with budget.holding() as holding:
            while self._more_body:
                chunks.append(await self._next_chunk())
                size += len(chunks[-1])
                if size > limits.MESSAGE_BYTES or not holding.resize(size):
                    break
            else:
                return b"".join(chunks)
        refusal = (too_large if size > limits.MESSAGE_BYTES else no_room)("the request")
        head, tail = b"".join(chunks[:8])[:EDGE_BYTES], b"".join(chunks[-2:])[-EDGE_BYTES:]
        chunks.clear()
        tail = (tail + await self.discard_body())[-EDGE_BYTES:]
        raise HttpFailure(200, refusal, jsonrpc.salvage_id(head, tail))

    async def discard_body(self) -> bytes:
        """A client that is still sending would miss a refusal. Returns the body's end."""
        tail = b""
        while self._more_body:
            tail = (tail + await self._next_chunk())[-EDGE_BYTES:]
        return tail

    async def disconnected(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._gone = True

    async def respond(self, status: int, body: bytes = b"") -> None:
        headers = [(b"content-length", b"%d" % len(body))]
        await self._start(
            status, [*headers, (b"content-type", b"application/json")] if body else headers
        )
        await self._send({"type": "http.response.body", "body": body})

    async def open_stream(self) -> None:
        await self._start(200, _STREAM_HEADERS)

    async def stream(self, outbox: Outbox, finished: Callable[[], bool] = lambda: False) -> None:
        """Send the outbox's messages as events, until it is empty and `finished`."""
        while outbox.has_messages or not finished():
            with trio.move_on_after(_KEEPALIVE_SECONDS) as idle:
                await outbox.wait_for_news()
            if outbox.has_messages:
                await outbox.write_some(self._write, b"event: message\ndata: ", b"\n\n")
            elif idle.cancelled_caught:
                await self._write(b": keep-alive\n\n")
        await self.end_stream()

    async def end_stream(self) -> None:
        if not self._gone:
            await self._send({"type": "http.response.body"})

    async def _start(self, status: int, headers: Headers) -> None:
        all_headers = [*headers, *self.extra_headers]
        await self._send({"type": "http.response.start", "status": status, "headers": all_headers})

    async def _write(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def _next_chunk(self) -> bytes:
        with trio.move_on_after(_STALLED_SECONDS):
            event = await self._receive()
            if event["type"] == "http.request":
                self._more_body = event.get("more_body", False)
                chunk: bytes = event.get("body", b"")
                return chunk
        raise Disconnected
