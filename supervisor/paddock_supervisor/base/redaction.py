"""Keeps stored secrets out of the text that the daemon writes."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, Final
from urllib.parse import quote

from msgspec import Raw

from paddock_protocol import rawjson
from paddock_protocol.rawjson import BadJson

MASK: Final = "[redacted]"

_SHORTEST: Final = 8
_LONGEST_HELD: Final = 256 * 1024


class Redactor:
    """Knows the secrets of all servers, since one server may come across another's."""

    def __init__(self) -> None:
        self._by_owner: dict[object, frozenset[str]] = {}
        self._shortest_first: list[str] | None = []

    def remember(self, owner: object, values: Iterable[str]) -> None:
        """Replace what is known of `owner`'s secrets."""
        spellings = frozenset(spelling for value in values for spelling in _spellings(value))
        if spellings:
            self._by_owner[owner] = spellings
        else:
            self._by_owner.pop(owner, None)
        self._shortest_first = None

    def text(self, text: str) -> str:
        return _masked(text, self.spans(text))

    def value(self, value: Any) -> Any:
        match value:
            case str():
                return self.text(value)
            case list():
                return [self.value(item) for item in value]
            case dict():
                return {self.text(key): self.value(item) for key, item in value.items()}
        return value

    def json(self, data: Raw) -> Raw:
        """`data` itself, byte for byte, unless it holds a secret."""
        if not self._by_owner:
            return data
        try:
            value = rawjson.load(data)
            redacted = self.value(value)
            return data if redacted == value else rawjson.raw(redacted)
        except (BadJson, RecursionError):
            return rawjson.raw(MASK)

    def spans(self, text: str) -> list[tuple[int, int]]:
        """Where the secrets are, in order. Those that overlap make one span."""
        found = []
        for secret in self._secrets():
            if len(secret) > len(text):
                break
            start = text.find(secret)
            while start >= 0:
                found.append((start, start + len(secret)))
                start = text.find(secret, start + 1)
        merged: list[tuple[int, int]] = []
        for start, end in sorted(found):
            if merged and start < merged[-1][1]:
                merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
            else:
                merged.append((start, end))
        return merged

    def undecided_from(self, text: str) -> int:
        """Where the end of `text` starts to look like the beginning of a secret."""
        earliest = len(text)
        for secret in self._secrets():
            start = text.find(secret[0], max(0, len(text) - len(secret) + 1), earliest)
            while start >= 0 and not secret.startswith(text[start:]):
                start = text.find(secret[0], start + 1, earliest)
            if start >= 0:
                earliest = start
        return earliest

    def _secrets(self) -> list[str]:
        if self._shortest_first is None:
            self._shortest_first = sorted(set().union(*self._by_owner.values()), key=len)
        return self._shortest_first


class RedactedStream:
    """Redacts text that comes in pieces, by holding back what may turn out to be a secret."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._held = ""

    def feed(self, piece: str) -> str:
        text = self._held + piece
        spans = self._redactor.spans(text)
        cut = self._redactor.undecided_from(text)
        for start, end in spans:
            if start < cut < end:
                cut = start if len(text) - start <= _LONGEST_HELD else end
        self._held = text[cut:]
        return _masked(text[:cut], [span for span in spans if span[1] <= cut])

    def finish(self) -> str:
        held, self._held = self._held, ""
        return MASK if len(held) >= _SHORTEST else held


def _spellings(value: str) -> Iterator[str]:
    """The ways in which a program is likely to print a value."""
    for part in {value, value.strip(), *value.splitlines()}:
        if len(part) >= _SHORTEST:
            yield from (part, json.dumps(part)[1:-1], repr(part)[1:-1], quote(part, safe=""))


def _masked(text: str, spans: list[tuple[int, int]]) -> str:
    if not spans:
        return text
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    return MASK.join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
