"""Edits to TOML that leave the rest of the text as it is.

tomlkit takes the comments above a table for the end of the one before, so it would delete them
with that one, and put a new table between them and their own. Whole tables are therefore added
and removed as lines, where the file's layout allows it. An edit counts only if the result reads
back as intended.
"""

import contextlib
import re
import tomllib
from collections.abc import Callable, Sequence
from typing import Any, Final

import tomlkit
from tomlkit.exceptions import TOMLKitError

from paddock_agent.harnesses.formats.files import ConfigError

_BARE_LINE_FEED: Final = re.compile(r"(?<!\r)\n")
_BEFORE_HEADER: Final = re.compile(r"^(?=[ \t]*\[)", re.MULTILINE)
_COMMENTS_ONWARD: Final = re.compile(r"^[ \t]*#.*(?:\n[ \t]*(?:#.*|\r)?)*+\Z", re.MULTILINE)

_Change = Callable[[Any], None]


def put(text: str, path: Sequence[str], value: object) -> str:
    def change(document: Any) -> None:
        _parent(document, path)[path[-1]] = value

    addition: dict[str, Any] = {}
    change(addition)
    gap = "" if not text else "\n" if text.endswith("\n") else "\n\n"
    return _checked(text, path, change, text + gap + tomlkit.dumps(addition))


def remove(text: str, path: Sequence[str]) -> str:
    def change(document: Any) -> None:
        del _parent(document, path)[path[-1]]

    kept = [_section_without(section, path) for section in _BEFORE_HEADER.split(text)]
    return _checked(text, path, change, "".join(kept))


def _checked(text: str, path: Sequence[str], change: _Change, lines_edited: str) -> str:
    intended = tomllib.loads(text)
    change(intended)

    def by_tomlkit() -> str:
        document = tomlkit.parse(text)
        change(document)
        edited = document.as_string()
        return edited if edited.count("#") >= text.count("#") else text

    def by_lines() -> str:
        return lines_edited

    only_crlf = "\r\n" in text and not _BARE_LINE_FEED.search(text)
    for edit in (by_lines, by_tomlkit):
        with contextlib.suppress(tomllib.TOMLDecodeError, TOMLKitError):
            edited = _BARE_LINE_FEED.sub("\r\n", edit()) if only_crlf else edit()
            # A parent that no header names goes with its last child.
            if {path[0]: {}, **tomllib.loads(edited)} == intended:
                return edited
    raise ConfigError(
        f"cannot edit {'.'.join(path)} without disturbing the rest of the file; "
        f"write each server as a [{path[0]}.NAME] table"
    )


def _parent(document: Any, path: Sequence[str]) -> Any:
    for key in path[:-1]:
        document = document.setdefault(key, {})
    return document


def _section_without(section: str, path: Sequence[str]) -> str:
    lines = section.splitlines(keepends=True)
    header = lines[0] if section.lstrip(" \t").startswith("[") else ""
    if _defines(header, path):
        closing_comments = _COMMENTS_ONWARD.search(section)
        return closing_comments[0] if closing_comments else ""
    return "".join(line for line in lines if not _defines(header + line, path))


def _defines(snippet: str, path: Sequence[str]) -> bool:
    try:
        table = tomllib.loads(snippet)
        for key in path:
            table = table[key]
    except (tomllib.TOMLDecodeError, KeyError, TypeError):
        return False
    return True
