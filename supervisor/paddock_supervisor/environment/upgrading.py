"""Gives a locked server a new lock, which is put in force only once the server has started with it.

The new releases are installed while the old process still serves. That process is then stopped,
since two processes of one server would compete for its ports and files, and the new one is tried
by a `ManagedServer` of its own, which no session can reach.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import trio
from msgspec.structs import replace

from paddock_protocol import pins
from paddock_protocol.errors import ControlError, Fenced, Unavailable
from paddock_protocol.packages import PackageLock, Upgrade, UpgradeRequest, VersionChange
from paddock_protocol.pins import Pin, PinChange
from paddock_protocol.remedies import Remedy
from paddock_protocol.shapes import InvalidField
from paddock_protocol.status import FeedQuery
from paddock_supervisor.environment.editor import Editor
from paddock_supervisor.environment.inspection import Inspection
from paddock_supervisor.environment.lifecycle import LifecycleLock
from paddock_supervisor.environment.server import ManagedServer
from paddock_supervisor.environment.services import Services
from paddock_supervisor.packages import as_written
from paddock_supervisor.packages.manager import CannotLock, Resolved
from paddock_supervisor.process import CannotStart
from paddock_supervisor.state.listing_files import ListingFiles
from paddock_supervisor.state.stored import Amendment, StoredServer


class Upgrader:
    """Performs one upgrade of one server."""

    def __init__(
        self, server: ManagedServer, services: Services, editor: Editor, lock: LifecycleLock
    ) -> None:
        self._server = server
        self._services = services
        self._installer = services.installer
        self._editor = editor
        self._lifecycle = lock
        self._old = server.record

    async def upgrade(self, request: UpgradeRequest) -> Upgrade:
        old, package, installer = self._old, self._server.package, self._installer
        self._server.require_baseline()
        earlier = self._validate(request)
        if not request.dry_run:
            await self._lifecycle.require_free()
        with self._in_progress(reports_failure=not request.dry_run):
            installer.launcher.users.require_server_user()
            await as_written.require_no_other_source(installer.launcher, old, old.locked_request)
            if request.dry_run and earlier:
                return self._reply(Resolved(earlier))
            if request.dry_run:
                return self._reply(await installer.resolve(old, request.version, package.set_step))
            if refusal := self._server.why_unavailable(even_if_disabled=True):
                raise CannotStart(refusal.cause, refusal.remedy)
            resolved = await installer.install(old, package.set_step, earlier, request.version)
            with installer.store.using(installer.entry_of(old, resolved.lock)):
                is_new = _version_changes(old.lock, resolved.lock)
                return self._reply(resolved, await self._switch(resolved) if is_new else [])

    def _validate(self, request: UpgradeRequest) -> PackageLock | None:
        """Returns the lock that an undo goes back to."""
        if self._old.package_request is None:
            raise self._server.package.not_found()
        if request.undo and request.version:
            raise InvalidField("version", "cannot be given with `undo`")
        if request.undo and self._old.previous_lock is None:
            raise ControlError("package_not_found", "the server has had no earlier lock")
        return self._old.previous_lock if request.undo else None

    @contextmanager
    def _in_progress(self, *, reports_failure: bool) -> Iterator[None]:
        package, name = self._server.package, self._old.spec.name
        if package.step:
            cause = f"its package is being changed: {package.step}"
            raise ControlError("environment_busy", cause, None, Remedy("wait_for_install", name))
        package.set_step("beginning an upgrade")
        try:
            yield
        except CannotLock as refusal:
            raise package.not_found(refusal.reason) from None
        except CannotStart as error:
            stays = f", which stays at {self._old.lock.version}" if self._old.lock else ""
            cause = self._server.monitor.secrets.redactor.text(
                f"cannot upgrade {name}{stays}: {error.cause}"
            )
            if reports_failure:
                self._server.monitor.report("package.failed", cause, remedy=error.remedy)
            raise ControlError("package_failed", cause, None, error.remedy) from None
        finally:
            package.set_step(None)
            self._installer.drop_unneeded()

    async def _switch(self, resolved: Resolved) -> list[PinChange]:
        """Returns how the tools have changed. No Run can begin in the meantime."""
        server, old, lock = self._server, self._old, resolved.lock
        async with self._lifecycle.change():
            server.package.set_step("listing its present tools")
            before, _ = await Inspection(server).current_pins() if old.lock else (None, None)
            server.package.set_step(f"trying {lock.name} {lock.version}")
            server.record.require_revision(old.revision)
            refusal = Unavailable(f"server {old.spec.name} is being upgraded")
            with server.paused(refusal):
                for closing in server.interrupt(refusal):
                    await closing.wait_until_gone()
                after = await self._try(lock)
                message = resolved.message(old.lock)
                await self._editor.store_lock(old.id, old.revision, lock, message)
        # If the old release no longer starts, the approved tools are all that is known of it.
        return pins.differences(before or old.pins or {}, after)

    async def _try(self, lock: PackageLock) -> dict[str, Pin]:
        async def store_nothing(server_id: str, amendment: Amendment) -> bool:
            return False

        candidate = replace(self._server.record, lock=lock, pins=None)
        candidate = replace(candidate, settings=replace(candidate.settings, pin_tools=False))
        services = copy.copy(self._services)
        services.listing_files = ListingFiles(workdir=services.listing_files.workdir)
        stored = StoredServer(candidate, store_nothing, baseline=services.baseline)
        async with trio.open_nursery() as nursery:
            trial = ManagedServer(stored, services, nursery.start_soon, lambda: False, None)
            trial.monitor.mute()
            try:
                tools, outcome = await Inspection(trial).current_pins()
            finally:
                trial.retire(Fenced("the trial has ended"))
        if tools is None:
            async for page in trial.monitor.log.read(FeedQuery()):
                for line in page:
                    self._server.monitor.log.add_redacted(line.stream, [line.text])
            remedy = outcome.remedy or Remedy("read_logs", candidate.spec.name)
            raise CannotStart(f"{lock.version} does not start: {outcome.cause}", remedy)
        return tools

    def _reply(self, resolved: Resolved, tools: Sequence[PinChange] = ()) -> Upgrade:
        old, lock, record = self._old.lock, resolved.lock, self._server.record
        return Upgrade(
            name=lock.name,
            before=old.version if old else None,
            after=lock.version,
            packages=_version_changes(old, lock),
            tools=list(tools),
            revision=record.revision,
            awaits_approval=bool(record.pins and any(each.new for each in tools)),
            note=resolved.note,
        )


def _version_changes(old: PackageLock | None, new: PackageLock) -> list[VersionChange]:
    """A release whose files were replaced counts as changed, and one that gained a wheel does not.

    npm's tree may hold a package in several versions, which are then listed together.
    """

    def summarize(lock: PackageLock | None) -> tuple[dict[str, str], dict[str, set[str]]]:
        versions: dict[str, set[str]] = defaultdict(set)
        hashes: dict[str, set[str]] = defaultdict(set)
        for package in (*lock.packages, *lock.npm_packages) if lock else ():
            versions[package.name].add(package.version)
            hashes[package.name].update(package.hashes)
        return {name: ", ".join(sorted(each)) for name, each in versions.items()}, hashes

    (before, old_hashes), (after, new_hashes) = summarize(old), summarize(new)
    return [
        VersionChange(name, before.get(name), after.get(name))
        for name in sorted(before | after)
        if before.get(name) != after.get(name) or old_hashes[name] - new_hashes[name]
    ]
