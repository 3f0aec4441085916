"""One Environment's events in the state directory. Everything here blocks.

Two marker files lie beside the segments. They are empty, so that even a full disk has room for
them. `numbered-to-N` keeps a later daemon from using a number up to N again, and `complete` says
that the last daemon wrote all of its events.
"""

import hashlib
import shutil
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Final

from paddock_protocol.status import Event
from paddock_supervisor.observe.event_files import Partition, make_directory

# Events that a harness can cause with each of its calls.
_CALL_EVENTS: Final = (
    *("tool.", "method.", "message.", "secret.", "egress."),
    *("call.running", "approval.requested", "approval.withdrawn", "approval.expired"),
)
# Events that a control plane causes all day, without changing what is stored about a server.
_ROUTINE: Final = ("lease.", "approval.", "call.", "audit.", "server.checked", "server.fenced")
_CHANGES_SEARCHED: Final = 2000
_SEQ_MARK: Final = "numbered-to-"
_NAME_LENGTH: Final = 16


class EventStore:
    """The events are kept in three partitions, so that a flood of calls cannot push a change out.

    Opening a store removes the events of any other Environment, in case a fork was interrupted.
    `damage` gets one message for each file that is found damaged.
    """

    def __init__(self, parent: Path, environment_id: str, size: int) -> None:
        directory = parent / hashlib.sha256(environment_id.encode()).hexdigest()[:_NAME_LENGTH]
        self.environment_id = environment_id
        self._directory = directory
        self.remove_others()
        self.damage: deque[str] = deque()
        self._damaged: set[Path] = set()
        self.calls = Partition(directory, "calls", size // 4 * 3, self._note_damage)
        self.changes = Partition(directory, "changes", size // 8, self._note_damage, durable=True)
        self.others = Partition(directory, "others", size // 8, self._note_damage)
        self.partitions = self.changes, self.others, self.calls
        self._complete_mark = directory / "complete"
        self._seq_mark = max(directory.glob(_SEQ_MARK + "[0-9]" * 12), default=None)
        self.was_interrupted = directory.exists() and not self._complete_mark.exists()
        self.last_seq = self._find_last_seq()
        for partition in self.partitions:
            if partition.unreadable:  # Its end can be read once an operator has mended the file.
                partition.last_seq = self.last_seq
        with suppress(OSError):  # The first write tries again, and reports its failure.
            make_directory(directory)
            self._complete_mark.unlink(missing_ok=True)

    def remove_others(self) -> None:
        for other in self._directory.parent.glob("[0-9a-f]" * _NAME_LENGTH):
            if other != self._directory:
                shutil.rmtree(other, ignore_errors=True)

    def append(self, calls: Sequence[Event], rest: Sequence[Event]) -> None:
        self.changes.append([event for event in rest if is_change(event)])
        self.others.append([event for event in rest if not is_change(event)])
        self.calls.append(calls)
        self.last_seq = max(self.last_seq, *(each.last_seq for each in self.partitions))
        if any(each.unwritten for each in self.partitions):
            self._mark_last_seq()  # Readers see unwritten events too.

    def missing_from_files(self, committed: Sequence[Event]) -> list[Event]:
        """Returns the events that a killed daemon stored in the database, but not here."""
        if not committed:
            return []
        after = min(event.seq for event in committed) - 1
        since = _first_events((self.changes, self.others), after, _CHANGES_SEARCHED)
        if len(since) >= _CHANGES_SEARCHED:
            return []  # They may have been written, and since dropped for room.
        known = {(event.time, event.type, event.server_id) for event in since}
        return [each for each in committed if (each.time, each.type, each.server_id) not in known]

    def note_repeat(self, seq: int) -> None:
        """A wrong number can fit the order of its own partition, and collide with another's."""
        self._note_damage(self._directory, f"has two events numbered {seq}")

    def mark_complete(self) -> None:
        if not any(each.unwritten for each in self.partitions):
            self._mark_last_seq()
            with suppress(OSError):
                self._complete_mark.touch(0o600)

    def _find_last_seq(self) -> int:
        """Returns the highest number that a reader can have seen, even if a file is damaged."""
        marked = int(self._seq_mark.name.removeprefix(_SEQ_MARK)) if self._seq_mark else 0
        found = max(each.last_seq for each in self.partitions)
        if self._seq_mark and not self.was_interrupted:
            if found <= marked:
                return marked
            if len(_first_events(self.partitions, marked, 2)) == 1:
                problem = f"has an event numbered {found}, though the last number was {marked}"
                self._note_damage(self._directory, problem)
        return max(marked, found + sum(each.unreadable for each in self.partitions))

    def _mark_last_seq(self) -> None:
        earlier, mark = self._seq_mark, self._directory / f"{_SEQ_MARK}{self.last_seq:012}"
        with suppress(OSError):
            if earlier and earlier.exists():
                earlier.rename(mark)
            else:
                mark.touch(0o600)
            self._seq_mark = mark

    def _note_damage(self, path: Path, problem: str) -> None:
        if path not in self._damaged:
            self._damaged.add(path)
            self.damage.append(f"{path} {problem}")


def is_call_event(event_type: str) -> bool:
    return event_type.startswith(_CALL_EVENTS)


def is_change(event: Event) -> bool:
    return event.by is not None and not event.type.startswith(_ROUTINE)


def _first_events(partitions: Iterable[Partition], after: int, count: int) -> list[Event]:
    """Returns up to `count` events of each partition."""
    return [event for each in partitions for event in islice(each.read(after), count)]
