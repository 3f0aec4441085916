"""Finds the parts of JSON that is large or irregular, at a cost that the sender cannot raise.

Theory of operation. Asked for a container's parts, msgspec makes an object of each before anyone
can count them. So here it is asked for one value at a time: it passes over the value without
building anything, and its complaint about what follows says where the value ends.

msgspec refuses NaN, Infinity and lone surrogate escapes, which real servers write and real clients
accept. It is then shown a stand-in of the same length, in which those are spelled as things that it
takes in just the same places. The parts are cut from the original.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import Final

import msgspec
from msgspec import Raw

_SKIP: Final = msgspec.json.Decoder(Raw).decode
_POSITION: Final = re.compile(r"(trailing characters)? \(byte (\d+)\)")
_PUNCTUATION: Final = re.compile(rb"[ \t\r\n]*([][{}:,]?)[ \t\r\n]*")
_EMPTY: Final = re.compile(rb"(?:\[[ \t\r\n]*\]|\{[ \t\r\n]*\})[ \t\r\n]*")
_STAND_INS: Final = (
    (b"N", b"NaN", b"[ ]"),
    (b"I", b"-Infinity", b"[       ]"),
    (b"I", b"Infinity", b"[      ]"),
    (b"\\", b"\\ud", b"\\u0"),
    (b"\\", b"\\uD", b"\\u0"),
)
_SLICE_BYTES: Final = 256 * 1024

# Large parts of irregular JSON are often taken apart next. Knowing them saves a pass in vain.
_irregular_sizes: Final[deque[int]] = deque(maxlen=4)


class BadJson(ValueError):
    """The bytes are not JSON, or not JSON of the expected kind."""


def parts(data: bytes | Raw, brackets: bytes) -> Iterator[Raw]:
    """The top-level keys and values of a container, in order, as views of it."""
    view = memoryview(data)
    is_object, closing = brackets == b"{}", brackets[1:]
    opening = _punctuation(view, 0)
    if opening[1] != brackets[:1]:
        raise BadJson("expected an object" if is_object else "expected an array")
    if _EMPTY.fullmatch(view, opening.start(1)):
        return
    scanned = _stand_in(data) if len(view) in _irregular_sizes else view
    start, is_key, mark = opening.end(), is_object, b""
    while mark != closing:
        try:
            end = _end_of_value(scanned, start)
        except BadJson:
            if scanned is not view:
                raise
            scanned = _stand_in(data)
            continue
        following = _punctuation(view, end)
        mark = following[1]
        if not (mark == b":" and view[start] == ord('"') if is_key else mark in (b",", closing)):
            raise BadJson(f"malformed JSON at byte {end}")
        if scanned is not view and end - start > _SLICE_BYTES:
            _irregular_sizes.append(end - start)
        yield Raw(view[start:end])
        start, is_key = following.end(), is_object and not is_key
    if start != len(view):
        raise BadJson(f"malformed JSON at byte {start}")


def has_more_values(data: bytes | Raw, most: int) -> bool:
    """Whether it holds more than about `most` values and keys, at all depths together."""
    view = memoryview(data)
    count, strings, within_string, escaped = 0, 0, False, b""
    for start in range(0, len(view), _SLICE_BYTES):
        text = escaped + view[start : start + _SLICE_BYTES]
        if b"\\" in text:
            text = text.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        escaped = b"\\" if text.endswith(b"\\") else b""
        pieces = text.split(b'"')
        outside = b"".join(pieces[within_string::2])
        within_string ^= len(pieces) % 2 == 0
        count += len(outside) - len(outside.translate(None, b",:[{"))
        strings += len(pieces) // 2
        if max(count, strings) > most:
            return True
    return False


def _end_of_value(view: memoryview, start: int) -> int:
    try:
        _SKIP(view[start:])
    except RecursionError:
        raise BadJson("JSON nested too deeply") from None
    except msgspec.DecodeError as error:
        found = _POSITION.search(str(error))
        position = start + int(found[2]) if found else len(view)
        if found and found[1]:
            return _before_spaces(view, start, position - 1)
        raise BadJson(f"malformed JSON at byte {position}") from None
    return len(view)


def _before_spaces(view: memoryview, start: int, end: int) -> int:
    while view[end - 1] in b" \t\r\n":
        begin = max(start, end - 4096)
        end = begin + len(bytes(view[begin:end]).rstrip())
    return end


def _stand_in(data: bytes | Raw) -> memoryview:
    text = bytes(data)
    for letter, irregular, regular in _STAND_INS:
        if letter in text:
            text = text.replace(irregular, regular)
    return memoryview(text)


def _punctuation(view: memoryview, position: int) -> re.Match[bytes]:
    match = _PUNCTUATION.match(view, position)
    assert match is not None
    return match
