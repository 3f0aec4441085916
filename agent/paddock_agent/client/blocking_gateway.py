"""A blocking MCP client for `mcp.sock`, for one request at a time. It is not public.

A command that uses it loads no event loop, which would take longer than the rest of its work.
"""

import contextlib
import itertools
import socket
from collections.abc import Iterator, Mapping
from typing import Any, Final

import msgspec
from msgspec import Raw

from paddock_agent import runtime
from paddock_agent.client import mcp_wire
from paddock_agent.client.errors import reaching_daemon
from paddock_agent.client.mcp_wire import OnProgress
from paddock_protocol import jsonrpc
from paddock_protocol.hello import Hello, Welcome

_READ_BYTES: Final = 256 * 1024


@contextlib.contextmanager
def open_session(
    runtime_dir: str | None, server: str, timeout: float | None = None
) -> Iterator["BlockingSession"]:
    """An initialized session with a server, given by name or id."""
    with connect(runtime_dir, mcp_wire.hello_to(server), timeout) as (session, _):
        session.request("initialize", mcp_wire.INITIALIZE_PARAMS)
        session.send(jsonrpc.encode_notification("notifications/initialized"))
        yield session


@contextlib.contextmanager
def connect(
    runtime_dir: str | None, hello: Hello, timeout: float | None = None
) -> Iterator[tuple["BlockingSession", Welcome]]:
    """Silence for `timeout` seconds raises `TimeoutError`."""
    with reaching_daemon():
        connection = runtime.connect(runtime.find_dir(runtime_dir), runtime.MCP_SOCKET)
    with connection:
        connection.settimeout(timeout)
        session = BlockingSession(connection)
        session.send(msgspec.json.encode(hello))
        yield session, mcp_wire.read_welcome(session.receive())


class BlockingSession:
    """A broken connection shows as the end of the daemon's lines."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lines = mcp_wire.ReceivedLines()
        self._ids = itertools.count(1)

    def list_tools(self) -> list[dict[str, Any]]:
        """The tools that the policy allows, from all pages."""
        pages = mcp_wire.ToolPages()
        while pages.params is not None:
            pages.add(self.request("tools/list", pages.params))
        return pages.tools

    def request(
        self, method: str, params: Mapping[str, object], on_progress: OnProgress | None = None
    ) -> Raw:
        """The result, byte for byte. If the wait is interrupted, the request is cancelled."""
        request_id = next(self._ids)
        if on_progress:
            params = {**params, "_meta": {"progressToken": request_id}}
        try:
            self.send(jsonrpc.encode_request(request_id, method, params))
            reply = self._await_reply(on_progress)
        except BaseException:
            if method != "initialize":
                # Ctrl-C must end a command even if the daemon has stopped reading.
                with contextlib.suppress(OSError):
                    notice = mcp_wire.cancellation(request_id) + b"\n"
                    self._connection.send(notice, socket.MSG_DONTWAIT)
            raise
        return mcp_wire.result_of(reply)

    def send(self, line: bytes) -> None:
        with contextlib.suppress(ConnectionError):
            self._connection.sendall(jsonrpc.normalized(line) + b"\n")

    def receive(self) -> bytes:
        while (line := self._lines.take()) is None:
            try:
                chunk = self._connection.recv(_READ_BYTES)
            except ConnectionError:
                chunk = b""
            self._lines.feed(chunk)
        return line

    def _await_reply(self, on_progress: OnProgress | None) -> jsonrpc.Reply:
        while True:
            match mcp_wire.read_message(self.receive()):
                case jsonrpc.Response(reply=reply):
                    return reply
                case jsonrpc.Notification(method="notifications/progress") as notice if on_progress:
                    on_progress(mcp_wire.progress_in(notice))
                case jsonrpc.Request() as request:
                    self.send(mcp_wire.answer_to(request))
