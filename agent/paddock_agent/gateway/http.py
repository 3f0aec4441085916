"""Streamable HTTP for harnesses: sessions for the legacy era, and none for the modern one."""

import ipaddress
import secrets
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
from paddock_agent.gateway.web import HttpRequest, Work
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
    """A legacy session. It is busy, and so does not expire, from each `enter` to its `leave`."""

    def __init__(self, session: Session, server: str, table: SessionTable) -> None:
        self.session = session
        self.server = server
        self.stream = trio.CancelScope()
        self._table = table
        self._requests = 0

    def enter(self) -> None:
        self._requests += 1
        if self._requests == 1:
            self._table.mark_busy(self.session)

    def leave(self) -> None:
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

    def handle(self, http: HttpRequest) -> Work | None:
        try:
            return self._route(http)
        except HttpFailure as failure:
            return self._refuse(http, failure)

    def _route(self, http: HttpRequest) -> Work | None:
        self._check_access(http)
        http.slot.mark_busy()
        if not (server := _server_of(http.head.target)):
            raise HttpFailure(404, f"the endpoint is {_PREFIX}SERVER")
        method = http.head.method
        if method == "POST":
            return self._post(http, server)
        if method == "GET" and _SESSION_HEADER in http.headers:
            return self._stream(http, server)
        if method == "DELETE" and _SESSION_HEADER in http.headers:
            self._find(http, server).session.close()
            return self._respond(http, 200)
        http.extra_headers.append((b"allow", b"POST"))
        raise HttpFailure(405, "this endpoint takes POST; and GET and DELETE in a session")

    def _refuse(self, http: HttpRequest, failure: HttpFailure) -> Work:
        if entry := self._sessions.get(http.headers.get(_SESSION_HEADER, "")):
            entry.session.questions.fail(failure.request_id, failure.error)
        body = jsonrpc.encode_error(failure.request_id, failure.error)
        return self._respond(http, failure.status, body)

    async def _respond(self, http: HttpRequest, status: int, body: bytes = b"") -> None:
        with self._budget.keeping(len(body)):
            await http.discard_body()
            await http.respond(status, body)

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

    def _post(self, http: HttpRequest, server: str) -> Work | None:
        if not _is_json_type(http.headers.get("content-type", "")):
            failure = HttpFailure(415, "Content-Type must be application/json")
            return self._refuse_message(http, server, failure)
        if http.head.length is None or http.head.length > http.reader.unread_bytes:
            return self._post_when_read(http, server)
        return self._submit(http, server, http.reader.read_buffered())

    async def _post_when_read(self, http: HttpRequest, server: str) -> None:
        try:
            body = await bodies.read_message(http, self._budget)
        except HttpFailure as failure:
            work: Work | None = self._refuse_message(http, server, failure)
        else:
            work = self._submit(http, server, body, had_to_wait=True)
            del body  # It would stay in memory, outside the budget, while the answer is written.
        if work:
            await work

    def _submit(
        self, http: HttpRequest, server: str, body: bytes, *, had_to_wait: bool = False
    ) -> Work | None:
        given = None
        try:
            given = _parse(body)
            # The body may have been arriving since before a fork changed the token.
            if had_to_wait:
                self._check_access(http)
            if _is_modern(http, given):
                return self._submit_stateless(http, server, given)
            return self._submit_in_session(http, server, given)
        except HttpFailure as failure:
            message = given if isinstance(given, Request | Notification) else None
            return self._refuse_message(http, server, failure, message)

    def _refuse_message(
        self,
        http: HttpRequest,
        server: str,
        failure: HttpFailure,
        message: Request | Notification | None = None,
    ) -> Work:
        """Record the refusal of a POST, and answer it. A tool call is told that it has not run."""
        # An ended session is routine, so the trail must not call the request invalid.
        error = Unavailable(failure.error.message) if failure.status == 404 else failure.error
        self._environment.sessions.record_refusal(server, message, error)
        if message and message.method == "tools/call" and isinstance(failure.error, Refusal):
            failure.error = RpcError(**with_may_have_run(failure.error.as_json(), False))
        return self._refuse(http, failure)

    def _submit_in_session(
        self, http: HttpRequest, server: str, given: Message | list[Raw]
    ) -> Work | None:
        if not isinstance(given, Request):
            entry = self._find(http, server)
        elif given.method == "initialize":
            return self._initialize(http, server, given)
        else:
            entry = self._find(http, server, given.id)
            try:
                headers.verify_standard(http.headers, given.method, given.params, required=False)
            except RpcError as error:
                raise _failure_for(error, given) from None
        entry.enter()
        responder = Responder(http, self._budget, self.quick_timers, False, entry.leave)
        return responder.submit(entry.session, given)

    def _submit_stateless(
        self, http: HttpRequest, server: str, given: Message | list[Raw]
    ) -> Work | None:
        if isinstance(given, list):
            raise HttpFailure(400, f"protocol revision {eras.MODERN_VERSION} has no batches")
        if not isinstance(given, Request):
            if isinstance(given, Notification):
                self._environment.sessions.record_refusal(server, given, jsonrpc.id_missing())
            return http.respond(202)
        try:
            meta = eras.meta_of(given.params)
            if version := rawjson.get_text(meta, eras.META_VERSION):
                headers.verify_version(http.headers, version)
            eras.modern_client(meta)
            headers.verify_standard(http.headers, given.method, given.params)
            options = _options(http.head.target, stateless=True)
            session = self._environment.sessions.open(server, options)
        except RpcError as error:
            raise _failure_for(error, given) from None
        responder = Responder(http, self._budget, self.quick_timers, True, session.close)
        return responder.submit(session, given)

    def _initialize(self, http: HttpRequest, server: str, request: Request) -> Work | None:
        try:
            options = _options(http.head.target, stateless=False)
            session = self._environment.sessions.open(server, options)
        except RpcError as error:
            raise _failure_for(error, request) from None
        session_id = secrets.token_urlsafe(24)
        entry = _SessionEntry(session, server, self._environment.sessions)
        self._sessions[session_id] = entry
        session.on_close.append(partial(self._forget, session_id))
        http.extra_headers.append((_SESSION_HEADER.encode(), session_id.encode()))

        def close_unless_initialized() -> None:
            if not session.initialized:
                http.extra_headers.clear()
                session.close()

        def end() -> None:
            close_unless_initialized()
            entry.leave()

        entry.enter()
        timers = self.quick_timers
        responder = Responder(http, self._budget, timers, False, end, close_unless_initialized)
        return responder.submit(session, request)

    async def _stream(self, http: HttpRequest, server: str) -> None:
        await http.discard_body()
        try:
            entry = self._find(http, server)
            if not http.accepts("text/event-stream"):
                raise HttpFailure(406, "Accept must include text/event-stream")
        except HttpFailure as failure:
            await self._refuse(http, failure)
            return
        # A client that opens a second stream has given up on the first, so that one is ended.
        entry.stream.cancel()
        outbox = Outbox(self._budget)
        entry.session.open_outlet(outbox)
        entry.stream = scope = trio.CancelScope()
        entry.enter()
        try:
            with scope:
                async with trio.open_nursery() as nursery:
                    await bodies.open_stream(http)
                    http.slot.mark_endless()
                    nursery.start_soon(bodies.stream, http, outbox)
                    await http.reader.wait_for_hangup()
                    http.slot.close()
        finally:
            entry.leave()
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


def _parse(body: bytes) -> Message | list[Raw]:
    try:
        return read(body)
    except Malformed as error:
        status = 200 if error.code == LimitExceeded.number else 400
        raise HttpFailure(status, error, error.id) from None


def _failure_for(error: RpcError, request: Request) -> HttpFailure:
    status = 200 if isinstance(error, Refusal) else 400
    return HttpFailure(404 if isinstance(error, UnknownServer) else status, error, request.id)


def _is_modern(http: HttpRequest, given: Message | list[Raw]) -> bool:
    """The era is taken from the body if that shows it, and otherwise from the version header."""
    request_id = jsonrpc.NULL_ID
    if isinstance(given, Request):
        if eras.claims_modern(given.method, eras.meta_of(given.params)):
            return True
        if given.method == "initialize":
            return False
        request_id = given.id
    version = http.headers.get(_VERSION_HEADER)
    if version is not None and version not in eras.VERSIONS:
        raise HttpFailure(400, eras.unsupported_version(version), request_id)
    return version == eras.MODERN_VERSION


@lru_cache(maxsize=16)
def _is_json_type(content_type: str) -> bool:
    return content_type.partition(";")[0].strip().lower() == "application/json"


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
def _options(target: bytes, *, stateless: bool) -> SessionOptions:
    try:
        fields = dict(parse_qsl(target.partition(b"?")[2].decode()))
        query = msgspec.convert(fields, _Query, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise RpcError(INVALID_PARAMS, f"bad query: {error}") from None
    return SessionOptions(query.revision, query.follow, query.text, stateless, cwd=query.cwd)
