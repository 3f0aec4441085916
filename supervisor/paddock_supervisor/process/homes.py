"""The folders of servers that have a HOME of their own, and the uids that go with them.

    ROOT/60706/         the daemon's. While it exists, uid 60706 is given to no other server
    ROOT/60706/key      the key of the server that has that uid
    ROOT/60706/home/    the server's. keeper/home.py makes it, since the daemon cannot chown
    ROOT/KEY-1000/home/ the same, for a server with file limits that shares uid 1000
    ROOT/.used-uids     each uid that a server has had, beginning with the longest out of use

The folders are the only record of which server has which uid, so whatever restores or loses a HOME
does the same to its uid. A server can also leave files outside its HOME, which the next holder of
its uid would own. So a uid is used again only when the range has no fresh one left.
"""

import os
import stat
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Final

from paddock_protocol.remedies import Remedy
from paddock_supervisor.base.files import others_can_write, write_atomically

from .failure import CannotStart

_TRAVERSABLE: Final = 0o711


class Homes:
    """Gives out uids from `uids`, and folders in `root`. Each new HOME is a copy of `template`."""

    def __init__(self, root: Path, uids: range, template: Path | None = None) -> None:
        self._root = root
        self._template = template
        self._range = uids
        self._used_file = root / ".used-uids"
        self._used: list[int] = []
        self._uids: dict[str, int] | None = None
        self._processes: Counter[str] = Counter()

    def of_uid(self, uid: int) -> str:
        return f"{self._root}/{uid}/home"

    def of_shared_uid(self, key: str, uid: int) -> str:
        return f"{self._root}/{key}-{uid}/home"

    def known_uid_of(self, key: str) -> int | None:
        """The uid that this key has been given, if any. It changes nothing."""
        if self._uids is None:
            with suppress(OSError):
                self._uids = self._read_uids()
        uid = (self._uids or {}).get(key)
        return uid if uid is not None and self._key_of(uid) == key else None

    def uid_of(self, key: str, is_unused: Callable[[int], bool]) -> int:
        """The uid that this key has, or else a free one."""
        if (known := self.known_uid_of(key)) is not None:
            return known
        with self._as_cannot_start():
            self._open_root()
            self._uids = self._read_uids()
            if key not in self._uids:
                self._uids[key] = self._claim(key, is_unused)
        return self._uids[key]

    @contextmanager
    def occupy(self, home: str, *, from_template: bool = True) -> Iterator[dict[str, object]]:
        """Mark a HOME as used by a process. Yields the arguments of `prepare` in keeper/home.py."""
        template = self._template if from_template else None
        with self._as_cannot_start():
            self._open_root()
            _make(Path(home).parent)
            if template:
                _require_safe(template, {0}, "--home-template")
        self._processes[home] += 1
        try:
            yield {
                "home": home,
                "template": template and os.path.realpath(template),
                "alone": self._processes[home] == 1,
            }
        finally:
            self._processes -= Counter([home])

    def record_used_uids(self) -> list[int]:
        """Move the uids that have a folder to the end of the list of used ones, and return it."""
        _require_safe(self._root, {0, os.geteuid()}, "--server-homes")
        present = sorted(int(name) for name in os.listdir(self._root) if name.isdecimal())
        try:
            stored = [int(word) for word in self._used_file.read_bytes().split() if word.isdigit()]
            earlier = stored
        except FileNotFoundError:
            # Releases without this file gave out the lowest free uid, so a gap has been used.
            highest = max((uid for uid in present if uid in self._range), default=0)
            stored, earlier = [], list(range(self._range.start, highest))
        # The list in memory outlasts a rollback of the file, and the removal of the whole root.
        newest_first = dict.fromkeys(reversed([*earlier, *self._used, *present]))
        self._used = list(reversed(newest_first))
        if self._used != stored:
            text = "".join(f"{uid}\n" for uid in self._used)
            write_atomically(self._used_file, text.encode(), 0o600)
        return self._used

    def _claim(self, key: str, is_unused: Callable[[int], bool]) -> int:
        used = dict.fromkeys(self.record_used_uids())
        fresh = (uid for uid in self._range if uid not in used)
        for uid in chain(fresh, (uid for uid in used if uid in self._range)):
            # A folder can be removed from under a server that still runs.
            if self.of_uid(uid) in self._processes or not is_unused(uid):
                continue
            if _make(folder := self._root / str(uid)):
                try:
                    self.record_used_uids()
                    write_atomically(folder / "key", key.encode(), 0o600)
                except OSError:
                    folder.rmdir()
                    # No process has had the uid, so it is still fresh.
                    self._used = list(used)
                    raise
                return uid
        raise CannotStart(
            f"no uid from {self._range[0]} to {self._range[-1]} is free",
            Remedy("free_uids", values=(str(self._root),)),
        )

    def _read_uids(self) -> dict[str, int]:
        taken = [int(name) for name in os.listdir(self._root) if name.isdecimal()]
        return {key: uid for uid in taken if (key := self._key_of(uid))}

    def _key_of(self, uid: int) -> str | None:
        with suppress(OSError):
            return (self._root / f"{uid}/key").read_text(errors="replace")
        return None

    def _open_root(self) -> None:
        open_safely(self._root, "--server-homes")

    @contextmanager
    def _as_cannot_start(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CannotStart(
                f"cannot make its HOME: {error.filename or self._root}: {error.strerror} "
                "(--server-homes must be a folder that the daemon owns or may create)"
            ) from None


def open_safely(root: Path, flag: str) -> None:
    """Make a folder that every user can pass through, or refuse one that others could change."""
    for folder in (*reversed(root.parents), root):
        if not folder.exists():
            _make(folder)
    _require_safe(root, {0, os.geteuid()}, flag)


def _make(folder: Path) -> bool:
    """Make a folder, and return whether it is new. Of two racing daemons, only one gets True."""
    try:
        folder.mkdir(_TRAVERSABLE)
    except FileExistsError:
        return False
    folder.chmod(_TRAVERSABLE)
    return True


def _require_safe(folder: Path, owners: set[int], flag: str) -> None:
    """A user who can write to the folder, or replace one above it, decides what a server runs."""
    if not folder.is_dir():
        raise CannotStart(f"{flag} names {folder}, which is not a folder")
    real = folder.resolve()
    for place in dict.fromkeys((real, *real.parents, *folder.parents)):
        found = place.stat()
        # Under the sticky bit, as in /tmp, others can add names but not replace ours.
        sticky = found.st_mode & stat.S_ISVTX and place != real
        if found.st_uid not in owners or (others_can_write(found) and not sticky):
            only = "root" if owners == {0} else "root or the daemon"
            raise CannotStart(
                f"{flag} is not safe: others can change {place}; only {only} may own or write to it"
            )
