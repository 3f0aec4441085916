"""`${secret:NAME}` in an argument or a URL: a place that is filled from `material.env`."""

import re
from collections.abc import Iterator, Mapping
from typing import Final
from urllib.parse import quote

# A URL may not hold braces, so there they are percent-encoded.
REFERENCE: Final = re.compile(r"\$(?:\{|%7[Bb])secret:([A-Za-z_][A-Za-z0-9_]*)(?:\}|%7[Dd])")


def in_argument(name: str) -> str:
    return f"${{secret:{name}}}"


def in_url(name: str) -> str:
    return f"$%7Bsecret:{name}%7D"


def names_in(*texts: str) -> list[str]:
    return list(dict.fromkeys(name for text in texts for name in REFERENCE.findall(text)))


def places_in(text: str) -> Iterator[tuple[str, str]]:
    """Each name, with the text between it and the reference before it."""
    parts = REFERENCE.split(text)
    return zip(parts[1::2], parts[::2], strict=False)


def filled_argument(argument: str, values: Mapping[str, str]) -> str:
    return REFERENCE.sub(lambda match: values[match[1]], argument)


def filled_url(url: str, values: Mapping[str, str]) -> str:
    return REFERENCE.sub(lambda match: quote(values[match[1]], safe=""), url)
