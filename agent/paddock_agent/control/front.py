"""A proxy between the control API's clients and Hypercorn.

Hypercorn takes every connection that it is offered, ends them all when one raises, and cannot be
stopped while a client does not read. So the daemon accepts the connections itself, under its own
limits, checks the token, and passes each well-formed request on through an inner socket. Closing
that inner connection ends the request, whatever the client does.

Quart and Hypercorn are loaded by the first request, in a thread, so that calls in flight go on.
"""

import importlib
import logging
import secrets
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Final, NamedTuple, get_args

import msgspec
import trio
from msgspec.structs import replace

from paddock_agent.control.handlers import Handlers
from paddock_agent.gateway.connections import address_of, credentials_of
from paddock_agent.gateway.web import HttpRequest
from paddock_protocol.errors import ControlError
from paddock_protocol.lifecycle import ForkRequest
from paddock_protocol.operations import Access
from paddock_protocol.shapes import ErrorBody, ErrorEnvelope
from paddock_protocol.status import Author
from paddock_supervisor.base import http1
from paddock_supervisor.base.http1 import BadMessage, ResponseReader
from paddock_supervisor.environment.tokens import Tokens
from paddock_supervisor.state.identity import digest_of

_INNER_SOCKET: Final = ".inner.sock"
# Names a request's entry in `ControlFront.senders`. The name is random, since other processes
# of the daemon's user can connect to the inner socket too.
SENDER_HEADER: Final = "paddock-sender"

_NOT_PASSED_ON: Final = frozenset(
    b"connection upgrade expect transfer-encoding content-length date host authorization "
    b"paddock-sender".split()
)
_ROLES: Final = get_args(Access)
_HALF_CLOSED_STREAM_SECONDS: Final = 1.0
_SWITCH_SECONDS_WHILE_LOADING: Final = 0.0005

_log: Final = logging.getLogger("paddock")


class RequestSender(NamedTuple):
    """Who sent a request. `digest` is that of the token that it carried.

    The token is judged anew at each use, since it may be deleted or a fork may end it meanwhile.
    Only digests are compared, so the time that a comparison takes says nothing about a token.
    """

    tokens: Tokens
    digest: str = ""
    uid: int | None = None
    pid: int | None = None
    address: str | None = None

    @property
    def role(self) -> Access:
        if self.digest == digest_of(self.tokens.identity.control_token):
            return "control"
        token = self.tokens.find(self.digest)
        return token.role if token else "open"

    @property
    def is_parent(self) -> bool:
        """Whether the token was the control token until the last fork."""
        return self.digest in self.tokens.identity.ancestor_token_digests[-1:]

    def may_use(self, access: Access) -> bool:
        return _ROLES.index(self.role) >= _ROLES.index(access)

    def require(self, access: Access) -> None:
        if self.may_use(access):
            return
        if (role := self.role) == "open":
            raise ControlError("unauthorized", "the token is missing, wrong or expired")
        cause = f"a token with the role {role} may not use this route"
        raise ControlError("forbidden", cause, {"role": role, "requiredRole": access})

    def repeats_fork(self, request: ForkRequest) -> bool:
        """Whether this request made the Environment, and its reply would reveal nothing new."""
        identity = self.tokens.identity
        return (
            (self.is_parent or self.role == "control")
            and request.environment_id == identity.environment_id
            and digest_of(request.control_token or "") == digest_of(identity.control_token)
        )

    def author(self, request_id: str) -> Author:
        via: Final = "tcp" if self.uid is None else "socket"
        author = Author(via, request_id, self.uid, self.pid, self.address)
        token = self.tokens.identity.tokens.get(self.digest)
        return replace(author, token=token.name, token_id=token.id) if token else author


class ControlFront:
    """Passes requests on to Hypercorn, which it starts in `nursery` at the first one."""

    def __init__(self, handlers: Handlers, runtime_dir: Path, nursery: trio.Nursery) -> None:
        self.senders: dict[str, RequestSender] = {}
        self._handlers = handlers
        self._path = runtime_dir / _INNER_SOCKET
        self._nursery = nursery
        self._limited_requests = 0
        self._serving: trio.Event | None = None

    async def handle(self, http: HttpRequest) -> None:
        sender = self._authenticate(http)
        role = sender.role
        if role != "open":
            http.slot.mark_busy()
        else:
            http.slot.mark_unauthenticated()
        if role in ("open", "control"):
            await self._pass_on(http, sender)
        # A busy connection keeps its slot, so readers' streams could lock the control plane out.
        elif self._limited_requests >= (most := http.slot.limiter.capacity // 2):
            busy = ErrorBody("limit_exceeded", f"{most} requests with limited tokens are open", "")
            await http.respond(503, msgspec.json.encode(ErrorEnvelope(busy)))
        else:
            self._limited_requests += 1
            try:
                await self._pass_on(http, sender)
            finally:
                self._limited_requests -= 1

    async def _pass_on(self, http: HttpRequest, sender: RequestSender) -> None:
        role = sender.role
        inner = await self._connect()
        self.senders[key := secrets.token_hex(16)] = sender
        is_stream, streaming = trio.Event(), trio.CancelScope()

        async def pass_request() -> None:
            # No route that is open to all takes a body, so a body is passed on only with a token.
            await _pass_request(http, inner, key, with_body=role != "open" or sender.is_parent)
            await _close_when_abandoned(http, is_stream)

        async def end_stream_with_token() -> None:
            await is_stream.wait()
            await sender.tokens.wait_until_ended(sender.digest)
            streaming.cancel()

        try:
            async with inner, trio.open_nursery() as nursery:
                nursery.start_soon(pass_request)
                if role != "control":
                    nursery.start_soon(end_stream_with_token)
                with streaming:
                    await _pass_response(http, inner, is_stream, sender)
                await http.end()
                nursery.cancel_scope.cancel()
        except* BadMessage as group:
            raise group.exceptions[0] from None
        finally:
            del self.senders[key]

    def _authenticate(self, http: HttpRequest) -> RequestSender:
        tokens, digest = self._handlers.environment.tokens, digest_of(http.bearer_token())
        if http.stream.socket.family == socket.AF_UNIX:
            return RequestSender(tokens, digest, *credentials_of(http.stream))
        return RequestSender(tokens, digest, address=address_of(http.stream) or None)

    async def _connect(self) -> trio.SocketStream:
        if self._serving is None:
            self._serving = trio.Event()
            self._nursery.start_soon(self._serve, self._serving)
        await self._serving.wait()
        try:
            return await trio.open_unix_socket(self._path)
        except OSError as error:
            raise BadMessage(f"the control API cannot be reached: {error.strerror}", 503) from None

    async def _serve(self, serving: trio.Event) -> None:
        try:
            app = await _load()
            with socket.socket(socket.AF_UNIX) as listener:
                self._path.unlink(missing_ok=True)
                listener.bind(str(self._path))
                # Nobody can connect before `listen`, by when the permissions are right.
                self._path.chmod(0o600)
                listener.listen(socket.SOMAXCONN)
                # Loading leaves much garbage. This wakes `Budget.return_freed_memory`.
                self._handlers.environment.budget.pressure.set()
                serving.set()
                await app.serve(self._handlers, self.senders, listener.detach())
        except Exception:
            _log.exception("the control API failed; the next request starts it again")
        finally:
            self._serving = None
            serving.set()
            self._path.unlink(missing_ok=True)


async def _load() -> Any:
    usual = sys.getswitchinterval()
    # After each system call, the event loop waits this long for the loading thread to free the GIL.
    sys.setswitchinterval(_SWITCH_SECONDS_WHILE_LOADING)
    try:
        return await trio.to_thread.run_sync(importlib.import_module, "paddock_agent.control.app")
    finally:
        sys.setswitchinterval(usual)


async def _pass_request(
    http: HttpRequest, inner: trio.SocketStream, key: str, *, with_body: bool
) -> None:
    head = http.head
    fields = [field for field in head.fields if field[0].lower() not in _NOT_PASSED_ON]
    fields += [(b"host", b"paddock"), (b"connection", b"close")]
    fields.append((SENDER_HEADER.encode(), key.encode()))
    if with_body and head.chunked:
        fields.append((b"transfer-encoding", b"chunked"))
    elif with_body and head.length:
        fields.append((b"content-length", b"%d" % head.length))
    # Hypercorn may have answered, and closed, before it has had the whole body.
    with suppress(trio.BrokenResourceError):
        start_line = b"%b %b HTTP/1.1" % (head.method.encode(), head.target)
        await inner.send_all(http1.encode_head(start_line, fields))
        while with_body and (piece := await http.read_some()):
            await inner.send_all(http1.encode_chunk(piece) if head.chunked else piece)
        if with_body and head.chunked:
            await inner.send_all(http1.LAST_CHUNK)
    await http.discard_body()


async def _close_when_abandoned(http: HttpRequest, is_stream: trio.Event) -> None:
    """A client that has only closed its sending side, as `nc -N` does, still gets its answer."""
    await http.reader.wait_for_hangup()
    if not http.is_disconnected():
        # The client may have left even so, which a stream with nothing to send would not notice.
        await is_stream.wait()
        await trio.sleep(_HALF_CLOSED_STREAM_SECONDS)
    http.slot.close()


async def _pass_response(
    http: HttpRequest, inner: trio.SocketStream, is_stream: trio.Event, sender: RequestSender
) -> None:
    """Pass on all but the end of the response."""
    reader = ResponseReader(inner)
    if (head := await reader.next_head(http.head.method)) is None:
        raise BadMessage("the control API gave no answer", 503)
    http.extra_headers += [field for field in head.fields if field[0].lower() not in _NOT_PASSED_ON]
    # The answer to HEAD has the length of a body that is not sent.
    length = head.headers.get("content-length")
    await http.begin(head.status, head.length if length is None else int(length))
    if head.headers.get("content-type") == "application/jsonl":
        is_stream.set()
    while piece := await reader.read_some():
        # In a sandbox that was paused, a token expires before any timer notices.
        if is_stream.is_set() and sender.role == "open":
            return
        await http.write(piece)
