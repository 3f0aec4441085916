"""A copy of the configuration without secrets, kept where root filesystem snapshots include it."""

import logging
import os
import stat
from pathlib import Path
from typing import Final

import msgspec

from paddock_protocol import shapes
from paddock_protocol.calls import Mark
from paddock_protocol.config import Configuration
from paddock_protocol.errors import ControlError
from paddock_protocol.validation import validate_configuration, validate_entry
from paddock_supervisor.base.files import CannotServe, others_can_write, write_atomically

_log: Final = logging.getLogger("paddock")


class Mirror:
    """The mirror is off if `path` is None. Its methods block."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.marks_path = path and path.with_name(f"{path.name}.marks")
        self._unwritten: set[Path] = set()

    @property
    def stale(self) -> bool:
        return bool(self._unwritten)

    def read(self) -> Configuration | None:
        """None if there is no mirror. It names commands to run, so any fault stops the daemon."""
        if self.path is None or not os.path.lexists(self.path):
            return None
        try:
            refuse_if_forgeable(self.path)
            configuration = shapes.decode(self.path.read_bytes(), Configuration)
            _validate(configuration)
        except (ControlError, OSError, CannotServe) as error:
            raise CannotServe(
                f"cannot seed from the mirror {self.path}: {error}; repair or remove it"
            ) from None
        return configuration

    def write(self, configuration: Configuration) -> None:
        """A failure only sets `stale`, since the change is in the database already."""
        if self.path:
            self._write(self.path, configuration)

    def write_marks(self, marks: list[Mark]) -> None:
        """A daemon that has never had a mark to keep gets no such file."""
        if (path := self.marks_path) and (marks or os.path.lexists(path)):
            self._write(path, marks)
        elif path:
            self._unwritten.discard(path)

    def _write(self, path: Path, content: object) -> None:
        document = msgspec.json.format(msgspec.json.encode(content)) + b"\n"
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            write_atomically(path, document, 0o600)
        except OSError as error:
            if not self.stale:
                _log.warning("cannot write the mirror %s: %s", path, error.strerror)
            self._unwritten.add(path)
        else:
            self._unwritten.discard(path)


def _validate(configuration: Configuration) -> None:
    validate_configuration(configuration)
    keys: set[str] = set()
    for index, server in enumerate(configuration.servers):
        with shapes.within(f"servers[{index}]"):
            if server.material is not None:
                raise shapes.InvalidField(
                    "material", "the mirror is in snapshots, and takes no secrets"
                )
            validate_entry(server)
            if tenancy := server.tenancy:
                if tenancy.key in keys or not tenancy.key.isalnum():
                    problem = "must be 16 hex digits that no other server has"
                    raise shapes.InvalidField("tenancy.key", problem)
                keys.add(tenancy.key)


def refuse_if_forgeable(path: Path) -> None:
    file = path.lstat()
    if stat.S_ISLNK(file.st_mode) or file.st_nlink != 1:
        raise CannotServe("it is a link")
    if not stat.S_ISREG(file.st_mode):
        raise CannotServe("it is not a regular file")
    refuse_if_others_can_write(path)


def refuse_if_others_can_write(path: Path) -> None:
    for place in (path, *path.parents, *path.resolve().parents):
        found = place.lstat()
        if found.st_uid not in (0, os.geteuid()):
            raise CannotServe(f"{place} belongs to another user")
        # In a sticky directory, nobody can replace another user's file.
        sticky = stat.S_ISDIR(found.st_mode) and found.st_mode & stat.S_ISVTX
        if others_can_write(found) and not sticky and not stat.S_ISLNK(found.st_mode):
            raise CannotServe(f"other users can write to {place}")
