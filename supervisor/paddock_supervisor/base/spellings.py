"""The ways in which a program is likely to write a secret."""

import base64
import json
import re
from collections.abc import Iterator
from typing import Final
from urllib.parse import quote, quote_plus

# JSON in a text block, in a message: each level escapes the one inside it again.
_LEVELS_OF_JSON: Final = 3
# What the JSON encoders of Go, Gson, .NET and PHP escape besides, each in its own way.
_FURTHER_ESCAPES: Final = (
    {ord(each): f"\\u{ord(each):04x}" for each in "&<>"},
    {ord(each): f"\\u{ord(each):04x}" for each in "&<>='"},
    {ord(each): f"\\u{ord(each):04X}" for each in "&<>+'`"},
    {ord("/"): "\\/"},
)
_URL_SAFE: Final = str.maketrans("+/", "-_")


def escaped(lead: str, value: str) -> set[tuple[str, str]]:
    """A value and the text before it, as they are written, escaped or URL-encoded."""
    level = set(zip(_in_text(lead), _in_text(value), strict=True))
    found = set(level)
    for _ in range(_LEVELS_OF_JSON - 1):
        level = {(_in_json(before), _in_json(secret)) for before, secret in level}
        found |= level
    return found


def in_base64(value: str) -> Iterator[str]:
    """The characters that the value alone decides, at each of its three possible offsets."""
    data = value.encode(errors="replace")
    yield base64.b64encode(data).decode()
    for offset in range(3):
        encoded = base64.b64encode(bytes(offset) + data).decode()
        own = encoded[(0, 2, 3)[offset] : (offset + len(data)) * 8 // 6]
        yield from (own, own.translate(_URL_SAFE))


def _in_text(text: str) -> tuple[str, ...]:
    data = text.encode(errors="replace")
    in_json = json.dumps(text)[1:-1], _in_json(text)
    return (
        *(text, repr(text)[1:-1], *in_json),
        *(each.translate(table) for table in _FURTHER_ESCAPES for each in in_json),
        re.sub("%..", lambda escape: escape[0].lower(), quote(data, safe="")),
        *(quote(data), quote(data, safe=""), quote(data, safe="!*'()"), quote_plus(data)),
    )


def _in_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
