"""The control API's Quart app: a route for each operation, its access check and its replies."""

import io
import logging
import os
import secrets
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from http import HTTPStatus
from typing import Any, Final, NamedTuple

import msgspec
import trio
from hypercorn import Config
from hypercorn import trio as hypercorn_trio
from quart import Response, g, request, wrappers
from quart_trio import QuartTrio
from werkzeug.exceptions import HTTPException, MethodNotAllowed, NotFound

from paddock_agent.control import large_bodies
from paddock_agent.control.front import SENDER_HEADER, RequestSender
from paddock_agent.control.handlers import Handlers, PagedReply
from paddock_agent.control.idempotency import (
    EncodedReply,
    ReplyCache,
    request_key,
    require_same_request,
)
from paddock_protocol import shapes
from paddock_protocol.errors import ControlError
from paddock_protocol.lifecycle import Forked, ForkRequest
from paddock_protocol.operations import (
    CATALOG,
    FORK,
    IDEMPOTENCY_HEADER,
    START_ROLLBACK,
    START_RUN,
    Operation,
)
from paddock_protocol.shapes import ErrorBody, ErrorEnvelope
from paddock_supervisor.base.http1 import HEAD_BYTES
from paddock_supervisor.observe.authors import acting_as

_JSON: Final = "application/json"
_BODY_SECONDS: Final = 60

# From 0.23 on, which needs Python 3.13, Quart raises this for a client that has left.
_CLIENT_LEFT: Final[Any] = getattr(wrappers, "ClientDisconnectedError", ())

_log: Final = logging.getLogger("paddock")


class _Caches(NamedTuple):
    """A cache for each kind of token, so that a limited one cannot evict the control token's."""

    control: ReplyCache
    limited: ReplyCache


async def serve(handlers: Handlers, senders: Mapping[str, RequestSender], listener: int) -> None:
    """Serve until cancelled. This takes over `listener`, the descriptor of the inner socket."""
    config = Config()
    config.bind = [f"fd://{listener}"]
    config.backlog = 4096
    config.errorlog = logging.getLogger("paddock.hypercorn")
    config.errorlog.setLevel(logging.WARNING)
    config.include_server_header = config.include_date_header = False
    config.graceful_timeout = 0
    config.keep_alive_timeout = _BODY_SECONDS
    config.h11_max_incomplete_size = 2 * HEAD_BYTES
    # A full queue would block for ever once the app has answered. The app reads without pause.
    config.max_app_queue_size = sys.maxsize

    async def respond(scope: Any, receive: Any, send: Any) -> None:
        try:
            await app(scope, receive, send)
        except* _CLIENT_LEFT:
            pass

    async with trio.open_nursery() as nursery:
        caches = _Caches(ReplyCache(nursery), ReplyCache(nursery))
        app = await trio.to_thread.run_sync(_control_app, handlers, senders, caches)
        await nursery.start(hypercorn_trio.serve, respond, config)
        os.set_inheritable(listener, False)


def _control_app(
    handlers: Handlers, senders: Mapping[str, RequestSender], caches: _Caches
) -> QuartTrio:
    # Without both paths, Quart asks for the working directory, which may have been deleted.
    app = QuartTrio("paddock", static_folder=None, root_path="/", instance_path="/")
    # Quart's timeout would cut followed streams off. `_read_body` limits the size of bodies.
    app.config.update(RESPONSE_TIMEOUT=None, MAX_CONTENT_LENGTH=None)
    app.url_map.merge_slashes = False
    for operation in CATALOG:
        app.add_url_rule(
            operation.path.replace("{", "<").replace("}", ">"),
            operation.name,
            _view(operation, handlers, senders, caches),
            methods=[operation.method],
            provide_automatic_options=False,
        )

    @app.after_request
    async def identify(response: Response) -> Response:
        response.headers["X-Request-Id"] = _request_id()
        response.headers["Cache-Control"] = "no-store"
        return response

    @app.errorhandler(Exception)
    async def explain(error: Exception) -> Response:
        reply = _encode_error(error, handlers, _request_id())
        allow = {"Allow": _allowed_methods(error)} if isinstance(error, MethodNotAllowed) else {}
        return _response(reply.status, reply.body, allow)

    return app


def _view(
    operation: Operation[Any],
    handlers: Handlers,
    senders: Mapping[str, RequestSender],
    caches: _Caches,
) -> Callable[..., Awaitable[Response]]:
    environment = handlers.environment

    async def view(**path: str) -> Response:
        known = senders.get(request.headers.get(SENDER_HEADER, ""))
        sender = known or RequestSender(environment.tokens)
        # No large body is kept for a sender who will be refused.
        limit = large_bodies.limit_for(operation.body if sender.may_use(operation.access) else None)
        body = await _read_body(limit)
        key = request.headers.get(IDEMPOTENCY_HEADER) if operation.method != "GET" else None
        if operation is FORK and key and body and (forked := _repeated_fork(sender, path, body)):
            # The first request may still be writing the child's files, or stopping processes.
            async with environment.storage.writing():
                pass
            return _success(operation, forked)
        sender.require(operation.access)
        environment_id = environment.identity.environment_id
        if path.pop("environmentId", environment_id) != environment_id:
            raise ControlError("environment_not_found", "this daemon serves another Environment")
        if body is None:
            raise large_bodies.too_large(limit)
        arguments = await _arguments(operation, path, body)
        cache = caches.control if sender.role == "control" else caches.limited
        call = _Call(handlers, cache, operation, arguments, sender, _request_id())
        if key is None:
            return _success(operation, await call.perform())
        reply = await call.perform_once(key)
        replayed = {"Idempotent-Replayed": "true"} if reply.request_id != _request_id() else {}
        g.request_id = reply.request_id
        return _response(reply.status, reply.body, replayed)

    return view


class _Call(NamedTuple):
    """A request that has been decoded."""

    handlers: Handlers
    cache: ReplyCache
    operation: Operation[Any]
    arguments: dict[str, object]
    sender: RequestSender
    request_id: str

    async def perform(self, **more: object) -> object:
        # A large body is decoded in steps, and the token may have ended between them.
        self.sender.require(self.operation.access)
        handler = getattr(self.handlers, self.operation.name)
        environment = self.handlers.environment
        ancestors = environment.identity.ancestors
        try:
            with acting_as(self.sender.author(self.request_id)):
                outcome = await handler(**self.arguments, **more)
        finally:
            if environment.identity.ancestors != ancestors and self.operation is FORK:
                self.cache.clear()  # The parent's replies hold tokens that still open the parent.
        if self.operation.method != "GET":
            await environment.audit.flush()
        return outcome

    async def perform_once(self, header: str) -> EncodedReply:
        key = request_key(header, self.sender.digest, [self.operation.name, self.arguments])
        # After a restart, only the leases know the keys that they were granted to.
        lease = self.handlers.environment.lock.leases.started_with(key.key)
        if lease and lease.request_key:
            require_same_request(lease.request_key, key)

        async def answer() -> EncodedReply:
            more = {"key": key} if self.operation in (START_RUN, START_ROLLBACK) else {}
            try:
                outcome = self.handlers.granted(lease) if lease else await self.perform(**more)
                return EncodedReply(self.operation.status, _encode(outcome), self.request_id)
            except Exception as error:
                return _encode_error(error, self.handlers, self.request_id)

        return await self.cache.once(key, answer)


def _repeated_fork(sender: RequestSender, path: Mapping[str, str], body: bytes) -> Forked | None:
    """The reply to a fork that has happened. Its retry still names the parent in its path."""
    if path["environmentId"] in sender.tokens.identity.ancestors[-1:]:
        with suppress(ControlError):
            if sender.repeats_fork(asked := shapes.decode(body, ForkRequest)):
                return Forked(asked.environment_id, asked.control_token or "")
    return None


async def _arguments(
    operation: Operation[Any], path: Mapping[str, str], body: bytes
) -> dict[str, object]:
    """The arguments of the operation's handler. `serverId` in a path is its `server_id`."""
    arguments: dict[str, object] = {name.replace("Id", "_id"): path[name] for name in path}
    if operation.body:
        arguments["body"] = await large_bodies.decode(body.strip() or b"{}", operation.body)
    if operation.query:
        query = request.args.to_dict()
        arguments["query"] = shapes.convert(query, operation.query, "query", strict=False)
    elif "dryRun" in request.args:
        # If this were ignored like other parameters, the change would really be made.
        raise shapes.InvalidField("dryRun", "this route has no dry run")
    return arguments


async def _read_body(limit: int) -> bytes | None:
    """None if it is too large. It is read even so, or a sending client would miss the 413."""
    kept, size = io.BytesIO(), 0
    with trio.move_on_after(_BODY_SECONDS):
        async for chunk in request.body:
            size += len(chunk)
            if size <= limit:
                kept.write(chunk)
        return kept.getvalue() if size <= limit else None
    raise shapes.InvalidField("body", f"did not arrive within {_BODY_SECONDS} s")


def _success(operation: Operation[Any], outcome: object) -> Response:
    if isinstance(outcome, PagedReply):
        body = _json_lines(outcome) if outcome.follow else _json_list(outcome)
        response = Response(body, content_type="application/jsonl" if outcome.follow else _JSON)
        response.timeout = None
        return response
    if isinstance(outcome, str):
        return Response(outcome, content_type=operation.document)
    return _response(operation.status, _encode(outcome))


def _encode(outcome: object) -> bytes:
    return b"" if outcome is None else msgspec.json.encode({"data": outcome})


def _response(status: int, body: bytes, headers: dict[str, str] | None = None) -> Response:
    response = Response(body, status, headers, content_type=_JSON)
    if not body:
        del response.headers["Content-Type"]
    if status == HTTPStatus.UNAUTHORIZED:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


async def _json_lines(reply: PagedReply) -> AsyncIterator[bytes]:
    encoder = msgspec.json.Encoder()
    async with aclosing(reply.pages):
        async for page in reply.pages:
            yield encoder.encode_lines(page)


async def _json_list(reply: PagedReply) -> AsyncIterator[bytes]:
    yield b'{"data":['
    separator = b""
    async with aclosing(reply.pages):
        async for page in reply.pages:
            yield separator + msgspec.json.encode(page)[1:-1]
            separator = b","
    yield b"]}"


def _allowed_methods(error: MethodNotAllowed) -> str:
    return ", ".join(sorted(error.valid_methods or ()))


def _encode_error(error: Exception, handlers: Handlers, request_id: str) -> EncodedReply:
    match error:
        case ControlError():
            failure = error
        case MethodNotAllowed():
            cause = f"this route takes {_allowed_methods(error)}"
            failure = ControlError("method_not_allowed", cause)
        case NotFound():
            failure = ControlError("not_found", "there is no such route; see /openapi.json")
        case HTTPException():
            failure = ControlError("invalid_request", f"request: {error.name}")
        case _ if isinstance(error, _CLIENT_LEFT):
            failure = ControlError("invalid_request", "request: the client has left")
        case _:
            _log.error("a request failed", exc_info=error, extra={"requestId": request_id})
            failure = ControlError("internal_error", "the daemon's log has the details")
    redact = handlers.environment.redactor.text
    details = failure.details
    if details and failure.remedy:
        details = {**details, "cause": redact(failure.cause)}
    body = ErrorBody(failure.code, redact(failure.message), request_id, details)
    return EncodedReply(failure.status, msgspec.json.encode(ErrorEnvelope(body)), request_id)


def _request_id() -> str:
    request_id: str = g.setdefault("request_id", f"req_{secrets.token_hex(8)}")
    return request_id
