"""Takes away a `commondir` file that appears in a git folder which a confined server can write.

Git would take its hooks and configuration from the folder that this file names. No mount can cover
the missing file, and a placeholder would make the repository look like a worktree to other tools.
But git makes the file only for a worktree, so one that appears anywhere else can be moved at once.
"""

import contextlib
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Final, NamedTuple

import trio

from .file_limits import AsUser
from .keeper import Inodes, kernel
from .server import ServerProcess

_NAME: Final = "commondir"
_IN_MOVED_TO, _IN_CREATE = 0x80, 0x100
# The watch descriptor of the event which says that others were lost.
_OVERFLOW: Final = b"\xff" * 4
_POLL_SECONDS: Final = 0.25


class _GitFolder(NamedTuple):
    """It is held open, so that the server cannot hide it by closing a folder above it."""

    path: str
    descriptor: int
    watch: int
    uids: Sequence[int | None]
    server: ServerProcess
    report: Callable[[str, str], None]


class GitRedirects:
    """All servers share one inotify instance, since Linux allows each user only 128."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._inotify = -1
        self._folders: list[_GitFolder] = []

    @contextlib.contextmanager
    def watching(
        self,
        server: ServerProcess,
        inodes: Inodes,
        uids: Sequence[int],
        report: Callable[[str, str], None],
    ) -> Iterator[None]:
        """Leave the block only when the server is gone. It looks once more then."""
        own = []
        for path, name in (os.path.split(each) for each, inode in inodes.items() if not inode):
            if name == _NAME and f"{path}/config" in inodes and (held := self._open(path, uids)):
                own.append(_GitFolder(path, *held, (None, *uids), server, report))
        self._folders += own
        # Editors often use up all of a user's watches.
        if unwatched := [each for each in own if each.watch < 0]:
            self._nursery.start_soon(self._poll, unwatched)
        try:
            _remove_redirects(own)
            yield
        finally:
            _remove_redirects(own)
            self._folders = [each for each in self._folders if each.server is not server]
            for watch in {each.watch for each in own} - {each.watch for each in self._folders}:
                kernel.libc.inotify_rm_watch(self._inotify, watch)
            for folder in own:
                os.close(folder.descriptor)

    def _open(self, path: str, uids: Sequence[int]) -> tuple[int, int] | None:
        """The folder's descriptor, and its watch, which is negative if there is none."""
        from .keeper.mounts import open_exactly

        if self._inotify < 0:
            self._inotify = kernel.libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            if self._inotify >= 0:
                self._nursery.start_soon(self._read_events)
        for uid in *uids, None:
            with contextlib.suppress(OSError), AsUser(uid):
                # Another server may have put a link on the way since the keeper looked.
                descriptor = open_exactly(path, os.O_DIRECTORY)
                held, events = b"/proc/self/fd/%d" % descriptor, _IN_CREATE | _IN_MOVED_TO
                return descriptor, kernel.libc.inotify_add_watch(self._inotify, held, events)
        return None

    async def _poll(self, folders: list[_GitFolder]) -> None:
        while folders[0] in self._folders:
            _remove_redirects(folders)
            await trio.sleep(_POLL_SECONDS)

    async def _read_events(self) -> None:
        async with trio.lowlevel.FdStream(self._inotify) as stream:
            async for events in stream:
                if _NAME.encode() in events or _OVERFLOW in events:
                    _remove_redirects(self._folders)


def _remove_redirects(folders: list[_GitFolder]) -> None:
    """Any server that can write the folder may have done it, and could do it again, so all go."""
    found = list(filter(_may_have_redirect, folders))
    for folder in found:
        cause = f"{folder.path}/{_NAME} appeared, which would have git run other hooks"
        folder.server.set_ending(f"was killed, because {cause}")
        folder.server.kill()
        folder.report("process.limited", f"process {folder.server.pid} was killed, because {cause}")
    for folder in found:
        _move_aside(folder)


def _may_have_redirect(folder: _GitFolder) -> bool:
    """A folder that none of the users can look into may have been closed to hide the file."""
    for uid in folder.uids:
        try:
            with AsUser(uid):
                os.lstat(_NAME, dir_fd=folder.descriptor)
        except PermissionError:
            continue
        except OSError:
            # The file is missing, or its file system is gone, as a network drive can be.
            return False
        return True
    # If its owner can look, that is none of these users, and the server works through a group.
    with contextlib.suppress(OSError):
        return not os.fstat(folder.descriptor).st_mode & stat.S_IXUSR
    return False


def _move_aside(folder: _GitFolder) -> None:
    """Renaming works for any kind of file, and keeps the evidence."""
    held = f"/proc/self/fd/{folder.descriptor}"
    for uid in folder.uids:
        with AsUser(uid):
            # The server may have taken the owner's rights away.
            with contextlib.suppress(OSError):
                if (mode := os.stat(held).st_mode) & 0o700 != 0o700:
                    os.chmod(held, mode | 0o700)
            with contextlib.suppress(OSError):
                os.rename(f"{held}/{_NAME}", f"{held}/{_NAME}.refused-{time.time_ns()}")
