"""Accepts connections on the daemon's listeners, and ends them in order when the daemon stops."""

import logging
import resource
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Final, NamedTuple

import msgspec
import trio

from paddock_agent.control.front import ControlFront
from paddock_agent.control.handlers import Handlers
from paddock_agent.daemon import systemd
from paddock_agent.daemon.options import Options
from paddock_agent.daemon.runtime_dir import Sockets
from paddock_agent.gateway.arrivals import Arrivals
from paddock_agent.gateway.connections import ConnectionLimiter, Slot
from paddock_agent.gateway.http import HttpFace
from paddock_agent.gateway.unix import serve_socket
from paddock_agent.gateway.web import serve_requests
from paddock_protocol import jsonrpc
from paddock_protocol.errors import LimitExceeded, Unavailable
from paddock_protocol.hello import Welcome
from paddock_protocol.shapes import ErrorBody, ErrorEnvelope
from paddock_supervisor.environment.environment import Environment

_MAX_HARNESS_CONNECTIONS: Final = 8192
_MAX_CONTROL_CONNECTIONS: Final = 1024
_REFUSING_SECONDS: Final = 0.02
_SERVERS_STOP_SECONDS: Final = 5.0
_LAST_ANSWERS_SECONDS: Final = 2.0

_log: Final = logging.getLogger("paddock")


class Listener(NamedTuple):
    """Sockets that share a handler. A connection for which there is no slot is sent `refusal`."""

    sockets: Sequence[socket.socket]
    limiter: ConnectionLimiter
    handler: Callable[[trio.SocketStream, Slot], Awaitable[None]]
    refusal: bytes

    async def accept(self, connections: trio.Nursery) -> None:
        """Cancelling this closes the sockets, and leaves the tasks in `connections` running."""
        refusing = trio.CapacityLimiter(8)

        async def serve(stream: trio.SocketStream) -> None:
            if (slot := self.limiter.admit()) is None:
                await _refuse(stream, self.refusal, refusing)
                return
            try:
                with slot.scope:
                    await self.handler(stream, slot)
            except Exception as error:
                # Only the type is logged: a parser's message can quote a request with its token.
                _log.warning("a connection ended with %s", _type_name(error))
            finally:
                slot.close()

        listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(s)) for s in self.sockets]
        await trio.serve_listeners(serve, listeners, handler_nursery=connections)


@asynccontextmanager
async def open_faces(handlers: Handlers, options: Options, sockets: Sockets) -> AsyncIterator[None]:
    """Serve during the block. Leaving it stops the servers, and delivers the last answers."""
    environment = handlers.environment
    # A control request takes three descriptors, so connections take at most 13 of every 16. The
    # rest are for servers and files.
    descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    harnesses = ConnectionLimiter(min(descriptors * 5 // 8, _MAX_HARNESS_CONNECTIONS))
    operators = ConnectionLimiter(min(descriptors // 16, _MAX_CONTROL_CONNECTIONS))
    crowded = LimitExceeded(f"{harnesses.capacity} connections of harnesses are open already")
    busy = ErrorBody(
        "limit_exceeded", f"{operators.capacity} control requests are open already", ""
    )

    async with trio.open_nursery() as background:
        background.start_soon(systemd.feed_watchdog)
        background.start_soon((arrivals := Arrivals()).run)
        background.start_soon(harnesses.idle.run)
        background.start_soon(operators.idle.run)
        background.start_soon(environment.budget.return_freed_memory)
        front = ControlFront(handlers, options.runtime_dir, background)
        control = partial(serve_requests, front.handle, arrivals)
        welcome = msgspec.json.encode(Welcome(error=crowded.as_json())) + b"\n"
        listeners = [
            Listener(
                sockets.control, operators, control, _503(msgspec.json.encode(ErrorEnvelope(busy)))
            ),
            Listener([sockets.mcp_unix], harnesses, partial(serve_socket, environment), welcome),
        ]
        if sockets.mcp_http:
            face = HttpFace(environment, open_to_local=options.mcp_auth == "none")
            background.start_soon(face.quick_timers.run)
            refusal = _503(jsonrpc.encode_error(jsonrpc.NULL_ID, crowded))
            mcp = partial(serve_requests, face.handle, arrivals)
            listeners.append(Listener([sockets.mcp_http], harnesses, mcp, refusal))

        async with trio.open_nursery() as connections:
            async with trio.open_nursery() as accepting:
                for listener in listeners:
                    accepting.start_soon(listener.accept, connections)
                yield
                accepting.cancel_scope.cancel()
            harnesses.stop()
            operators.stop()
            await _stop_servers(environment)
            _end_streams(environment)
            connections.cancel_scope.relative_deadline = _LAST_ANSWERS_SECONDS
        background.cancel_scope.cancel()


async def _stop_servers(environment: Environment) -> None:
    """Fail the calls while the harnesses are connected, so they learn which ones may have run."""
    closing = environment.interrupt()
    environment.sessions.refuse_all(Unavailable("the daemon is stopping"))
    with trio.move_on_after(_SERVERS_STOP_SECONDS):
        for connection in closing:
            await connection.wait_until_gone()


def _end_streams(environment: Environment) -> None:
    """Record the last event, and end the followed streams. The servers have stopped by now."""
    environment.audit.record("daemon.stopped", "the daemon was asked to stop")
    environment.audit.end_streams()
    for server in environment.registry.servers.values():
        server.monitor.log.close()


async def _refuse(stream: trio.SocketStream, refusal: bytes, waiting: trio.CapacityLimiter) -> None:
    with trio.move_on_after(_REFUSING_SECONDS), suppress(trio.BrokenResourceError, trio.WouldBlock):
        await stream.send_all(refusal)
        # A peer that finds the socket closed when it first writes may never read the refusal. So
        # wait for that write, but only for a few peers at a time, since each takes a descriptor.
        waiting.acquire_nowait()
        try:
            await stream.receive_some()
        finally:
            waiting.release()


def _503(body: bytes) -> bytes:
    return (
        b"HTTP/1.1 503 Service Unavailable\r\nretry-after: 1\r\nconnection: close\r\n"
        b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
    )


def _type_name(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return type(error).__name__
