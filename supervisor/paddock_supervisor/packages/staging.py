"""The place where a package manager works: a HOME that is emptied before and after each use.

Package managers run code from the packages. So they run under a uid that no server has, with none
of the daemon's variables but those given here, and where the machine allows it, with a file limit.
"""

import fcntl
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Final

import trio

from paddock_supervisor.packages.manager import CannotLock
from paddock_supervisor.process import Account, CannotStart, Launcher
from paddock_supervisor.process.helpers import run_helper
from paddock_supervisor.process.keeper import TEMPORARY, landlock, program

_CLEAN_UP_SECONDS: Final = 10
_POLL_SECONDS: Final = 0.2
# A script may have taken its own permissions away.
_EMPTY_HOME: Final = 'chmod -R u+rwX "$HOME" && find "$HOME" -mindepth 1 -delete'
_BEGIN: Final = f"{_EMPTY_HOME} && mkdir files"
_SHOW_FILES: Final = 'chmod -R u+rwX,go=rX "$HOME/files" && chmod 711 "$HOME"'


class Staging:
    """`files` is the folder that ends up in the store. Commands start in it."""

    def __init__(
        self,
        launcher: Launcher,
        account: Account,
        search_path: str,
        readable: list[str] | None,
        progress: Callable[[str], None],
    ) -> None:
        self._launcher = launcher
        self._account = account
        self._readable = readable
        self.uid = account.uid
        self.files = Path(account.home, "files")
        self.progress = progress
        self.search_path = search_path
        self._variables = {
            "PATH": search_path,
            "TMPDIR": f"{account.home}/{TEMPORARY}",
            "NO_COLOR": "1",
        }

    async def run(
        self, *argv: str, variables: Mapping[str, str] = {}, stdin: bytes = b"", cwd: str = ""
    ) -> str:
        """Returns the command's output. Raises `HelperFailed`."""
        return await run_helper(
            self._launcher,
            self._account,
            argv,
            {**self._variables, **variables},
            cwd=cwd or str(self.files),
            stdin=stdin,
            readable=self._readable,
        )

    async def shell(self, script: str, *args: str, stdin: bytes = b"") -> str:
        """Like `run`, but the script starts in the HOME."""
        command = "/bin/sh", "-c", script, "sh", *args
        return await self.run(*command, stdin=stdin, cwd=self._account.home)

    async def write(self, path: str, data: bytes) -> None:
        """`path` is relative to the HOME."""
        await self.shell('mkdir -p "$(dirname "$1")" && cat > "$1"', path, stdin=data)

    async def show_files(self) -> None:
        """Let the daemon read `files`, until the next command. Nobody else can change them."""
        await self.shell(_SHOW_FILES)


@asynccontextmanager
async def open_staging(
    launcher: Launcher, slot: int, manager: str, search_path: str, progress: Callable[[str], None]
) -> AsyncIterator[Staging]:
    """Only one task at a time may use a `slot`. `manager` is the program that is to run."""
    readable = None if landlock.why_unavailable() else _programs(manager, search_path)
    account = launcher.users.installer(slot)
    staging = Staging(launcher, account, search_path, readable, progress)
    async with _alone_in(launcher, account):
        try:
            await staging.shell(_BEGIN)
            try:
                yield staging
            except CannotStart:
                await _require_working(staging, manager)
                raise
        finally:
            with trio.move_on_after(_CLEAN_UP_SECONDS, shield=True), suppress(CannotStart):
                await staging.shell(_EMPTY_HOME)


@asynccontextmanager
async def _alone_in(launcher: Launcher, account: Account) -> AsyncIterator[None]:
    """Wait for any other daemon that has the same folder of homes, and so the same installers."""
    with (
        launcher.users.homes.occupy(account.home, from_template=False),
        open(os.open(f"{account.home}.lock", os.O_RDWR | os.O_CREAT, 0o600), "rb") as lock,
    ):
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            await trio.sleep(_POLL_SECONDS)
        yield


async def _require_working(staging: Staging, manager: str) -> None:
    """The shim of a version manager such as Volta works only in its user's own HOME."""
    await staging.shell(_BEGIN)
    try:
        await staging.run(manager, "--version")
    except CannotStart as failure:
        cause = f"{manager} does not work for the installer: {failure.cause}"
        raise CannotLock("no_package_manager", cause) from None


def _programs(manager: str, search_path: str) -> list[str]:
    """What a package manager must be able to read in order to find interpreters and compilers."""
    readable = []
    for folder in filter(os.path.isabs, search_path.split(":")):
        above, name = os.path.split(folder.rstrip("/"))
        # The shims of a version manager such as pyenv run what is installed beside them.
        readable += [above] if name == "shims" else [folder, f"{above}/include"]
        readable += program.files_of([f"{folder}/python3"], search_path, [])
    for name in manager, "node", "npm":
        readable += program.files_of([name], search_path, [])
    return readable
