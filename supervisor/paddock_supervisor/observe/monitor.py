"""What is seen of one server across its revisions: events, counts, its log and its last failure."""

from paddock_protocol.errors import Refusal
from paddock_supervisor.base.redaction import Redactor
from paddock_supervisor.observe.denials import Denials
from paddock_supervisor.observe.events import AuditTrail
from paddock_supervisor.observe.metrics import ServerMetrics
from paddock_supervisor.observe.secrets import ServerSecrets
from paddock_supervisor.observe.server_log import STDERR_FOLLOWS, ServerLog
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.state.stored import StoredServer


class Monitor:
    """`failure` stands until the server next works, and `last_error` until its next revision."""

    def __init__(self, stored: StoredServer, audit: AuditTrail, redactor: Redactor) -> None:
        self._stored = stored
        self._audit = audit
        self.secrets = ServerSecrets(stored.record, redactor)
        self._redactor = self.secrets.redactor
        self._muted = False
        self.log = ServerLog(self._redactor)
        self.denials = Denials(lambda: stored.record.spec.name, self.report, self.log.note)
        self.metrics = ServerMetrics()
        self.failure: Refusal | None = None
        self.last_error: str | None = None

    def report(self, event_type: str, message: str, record: ServerRecord | None = None) -> None:
        """`record` is for what happens at an earlier revision."""
        if not self._muted:
            message = self._redactor.text(message)
            self._audit.record(event_type, message, record or self._stored.record)

    def report_call(
        self, event_type: str, record: ServerRecord, tool: str | None, outcome: str, seconds: float
    ) -> None:
        if not self._muted:
            self._audit.record_call(event_type, record, tool, outcome, seconds)

    def note_failure(self, failure: Refusal) -> None:
        message = self._redactor.text(failure.message)
        if self.failure is None or message != self.last_error:
            self.log.note(message.partition(STDERR_FOLLOWS)[0])
        self.failure, self.last_error = failure.anew(), message

    def clear_failure(self) -> None:
        self.failure = None

    def begin_revision(self) -> None:
        self.failure = self.last_error = None

    def mute(self) -> None:
        """After a fork, the parent's server winds down outside the child's audit trail."""
        self._muted = True
