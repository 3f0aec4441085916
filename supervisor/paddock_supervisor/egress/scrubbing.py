"""Takes real values out of what a brokered host answers, and leaves their stand-ins."""

import base64
import re
import string
import zlib
from collections.abc import Iterator, Mapping
from typing import Final

_WORD_BYTES: Final = (string.ascii_letters + string.digits + "+/=%_-.\\&#;").encode()
_LONGEST_ESCAPE: Final = len("&#x002F;")
# The other forms of a shorter value would be found by chance.
_SHORTEST_TRANSFORMED: Final = 8
_PIECE_BYTES: Final = 64 * 1024
_ENTITIES: Final = {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;", " ": "+"}


class Scrubber:
    """Finds each value as written, escaped for a URL, JSON or HTML, in one case, and in base64."""

    def __init__(self, stand_ins: Mapping[str, str]) -> None:
        """`stand_ins` are by real value."""
        self._rules: list[tuple[re.Pattern[bytes], bytes]] = []
        for value in sorted(stand_ins, key=len, reverse=True):
            real, stand_in = value.encode(), stand_ins[value].encode()
            is_long = len(real) >= _SHORTEST_TRANSFORMED
            cases = [value, value.lower(), value.upper()] if is_long else [value]
            for text in dict.fromkeys(cases):
                self._rules.append((re.compile("".join(map(_escapes_of, text)).encode()), stand_in))
            if is_long:
                # At the same length, what follows it in the same base64 text still decodes.
                filler = stand_in.ljust(len(real), b"x")[: len(real)]
                for found, left in zip(_in_base64(real), _in_base64(filler), strict=True):
                    spelled = "".join(_escapes_of(each, base64=True) for each in found.decode())
                    self._rules.append((re.compile(spelled.encode()), left))
        letters = "".join(stand_ins)
        self._alphabet = bytes({*_WORD_BYTES, *f"{letters}{letters.swapcase()}".encode()})
        sizes = (len(value.encode()) for value in stand_ins)
        self._longest = 2 * _LONGEST_ESCAPE * max(sizes, default=0)

    def whole(self, data: bytes) -> bytes:
        for pattern, replacement in self._rules:
            data = pattern.sub(replacement, data)
        return data

    def part(self, data: bytes) -> tuple[bytes, bytes]:
        """What may go on now, and the end that has to wait for what follows it.

        The last word waits whether or not it begins a value: to hold back only what does would
        tell a server, byte by byte, when it has guessed right.
        """
        data = self.whole(data)
        cut = max(len(data.rstrip(self._alphabet)), len(data) - self._longest)
        return data[:cut], data[cut:]


class ScrubbedBody:
    """One reply's body. Raises ValueError for a `Content-Encoding` that can't be looked into."""

    def __init__(self, scrubber: Scrubber, encoding: str) -> None:
        if encoding not in ("", "identity", "gzip", "x-gzip", "deflate"):
            raise ValueError("its reply is compressed in a way that the broker cannot search")
        self._scrubber = scrubber
        self._inflater = None if encoding in ("", "identity") else _new_inflater()
        self._held = b""
        self._is_begun = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._is_begun = self._is_begun or bool(data)
        for piece in self._inflated(data):
            ready, self._held = self._scrubber.part(self._held + piece)
            yield ready

    def finish(self) -> bytes:
        """The server gets it inflated, and so could no longer tell that it was cut short."""
        if self._inflater and self._is_begun and not self._inflater.eof:
            raise ValueError("its compressed reply is cut short")
        return self._held

    def _inflated(self, data: bytes) -> Iterator[bytes]:
        if self._inflater is None:
            yield data
            return
        piece = b""
        while data or (len(piece) == _PIECE_BYTES and not self._inflater.eof):
            if self._inflater.eof:
                self._inflater = _new_inflater()
            try:
                piece = self._inflater.decompress(data, _PIECE_BYTES)
            except zlib.error:
                raise ValueError("its reply is not compressed as it says") from None
            data = self._inflater.unused_data or self._inflater.unconsumed_tail
            yield piece


def _new_inflater() -> "zlib._Decompress":
    """It tells gzip from zlib by the header."""
    return zlib.decompressobj(32 + zlib.MAX_WBITS)


def _escapes_of(character: str, *, base64: bool = False) -> str:
    """A pattern for the ways in which one character gets written."""
    if character.isascii() and character.isalnum():
        return character
    units = character.encode("utf-16-be").hex(" ", 2).split()
    numbered = [
        "".join(f"%(?:25)?{byte:02x}" for byte in character.encode()),
        "".join(rf"\\u{unit}" for unit in units),
        f"&#(?:0{{0,2}}{ord(character)}|x0{{0,2}}{ord(character):x});",
    ]
    others = {"+": "-", "/": "_"} if base64 else _ENTITIES
    written = [re.escape(each) for each in (others.get(character), character) if each]
    return rf"(?:(?i:{'|'.join(numbered)})|\\?(?:{'|'.join(written)}))"


def _in_base64(data: bytes) -> Iterator[bytes]:
    """For each offset in a text, the letters that depend on `data` alone."""
    for offset in range(3):
        encoded = base64.b64encode(bytes(offset) + data)
        yield encoded[-(-offset * 4 // 3) : (offset + len(data)) * 4 // 3]
