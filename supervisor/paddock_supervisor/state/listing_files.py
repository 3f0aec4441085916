"""The files in which listings are remembered, one for each server.

They are a cache. A file that is lost or damaged counts as none, so nothing is synced to disk and no
error leaves this module.

Listings are kept as the server sent them, and may contain its credentials. So the file of a server
that has material is in the state directory. Any other is beside the mirror, where snapshots and
images include it. There it is named by the server's tenancy key, since a daemon that starts from
the mirror gives each server a new id.

A forged listing could approve no tool and get no call past a rule, since only a running server's
list does that. But it could put any text before the model. So the folder beside the mirror is used
only while it is as safe from other users as the mirror has to be.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Final

from paddock_supervisor.base.files import CannotServe
from paddock_supervisor.state.mirror import refuse_if_others_can_write
from paddock_supervisor.state.records import ServerRecord

SERVER_BYTES: Final = 2 * 1024 * 1024

_TOTAL_BYTES: Final = 32 * 1024 * 1024
_CHECKSUM_BYTES: Final = 32


class ListingFiles:
    """Without a `directory`, nothing outlives the daemon. `mirror` is the mirror's own path."""

    def __init__(
        self, directory: Path | None = None, workdir: str = "/", mirror: Path | None = None
    ) -> None:
        self.workdir = os.path.realpath(workdir)
        self._directory = directory
        self._beside_mirror = mirror and mirror.with_name(f"{mirror.name}.remembered")
        self._sizes: dict[str, int] = {}

    def read(self, record: ServerRecord) -> bytes:
        if path := self._path(record):
            with suppress(OSError), open(path, "rb", opener=_open_privately) as file:
                checksum, data = file.read(_CHECKSUM_BYTES), file.read(SERVER_BYTES)
                if hashlib.sha256(data).digest() == checksum:
                    self._sizes[record.id] = len(data)
                    return data
        return b""

    def write(self, record: ServerRecord, data: bytes) -> bool:
        """Replace a server's file. Returns False past the limits, which also bound memory use."""
        self.remove(record)
        if len(data) > min(SERVER_BYTES, _TOTAL_BYTES - sum(self._sizes.values())):
            return False
        self._sizes[record.id] = len(data)
        if self._beside_mirror:
            with suppress(OSError):
                self._beside_mirror.mkdir(0o700, exist_ok=True)
        if path := self._path(record):
            with suppress(OSError):
                path.parent.mkdir(0o700, exist_ok=True)
                with open(path, "xb", opener=_open_privately) as file:
                    file.write(hashlib.sha256(data).digest() + data)
        return True

    def remove(self, record: ServerRecord) -> None:
        """Remove it from both places, since the server may have gained or lost its material."""
        self._sizes.pop(record.id, None)
        _unlink(self._directory, [record.id])
        if record.tenancy:
            _unlink(self._mirror_folder(), [record.key])

    def keep_only(self, records: Iterable[ServerRecord]) -> None:
        """Remove what a fork, or a daemon that was killed, has left of other servers."""
        ids = {record.id: record.tenancy and record.key for record in records}
        self._sizes = {each: size for each, size in self._sizes.items() if each in ids}
        for folder, names in (self._directory, ids), (self._mirror_folder(), ids.values()):
            if folder:
                with suppress(OSError):
                    _unlink(folder, set(os.listdir(folder)).difference(names))

    def _path(self, record: ServerRecord) -> Path | None:
        if record.tenancy and not record.material_names and (folder := self._mirror_folder()):
            return folder / record.key
        return self._directory and self._directory / record.id

    def _mirror_folder(self) -> Path | None:
        """The folder beside the mirror. None if it is missing, or cannot be trusted."""
        if folder := self._beside_mirror:
            with suppress(OSError, CannotServe):
                refuse_if_others_can_write(folder)
                # A link would have the daemon empty the folder that it leads to.
                if not folder.is_symlink() and not folder.stat().st_mode & 0o077:
                    return folder
        return None


def _unlink(folder: Path | None, names: Iterable[str]) -> None:
    if folder:
        for name in names:
            with suppress(OSError):
                (folder / name).unlink()


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
