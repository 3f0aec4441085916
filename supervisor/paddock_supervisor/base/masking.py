"""Takes one server's credentials out of the JSON that it sends.

Theory of operation. Nearly every message holds none, so each is searched once as the bytes that it
is, and goes on untouched. Only after a hit is it taken apart, into runs of strings and then into
strings, and only a string that holds a credential is written anew. That never recurses, so depth
does not matter, and the result is JSON whatever a credential holds.
"""

import json
import re
from collections.abc import Iterable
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

_STRING: Final = rb'"(?:[^"\\]++|\\.)*+"'
# A member is taken whole, since its key may be the name beside which a plain word is a credential.
_MEMBER: Final = re.compile(rb"(%s)(?:(\s*+:\s*+)(%s|-?[0-9][0-9.eE+-]*+))?" % (_STRING, _STRING))
_RUN: Final = re.compile(rb'(?:%s(?:\s*+:\s*+%s)?[^"]*+){1,64}' % (_STRING, _STRING))
_ODD_ESCAPE: Final = re.compile(rb"\\[u/]")


class Masker:
    """Knows one server's credentials, and the marks that stand for them."""

    def __init__(self, credentials: Iterable[Credential] = ()) -> None:
        self.credentials = frozenset(credentials)

    def occurs_in(self, data: Raw) -> bool:
        return bool(self.credentials) and _may_hold(self._secrets, bytes(data))

    def masked(self, data: Raw, names: set[str]) -> Raw:
        """`data` itself unless it holds a credential. Adds to `names` those that it held."""
        if not self.occurs_in(data):
            return data
        masking = _Masking(self._secrets, names)
        masked = _RUN.sub(masking.of_run, bytes(data))
        return Raw(masked) if masking.count else data

    def mark_in(self, data: Raw) -> str | None:
        """A mark that the JSON holds, if any."""
        if not self.credentials or not _may_hold(self._marks, text := bytes(data)):
            return None
        found = next(self._marks.spans(_unescaped(text)), None)
        return MARK.format(found.name) if found else None

    @cached_property
    def _secrets(self) -> Matcher:
        return Matcher(chain(*map(matching.needles_of, sorted(self.credentials))))

    @cached_property
    def _marks(self) -> Matcher:
        names = sorted({each.name for each in self.credentials})
        return Matcher(chain(*(matching.needles_of_value(MARK.format(n), n) for n in names)))


class _Masking:
    """Of one message."""

    def __init__(self, secrets: Matcher, names: set[str]) -> None:
        self._secrets = secrets
        self._names = names
        self.count = 0

    def of_run(self, run: re.Match[bytes]) -> bytes:
        return _MEMBER.sub(self._of_member, run[0]) if _may_hold(self._secrets, run[0]) else run[0]

    def _of_member(self, member: re.Match[bytes]) -> bytes:
        first, colon, second = member.groups()
        if second is None:
            return self._of_value(first, b"")
        key = _text_of(first) + b'":"'
        return self._of_value(first, b"") + bytes(colon) + self._of_value(second, key)

    def _of_value(self, value: bytes, lead: bytes) -> bytes:
        text, skipped = _text_of(value), len(lead)
        found = list(islice(self._secrets.spans(lead + text), MOST_MASKED + 1))
        spans = matching.merged(
            Span(max(0, start - skipped), end - skipped, name)
            for start, end, name in found
            if end > skipped
        )
        if not spans:
            return value
        self.count += len(found)
        if self.count > MOST_MASKED:
            raise LimitExceeded(f"a message holds credentials more than {MOST_MASKED} times")
        self._names.update(span.name for span in spans)
        masked = json.dumps(matching.replaced(text, spans, MARK), ensure_ascii=False)
        return masked.encode(errors="backslashreplace")


def _may_hold(matcher: Matcher, data: bytes) -> bool:
    """The usual escapes are among a secret's spellings. Any others have to be undone first."""
    if matcher.may_occur(data):
        return True
    odd = b"\\" in data and _ODD_ESCAPE.search(data)
    return bool(odd) and matcher.may_occur(_unescaped(data))


def _text_of(value: bytes) -> bytes:
    return _unescaped(value[1:-1]) if value.startswith(b'"') else value


def _unescaped(data: bytes) -> bytes:
    """Any stretch of JSON with its escapes undone, by reading all of it as one string."""
    if b"\\" not in data:
        return data
    quoted = data.replace(b"\\\\", b"\\u005c").replace(b'\\"', b'"').replace(b'"', b'\\"')
    return utf8(json.loads(f'"{quoted.decode(errors="replace")}"', strict=False))
