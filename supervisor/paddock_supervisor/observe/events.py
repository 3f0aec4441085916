"""The audit trail. It lives in memory, and never holds a call's arguments or result."""

import logging
from typing import Final

from paddock_protocol.shapes import now
from paddock_protocol.status import Event
from paddock_supervisor.base.feed import Feed
from paddock_supervisor.base.redaction import Redactor
from paddock_supervisor.state.records import ServerRecord

_CAPACITY: Final = 5000
_LONGEST_TOOL_NAME: Final = 128
_LONGEST_MESSAGE: Final = 2000

_log: Final = logging.getLogger("paddock.events")


class AuditTrail:
    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self.feed = _new_feed()

    def record(self, event_type: str, message: str, server: ServerRecord | None = None) -> None:
        """Also goes to the daemon's log, where no flood of calls can push it out."""
        message = self._redactor.text(message)[:_LONGEST_MESSAGE]
        server_id, name = (server.id, server.spec.name) if server else (None, None)
        revision = server.revision if server else None
        seq = self.feed.last_seq + 1
        self.feed.add(Event(seq, now(), event_type, server_id, name, revision, message=message))
        _log.info(message, extra={"event": event_type, "server": name, "revision": revision})

    def record_call(
        self, event_type: str, server: ServerRecord, tool: str | None, outcome: str, seconds: float
    ) -> None:
        self.feed.add(
            Event(
                self.feed.last_seq + 1,
                now(),
                event_type,
                server.id,
                server.spec.name,
                server.revision,
                tool and self._redactor.text(tool)[:_LONGEST_TOOL_NAME],
                outcome,
                round(seconds * 1000, 3),
            )
        )

    def restart(self) -> None:
        """Forget everything, and end the streams of those who follow."""
        self.feed.close()
        self.feed = _new_feed()


def _new_feed() -> Feed[Event]:
    return Feed(_CAPACITY, lambda seq, count: Event(seq, now(), "missed", missed=count))
