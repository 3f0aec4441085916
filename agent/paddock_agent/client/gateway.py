"""A trio MCP client for `mcp.sock`: it sees what a harness sees. It is not public."""

import contextlib
import itertools
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

import msgspec
import trio
from msgspec import Raw

from paddock_agent import runtime
from paddock_agent.client.errors import (
    NO_REPLY,
    UNEXPECTED_REPLY,
    PaddockError,
    own_error,
    reaching_daemon,
    ungrouped,
)
from paddock_protocol import __version__, jsonrpc, limits, rawjson
from paddock_protocol.errors import METHOD_NOT_FOUND, Refusal, RpcError
from paddock_protocol.framing import Dropped, LineSplitter
from paddock_protocol.hello import Hello, ListedServer, ServerDestination, Welcome
from paddock_protocol.jsonrpc import Notification, Reply, Request, Response
from paddock_protocol.remedies import Remedy

SERVER_ERROR: Final = "mcp_server_error"

_FLUSH_SECONDS: Final = 2
_GREETING: Final = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "paddock", "version": __version__},
}
_REFUSALS: Final = [(kind.number, kind.reason) for kind in Refusal.__subclasses__()]

OnProgress = Callable[[dict[str, Any]], None]


async def list_servers(runtime_dir: str | None) -> list[ListedServer]:
    """The enabled servers."""
    async with _connect(runtime_dir, Hello(runtime.HELLO_VERSION)) as (_, welcome):
        return welcome.servers or []


async def list_destinations(runtime_dir: str | None) -> list[ServerDestination]:
    """The destinations of all servers, enabled or not."""
    hello = Hello(runtime.HELLO_VERSION, destinations=True)
    async with _connect(runtime_dir, hello) as (_, welcome):
        if welcome.destinations is None:
            raise own_error(
                UNEXPECTED_REPLY, "the daemon is older than this program", Remedy("restart_daemon")
            )
        return welcome.destinations


async def list_tools(runtime_dir: str | None, server: str) -> list[dict[str, Any]]:
    async with open_session(runtime_dir, server) as session:
        return await session.list_tools()


@contextlib.asynccontextmanager
async def open_session(
    runtime_dir: str | None, server: str, *, follow: bool = False
) -> AsyncIterator["GatewaySession"]:
    """An initialized session with a server, given by name or id."""
    cwd = runtime.project_folder()
    hello = Hello(
        runtime.HELLO_VERSION, server, follow=follow, cwd=cwd, inode=runtime.inode_of(cwd)
    )
    async with _connect(runtime_dir, hello) as (lines, welcome):
        session = GatewaySession(lines, welcome.name or server)
        with ungrouped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(session._read)
                greeting = await session.request("initialize", _GREETING)
                session.greeting = rawjson.members_or_none(greeting)
                lines.send(jsonrpc.encode_notification("notifications/initialized"))
                yield session
                nursery.cancel_scope.cancel()


class _LineStream:
    """Sending never blocks: a cancelled caller leaves no half line, and can still send a notice."""

    def __init__(self, stream: trio.SocketStream, outbox: trio.MemorySendChannel[bytes]) -> None:
        self._stream = stream
        self._outbox = outbox
        # The daemon's envelope may make a message of the largest size a little longer.
        self._splitter = LineSplitter(limits.MESSAGE_BYTES + limits.MIB)
        self._lines: deque[bytes | Dropped] = deque()

    def send(self, line: bytes) -> None:
        with contextlib.suppress(trio.ClosedResourceError):
            self._outbox.send_nowait(jsonrpc.normalized(line) + b"\n")

    async def receive(self) -> bytes:
        while not self._lines:
            try:
                chunk = await self._stream.receive_some()
            except trio.BrokenResourceError:
                chunk = b""
            if not chunk:
                raise own_error(
                    NO_REPLY, "Paddock closed the connection", Remedy("read_daemon_log")
                )
            self._lines.extend(self._splitter.feed(chunk))
        line = self._lines.popleft()
        if isinstance(line, Dropped):
            raise PaddockError(NO_REPLY, "cannot read Paddock's reply: it is too long")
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
        tools: list[dict[str, Any]] = []
        params: dict[str, str] = {}
        cursors: set[str] = set()
        while True:
            page = rawjson.members_or_none(await self.request("tools/list", params))
            tools += rawjson.get(page, "tools", rawjson.ANY_NUMBER) or []
            cursor = rawjson.get_text(page, "nextCursor")
            if not cursor or cursor in cursors:
                return tools
            cursors.add(cursor)
            params = {"cursor": cursor}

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
                    notice = {"requestId": request_id}
                    self._stream.send(
                        jsonrpc.encode_notification("notifications/cancelled", notice)
                    )
        if pending.reply is None:
            assert self._ended
            raise PaddockError(self._ended.code, self._ended.message, details=self._ended.details)
        if pending.reply.error:
            raise _failure(rawjson.load(pending.reply.error))
        return pending.reply.result

    async def _read(self) -> None:
        try:
            while True:
                self._dispatch(jsonrpc.parse(await self._stream.receive()))
        except jsonrpc.Malformed as error:
            self._ended = PaddockError(UNEXPECTED_REPLY, f"cannot read Paddock's reply: {error}")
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
                    pending.on_progress({k: rawjson.get(message.params, k) for k in message.params})
            case Request(method="ping"):
                self._stream.send(jsonrpc.encode_response(message.id, Reply.of({})))
            case Request():
                refusal = RpcError(METHOD_NOT_FOUND, "this client answers no requests")
                self._stream.send(jsonrpc.encode_error(message.id, refusal))


def _failure(error: Any) -> PaddockError:
    details = error if isinstance(error, dict) else {}
    message = str(details.get("message", error))
    data = details.get("data")
    if isinstance(data, dict) and (details.get("code"), data.get("code")) in _REFUSALS:
        return PaddockError(data.pop("code"), message, details=data)
    return PaddockError(SERVER_ERROR, message, details=details)


@contextlib.asynccontextmanager
async def _connect(
    runtime_dir: str | None, hello: Hello
) -> AsyncIterator[tuple[_LineStream, Welcome]]:
    async with _open_lines(runtime.find_dir(runtime_dir)) as lines:
        lines.send(msgspec.json.encode(hello))
        welcome = msgspec.json.decode(await lines.receive(), type=Welcome)
        if welcome.error:
            raise _failure(welcome.error)
        yield lines, welcome
