"""Reduces the many ways of writing a text to one, so that a secret is sought in one form only.

There are two steps. `Unescaper` undoes the escapes of JSON, Python, shells, URLs and HTML, however
they are nested, and blanks out a terminal's colours. Its result is as long as its input, so a
position in one is the same position in the other. `fold` then leaves out what quoting and line
wrapping add, and turns capitals into small letters.
"""

import base64
import html
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import accumulate, compress
from string import ascii_lowercase, ascii_uppercase
from typing import Final

# An escape is longer than its character. This fills the room in front of the character.
PADDING: Final = b"\0"
_BLANK: Final = b"\x7f"
QUOTING: Final = b"\"'\\" + PADDING + _BLANK
IGNORED: Final = QUOTING + b" \t\n\r"

# The two alphabets of base64 differ in `-_` and `+/`.
_ALIKE: Final = bytes.maketrans(f"{ascii_uppercase}-_".encode(), f"{ascii_lowercase}+/".encode())
_IS_KEPT: Final = bytes(byte not in IGNORED for byte in range(256))
_DEEPEST_NESTING: Final = 4
_SHORT_BYTES: Final = 256
_BLOCK_BYTES: Final = 128
_PROBED_BYTES: Final = 1024
_COMMON_IN_PROBE: Final = 6
# Working out what an escape means takes about as long as replacing this many known ones.
_STEPS_PER_NEW_ESCAPE: Final = 12
# In the time of one step, a pattern passes over this many bytes that only look like an escape.
_CANDIDATES_PER_STEP: Final = 8

_ESCAPE_START: Final = re.compile(rb"[\\%&\x1b]")
_WHITESPACE_ESCAPES: Final = {b"\\n": b"\0\n", b"\\r": b"\0\r", b"\\t": b"\0\t"}
_SURROGATE: Final = re.compile(rb"\xed[\xa0-\xbf]")
_ENTITY: Final = re.compile(rb"(&\0*+#?\w{2,8}+\0*+;)")
_COLOUR: Final = re.compile(rb"(\x1b\0*+\[[0-9;\0]{0,40}+[mK])")
# Undoing an escape may reveal another. This maps the resulting character to the kind revealed.
_MAY_COMPLETE: Final = {b"\\": b"\\", b"%": b"%", b"&": b"&", b"\x1b": b"\x1b", b"[": b"\x1b"}
# The end of a text that may become an escape, or a nested one, once more text has arrived.
UNFINISHED_ESCAPE: Final = re.compile(rb"[\\%&\x1b][\\%&\x1b\w#;\[]*+\Z")


def utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


class Unescaper:
    """Undoes the escapes of ASCII, and those of the other characters in `sought`.

    Leaving the rest alone saves much time on text in other scripts. None stands for all characters.
    """

    def __init__(self, sought: str | None = None) -> None:
        byte = "[0-7][0-9a-fA-F]" if sought == "" else "[0-9a-fA-F]{2}"
        wide = r"u(?i:d[89ab][0-9a-f]{2}[\\\0]++ud[c-f][0-9a-f]{2}|[0-9a-f]{4})|U000[0-9a-fA-F]{5}"
        if sought is not None:
            units = "|".join(["00[0-7][0-9a-fA-F]", *map(_in_utf16, sought)])
            points = "|".join(f"{ord(each):08x}" for each in sought)
            wide = f"u(?:{units})" + (f"|U(?i:{points})" if sought else "")
        # One pattern for each first byte: a pattern that begins with a fixed byte is far quicker.
        self._patterns = {
            b"\\": re.compile(rf"(\\(?:[nrt]|x{byte}|[0-3][0-7][0-7]|{wide}))".encode()),
            b"%": re.compile(f"(%{byte})".encode()),
            b"&": _ENTITY,
            b"\x1b": _COLOUR,
        }

    def readings(self, data: bytes, spend: Callable[[int], object] = int) -> tuple[bytes, ...]:
        """The unescaped text, followed by the text as it is if that differs.

        Both count, since what looks like an escape may be none: in `user%abc12345`, the password
        begins with `ab`. `spend` is told of the work done, in steps of about one escape.
        """
        if len(data) <= _SHORT_BYTES and not _ESCAPE_START.search(data):
            return (data,)
        plain, pending = data, set(self._patterns)
        for depth in range(_DEEPEST_NESTING):
            for first_byte, pattern in self._patterns.items():
                if first_byte in pending and first_byte in plain:
                    pending.remove(first_byte)
                    spend(plain.count(first_byte) // _CANDIDATES_PER_STEP if depth else 0)
                    plain, meanings = _undo(pattern, plain, spend)
                    pending.update(_MAY_COMPLETE.get(each[-1:], b"") for each in meanings)
        return (data,) if plain == data else (plain, data)


readings: Final = Unescaper().readings


def fold(data: bytes) -> bytes:
    return data.translate(_ALIKE, IGNORED)


def sample(data: bytes, stride: int) -> bytes:
    """`fold(data)[::stride]`. Quicker for base64, of which most large results consist."""
    if len(data) > _SHORT_BYTES and not any(byte in data for byte in IGNORED):
        return data[::stride].translate(_ALIKE)
    return data.translate(_ALIKE, IGNORED)[::stride]


class Origins:
    """For each byte of `fold(data)`, its position in `data`. Only blocks in use are worked out."""

    def __init__(self, data: bytes) -> None:
        self._is_kept = is_kept = data.translate(_IS_KEPT)
        starts = range(0, len(data), _BLOCK_BYTES)
        self._kept_before = [0, *accumulate(is_kept.count(1, n, n + _BLOCK_BYTES) for n in starts)]
        self._blocks: dict[int, list[int]] = {}

    def __getitem__(self, index: int) -> int:
        block = bisect_right(self._kept_before, index) - 1
        if block not in self._blocks:
            start, end = block * _BLOCK_BYTES, (block + 1) * _BLOCK_BYTES
            self._blocks[block] = list(compress(range(start, end), self._is_kept[start:end]))
        return self._blocks[block][index - self._kept_before[block]]


def in_base64(data: bytes) -> Iterator[tuple[int, bytes]]:
    """The letters that stand for `data` alone, and within longer base64 at each alignment.

    Each comes with the place of its first letter in base64's groups of four.
    """
    yield 0, base64.b64encode(data).rstrip(b"=")
    for offset, phase in enumerate((0, 2, 3)):
        yield phase, base64.b64encode(bytes(offset) + data)[phase : (offset + len(data)) * 4 // 3]


def _undo(
    pattern: re.Pattern[bytes], data: bytes, spend: Callable[[int], object]
) -> tuple[bytes, list[bytes]]:
    """The text with each escape that matches undone, and what those escapes have become."""
    meanings = {}
    if len(data) > 8 * _PROBED_BYTES:
        # A few escapes make up most of any real text's, and `replace` is ten times quicker.
        for escape, count in Counter(pattern.findall(data, 0, _PROBED_BYTES)).most_common(3):
            if count >= _COMMON_IN_PROBE:
                meanings[escape] = _meaning(escape)
                data = data.replace(escape, meanings[escape])
    parts = pattern.split(data)
    escapes = parts[1::2]
    meanings |= {escape: _meaning(escape) for escape in set(escapes)}
    spend(len(escapes) + _STEPS_PER_NEW_ESCAPE * len(meanings))
    parts[1::2] = map(meanings.__getitem__, escapes)
    return b"".join(parts), list(meanings.values())


def _in_utf16(character: str) -> str:
    """A pattern for the digits of its escape in JSON, which writes some characters as two."""
    digits = character.encode("utf-16-be").hex(" ", 2)
    # The flag for ignoring case would make a long list of alternatives several times slower.
    either_case = re.sub("[a-f]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", digits)
    return either_case.replace(" ", r"[\\\0]++u")


@lru_cache(1024)
def _meaning(escape: bytes) -> bytes:
    """The character that it stands for, padded to the length of the escape."""
    if escape in _WHITESPACE_ESCAPES:
        return _WHITESPACE_ESCAPES[escape]
    if escape.startswith(b"\x1b"):
        return _BLANK * len(escape)
    if escape.startswith(b"&"):
        entity = escape.replace(PADDING, b"").decode()
        character = utf8(html.unescape(entity))
        if character.endswith(b";") and len(character) > 1:
            return escape
    elif escape[1:2] == b"u":
        units = bytes.fromhex(escape.translate(None, b"\\uU\0").decode())
        character = utf8(units.decode("utf-16-be", "surrogatepass"))
    elif escape[1:2] == b"U":
        character = utf8(chr(int(escape[2:], 16)))
    else:
        is_hex = escape.startswith((b"%", b"\\x"))
        character = bytes([int(escape[-2:], 16) if is_hex else int(escape[1:], 8)])
    # A finder never seeks half of a surrogate pair, so its escape must stay in the secrets too.
    if len(character) > len(escape) or _SURROGATE.match(character):
        return escape
    return character.rjust(len(escape), PADDING)
