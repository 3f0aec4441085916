"""An Environment: its servers, sessions and lifecycle lock. The agent package enters here."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

import trio
from msgspec.structs import replace

from paddock_protocol import __version__, shapes
from paddock_protocol.errors import ControlError, Unavailable
from paddock_protocol.packages import Upgrade, UpgradeRequest
from paddock_protocol.remedies import Remedy
from paddock_protocol.servers import AuthorizationCallback, AuthorizationStart, Check, Rotation
from paddock_supervisor.base.tasks import StartSoon
from paddock_supervisor.environment.editor import Editor
from paddock_supervisor.environment.inspection import Inspection
from paddock_supervisor.environment.lifecycle import LifecycleLock
from paddock_supervisor.environment.marks import NamedMarks
from paddock_supervisor.environment.registry import Registry
from paddock_supervisor.environment.server import ManagedServer
from paddock_supervisor.environment.services import Services
from paddock_supervisor.environment.sessions import SessionTable
from paddock_supervisor.environment.storage import Storage
from paddock_supervisor.environment.tokens import Tokens
from paddock_supervisor.observe.authors import current_author
from paddock_supervisor.state.changes import restore
from paddock_supervisor.state.identity import Identity
from paddock_supervisor.state.mirror import Mirror
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.state.store import Contents, Store
from paddock_supervisor.upstream.states import StateMachine

if TYPE_CHECKING:
    from paddock_supervisor.environment.secret_folders import SecretFolders


class Environment:
    """Use `open_environment`. `on_fork` is called with each new identity, and may block."""

    def __init__(
        self,
        services: Services,
        store: Store,
        mirror: Mirror,
        contents: Contents,
        start_soon: StartSoon,
    ) -> None:
        self.storage = Storage(store, services.audit, self._contents)
        self.registry = registry = Registry(services, self.storage, mirror, start_soon)
        self._services = services
        self.audit = services.audit
        self.budget = services.budget
        self.launcher = services.launcher
        self.redactor = services.redactor
        self.marks = NamedMarks(registry, services)
        self.lock = LifecycleLock(registry, services.audit, contents.leases)
        self.editor = Editor(registry, self.lock, services)
        registry.secret_folders = contents.secret_folders
        self.secret_folders: SecretFolders | None = None
        if files := services.secret_files:
            # Only a daemon that has `--secrets-dir` pays for this import.
            from paddock_supervisor.environment import secret_folders

            self.secret_folders = secret_folders.SecretFolders(files, registry, self.editor)
            self.editor.after_change = self.secret_folders.fill_missing
            self.editor.from_files = self.secret_folders.would_supply
        self.sessions = SessionTable(registry.find, services)
        self.tokens = Tokens(registry, services.audit, contents.identity)
        self.baseline = services.baseline
        self.on_fork: Callable[[Identity], None] = lambda identity: None
        self.state_outlasts_reboot = True
        self.started_at = shapes.now()
        self._adopt_identity(contents.identity, contents.servers)
        for record in contents.moved:
            self.editor.report_move(None, record)

    @property
    def identity(self) -> Identity:
        return self.tokens.identity

    def inspect(self, server_id: str) -> Inspection:
        """The holder of a limited token learns only what is known without starting the server."""
        author = current_author()
        return Inspection(self.registry.get(server_id), may_start=not (author and author.token))

    def lost_at_reboot(self, record: ServerRecord) -> tuple[str, ...]:
        """The names of the stored secrets that would be missing after a reboot."""
        if self.state_outlasts_reboot:
            return ()
        in_files = self.secret_folders.names_in_files(record) if self.secret_folders else ()
        return tuple(name for name in record.credential_names().stored if name not in in_files)

    async def check(self, server_id: str) -> Check:
        await self.lock.require_free()
        server = self.registry.get(server_id)
        before = server.record
        check = await Inspection(server).check()

        def keep(record: ServerRecord) -> ServerRecord | None:
            is_current = (record.revision, record.material) == (before.revision, before.material)
            return replace(record, last_check=check) if is_current else None

        if await self.registry.amend(before.id, keep):
            server.monitor.report("server.checked", check.status)
        return check

    async def upgrade(self, server_id: str, request: UpgradeRequest) -> Upgrade:
        # Only a daemon that is asked for an upgrade pays for importing this.
        from paddock_supervisor.environment.upgrading import Upgrader

        server = self.registry.get(server_id)
        return await Upgrader(server, self._services, self.editor, self.lock).upgrade(request)

    async def rotate(self, server_id: str, rotation: Rotation) -> ServerRecord:
        if not rotation.from_files:
            if rotation.material is None:
                raise shapes.InvalidField("material", "required, unless fromFiles is true")
            return await self.editor.rotate(server_id, rotation.material)
        if rotation.material is not None:
            raise shapes.InvalidField("material", "cannot be given with fromFiles")
        if self.secret_folders is None:
            cause = "the daemon has no folder of secrets"
            remedy = Remedy("set_daemon_flag", values=("--secrets-dir DIR",))
            raise ControlError("secret_file_refused", cause, remedy=remedy)
        return await self.secret_folders.take_all(server_id)

    async def start_authorization(self, server_id: str) -> AuthorizationStart:
        await self.lock.require_free()
        return await self._oauth_server(server_id).vault.authorizer.begin()

    async def complete_authorization(
        self, server_id: str, callback: AuthorizationCallback
    ) -> ServerRecord:
        # No lease is granted while the code is exchanged for tokens. Other changes go on.
        async with self.lock.change():
            server = self._oauth_server(server_id)
            revision, credentials = await server.vault.authorizer.complete(callback)
            return await self.editor.store_grant(server.record.id, revision, credentials)

    async def restart(self, server_id: str) -> ManagedServer:
        server = self.registry.get(server_id)
        server.monitor.report("server.restarted", "restarted on request")
        for closing in server.restart():
            await closing.wait_until_gone()
        if server.record.settings.isolation == "shared" and not server.why_unavailable():
            await Inspection(server).list_tools()
        return server

    async def set_suspended(self, server_id: str, suspended: bool) -> ManagedServer:
        server = self.registry.get(server_id)
        await self.editor.set_suspended(server.record.id, suspended)
        return server

    async def fork(self, environment_id: str, control_token: str | None = None) -> Identity:
        shapes.validate_environment_id(environment_id)
        async with self.registry.writing():
            if environment_id in (self.identity.environment_id, *self.identity.ancestors):
                problem = "is this Environment's, or an ancestor's"
                raise shapes.InvalidField("environmentId", problem)
            # The schema's pattern ends in `$`, which lets a trailing newline through.
            if control_token and (control_token[-1] == "\n" or self.identity.knows(control_token)):
                problem = "must be one word, and no token of this Environment or an ancestor"
                raise shapes.InvalidField("controlToken", problem)
            identity = self.identity.fork(environment_id, control_token)
            records = [
                restore(replace(old.mirror_entry(), suspended=False))
                for old in self.registry.records()
            ]
            contents = Contents(identity, records, [], secret_folders=self.registry.secret_folders)
            await self.storage.save(lambda store: store.rewrite(contents))
            parents = list(self.registry.servers.values())
            for server in parents:
                server.leave_to_parent()
            self.sessions.leave_to_parent()
            self.audit.restart(environment_id)
            self.lock.after_fork()
            self._adopt_identity(identity, records)
            await trio.to_thread.run_sync(self.on_fork, identity)
            await self.registry.write_mirror()
            for server in parents:
                await server.revision.gone.wait()
        if self.secret_folders:
            await self.secret_folders.fill_missing()
        return identity

    def interrupt(self) -> list[StateMachine]:
        """Fail the calls in flight, and begin to stop every connection for good."""
        cause, servers = Unavailable("the daemon is stopping"), self.registry.servers.values()
        return [closing for server in servers for closing in server.revision.fence(cause)]

    def _contents(self) -> Contents:
        leases = list(self.lock.leases.records.values())
        records, folders = self.registry.records(), self.registry.secret_folders
        return Contents(self.identity, records, leases, secret_folders=folders)

    def _adopt_identity(self, identity: Identity, records: list[ServerRecord]) -> None:
        self.tokens.adopt(identity)
        self.redactor.remember(self, [identity.control_token, identity.harness_token])
        self.registry.replace_all(records)

    def _oauth_server(self, server_id: str) -> ManagedServer:
        server = self.registry.get(server_id)
        server.require_baseline()
        if server.record.spec.authentication != "oauth":
            raise ControlError("mcp_oauth_not_configured", "authentication is not `oauth`")
        if server.record.logs_in_as_machine:
            cause = "its grant is client_credentials, with which the daemon logs in by itself"
            raise ControlError("mcp_oauth_not_configured", cause)
        return server


@asynccontextmanager
async def open_environment(
    services: Services, store: Store, mirror: Mirror, contents: Contents
) -> AsyncIterator[Environment]:
    """When the block is left, every process of every server has ended."""
    environment_id = contents.identity.environment_id
    services.audit.open(store.path.with_name("audit"), environment_id, contents.events)
    services.audit.record("daemon.started", f"Paddock {__version__} has started")
    services.marks.open(store.path.with_name("marks.json"), mirror)
    async with trio.open_nursery() as outer:
        outer.start_soon(services.audit.run)
        await outer.start(services.rate_files.run, store.path.with_name("rates"))
        await outer.start(services.launcher.run)
        outer.start_soon(services.installer.run)
        async with trio.open_nursery() as servers:
            environment = Environment(services, store, mirror, contents, servers.start_soon)
            await environment.registry.write_mirror()
            if environment.secret_folders:
                await environment.secret_folders.update()
                servers.start_soon(environment.secret_folders.watch)
            servers.start_soon(environment.registry.keep_stored)
            servers.start_soon(environment.lock.expire_in_time)
            servers.start_soon(environment.sessions.end_abandoned)
            yield environment
            for closing in environment.interrupt():
                await closing.wait_until_silent()
            servers.cancel_scope.cancel()
        outer.cancel_scope.cancel()
