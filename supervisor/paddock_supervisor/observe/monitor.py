"""Observes one server across its revisions: its events, counts, log and last failure."""

from typing import Any, Final, Protocol

from msgspec.structs import replace

from paddock_protocol.callers import Caller
from paddock_protocol.errors import Refusal
from paddock_protocol.remedies import Remedy, explain
from paddock_protocol.shapes import now
from paddock_protocol.status import Event
from paddock_supervisor.base.redaction import Redactor
from paddock_supervisor.observe.denials import Denials
from paddock_supervisor.observe.events import AuditTrail
from paddock_supervisor.observe.metrics import ServerMetrics
from paddock_supervisor.observe.secrets import ServerSecrets
from paddock_supervisor.observe.server_log import STDERR_FOLLOWS, ServerLog
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.state.stored import StoredServer

_LONGEST_NAME: Final = 128
_LONGEST_REASON: Final = 1000
_LONGEST_CAUSE: Final = 2000
_LONGEST_SEARCHED: Final = 64 * 1024


class AuditedCall(Protocol):
    """What an event needs to know of a call. Only `arguments` are redacted already."""

    id: str | None
    tool: str | None
    caller: Caller | None
    runs: list[str] | None
    outcome: str
    why: str | None
    arguments: dict[str, Any] | None


class Monitor:
    """`failure` is the server's current failure, and is cleared when the server works again.

    `last_failure` is a redacted copy, which is kept until the server's next revision.
    """

    def __init__(self, stored: StoredServer, audit: AuditTrail, redactor: Redactor) -> None:
        self._stored = stored
        self.audit = audit
        self.secrets = ServerSecrets(stored.record, redactor)
        self._redactor = self.secrets.redactor
        self._muted = False
        self._last_caller: tuple[Caller | None, Caller | None] = None, None
        self.log = ServerLog(self._redactor)
        self.denials = Denials(
            lambda: stored.record.spec.name,
            self.report,
            self.log.note,
        )
        self.metrics = ServerMetrics()
        self.failure: Refusal | None = None
        self.last_failure: Refusal | None = None

    def report(
        self,
        event_type: str,
        cause: str,
        record: ServerRecord | None = None,
        *,
        remedy: Remedy | None = None,
    ) -> None:
        """Give `record` if the event belongs to an earlier revision than the current one."""
        if not self._muted:
            cause = self._redactor.text(cause)[:_LONGEST_CAUSE]
            remedy = remedy and replace(
                remedy, values=tuple(map(self._redactor.text, remedy.values))
            )
            message, record = explain(cause, remedy, "api"), record or self._stored.record
            self.audit.record(event_type, message, record, cause=remedy and cause, remedy=remedy)

    def report_call(
        self, event_type: str, record: ServerRecord, call: AuditedCall, seconds: float | None = None
    ) -> None:
        """Without `seconds`, the call is still running and has no outcome."""
        if self._muted:
            return
        audit, runs = self.audit, call.runs
        if audit.runs is not runs:  # A call belongs to the Runs held at its start or its end.
            runs = sorted({*(runs or ()), *(audit.runs or ())}) or None
        audit.add_call(
            Event(
                audit.last_seq + 1,
                now(),
                event_type,
                record.id,
                record.spec.name,
                record.revision,
                self.redact(call.tool),
                None if seconds is None else call.outcome,
                None if seconds is None else int(seconds * 1e6) / 1000,
                self.redact(call.why, _LONGEST_REASON) if call.why else None,
                None,
                call.id,
                self.redact_caller(call.caller),
                runs,
                call.arguments,
                environment_id=audit.environment_id,
            )
        )

    def report_decision(self, event_type: str, call: AuditedCall, message: str | None) -> None:
        """Record that a call waits for an operator's decision, or what the operator did."""
        if not self._muted:
            self.audit.record(
                event_type,
                self.redact(message, _LONGEST_REASON),
                self._stored.record,
                tool=self.redact(call.tool),
                call_id=call.id,
                caller=self.redact_caller(call.caller),
                runs=self.audit.runs,
            )

    def redact(self, text: str | None, length: int = _LONGEST_NAME) -> str | None:
        """Redacts and shortens a text that came from a harness or a server."""
        return text and self._redactor.text(text[:_LONGEST_SEARCHED])[:length]

    def redact_caller(self, caller: Caller | None) -> Caller | None:
        """The last result is kept, since most calls come from the same session as the last."""
        if caller is not self._last_caller[0]:
            redacted = caller and replace(
                caller, client=self.redact(caller.client), project=self.redact(caller.project)
            )
            self._last_caller = caller, redacted
        return self._last_caller[1]

    def note_failure(self, failure: Refusal) -> None:
        masked = type(failure)(self._redactor.text(failure.cause), failure.remedy)
        if not (self.failure and self.last_failure and self.last_failure.cause == masked.cause):
            self.log.note(masked.cause.partition(STDERR_FOLLOWS)[0])
        self.failure, self.last_failure = failure.copy(), masked

    def clear_failure(self) -> None:
        self.failure = None

    def begin_revision(self) -> None:
        self.failure = self.last_failure = None

    def mute(self) -> None:
        """Stops all events, so that a fork does not record the end of its parent's server."""
        self._muted = True
