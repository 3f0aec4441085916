"""Parsing that several commands' options share."""

import re
import shlex
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Final, TypeAlias

import click

from paddock_protocol.rules import is_pattern

if TYPE_CHECKING:
    from paddock_agent.frontend.draft import Verdict

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]

_UNITS: Final = {
    **dict.fromkeys(("", "s", "sec", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86_400),
}


unconfined_option: Final = click.option(
    "--unconfined", is_flag=True, help="Do not limit the files of an npx or uvx package."
)


def option_group(*options: Decorator) -> Decorator:
    """Combine options into one decorator. The help lists them in this order."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def parse_seconds(text: str, option: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([a-z]*)", text)
    if not match or match[2] not in _UNITS or not float(match[1]):
        raise click.UsageError(f"{option} takes a time such as 30s, 5m, 2h or 1d, not {text!r}.")
    return float(match[1]) * _UNITS[match[2]]


def check_tool_names(tools: Sequence[str], server: str, verdict: "Verdict") -> None:
    """Refuse a pattern or `a,b`, which would match no tool, since a policy takes exact names."""
    if any("," in tool for tool in tools):
        raise click.UsageError("Give each tool's name by itself, not in a list with commas.")
    for tool in filter(is_pattern, tools):
        denied = tool if verdict == "deny" else "PATTERN"
        rule = f"`{shlex.join(['paddock', 'rules', server, 'add', denied, '--deny'])}`"
        advice = (
            f"A rule takes patterns: {rule}."
            if verdict == "deny"
            else f"Name each tool, or allow all and deny the rest by a rule, as in {rule}."
        )
        raise click.UsageError(f"{tool!r} is a pattern, and a policy takes exact names. {advice}")
