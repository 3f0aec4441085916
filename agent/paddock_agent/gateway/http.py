"""Streamable HTTP for harnesses: sessions for the legacy era, and none for the modern one."""

import ipaddress
import secrets
from contextlib import closing
from functools import lru_cache, partial
from typing import Final
from urllib.parse import parse_qsl, unquote, urlsplit

import msgspec
import trio
from msgspec import Raw

from paddock_agent.gateway import bodies
from paddock_agent.gateway.bodies import HttpFailure
from paddock_agent.gateway.connections import address_of
from paddock_agent.gateway.intake import read
from paddock_agent.gateway.responder import QUICK_SECONDS, Responder
from paddock_agent.gateway.timers import Timers
from paddock_agent.gateway.web import HttpRequest
from paddock_protocol import eras, headers, jsonrpc, rawjson
from paddock_protocol.errors import INVALID_PARAMS, LimitExceeded, Refusal, RpcError, Unavailable
from paddock_protocol.jsonrpc import Malformed, Message, Notification, Request
from paddock_protocol.may_have_run import with_may_have_run
from paddock_protocol.shapes import AbsolutePath, RevisionNumber
from paddock_supervisor.base.buffers import Outbox
from paddock_supervisor.downstream.session import Session, SessionOptions
from paddock_supervisor.environment.environment import Environment
from paddock_supervisor.environment.sessions import SessionTable, UnknownServer

_PREFIX: Final = "/mcp/"
_SESSION_HEADER: Final = "mcp-session-id"
_VERSION_HEADER: Final = headers.VERSION.lower()


class _Query(msgspec.Struct, forbid_unknown_fields=True):
    revision: RevisionNumber | None = None
    follow: bool = False
    text: bool = False
    cwd: AbsolutePath | None = None


class _SessionEntry:
    """A legacy session. Each request enters it as a context, which marks the session as busy."""

    def __init__(self, session: Session, server: str, table: SessionTable) -> None:
        self.session = session
        self.server = server
        self.stream = trio.CancelScope()
        self._table = table
        self._requests = 0

    def __enter__(self) -> None:
        self._requests += 1
        if self._requests == 1:
            self._table.mark_busy(self.session)

    def __exit__(self, *_: object) -> None:
        self._requests -= 1
        if not self._requests:
            self._table.mark_idle(self.session)


class HttpFace:
    """Serves /mcp/SERVER. A task must be running `quick_timers.run`."""

    def __init__(self, environment: Environment, *, open_to_local: bool) -> None:
        self._environment = environment
        self._budget = environment.budget
        self._open_to_local = open_to_local
        self.quick_timers = Timers(QUICK_SECONDS)
        self._sessions: dict[str, _SessionEntry] = {}

    async def handle(self, http: HttpRequest) -> None:
        try:
            await self._route(http)
        except HttpFailure as failure:
            if entry := self._sessions.get(http.headers.get(_SESSION_HEADER, "")):
                entry.session.questions.fail(failure.request_id, failure.error)
            await http.discard_body()
            body = jsonrpc.encode_error(failure.request_id, failure.error)
            await http.respond(failure.status, body)

    async def _route(self, http: HttpRequest) -> None:
        self._check_access(http)
        http.slot.mark_busy()
        if not (server := _server_of(http.head.target)):
            raise HttpFailure(404, f"the endpoint is {_PREFIX}SERVER")
        method = http.head.method
        if method == "POST":
            await self._post(http, server)
        elif method == "GET" and _SESSION_HEADER in http.headers:
            await http.discard_body()
            await self._stream(http, self._find(http, server))
        elif method == "DELETE" and _SESSION_HEADER in http.headers:
            self._find(http, server).session.close()
            await http.discard_body()
            await http.respond(200)
        else:
            http.extra_headers.append((b"allow", b"POST"))
            raise HttpFailure(405, "this endpoint takes POST; and GET and DELETE in a session")

    def _check_access(self, http: HttpRequest) -> None:
        # A web page sends its own origin to this port, or after DNS rebinding its own host.
        if not _is_direct(http.headers.get("host", "")):
            raise HttpFailure(403, "Host must be localhost or an IP address")
        if "origin" in http.headers and not _is_loopback(_host_of(http.headers["origin"])):
            raise HttpFailure(403, "Origin must be on this machine")
        if self._open_to_local and _is_loopback(address_of(http.stream)):
            return
        if not http.has_token(self._environment.identity.harness_token):
            http.extra_headers.append((b"www-authenticate", b"Bearer"))
            raise HttpFailure(401, "the harness token is missing or wrong")

    async def _post(self, http: HttpRequest, server: str) -> None:
        given = None
        try:
            had_to_wait = http.head.length is None or http.head.length > http.reader.unread_bytes
            given = await self._read(http)
            # The body may have been arriving since before a fork changed the token.
            if had_to_wait:
                self._check_access(http)
            await self._answer(http, server, given)
        except HttpFailure as failure:
            message = given if isinstance(given, Request | Notification) else None
            # An ended session is routine, so the trail must not call the request invalid.
            error = Unavailable(failure.error.message) if failure.status == 404 else failure.error
            self._environment.sessions.record_refusal(server, message, error)
            if message and message.method == "tools/call" and isinstance(failure.error, Refusal):
                failure.error = RpcError(**with_may_have_run(failure.error.as_json(), False))
            raise

    async def _read(self, http: HttpRequest) -> Message | list[Raw]:
        media_type = http.headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type != "application/json":
            raise HttpFailure(415, "Content-Type must be application/json")
        body = await bodies.read_message(http, self._budget)
        # A request stays in memory until its answer is written, which is after it has ended.
        http.while_blocked = partial(self._budget.keeping, len(body))
        try:
            return read(body)
        except Malformed as error:
            status = 200 if error.code == LimitExceeded.number else 400
            raise HttpFailure(status, error, error.id) from None

    async def _answer(self, http: HttpRequest, server: str, given: Message | list[Raw]) -> None:
        request_id = given.id if isinstance(given, Request) else jsonrpc.NULL_ID
        if _is_modern(http, given):
            await self._post_stateless(http, server, given)
            return
        if isinstance(given, Request) and given.method == "initialize":
            await self._initialize(http, server, given)
            return
        entry = self._find(http, server, request_id)
        if isinstance(given, Request):
            with _AsHttpFailure(request_id):
                headers.verify_standard(http.headers, given.method, given.params, required=False)
        with entry:
            await self._responder(http, modern=False).respond(entry.session, given)

    def _responder(self, http: HttpRequest, *, modern: bool) -> Responder:
        return Responder(http, self._budget, self.quick_timers, modern=modern)

    async def _post_stateless(
        self, http: HttpRequest, server: str, given: Message | list[Raw]
    ) -> None:
        if isinstance(given, list):
            raise HttpFailure(400, f"protocol revision {eras.MODERN_VERSION} has no batches")
        if not isinstance(given, Request):
            if isinstance(given, Notification):
                self._environment.sessions.record_refusal(server, given, jsonrpc.id_missing())
            await http.respond(202)
            return
        with _AsHttpFailure(given.id):
            meta = eras.meta_of(given.params)
            if version := rawjson.get_text(meta, eras.META_VERSION):
                headers.verify_version(http.headers, version)
            eras.modern_client(meta)
            headers.verify_standard(http.headers, given.method, given.params)
            options = _options(http.head.target.partition(b"?")[2])._replace(stateless=True)
            session = self._environment.sessions.open(server, options)
        with closing(session):
            await self._responder(http, modern=True).respond(session, given)

    async def _initialize(self, http: HttpRequest, server: str, request: Request) -> None:
        with _AsHttpFailure(request.id):
            options = _options(http.head.target.partition(b"?")[2])
            session = self._environment.sessions.open(server, options)
        session_id = secrets.token_urlsafe(24)
        entry = _SessionEntry(session, server, self._environment.sessions)
        self._sessions[session_id] = entry
        session.on_close.append(partial(self._forget, session_id))
        http.extra_headers.append((_SESSION_HEADER.encode(), session_id.encode()))

        def close_unless_initialized() -> None:
            if not session.initialized:
                http.extra_headers.clear()
                session.close()

        with entry:
            responder = self._responder(http, modern=False)
            await responder.respond(session, request, close_unless_initialized)
            close_unless_initialized()

    async def _stream(self, http: HttpRequest, entry: _SessionEntry) -> None:
        if not http.accepts("text/event-stream"):
            raise HttpFailure(406, "Accept must include text/event-stream")
        # A client that opens a second stream has given up on the first, so that one is ended.
        entry.stream.cancel()
        outbox = Outbox(self._budget)
        entry.session.open_outlet(outbox)
        entry.stream = scope = trio.CancelScope()
        try:
            with entry, scope:
                async with trio.open_nursery() as nursery:
                    await bodies.open_stream(http)
                    http.slot.mark_endless()
                    nursery.start_soon(bodies.stream, http, outbox)
                    await http.reader.wait_for_hangup()
                    http.slot.close()
        finally:
            outbox.close()
            if entry.session.outlet is outbox:
                entry.session.outlet = None
        await http.end()

    def _forget(self, session_id: str) -> None:
        self._sessions.pop(session_id).stream.cancel()

    def _find(
        self, http: HttpRequest, server: str, request_id: Raw = jsonrpc.NULL_ID
    ) -> _SessionEntry:
        if _SESSION_HEADER not in http.headers:
            raise HttpFailure(400, "Mcp-Session-Id is missing; begin with initialize", request_id)
        entry = self._sessions.get(http.headers[_SESSION_HEADER])
        if entry is None or server not in (entry.server, entry.session.revision.record.id):
            raise HttpFailure(404, "the session has ended; initialize again", request_id)
        return entry


class _AsHttpFailure:
    """Turns an `RpcError` that is raised in its block into an `HttpFailure`."""

    def __init__(self, request_id: Raw) -> None:
        self._request_id = request_id

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RpcError):
            status = 200 if isinstance(error, Refusal) else 400
            status = 404 if isinstance(error, UnknownServer) else status
            raise HttpFailure(status, error, self._request_id) from None


def _is_modern(http: HttpRequest, given: Message | list[Raw]) -> bool:
    """The era is taken from the body if that shows it, and otherwise from the version header."""
    version = http.headers.get(_VERSION_HEADER)
    request = given if isinstance(given, Request) else None
    if request and (
        request.method in eras.MODERN_ONLY_METHODS
        or eras.claims_modern(eras.meta_of(request.params))
    ):
        return True
    if request and request.method == "initialize":
        return False
    if version is not None and version not in eras.VERSIONS:
        request_id = request.id if request else jsonrpc.NULL_ID
        raise HttpFailure(400, eras.unsupported_version(version), request_id)
    return version == eras.MODERN_VERSION


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


@lru_cache(maxsize=16)
def _is_direct(authority: str) -> bool:
    host = _host_of(f"//{authority}")
    try:
        return host == "localhost" or ipaddress.ip_address(host) is not None
    except ValueError:
        return False


@lru_cache(maxsize=16)
def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@lru_cache(maxsize=64)
def _server_of(target: bytes) -> str | None:
    path = unquote(target.partition(b"?")[0].decode("latin-1"))
    server = path.removeprefix(_PREFIX).removesuffix("/")
    return None if "/" in server else server


@lru_cache(maxsize=64)
def _options(query_string: bytes) -> SessionOptions:
    try:
        query = msgspec.convert(dict(parse_qsl(query_string.decode())), _Query, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise RpcError(INVALID_PARAMS, f"bad query: {error}") from None
    return SessionOptions(query.revision, query.follow, query.text, cwd=query.cwd)
