"""Finds any number of secrets in one pass over a text."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Final, NamedTuple

from paddock_protocol.credentials import Credential
from paddock_supervisor.base import spellings

if TYPE_CHECKING:
    from ahocorasick_rs import BytesAhoCorasick

SHORTEST: Final = 8

_ORDINARY: Final = re.compile(r"[A-Z]?[a-z]{1,15}|[A-Z]{1,15}|[0-9]{1,11}")
_SHORTEST_LEAD: Final = 3
_WINDOW_BYTES: Final = 64 * 1024
_SAMPLED_BYTES: Final = 5
_LONGEST_STRIDE: Final = 8


class Needle(NamedTuple):
    """Its first `lead` bytes only say where the secret stands, and are no part of it."""

    text: bytes
    name: str = ""
    lead: int = 0


class Span(NamedTuple):
    start: int
    end: int
    name: str


def utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def needles_of_value(value: str, name: str = "") -> Iterator[Needle]:
    """For a value that is to be found wherever it stands."""
    written = (spelling for _, spelling in spellings.escaped("", value))
    return (Needle(utf8(each), name) for each in (*written, *spellings.in_base64(value)))


def needles_of(credential: Credential) -> Iterator[Needle]:
    """One that could be ordinary text is found only after one of its leads."""
    name, value, leads = credential
    if len(value) >= SHORTEST and not _ORDINARY.fullmatch(value):
        yield from needles_of_value(value, name)
        return
    for lead in leads if value else ():
        if len(lead) >= _SHORTEST_LEAD:
            for before, secret in spellings.escaped(lead, value):
                yield Needle(utf8(before + secret), name, len(utf8(before)))
            encoded = spellings.in_base64(lead + value)
            yield from (Needle(utf8(each), name) for each in encoded if len(each) >= SHORTEST)


class Matcher:
    """Nothing is built, or even imported, before the first search."""

    def __init__(self, needles: Iterable[Needle]) -> None:
        self.needles = list({needle.text: needle for needle in needles}.values())
        lengths = [len(needle.text) for needle in self.needles]
        self._longest = max(lengths, default=0)
        self._shortest = min(lengths, default=0)
        self._stride = min(self._shortest // _SAMPLED_BYTES, _LONGEST_STRIDE)

    def first_in(self, data: bytes) -> Span | None:
        if not self.needles or len(data) < self._shortest:
            return None
        # The usual case, for a fraction of a generator's cost.
        if len(data) <= _WINDOW_BYTES and not self._automaton.find_matches_as_indexes(data):
            return None
        return next(self.spans(data), None)

    def spans(self, data: bytes) -> Iterator[Span]:
        """In no order, and they may overlap."""
        large = len(data) > _WINDOW_BYTES and self._stride > 1
        for offset in range(0, len(data) if self.needles else 0, _WINDOW_BYTES):
            stop = offset + _WINDOW_BYTES + self._longest
            if large and not self._sampled.find_matches_as_indexes(
                data[offset : stop : self._stride]
            ):
                continue
            found = self._automaton.find_matches_as_indexes(data[offset:stop], overlapping=True)
            for index, start, end in found:
                needle = self.needles[index]
                longer_word = needle.lead and data[offset + end : offset + end + 1].isalnum()
                if start < _WINDOW_BYTES and not longer_word:
                    yield Span(offset + start + needle.lead, offset + end, needle.name)

    def undecided_from(self, data: bytes) -> int:
        """Where the end of `data` starts to look like the beginning of a secret."""
        for start in range(max(0, len(data) - self._longest + 1), len(data)):
            rest = data[start : start + _SAMPLED_BYTES]
            for text in self._by_beginning.get(rest, ()):
                if text.startswith(data[start:]):
                    return start
        return len(data)

    @cached_property
    def with_slashes_for_quotes(self) -> "Matcher":
        return Matcher(each._replace(text=each.text.replace(b'"', b"/")) for each in self.needles)

    @cached_property
    def _automaton(self) -> "BytesAhoCorasick":
        return _automaton([needle.text for needle in self.needles])

    @cached_property
    def _sampled(self) -> "BytesAhoCorasick":
        """If a text holds a needle, then every nth byte of it holds every nth byte of the needle.

        So most of a large text can be ruled out unread.
        """
        stride = self._stride
        return _automaton([each.text[at::stride] for each in self.needles for at in range(stride)])

    @cached_property
    def _by_beginning(self) -> dict[bytes, list[bytes]]:
        table: dict[bytes, list[bytes]] = {}
        for needle in self.needles:
            for length in range(1, _SAMPLED_BYTES + 1):
                table.setdefault(needle.text[:length], []).append(needle.text)
        return table


def merged(spans: Iterable[Span]) -> list[Span]:
    """In order, with those that overlap made one."""
    result: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if not result or span.start >= result[-1].end:
            result.append(span)
        elif span.end > result[-1].end:
            result[-1] = result[-1]._replace(end=span.end)
    return result


def replaced(data: bytes, spans: Iterable[Span], mark: str) -> str:
    """`spans` are merged. A `{}` in `mark` stands for the name."""
    pieces, position = [], 0
    for start, end, name in spans:
        pieces += [data[position:start], utf8(mark.format(name))]
        position = end
    return b"".join((*pieces, data[position:])).decode(errors="surrogatepass")


def _automaton(texts: list[bytes]) -> "BytesAhoCorasick":
    from ahocorasick_rs import BytesAhoCorasick, Implementation

    # A DFA is hardly quicker, and far larger.
    return BytesAhoCorasick(texts, implementation=Implementation.ContiguousNFA)
