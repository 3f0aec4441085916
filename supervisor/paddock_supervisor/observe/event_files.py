"""The files that events are appended to, as JSON Lines. Writing and reading them blocks.

A write that fails is truncated away, and its events wait in memory for the next attempt. So only a
kill can leave half a line, and the next write then begins on a new line. One thread writes. Others
may read meanwhile, and find that a segment is gone or that its last line is still unfinished.

A file is deleted only to make room, never because it is damaged. A reader reports and skips a line
that cannot be decoded or whose `seq` is out of order, and a segment that cannot be opened.
"""

import json
import math
import os
import re
import stat
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby, pairwise
from operator import attrgetter
from pathlib import Path
from typing import Final, NamedTuple

import msgspec

from paddock_protocol.status import Event
from paddock_supervisor.observe.event_search import IntactSegments, LineSearch, are_rising

_FEWEST_SEGMENTS: Final = 16
_LARGEST_SEGMENT: Final = 256 * 1024
_SHORTEST_LINE: Final = 50
_EVENTS_IN_WRITE: Final = 512
_MOST_UNWRITTEN: Final = 5000
_APPEND: Final = os.O_RDWR | os.O_APPEND | os.O_CREAT

_ENCODER: Final = msgspec.json.Encoder()
_DECODER: Final = msgspec.json.Decoder(Event)

seq_of: Final[Callable[[Event], int]] = attrgetter("seq")


class EventFile:
    """`error` is why there are `unwritten` events, and `lost` counts those that were discarded."""

    def __init__(self, path: Path) -> None:
        self.unwritten: Sequence[Event] = ()
        self.error: str | None = None
        self.lost = 0
        self._path = path

    def append(self, events: Sequence[Event]) -> None:
        waiting, done = [*self.unwritten, *events], 0
        try:
            while done < len(waiting):
                done += self._write_some(waiting[done : done + _EVENTS_IN_WRITE])
            self.error = None
        except OSError as error:
            self.error = f"{error.filename or self._path}: {error.strerror}"
        self.lost += max(0, len(waiting) - done - _MOST_UNWRITTEN)
        self.unwritten = waiting[done:][-_MOST_UNWRITTEN:]

    def _write_some(self, events: list[Event]) -> int:
        """Writes at least the first event, and returns how many it wrote."""
        raise NotImplementedError


class AuditLog(EventFile):
    """The operator's own file, which the daemon never trims. Set `stale` to have it reopened."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._descriptor: int | None = None
        self.stale = False
        self._open()

    def append(self, events: Sequence[Event]) -> None:
        if self.stale:
            self.stale = False
            self.close()
            with suppress(OSError):  # The next write tries again, and reports its failure.
                self._open()
        super().append(events)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _open(self) -> int:
        flags = _APPEND | os.O_NONBLOCK | os.O_NOFOLLOW
        try:
            descriptor = os.open(self._path, flags, 0o600)
        except PermissionError:  # An operator may let the daemon write the log, but not read it.
            descriptor = os.open(self._path, flags & ~os.O_RDWR | os.O_WRONLY, 0o600)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError(0, "the audit log must be a regular file", str(self._path))
        self._descriptor = descriptor
        return descriptor

    def _write_some(self, events: list[Event]) -> int:
        descriptor = self._open() if self._descriptor is None else self._descriptor
        _append_lines(descriptor, _encode_lines(events))
        return len(events)


class _Segment(NamedTuple):
    first_seq: int
    size: int

    @property
    def disk_size(self) -> int:
        """Each start begins new segments, and even a small file takes a block."""
        return max(self.size, 4096)


class Partition(EventFile):
    """The newest events of one kind that fit in `size` bytes, in segments.

    Each segment is a file that is named for its first `seq`. A `durable` partition syncs each
    write. `on_damage` is called for each damaged file, in the thread that reads it.

    On opening, `last_seq` is the highest number that is known to be used. Up to `unreadable` more
    events may follow it, in damaged lines or in a file that cannot be opened.
    """

    def __init__(
        self,
        directory: Path,
        name: str,
        size: int,
        on_damage: Callable[[Path, str], None],
        *,
        durable: bool = False,
    ) -> None:
        super().__init__(directory)
        self._name = name
        self._size = size
        self._segment_size = min(_LARGEST_SEGMENT, size // _FEWEST_SEGMENTS)
        self._on_damage = on_damage
        self._durable = durable
        self._intact = IntactSegments()
        self._segments = sorted(self._find_segments())
        # Nothing is added to an earlier daemon's segment, which may not even be writable.
        self._can_append = False
        self.last_seq, self.unreadable = self._find_end() if self._segments else (0, 0)

    def append(self, events: Sequence[Event]) -> None:
        super().append(events)
        if events:
            self.last_seq = events[-1].seq

    def read(
        self,
        after: int,
        last: float = math.inf,
        *,
        backward: bool = False,
        search: LineSearch | None = None,
    ) -> Iterator[Event]:
        """Yields the events whose `seq` is greater than `after` and at most `last`.

        With `search`, events that cannot match it may be left out.
        """
        if after >= self.last_seq:
            return
        # Read in this order, because an event leaves `unwritten` only once it is in a segment.
        unwritten, segments = list(self.unwritten), self._segments
        starts = [each.first_seq for each in segments]
        ends = [*starts[1:], math.inf]
        last_written = min(last, unwritten[0].seq - 1) if unwritten else last
        places = range(max(0, bisect_right(starts, after + 1) - 1), bisect_right(starts, last))
        step = -1 if backward else 1
        for place in [*places, None][::step]:
            if place is None:
                yield from _between(unwritten, after, last)[::step]
                continue
            events = self._events_in(segments[place], ends[place], search)
            yield from _between(events, after, last_written)[::step]

    def _events_in(self, segment: _Segment, end: float, search: LineSearch | None) -> list[Event]:
        latest_time = partial(self._intact.latest_time, self._path_of(segment), segment.first_seq)
        if search and search.since and (latest := latest_time(end)) and latest < search.since:
            return []
        data = self._contents(segment) or b""
        if not (lines := search.lines_in(data) if search else data):
            return []
        if len(lines) < len(data) and latest_time(end):
            with suppress(ValueError, msgspec.DecodeError):
                return _DECODER.decode_lines(lines)
        return self._decode(segment, data, end)[0]

    def _find_segments(self) -> Iterator[_Segment]:
        for path in self._path.glob(f"{self._name}-*.jsonl"):
            if named := re.fullmatch(r"[a-z]+-([0-9]{12})", path.stem):
                if not os.access(path, os.R_OK, effective_ids=True):
                    self._on_damage(path, "cannot be read: Permission denied")
                yield _Segment(int(named[1]), path.lstat().st_size)

    def _find_end(self) -> tuple[int, int]:
        segment = self._segments[-1]
        if (data := self._contents(segment)) is None:
            return segment.first_seq, segment.size // _SHORTEST_LINE
        events, lines = self._decode(segment, data, math.inf)
        return (events[-1].seq, lines) if events else (segment.first_seq, max(0, lines - 1))

    def _contents(self, segment: _Segment) -> bytes | None:
        try:
            return self._path_of(segment).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            self._on_damage(self._path_of(segment), f"cannot be read: {error.strerror}")
            return None

    def _decode(self, segment: _Segment, data: bytes, end: float) -> tuple[list[Event], int]:
        """Returns the intact events, and the number of lines after the last of them."""
        with suppress(ValueError, msgspec.DecodeError):
            events = _DECODER.decode_lines(data)
            if are_rising(map(seq_of, events), segment.first_seq, end):
                return events, 0
        lines, decoded = data.removesuffix(b"\n").split(b"\n"), {}
        for number, line in enumerate(lines, 1):
            with suppress(ValueError, msgspec.DecodeError):
                if segment.first_seq <= (event := _DECODER.decode(line)).seq < end:
                    decoded[number] = event
        kept = _lines_in_order({n: e.seq for n, e in decoded.items()}, segment.first_seq)
        # A last line without its newline is being written, or was when the daemon was killed.
        damaged = set(range(1, data.count(b"\n") + 1)).difference(kept)
        damaged.update(b for a, b in pairwise(kept) if decoded[a].seq >= decoded[b].seq)
        if damaged:
            more = f" and {len(damaged) - 1} more" if len(damaged) > 1 else ""
            self._on_damage(self._path_of(segment), f"is damaged in line {min(damaged)}{more}")
        return sorted((decoded[n] for n in kept), key=seq_of), len(lines) - max(kept, default=0)

    def _write_some(self, events: list[Event]) -> int:
        while len(data := _encode_lines(events)) > self._segment_size and len(events) > 1:
            events = events[: len(events) // 2]
        segments = list(self._segments)
        is_new = not (self._can_append and segments) or segments[-1].size >= self._segment_size
        newest = _Segment(events[0].seq, 0) if is_new else segments.pop()
        excess = sum(each.disk_size for each in (*segments, newest)) + len(data) - self._size
        while excess > 0 and segments:
            self._path_of(segments[0]).unlink(missing_ok=True)
            self._intact.forget(segments[0].first_seq)
            excess -= segments.pop(0).disk_size
        self._segments = segments if is_new else [*segments, newest]
        self._can_append = False
        make_directory(self._path)
        descriptor = os.open(self._path_of(newest), _APPEND, 0o600)
        try:
            _append_lines(descriptor, data, sync=self._durable)
        except OSError:
            if not os.fstat(descriptor).st_size:
                self._path_of(newest).unlink()
            raise
        finally:
            os.close(descriptor)
        self._segments = [*segments, newest._replace(size=newest.size + len(data))]
        self._can_append = True
        return len(events)

    def _path_of(self, segment: _Segment) -> Path:
        return self._path / f"{self._name}-{segment.first_seq:012}.jsonl"


def make_directory(directory: Path) -> None:
    """Makes its parent too, but not the state directory: the database makes that, with its lock."""
    if not directory.is_dir():
        directory.parent.mkdir(0o700, exist_ok=True)
        directory.mkdir(0o700)


def _between(events: list[Event], after: int, last: float) -> list[Event]:
    return events[bisect_right(events, after, key=seq_of) : bisect_right(events, last, key=seq_of)]


def _lines_in_order(seqs: dict[int, int], first_seq: int) -> list[int]:
    """Picks the lines that belong to a longest rising run, given the `seq` of each line.

    Two neighbours that are out of order can make equally long runs. Both are then kept, unless one
    of them has exactly the number that counting on from the previous line gives it.
    """
    lines = list(seqs)
    before = dict(zip(lines, _run_lengths(seqs.values()), strict=True))
    after = dict(zip(lines[::-1], _run_lengths(-seqs[n] for n in lines[::-1]), strict=True))
    longest = max(before.values(), default=0)
    kept: list[int] = []
    candidates = (line for line in lines if before[line] + after[line] == longest)
    for _, group in groupby(candidates, before.__getitem__):
        rivals, offset = list(group), seqs[kept[-1]] - kept[-1] if kept else first_seq - 1
        kept += [line for line in rivals if seqs[line] == line + offset] or rivals
    return kept


def _run_lengths(numbers: Iterable[int]) -> Iterator[int]:
    """For each number, the length of the longest rising run that leads up to it."""
    lowest_ends: list[int] = []
    for number in numbers:
        length = bisect_left(lowest_ends, number)
        lowest_ends[length : length + 1] = [number]
        yield length


def _encode_lines(events: list[Event]) -> bytes:
    try:
        return _ENCODER.encode_lines(events)
    except UnicodeError:  # A message may quote a file's name that is not UTF-8.
        encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
        lines = (f"{encode(each)}\n" for each in msgspec.to_builtins(events))
        return "".join(lines).encode(errors="replace")


def _append_lines(descriptor: int, data: bytes, *, sync: bool = False) -> None:
    """Writes all or nothing, and never onto half a line."""
    size = os.fstat(descriptor).st_size
    with suppress(OSError):  # The file may be open for writing only.
        if size and os.pread(descriptor, 1, size - 1) != b"\n":
            data = b"\n" + data
    rest = memoryview(data)
    try:
        while rest:
            rest = rest[os.write(descriptor, rest) :]
        if sync:
            os.fdatasync(descriptor)
    except OSError:
        os.ftruncate(descriptor, size)
        raise
