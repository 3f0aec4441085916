"""The calls of one server that wait for an operator's decision."""

import math
import weakref
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Final, NamedTuple

import trio

from paddock_protocol import eras, limits, rawjson
from paddock_protocol.calls import Decision, Mark
from paddock_protocol.errors import CallRejected, LimitExceeded, Refusal
from paddock_protocol.rule_schemas import is_within
from paddock_protocol.rules import Rule
from paddock_protocol.shapes import now
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.pipeline.call_record import CallRecord
from paddock_supervisor.pipeline.exchange import CallingSession, Exchange
from paddock_supervisor.pipeline.waiting import Wait

_MOST_HELD: Final = 256
_LARGEST_REQUEST: Final = limits.MIB
_MOST_VALUES: Final = 10_000
_DEEPEST: Final = 64
_PROGRESS_SECONDS: Final = 5


class Grounds(NamedTuple):
    """Why a call needs approval.

    `asking` are the rules that ask for it, and `applying` are all that apply to the call. `marks`
    are the calls that have put the asking rules in force.
    """

    reason: str
    asking: list[Rule]
    applying: list[Rule]
    marks: list[Mark]

    @property
    def seconds(self) -> float:
        return min(rule.ask_seconds or math.inf for rule in self.asking)


class HeldCall:
    def __init__(self, exchange: Exchange, grounds: Grounds) -> None:
        self.exchange = exchange
        self.grounds = grounds
        self.wake_up = trio.Event()
        self._held_at = trio.current_time()
        self._held_since = now()

    @property
    def deadline(self) -> float:
        return self._held_at + self.grounds.seconds

    @property
    def expires_at(self) -> datetime | None:
        seconds = self.grounds.seconds
        return None if seconds == math.inf else self._held_since + timedelta(seconds=seconds)


class Approvals:
    """A call leaves `held` in the same step in which it is decided or ends, so it is decided once.

    `why_unavailable` returns the refusal for a server that may not be called now, or else None.
    """

    def __init__(self, monitor: Monitor, why_unavailable: Callable[[], Refusal | None]) -> None:
        self._monitor = monitor
        self._why_unavailable = why_unavailable
        self.held: dict[CallRecord, HeldCall] = {}
        # For each tool that is allowed for the rest of a session, the rules that applied then.
        self._allowed = weakref.WeakKeyDictionary[CallingSession, dict[str | None, list[Rule]]]()

    def is_allowed_for_session(self, exchange: Exchange, grounds: Grounds) -> bool:
        """The operator has not waived a rule that came to apply only later, as by a mark."""
        tools = self._allowed.get(exchange.session, {}) if self._allowed else {}
        return all(rule in tools.get(exchange.tool, ()) for rule in grounds.asking)

    def ask(self, exchange: Exchange, grounds: Grounds) -> None:
        if refusal := self._why_unavailable():
            raise refusal.copy()
        if len(self.held) >= _MOST_HELD:
            raise LimitExceeded(f"{_MOST_HELD} calls to this server wait for approval already")
        if not _can_be_shown(exchange):
            raise LimitExceeded(
                "a call that needs approval is shown whole, so it may have at most 1 MiB, "
                f"{_MOST_VALUES} values and {_DEEPEST} levels"
            )
        exchange.record.identify()
        self.held[exchange.record] = HeldCall(exchange, grounds)
        self._report("approval.requested", exchange.record, grounds.reason)

    def wait_for_news(self, exchange: Exchange) -> Wait:
        """Wait until the call is approved or the rules change. Later calls may pass it."""
        held = self.held[exchange.record]
        held.wake_up = trio.Event()
        return Wait(partial(self._wait, held), keeps_place=False)

    def decide(self, call: CallRecord, decision: Decision) -> None:
        held = self.held.pop(call)
        if decision.for_:
            self._allow_for_session(held, decision.reason)
        elif decision.decision == "allow":
            self._allow(held, decision.reason)
        else:
            self._report("approval.denied", call, decision.reason)
            why = f": {decision.reason}" if decision.reason else ""
            held.exchange.finish(CallRejected(f"an operator rejected the call{why}"))

    def reconsider(self) -> None:
        """Have each held call judged again, because the rules or the marks have changed."""
        for held in self.held.values():
            held.wake_up.set()

    def ended(self, call: CallRecord) -> None:
        if self.held.pop(call, None):
            self._report("approval.withdrawn", call, f"the call ended as {call.outcome}")

    def _allow(self, held: HeldCall, message: str | None) -> None:
        held.exchange.record.approved = True
        self._report("approval.allowed", held.exchange.record, message)
        held.wake_up.set()

    def _allow_for_session(self, held: HeldCall, reason: str | None) -> None:
        """Also lets go the session's other calls of the tool that are held already."""
        tools = self._allowed.setdefault(held.exchange.session, {})
        rules = tools.setdefault(held.exchange.tool, [])
        rules += [rule for rule in held.grounds.applying if rule not in rules]
        message = "allowed for the rest of the session" + (f": {reason}" if reason else "")
        self._allow(held, message)
        for call, other in list(self.held.items()):
            is_same_session = other.exchange.session is held.exchange.session
            if is_same_session and self.is_allowed_for_session(other.exchange, other.grounds):
                self._allow(self.held.pop(call), message)

    async def _wait(self, held: HeldCall) -> None:
        with trio.move_on_at(held.deadline):
            await _report_progress_until(held.wake_up, held.exchange)
        call = held.exchange.record
        if trio.current_time() >= held.deadline and call in self.held:
            del self.held[call]
            cause = f"no operator approved {call.id} within {held.grounds.seconds:g} s"
            self._report("approval.expired", call, cause)
            raise CallRejected(f"{cause}: {held.grounds.reason}")

    def _report(self, event_type: str, call: CallRecord, message: str | None) -> None:
        self._monitor.metrics.calls_held = len(self.held)
        self._monitor.metrics.approvals[event_type.removeprefix("approval.")] += 1
        self._monitor.report_decision(event_type, call, message)


async def _report_progress_until(wake_up: trio.Event, exchange: Exchange) -> None:
    """Report progress, to keep the harness from timing out. `Progress` makes the 0 rise."""
    token, exchange.progress.may_restart = exchange.progress_token, True
    message = f"waiting for an operator's approval of {exchange.record.id}"
    report = {"progress": rawjson.raw(0), "message": rawjson.raw(message)}
    while not wake_up.is_set():
        if token:
            exchange.send_notification(eras.PROGRESS, {"progressToken": token, **report})
        with trio.move_on_after(_PROGRESS_SECONDS):
            await wake_up.wait()


def arguments_of(exchange: Exchange) -> Any:
    return rawjson.load(exchange.request.params.get("arguments", b"null")) or {}


def _can_be_shown(exchange: Exchange) -> bool:
    """A single call that is too large or too deep would make the list of approvals fail."""
    is_small = exchange.request.size <= _LARGEST_REQUEST
    return is_small and is_within(arguments_of(exchange), levels=_DEEPEST, values=_MOST_VALUES)
