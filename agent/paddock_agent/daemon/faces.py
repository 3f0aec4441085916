"""Opens the daemon's listeners, and closes them in an order that leaves no call unanswered."""

import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Final

import msgspec
import trio

from paddock_agent.control.front import ControlFront
from paddock_agent.control.handlers import Handlers
from paddock_agent.daemon import memory, systemd
from paddock_agent.daemon.serving import Door, accept, share_descriptors
from paddock_agent.gateway.http import HttpFace
from paddock_agent.gateway.unix import UnixFace
from paddock_agent.gateway.web import serve_requests
from paddock_protocol import jsonrpc
from paddock_protocol.errors import LimitExceeded, Unavailable
from paddock_protocol.hello import Welcome
from paddock_protocol.shapes import ErrorBody, ErrorEnvelope

_LAST_ANSWERS_SECONDS: Final = 3.0


@asynccontextmanager
async def open_faces(
    handlers: Handlers,
    runtime_dir: Path,
    listeners: tuple[Sequence[socket.socket], socket.socket, socket.socket | None],
    *,
    open_to_local: bool,
) -> AsyncIterator[None]:
    """`listeners` are those of the control API, of `mcp.sock`, and of MCP over HTTP.

    Leaving interrupts the Environment.
    """
    environment = handlers.environment
    control, mcp_socket, mcp_http = listeners
    harnesses, operators = share_descriptors()
    crowded = LimitExceeded(f"{harnesses.capacity} connections of harnesses are open already")
    async with trio.open_nursery() as beside:
        beside.start_soon(systemd.feed_watchdog)
        beside.start_soon(harnesses.resting.run)
        beside.start_soon(operators.resting.run)
        beside.start_soon(memory.give_back, environment.budget)
        async with trio.open_nursery() as over_http:
            async with trio.open_nursery() as accepting:
                front = ControlFront(handlers, runtime_dir, beside)
                busy = f"{operators.capacity} control requests are open already"
                envelope = ErrorEnvelope(ErrorBody("limit_exceeded", busy, ""))
                refusal = _unavailable(msgspec.json.encode(envelope))
                door = Door(control, operators, partial(serve_requests, front.handle), refusal)
                accepting.start_soon(accept, door, over_http)
                if mcp_http:
                    face = HttpFace(environment, open_to_local=open_to_local)
                    beside.start_soon(face.quick.run)
                    refusal = _unavailable(jsonrpc.encode_error(jsonrpc.NULL_ID, crowded))
                    handler = partial(serve_requests, face.handle)
                    door = Door([mcp_http], harnesses, handler, refusal)
                    accepting.start_soon(accept, door, over_http)
                refusal = msgspec.json.encode(Welcome(error=crowded.as_json())) + b"\n"
                door = Door([mcp_socket], harnesses, UnixFace(environment).serve, refusal)
                # Bridges are cut off before calls fail, so they keep their subscriptions.
                accepting.start_soon(accept, door, accepting)
                yield
                accepting.cancel_scope.cancel()
            environment.interrupt()
            environment.sessions.refuse_all(Unavailable("the daemon is stopping"))
            harnesses.close()
            operators.close()
            over_http.cancel_scope.relative_deadline = _LAST_ANSWERS_SECONDS
        beside.cancel_scope.cancel()


def _unavailable(body: bytes) -> bytes:
    return (
        b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\nconnection: close\r\n"
        b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    )
