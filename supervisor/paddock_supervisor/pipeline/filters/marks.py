"""Leaves a mark when a tool is first called, for the rules that apply only after such a call.

The mark is set before the call is sent, so nothing that the call brings back can precede it. From
its admission until then, the call is expected: see `pipeline/rules/enforcer.py`.
"""

import logging
from typing import Final

from paddock_protocol.errors import Unavailable
from paddock_protocol.remedies import Remedy
from paddock_supervisor.base.tasks import StartSoon
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.pipeline.call_record import CallRecord
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Attempt, Filter
from paddock_supervisor.pipeline.waiting import Wait
from paddock_supervisor.state.marks import ExpectedCall
from paddock_supervisor.state.stored import StoredServer

_log: Final = logging.getLogger("paddock")


class Marking(Filter):
    def __init__(self, stored: StoredServer, monitor: Monitor, spawn: StartSoon) -> None:
        self._server_name = stored.record.spec.name
        self._marks = stored.marks
        self._monitor = monitor
        self._spawn = spawn

    def admit(self, exchange: Exchange) -> None:
        call = exchange.record
        if call.tool and (self._server_name, call.tool) not in self._marks.stored:
            self._marks.expected[call] = ExpectedCall(self._server_name, call.tool, call.started)

    def before_send(self, exchange: Exchange, attempt: Attempt) -> Wait | None:
        call, marks, server = exchange.record, self._marks, self._server_name
        if marks.expected:
            marks.stop_expecting(call)
        if not call.tool or (server, call.tool) in marks.stored:
            return None
        if not (mark := marks.find(server, call.tool)):
            caller = self._monitor.redact_caller(call.caller)
            mark = marks.add(server, call.tool, call.identify(), caller)
            self._spawn(self._try_to_store)
        must_wait = (server, mark.tool) not in marks.stored and marks.is_named(mark)
        return Wait(self._store) if must_wait else None

    def ended(self, call: CallRecord) -> None:
        if self._marks.expected:
            self._marks.stop_expecting(call)

    async def _store(self) -> None:
        try:
            await self._marks.store()
        except OSError as error:
            cause = f"a rule must remember this call, and that cannot be stored: {error.strerror}"
            raise Unavailable(cause, Remedy("read_daemon_log")) from None

    async def _try_to_store(self) -> None:
        try:
            await self._marks.store()
        except OSError as error:
            _log.warning("a call's mark is only in memory for now: %s", error)
