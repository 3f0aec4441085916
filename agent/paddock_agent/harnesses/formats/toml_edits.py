"""TOML 1.1, as Codex reads it, and edits that leave the rest of the text as it is.

tomlkit takes the comments above a table for the end of the one before, so it would delete them
with that one, and put a new table between them and their own. Whole tables are therefore added
and removed as lines, where the file's layout allows it. An edit counts only if the result reads
back as intended.

tomlkit is slow to load and to parse with, so it is imported only where tomllib cannot do the work.
"""

import contextlib
import functools
import re
import tomllib
from collections.abc import Callable, Iterator
from typing import Any, Final

from paddock_agent.harnesses.formats.files import ConfigError, Keys

_BARE_LINE_FEED: Final = re.compile(r"(?<!\r)\n")
_TOKEN: Final = re.compile(
    r'"""(?:[^\\]|\\.)*?"{3,5}|\'\'\'.*?\'{3,5}|"(?:[^"\\]|\\.)*+"|\'[^\']*\'|#[^\n]*|[][{}\n]',
    re.DOTALL,
)
_NESTING: Final = {"[": 1, "{": 1, "]": -1, "}": -1}

_Change = Callable[[Any], None]


def loads(text: str) -> dict[str, Any]:
    # tomllib may know only TOML 1.0, and it changes the line ends in a string of several lines.
    if "\r" not in text or not re.search("'''|\"\"\"", text):
        with contextlib.suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(text)
    import tomlkit.exceptions

    try:
        return tomlkit.parse(text).unwrap()
    except tomlkit.exceptions.TOMLKitError as error:
        raise ValueError(str(error)) from None


def put(text: str, path: Keys, value: object) -> str:
    def change(document: Any) -> None:
        _parent(document, path)[path[-1]] = value

    return _verified_edit(text, path, change, _with_table(text, path, value))


def append(text: str, path: Keys, value: object) -> str:
    """Append `value` to the list at `path`."""

    def change(document: Any) -> None:
        _parent(document, path)[path[-1]].append(value)

    return _verified_edit(text, path, change, _with_table(text, path, [value]))


def remove(text: str, path: Keys) -> str:
    def change(document: Any) -> None:
        del _parent(document, path)[path[-1]]

    return _verified_edit(text, path, change, "".join(_statements_without(text, path)))


def _verified_edit(text: str, path: Keys, change: _Change, lines_edited: str) -> str:
    """Return `lines_edited` if it has the effect of `change`, and otherwise tomlkit's edit."""
    import tomlkit.exceptions

    intended = loads(text)
    change(intended)

    def edit(by_lines: bool) -> str:
        if by_lines:
            return lines_edited
        document = tomlkit.parse(text)
        change(document)
        edited = document.as_string()
        return edited if _comments(edited) >= _comments(text) else text

    only_crlf = "\r\n" in text and not _BARE_LINE_FEED.search(text)
    for by_lines in (True, False):
        with contextlib.suppress(ValueError, tomlkit.exceptions.TOMLKitError):
            edited = _BARE_LINE_FEED.sub("\r\n", edit(by_lines)) if only_crlf else edit(by_lines)
            # A parent table that has no header of its own vanishes with its last child.
            if {str(path[0]): {}, **loads(edited)} == intended:
                return edited
    raise ConfigError(
        f"cannot edit {'.'.join(map(str, path))} without disturbing the rest of the file; "
        f"write each server as a [{path[0]}.NAME] table"
    )


def _comments(text: str) -> int:
    return sum(token.startswith("#") for token in _TOKEN.findall(text))


def _parent(document: Any, path: Keys) -> Any:
    for key in path[:-1]:
        document = document[key] if isinstance(key, int) else document.setdefault(key, {})
    return document


def _with_table(text: str, path: Keys, value: Any) -> str:
    import tomlkit

    for key in reversed(path):
        value = {str(key): value}
    gap = "" if not text else "\n" if text.endswith("\n") else "\n\n"
    return text + gap + tomlkit.dumps(value)


def _statements(text: str) -> Iterator[str]:
    """The lines, with those of one value kept together."""
    start = depth = 0
    for token in _TOKEN.finditer(text):
        depth += _NESTING.get(token[0], 0)
        if token[0] == "\n" and depth == 0:
            yield text[start : token.end()]
            start = token.end()
    yield text[start:]


def _statements_without(text: str, path: Keys) -> Iterator[str]:
    """The comments that close a removed table stay, since they describe the next one."""
    header, in_removed = "", False
    closing: list[str] = []
    for statement in _statements(text):
        first = statement.lstrip()[:1]
        if first == "[":
            yield from closing
            header, in_removed, closing = statement, _defines(statement, path), []
        if not in_removed:
            if first in "#[" or not _defines(header + statement, path):
                yield statement
        elif first == "#" or (closing and not first):
            closing.append(statement)
        else:
            closing = []
    yield from closing


def _defines(snippet: str, path: Keys) -> bool:
    try:
        table: Any = _load_snippet(snippet)
        for key in path:
            table = table[key]
    except (ValueError, KeyError, TypeError):
        return False
    return True


# Each removal reads the same statements again.
_load_snippet: Final = functools.lru_cache(maxsize=4096)(loads)
