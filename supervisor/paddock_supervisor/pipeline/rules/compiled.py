"""One version of a server's rules, compiled, and which of them apply to a call."""

import fnmatch
import math
import re
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Final, NamedTuple, get_args

import trio

from paddock_protocol.calls import Mark
from paddock_protocol.errors import ToolDenied
from paddock_protocol.rules import LONGEST_TOOL_NAME, EarlierCall, Effect, Rule
from paddock_protocol.shapes import now
from paddock_supervisor.pipeline.rules.arguments import compile_schema
from paddock_supervisor.pipeline.rules.tool_rules import CompiledRule, ToolRules
from paddock_supervisor.state.rates import RateWindow
from paddock_supervisor.state.stored import StoredServer
from paddock_supervisor.transports.traits import traits_of
from paddock_supervisor.upstream.listing import Tool

_REMEMBERED: Final = 1024


class RuleMatch(NamedTuple):
    """The rules that apply to a call now, and what could make more of them apply.

    `needs_effect` is true if that depends on the tool's annotations. `awaited` are the calls that
    would put further rules in force.
    """

    rules: ToolRules
    needs_effect: bool
    awaited: tuple[EarlierCall, ...]


class CompiledRules:
    """Rules are identified by their numbers, which begin at 1.

    `unenforceable` has the cause for each rule that cannot be enforced, and so denies its tools. A
    change that adds such a rule is refused, but an earlier release or a mirror may have stored one.
    """

    def __init__(self, stored: StoredServer) -> None:
        self.version = stored.record.rules_version
        self._stored = stored
        self._marks = stored.marks
        self._marks_version = stored.marks.version
        self._rules = [self._compile(number, rule) for number, rule in enumerate(stored.rules, 1)]
        self.unenforceable = {each.number: each.fault for each in self._rules if each.fault}
        self.reads_annotations = any(rule.when for rule in stored.rules)
        self._cached_match = lru_cache(maxsize=_REMEMBERED)(self._match)
        self._combined = lru_cache(maxsize=_REMEMBERED)(self._combine)

    def hides(self, tool: Tool) -> bool:
        """This is cheaper than `match`, as it must be for a listing of thousands of tools.

        A rule with `after` hides nothing, so that the agent is told why it may no longer call.
        """
        effect = tool.effect if self.reads_annotations else "destructive"
        return len(tool.name) > LONGEST_TOOL_NAME or bool(self._hidden[effect].match(tool.name))

    def match(self, tool: str, effect: Effect | None, call_id: str | None = None) -> RuleMatch:
        """While the `effect` is not known, no rule with `when` applies.

        As long as the same rules apply, the result has the same `ToolRules`. The `call_id` keeps a
        call from being bound by the mark that it has set itself.
        """
        if self._marks_version != self._marks.version:
            self._marks_version = self._marks.version
            self._cached_match.cache_clear()
        if len(tool) > LONGEST_TOOL_NAME:
            if self._rules:
                raise ToolDenied(
                    f"rules cannot judge a name of over {LONGEST_TOOL_NAME} characters"
                )
            tool = ""
        return self._cached_match(tool, effect, call_id)

    @cached_property
    def _hidden(self) -> dict[Effect, re.Pattern[str]]:
        hiding = [each.rule for each in self._rules if each.denies and not each.rule.after]
        return {
            effect: _any_of(glob for rule in hiding if rule.covers(effect) for glob in rule.tools)
            for effect in get_args(Effect)
        }

    def _match(self, tool: str, effect: Effect | None, call_id: str | None) -> RuleMatch:
        named = [each for each in self._rules if each.rule.matches(tool)]
        applying: list[tuple[int, Mark | None]] = []
        awaited: list[EarlierCall] = []
        for each in named:
            if each.rule.covers(effect or "reads"):
                after = each.rule.after or ()
                mark = self._marks.first(after, but=call_id) if after else None
                if after and not mark:
                    awaited += after
                else:
                    applying.append((each.number, mark))
        needs_effect = effect is None and any(each.rule.when for each in named)
        return RuleMatch(self._combined(tuple(applying)), needs_effect, tuple(awaited))

    def _combine(self, applying: tuple[tuple[int, Mark | None], ...]) -> ToolRules:
        rules = [self._rules[number - 1]._replace(mark=mark) for number, mark in applying]
        return ToolRules(rules, self._stored.record.spec.name)

    def _compile(self, number: int, rule: Rule) -> CompiledRule:
        record, validator, fault = self._stored.record, None, None
        if rule.paths and not traits_of(record.spec).runs_process:
            fault = "it limits paths, and a remote server has other files"
        if rule.arguments is not None:
            try:
                validator = compile_schema(rule.arguments)
            except ValueError as error:
                fault = f"its schema: {error}"
        in_baseline = number - len(record.rules)
        own_name = f"rule {number} of server {record.spec.name}"
        name = f"rule {in_baseline} of the baseline" if in_baseline > 0 else own_name
        return CompiledRule(
            number, rule, name, in_baseline <= 0, validator, self._window(rule), fault
        )

    def _window(self, rule: Rule) -> RateWindow | None:
        """Of the calls that any rate has counted, it begins with those that this rule covers."""
        if not rule.rate:
            return None
        slices = self._stored.sent_calls.slices_of(rule.matches, rule.covers)
        if rule.after:
            mark = self._marks.first(rule.after)
            since = trio.current_time() - (now() - mark.since).total_seconds() if mark else math.inf
            slices = [each for each in slices if each.end >= since]
        return RateWindow(rule.rate, slices)


def _any_of(globs: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")
