"""What the control API's shapes have in common."""

import codecs
import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Annotated, Any, Final, TypeVar

import msgspec
from msgspec import Meta, Struct

from paddock_protocol.errors import ControlError

T = TypeVar("T")
S = TypeVar("S", bound=Struct)

ENVIRONMENT_ID_PATTERN: Final = r"[A-Za-z0-9][A-Za-z0-9._:@-]{0,199}"

_fields: Final = functools.cache(msgspec.structs.fields)

Word = Annotated[str, Meta(min_length=1, max_length=128)]
Location = Annotated[str, Meta(min_length=1, max_length=2048)]
AbsolutePath = Annotated[str, Meta(pattern=r"^/[^\x00]*$", max_length=4096)]
VariableName = Annotated[str, Meta(min_length=1, max_length=256)]
VariableValue = Annotated[str, Meta(max_length=8192)]
RevisionNumber = Annotated[int, Meta(ge=1, le=2**53 - 1)]
EnvironmentId = Annotated[str, Meta(pattern=f"^{ENVIRONMENT_ID_PATTERN}$")]


class Shape(Struct, frozen=True, rename="camel", omit_defaults=True):
    """A reply of the daemon. A reader ignores fields that it does not know."""


class ClosedShape(Shape, frozen=True, forbid_unknown_fields=True):
    """A shape that requests contain. Unknown fields are refused."""


class ErrorBody(Shape, frozen=True):
    code: str
    message: str
    request_id: str
    details: dict[str, Any] | None = None


class ErrorEnvelope(Shape, frozen=True):
    error: ErrorBody


def narrow(value: Struct, base: type[S]) -> S:
    """A copy of `value` with only the fields of its base class `base`."""
    return base(**{name: getattr(value, name) for name in base.__struct_fields__})


def now() -> datetime:
    return datetime.now(UTC)


class InvalidField(ControlError):
    """A request is refused for the value at the path `field`."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__("invalid_request", f"{field}: {problem}", {"field": field})
        self.field = field
        self.problem = problem


@contextmanager
def within(path: str) -> Iterator[None]:
    """Put `path` before the field of any `InvalidField` that the block raises."""
    try:
        yield
    except InvalidField as error:
        is_whole = error.field in ("body", path)
        raise InvalidField(path if is_whole else f"{path}.{error.field}", error.problem) from None


@contextmanager
def relative_to(path: str) -> Iterator[None]:
    """The opposite of `within`, for a request whose body is only the part at `path`."""
    try:
        yield
    except InvalidField as error:
        raise InvalidField(error.field.removeprefix(f"{path}."), error.problem) from None


def decode(data: bytes, shape: type[T]) -> T:
    """Read a JSON document, or raise `invalid_request` with the field at fault."""
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        text = data.decode()
        document = msgspec.json.decode(text, type=shape)
        _refuse_nulls(document, msgspec.json.decode(text), "")
    except msgspec.ValidationError as error:
        raise _as_invalid(error) from None
    except UnicodeDecodeError as error:
        raise _not_json("it is not UTF-8", data, error.start) from None
    except msgspec.DecodeError as error:
        # msgspec gives the offset only in its message, and none for truncated input.
        found = re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", str(error))
        problem, offset = (found[1], int(found[2])) if found else ("it ends too early", len(data))
        raise _not_json(problem, data, offset) from None
    except RecursionError:
        raise InvalidField("body", "not valid JSON: it is nested too deeply") from None
    return document


def _not_json(problem: str, data: bytes, offset: int) -> InvalidField:
    line = data.count(b"\n", 0, offset) + 1
    column = len(data[data.rfind(b"\n", 0, offset) + 1 : offset].decode(errors="replace")) + 1
    return InvalidField("body", f"not valid JSON at line {line}, column {column}: {problem}")


def convert(value: object, shape: type[T], whole: str = "body", *, strict: bool = True) -> T:
    """Like `decode`, but from Python values. None stands for an absent field."""
    try:
        return msgspec.convert(value, shape, strict=strict)
    except msgspec.ValidationError as error:
        raise _as_invalid(error, whole) from None


def _as_invalid(error: msgspec.ValidationError, whole: str = "body") -> InvalidField:
    """msgspec gives the path only in its message, and for a wrong key only that of the object."""
    problem, _, place = str(error).partition(" - at `")
    path = place.rstrip("`").replace("key` in `", "").removeprefix("$").removeprefix(".")
    if key := re.fullmatch(r"Object (?:contains )?(.*? field) `(.*)`", problem, re.DOTALL):
        path, problem = f"{path}.{key[2]:.100}".removeprefix("."), key[1]
    return InvalidField(whole + path if path[:1] in ("", "[") else path, problem)


def validate_environment_id(environment_id: str) -> None:
    if not re.fullmatch(ENVIRONMENT_ID_PATTERN, environment_id):
        raise InvalidField("environmentId", f"must match {ENVIRONMENT_ID_PATTERN}")


def _refuse_nulls(decoded: object, given: Any, path: str) -> None:
    """A null could be meant as "keep it" or as "clear it", and a wrong guess could lose secrets."""
    if isinstance(decoded, list):
        for index, item in enumerate(decoded):
            _refuse_nulls(item, given[index], f"{path}[{index}]")
    elif isinstance(decoded, Struct):
        for field in _fields(type(decoded)):
            if field.encode_name in given and field.type is not Any:
                inner = f"{path}.{field.encode_name}".lstrip(".")
                if given[field.encode_name] is None:
                    raise InvalidField(inner, "cannot be null; leave it out")
                _refuse_nulls(getattr(decoded, field.name), given[field.encode_name], inner)
