"""What a harness keeps from its model, as a policy that allows no more than the harness did."""

import re
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

from paddock_agent.harnesses.formats.files import ConfigError
from paddock_protocol import policy
from paddock_protocol.servers import ToolPolicy

_WILDCARD: Final = re.compile(r"[*?]")
_UNFIT_FOR_MODELS: Final = re.compile(r"[^A-Za-z0-9_-]")


class Rule(NamedTuple):
    """A pattern over the names that a harness gives to tools: a server's prefix, then the tool."""

    pattern: str
    allows: bool

    def matches(self, name: str) -> bool:
        expression = re.escape(self.pattern).replace(r"\*", ".*").replace(r"\?", ".")
        return re.fullmatch(expression, name, re.DOTALL) is not None


class Target(NamedTuple):
    """What a harness knows of a server when it decides whether to start it."""

    name: str
    # Whether its entry is in a project's file.
    shared: bool = False
    argv: Sequence[str] = ()
    url: str | None = None


class Restrictions:
    """What one harness's settings say about its servers, outside their entries: here, nothing."""

    def enables(self, server: Target) -> bool:
        return True

    def policy_of(self, server: str, notes: list[str]) -> ToolPolicy:
        return ToolPolicy("all", [])


def label(server: str) -> str:
    """A server's name as it appears in the names of its tools."""
    return _UNFIT_FOR_MODELS.sub("_", server)


def denials(patterns: Iterable[str]) -> list[Rule]:
    return [Rule(pattern, allows=False) for pattern in patterns]


def policy_from(rules: Iterable[Rule], prefix: str, notes: list[str]) -> ToolPolicy:
    """For the tools whose names start with `prefix`. The last rule that matches a tool decides."""
    by_default = True
    exceptions: list[str] = []
    unsayable: list[str] = []
    for rule in rules:
        head, *wild = _WILDCARD.split(rule.pattern)
        if rule.pattern.endswith("*") and rule.matches(prefix):
            by_default, exceptions, unsayable = rule.allows, [], []
        elif rule.allows == by_default:
            exceptions = [tool for tool in exceptions if not rule.matches(prefix + tool)]
        elif wild and (head.startswith(prefix) or prefix.startswith(head)):
            unsayable.append(rule.pattern)
        elif head.startswith(prefix):
            exceptions.append(head.removeprefix(prefix))
    if unsayable and by_default:
        raise ConfigError(
            f"a policy names tools exactly, so it cannot deny `{unsayable[0]}`; "
            "list those tools by name in the file"
        )
    notes += [f"the tools that only `{pattern}` allows stay denied" for pattern in unsayable]
    return ToolPolicy("deny" if by_default else "allow", exceptions)


def strictest(policies: Sequence[ToolPolicy]) -> ToolPolicy:
    named = list(dict.fromkeys(tool for each in policies for tool in each.tools))
    if any(each.mode == "allow" for each in policies):
        allowed = [tool for tool in named if all(policy.allows(each, tool) for each in policies)]
        return ToolPolicy("allow", allowed)
    return ToolPolicy("deny" if named else "all", named)
