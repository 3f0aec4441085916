"""Tells whether a server's program has changed, from the metadata of the files that it names."""

import hashlib
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

from paddock_supervisor.state.records import ServerRecord

_MOST_BYTES_READ: Final = 1024 * 1024


class Stamp(NamedTuple):
    """Two digests of the same files.

    `exact` changes with any write. `portable` covers only their sizes and the second of their last
    write, which is all that stays the same when they are copied into an image.
    """

    exact: bytes
    portable: bytes


def stamp_of(record: ServerRecord, folder: str) -> Stamp:
    """Look at its executable and at the files that its arguments name, as seen from `folder`.

    It blocks for as long as the file system does.
    """
    cwd = os.path.join(folder, record.settings.cwd or "")
    # A locked server's command is its launcher, which is not run.
    words = [] if record.package_request else [_executable(record, cwd)]
    for argument in record.spec.args or ():
        words += (argument, argument.partition("=")[2])
    words += _project_copies(record, cwd)
    contents, files = [], []
    for word in words:
        file = _regular_file(path := os.path.join(cwd, word))
        # Each worktree has its own copy of a project's script, so only contents can be compared.
        is_in_project = record.may_follow and not os.path.isabs(word)
        contents.append(digest := _contents_digest(path, file) if file and is_in_project else None)
        files.append(None if digest else file)
    # Package managers give files a fixed mtime, and nobody can set a ctime.
    exact = [f and (f.st_ino, f.st_size, f.st_mtime_ns, f.st_ctime_ns) for f in files]
    portable = [f and (f.st_size, f.st_mtime_ns // 10**9) for f in files]
    return Stamp(
        *(hashlib.sha256(repr([contents, facts]).encode()).digest() for facts in (exact, portable))
    )


def _project_copies(record: ServerRecord, cwd: str) -> list[str]:
    """The manifests of the project's own copies of the packages, which npx runs in their place."""
    request = record.package_request
    if request is None or request.ecosystem != "npm":
        return []
    manifests = (
        f"{place}/node_modules/{each.name}/package.json"
        for place in (Path(cwd), *Path(cwd).parents)
        for each in request.requirements
    )
    return [os.path.relpath(path, cwd) for path in manifests if os.path.isfile(path)]


def _contents_digest(path: str, found: os.stat_result) -> bytes | None:
    """None if the file is large or cannot be read. It may have become a pipe since it was found."""
    with suppress(OSError):
        # The kernel's files have a size of 0, and reading one may change it.
        if 0 < found.st_size <= _MOST_BYTES_READ:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY), "rb") as file:
                if os.path.samestat(os.fstat(file.fileno()), found):
                    return hashlib.sha256(file.read(_MOST_BYTES_READ)).digest()
    return None


def _executable(record: ServerRecord, cwd: str) -> str:
    command = record.spec.command or ""
    if "/" in command:
        return command
    search_path = record.variables().get("PATH") or os.environ.get("PATH", os.defpath)
    folders = (os.path.join(cwd, folder) for folder in search_path.split(":"))
    return shutil.which(command, path=":".join(folders)) or command


def _regular_file(path: str) -> os.stat_result | None:
    # A log changes all the time and is no part of a program. A database may decide the tools.
    if path.endswith(".log"):
        return None
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    # A folder in the arguments is mostly where the server works, and changes all the time.
    return found if stat.S_ISREG(found.st_mode) else None
