"""Keeps stored secrets out of the text that the daemon writes."""

from collections.abc import Iterable
from itertools import chain, islice
from typing import Any, Final

from paddock_protocol import rawjson
from paddock_protocol.credentials import Credential
from paddock_supervisor.base import matching
from paddock_supervisor.base.matching import SHORTEST, Matcher, Needle, Span, utf8

MASK: Final = "[redacted]"

_LONGEST_HELD: Final = 256 * 1024
_MOST_SPANS: Final = 100_000


class Redactor:
    """The daemon's own knows the credentials of all servers, since one may come across another's.

    Each server has one on top of that `shared` one, which also knows the rest of its material.
    """

    def __init__(self, shared: "Redactor | None" = None) -> None:
        self.shared = shared or self
        self._by_owner: dict[object, tuple[frozenset[str], frozenset[Credential]]] = {}
        self._built: Matcher | None = None

    def remember(
        self, owner: object, values: Iterable[str] = (), credentials: Iterable[Credential] = ()
    ) -> None:
        """Replace what is known of `owner`'s secrets."""
        known = frozenset(values), frozenset(credentials)
        if known != self._by_owner.pop(owner, (frozenset(), frozenset())):
            self._built = None
        if any(known):
            self._by_owner[owner] = known

    def text(self, text: str) -> str:
        data = utf8(text)
        spans = self.spans(data)
        return matching.replaced(data, spans, MASK) if spans else text

    def value(self, value: Any) -> Any:
        """A JSON value. It is walked only if its text holds a secret."""
        return self._walked(value) if self.spans(rawjson.encode(value)) else value

    def spans(self, data: bytes) -> list[Span]:
        """Where the secrets are, in order. A text that has too many is one secret."""
        likely = [each for each in self._matchers() if each.first_in(data)]
        if not likely:
            return []
        found = list(islice(chain(*(each.spans(data) for each in likely)), _MOST_SPANS))
        return matching.merged(found) if len(found) < _MOST_SPANS else [Span(0, len(data), "")]

    def undecided_from(self, data: bytes) -> int:
        return min(each.undecided_from(data) for each in self._matchers())

    def _walked(self, value: Any) -> Any:
        match value:
            case str():
                return self.text(value)
            case list():
                return [self._walked(item) for item in value]
            case dict():
                return {self.text(key): self._walked(item) for key, item in value.items()}
        return value

    def _matchers(self) -> list[Matcher]:
        if self._built is None:
            needles: list[Needle] = []
            for values, credentials in self._by_owner.values():
                needles += chain(*map(matching.needles_of_value, _long_parts(values)))
                needles += chain(*map(matching.needles_of, credentials))
            self._built = Matcher(needles)
        return [self._built] if self.shared is self else [self._built, *self.shared._matchers()]


class RedactedStream:
    """Redacts text that comes in pieces, by holding back what may turn out to be a secret."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._held = b""

    def feed(self, piece: str) -> str:
        data = self._held + utf8(piece)
        spans = self._redactor.spans(data)
        cut = self._redactor.undecided_from(data)
        for start, end, _ in spans:
            if start < cut < end:
                cut = start if len(data) - start <= _LONGEST_HELD else end
        self._held = data[cut:]
        return matching.replaced(data[:cut], [span for span in spans if span.end <= cut], MASK)

    def finish(self) -> str:
        held, self._held = self._held.decode(errors="surrogatepass"), b""
        return MASK if len(held) >= SHORTEST else self._redactor.text(held)


def _long_parts(values: Iterable[str]) -> set[str]:
    parts = {part for value in values for part in (value, value.strip(), *value.splitlines())}
    return {part for part in parts if len(part) >= SHORTEST}
