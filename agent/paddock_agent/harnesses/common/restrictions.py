"""Translates a harness's tool rules into a policy and deny rules that allow no more than it did.

A harness's rules are patterns over the names that it shows its model: a prefix
for the server, and then the tool, with `_` for each character that a model's API refuses. What is
left of a pattern after the prefix concerns the tool. If that is a plain name it goes into the
policy, and if it has wildcards it becomes a glob for a deny rule. The harness's `files_delete` may
also be the server's `files.delete`, so further globs deny the other spellings.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Final, NamedTuple

from paddock_protocol import policy
from paddock_protocol.rules import matches_any
from paddock_protocol.servers import ToolPolicy

# The characters that most harnesses keep in a name, as the inside of a character class.
USUAL_ALPHABET: Final = "a-zA-Z0-9_-"

_UNFIT_FOR_GLOBS: Final = re.compile(r"[\[,|{}()^$\\\s]")


class AllowedTools(NamedTuple):
    """A tool is allowed if the policy allows it and none of the globs matches it."""

    policy: ToolPolicy
    denied_globs: tuple[str, ...] = ()


class ToolRule(NamedTuple):
    """A pattern over the names that a harness gives to tools: a server's prefix, then the tool."""

    pattern: str
    allows: bool

    def matches(self, name: str) -> bool:
        expression = re.escape(self.pattern).replace(r"\*", ".*").replace(r"\?", ".")
        return re.fullmatch(expression, name, re.DOTALL) is not None


class ServerFacts(NamedTuple):
    """What a harness knows of a server when it decides whether to start it."""

    name: str
    # Whether its entry is in a project's file.
    shared: bool = False
    argv: Sequence[str] = ()
    url: str | None = None


class Restrictions:
    """What a harness's settings forbid, outside the entries. This base class forbids nothing."""

    def enables(self, server: ServerFacts) -> bool:
        return True

    def allowed_tools_of(self, server: str, notes: list[str]) -> AllowedTools:
        return AllowedTools(ToolPolicy("all", []))


def sanitized(name: str, alphabet: str = USUAL_ALPHABET) -> str:
    """A server's name as it appears in the names that a harness gives to its tools."""
    return re.sub(f"[^{alphabet}]", "_", name)


def denials(patterns: Iterable[str]) -> list[ToolRule]:
    return [ToolRule(pattern, allows=False) for pattern in patterns]


def allowed_tools_from(
    rules: Iterable[ToolRule], prefix: str, notes: list[str], alphabet: str | None = USUAL_ALPHABET
) -> AllowedTools:
    """Translate the rules for the tools whose names start with `prefix`. The last match decides.

    Without an `alphabet`, the rules spell the tools as the server does.
    """
    by_default = True
    exceptions: list[str] = []
    ineffective: list[str] = []
    for rule in rules:
        rests = _remainders(prefix, rule.pattern)
        if any(not rest.strip("*") for rest in rests):
            by_default, exceptions, ineffective = rule.allows, [], []
        elif rule.allows == by_default:
            exceptions = [each for each in exceptions if not _covers(rule, prefix + each)]
            patterns = [ToolRule(each, allows=False) for each in exceptions if _is_wild(each)]
            if any(pattern.matches(rest) for pattern in patterns for rest in rests):
                ineffective.append(rule.pattern)
        elif rule.allows and any(map(_is_wild, rests)):
            ineffective.append(rule.pattern)
        else:
            exceptions += rests
    notes += [f"the tools that only `{pattern}` allows stay denied" for pattern in ineffective]
    if not by_default:
        return AllowedTools(ToolPolicy("allow", exceptions))
    names = [each for each in exceptions if not _is_wild(each)]
    globs = (glob for each in exceptions for glob in _globs(each, alphabet))
    return AllowedTools(ToolPolicy("deny", names), tuple(globs))


def strictest(limits: Sequence[AllowedTools]) -> AllowedTools:
    policies = [each.policy for each in limits]
    globs = tuple(dict.fromkeys(glob for each in limits for glob in each.denied_globs))
    named = list(dict.fromkeys(tool for each in policies for tool in each.tools))
    if all(each.mode != "allow" for each in policies):
        return AllowedTools(ToolPolicy("deny" if named else "all", named), globs)
    allowed = [
        tool
        for tool in named
        if all(policy.allows(each, tool) for each in policies) and not matches_any(tool, globs)
    ]
    return AllowedTools(ToolPolicy("allow", allowed))


def _is_wild(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern


def _covers(rule: ToolRule, pattern: str) -> bool:
    """Whether the rule matches all that `pattern` does. Its `?` cannot stand for a `*`."""
    is_comparable = "?" not in rule.pattern or "*" not in pattern
    return rule.pattern == pattern or (is_comparable and rule.matches(pattern))


def _remainders(prefix: str, pattern: str) -> list[str]:
    """List what may remain of the pattern after it has matched the prefix."""
    rests = {re.sub(r"\*+", "*", pattern)}
    for character in prefix:
        starred = {rest for rest in rests if rest.startswith("*")}
        heads = (rest.removeprefix("*") for rest in rests)
        rests = starred | {head[1:] for head in heads if head[:1] in (character, "?")}
    return sorted(filter(None, rests))


def _globs(pattern: str, alphabet: str | None) -> Iterator[str]:
    """The globs for a denied pattern, and for the names in which a `_` was another character.

    A plain name is left to the policy and matches no glob, so that `paddock allow` can undo it.
    """
    glob = _UNFIT_FOR_GLOBS.sub("?", pattern)
    if _is_wild(pattern):
        yield glob
    for index in (found.start() for found in re.finditer("_", glob) if alphabet):
        before, after = (part.replace("_", "?") for part in (glob[:index], glob[index + 1 :]))
        yield f"{before}[!{alphabet}]{after}"
