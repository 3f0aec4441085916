"""Shortcuts for a search of the audit trail, which spare it from decoding every event.

They only rule events out. Whatever they let through is decoded, and judged by the query's tests.
A segment that is damaged is decoded whole, so that the damage is found and reported.
"""

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from operator import lt
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Final

import msgspec

if TYPE_CHECKING:
    from ahocorasick_rs import BytesAhoCorasick


class LineSearch:
    """No event can match unless its line has all of `texts`, and it is not older than `since`."""

    def __init__(self, texts: Iterable[bytes], since: datetime | None) -> None:
        self.since = since
        self._texts = list(texts)
        self._finder: BytesAhoCorasick | None = None

    def lines_in(self, data: bytes) -> bytes:
        """The lines that have all the texts."""
        if not self._texts:
            return data
        if self._finder is None:
            # It finds even a single text several times as fast as `bytes.find` does.
            import ahocorasick_rs

            rarest = min(self._texts, key=data.count)
            self._finder = ahocorasick_rs.BytesAhoCorasick([rarest])
        lines, end = [], 0
        for _, found, _ in self._finder.find_matches_as_indexes(data):
            if found >= end:
                end = data.find(b"\n", found) + 1 or len(data)
                lines.append(data[data.rfind(b"\n", 0, found) + 1 : end])
        for text in self._texts:
            lines = [line for line in lines if text in line]
        return b"".join(lines)


class _Heading(msgspec.Struct, gc=False):
    seq: int
    time: Annotated[datetime, msgspec.Meta(tz=True)]


_HEADINGS: Final = msgspec.json.Decoder(_Heading)


class IntactSegments:
    """Checks a segment's numbers once, and remembers the outcome until its file changes."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[object, datetime | None]] = {}

    def latest_time(self, path: Path, first_seq: int, end: float) -> datetime | None:
        """The latest time of its events, or None unless their numbers rise within these bounds."""
        try:
            status = path.stat()
            version = status.st_size, status.st_ctime_ns, end
            known = self._known.get(first_seq)
            if not known or known[0] != version:
                known = version, _latest_time(path.read_bytes(), first_seq, end)
                self._known[first_seq] = known
        except OSError:
            return None
        return known[1]

    def forget(self, first_seq: int) -> None:
        self._known.pop(first_seq, None)


def are_rising(seqs: Iterable[int], first_seq: int, end: float) -> bool:
    """Whether each number is above the last, from `first_seq` on and below `end`."""
    bounded = [first_seq - 1, *seqs, end]
    return all(map(lt, bounded, bounded[1:]))


def _latest_time(data: bytes, first_seq: int, end: float) -> datetime | None:
    with suppress(ValueError, msgspec.DecodeError):
        headings = _HEADINGS.decode_lines(data)
        if are_rising([each.seq for each in headings], first_seq, end):
            # The clock can be set back, so the last event need not be the latest.
            return max(each.time for each in headings)
    return None
