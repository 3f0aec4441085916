"""The JSON-RPC envelope. It is always rebuilt, so a peer sees only the members we read."""

import codecs
import io
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Final

import msgspec
from msgspec import Raw, Struct

from paddock_protocol import limits, rawjson, scanning
from paddock_protocol.errors import INVALID_REQUEST, PARSE_ERROR, LimitExceeded, RpcError
from paddock_protocol.framing import CARRIAGE_RETURN, EDGE_BYTES, LINE_FEED, Dropped
from paddock_protocol.rawjson import ABSENT, BadJson, Members

NULL_ID: Final = Raw(b"null")

_BREAKS_TO_SPACES: Final = bytes.maketrans(b"\r\n", b"  ")
_BATCH: Final = re.compile(rb"\s*\[")
_ID: Final = re.compile(rb'"|-?\d')
_NAMES: Final = (
    *("id", "method", "name", "uri", "cursor", "level", "protocolVersion"),
    *("requestId", "taskId", "progressToken"),
)
_SLICE_BYTES: Final = 256 * 1024
_MOST_MEMBERS_KEPT: Final = 16


class Request(Struct, gc=False):
    """`size` is the memory that the request takes, in bytes."""

    id: Raw
    method: str
    params: Members
    size: int = 0


class Notification(Struct, gc=False):
    method: str
    params: Members

    @property
    def is_request_without_id(self) -> bool:
        return not self.method.startswith("notifications/")


class Reply(Struct, gc=False, eq=False):
    """The outcome of a request. Exactly one of the two members is present."""

    result: Raw = ABSENT
    error: Raw = ABSENT
    _members: Members | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Reply) and (self.result, self.error) == (other.result, other.error)

    __hash__ = None  # type: ignore[assignment]

    def result_members(self) -> Members:
        """Empty unless the result is an object. The dictionary is shared, so do not change it.

        Several steps of a call look at them, and finding them takes a pass over the whole result.
        """
        if (members := self._members) is None:
            members = rawjson.members_or_none(self.result)
            # A reply that waits counts in the budget by its bytes, which many members would dwarf.
            if len(members) <= _MOST_MEMBERS_KEPT:
                self._members = members
        return members

    def extended(self, additions: Members) -> "Reply":
        """The result with those of `additions` that it lacks. Its own bytes stay as they are."""
        present, own = self.result_members(), memoryview(self.result)
        if not additions.keys().isdisjoint(present):
            additions = {key: value for key, value in additions.items() if key not in present}
        if not (additions and (present or bytes(own[:1]) == b"{")):
            return self
        result = b"".join((own[:-1], b"," if present else b"", rawjson.encode(additions)[1:]))
        return Reply(Raw(result), ABSENT, present | additions)

    @classmethod
    def of(cls, result: object) -> "Reply":
        return cls(result=rawjson.raw(result))

    @classmethod
    def failure(cls, error: RpcError) -> "Reply":
        return cls(error=rawjson.raw(error.as_json()))

    @property
    def error_code(self) -> object:
        return rawjson.get(rawjson.members_or_none(self.error), "code")

    @property
    def error_message(self) -> str:
        return rawjson.get_text(rawjson.members_or_none(self.error), "message") or "no message"


DONE: Final = Reply.of({})


class Response(Struct, gc=False):
    id: Raw
    reply: Reply


Message = Request | Notification | Response


class _RegularMessage(Struct, gc=False, forbid_unknown_fields=True):
    """A request or a result with no other members, as nearly every message is."""

    jsonrpc: Raw
    id: Raw = NULL_ID
    method: Annotated[str, msgspec.Meta(min_length=1)] = ""
    params: Members = {}
    result: Raw = ABSENT


_decode_regular: Final = msgspec.json.Decoder(_RegularMessage).decode
_decode_id: Final[Callable[[Raw], str | float]] = msgspec.json.Decoder(str | int | float).decode


class Malformed(RpcError):
    """Not a JSON-RPC message. `id` is the one to answer under."""

    def __init__(self, code: int, message: str, request_id: Raw = NULL_ID) -> None:
        super().__init__(code, message)
        self.id = request_id

    @classmethod
    def past_limit(cls, limit: LimitExceeded, request_id: Raw = NULL_ID) -> "Malformed":
        error = cls(limit.code, limit.message, request_id)
        error.data = limit.data
        return error


def id_missing() -> RpcError:
    """The error to record for a request that came without an id, and so gets no answer."""
    return RpcError(INVALID_REQUEST, "a request needs an id")


def normalized(data: bytes) -> bytes:
    """The message as valid UTF-8 on one line.

    This comes before parsing, so what is judged is what is relayed, and no part of it can pass
    for a message of its own on a line transport. Replacing invalid bytes can make it too large:
    then its middle is left out, and `parse` refuses it.
    """
    if LINE_FEED in data or CARRIAGE_RETURN in data:
        data = data.translate(_BREAKS_TO_SPACES)
    if data.isascii() or (_is_utf8(data) and not data.startswith(codecs.BOM_UTF8)):
        return data
    # In slices, because as text it can take four times the room.
    decoder, valid = codecs.getincrementaldecoder("utf-8")("replace"), io.BytesIO()
    for start in range(3 * data.startswith(codecs.BOM_UTF8), len(data), _SLICE_BYTES):
        if valid.tell() > limits.MESSAGE_BYTES:
            valid.write(
                data[max(start, len(data) - EDGE_BYTES) :].decode(errors="replace").encode()
            )
            break
        end = start + _SLICE_BYTES
        valid.write(decoder.decode(data[start:end], final=end >= len(data)).encode())
    return valid.getvalue()


def _is_utf8(data: bytes) -> bool:
    view = memoryview(data)
    try:
        while view:
            _, length = codecs.utf_8_decode(view[:_SLICE_BYTES], None, len(view) <= _SLICE_BYTES)
            view = view[length:]
    except UnicodeDecodeError:
        return False
    return True


def batch_items(data: bytes) -> list[Raw] | None:
    """The messages of a batch; None if `data` is no batch."""
    if data[:1] == b"{" or not _BATCH.match(data):
        return None
    _require_within_limit(data)
    try:
        if not scanning.has_more_values(data, limits.BATCH_VALUES):
            return rawjson.items(data, limits.BATCH_MESSAGES)
        most = f"{limits.BATCH_VALUES} values in all"
    except LimitExceeded:
        most = f"{limits.BATCH_MESSAGES} messages"
    except BadJson as error:
        raise Malformed(PARSE_ERROR, str(error)) from None
    raise Malformed.past_limit(LimitExceeded(f"a batch may hold {most}"))


def parse(data: bytes | Raw, *, among_logs: bool = False) -> Message:
    """Read one normalized message. With `among_logs`, a line of JSON logging is not one."""
    # A message of this size can exceed no limit. If it is regular too, one pass reads it.
    if len(data) <= limits.META_VALUES:
        try:
            given = _decode_regular(data)
        except (ValueError, RecursionError, msgspec.DecodeError):
            pass
        else:
            if _ID.match(given.id):
                if given.method:
                    size = len(data) + len(given.params) * rawjson.MEMBER_BYTES
                    return Request(given.id.copy(), given.method, given.params, size)
                if given.result:
                    return Response(given.id.copy(), Reply(given.result))
    return parse_by_members(data, among_logs=among_logs)


def parse_by_members(data: bytes | Raw, *, among_logs: bool = False) -> Message:
    """Like `parse`, for a message of any size and shape."""
    if is_long := len(data) > limits.NAME_BYTES:
        _require_within_limit(data)
    try:
        fields = rawjson.members(data)
        if is_long:
            _require_short_names(fields)
    except BadJson as error:
        raise Malformed(PARSE_ERROR, str(error), _id_at_edge(data)) from None
    except LimitExceeded as limit:
        raise Malformed.past_limit(limit, _id_at_edge(data)) from None
    given_id = fields.get("id")
    request_id = given_id.copy() if given_id and _ID.match(given_id) else NULL_ID
    if among_logs and "jsonrpc" not in fields and not _is_bare_response(fields):
        raise Malformed(INVALID_REQUEST, "not a JSON-RPC message")
    if "method" not in fields:
        error_member = fields.get("error", NULL_ID)
        if error_member != NULL_ID:
            return Response(request_id, Reply(error=error_member))
        if "result" in fields:
            return Response(request_id, Reply(fields["result"]))
        raise Malformed(INVALID_REQUEST, "a message needs a method, result or error", request_id)
    method = rawjson.get_text(fields, "method")
    if method is None:
        raise Malformed(INVALID_REQUEST, "method must be a string", request_id)
    given_params = fields.get("params", NULL_ID)
    try:
        params = {} if given_params == NULL_ID else rawjson.members(given_params)
        if is_long:
            _require_short_names(params)
        # Checked here, so that code which reads `_meta` later need not handle a refusal.
        meta, most = params.get("_meta", ABSENT), limits.META_VALUES
        if len(meta) > most and scanning.has_more_values(meta, most):
            raise LimitExceeded(f"_meta holds more than {most} values")
    except BadJson:
        raise Malformed(INVALID_REQUEST, "params must be an object", request_id) from None
    except LimitExceeded as limit:
        raise Malformed.past_limit(limit, request_id) from None
    if given_id is None:
        return Notification(method, params)
    if request_id is NULL_ID:
        raise Malformed(INVALID_REQUEST, "id must be a string or a number")
    return Request(request_id, method, params, len(data) + len(params) * rawjson.MEMBER_BYTES)


def _require_within_limit(data: bytes | Raw) -> None:
    if len(data) > limits.MESSAGE_BYTES:
        most = limits.MESSAGE_BYTES // limits.MIB
        limit = LimitExceeded(f"the message is larger than {most} MiB as valid UTF-8")
        raise Malformed.past_limit(limit, _id_at_edge(data))


def _require_short_names(fields: Members) -> None:
    """Limit the members that are often decoded as text, which can take many times their size."""
    for key in _NAMES:
        if len(fields.get(key, ABSENT)) > limits.NAME_BYTES:
            raise LimitExceeded(f"{key} is larger than {limits.NAME_BYTES // limits.MIB} MiB")


def _id_at_edge(data: bytes | Raw) -> Raw:
    view = memoryview(data)
    return salvage_id(bytes(view[:EDGE_BYTES]), bytes(view[-EDGE_BYTES:]))


def _is_bare_response(fields: Members) -> bool:
    outcome = fields.get("result") or fields.get("error")
    return len(fields) == 2 and "id" in fields and bytes(outcome or b"")[:1] == b"{"


def salvage_id(head: bytes, tail: bytes) -> Raw:
    """The id of a message that cannot be read whole, if it is in `head` or `tail`."""
    found = Raw(Dropped(head, tail).envelope().get(b"id") or b"null")
    return NULL_ID if id_key(found) is None else found


def id_key(request_id: Raw | None) -> str | float | None:
    """The value of a request's id, which is the same for all spellings of it in JSON."""
    if not request_id:
        return None
    try:
        return _decode_id(request_id)
    except (ValueError, msgspec.DecodeError):
        return rawjson.get_text({"id": request_id}, "id")  # It may hold a lone surrogate.


def encode_request(request_id: int | str, method: str, params: Mapping[str, object]) -> bytes:
    return rawjson.encode({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params})


def encode_notification(method: str, params: Mapping[str, object] | None = None) -> bytes:
    envelope = {"jsonrpc": "2.0", "method": method}
    return rawjson.encode({**envelope, "params": params} if params else envelope)


def encode_response(request_id: Raw, reply: Reply) -> bytes:
    """The id comes first and unchanged: the bridge finds it there without parsing the rest."""
    key = b',"error":' if reply.error else b',"result":'
    return b"".join((b'{"jsonrpc":"2.0","id":', request_id, key, reply.error or reply.result, b"}"))


def encode_error(request_id: Raw, error: RpcError) -> bytes:
    return encode_response(request_id, Reply.failure(error))
