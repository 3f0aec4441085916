"""JSON taken apart one level at a time, so that what we do not act on stays bytes.

msgspec does the work, and `scanning` steps in for what is large or irregular. A level with too many
parts raises `LimitExceeded`, which is not a `BadJson`, so that it is never taken for empty.
"""

import json
import math
import re
import sys
from collections.abc import Mapping
from itertools import islice
from typing import Any, Final, TypeAlias

import msgspec
from msgspec import Raw

from paddock_protocol import limits, scanning
from paddock_protocol.errors import LimitExceeded
from paddock_protocol.scanning import BadJson as BadJson

Members: TypeAlias = dict[str, Raw]

ABSENT: Final = Raw()
EMPTY_OBJECT: Final = Raw(b"{}")
# What a member that has been taken apart costs, beyond its bytes.
MEMBER_BYTES: Final = 160
# For a client, which keeps nobody else waiting while it reads.
ANY_NUMBER: Final = sys.maxsize

# JSON of this size is too short to have more members than an object may.
_SMALL_BYTES: Final = 4 * limits.OBJECT_MEMBERS
_OBJECT: Final = msgspec.json.Decoder(Members)
_ARRAY: Final = msgspec.json.Decoder(list[Raw])
_TEXT: Final = msgspec.json.Decoder(str)
_ANY: Final = msgspec.json.Decoder()
_SURROGATE: Final = re.compile("[\ud800-\udfff]")

encode: Final = msgspec.json.Encoder().encode


def raw(value: object) -> Raw:
    return Raw(encode(value))


def members(data: bytes | Raw) -> Members:
    """The members of an object. Of a repeated key, the last one counts."""
    if len(data) <= _SMALL_BYTES:
        try:
            return _OBJECT.decode(data)
        except msgspec.ValidationError:
            raise BadJson("expected an object") from None
        except (ValueError, RecursionError, msgspec.DecodeError):
            pass
    parts = list(islice(scanning.parts(data, b"{}"), 2 * limits.OBJECT_MEMBERS + 1))
    if len(parts) > 2 * limits.OBJECT_MEMBERS:
        raise LimitExceeded(f"an object has more than {limits.OBJECT_MEMBERS} members")
    if sum(map(len, keys := parts[::2])) > limits.NAME_BYTES:
        raise LimitExceeded(
            f"an object has more than {limits.NAME_BYTES // limits.MIB} MiB of keys"
        )
    return {load(key): value for key, value in zip(keys, parts[1::2], strict=True)}


def items(data: bytes | Raw, most: int = limits.ARRAY_ITEMS) -> list[Raw]:
    """The items of an array."""
    found = None
    if len(data) <= _SMALL_BYTES:
        try:
            found = _ARRAY.decode(data)
        except msgspec.ValidationError:
            raise BadJson("expected an array") from None
        except (ValueError, RecursionError, msgspec.DecodeError):
            pass
    if found is None:
        found = list(islice(scanning.parts(data, b"[]"), most + 1))
    if len(found) > most:
        raise LimitExceeded(f"an array has more than {most} items")
    return found


def members_or_none(data: Raw | None) -> Members:
    """The members of `data`; empty if it is absent or not an object."""
    try:
        return members(data) if data else {}
    except BadJson:
        return {}


def load(data: bytes | Raw, most: int = limits.VALUES_READ) -> Any:
    """The value, such that `encode` takes it: U+FFFD for a lone surrogate, null for NaN."""
    if len(data) > most and scanning.has_more_values(data, most):
        raise LimitExceeded(f"JSON that has to be read holds more than {most} values")
    try:
        return _ANY.decode(data)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return _load_irregular(bytes(data), most)


def get(fields: Mapping[str, Raw], key: str, most: int = limits.VALUES_READ) -> Any:
    """The value of one member; None if it is absent or unreadable."""
    try:
        return load(fields[key], most) if key in fields else None
    except BadJson:
        return None


def get_text(fields: Mapping[str, Raw], key: str) -> str | None:
    if not (given := fields.get(key)):
        return None
    try:
        return _TEXT.decode(given)
    except (ValueError, msgspec.DecodeError):
        # Anything but a string could be costly to read, and would be read in vain.
        return get(fields, key) if memoryview(given)[0] == ord('"') else None


def _load_irregular(data: bytes, most: int) -> Any:
    if data.count(b"\\ud") + data.count(b"\\uD") > most:
        raise BadJson(f"irregular JSON with more than {most} surrogates")
    try:
        return _encodable(json.loads(data.decode(errors="replace")))
    except (ValueError, RecursionError) as error:
        raise _explained(error) from None


def _explained(error: Exception) -> BadJson:
    if isinstance(error, json.JSONDecodeError):
        return BadJson(f"malformed JSON at byte {error.pos}")
    return BadJson("JSON nested too deeply" if isinstance(error, RecursionError) else str(error))


def _encodable(value: Any) -> Any:
    match value:
        case str():
            return _SURROGATE.sub("\ufffd", value)
        case float() if not math.isfinite(value):
            return None
        case list():
            return [_encodable(item) for item in value]
        case dict():
            return {_encodable(key): _encodable(item) for key, item in value.items()}
    return value
