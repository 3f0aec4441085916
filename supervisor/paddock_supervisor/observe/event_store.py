"""One Environment's events in the state directory. All of this blocks."""

import hashlib
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Final

from paddock_protocol.status import Event
from paddock_supervisor.observe.event_files import Share, make_directory

# What a harness can bring about with each of its calls.
_OF_CALLS: Final = (
    *("tool.", "message.", "secret.", "egress."),
    *("approval.requested", "approval.withdrawn"),
)
# What a control plane does all day, and changes nothing that is stored about a server.
_ROUTINE: Final = ("lease.", "approval.", "call.", "server.checked", "server.fenced")
_CHANGES_SEARCHED: Final = 2000
_SEQ_MARK: Final = "numbered-to-"


class EventStore:
    """It has three shares, so that neither calls nor Runs nor exits can push a change out.

    Making one removes what `parent` has of any other Environment, even if a fork was cut short.
    """

    def __init__(self, parent: Path, environment_id: str, size: int) -> None:
        directory = parent / hashlib.sha256(environment_id.encode()).hexdigest()[:16]
        self._directory = directory
        self.remove_others()
        self.calls = Share(directory, "calls", size // 4 * 3)
        self.changes = Share(directory, "changes", size // 8, durable=True)
        self.others = Share(directory, "others", size // 8)
        self.shares = self.changes, self.others, self.calls
        self._complete_mark = directory / "complete"
        self._seq_mark = next(directory.glob(_SEQ_MARK + "[0-9]" * 12), None)
        self.was_cut_short = directory.exists() and not self._complete_mark.exists()
        with suppress(OSError):  # The first write tries again, and tells.
            make_directory(directory)
            self._complete_mark.unlink(missing_ok=True)

    @property
    def last_seq(self) -> int:
        marked = int(self._seq_mark.name.removeprefix(_SEQ_MARK)) if self._seq_mark else 0
        return max(marked, *(share.last_seq for share in self.shares))

    def remove_others(self) -> None:
        for other in self._directory.parent.glob("*"):
            if other != self._directory:
                shutil.rmtree(other, ignore_errors=True)

    def append(self, calls: Sequence[Event], rest: Iterable[Event]) -> None:
        changes: list[Event] = []
        others: list[Event] = []
        for event in rest:
            (changes if is_change(event) else others).append(event)
        self.changes.append(changes)
        self.others.append(others)
        self.calls.append(calls)
        if any(share.unwritten for share in self.shares):
            self._mark_last_seq()

    def lacking(self, committed: Sequence[Event]) -> list[Event]:
        """Of the events in the database, those that a daemon did not live to write here."""
        if not committed:
            return []
        after = min(event.seq for event in committed) - 1
        since = [
            e for share in self.shares[:2] for e in islice(share.read(after), _CHANGES_SEARCHED)
        ]
        if len(since) >= _CHANGES_SEARCHED:
            return []  # They may have been written, and pushed out.
        known = {(event.time, event.type, event.server_id) for event in since}
        return [each for each in committed if (each.time, each.type, each.server_id) not in known]

    def mark_complete(self) -> None:
        if not any(share.unwritten for share in self.shares):
            with suppress(OSError):
                self._complete_mark.touch(0o600)

    def _mark_last_seq(self) -> None:
        """Readers see unwritten events, so no later daemon may use their numbers again.

        The number is the name of an empty file, which a full disk still has room for.
        """
        earlier, mark = self._seq_mark, self._directory / f"{_SEQ_MARK}{self.last_seq:012}"
        with suppress(OSError):
            if earlier and earlier.exists():
                earlier.rename(mark)
            else:
                mark.touch(0o600)
            self._seq_mark = mark


def is_of_calls(event_type: str) -> bool:
    return event_type.startswith(_OF_CALLS)


def is_change(event: Event) -> bool:
    return event.by is not None and not event.type.startswith(_ROUTINE)
