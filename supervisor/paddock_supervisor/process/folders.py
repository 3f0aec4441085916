"""Resolves the folder that a harness has started in, as the user that would work in it.

The daemon may be unable to enter the agent's folders, or as root be able to enter too many. So for
another user than its own, it has a short-lived process do the looking.
"""

import marshal
import os
import pwd
from collections.abc import Callable
from typing import Final, NamedTuple, TypeVar, cast

import trio

from .account import Users
from .failure import CannotStart
from .keeper import folders
from .server import KEEPER_VARIABLES, keeper_command

T = TypeVar("T")

_LOOKUP_SECONDS: Final = 20
_CACHE_SECONDS: Final = 2
_LOOKUPS_AT_ONCE: Final = 4


class Place(NamedTuple):
    """Where a session says that it works. `uid` is None over HTTP.

    `inode` is the device and the inode that the harness itself finds under `cwd`.
    """

    cwd: str | None = None
    inode: tuple[int, int] | None = None
    uid: int | None = None


class Folder(NamedTuple):
    """`path` has no links. `in_main_checkout` differs from it only inside a git worktree."""

    path: str
    inode: tuple[int, int] | None
    in_main_checkout: str

    def is_in(self, project: "Folder") -> bool:
        """Whether it is at or under `project`, in any worktree of that project's repository."""
        pairs = (self.path, project.path), (self.in_main_checkout, project.in_main_checkout)
        return any(os.path.commonpath(pair) == pair[1] for pair in pairs)


class FolderFinder:
    """Its methods raise `CannotStart`, with a cause that does not repeat the path."""

    def __init__(self, users: Users, workdir: str) -> None:
        self.users = users
        self.workdir = os.path.realpath(workdir)
        self._turns = trio.Semaphore(_LOOKUPS_AT_ONCE)
        self._recent: dict[Place, tuple[float, Folder]] = {}

    async def find(self, place: Place) -> Folder:
        """Resolve `place.cwd`, or else the daemon's working directory."""
        # A harness opens a session with each server at once, and modern HTTP one for each request.
        # But a bridge that gives no inode may be in a new folder under a path that was just seen.
        may_be_recent = place.inode is not None or place.uid is None
        now = trio.current_time()
        self._recent = {key: kept for key, kept in self._recent.items() if now < kept[0]}
        if may_be_recent and place in self._recent:
            return self._recent[place][1]
        found = await self._run_as(place.uid, folders.describe, place.cwd or self.workdir)
        if place.inode and (isinstance(found, str) or found[1] != place.inode):
            seen = found if isinstance(found, str) else "another folder has that path"
            raise CannotStart(
                f"as the server sees it, {seen}; it has just been removed, or the daemon does not "
                "share that part of the file system with the harness, as with a private /tmp"
            )
        if isinstance(found, str):
            raise CannotStart(found)
        folder = Folder(*found)
        self._recent[place] = trio.current_time() + _CACHE_SECONDS, folder
        return folder

    async def has_folder(self, uid: int, paths: list[str]) -> bool:
        """Whether any of the paths leads to a folder."""
        return bool(paths) and await self._run_as(uid, folders.has_folder, *paths)

    async def _run_as(self, uid: int | None, function: Callable[..., T], *arguments: str) -> T:
        uid = (self.users.agent or self.users.shared).uid if uid is None else uid
        with trio.move_on_after(_LOOKUP_SECONDS):
            async with self._turns:
                if uid in (0, os.geteuid()) or self.users.shared.ids is None:
                    return await trio.to_thread.run_sync(
                        function, *arguments, abandon_on_cancel=True
                    )
                try:
                    ended = await trio.run_process(
                        keeper_command("folders"),
                        stdin=marshal.dumps((_ids_of(uid), function.__name__, arguments)),
                        capture_stdout=True,
                        check=False,
                        env=KEEPER_VARIABLES,
                        cwd="/",
                        deliver_cancel=_kill,
                    )
                except OSError as error:
                    raise CannotStart(f"cannot start a process: {error.strerror}") from None
                if ended.returncode:
                    raise CannotStart(f"cannot look at it as uid {uid}")
                return cast(T, marshal.loads(ended.stdout))
        raise CannotStart(f"its file system did not answer in {_LOOKUP_SECONDS} s")


def _ids_of(uid: int) -> tuple[int, int, list[int]]:
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        return uid, uid, []
    return uid, entry.pw_gid, os.getgrouplist(entry.pw_name, entry.pw_gid)


async def _kill(process: trio.Process) -> None:
    process.kill()
