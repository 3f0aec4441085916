"""Tool policies out of the names that a user gives."""

import shlex
from collections.abc import Sequence
from typing import Literal

import click

from paddock_protocol.rules import is_pattern
from paddock_protocol.servers import ToolPolicy

Verdict = Literal["allow", "deny"]


def amended(policy: ToolPolicy, verdict: Verdict, tools: Sequence[str]) -> ToolPolicy:
    """The policy that gives `tools` this verdict, and every other tool the one it had."""
    if policy.mode == "all":
        return policy if verdict == "allow" else exactly(verdict, tools)
    if policy.mode == verdict:
        return exactly(verdict, [*policy.tools, *tools])
    return ToolPolicy(policy.mode, [name for name in policy.tools if name not in tools])


def exactly(verdict: Verdict, tools: Sequence[str]) -> ToolPolicy:
    return ToolPolicy(verdict, list(dict.fromkeys(tools)))


def refuse_lists(tools: Sequence[str]) -> None:
    """`a,b` would be taken as one name, and deny neither tool."""
    if any("," in tool for tool in tools):
        raise click.UsageError("Give each tool's name by itself, not in a list with commas.")


def refuse_patterns(tools: Sequence[str], server: str, verdict: Verdict) -> None:
    """A policy takes exact names, so a pattern would match no tool."""
    for tool in filter(is_pattern, tools):
        denied = tool if verdict == "deny" else "PATTERN"
        rule = f"`{shlex.join(['paddock', 'rules', server, 'add', denied, '--deny'])}`"
        advice = (
            f"A rule takes patterns: {rule}."
            if verdict == "deny"
            else f"Name each tool, or allow all and deny the rest by a rule, as in {rule}."
        )
        raise click.UsageError(f"{tool!r} is a pattern, and a policy takes exact names. {advice}")
