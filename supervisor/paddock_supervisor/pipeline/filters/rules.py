"""Applies a server's rules. They change without a new revision, so each step reads them anew.

The rule engine is loaded only for a server that has rules.
"""

from typing import TYPE_CHECKING

from paddock_protocol.rules import Effect, Trial, TrialVerdict
from paddock_supervisor.base.redaction import Redactor
from paddock_supervisor.pipeline.call_record import CallRecord
from paddock_supervisor.pipeline.calls import CallTable
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Attempt, Filter, Verdict
from paddock_supervisor.pipeline.waiting import Wait
from paddock_supervisor.state.stored import StoredServer
from paddock_supervisor.upstream.connection import Connection
from paddock_supervisor.upstream.listing import Tool

if TYPE_CHECKING:
    from paddock_supervisor.pipeline.rules.enforcer import RuleEnforcer


class Rules(Filter):
    def __init__(self, stored: StoredServer, calls: CallTable, redactor: Redactor) -> None:
        self._stored = stored
        self._calls = calls
        self._redactor = redactor
        self._enforcer: RuleEnforcer | None = None

    def admit(self, exchange: Exchange) -> Wait | None:
        if exchange.record.tool is not None and (self._enforcer or self._stored.rules):
            return self._load().admit(exchange)
        return None

    def needs_listing(self, exchange: Exchange, connection: Connection) -> bool:
        return self.needs_effect(exchange.record.tool or "")

    def before_send(self, exchange: Exchange, attempt: Attempt) -> Wait | None:
        if exchange.record.tool is not None and (self._enforcer or self._stored.rules):
            return self._load().before_send(exchange, attempt)
        return None

    def judge_tool(self, tool: Tool) -> Verdict:
        denied = self._stored.rules and self._load().current().hides(tool)
        return "denied" if denied else "allowed"

    def ended(self, call: CallRecord) -> None:
        if self._enforcer:
            self._enforcer.ended(call)

    def needs_effect(self, tool: str) -> bool:
        """Whether the tool's annotations decide which rules apply to it."""
        return bool(self._stored.rules) and self._load().current().match(tool, None).needs_effect

    async def try_out(self, trial: Trial, effect: Effect) -> TrialVerdict:
        return await self._load().try_out(trial, effect)

    def unenforceable(self) -> dict[int, str]:
        """Returns the cause for each rule that cannot be enforced, by the rule's number."""
        return self._load().current().unenforceable if self._stored.rules else {}

    def _load(self) -> "RuleEnforcer":
        if self._enforcer is None:
            from paddock_supervisor.pipeline.rules.enforcer import RuleEnforcer

            self._enforcer = RuleEnforcer(self._stored, self._calls, self._redactor)
        return self._enforcer
