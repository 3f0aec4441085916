"""What the installer needs of npm and of uv, and where it finds them."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Final, NamedTuple, Protocol

from paddock_protocol.package_commands import PackageRequest
from paddock_protocol.packages import NotLocked, PackageLock
from paddock_supervisor.packages.store import Installed
from paddock_supervisor.process.variables import general_variables
from paddock_supervisor.state.records import ServerRecord

PROGRAMS: Final = {"npm": "npm", "pypi": "uv"}


class CannotLock(Exception):
    """The server has to run through its launcher, which needs `variables` to find its registry.

    `own_settings` are the npm settings that it reads from a file, which no variable may override.
    """

    def __init__(
        self,
        code: str,
        cause: str,
        variables: Mapping[str, str] = {},
        own_settings: Iterable[str] = (),
    ) -> None:
        super().__init__(cause)
        self.variables = variables
        self.own_settings = frozenset(own_settings)
        self.reason = NotLocked(code, cause)


class NoRelease(Exception):
    """No releases satisfy the request. The message is the package manager's."""


class Resolved(NamedTuple):
    """`note` says why the minimum age of releases did not hold, or what it held back."""

    lock: PackageLock
    note: str | None = None

    def message(self, former: PackageLock | None = None) -> str:
        """For the event of an install, or of an upgrade from the `former` lock."""
        versions = " → ".join(each.version for each in (former, self.lock) if each)
        return f"{self.lock.name} {versions}" + (f"; {self.note}" if self.note else "")


class PackageDriver(Protocol):
    """Works on one request, in one staging folder."""

    async def resolve(self, version: str | None, before: datetime | None) -> Resolved:
        """Choose among the releases that were published `before`. Raises `NoRelease`."""

    async def install(self, lock: PackageLock) -> Callable[[Path, Path], Installed]:
        """Install exactly these releases. Returns the `finish` of `PackageStore.add`."""


def search_path(record: ServerRecord) -> str:
    return record.variables().get("PATH", general_variables()["PATH"])


def origin_of(record: ServerRecord) -> str:
    """Empty if the server's package manager and interpreter are the daemon's own.

    Files that other programs have installed are not shared with the servers that use the daemon's.
    """
    usual, folder = general_variables()["PATH"], os.path.dirname(record.spec.command or "")
    is_usual = search_path(record) == usual and folder in ("", *usual.split(":"))
    return "" if is_usual else f"{folder}\n{search_path(record)}"


def find_manager(record: ServerRecord, request: PackageRequest) -> str:
    """The `npm` or `uv` that belongs to the launcher that the server's command would run."""
    name, command = PROGRAMS[request.ecosystem], record.spec.command or ""
    launcher = shutil.which(command, path=search_path(record))
    if launcher and os.path.isabs(launcher):
        beside = (os.path.dirname(each) for each in (launcher, os.path.realpath(launcher)))
        if found := shutil.which(name, path=":".join(beside)):
            return found
    raise CannotLock("no_package_manager", f"there is no {name} beside {command}")


def node_build(search_path: str) -> str:
    """Changes when Node does, so that native modules are built again. It starts no process."""
    node = shutil.which("node", path=search_path)
    return f"{os.path.realpath(node)} {os.path.getsize(node)}" if node else ""
