"""Files that appear whole or not at all, and directories that one daemon has to itself."""

import fcntl
import os
import stat
import tempfile
from pathlib import Path


class CannotServe(Exception):
    """The daemon cannot start. The message says why."""


def write_atomically(path: Path, data: bytes, mode: int, group: int = -1) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            os.fchown(descriptor, -1, group)
            os.fchmod(descriptor, mode)
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise


def claim_directory(directory: Path, mode: int, lock_name: str) -> None:
    """Create a directory if need be, and hold it until this process ends."""
    directory.mkdir(mode, parents=True, exist_ok=True)
    if directory.stat().st_uid != os.geteuid():
        raise CannotServe(f"cannot use {directory}: it belongs to another user")
    if directory.stat().st_mode & stat.S_ISVTX:
        raise CannotServe(f"cannot use {directory}: it is shared; name a directory inside it")
    directory.chmod(mode)
    lock = os.open(directory / lock_name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise CannotServe(f"cannot use {directory}: another daemon is running there") from None
