"""A trio MCP client for `mcp.sock`: it sees what a harness sees. It is not public."""

import contextlib
import itertools
import math
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

import msgspec
import trio
from msgspec import Raw

from paddock_agent import runtime
from paddock_agent.client import mcp_wire
from paddock_agent.client.errors import PaddockError, reaching_daemon, ungrouped
from paddock_agent.client.mcp_wire import OnProgress
from paddock_protocol import jsonrpc, rawjson
from paddock_protocol.jsonrpc import Notification, Reply, Request, Response

_FLUSH_SECONDS: Final = 2


@contextlib.asynccontextmanager
async def open_session(
    runtime_dir: str | None, server: str, *, follow: bool = False
) -> AsyncIterator["GatewaySession"]:
    """An initialized session with a server, given by name or id."""
    async with _open_lines(runtime.find_dir(runtime_dir)) as lines:
        lines.send(msgspec.json.encode(mcp_wire.hello_to(server, follow=follow)))
        welcome = mcp_wire.read_welcome(await lines.receive())
        session = GatewaySession(lines, welcome.name or server)
        with ungrouped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(session._read)
                greeting = await session.request("initialize", mcp_wire.INITIALIZE_PARAMS)
                session.greeting = rawjson.members_or_none(greeting)
                lines.send(jsonrpc.encode_notification("notifications/initialized"))
                yield session
                nursery.cancel_scope.cancel()


class _LineStream:
    """Sending never blocks: a cancelled caller leaves no half line, and can still send a notice."""

    def __init__(self, stream: trio.SocketStream, outbox: trio.MemorySendChannel[bytes]) -> None:
        self._stream = stream
        self._outbox = outbox
        self._lines = mcp_wire.ReceivedLines()

    def send(self, line: bytes) -> None:
        with contextlib.suppress(trio.ClosedResourceError):
            self._outbox.send_nowait(jsonrpc.normalized(line) + b"\n")

    async def receive(self) -> bytes:
        while (line := self._lines.take()) is None:
            try:
                chunk = await self._stream.receive_some()
            except trio.BrokenResourceError:
                chunk = b""
            self._lines.feed(chunk)
        return line


@contextlib.asynccontextmanager
async def _open_lines(directory: str) -> AsyncIterator[_LineStream]:
    with reaching_daemon():
        connection = await trio.to_thread.run_sync(runtime.connect, directory, runtime.MCP_SOCKET)
    outbox, queued = trio.open_memory_channel[bytes](math.inf)
    writing = trio.CancelScope(shield=True)

    async def write() -> None:
        with writing, contextlib.suppress(trio.BrokenResourceError):
            async for line in queued:
                await stream.send_all(line)

    with ungrouped():
        async with (
            trio.SocketStream(trio.socket.from_stdlib_socket(connection)) as stream,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(write)
            try:
                yield _LineStream(stream, outbox)
            finally:
                outbox.close()
                writing.deadline = trio.current_time() + _FLUSH_SECONDS


@dataclass
class _PendingRequest:
    on_progress: OnProgress | None
    settled: trio.Event = field(default_factory=trio.Event)
    reply: Reply | None = None


class GatewaySession:
    """A session that tasks may share. A failure is a `PaddockError` with the daemon's code.

    A server's own JSON-RPC error has the code `mcp_server_error`, and is whole in `details`.
    """

    def __init__(self, lines: _LineStream, name: str) -> None:
        self.name = name
        self.greeting: rawjson.Members = {}
        self._stream = lines
        self._ids = itertools.count(1)
        self._pending: dict[object, _PendingRequest] = {}
        self._ended: PaddockError | None = None

    @property
    def ended(self) -> bool:
        """Whether the daemon has hung up, so that no request can be sent any more."""
        return self._ended is not None

    async def list_tools(self) -> list[dict[str, Any]]:
        """The tools that the policy allows, from all pages."""
        pages = mcp_wire.ToolPages()
        while pages.params is not None:
            pages.add(await self.request("tools/list", pages.params))
        return pages.tools

    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, object] | Raw,
        on_progress: OnProgress | None = None,
    ) -> Raw:
        """The result, byte for byte. Cancelling this cancels the call at the server."""
        return await self.request("tools/call", {"name": name, "arguments": arguments}, on_progress)

    async def request(
        self, method: str, params: Mapping[str, object], on_progress: OnProgress | None = None
    ) -> Raw:
        request_id = next(self._ids)
        if on_progress:
            params = {**params, "_meta": {"progressToken": request_id}}
        pending = _PendingRequest(on_progress)
        if not self._ended:
            self._stream.send(jsonrpc.encode_request(request_id, method, params))
            self._pending[request_id] = pending
            try:
                await pending.settled.wait()
            finally:
                if self._pending.pop(request_id, None) and method != "initialize":
                    self._stream.send(mcp_wire.cancellation(request_id))
        if pending.reply is None:
            assert self._ended
            raise PaddockError(self._ended.code, self._ended.message, details=self._ended.details)
        return mcp_wire.result_of(pending.reply)

    async def _read(self) -> None:
        try:
            while True:
                self._dispatch(mcp_wire.read_message(await self._stream.receive()))
        except PaddockError as error:
            self._ended = error
        while self._pending:
            self._pending.popitem()[1].settled.set()

    def _dispatch(self, message: jsonrpc.Message) -> None:
        match message:
            case Response():
                if pending := self._pending.pop(jsonrpc.id_key(message.id), None):
                    pending.reply = message.reply
                    pending.settled.set()
            case Notification(method="notifications/progress"):
                pending = self._pending.get(jsonrpc.id_key(message.params.get("progressToken")))
                if pending and pending.on_progress:
                    pending.on_progress(mcp_wire.progress_in(message))
            case Request():
                self._stream.send(mcp_wire.answer_to(message))
