"""Newline-delimited messages out of a byte stream, in linear time and bounded memory."""

from __future__ import annotations

import io
import re
from collections import namedtuple

from paddock_protocol import limits

# The bridge imports this, and `typing` would be an eighth of its memory.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Final

EDGE_BYTES: Final = 1024
# These are numbers because `in` raises and discards a TypeError before it searches for `bytes`.
LINE_FEED: Final = ord("\n")
CARRIAGE_RETURN: Final = ord("\r")

_SCALAR: Final = rb'(?:"(?:[^"\\]|\\.)*+"|[-+.\w]++)'
_MEMBER: Final = re.compile(rb'\s*"(\w+)"\s*:\s*(?:(%b)\s*[,}])?' % _SCALAR)
_LEADING: Final = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")
_TRAILING: Final = re.compile(rb'(?:,\s*"\w+"\s*:\s*%b\s*)++\}\s*\Z' % _SCALAR)


class Dropped(namedtuple("Dropped", "head tail")):
    """The two ends of a line that is too long to keep, or cannot be parsed."""

    __slots__ = ()
    head: bytes
    tail: bytes

    @classmethod
    def of(cls, line: bytes) -> Dropped:
        return cls(line[:EDGE_BYTES], line[-EDGE_BYTES:])

    def envelope(self) -> dict[bytes, bytes | None]:
        """The top-level members before and after the payload, as spelled; its own key has None."""
        leading, trailing = _LEADING.match(self.head), _TRAILING.search(self.tail)
        if leading is None:
            return {}
        last = _members(self.tail, trailing.start() + 1) if trailing else {}
        return last | _members(self.head, leading.end())


class LineSplitter:
    def __init__(self, limit: int = limits.MESSAGE_BYTES) -> None:
        self._limit = limit
        # It gives up its bytes without a copy, where joining a list would touch each page twice.
        self._unfinished = io.BytesIO()
        self._dropped: Dropped | None = None
        self.buffered = 0

    @property
    def dropping(self) -> Dropped | None:
        """What is known so far of an unfinished line that is being dropped."""
        return self._dropped

    def feed(self, chunk: bytes) -> list[bytes | Dropped]:
        """The lines that `chunk` completes, without their line feeds."""
        *ended, rest = chunk.split(b"\n") if LINE_FEED in chunk else (chunk,)
        # Only the first line can have begun earlier, and none is longer than its chunk.
        checked = 1 if len(chunk) <= self._limit else len(ended)
        lines = [*map(self._finish, ended[:checked]), *ended[checked:]]
        if rest:
            self._append(rest)
        return lines

    def drop(self) -> None:
        """Give up the unfinished line. It is reported as `Dropped` when it ends."""
        if self.buffered:
            self._dropped = Dropped.of(self._take())

    def _append(self, piece: bytes) -> None:
        if self._dropped:
            head, tail = self._dropped
            head += piece[: EDGE_BYTES - len(head)]
            self._dropped = Dropped(head, (tail + piece[-EDGE_BYTES:])[-EDGE_BYTES:])
            return
        self.buffered += self._unfinished.write(piece)
        if self.buffered > self._limit:
            self.drop()

    def _finish(self, piece: bytes) -> bytes | Dropped:
        if not self.buffered and not self._dropped and len(piece) <= self._limit:
            return piece
        self._append(piece)
        dropped, self._dropped = self._dropped, None
        return dropped or self._take()

    def _take(self) -> bytes:
        line = self._unfinished.getvalue()
        self._unfinished, self.buffered = io.BytesIO(), 0
        return line


def _members(text: bytes, position: int) -> dict[bytes, bytes | None]:
    found: dict[bytes, bytes | None] = {}
    while member := _MEMBER.match(text, position):
        found[member[1]], position = member[2], member.end()
        if member[2] is None:
            break
    return found
