"""The servers and tools that a harness sees, read from `mcp.sock`. It is not public.

These functions block. A command that only lists then loads no event loop, which would take longer
than the rest of its work.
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
from paddock_agent.client.errors import UNEXPECTED_REPLY, own_error, reaching_daemon
from paddock_protocol import jsonrpc
from paddock_protocol.hello import Hello, ListedServer, ServerDestination, Welcome
from paddock_protocol.remedies import Remedy

_READ_BYTES: Final = 256 * 1024


def list_servers(runtime_dir: str | None, timeout: float | None = None) -> list[ListedServer]:
    """The enabled servers."""
    with _connect(runtime_dir, Hello(runtime.HELLO_VERSION), timeout) as (_, welcome):
        return welcome.servers or []


def list_destinations(runtime_dir: str | None) -> list[ServerDestination]:
    """The destinations of all servers, enabled or not."""
    with _connect(runtime_dir, Hello(runtime.HELLO_VERSION, destinations=True)) as (_, welcome):
        if welcome.destinations is None:
            raise own_error(
                UNEXPECTED_REPLY, "the daemon is older than this program", Remedy("restart_daemon")
            )
        return welcome.destinations


def list_tools(
    runtime_dir: str | None, server: str, timeout: float | None = None
) -> list[dict[str, Any]]:
    """The tools that the policy allows. Silence for `timeout` seconds raises `TimeoutError`."""
    with _connect(runtime_dir, mcp_wire.hello_to(server), timeout) as (channel, _):
        channel.request("initialize", mcp_wire.INITIALIZE_PARAMS)
        channel.send(jsonrpc.encode_notification("notifications/initialized"))
        pages = mcp_wire.ToolPages()
        while pages.params is not None:
            pages.add(channel.request("tools/list", pages.params))
        return pages.tools


class _BlockingChannel:
    """Makes one request at a time. A broken connection shows as the end of the daemon's lines."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._lines = mcp_wire.ReceivedLines()
        self._ids = itertools.count(1)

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

    def request(self, method: str, params: Mapping[str, object]) -> Raw:
        self.send(jsonrpc.encode_request(next(self._ids), method, params))
        while True:
            match mcp_wire.read_message(self.receive()):
                case jsonrpc.Response(reply=reply):
                    return mcp_wire.result_of(reply)
                case jsonrpc.Request() as request:
                    self.send(mcp_wire.answer_to(request))


@contextlib.contextmanager
def _connect(
    runtime_dir: str | None, hello: Hello, timeout: float | None = None
) -> Iterator[tuple[_BlockingChannel, Welcome]]:
    with reaching_daemon():
        connection = runtime.connect(runtime.find_dir(runtime_dir), runtime.MCP_SOCKET)
    with connection:
        connection.settimeout(timeout)
        channel = _BlockingChannel(connection)
        channel.send(msgspec.json.encode(hello))
        yield channel, mcp_wire.read_welcome(channel.receive())
