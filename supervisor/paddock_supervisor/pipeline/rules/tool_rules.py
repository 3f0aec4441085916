"""The combined effect of the rules that apply to a call."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Final, NamedTuple

import trio
from msgspec import Raw

from paddock_protocol.calls import Mark
from paddock_protocol.errors import ArgumentsDenied, RateLimited, ToolDenied
from paddock_protocol.remedies import Remedy
from paddock_protocol.rules import Rule
from paddock_supervisor.pipeline.approvals import Grounds
from paddock_supervisor.pipeline.rules.arguments import (
    CHECK_SECONDS,
    ArgumentChecker,
    ArgumentViolation,
    CannotCheck,
    PathsToCheck,
)
from paddock_supervisor.pipeline.rules.paths import PathChecks
from paddock_supervisor.pipeline.rules.worker import CheckWorker
from paddock_supervisor.state.rates import RateWindow

_SMALL_RATE_CALLS: Final = 1000
_LONGEST_REASON: Final = 2000


class CompiledRule(NamedTuple):
    """`fault` is why the rule cannot be enforced, and `mark` is the call that put it in force."""

    number: int
    rule: Rule
    name: str
    is_own: bool
    validator: Any
    window: RateWindow | None
    fault: str | None
    mark: Mark | None = None

    @property
    def denies(self) -> bool:
        return self.rule.deny or bool(self.fault)

    @property
    def title(self) -> str:
        return f"{self.name} (in force after {self.mark.in_words()})" if self.mark else self.name


class ToolRules:
    def __init__(self, applying: Sequence[CompiledRule], server_name: str) -> None:
        self._server_name = server_name
        self._by_number = {each.number: each for each in applying}
        self._asking = [each for each in applying if each.rule.ask]
        self.rules = rules = [(each.number, each.rule) for each in applying]
        self.denied_by = next((each for each in applying if each.denies), None)
        self.records = any(rule.record for _, rule in rules)
        self.timeout = min((r.timeout_seconds for _, r in rules if r.timeout_seconds), default=None)
        self.windows = {each.window: each for each in applying if each.window}
        self.has_small_rate = any(each.rate.calls <= _SMALL_RATE_CALLS for each in self.windows)
        self.reads_arguments = any(
            rule.arguments is not None or rule.paths or rule.ask or rule.record for _, rule in rules
        )

    def denial(self, tool: str) -> ToolDenied:
        rule = self.denied_by
        assert rule is not None
        cause = f"tool {tool!r:.130} is denied by {rule.title}"
        if not rule.fault:
            return ToolDenied(cause)
        remedy = Remedy("replace_rule", self._server_name, (str(rule.number),))
        cause = f"{cause}, which cannot be enforced ({rule.fault})"
        return ToolDenied(cause, remedy if rule.is_own else None)

    def check_quickly(self, arguments: bytes) -> list[PathsToCheck] | None:
        """Returns the paths that are left to check, or None if the call needs the full `check`."""
        if self._asking or not self._checker.is_quick(arguments):
            return None
        try:
            findings = self._checker.check(arguments)
        except CannotCheck as error:
            raise ArgumentsDenied(str(error)) from None
        if findings.violations and self._refuse_or_ask(findings.violations):
            return None
        return findings.paths

    async def check(self, arguments: Raw, worker: CheckWorker, paths: PathChecks) -> Grounds | None:
        """Refuses the call, or returns why it needs approval, if it does."""
        try:
            if self._checker.is_quick(bytes(arguments)):
                findings = self._checker.check(bytes(arguments))
            else:  # No copy is kept while the call waits, since the budget does not count one.
                findings = await worker.check(self.rules, memoryview(arguments))
            outside = await paths.check_alone(findings.paths) if findings.paths else []
        except trio.TooSlowError:
            message = f"the arguments could not be judged within {CHECK_SECONDS} s"
            raise ArgumentsDenied(message) from None
        except CannotCheck as error:
            raise ArgumentsDenied(str(error)) from None
        return self._refuse_or_ask(findings.violations + outside)

    def require_room(self) -> None:
        """Refuses a call that one of the rates has no room for."""
        for window in self.windows:
            if window.total >= window.rate.calls and window.wait(now := trio.current_time()):
                fullest = max(self.windows, key=lambda each: each.wait(now))
                rate, wait = fullest.rate, fullest.wait(now)
                raise RateLimited(
                    f"{self.windows[fullest].title} allows {rate.calls} calls in "
                    f"{rate.seconds:g} s; the next may come in {math.ceil(wait)} s",
                    retry_after_ms=math.ceil(wait * 1000),
                )

    @cached_property
    def _checker(self) -> ArgumentChecker:
        validators = {number: each.validator for number, each in self._by_number.items()}
        return ArgumentChecker(self.rules, validators)

    def _refuse_or_ask(self, violations: list[ArgumentViolation]) -> Grounds | None:
        """Raises if any of the broken rules denies the call."""
        reasons, asking = [], []
        for violation in violations:
            broken = self._by_number[violation.rule]
            reasons.append(f"the call breaks {broken.title}: {violation.problem}")
            if broken.rule.otherwise != "ask":
                raise ArgumentsDenied(reasons[-1])
            asking.append(broken)
        reasons += [f"{each.title} asks for approval" for each in self._asking]
        if not (asking := asking + self._asking):
            return None
        return Grounds(
            "; ".join(reasons)[:_LONGEST_REASON],
            [each.rule for each in asking],
            [rule for _, rule in self.rules],
            list(dict.fromkeys(each.mark for each in asking if each.mark)),
        )
