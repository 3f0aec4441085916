"""The control API's Quart app: a route for each operation, its access check and its replies."""

import io
import logging
import os
import secrets
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any, Final

import msgspec
import trio
from hypercorn import Config
from hypercorn import trio as hypercorn_trio
from quart import Response, g, request, wrappers
from quart_trio import QuartTrio
from werkzeug.exceptions import HTTPException, MethodNotAllowed, NotFound

from paddock_agent.control import large_bodies
from paddock_agent.control.front import SENDER_HEADER, Sender
from paddock_agent.control.handlers import Handlers, PagedReply
from paddock_protocol import shapes
from paddock_protocol.errors import ControlError
from paddock_protocol.operations import CATALOG, Operation
from paddock_protocol.shapes import ErrorBody, ErrorEnvelope
from paddock_protocol.status import Author
from paddock_supervisor.base.http1 import HEAD_BYTES
from paddock_supervisor.observe.authors import acting_as
from paddock_supervisor.state.identity import Identity

_JSON: Final = "application/json"
_BODY_SECONDS: Final = 60
_PATH_ARGUMENTS: Final = {
    "serverId": "server_id",
    "leaseId": "lease_id",
    "approvalId": "approval_id",
    "callId": "call_id",
}

# From 0.23 on, which needs Python 3.13, Quart raises this for a client that has left.
_CLIENT_LEFT: Final[Any] = getattr(wrappers, "ClientDisconnectedError", ())

_log: Final = logging.getLogger("paddock")


async def serve(handlers: Handlers, senders: Mapping[str, Sender], listener: int) -> None:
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
    app = await trio.to_thread.run_sync(_control_app, handlers, senders)

    async def respond(scope: Any, receive: Any, send: Any) -> None:
        try:
            await app(scope, receive, send)
        except* _CLIENT_LEFT:
            pass

    async with trio.open_nursery() as nursery:
        await nursery.start(hypercorn_trio.serve, respond, config)
        os.set_inheritable(listener, False)


def _control_app(handlers: Handlers, senders: Mapping[str, Sender]) -> QuartTrio:
    # Without both paths, Quart asks for the working directory, which may have been deleted.
    app = QuartTrio("paddock", static_folder=None, root_path="/", instance_path="/")
    # Quart's timeout would cut followed streams off. `_read_body` limits the size of bodies.
    app.config.update(RESPONSE_TIMEOUT=None, MAX_CONTENT_LENGTH=None)
    app.url_map.merge_slashes = False
    for operation in CATALOG:
        app.add_url_rule(
            operation.path.replace("{", "<").replace("}", ">"),
            operation.name,
            _view(operation, handlers, senders),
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
        return _error_response(error, handlers)

    return app


def _view(
    operation: Operation[Any], handlers: Handlers, senders: Mapping[str, Sender]
) -> Callable[..., Awaitable[Response]]:
    handler = getattr(handlers, operation.name)
    limit = large_bodies.limit_for(operation.body)

    async def view(**path: str) -> Response:
        sender = senders.get(request.headers.get(SENDER_HEADER, ""), Sender())
        body = await _read_body(limit)
        identity = handlers.environment.identity
        _authorize(operation, sender, identity)
        if path.pop("environmentId", identity.environment_id) != identity.environment_id:
            raise ControlError("environment_not_found", "this daemon serves another Environment")
        if body is None:
            raise large_bodies.too_large(limit)
        arguments: dict[str, object] = {_PATH_ARGUMENTS[key]: path[key] for key in path}
        if operation.body:
            arguments["body"] = await large_bodies.decode(body.strip() or b"{}", operation.body)
        if operation.query:
            arguments["query"] = shapes.convert(
                request.args.to_dict(), operation.query, "query", strict=False
            )
        elif "dryRun" in request.args:
            # If this were ignored like other parameters, the change would really be made.
            raise shapes.InvalidField("dryRun", "this route has no dry run")
        # A large body is decoded in steps, and a fork between them ends the parent's access.
        _authorize(operation, sender, handlers.environment.identity)
        with acting_as(_author(sender)):
            outcome = await handler(**arguments)
        if operation.method != "GET":
            await handlers.environment.audit.flush()
        return _success(operation, outcome)

    return view


def _authorize(operation: Operation[Any], sender: Sender, identity: Identity) -> None:
    if operation.access != "open" and sender.identity is not identity:
        raise ControlError("unauthorized", "the control token is missing or wrong")


def _author(sender: Sender) -> Author:
    if sender.uid is None:
        return Author("tcp", _request_id(), address=sender.address)
    return Author("socket", _request_id(), sender.uid, sender.pid)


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
    if outcome is None:
        response = Response(b"", operation.status)
        del response.headers["Content-Type"]
        return response
    return Response(msgspec.json.encode({"data": outcome}), operation.status, content_type=_JSON)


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


def _error_response(error: Exception, handlers: Handlers) -> Response:
    headers = {}
    match error:
        case ControlError():
            failure = error
        case MethodNotAllowed():
            headers["Allow"] = ", ".join(sorted(error.valid_methods or ()))
            failure = ControlError("method_not_allowed", f"this route takes {headers['Allow']}")
        case NotFound():
            failure = ControlError("not_found", "there is no such route; see /openapi.json")
        case HTTPException():
            failure = ControlError("invalid_request", f"request: {error.name}")
        case _ if isinstance(error, _CLIENT_LEFT):
            failure = ControlError("invalid_request", "request: the client has left")
        case _:
            _log.error("a request failed", exc_info=error, extra={"requestId": _request_id()})
            failure = ControlError("internal_error", "the daemon's log has the details")
    if failure.code == "unauthorized":
        headers["WWW-Authenticate"] = "Bearer"
    redact = handlers.environment.redactor.text
    details = failure.details
    if details and failure.remedy:
        details = {**details, "cause": redact(failure.cause)}
    body = ErrorBody(failure.code, redact(failure.message), _request_id(), details)
    envelope = ErrorEnvelope(body)
    return Response(msgspec.json.encode(envelope), failure.status, headers, content_type=_JSON)


def _request_id() -> str:
    request_id: str = g.setdefault("request_id", f"req_{secrets.token_hex(8)}")
    return request_id
