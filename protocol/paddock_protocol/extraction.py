"""Finds the credentials in a command line or a URL, and leaves references in their place."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple
from urllib.parse import unquote, unquote_plus

from paddock_protocol import credentials, references

_FLAG: Final = re.compile(r"--?([A-Za-z][\w-]*)")
_HEADER: Final = re.compile(r"([A-Za-z][\w-]*): *(?:(?:Bearer|Basic|[Tt]oken) +)?(\S.*)")
_ASSIGNMENT: Final = re.compile(r"-{0,2}([A-Za-z_][\w-]*)=(.+)", re.DOTALL)
_URL: Final = re.compile(r"https?://\S+")
# The program fills such a place itself, from its environment.
_VARIABLE: Final = re.compile(r"\$\{\w+\}|\$[A-Z_]+")


class _Find(NamedTuple):
    start: int
    end: int
    name: str


class Extraction:
    """`env` gathers the values. `taken` are the server's variables, whose names are avoided."""

    def __init__(self, taken: Mapping[str, str] | None = None) -> None:
        self.env: dict[str, str] = {}
        self._taken = taken or {}

    def from_arguments(self, arguments: Sequence[str]) -> list[str]:
        return [
            _replaced(argument, _in_argument(argument, before), self._in_argument)
            for before, argument in zip(("", *arguments), arguments, strict=False)
        ]

    def from_url(self, url: str) -> str:
        """Only a path and a query may hold references."""

        def refer(find: _Find, value: str) -> str:
            decode = unquote_plus if "?" in url[: find.start] else unquote
            return references.in_url(self.keep(find.name, decode(value)))

        return _replaced(url, _in_url(url), refer)

    def keep(self, wanted_name: str, value: str) -> str:
        """Store a value under this name, or under a numbered one if that is another's."""
        stem = re.sub(r"\W+", "_", wanted_name, flags=re.ASCII).strip("_").upper()
        name, number = stem, 1
        while self.env.get(name, self._taken.get(name, value)) != value:
            number += 1
            name = f"{stem}_{number}"
        self.env[name] = value
        return name

    def _in_argument(self, find: _Find, value: str) -> str:
        return references.in_argument(self.keep(find.name, value))


def _in_argument(argument: str, before: str) -> Iterator[_Find]:
    flag = _FLAG.fullmatch(before)
    if flag and not argument.startswith("--") and _is_named_secret(flag[1], argument):
        yield _Find(0, len(argument), flag[1])
    for pattern in (_ASSIGNMENT, _HEADER):
        match = pattern.fullmatch(argument)
        if match and not match[2].startswith("//") and _is_named_secret(match[1], match[2]):
            yield _Find(*match.span(2), match[1])
    for match in credentials.URL_PASSWORD.finditer(argument):
        yield _Find(*match.span("value"), "URL_PASSWORD")
    for match in credentials.URL_USER.finditer(argument):
        if credentials.looks_generated(match["value"]):
            yield _Find(*match.span("value"), "URL_TOKEN")
    yield from _in_url(argument) if _URL.fullmatch(argument) else _in_pairs(argument)
    name = flag[1] if flag else "key_argument"
    if credentials.looks_generated(argument) and credentials.is_secret_value(name, argument):
        yield _Find(0, len(argument), name)


def _in_url(url: str) -> Iterator[_Find]:
    yield from (_Find(*match.span(), "URL_KEY") for match in credentials.generated_segments(url))
    yield from _in_pairs(url)


def _in_pairs(text: str) -> Iterator[_Find]:
    # Not `finditer`: a pair may lie inside another's value, as in --url=https://host/?key=...
    position = 0
    while match := credentials.PAIR.search(text, position):
        position = match.start("value")
        if credentials.is_secret_value(match["name"], match["value"]):
            position = match.end()
            yield _Find(*match.span("value"), match["name"])


def _is_named_secret(name: str, value: str) -> bool:
    switch = name.lower().startswith(("no-", "use-", "skip-", "enable-", "disable-", "allow-"))
    named = credentials.names_a_secret(name) and not switch
    return named and credentials.is_secret_value(name, value)


def _replaced(text: str, finds: Iterator[_Find], refer: Callable[[_Find, str], str]) -> str:
    """Of finds that overlap, the first counts. What is a reference already stays."""
    settled = [match.span() for match in references.REFERENCE.finditer(text)]
    chosen = []
    for find in finds:
        free = all(find.end <= start or end <= find.start for start, end in settled)
        if free and not _VARIABLE.fullmatch(text, find.start, find.end):
            settled.append((find.start, find.end))
            chosen.append(find)
    pieces, position = [], 0
    for find in sorted(chosen):
        pieces += [text[position : find.start], refer(find, text[find.start : find.end])]
        position = find.end
    return "".join(pieces) + text[position:]
