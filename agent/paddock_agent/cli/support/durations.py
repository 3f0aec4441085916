"""Lengths of time as people type them."""

import re
from typing import Final

import click

_UNITS: Final = {
    **dict.fromkeys(("", "s", "sec", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
}


def seconds_in(text: str, option: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([a-z]*)", text)
    if not match or match[2] not in _UNITS or not float(match[1]):
        raise click.UsageError(f"{option} takes a time such as 30s, 5m, 2h or 1d, not {text!r}.")
    return float(match[1]) * _UNITS[match[2]]
