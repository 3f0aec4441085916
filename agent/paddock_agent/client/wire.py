"""What the two clients share that does no I/O: requests and replies."""

import contextlib
import functools
import re
import secrets
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast, get_args
from urllib.parse import quote

import httpx
import msgspec
from msgspec import inspect

from paddock_agent.client.address import Address, ControlIdentity
from paddock_agent.client.errors import NO_REPLY, UNEXPECTED_REPLY, PaddockError, own_error
from paddock_agent.client.tunnel import CommandFailed
from paddock_protocol.framing import LineSplitter
from paddock_protocol.operations import FORK, IDEMPOTENCY_HEADER, Operation
from paddock_protocol.remedies import Remedy
from paddock_protocol.shapes import ErrorEnvelope
from paddock_protocol.status import FeedQuery

R = TypeVar("R")
T = TypeVar("T")


@dataclass(frozen=True)
class ApiCall(Generic[R]):
    """An operation with its arguments. `target` is the id in its route."""

    operation: Operation[R]
    target: str | None = None
    body: object = None
    query: FeedQuery | None = None

    def request(
        self, http: httpx.Client | httpx.AsyncClient, identity: ControlIdentity, *, keyed: bool
    ) -> httpx.Request:
        """If it is `keyed`, the request can be sent again without a second effect.

        A fork always has a key, since the daemon answers a repeated fork only if it has one.
        """
        headers = {"Authorization": f"Bearer {identity.token}"}
        if (keyed and self.operation.method != "GET") or self.operation is FORK:
            headers[IDEMPOTENCY_HEADER] = secrets.token_urlsafe(16)
        if self.body is not None:
            headers["Content-Type"] = "application/json"
        following = self.query and self.query.follow
        return http.build_request(
            self.operation.method,
            self._path(identity.environment_id),
            params=msgspec.to_builtins(self.query),
            headers=headers,
            content=None if self.body is None else _encode(self.body),
            timeout=httpx.Timeout(http.timeout.connect, read=None) if following else http.timeout,
        )

    def result(self, response: httpx.Response) -> R:
        if response.status_code == self.operation.status == 204:
            return cast(R, None)
        if self.operation.document:
            return cast(R, response.text)
        return cast(R, _decode(response.content, _envelope(self.operation), response).data)

    def _path(self, environment_id: str) -> str:
        path = self.operation.path.replace("{environmentId}", _segment(environment_id))
        if ("{" in path) != (self.target is not None):
            raise TypeError(f"{self.operation.name} takes {'an' if '{' in path else 'no'} id")
        return re.sub(r"\{\w+\}", lambda _: _segment(self.target or ""), path)


class FeedReader(Generic[T]):
    """The entries of a followed feed. httpx's line reader would also split at U+2028."""

    def __init__(self, operation: Operation[list[T]], response: httpx.Response) -> None:
        self._entry: type[T] = get_args(operation.reply)[0]
        self._response = response
        self._lines = LineSplitter()

    def feed(self, chunk: bytes) -> list[T]:
        lines = [line for line in self._lines.feed(chunk) if isinstance(line, bytes)]
        return [_decode(line, self._entry, self._response) for line in lines if line.strip()]


def failure(response: httpx.Response) -> PaddockError:
    error = _decode(response.content, ErrorEnvelope, response).error
    status = response.status_code
    return PaddockError(error.code, error.message, error.request_id, status, error.details)


@contextlib.contextmanager
def transport_errors(address: Address) -> Iterator[None]:
    try:
        yield
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
        raise address.unreachable(_os_error(error)) from error
    except httpx.RequestError as error:
        problem = "timed out" if isinstance(error, httpx.TimeoutException) else "was cut"
        cause = f"the connection to Paddock at {address.where} {problem}"
        if isinstance(error.__cause__, CommandFailed):
            raise own_error(NO_REPLY, f"{cause}: {error}", Remedy("check_command")) from error
        raise own_error(NO_REPLY, cause, Remedy("read_daemon_log")) from error


def _os_error(error: BaseException) -> OSError:
    """The system's own error, which httpx and httpcore each wrap."""
    while not isinstance(error, OSError) and (inner := error.__cause__ or error.__context__):
        error = inner
    return error if isinstance(error, OSError) else OSError(str(error) or "timed out")


def _segment(value: str) -> str:
    """Quoting alone is not enough: these are resolved before routing, into another route."""
    if value in ("", ".", "..") or "/" in value:
        raise PaddockError("invalid_request", f"cannot use {value!r} as a name or an id")
    return quote(value, safe="", errors="replace")


def _encode(body: object) -> bytes:
    try:
        return msgspec.json.encode(body)
    except UnicodeError:
        raise PaddockError("invalid_request", "cannot send text that is not UTF-8") from None


@functools.cache
def _envelope(operation: Operation[Any]) -> type[Any]:
    return msgspec.defstruct("Envelope", [("data", operation.reply)])


@functools.cache
def _type_info(shape: Any) -> inspect.Type:
    return inspect.type_info(shape)


def _drop_unknown(value: Any, shape: inspect.Type) -> Any:
    """Drop the fields that a newer daemon has added, which a request's shape would refuse."""
    match shape, value:
        case inspect.StructType(fields=fields), dict():
            types = {field.encode_name: field.type for field in fields}
            return {
                key: _drop_unknown(item, types[key]) for key, item in value.items() if key in types
            }
        case inspect.DictType(value_type=inner), dict():
            return {key: _drop_unknown(item, inner) for key, item in value.items()}
        case inspect.CollectionType(item_type=inner), list():
            return [_drop_unknown(item, inner) for item in value]
        case inspect.UnionType(types=options), dict() | list():
            return functools.reduce(_drop_unknown, options, value)
        case inspect.Metadata(type=inner), _:
            return _drop_unknown(value, inner)
    return value


def _decode(data: bytes, shape: type[T], response: httpx.Response) -> T:
    try:
        known = _drop_unknown(msgspec.json.decode(data), _type_info(cast(Hashable, shape)))
        return msgspec.convert(known, shape, str_keys=True)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise own_error(
            UNEXPECTED_REPLY,
            f"cannot read the HTTP {response.status_code} reply: {error}",
            Remedy("check_address"),
            response.headers.get("X-Request-Id"),
            response.status_code,
        ) from None
