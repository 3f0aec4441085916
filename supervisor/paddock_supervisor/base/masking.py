"""Takes one server's credentials out of the JSON that it sends.

Theory of operation. Nearly every message holds none, so each is searched once as the bytes that it
is, and goes on untouched. The usual escapes are among a secret's spellings, so a hit is replaced
where it stands, provided that it lies within one string and splits no escape. Nothing is parsed, so
neither depth nor the number of values matters. Only if a credential hides behind unusual escapes
are those written in the usual way first.
"""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice
from typing import Final

from msgspec import Raw

from paddock_protocol.credentials import Credential
from paddock_protocol.errors import LimitExceeded
from paddock_supervisor.base import matching
from paddock_supervisor.base.matching import Matcher, Span, utf8

MARK: Final = "[redacted:{}]"
MOST_MASKED: Final = 50_000

_MOST_RESPELLED: Final = 200_000
_ESCAPED_ASCII: Final = re.compile(rb"\\u00[0-7]")
_ESCAPED_ANY: Final = re.compile(rb"\\u")
_ESCAPES: Final = re.compile(rb"\\\\|\\/|(?:\\u[0-9a-fA-F]{4})+")
_BEGUN_ESCAPE: Final = re.compile(rb"\\(?:u[0-9a-fA-F]{0,3})?\Z")
_IN_NUMBER: Final = b"0123456789.eE+-"
_LONGEST_NUMBER: Final = 400


class Masker:
    """Knows one server's credentials, and the marks that stand for them."""

    def __init__(self, credentials: Iterable[Credential] = ()) -> None:
        self.credentials = frozenset(credentials)
        all_ascii = all((each.name + each.value).isascii() for each in self.credentials)
        self._unusual_escape = _ESCAPED_ASCII if all_ascii else _ESCAPED_ANY

    def masked(self, data: Raw, names: set[str]) -> Raw:
        """`data` itself unless it holds a credential. Adds to `names` those that it held."""
        if not self.credentials:
            return data
        text = original = bytes(data)
        if self._secrets.first_in(text):
            text = self._replaced(text, names)
        if self._hidden(self._secrets, text):
            respelled = _respelled(text)
            replaced = self._replaced(respelled, names)
            text = text if replaced is respelled else replaced
        return data if text is original else Raw(text)

    def mark_in(self, data: Raw) -> str | None:
        """A mark that the JSON holds, if any."""
        if not self.credentials:
            return None
        text = bytes(data)
        found = self._marks.first_in(text) or self._hidden(self._marks, text)
        return MARK.format(found.name) if found else None

    @cached_property
    def _secrets(self) -> Matcher:
        return Matcher(chain(*map(matching.needles_of, sorted(self.credentials))))

    @cached_property
    def _marks(self) -> Matcher:
        names = sorted({each.name for each in self.credentials})
        return Matcher(chain(*(matching.needles_of_value(MARK.format(n), n) for n in names)))

    def _hidden(self, matcher: Matcher, text: bytes) -> Span | None:
        """With slashes for quotes, JSON can be read as one string, which undoes its escapes."""
        if b"\\" not in text or not (b"\\/" in text or self._unusual_escape.search(text)):
            return None
        as_string = b'"%s"' % text.replace(b'"', b"/")
        unescaped = json.loads(as_string.decode(errors="replace"), strict=False)
        return matcher.with_slashes_for_quotes.first_in(utf8(unescaped).replace(b'"', b"/"))

    def _replaced(self, text: bytes, names: set[str]) -> bytes:
        found = list(islice(self._secrets.spans(text), MOST_MASKED + 1))
        if len(found) > MOST_MASKED:
            raise LimitExceeded(f"a message holds credentials more than {MOST_MASKED} times")
        pieces, position = [], 0
        for (start, end, name), mark in _marks_for(found, text):
            if start >= position:
                pieces += [text[position:start], mark]
                position = end
                names.add(name)
        return b"".join((*pieces, text[position:])) if pieces else text


def _marks_for(found: list[Span], text: bytes) -> Iterator[tuple[Span, bytes]]:
    """Each span that can be replaced and leave JSON, in order, with what replaces it."""
    # As long as the text, but each quote bounds a string, and each backslash begins an escape.
    outline = text.replace(b"\\\\", b"\\_").replace(b'\\"', b"\\_")

    def is_whole(span: Span) -> bool:
        splits = (_BEGUN_ESCAPE.search(outline, max(0, edge - 5), edge) for edge in span[:2])
        return not any(splits) and outline.find(b'"', span.start, span.end) < 0

    quotes = position = 0
    for span in matching.merged(filter(is_whole, found)):
        quotes += outline.count(b'"', position, span.start)
        position = span.start
        quoted = json.dumps(MARK.format(span.name)).encode()
        if quotes % 2:
            yield span, quoted[1:-1]
        elif text[span.start : span.end].isdigit():
            yield _whole_number(span, text), quoted


def _whole_number(span: Span, text: bytes) -> Span:
    start, end, name = span
    before, after = text[max(0, start - _LONGEST_NUMBER) : start], text[end : end + _LONGEST_NUMBER]
    back = len(before) - len(before.rstrip(_IN_NUMBER))
    forth = len(after) - len(after.lstrip(_IN_NUMBER))
    if _LONGEST_NUMBER in (back, forth):
        raise LimitExceeded("a message holds a credential within a very long number")
    return Span(start - back, end + forth, name)


def _respelled(text: bytes) -> bytes:
    def usual(escapes: re.Match[bytes]) -> bytes:
        spelled = json.dumps(json.loads(b'"%s"' % escapes[0]), ensure_ascii=False)
        return spelled[1:-1].encode(errors="backslashreplace")

    respelled, count = _ESCAPES.subn(usual, text, count=_MOST_RESPELLED)
    if count == _MOST_RESPELLED:
        raise LimitExceeded("a message holds a credential among too many unusual escapes")
    return respelled
