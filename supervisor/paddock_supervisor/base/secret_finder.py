"""Finds any number of secrets in a text, however they are spelled.

Masking, the logs, the events and the broker all use this one search.

Theory of operation. The text and the secrets are both brought into the folded form of `spellings`.
Nearly every text holds no secret, so it is first ruled out cheaply: if a text holds a secret, then
every third byte of the text holds every third byte of the secret. These samples of the secrets
are called anchors, and Aho-Corasick looks for all of them in one pass. Only where it finds one is
the text compared with the secret, and the place traced back to the text as it was written.

The search blocks the daemon. Escapes and near misses are the only costs that a sender can raise, so
they are counted, and a text with millions of them is refused.
"""

import re
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Final, NamedTuple, Self, TypeAlias

from paddock_protocol.errors import LimitExceeded
from paddock_supervisor.base import spellings
from paddock_supervisor.base.secret_needles import FEWEST_LETTERS, FRAGMENT, SHORTEST, Needle
from paddock_supervisor.base.spellings import PADDING, QUOTING, Origins, Unescaper, fold

_WINDOW_BYTES: Final = 64 * 1024
_LONG_TEXT_BYTES: Final = 1024 * 1024
# Beyond this, a DFA outgrows the processor's cache, and is no quicker.
_MOST_ANCHORS_IN_DFA: Final = 1024
_SHORTEST_ANCHOR: Final = 5
# The anchors of a long secret span 18 bytes. So a fragment still has one after it has lost two
# letters to a false escape, as in `%` followed by `ab...`.
_STRIDE: Final = 3
_ANCHOR_BYTES: Final = 6
# The anchors of a secret of this length lie beyond the reach of any false escape at its ends.
_SAFE_FROM_NEIGHBOURS: Final = 32
# The base64 of a key has three alignments, so to save memory its anchors are this far apart.
_ANCHOR_GAP_IN_BASE64: Final = 24
# A step takes about 0.1 microseconds.
MOST_STEPS: Final = 2_000_000
_STEPS_PER_ANCHOR: Final = 2
_STEPS_PER_NEAR_MISS: Final = 60
# A longer text does not fold to a secret by chance, so it needs no second comparison.
_LONGEST_CONFIRMED: Final = 32
_LONGEST_ESCAPE: Final = 64
_UNFINISHED_BYTES: Final = 512
# A key that was cut short can run on by chance into a letter or two of a neighbouring word.
# These find such stubs, unless the secret has whitespace of its own.
_STUB_BEFORE: Final = re.compile(rb"(?<=\w)\w\w?[\0\\]*\s[\s\0\\]*")
_STUB_AFTER: Final = re.compile(rb"[\0\\]*\s[\s\0\\]*\w\w?\Z")
# A full line as `base64` and `openssl` write them. The next line goes on with it.
_WRAPPED_BASE64: Final = re.compile(rb"(?<![\w+/])(?:[\w+/]{64}|[\w+/]{76})\r?\n\Z")

# For each anchor that was found: its number, and its start and end among the samples.
_Hits: TypeAlias = list[tuple[int, int, int]]


class Span(NamedTuple):
    """Where a text holds the secret `name`. `phase` is as for a `Needle`."""

    start: int
    end: int
    name: str
    phase: int | None = None


class _Effort:
    """The work that one search has done."""

    steps = 0

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MOST_STEPS:
            raise LimitExceeded(
                "a message has too many escapes or near matches to be searched for credentials"
            )


class Finder:
    """Searches for a set of needles. Its tables are built at the first search."""

    def __init__(self, needles: Iterable[Needle] = ()) -> None:
        # A text of nothing but quotes, spaces and their escapes folds to nothing.
        distinct = dict.fromkeys(each for each in needles if each.text)
        long = [each for each in distinct if len(each.text) >= FRAGMENT]
        short = [each for each in distinct if len(each.text) < FRAGMENT]
        self._use([_Index(each) for each in (long, short) if each])

    @classmethod
    def union(cls, finders: Iterable["Finder"]) -> Self:
        """A finder for the secrets of all of these. It shares their search tables."""
        united = cls()
        united._use([index for finder in finders for index in finder._indexes])
        return united

    def _use(self, indexes: list["_Index"]) -> None:
        self._indexes = indexes
        beyond_ascii = set[str]().union(*(index.beyond_ascii for index in indexes))
        self._readings = Unescaper("".join(sorted(beyond_ascii))).readings
        self._strides = {index.stride for index in indexes}
        self._shortest = min((index.shortest for index in indexes), default=0)
        self._has_short_needle = any(index.has_short_needle for index in indexes)
        # The most bytes that a secret is expected to take up, with its escapes.
        self.reach = 2048 + 4 * max((index.longest for index in indexes), default=0)

    def may_be_in(self, data: bytes) -> bool:
        """A check that is cheaper than `spans`, and rules out nearly every short text."""
        if len(data) > _WINDOW_BYTES:
            return bool(self._indexes)
        if len(data) >= self._shortest:
            for reading in self._readings(data):
                text = fold(reading)
                for index in self._indexes:
                    if len(text) >= index.shortest and index.search(text[:: index.stride]):
                        return True
        return False

    def spans(self, data: bytes | memoryview) -> Iterator[Span]:
        """The spans in order. Those of a large text may overlap. Raises `LimitExceeded`."""
        step, effort = max(_WINDOW_BYTES, self.reach), _Effort()
        for index in self._indexes if len(data) > _LONG_TEXT_BYTES else ():
            index.prepare_for_long_texts()
        for offset in range(0, len(data) if self._indexes else 0, step):
            window = bytes(data[offset : offset + step + self.reach])
            for span in merge(self._spans_in(window, effort)):
                if span.start < step:
                    start, end = _widen_to_characters(window, span.start, span.end)
                    yield Span(offset + start, offset + end, span.name, span.phase)

    def undecided_from(self, data: bytes) -> int:
        """Where the end of `data` starts to look like the beginning of a secret."""
        tail = data[-self.reach :]
        cut = len(tail)
        for reading, length in self._partial_matches(tail):
            start = Origins(reading)[len(fold(reading)) - length] if length else len(reading)
            cut = min(cut, len(reading[:start].rstrip(QUOTING)))
        return len(data) - len(tail) + _widen_to_characters(tail, cut, cut)[0]

    def ends_within_secret(self, data: bytes) -> bool:
        return any(length >= SHORTEST for _, length in self._partial_matches(data[-self.reach :]))

    def _partial_matches(self, tail: bytes) -> Iterator[tuple[bytes, int]]:
        """Each way to read `tail`, and how many of its last folded bytes may begin a secret."""
        unfinished = spellings.UNFINISHED_ESCAPE.search(tail, max(0, len(tail) - _UNFINISHED_BYTES))
        at_line_end = tail.endswith(b"\n") and not _WRAPPED_BASE64.search(tail[-128:])
        for text in {tail, tail[: unfinished.start()] if unfinished else tail}:
            for reading in spellings.readings(text) if self._indexes else ():
                folded = fold(reading)
                yield reading, max(e.partial_match(folded, at_line_end) for e in self._indexes)

    def _spans_in(self, window: bytes, effort: _Effort) -> Iterator[Span]:
        for reading in self._readings(window, effort.spend):
            samples = {stride: spellings.sample(reading, stride) for stride in self._strides}
            hits = {each: each.search(samples[each.stride], True) for each in self._indexes}
            if any(hits.values()):
                yield from _spans_at(hits, reading, effort)
            elif not self._has_short_needle:
                # A long secret shows in the unescaped text, even if only the raw text has it all.
                break


class _Index:
    """Needles that are sampled at one stride."""

    def __init__(self, needles: list[Needle]) -> None:
        self._needles = needles
        lengths = [len(needle.text) for needle in needles]
        self.shortest, self.longest = min(*lengths, FRAGMENT), max(lengths)
        self.stride = max(1, min(_STRIDE, self.shortest // _SHORTEST_ANCHOR))
        self.has_short_needle = min(lengths) < _SAFE_FROM_NEIGHBOURS
        # A byte that is no character, as from `%BD`, counts too: its escape must then be undone.
        texts = (each.text.decode(errors="replace") for each in needles if not each.text.isascii())
        self.beyond_ascii = {each for text in texts for each in text if not each.isascii()}
        # For each anchor, the number of its needle, and where in that it begins.
        self._owners, self._offsets = array("I"), array("I")
        # The first search puts the automaton's own method here, which saves a call each time.
        self.search = self._build_and_search
        self._expects_long_texts = False

    def prepare_for_long_texts(self) -> None:
        if not self._expects_long_texts:
            self._expects_long_texts, self.search = True, self._build_and_search

    def _build_and_search(self, haystack: bytes, overlapping: bool = False) -> _Hits:
        from ahocorasick_rs import BytesAhoCorasick, Implementation

        anchors, owners, offsets = [], array("I"), array("I")
        for number, needle in enumerate(self._needles):
            for offset, anchor in _anchors(needle, self.stride):
                owners.append(number)
                offsets.append(offset)
                anchors.append(anchor)
        # A DFA is twice as quick, but takes up to ten times the memory.
        wants_dfa = self._expects_long_texts and len(anchors) <= _MOST_ANCHORS_IN_DFA
        kind = Implementation.DFA if wants_dfa else Implementation.ContiguousNFA
        automaton = BytesAhoCorasick(anchors, implementation=kind)
        self._owners, self._offsets = owners, offsets
        self.search = automaton.find_matches_as_indexes
        return self.search(haystack, overlapping)

    def matches(
        self, text: bytes, anchors: _Hits, effort: _Effort
    ) -> Iterator[tuple[Needle, int, int, int]]:
        """Each needle that is really there: its start, its end, and the offset of the fragment."""
        effort.spend(_STEPS_PER_ANCHOR * len(anchors))
        compared_to: dict[tuple[int, int], int] = {}
        for anchor, sample, _ in anchors:
            number, position = self._owners[anchor], sample * self.stride
            needle, origin = self._needles[number], position - self._offsets[anchor]
            if position < compared_to.get((number, origin), 0):
                continue
            if origin >= 0 and text.startswith(needle.text, origin):
                start, end = origin, origin + len(needle.text)
            elif needle.in_part:
                start, end = _common_stretch(text, needle.text, origin, position)
                effort.spend(_STEPS_PER_ANCHOR + end - start)
            else:
                continue
            compared_to[number, origin] = end
            is_fragment = end - start >= FRAGMENT and len(set(text[start:end])) >= FEWEST_LETTERS
            if is_fragment or not needle.in_part:
                yield needle, start, end, start - origin

    def partial_match(self, text: bytes, at_line_end: bool) -> int:
        """How many of the last bytes of `text` may be the first of a secret.

        A log's line should be shown at once, so after a line break that takes more evidence.
        """
        every, of_lines, generated = self._beginnings
        lengths = range(1, len(text) + 1 if text[-SHORTEST:] in every else SHORTEST)
        longest = bisect_left(lengths, True, key=lambda length: text[-length:] not in every)
        for length in range(longest, 0, -1):
            last = text[-length:]
            if b"\n" + last in (of_lines if at_line_end else every):
                return length
            if (length >= SHORTEST or not at_line_end) and last in generated:
                return length
        return 0

    @cached_property
    def _beginnings(self) -> tuple[bytes, bytes, bytes]:
        """Three lists, with a line break before each entry: all needles, those of several lines,
        and those that a program may wrap.
        """
        needles = self._needles
        return (
            b"".join(b"\n" + each.text for each in needles),
            b"".join(b"\n" + each.text[:-1] for each in needles if b"\n" in each.written),
            b"".join(b"\n" + each.text[:-1] for each in needles if not each.written),
        )


def merge(spans: Iterable[Span]) -> list[Span]:
    """Sort the spans, and join those that overlap."""
    result: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end, span.name)):
        if not result or span.start >= result[-1].end:
            result.append(span)
        elif span.end > result[-1].end:
            result[-1] = result[-1]._replace(end=span.end)
    return result


def replace_spans(data: bytes, replacements: Iterable[tuple[Span, bytes]]) -> bytes:
    """Replace each span, given in order. A span that overlaps an earlier one is skipped."""
    pieces, position = [], 0
    for span, replacement in replacements:
        if span.start >= position:
            pieces += [data[position : span.start], replacement]
            position = span.end
    return b"".join((*pieces, data[position:]))


def _anchors(needle: Needle, stride: int) -> Iterator[tuple[int, bytes]]:
    """Samples that begin at `stride` positions in a row: a text's samples line up with one."""
    text = needle.text
    width = stride * _ANCHOR_BYTES if stride > 1 else SHORTEST
    if not (needle.in_part and len(text) >= FRAGMENT):
        first = max(0, (len(text) - width) // 2)
        for offset in range(first, first + stride):
            yield offset, text[offset : offset + width : stride]
        return
    last = len(text) - width
    gap = stride if needle.phase is None else _ANCHOR_GAP_IN_BASE64
    for offset in {first + n for first in (*range(0, last, gap), last) for n in range(stride)}:
        if len(set(stretch := text[offset : offset + width])) > 2:
            yield offset, stretch[::stride]


def _spans_at(hits: dict[_Index, _Hits], reading: bytes, effort: _Effort) -> Iterator[Span]:
    text, origins = fold(reading), None
    for index, anchors in hits.items():
        for needle, start, end, skipped in index.matches(text, anchors, effort):
            origins = origins or Origins(reading)
            place = origins[start + needle.lead], origins[end - 1] + 1
            if span := _exact_span(needle, reading, *place, skipped):
                yield span
            else:
                effort.spend(_STEPS_PER_NEAR_MISS)


def _common_stretch(text: bytes, needle: bytes, origin: int, position: int) -> tuple[int, int]:
    """The stretch around `position` in which the text equals the needle, laid at `origin`."""
    start = end = position
    while start > max(origin, 0) and text[start - 1] == needle[start - 1 - origin]:
        start -= 1
    limit = min(len(text), origin + len(needle))
    while end < limit and text[end] == needle[end - origin]:
        end += 1
    return start, end


def _exact_span(needle: Needle, reading: bytes, start: int, end: int, skipped: int) -> Span | None:
    """The exact span of a match, or None if the text only resembles the secret.

    Folding makes `pass'word` and `password` the same, so a short secret is checked again.
    """
    if needle.written and len(needle.text) - needle.lead <= _LONGEST_CONFIRMED:
        # The secret's own quotes at its ends lie outside the match, and may be escaped.
        margin = _LONGEST_ESCAPE + 8 * (len(needle.written) - len(needle.written.strip(QUOTING)))
        around = max(0, start - margin), end + margin
        found = _pattern_of(needle.written).search(reading, *around)
        while found and found.end() < end:
            found = found.re.search(reading, found.start() + 1, around[1])
        if not found or found.start() > start:
            return None
        start, end = found.span()
    elif needle.phase is None and len(needle.written.split()) < 2:
        if stub := _STUB_BEFORE.match(reading, start, end):
            start = stub.end()
        stub = _STUB_AFTER.search(reading, max(start, end - _LONGEST_ESCAPE), end)
        if stub and reading[end : end + 1].isalnum():
            end = stub.start()
    if needle.unless and needle.unless.match(reading, end):
        return None
    # The escape of the first character belongs to the secret. A letter has no backslashes.
    before = reading[max(0, start - _LONGEST_ESCAPE) : start]
    backslash = b"" if reading[start : start + 1].isalnum() else b"\\"
    start -= len(before) - len(before.rstrip(PADDING).rstrip(backslash))
    phase = None if needle.phase is None else (needle.phase + skipped) % 4
    return Span(start, end, needle.name, phase)


@lru_cache(64)
def _pattern_of(written: bytes) -> re.Pattern[bytes]:
    """Matches the bytes in order, with nothing between them but what quoting adds."""
    pattern = re.escape(written[:1])
    for byte in (written[at : at + 1] for at in range(1, len(written))):
        pattern += b"[%b]*+%b" % (re.escape(QUOTING.replace(byte, b"")), re.escape(byte))
    return re.compile(pattern, re.IGNORECASE)


def _widen_to_characters(data: bytes, start: int, end: int) -> tuple[int, int]:
    """Widen a range so that it splits no character of UTF-8."""
    for _ in range(3):
        start -= 0 < start < len(data) and 0x80 <= data[start] < 0xC0
        end += end < len(data) and 0x80 <= data[end] < 0xC0
    return start, end
