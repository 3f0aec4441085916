"""The files that events are appended to, as JSON Lines. Writing and reading them blocks.

Theory of operation. A share of the trail is a row of segments, each named for its first `seq`, and
makes room by deleting its oldest. A write that fails is cut off again, and its events wait in
memory for the next try. So only a kill can leave half a line, and a reader passes over that. One
thread writes; others may read meanwhile, and find a segment gone or a line still unfinished.
"""

import json
import os
import stat
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

import msgspec

from paddock_protocol.status import Event

_SEGMENTS_IN_SHARE: Final = 16
_LARGEST_SEGMENT: Final = 256 * 1024
_EVENTS_IN_WRITE: Final = 128
_MOST_UNWRITTEN: Final = 5000
_APPEND: Final = os.O_WRONLY | os.O_APPEND | os.O_CREAT

_ENCODER: Final = msgspec.json.Encoder()
_DECODER: Final = msgspec.json.Decoder(Event)


class EventFile:
    """`error` is why there are `unwritten` events, and `lost` counts those that were given up."""

    def __init__(self) -> None:
        self.unwritten: Sequence[Event] = ()
        self.error: str | None = None
        self.lost = 0

    def append(self, events: Sequence[Event]) -> None:
        waiting, done = [*self.unwritten, *events], 0
        try:
            while done < len(waiting):
                done += self._write_some(waiting[done : done + _EVENTS_IN_WRITE])
            self.error = None
        except OSError as error:
            self.error = f"{error.filename or self}: {error.strerror}"
        self.lost += max(0, len(waiting) - done - _MOST_UNWRITTEN)
        self.unwritten = waiting[done:][-_MOST_UNWRITTEN:]

    def _write_some(self, events: list[Event]) -> int:
        """Returns how many."""
        raise NotImplementedError


class AuditLog(EventFile):
    """The operator's own file, which the daemon neither reads nor bounds."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._descriptor: int | None = None
        self.stale = False
        self._open()

    def __str__(self) -> str:
        return str(self._path)

    def append(self, events: Sequence[Event]) -> None:
        if self.stale:
            self.stale = False
            self.close()
            with suppress(OSError):  # The next write tries again, and tells.
                self._open()
        super().append(events)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _open(self) -> int:
        descriptor = os.open(self._path, _APPEND | os.O_NONBLOCK | os.O_NOFOLLOW, 0o600)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError(0, "the audit log must be a regular file", str(self._path))
        self._descriptor = descriptor
        return descriptor

    def _write_some(self, events: list[Event]) -> int:
        descriptor = self._open() if self._descriptor is None else self._descriptor
        _write_whole(descriptor, _encode_lines(events))
        return len(events)


class _Segment(NamedTuple):
    first_seq: int
    size: int

    @property
    def room(self) -> int:
        """Each start begins new segments, and even a small file takes a block."""
        return max(self.size, 4096)


class Share(EventFile):
    """Keeps the newest events that fit in `size` bytes. A `durable` one outlasts a power cut."""

    def __init__(self, directory: Path, name: str, size: int, *, durable: bool = False) -> None:
        super().__init__()
        self._directory = directory
        self._name = name
        self._size = size
        self._segment_size = min(_LARGEST_SEGMENT, size // _SEGMENTS_IN_SHARE)
        self._durable = durable
        found = [(path.stem.rpartition("-")[2], path) for path in directory.glob(f"{name}-*.jsonl")]
        self._segments = sorted(
            _Segment(int(seq), path.stat().st_size) for seq, path in found if seq.isdecimal()
        )
        # What an earlier daemon wrote may end in half a line, so nothing is added to it.
        self._extensible = False
        self.last_seq = next((event.seq for event in self.read(0, newest_first=True)), 0)
        # A segment with no whole line bears the name that the next one will get.
        while self._segments and self._segments[-1].first_seq > self.last_seq:
            with suppress(OSError):
                self._path_of(self._segments.pop()).unlink()

    def __str__(self) -> str:
        return str(self._directory)

    def append(self, events: Sequence[Event]) -> None:
        super().append(events)
        if events:
            self.last_seq = events[-1].seq

    def read(self, after: int, *, newest_first: bool = False) -> Iterator[Event]:
        # In this order, since an event that leaves the first is in the second by then.
        unwritten, segments = self.unwritten, self._segments
        start = max(0, bisect_right(segments, after + 1, key=lambda each: each.first_seq) - 1)
        end = unwritten[0].seq if unwritten else float("inf")
        step = -1 if newest_first else 1
        for segment in [*segments[start:], None][::step]:
            events = unwritten
            if segment is not None:
                events = [event for event in self._events_in(segment) if event.seq < end]
            yield from (event for event in events[::step] if event.seq > after)

    def _events_in(self, segment: _Segment) -> list[Event]:
        try:
            data = self._path_of(segment).read_bytes()
        except OSError:
            return []
        with suppress(ValueError, msgspec.DecodeError):
            return _DECODER.decode_lines(data)
        events = []
        for line in data.split(b"\n"):
            with suppress(ValueError, msgspec.DecodeError):
                events.append(_DECODER.decode(line))
        return events

    def _write_some(self, events: list[Event]) -> int:
        while len(data := _encode_lines(events)) > self._segment_size and len(events) > 1:
            events = events[: len(events) // 2]
        segments = list(self._segments)
        begins = not (self._extensible and segments) or segments[-1].size >= self._segment_size
        newest = _Segment(events[0].seq, 0) if begins else segments.pop()
        excess = sum(each.room for each in segments) + newest.room + len(data) - self._size
        while excess > 0 and segments:
            self._path_of(segments[0]).unlink(missing_ok=True)
            excess -= segments.pop(0).room
        self._segments = segments if begins else [*segments, newest]
        self._extensible = False
        make_directory(self._directory)
        flags = _APPEND | (os.O_TRUNC if begins else 0)
        descriptor = os.open(self._path_of(newest), flags, 0o600)
        try:
            _write_whole(descriptor, data, sync=self._durable)
        except OSError:
            if begins:
                self._path_of(newest).unlink()
            raise
        finally:
            os.close(descriptor)
        self._segments = [*segments, newest._replace(size=newest.size + len(data))]
        self._extensible = True
        return len(events)

    def _path_of(self, segment: _Segment) -> Path:
        return self._directory / f"{self._name}-{segment.first_seq:012}.jsonl"


def make_directory(directory: Path) -> None:
    """Not the state directory above its parent: the database makes that, with its lock."""
    if not directory.is_dir():
        directory.parent.mkdir(0o700, exist_ok=True)
        directory.mkdir(0o700)


def _encode_lines(events: list[Event]) -> bytes:
    try:
        return _ENCODER.encode_lines(events)
    except UnicodeError:  # A message may quote a file's name that is not UTF-8.
        lines = (json.dumps(each, ensure_ascii=False) for each in msgspec.to_builtins(events))
        return "".join(f"{line}\n" for line in lines).encode(errors="replace")


def _write_whole(descriptor: int, data: bytes, *, sync: bool = False) -> None:
    size, rest = os.fstat(descriptor).st_size, memoryview(data)
    try:
        while rest:
            rest = rest[os.write(descriptor, rest) :]
        if sync:
            os.fdatasync(descriptor)
    except OSError:
        os.ftruncate(descriptor, size)
        raise
