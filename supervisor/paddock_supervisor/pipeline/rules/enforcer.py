"""Takes each call of a server through its rules.

Theory of operation. Which rules apply to a call can change while it is under way: the rules are
edited, another call sets a mark, or the server's listing tells what the tool does. So a call's
`Ruling` notes the rules that it passed. If others apply just before the send, it is judged again.

A tool's annotations are taken from the connection that will carry the call. A rule with `when`
therefore applies only from the first look before the send, and no operator is asked until then.
With pins, a tool whose annotations differ from the approved ones has been refused by that time.

Two calls that a harness sends at once go to their servers in any order, since a server may have to
start first. So a call waits for any earlier one that is about to put a rule on it in force.

Most calls pass at once, or after a wait in which a batch finds their paths to be inside. Any other
is checked by itself, in a task. It is checked once more after an approval, since the rules and the
links in its paths have had time to change. A call that has been held for approval waits for the
decision even if the rule that asked is removed, so that rewriting a rule lets nothing through.

Rates count the calls that were sent. So a call is counted as it goes out, and is refunded if it
never reaches the server. A rate that is used up also refuses a call as it arrives, so that no
process is started and no operator is asked in vain. Under a small rate, where every call matters, a
call is sent only once its count is in the file, so that not even a kill makes room for another.
"""

from collections import defaultdict
from functools import partial
from typing import Final, TypeAlias

import trio
from msgspec import Raw, Struct

from paddock_protocol import policy, rawjson
from paddock_protocol.errors import ArgumentsDenied, Refusal
from paddock_protocol.rules import Effect, Trial, TrialVerdict
from paddock_supervisor.base.redaction import Redactor
from paddock_supervisor.pipeline.approvals import Grounds
from paddock_supervisor.pipeline.call_record import CallRecord
from paddock_supervisor.pipeline.calls import CallTable
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Attempt
from paddock_supervisor.pipeline.rules.compiled import CompiledRules
from paddock_supervisor.pipeline.rules.excerpts import excerpt
from paddock_supervisor.pipeline.rules.paths import PathChecks, surely_pass
from paddock_supervisor.pipeline.rules.tool_rules import ToolRules
from paddock_supervisor.pipeline.rules.worker import CheckWorker
from paddock_supervisor.pipeline.waiting import Wait
from paddock_supervisor.state.rates import counted_as
from paddock_supervisor.state.stored import StoredServer

# A check of the arguments holds for one set of rules, either before or after an approval.
_Stage: TypeAlias = tuple[ToolRules, bool]

_NULL: Final = rawjson.raw(None)
_USUAL_PARAMS: Final = frozenset({"name", "arguments", "_meta"})


class _Charge(Struct, gc=False):
    """How a call was counted, so that it can be refunded."""

    time: float
    effect: Effect | None
    version: int
    rules: ToolRules


class Ruling(Struct, gc=False):
    """How far one call has been judged. `passed` are the rules that last let it pass."""

    batched: _Stage | None = None
    checked: _Stage | None = None
    effect: Effect | None = None
    grounds: Grounds | None = None
    asked: bool = False
    passed: ToolRules | None = None
    charge: _Charge | None = None
    awaits_flush: bool = False


class RuleEnforcer:
    def __init__(self, stored: StoredServer, calls: CallTable, redactor: Redactor) -> None:
        self._stored = stored
        self._calls = calls
        self._redactor = redactor
        self._rulings: defaultdict[CallRecord, Ruling] = defaultdict(Ruling)
        self._compiled = CompiledRules(stored)
        self._paths = PathChecks()
        self._worker = CheckWorker(calls.spawn)

    def current(self) -> CompiledRules:
        if self._compiled.version != self._stored.record.rules_version:
            self._compiled = CompiledRules(self._stored)
        return self._compiled

    def admit(self, exchange: Exchange) -> Wait | None:
        call = exchange.record
        ruling, tool = self._rulings[call], call.tool or ""
        rules, needs_effect, _ = self.current().match(tool, ruling.effect, call.id)
        if rules.records and call.arguments is None:  # A call that is refused is recorded too.
            call.arguments = excerpt(exchange.request.params.get("arguments"), self._redactor)
        if rules.denied_by:
            raise rules.denial(tool)
        if ruling.checked != (stage := (rules, call.approved)):
            ruling.grounds = ruling.checked = None
            if rules.reads_arguments and (wait := self._check(exchange, rules, ruling, stage)):
                return wait
        # A held call is not refused for a rate, since there may be room once it is approved.
        if ruling.asked and not call.approved:
            return self._hold(exchange, ruling)
        if rules.windows and ruling.charge is None:
            rules.require_room()
        if (grounds := ruling.grounds) and not call.approved:
            if needs_effect:
                return None
            if not self._calls.approvals.is_allowed_for_session(exchange, grounds):
                return self._hold(exchange, ruling)
        ruling.passed = rules
        return None

    def before_send(self, exchange: Exchange, attempt: Attempt) -> Wait | None:
        call, compiled = exchange.record, self.current()
        ruling, tool = self._rulings[call], call.tool or ""
        if compiled.reads_annotations:
            ruling.effect = _effect_in(attempt, tool)
        rules, _, awaited = compiled.match(tool, ruling.effect, call.id)
        if ruling.charge:
            if not call.sent and (ruling.passed is not rules or not ruling.awaits_flush):
                self._refund(call, ruling.charge)
                ruling.charge = None
            ruling.awaits_flush = False
        if ruling.passed is not rules:
            ruling.passed = None
            if not call.sent:  # If it was taken back, its time has not begun.
                self._calls.lift_limit(call)
            if wait := self.admit(exchange):
                return wait
        marks = self._stored.marks
        if awaited and marks.expected and marks.expects(awaited, call.started):
            return Wait(partial(marks.wait_while_expecting, awaited, call.started))
        if rules.windows and ruling.charge is None:
            rules.require_room()
            now, sent = trio.current_time(), self._stored.sent_calls
            ruling.charge = _Charge(now, ruling.effect, compiled.version, rules)
            for window in rules.windows:
                window.add(now)
            sent.add(counted_as(tool, ruling.effect), now)
            if rules.has_small_rate and sent.files.is_working:
                ruling.awaits_flush = True
                return Wait(sent.files.flush)
        if rules.timeout:
            self._calls.limit(call, rules.timeout)
        return None

    def ended(self, call: CallRecord) -> None:
        ruling = self._rulings.pop(call, None)
        if not call.sent and ruling and ruling.charge:
            self._refund(call, ruling.charge)

    async def try_out(self, trial: Trial, effect: Effect) -> TrialVerdict:
        """Judges a call without making it or counting it."""
        record, rules = self._stored.record, self.current().match(trial.tool, effect).rules
        numbers, grounds = [number for number, _ in rules.rules], None
        try:
            if not policy.allows(record.spec.tool_policy, trial.tool):
                raise policy.denial(trial.tool, record.spec.name)
            if rules.denied_by:
                raise rules.denial(trial.tool)
            if rules.reads_arguments:
                arguments = rawjson.raw(trial.arguments or {})
                grounds = await rules.check(arguments, self._worker, self._paths)
            rules.require_room()
        except Refusal as refusal:
            return TrialVerdict("deny", numbers, refusal.reason, refusal.message)
        if grounds:
            return TrialVerdict("ask", numbers, message=grounds.reason)
        return TrialVerdict("allow", numbers)

    def _refund(self, call: CallRecord, charge: _Charge) -> None:
        tool, rules = call.tool or "", charge.rules
        if (compiled := self.current()).version != charge.version:
            rules = compiled.match(tool, charge.effect or "destructive", call.id).rules
        for window in rules.windows:
            if charge.time > trio.current_time() - window.rate.seconds:
                window.remove(charge.time)
        self._stored.sent_calls.remove(counted_as(tool, charge.effect), charge.time)

    def _check(
        self, exchange: Exchange, rules: ToolRules, ruling: Ruling, stage: _Stage
    ) -> Wait | None:
        """Checks the arguments in the cheapest way that has not been tried at this stage."""
        arguments = _arguments_of(exchange)
        paths = None if ruling.batched == stage else rules.check_quickly(bytes(arguments))
        if paths is None:
            return Wait(partial(self._check_alone, arguments, rules, ruling, stage))
        if surely_pass(paths):
            return None
        ruling.batched = stage
        return self._paths.check_in_batch(paths, partial(setattr, ruling, "checked", stage))

    async def _check_alone(
        self, arguments: Raw, rules: ToolRules, ruling: Ruling, stage: _Stage
    ) -> None:
        ruling.grounds = await rules.check(arguments, self._worker, self._paths)
        ruling.checked = stage

    def _hold(self, exchange: Exchange, ruling: Ruling) -> Wait:
        approvals = self._calls.approvals
        if ruling.grounds and not ruling.asked:
            approvals.ask(exchange, ruling.grounds)
            self._calls.lift_limit(exchange.record)
            self._stored.marks.stop_expecting(exchange.record)
            ruling.asked = True
        elif ruling.grounds:
            approvals.held[exchange.record].grounds = ruling.grounds
        return approvals.wait_for_news(exchange)


def _effect_in(attempt: Attempt, name: str) -> Effect:
    """A tool counts as destructive if it is not listed, or is listed twice with other effects."""
    first, *others = (attempt.listing and attempt.listing.by_name.get(name)) or (None,)
    if first is None or (others and any(each.effect != first.effect for each in others)):
        return "destructive"
    return first.effect


def _arguments_of(exchange: Exchange) -> Raw:
    params = exchange.request.params
    if not _USUAL_PARAMS.issuperset(params):
        for key in params:
            if key != "arguments" and policy.skeleton(key) == "arguments":
                raise ArgumentsDenied(f"the key {key!r:.80} of params could be read as `arguments`")
    arguments = params.get("arguments", _NULL)
    return rawjson.EMPTY_OBJECT if arguments == _NULL else arguments
