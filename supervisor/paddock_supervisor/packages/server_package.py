"""One server's package: it is locked and installed at first need, and then run directly.

Every server has a `ServerPackage`, so some imports here wait until a command names a package.
"""

import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Final

import trio
from msgspec.structs import replace

from paddock_protocol.errors import ControlError, Refusal, Unavailable
from paddock_protocol.package_commands import read_command, request_of
from paddock_protocol.packages import NotLocked, Package, PackageLock
from paddock_protocol.remedies import Remedy
from paddock_supervisor.base.tasks import StartSoon
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.packages.command import Command, run_directly, with_variables
from paddock_supervisor.packages.installer import Installer
from paddock_supervisor.packages.manager import CannotLock
from paddock_supervisor.packages.store_writes import is_write_to_store
from paddock_supervisor.process import CannotStart
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.state.stored import StoredServer

_log: Final = logging.getLogger("paddock")

# A request waits this many times --connect-timeout for an install. By default, that still ends
# before the Python client gives up.
_INSTALL_TIMEOUTS: Final = 3
# These are found only by resolving, which takes too long to do again at each start.
_LASTING_REASONS: Final = ("dependency_not_from_registry", "unsupported_lock")


class _Install:
    """An install has a task of its own, so that it goes on when a harness stops waiting for it."""

    def __init__(self, record: ServerRecord) -> None:
        self.record = record
        self.scope = trio.CancelScope()
        self.done = trio.Event()
        self.outcome: PackageLock | Exception = CannotStart("its install was interrupted")


class ServerPackage:
    """`step` says what an install or an upgrade is doing, and is None when there is none."""

    def __init__(
        self, stored: StoredServer, installer: Installer, monitor: Monitor, start_soon: StartSoon
    ) -> None:
        self._stored = stored
        self._installer = installer
        self._monitor = monitor
        self._start_soon = start_soon
        self._install: _Install | None = None
        self._last_reason: tuple[int, NotLocked] | None = None
        self._unlockable: tuple[object, NotLocked] | None = None
        self._registry_variables: Mapping[str, str] = {}
        self._install_ended_at = 0.0
        self.step: str | None = None

    def describe(self) -> Package | None:
        record = self._stored.record
        if (lock := record.lock) is None:
            return None
        installed = self._installer.find(record, lock) is not None
        return Package(lock.ecosystem, lock.name, lock.version, installed)

    def not_found(self, reason: NotLocked | None = None) -> ControlError:
        """The error for a request that needs the server to be locked."""
        record = self._stored.record
        if reason := reason or self.why_not_locked():
            cause = f"runs as written, because {reason.cause}"
        elif record.package_request:
            cause = "is not locked until its first check or start"
        else:
            cause = "is not started by npx or uvx"
        return ControlError("package_not_found", f"server {record.spec.name} {cause}")

    def why_not_locked(self) -> NotLocked | None:
        """A reason that lies in files is known only from the server's last start."""
        record = self._stored.record
        request = read_command(record.spec.command, record.spec.args)
        if request is None or isinstance(request, NotLocked):
            return request
        if record.settings.install == "launcher":
            return NotLocked("launcher", "its `install` setting is `launcher`")
        if self._last_reason and self._last_reason[0] == record.revision:
            return self._last_reason[1]
        from paddock_supervisor.packages import as_written

        return as_written.reason_in_variables(record, request)

    @asynccontextmanager
    async def to_start(self, record: ServerRecord) -> AsyncIterator[Command]:
        """Yields what to start a process from. Its files stay until the block is left."""
        if request_of(record.spec.command, record.spec.args) is None:
            yield Command(record)
            return
        from paddock_supervisor.packages import data_files

        launcher, store = self._installer.launcher, self._installer.store
        request, lock = record.package_request, await self.ensure_installed(record)
        if not (request and lock):
            record = with_variables(record, self._registry_variables) if request else record
            yield Command(await data_files.keep_outside(launcher, record, is_locked=False))
            return
        entry = self._installer.entry_of(record, lock)
        try:
            with store.using(entry):
                if (installed := store.find(entry)) is None:
                    raise CannotStart(f"the files of {lock.name} were removed from the store")
                store.open()
                record = await data_files.keep_outside(launcher, record, is_locked=True)
                yield run_directly(record, request, store.root / entry, installed)
        finally:
            self._installer.drop_unneeded()

    async def ensure_installed(self, record: ServerRecord) -> PackageLock | None:
        """The server's lock, once its files are in the store. None if it runs as written."""
        if (request := record.package_request) is None:
            return None
        from paddock_supervisor.packages import as_written

        launcher = self._installer.launcher
        launcher.users.require_server_user()
        try:
            await as_written.require_no_other_source(launcher, record, request)
            self._last_reason = None
            # Another of its processes may have got the first lock in the meantime.
            if self._stored.record.revision == record.revision:
                record = replace(record, lock=record.lock or self._stored.record.lock)
            if record.lock and self._installer.find(record, record.lock):
                return record.lock
            as_written.require_online(request)
            if self._unlockable and self._unlockable[0] == _subject(record):
                raise CannotLock(self._unlockable[1].code, self._unlockable[1].cause)
            return await self._wait_for_install(record)
        except CannotLock as refusal:
            self._last_reason = record.revision, refusal.reason
            if (allowed := self._stored.baseline.allow) and not allowed.entry_for(record.spec):
                cause = f"the baseline allows only a locked package, and {refusal.reason.cause}"
                raise CannotStart(cause, Remedy("see_baseline")) from None
            self._registry_variables = as_written.launcher_variables(
                launcher, record, request, refusal
            )
            self._monitor.log.note(f"it runs as written, because {refusal.reason.cause}")
            return None

    def explain(self, failure: Refusal) -> Refusal | None:
        """A better account of a failure, if it has to do with the package."""
        name = self._stored.record.spec.name
        if self._install:
            return Unavailable(
                f"server {name} is still being installed: {self.step}",
                Remedy("wait_for_install", name),
            )
        if self._stored.record.lock and is_write_to_store(failure.cause):
            return type(failure)(failure.cause, Remedy("write_elsewhere", name))
        return None

    def start_deadline(self, began: float, timeout: float) -> float:
        """The time that a server gets for its handshake counts from the end of its install."""
        if self._install:
            return began + timeout * _INSTALL_TIMEOUTS
        return max(began, self._install_ended_at) + timeout

    def cancel_install(self) -> None:
        if self._install:
            self._install.scope.cancel()

    def set_step(self, step: str | None) -> None:
        self.step = step

    def _report_failure(
        self, record: ServerRecord, error: CannotStart | ControlError
    ) -> CannotStart:
        remedy = error.remedy or Remedy("retry_install", record.spec.name)
        failure = CannotStart(f"cannot install {record.locked_request.name}: {error.cause}", remedy)
        self._monitor.report("package.failed", failure.cause, remedy=remedy)
        return failure

    async def _wait_for_install(self, record: ServerRecord) -> PackageLock:
        install = self._install
        if install is None or _subject(install.record) != _subject(record):
            self.cancel_install()
            self._install = install = _Install(record)
            self._start_soon(partial(self._run, install))
        await install.done.wait()
        if isinstance(install.outcome, Exception):
            raise install.outcome
        return install.outcome

    async def _run(self, install: _Install) -> None:
        record = install.record
        try:
            with install.scope:
                resolved = await self._installer.install(record, self.set_step, record.lock)
                with self._installer.store.using(self._installer.entry_of(record, resolved.lock)):
                    await self._stored.amend(partial(_with_first_lock, resolved.lock))
                self._monitor.report("package.installed", resolved.message())
                install.outcome = resolved.lock
        except CannotLock as refusal:
            # Its launcher would run the newest release, which a lock is there to prevent.
            error = CannotStart(refusal.reason.cause)
            install.outcome = self._report_failure(record, error) if record.lock else refusal
            if not record.lock and refusal.reason.code in _LASTING_REASONS:
                self._unlockable = _subject(record), refusal.reason
        except (CannotStart, ControlError) as failure:
            install.outcome = self._report_failure(record, failure)
        except Exception:
            _log.exception("an install failed", extra={"server": record.spec.name})
        finally:
            if self._install is install:
                self._install = self.step = None
            self._install_ended_at = trio.current_time()
            install.done.set()
            self._installer.drop_unneeded()


def _subject(record: ServerRecord) -> object:
    request = record.package_request
    return request and request.digest, record.lock


def _with_first_lock(lock: PackageLock, record: ServerRecord) -> ServerRecord | None:
    return replace(record, lock=lock) if _subject(record) == (lock.request, None) else None
