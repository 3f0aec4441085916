"""Tells whether a stdio server's program is still the one that it was."""

import hashlib
import os
import shutil
import stat

from paddock_supervisor.state.records import ServerRecord


def stamp_of(record: ServerRecord, workdir: str) -> bytes:
    """A digest of what is known of its executable, and of the files that its arguments name.

    It blocks for as long as the file system does.
    """
    cwd = os.path.join(workdir, record.settings.cwd or "")
    command = record.spec.command or ""
    if "/" not in command:
        search_path = record.variables().get("PATH") or os.environ.get("PATH", os.defpath)
        folders = (os.path.join(cwd, folder) for folder in search_path.split(":"))
        command = shutil.which(command, path=":".join(folders)) or command
    words = [command]
    for argument in record.spec.args or ():
        words += (argument, argument.partition("=")[2])
    return hashlib.sha256(repr([_look_at(os.path.join(cwd, w)) for w in words]).encode()).digest()


def _look_at(path: str) -> tuple[int, ...] | None:
    # Who wrote a file cannot be told, but a log is no part of a program. A database may be.
    if path.endswith(".log"):
        return None
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    # A folder in the arguments is mostly where the server works, and changes all the time.
    if not stat.S_ISREG(found.st_mode):
        return None
    # Package managers give files a fixed mtime, and nobody can set a ctime.
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
