"""The daemon's side of a file limit: what the keeper is told, and when the limit is out of date."""

import os
import time
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from msgspec.structs import asdict

from paddock_protocol.confinement import PROJECT, FileLimits
from paddock_protocol.remedies import Remedy

from .account import Account, Users
from .failure import CannotStart
from .keeper import HARNESS_FOLDERS, Inodes, kernel

_PLACEHOLDERS: Final = {*HARNESS_FOLDERS, "hooks", "config.worktree"}

# The keeper's options for a process that only shows whether this machine allows the mounts.
TRIAL: Final = {
    "limits": [{"read": [], "write": [], "hide": ["/etc/passwd"]}],
    "has_mounts": True,
    "home": "/nonexistent",
    "workspace": "/",
    "provided": [],
}


class OwnPaths(NamedTuple):
    """Where the daemon keeps its files. File modes do not protect them from its own user."""

    closed: tuple[str, ...] = ()
    read_only: tuple[str, ...] = ()


def keeper_options(
    limits: Sequence[FileLimits], account: Account, users: Users, own_paths: OwnPaths
) -> dict[str, Any]:
    """The arguments for `FileLimit` in keeper/files.py that follow from the limits and the user."""
    agent = users.agent or (None if users.are_separate else users.shared)
    return {
        "limits": [asdict(each) for each in limits],
        "home": account.home,
        # The server's own PATH is not used, since that would let its owner widen a baseline.
        "tool_folders": list(filter(os.path.isabs, os.environ.get("PATH", "").split(":"))),
        "agent_home": agent and agent.home,
        "as_agent": bool(agent and agent.uid == account.uid),
        **({} if users.are_separate else own_paths._asdict()),
    }


def require_enforceable(limits: Sequence[FileLimits], no_mounts: str | None, server: str) -> None:
    """`no_mounts` says why this machine gives no mount namespace, if it gives none."""
    if no_mounts and (paths := [path for each in limits for path in each.exceptions]):
        raise CannotStart(
            f"only a mount can hide or protect {', '.join(paths)}, and {no_mounts}",
            Remedy("drop_paths", server, tuple(paths)),
        )


def gaps(no_mounts: str | None) -> dict[str, str]:
    """What limits leave open on this machine, for the status."""
    from .keeper import landlock

    found = {}
    if no_mounts:
        found["mounts"] = (
            f"{no_mounts}, so git's hooks and configuration and the harnesses' own files stay "
            f"writable in {PROJECT}, as does a `read` path that happens to lie in it, and a server "
            "with a file limit has no /tmp, /dev/shm or pseudo-terminals"
        )
    if not landlock.closes_sockets():
        found["sockets"] = (
            "this kernel lacks Landlock's ABI 9, so a file limit leaves other programs' Unix "
            "sockets open, and under a network limit a server can make none of its own"
        )
    return found


class BoundPaths:
    """The files that one process's limit is bound to.

    Landlock's rules and the mounts go with inodes. When an editor saves by renaming, a listed file
    is therefore lost to the server, and a hidden one lies open to it. `uids` are users who may be
    able to look where the daemon may not, such as into the agent's HOME.
    """

    def __init__(self, inodes: Inodes, uids: Sequence[int]) -> None:
        # The paths, by the user who can look at them. None is the daemon itself.
        self._paths: dict[int | None, Inodes] = {}
        self._intact_at = 0.0
        for path, inode in inodes.items():
            self._paths.setdefault(_who_can_see(path, uids), {})[path] = inode

    def find_replaced(self, as_of: float) -> str | None:
        """A path that has been created or replaced since the start. This precedes every call.

        It does not look again if it found none after the time `as_of`, by `time.perf_counter`.
        """
        if self._intact_at > as_of:
            return None
        began = time.perf_counter()
        for uid, inodes in self._paths.items():
            with AsUser(uid):
                for path, inode in inodes.items():
                    # Most are missing, and `access` says so without the cost of an exception.
                    if inode or os.access(path, os.F_OK, effective_ids=True):
                        try:
                            found = os.stat(path)
                        except FileNotFoundError:
                            # As after `git clean`. The next start makes the placeholder again.
                            folder, name = os.path.split(path)
                            if name in _PLACEHOLDERS and os.path.isdir(folder):
                                return path
                            continue
                        except OSError:
                            continue
                        if (found.st_dev, found.st_ino) != inode:
                            return path
        self._intact_at = began
        return None


def _who_can_see(path: str, uids: Sequence[int]) -> int | None:
    for uid in None, *uids:
        try:
            with AsUser(uid):
                os.stat(path)
        except OSError as error:
            if isinstance(error, PermissionError):
                continue
        return uid
    return None


class AsUser:
    """Within the block, this thread alone is checked as `uid` when it looks at files."""

    def __init__(self, uid: int | None) -> None:
        self._uid = uid

    def __enter__(self) -> None:
        if self._uid is not None:
            kernel.libc.setfsuid(self._uid)

    def __exit__(self, *exception: object) -> None:
        if self._uid is not None:
            kernel.libc.setfsuid(os.geteuid())
            # A change of user resets this to the machine's default.
            kernel.prctl(kernel.PR_SET_DUMPABLE, 0)
