"""Resolves and installs the packages of all of a daemon's servers, a few at a time."""

import errno
import glob
import os
import re
import shutil
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Final

import msgspec
import trio

from paddock_protocol import shapes
from paddock_protocol.package_commands import PackageRequest
from paddock_protocol.packages import PackageLock
from paddock_supervisor.packages import manager
from paddock_supervisor.packages.manager import CannotLock, NoRelease, PackageDriver, Resolved
from paddock_supervisor.packages.store import Installed, PackageStore, entry_name
from paddock_supervisor.process import CannotStart, Launcher
from paddock_supervisor.state.records import ServerRecord

if TYPE_CHECKING:
    from paddock_supervisor.packages.staging import Staging

Progress = Callable[[str], None]

# Each has a uid and a HOME of its own, so that no install script can reach another's files.
_SLOTS: Final = 3
_LONGEST_SECONDS: Final = 900


class Installer:
    """`min_release_age` is in days. The owner must start `run`."""

    def __init__(self, launcher: Launcher, store: PackageStore, min_release_age: float = 3) -> None:
        self.launcher = launcher
        self.store = store
        self._min_age = timedelta(days=min_release_age)
        self._free_slots = list(reversed(range(_SLOTS)))
        self._slots = trio.Semaphore(_SLOTS)
        self._turns: dict[tuple[str, str], trio.Lock] = {}
        self._last_resolved: dict[tuple[str, str], tuple[float, Resolved]] = {}
        self._has_garbage = trio.Event()

    async def run(self) -> None:
        """Free the space of the entries that were dropped, until cancelled."""
        while True:
            await self._has_garbage.wait()
            self._has_garbage = trio.Event()
            await trio.to_thread.run_sync(self.store.collect)

    def entry_of(self, record: ServerRecord, lock: PackageLock) -> str:
        return entry_name(lock, manager.origin_of(record))

    def find(self, record: ServerRecord, lock: PackageLock) -> Installed | None:
        """None if the lock's files are missing, or were built for an interpreter that is gone."""
        installed = self.store.find(self.entry_of(record, lock))
        if installed is None or (installed.python and not os.path.exists(installed.python)):
            return None
        built_for = installed.node_build
        is_stale = built_for and built_for != manager.node_build(manager.search_path(record))
        return None if is_stale else installed

    def keep_only(self, records: Iterable[ServerRecord]) -> None:
        """Drop the entries that these servers' locks have stopped naming."""
        locks = (
            (each, lock) for each in records for lock in (each.lock, each.previous_lock) if lock
        )
        self.store.keep_only(self.entry_of(record, lock) for record, lock in locks)
        self.drop_unneeded()

    def drop_unneeded(self) -> None:
        if self.store.set_aside_released():
            self._has_garbage.set()

    async def resolve(
        self, record: ServerRecord, version: str | None, progress: Progress
    ) -> Resolved:
        """Like `install`, but it changes nothing."""
        async with self._working(record, progress) as (_, driver):
            return await self._resolve(driver, record, version, progress)

    async def install(
        self,
        record: ServerRecord,
        progress: Progress,
        lock: PackageLock | None = None,
        version: str | None = None,
    ) -> Resolved:
        """Install `lock`, or else the newest releases that the command allows, or its `version`.

        Raises `CannotStart` or `CannotLock`. The caller must claim the entry before it awaits.
        """
        subject = record.locked_request.digest, manager.origin_of(record)
        asked_at, is_first_lock = trio.current_time(), not (lock or version or record.lock)
        turn = self._turns.setdefault(subject, trio.Lock())
        is_queued = turn.locked() or not self._free_slots
        progress("waiting for another install" if is_queued else "starting its installer")
        async with turn:
            # Servers that ask for the same thing at the same time get the same answer.
            ended_at, last = self._last_resolved.get(subject, (0.0, None))
            resolved = Resolved(lock) if lock else None
            if is_first_lock and ended_at >= asked_at:
                resolved = last
            if resolved and self.find(record, resolved.lock):
                return resolved
            self._open_store()
            self.store.set_aside_unclaimed()
            await trio.to_thread.run_sync(self.store.collect)
            async with self._working(record, progress) as (staging, driver):
                resolved = resolved or await self._resolve(driver, record, version, progress)
                if not self.find(record, resolved.lock):
                    await self._add(staging, driver, record, resolved.lock)
            if is_first_lock:
                self._last_resolved[subject] = trio.current_time(), resolved
            return resolved

    def _python_folders(self, request: PackageRequest) -> list[str]:
        """The folders, newest first, of the Pythons that uvx finds though the PATH lacks them."""
        data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
        own = "" if self.launcher.users.are_separate else f"{data}/uv/python"
        managed = os.path.expanduser(os.environ.get("UV_PYTHON_INSTALL_DIR") or own)
        folders = glob.glob(f"{glob.escape(managed)}/cpython-*/bin") if managed else []
        python = request.python or ""
        named = [os.path.dirname(python)] if os.path.isabs(python) else []
        folders.sort(key=lambda each: _numbers(each.rpartition("cpython-")[2]), reverse=True)
        return named + folders

    def _open_store(self) -> None:
        try:
            self.store.open()
        except OSError as error:
            cause = f"the daemon cannot make --server-packages {self.store.root}: {error.strerror}"
            if error.errno in (errno.EACCES, errno.EROFS):
                raise CannotLock("no_store", cause) from None
            raise CannotStart(cause) from None

    async def _add(
        self, staging: "Staging", driver: PackageDriver, record: ServerRecord, lock: PackageLock
    ) -> None:
        count = len(lock.packages)
        staging.progress(
            f"installing {lock.name} {lock.version} ({count} package{'s' * (count > 1)})"
        )
        finish = await driver.install(lock)
        staging.progress("copying it into the store")
        await staging.show_files()
        entry = self.entry_of(record, lock)
        await trio.to_thread.run_sync(self.store.add, entry, staging.files, staging.uid, finish)

    async def _resolve(
        self, driver: PackageDriver, record: ServerRecord, version: str | None, progress: Progress
    ) -> Resolved:
        progress(f"resolving {record.locked_request.name}")
        try:
            before = shapes.now() - self._min_age if self._min_age else None
            resolved = await driver.resolve(version, before)
        except NoRelease:
            if not self._min_age:
                raise
            note = "the newest releases were taken, since none that fit is dated as old enough"
            return (await driver.resolve(version, None))._replace(note=note)
        # The minimum age must not make an upgrade take back a release that the operator chose.
        current = record.lock
        is_older = current and _numbers(resolved.lock.version) < _numbers(current.version)
        return Resolved(current) if current and is_older and before and not version else resolved

    @asynccontextmanager
    async def _working(
        self, record: ServerRecord, progress: Progress
    ) -> AsyncIterator[tuple["Staging", PackageDriver]]:
        # Only a daemon that installs something pays for importing this.
        from paddock_supervisor.packages.staging import open_staging

        request = record.locked_request
        program, path = manager.find_manager(record, request), manager.search_path(record)
        if request.ecosystem == "pypi":
            path = ":".join([*self._python_folders(request), path])
        async with self._slots:
            slot = self._free_slots.pop()
            try:
                with trio.fail_after(_LONGEST_SECONDS):
                    async with open_staging(
                        self.launcher, slot, program, path, progress
                    ) as staging:
                        yield staging, _driver_for(request, program, staging)
            except trio.TooSlowError:
                raise CannotStart(f"it took more than {_LONGEST_SECONDS} s") from None
            except OSError as error:
                cause = f"cannot copy it to {self.store.root}: {error.strerror}"
                raise CannotStart(cause) from None
            except (NoRelease, msgspec.DecodeError) as error:
                raise CannotStart(str(error)) from None
            except shapes.InvalidField as error:
                cause = f"a lock cannot hold its {error.field}"
                raise CannotLock("unsupported_lock", cause) from None
            finally:
                self._free_slots.append(slot)


def _driver_for(request: PackageRequest, program: str, staging: "Staging") -> PackageDriver:
    from paddock_protocol.presets import preset_for
    from paddock_supervisor.packages.npm import Npm
    from paddock_supervisor.packages.uv import Uv
    from paddock_supervisor.packages.uv_with_npm import UvWithNpm

    if request.ecosystem == "npm":
        return Npm(program, staging, request)
    uv, preset = Uv(program, staging, request), preset_for(request.ecosystem, request.name)
    if preset and preset.npm_folders and (npm := shutil.which("npm", path=staging.search_path)):
        return UvWithNpm(uv, npm, staging, preset.npm_folders)
    return uv


def _numbers(version: str) -> list[int]:
    """The numbers that a version begins with, for comparing it with another."""
    return [int(number) for number in re.split(r"[^0-9.]", version)[0].split(".") if number]
