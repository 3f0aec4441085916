"""The audit trail: it numbers events, and writes them without making any call wait.

Theory of operation. Recording an event only puts it in a list. One task hands those lists to a
thread, a few times a second, or at once if a reader is waiting. Readers see an event only after its
write has been attempted. So a kill never loses a `seq` that a reader has seen, and the next daemon
can continue the numbering from the files. That daemon adds a mark for the events that may be lost.

A change is stored in the database together with a draft of its event, which the next daemon adds
to the trail if this one died in between.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Final, NamedTuple, TypeVar

import trio
from msgspec.structs import replace

from paddock_protocol import limits
from paddock_protocol.shapes import now
from paddock_protocol.status import Event
from paddock_supervisor.base.redaction import Redactor
from paddock_supervisor.observe.authors import current_author
from paddock_supervisor.observe.event_files import AuditLog, EventFile, seq_of
from paddock_supervisor.observe.event_store import EventStore, is_call_event, is_change
from paddock_supervisor.state.records import ServerRecord

T = TypeVar("T")

_BATCH_SECONDS: Final = 0.2
_RETRY_SECONDS: Final = 2.0
_FLUSH_SECONDS: Final = 5.0
_FULL_BATCH: Final = 2000
_MOST_PENDING: Final = 20_000
_LONGEST_MESSAGE: Final = 2000
_READING_THREADS: Final = 4
_INTERRUPTED: Final = "the daemon ended abruptly, so the events of its last second may be lost"

_log: Final = logging.getLogger("paddock.events")


class TrailOptions(NamedTuple):
    size: int = 32 * limits.MIB
    log_path: Path | None = None


class AuditTrail:
    """Call `open`, and then start `run` in a task.

    `runs` are the ids of the Runs that are held now. `readable_seq` is the number of the last event
    that readers may see. Once `is_stopping` is set, a follower ends after the last event.
    """

    store: EventStore

    def __init__(self, redactor: Redactor, options: TrailOptions | None = None) -> None:
        self.environment_id = ""
        self.runs: list[str] | None = None
        self.last_seq = 0
        self.readable_seq = 0
        self.is_stopping = False
        self._redactor = redactor
        self._options = options or TrailOptions()
        self._audit_log: AuditLog | None = None
        self._calls: list[Event] = []
        self._rest: list[Event] = []
        self._in_thread: list[Event] = []
        self._dropped = 0
        self._error: str | None = None
        self._polls: list[Callable[[], bool]] = []
        self._readers = trio.CapacityLimiter(_READING_THREADS)
        self._any_pending = trio.Event()
        self._write_now = trio.Event()
        self._written = trio.Event()

    @property
    def unwritten(self) -> int:
        return sum(len(each.unwritten) for each in self._files())

    @property
    def lost(self) -> int:
        return self._dropped + sum(each.lost for each in self._files())

    def open(self, directory: Path, environment_id: str, committed: Sequence[Event] = ()) -> None:
        """Blocks. `committed` are the drafts that the database has."""
        self._new_store = partial(EventStore, directory, size=self._options.size)
        self._audit_log = AuditLog(self._options.log_path) if self._options.log_path else None
        self.environment_id, self.store = environment_id, self._new_store(environment_id)
        self.last_seq = self.readable_seq = self.store.last_seq
        for draft in self.store.missing_from_files(committed):
            self.add(draft)
        if self.store.was_interrupted:
            self.add(Event(0, now(), "missed", message=_INTERRUPTED, missed=1))
        self._report_damage()

    def record(
        self, event_type: str, message: str | None, server: ServerRecord | None = None, **more: Any
    ) -> None:
        self.add(self.draft(event_type, message, server, **more))

    def draft(
        self, event_type: str, message: str | None, server: ServerRecord | None = None, **more: Any
    ) -> Event:
        """Makes an event without recording it. The fields in `more` are not redacted."""
        message = message and self._redactor.text(message)[:_LONGEST_MESSAGE]
        if server:
            more |= {
                "server_id": server.id,
                "server": server.spec.name,
                "revision": server.revision,
            }
        return Event(0, now(), event_type, message=message, by=current_author(), **more)

    def to_commit(self, drafts: Sequence[Event]) -> list[Event]:
        """Returns what the database must keep: the drafts, and the changes in no file yet."""
        waiting = (*self.store.changes.unwritten, *self._in_thread, *self._rest)
        earlier = {event.seq: event for event in waiting if is_change(event)}.values()
        numbered = [replace(draft, seq=seq) for seq, draft in enumerate(drafts, self.last_seq + 1)]
        return [*earlier, *numbered] if drafts else []

    def add(self, draft: Event) -> None:
        """Number and record an event, and write it to the daemon's log too."""
        event = replace(draft, seq=self.last_seq + 1, environment_id=self.environment_id)
        if is_call_event(event.type):
            self.add_call(event)
        else:
            self._queue(event, self._rest)
        if event.type == "approval.requested":  # Somebody may be waiting to decide it.
            self._write_now.set()
        labels = {"event": event.type, "server": event.server, "revision": event.revision}
        _log.info(event.message or event.type, extra=labels)

    def add_call(self, event: Event) -> None:
        """The fast path, for events of calls. The caller sets `seq` and `environment_id`."""
        self._queue(event, self._calls)

    def poll(self, record_due: Callable[[], bool]) -> None:
        """Calls `record_due` five times a second, just before a write, until it returns False."""
        self._polls.append(record_due)
        self._any_pending.set()

    async def read(self, reading: Callable[..., T], *arguments: object) -> T:
        """Runs `reading` in a thread. Only a few run at once, as each holds decoded segments."""
        outcome = await trio.to_thread.run_sync(reading, *arguments, limiter=self._readers)
        self._report_damage()
        return outcome

    async def flush(self) -> None:
        """Wait until all that has been recorded is written, unless the disk hangs."""
        store, wanted = self.store, self.last_seq
        with trio.move_on_after(_FLUSH_SECONDS):
            while self.readable_seq < wanted and self.store is store:
                self._write_now.set()
                await self._written.wait()

    async def wait_for_write(self) -> None:
        await self._written.wait()

    def end_streams(self) -> None:
        """A daemon that is stopping calls this after it has recorded its last event."""
        self.is_stopping = True
        self._any_pending.set()
        self._write_now.set()

    def reopen_log(self) -> None:
        if self._audit_log:
            self._audit_log.stale = True
            self._any_pending.set()

    def restart(self, environment_id: str) -> None:
        """Begins an empty trail after a fork, which ends the followers' streams. Blocks."""
        self.environment_id, self.store = environment_id, self._new_store(environment_id)
        self._calls, self._rest, self._in_thread = [], [], []
        self.last_seq = self._dropped = 0
        self._wake_readers(0)

    async def run(self) -> None:
        try:
            while True:
                if not self._polls:
                    with trio.move_on_after(_RETRY_SECONDS if self._error else float("inf")):
                        await self._any_pending.wait()
                with trio.move_on_after(_BATCH_SECONDS):
                    await self._write_now.wait()
                self._polls = [record_due for record_due in self._polls if record_due()]
                await self._write_pending()
        finally:
            await self._write_pending()
            self.store.mark_complete()
            if self._audit_log:
                self._audit_log.close()

    def _queue(self, event: Event, pending: list[Event]) -> None:
        self.last_seq += 1
        pending.append(event)
        if (count := len(pending)) == 1:
            self._any_pending.set()
        elif count == _FULL_BATCH:
            self._write_now.set()
        elif count > _MOST_PENDING:  # The disk hangs: drop the oldest events, except changes.
            kept = [each for each in pending[:_FULL_BATCH] if is_change(each)][1 - _FULL_BATCH :]
            pending[:_FULL_BATCH] = kept
            self._dropped += _FULL_BATCH - len(kept)

    async def _write_pending(self) -> None:
        self._any_pending, self._write_now = trio.Event(), trio.Event()
        store, calls, rest, seq = self.store, self._calls, self._rest, self.last_seq
        self._calls, self._rest, self._in_thread = [], [], rest
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(self._write, store, calls, rest)
        self._in_thread = []
        if store is self.store:
            self._wake_readers(seq)
            self._report_write_errors()
        else:
            self.store.remove_others()  # After a fork, this write recreated the parent's files.

    def _write(self, store: EventStore, calls: list[Event], rest: list[Event]) -> None:
        store.append(calls, rest)
        if self._audit_log:
            self._audit_log.append(sorted(calls + rest, key=seq_of))

    def _wake_readers(self, readable_seq: int) -> None:
        self.readable_seq = readable_seq
        self._written.set()
        self._written = trio.Event()

    def _report_write_errors(self) -> None:
        error = next((each.error for each in self._files() if each.error), None)
        if error and not self._error:
            self.record("audit.failed", f"cannot write {error}; the newest events wait in memory")
        elif self._error and not error:
            self.record("audit.recovered", f"events are written again; {self.lost} are lost so far")
        self._error = error

    def _report_damage(self) -> None:
        damage = self.store.damage
        if found := [damage.popleft() for _ in range(len(damage))]:
            more = f"; {len(found) - 1} more of its files are affected" if len(found) > 1 else ""
            message = f"the trail is incomplete: {found[0]}{more}"
            self.add(Event(0, now(), "audit.damaged", message=self._redactor.text(message)))

    def _files(self) -> Sequence[EventFile]:
        partitions = self.store.partitions
        return (*partitions, self._audit_log) if self._audit_log else partitions
