"""Writes files safely, and locks the directories that only one daemon may use."""

import fcntl
import glob
import grp
import os
import pwd
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path


class CannotServe(Exception):
    """The daemon cannot start. The message says why."""


def others_can_write(found: os.stat_result) -> bool:
    """Whether the mode lets anyone but the owner write.

    Debian and Ubuntu give each person a group of their own and the umask 002, so that all their
    folders can be written by that group. As OpenSSH does there, this accepts such a group.
    """
    if found.st_mode & stat.S_IWOTH or not found.st_mode & stat.S_IWGRP:
        return bool(found.st_mode & stat.S_IWOTH)
    try:
        owner, group = pwd.getpwuid(found.st_uid), grp.getgrgid(found.st_gid)
    except KeyError:
        return True
    members = {*group.gr_mem, *(u.pw_name for u in pwd.getpwall() if u.pw_gid == found.st_gid)}
    # Containers are often started with root's group and a uid that has no entry.
    return found.st_gid == 0 or group.gr_name != owner.pw_name or members != {owner.pw_name}


def write_atomically(path: Path, data: bytes, mode: int, group: int = -1) -> None:
    """Replace a file that has a single writer, and remove what a killed write has left behind."""
    prefix = f".{path.name}."
    for leftover in path.parent.glob(glob.escape(prefix) + "[a-z0-9_]" * 8):
        leftover.unlink(missing_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=prefix)
    try:
        _fill(descriptor, data, mode, group)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise


def write_in_place(path: Path, data: bytes, mode: int, group: int = -1) -> None:
    """Overwrite a file. This is not atomic, but it works on a full disk unless the file grows."""
    _fill(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), data, mode, group)


def _fill(descriptor: int, data: bytes, mode: int, group: int) -> None:
    with open(descriptor, "wb") as file:
        os.fchown(descriptor, -1, group)
        os.fchmod(descriptor, mode)
        file.write(data)
        file.truncate()
        os.fsync(descriptor)


def claim_directory(directory: Path, mode: int, lock_name: str, wait_seconds: float = 0) -> int:
    """Create a directory if it is missing, and lock it until the returned descriptor is closed."""
    directory.mkdir(mode, parents=True, exist_ok=True)
    # In a shared folder such as /dev/shm, another user could have planted a link of that name.
    if directory.lstat().st_uid not in (0, os.geteuid()) or directory.stat().st_uid != os.geteuid():
        raise CannotServe(f"cannot use {directory}: it belongs to another user")
    if directory.stat().st_mode & stat.S_ISVTX:
        raise CannotServe(f"cannot use {directory}: it is shared; name a directory inside it")
    directory.chmod(mode)
    lock = os.open(directory / lock_name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    deadline = time.monotonic() + wait_seconds
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        if time.monotonic() >= deadline:
            os.close(lock)
            raise CannotServe(f"cannot use {directory}: another daemon is running there")
        time.sleep(0.01)
