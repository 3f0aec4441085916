"""What the two clients share that does no I/O: requests and replies."""

import contextlib
import functools
import os
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar, cast, get_args
from urllib.parse import quote, urlencode

import msgspec
from msgspec import inspect

from paddock_agent.client.address import Address, ControlIdentity
from paddock_agent.client.errors import NO_REPLY, UNEXPECTED_REPLY, PaddockError, own_error
from paddock_protocol.framing import LineSplitter
from paddock_protocol.operations import FORK, IDEMPOTENCY_HEADER, UPGRADE_PACKAGE, Operation
from paddock_protocol.remedies import Remedy
from paddock_protocol.shapes import ErrorEnvelope

R = TypeVar("R")
T = TypeVar("T")


class ApiRequest(NamedTuple):
    """The reply to a request that `is_slow` may be silent for longer than the client's timeout."""

    method: str
    target: str
    headers: dict[str, str]
    body: bytes
    is_slow: bool


class ReplyHead(NamedTuple):
    status: int
    request_id: str | None = None

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300


@dataclass(frozen=True)
class ApiCall(Generic[R]):
    """An operation with its arguments. `target` is the id in its route."""

    operation: Operation[R]
    target: str | None = None
    body: object = None
    query: msgspec.Struct | None = None

    def request(self, identity: ControlIdentity, *, keyed: bool) -> ApiRequest:
        """If it is `keyed`, the request can be sent again without a second effect.

        A fork always has a key, since the daemon answers a repeated fork only if it has one.
        """
        headers = {"Authorization": f"Bearer {identity.token}"}
        if (keyed and self.operation.method != "GET") or self.operation is FORK:
            headers[IDEMPOTENCY_HEADER] = os.urandom(16).hex()
        if self.body is not None:
            headers["Content-Type"] = "application/json"
        target = self._path(identity.environment_id) + _query_string(self.query)
        body = b"" if self.body is None else _encode(self.body)
        # An upgrade may download for minutes, and is abandoned if its client leaves.
        is_slow = getattr(self.query, "follow", False) or self.operation is UPGRADE_PACKAGE
        return ApiRequest(self.operation.method, target, headers, body, is_slow)

    def result(self, head: ReplyHead, body: bytes) -> R:
        if not head.is_success:
            raise failure(head, body)
        if head.status == self.operation.status == 204:
            return cast(R, None)
        if self.operation.document:
            return cast(R, body.decode(errors="replace"))
        return cast(R, _decode(body, _envelope(self.operation), head).data)

    def _path(self, environment_id: str) -> str:
        path = self.operation.path.replace("{environmentId}", _segment(environment_id))
        if ("{" in path) != (self.target is not None):
            raise TypeError(f"{self.operation.name} takes {'an' if '{' in path else 'no'} id")
        return re.sub(r"\{\w+\}", lambda _: _segment(self.target or ""), path)


class FeedReader(Generic[T]):
    """The entries of a followed feed, which end at line feeds alone and not at U+2028."""

    def __init__(self, operation: Operation[list[T]], head: ReplyHead) -> None:
        self._entry: type[T] = get_args(operation.reply)[0]
        self._head = head
        self._lines = LineSplitter()

    def feed(self, chunk: bytes) -> list[T]:
        lines = [line for line in self._lines.feed(chunk) if isinstance(line, bytes)]
        return [_decode(line, self._entry, self._head) for line in lines if line.strip()]


def failure(head: ReplyHead, body: bytes) -> PaddockError:
    error = _decode(body, ErrorEnvelope, head).error
    return PaddockError(error.code, error.message, error.request_id, head.status, error.details)


def lost_reply(
    address: Address, *, timed_out: bool, command_error: str | None = None
) -> PaddockError:
    problem = "timed out" if timed_out else "was cut"
    cause = f"the connection to Paddock at {address.where} {problem}"
    if command_error:
        return own_error(NO_REPLY, f"{cause}: {command_error}", Remedy("check_command"))
    return own_error(NO_REPLY, cause, Remedy("read_daemon_log"))


def _query_string(query: msgspec.Struct | None) -> str:
    fields = msgspec.to_builtins(query) or {}
    values = {k: str(v).lower() if isinstance(v, bool) else v for k, v in fields.items()}
    with _utf8_only():
        return f"?{urlencode(values)}" if values else ""


def _segment(value: str) -> str:
    """Quoting alone is not enough: these are resolved before routing, into another route."""
    if value in ("", ".", "..") or "/" in value:
        raise PaddockError("invalid_request", f"cannot use {value!r} as a name or an id")
    return quote(value, safe="", errors="replace")


def _encode(body: object) -> bytes:
    with _utf8_only():
        return msgspec.json.encode(body)


@contextlib.contextmanager
def _utf8_only() -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise PaddockError("invalid_request", "cannot send text that is not UTF-8") from None


@functools.cache
def _envelope(operation: Operation[Any]) -> type[Any]:
    return msgspec.defstruct("Envelope", [("data", operation.reply)])


def _decode(data: bytes, shape: type[T], head: ReplyHead) -> T:
    try:
        try:
            return msgspec.json.decode(data, type=shape)
        except msgspec.ValidationError:
            return _decode_known_fields(data, shape)
    except (msgspec.DecodeError, UnicodeError) as error:
        cause = f"cannot read the HTTP {head.status} reply: {error}"
        remedy = Remedy("check_address")
        raise own_error(UNEXPECTED_REPLY, cause, remedy, head.request_id, head.status) from None


def _decode_known_fields(data: bytes, shape: type[T]) -> T:
    """Drops the fields that a newer daemon has added, which a request's shape would refuse."""
    known = _drop_unknown(msgspec.json.decode(data), _type_info(cast(Hashable, shape)))
    return msgspec.convert(known, shape, str_keys=True)


@functools.cache
def _type_info(shape: Any) -> inspect.Type:
    return inspect.type_info(shape)


def _drop_unknown(value: Any, shape: inspect.Type) -> Any:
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
