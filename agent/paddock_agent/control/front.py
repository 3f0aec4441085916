"""Stands between the control API's clients and Hypercorn.

Theory of operation. Hypercorn takes every connection that it is offered, ends them all when one
raises, and cannot be stopped while a client does not read. So the daemon accepts the connections
itself, under its own limits, and passes each well-formed request on through a socket that only its
own user can open. Whatever becomes of the client, closing that connection ends the request.

Quart and Hypercorn are loaded by the first request, in a thread, so that calls in flight go on.
"""

import importlib
import logging
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

import trio

from paddock_agent.control.handlers import Handlers
from paddock_agent.gateway.peers import address_of, credentials_of
from paddock_agent.gateway.web import Http
from paddock_agent.tokens import bears
from paddock_supervisor.base import http1
from paddock_supervisor.base.http1 import BadMessage, ResponseReader

INNER_SOCKET: Final = ".inner.sock"
# Says `UID PID` of a client of `control.sock`, and the address of any other.
PEER_HEADER: Final = "paddock-peer"

_NOT_PASSED_ON: Final = frozenset(
    b"connection upgrade expect transfer-encoding content-length date paddock-peer".split()
)
_SWITCH_SECONDS_WHILE_LOADING: Final = 0.0005

_log: Final = logging.getLogger("paddock")


class ControlFront:
    """Hypercorn runs in `nursery`."""

    def __init__(self, handlers: Handlers, runtime_dir: Path, nursery: trio.Nursery) -> None:
        self._handlers = handlers
        self._path = runtime_dir / INNER_SOCKET
        self._nursery = nursery
        self._serving: trio.Event | None = None

    async def handle(self, http: Http) -> None:
        token = self._handlers.environment.identity.control_token
        if is_authorized := bears(http.headers.get("authorization"), token):
            http.seat.work()
        else:
            http.seat.visit()
        if self._serving is None:
            self._serving = trio.Event()
            self._nursery.start_soon(self._serve, self._serving)
        await self._serving.wait()
        try:
            inner = await trio.open_unix_socket(self._path)
        except OSError as error:
            raise BadMessage(f"the control API cannot be reached: {error.strerror}", 503) from None
        try:
            async with inner, trio.open_nursery() as nursery:
                nursery.start_soon(_pass_request, http, inner, is_authorized)
                await _pass_response(http, inner)
                nursery.cancel_scope.cancel()
        except* BadMessage as group:
            raise group.exceptions[0] from None

    async def _serve(self, serving: trio.Event) -> None:
        try:
            app = await _load()
            with socket.socket(socket.AF_UNIX) as listener:
                self._path.unlink(missing_ok=True)
                listener.bind(str(self._path))
                # Nobody can connect before `listen`, by when the permissions are right.
                self._path.chmod(0o600)
                listener.listen(socket.SOMAXCONN)
                # Loading has left much garbage.
                self._handlers.environment.budget.strain.set()
                serving.set()
                await app.serve(self._handlers, listener.detach())
        except Exception:
            _log.exception("the control API failed; the next request starts it again")
        finally:
            self._serving = None
            serving.set()
            self._path.unlink(missing_ok=True)


async def _load() -> Any:
    usual = sys.getswitchinterval()
    # Each system call of the event loop waits this long to get the interpreter back.
    sys.setswitchinterval(_SWITCH_SECONDS_WHILE_LOADING)
    try:
        return await trio.to_thread.run_sync(importlib.import_module, "paddock_agent.control.app")
    finally:
        sys.setswitchinterval(usual)


async def _pass_request(http: Http, inner: trio.SocketStream, with_body: bool) -> None:
    """Nothing that is open to all takes a body, so that of a stranger goes no further."""
    head = http.head
    fields = [field for field in head.fields if field[0].lower() not in _NOT_PASSED_ON]
    fields += [(b"connection", b"close"), (PEER_HEADER.encode(), _peer_of(http.stream).encode())]
    if with_body and head.chunked:
        fields.append((b"transfer-encoding", b"chunked"))
    elif with_body and head.length:
        fields.append((b"content-length", b"%d" % head.length))
    if "host" not in head.headers:
        fields.append((b"host", b"paddock"))
    # Hypercorn may have answered, and closed, before it has had the whole body.
    with suppress(trio.BrokenResourceError):
        start_line = b"%b %b HTTP/1.1" % (head.method.encode(), head.target)
        await inner.send_all(http1.encode_head(start_line, fields))
        while with_body and (piece := await http.read_some()):
            await inner.send_all(http1.encode_chunk(piece) if head.chunked else piece)
        if with_body and head.chunked:
            await inner.send_all(http1.LAST_CHUNK)
    await http.discard_body()
    await http.reader.wait_for_hangup()
    http.seat.leave()


async def _pass_response(http: Http, inner: trio.SocketStream) -> None:
    reader = ResponseReader(inner)
    if (head := await reader.next_head(http.head.method)) is None:
        raise BadMessage("the control API gave no answer", 503)
    http.extra_headers += [field for field in head.fields if field[0].lower() not in _NOT_PASSED_ON]
    # The answer to HEAD has the length of a body that is not sent.
    length = head.headers.get("content-length")
    await http.begin(head.status, head.length if length is None else int(length))
    if head.length is None:
        http.seat.stream()
    while piece := await reader.read_some():
        await http.write(piece)
    await http.end()


def _peer_of(stream: trio.SocketStream) -> str:
    if stream.socket.family == socket.AF_UNIX:
        uid, pid = credentials_of(stream)
        return f"{uid} {pid or 0}"
    return address_of(stream)
