"""JSON with comments and trailing commas, edited so that the rest of the text stays as it is.

Comments and trailing commas are overwritten with spaces. The standard library reads that copy,
and each offset in it holds for the original too.
"""

import functools
import json
import re
from collections.abc import Callable
from typing import Any, Final, NamedTuple

from paddock_agent.harnesses.formats.files import Keys

_STRING: Final = r'"(?:[^"\\]++|\\.)*+"?'
# Each skips all the text between two hits in one match, for speed: a file can have megabytes.
_COMMENT: Final = re.compile(rf'(?:{_STRING}|[^"/]++)++|(//[^\r\n]*|/\*.*?\*/)', re.DOTALL)
_TRAILING_COMMA: Final = re.compile(
    rf'(?:{_STRING}|[^",{{\[]++|[{{\[](?:\s*,)?|,(?!\s*[}}\]]))++|(,)', re.DOTALL
)
_SEPARATORS: Final = re.compile(r"[\s,:]*")
_COMMA: Final = re.compile(r"\s*,")
_INDENT: Final = re.compile(r'^([ \t]+)"', re.MULTILINE)
_REST_OF_LINE: Final = re.compile(r"[ \t]*\r?\n")
_DECODER: Final = json.JSONDecoder()


class _Member(NamedTuple):
    """A member of an object, or an item of a list, whose key is its index."""

    key: str | int
    start: int
    value_start: int
    end: int


def loads(text: str, object_of: Callable[[list[tuple[str, Any]]], Any] = dict) -> Any:
    return json.loads(_plain(text), object_pairs_hook=object_of)


def is_blank(text: str) -> bool:
    return not _without(_COMMENT, text).strip()


def put(text: str, path: Keys, value: object) -> str:
    """Set the member at `path`. Missing objects on the way to it are made."""
    plain = _plain(text)
    try:
        members, closing = _object_at(plain, path[:-1])
    except KeyError:
        return put(text, path[:-1], {path[-1]: value})
    unit = match[1] if (match := _INDENT.search(plain)) else "  "
    newline = "\r\n" if "\r\n" in text else "\n"

    def formatted(indent: str) -> str:
        return json.dumps(value, indent=unit, ensure_ascii=False).replace("\n", newline + indent)

    if old := _last_named(members, path[-1]):
        return text[: old.value_start] + formatted(_indent_at(plain, old.start)) + text[old.end :]

    outer = _indent_at(plain, closing)
    indent = outer + unit
    added = f"{newline}{indent}{json.dumps(path[-1], ensure_ascii=False)}: {formatted(indent)}"
    head = text[:closing].rstrip(" \t\r\n")
    gap = text[len(head) : closing]
    if members:
        end = members[-1].end
        if _COMMA.match(_without(_COMMENT, text), end):
            added += ","
        else:
            head = f"{head[:end]},{head[end:]}"
    return head + added + (gap if "\n" in gap else newline + outer) + text[closing:]


def insert_before(text: str, path: Keys, key: str | None, value: object) -> str:
    """Put a member in front of the one at `path`. In a list it has no `key`."""
    plain = _plain(text)
    member = _last_named(_object_at(plain, path[:-1])[0], path[-1])
    assert member is not None
    lead = text[_line_start(text, member.start) : member.start]
    gap = " " if lead.strip() else ("\r\n" if "\r\n" in text else "\n") + lead
    name = "" if key is None else f"{json.dumps(key, ensure_ascii=False)}: "
    added = f"{name}{json.dumps(value, ensure_ascii=False)},{gap}"
    return text[: member.start] + added + text[member.start :]


def remove(text: str, path: Keys) -> str:
    """Take out the member at `path` and one comma. The comments around it stay."""
    members, _ = _object_at(_plain(text), path[:-1])
    member = _last_named(members, path[-1])
    assert member is not None
    uncommented = _without(_COMMENT, text)
    start, end = member.start, member.end
    if following := _COMMA.match(uncommented, end):
        text = text[: following.end() - 1] + text[following.end() :]
    elif len(members) > 1:
        comma = uncommented.index(",", members[-2].end)
        text, start, end = text[:comma] + text[comma + 1 :], start - 1, end - 1
    line_start = _line_start(text, start)
    if (rest := _REST_OF_LINE.match(text, end)) and not text[line_start:start].strip():
        start, end = line_start, rest.end()
    shorter = text[:start] + text[end:]
    # The removal would uncover an earlier member of the same name.
    is_repeated = sum(each.key == path[-1] for each in members) > 1
    return remove(shorter, path) if is_repeated else shorter


def _plain(text: str) -> str:
    return _without(_TRAILING_COMMA, _without(_COMMENT, text))


# An edit needs the same text without its comments several times.
@functools.lru_cache(maxsize=2)
def _without(pattern: re.Pattern[str], text: str) -> str:
    """Blank out the pattern's group. What it matches outside the group is skipped."""
    return pattern.sub(lambda m: re.sub(r"[^\r\n]", " ", m[1]) if m[1] else m[0], text)


def _object_at(plain: str, path: Keys) -> tuple[list[_Member], int]:
    """The members of an object or a list, and the offset at which it closes."""
    members, closing = _members(plain, _next_token(plain, 0))
    for key in path:
        holder = _last_named(members, key)
        if holder is None:
            raise KeyError(key)
        members, closing = _members(plain, holder.value_start)
    return members, closing


def _members(plain: str, opening: int) -> tuple[list[_Member], int]:
    members: list[_Member] = []
    position = _next_token(plain, opening + 1)
    while plain[position] not in "}]":
        in_list = plain[opening] == "["
        key, key_end = (len(members), position) if in_list else _DECODER.raw_decode(plain, position)
        value_start = _next_token(plain, key_end)
        _, end = _DECODER.raw_decode(plain, value_start)
        members.append(_Member(key, position, value_start, end))
        position = _next_token(plain, end)
    return members, position


def _next_token(plain: str, position: int) -> int:
    match = _SEPARATORS.match(plain, position)
    assert match is not None
    return match.end()


def _last_named(members: list[_Member], key: str | int) -> _Member | None:
    """If a key is repeated, every harness reads its last value."""
    return next((member for member in reversed(members) if member.key == key), None)


def _line_start(text: str, position: int) -> int:
    return text.rfind("\n", 0, position) + 1


def _indent_at(text: str, position: int) -> str:
    line = text[_line_start(text, position) : position]
    return line[: len(line) - len(line.lstrip(" \t"))]
