"""The configured servers. A change goes to the database first, then to the running server."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Final, NamedTuple

import trio
from msgspec.structs import replace

from paddock_protocol.config import CONFIGURATION_VERSION, Configuration, ConfiguredServer
from paddock_protocol.errors import ControlError, Fenced
from paddock_protocol.status import Event
from paddock_supervisor.base.tasks import Job, StartSoon
from paddock_supervisor.environment.server import ManagedServer
from paddock_supervisor.environment.services import Services
from paddock_supervisor.environment.storage import Storage
from paddock_supervisor.observe.authors import changes_between
from paddock_supervisor.state.mirror import Mirror
from paddock_supervisor.state.parts import takes_access_away
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.state.stored import Amendment, StoredServer
from paddock_supervisor.upstream.states import StateMachine

_RETRY_SECONDS: Final = 2.0


class Edit(NamedTuple):
    """The change of one server, with the type and message of its event, if it has one.

    `old` is None for a server that is created, and `new` for one that is deleted.
    """

    old: ServerRecord | None
    new: ServerRecord | None
    event: str = ""
    message: str = ""

    @property
    def record(self) -> ServerRecord:
        record = self.new or self.old
        assert record is not None
        return record


class Registry:
    def __init__(
        self, services: Services, storage: Storage, mirror: Mirror, start_soon: StartSoon
    ) -> None:
        self.storage = storage
        self.mirror = mirror
        self.servers: dict[str, ManagedServer] = {}
        self.rolling_back = False
        # The digest of the destination that each folder of `--secrets-dir` serves.
        self.secret_folders: Mapping[str, str] = {}
        self._services = services
        self._start_soon = start_soon
        self._by_name: dict[str, ManagedServer] = {}
        self._departing: dict[str, trio.Event] = {}

    def find(self, name_or_id: str) -> ManagedServer | None:
        return self.servers.get(name_or_id) or self._by_name.get(name_or_id)

    def get(self, name_or_id: str) -> ManagedServer:
        if server := self.find(name_or_id):
            return server
        raise ControlError("mcp_server_not_found", "there is no server with this name or id")

    def records(self) -> list[ServerRecord]:
        return [server.record for server in self.servers.values()]

    def departing(self) -> list[trio.Event]:
        """For each deleted server that still has processes, the event that is set when they end."""
        return list(self._departing.values())

    def configuration(self) -> Configuration:
        return self._document(ServerRecord.export_entry)

    @asynccontextmanager
    async def writing(self, first: Job | None = None) -> AsyncIterator[None]:
        """Run `first`, and then hold the write lock.

        A request that was waiting here during a fork was meant for the parent, and is refused.
        """
        servers = self.servers
        if first:
            await first()
        async with self.storage.writing():
            if self.servers is not servers:
                raise ControlError("environment_not_found", "the Environment has been forked")
            yield

    def replace_all(self, records: Iterable[ServerRecord]) -> None:
        """Serve records that are already stored. The caller has retired the previous servers."""
        self.servers = {}
        for record in records:
            self._add(record)
        self._index()
        self._services.listing_files.keep_only(self.records())

    async def commit(self, edits: Sequence[Edit]) -> None:
        """Store the edits, record their events and put them in force. The caller is `writing`.

        On return, nothing more goes out on a connection that they closed.
        """
        # A request without edits may be the retry of one that is in force but not stored yet. It
        # then fails as that one did, for as long as the database cannot be written.
        if not edits and not self.storage.error:
            return
        changed = [edit.new for edit in edits if edit.new]
        deleted = [edit.record.id for edit in edits if not edit.new]
        pairs = [(old, new) for old, new, *_ in edits if old and new]
        drafts = [self._draft_event(edit) for edit in edits if edit.event]
        to_commit = self._services.audit.to_commit(drafts)
        await self.storage.save(
            lambda store: store.save_servers(changed, deleted, to_commit),
            withdraws=not edits or bool(deleted) or any(takes_access_away(*each) for each in pairs),
        )
        for draft in drafts:
            self._services.audit.add(draft)
        for old, new in pairs:
            self._services.marks.follow_rename(old.spec.name, new.spec.name)
        closed: list[StateMachine] = []
        for server_id in deleted:
            server = self.servers.pop(server_id)
            name = server.record.spec.name
            server.revision.listing_store.delete()
            closed += server.retire(Fenced(f"server {name} has been removed"))
            self._departing[name] = server.revision.gone
        for record in changed:
            if record.id in self.servers:
                closed += self.servers[record.id].adopt(record)
            else:
                self._add(record)
        self._index()
        # A check or a token refresh has no event here, and alters nothing that is mirrored.
        is_mirrored = drafts or any(old.mirror_entry() != new.mirror_entry() for old, new in pairs)
        if is_mirrored or self.mirror.stale:
            await self.write_mirror()
        for closing in closed:
            await closing.wait_until_silent()

    async def amend(self, server_id: str, amendment: Amendment) -> bool:
        """Store what the daemon itself found out. That raises no revision, so it works in a Run."""
        async with self.storage.writing():
            server = self.servers.get(server_id)
            if not server or not (record := amendment(server.record)):
                return False
            await self.commit([Edit(server.record, record)])
        return True

    async def bind_secret_folders(self, destinations: Mapping[str, str]) -> None:
        """The caller is `writing`."""
        folders = {**self.secret_folders, **destinations}
        if folders != self.secret_folders:
            await self.storage.save(lambda store: store.save_secret_folders(folders))
            self.secret_folders = folders
            await self.write_mirror()

    async def keep_stored(self) -> None:
        """Retry failed writes of the database and the mirror, and once more at shutdown."""
        try:
            while True:
                await trio.sleep(_RETRY_SECONDS)
                await self._catch_up()
        finally:
            with trio.CancelScope(shield=True):
                await self._catch_up()

    async def _catch_up(self) -> None:
        await self.storage.try_to_catch_up()
        if self.mirror.stale:
            async with self.storage.writing():
                await self.write_mirror()

    async def write_mirror(self) -> None:
        await self._services.marks.catch_up()  # No rule is mirrored without its marks.
        if self.mirror.path:
            document = self._document(ServerRecord.mirror_entry)
            document = replace(document, secret_folders=dict(self.secret_folders) or None)
            await trio.to_thread.run_sync(self.mirror.write, document)

    def _draft_event(self, edit: Edit) -> Event:
        changes = changes_between(edit.old, edit.record, self._services.redactor) or None
        return self._services.audit.draft(edit.event, edit.message, edit.record, changes=changes)

    def _document(self, describe: Callable[[ServerRecord], ConfiguredServer]) -> Configuration:
        records = sorted(self.records(), key=lambda record: record.spec.name)
        return Configuration(CONFIGURATION_VERSION, list(map(describe, records)))

    def _add(self, record: ServerRecord) -> None:
        # A server that takes a deleted one's name probably wants its ports and files too.
        predecessor_gone = self._departing.get(record.spec.name)
        sent_calls = self._services.rate_files.load(record.id)
        self.servers[record.id] = ManagedServer(
            StoredServer(
                record, self.amend, sent_calls, self._services.baseline, self._services.marks
            ),
            self._services,
            self._start_soon,
            lambda: self.rolling_back,
            predecessor_gone,
        )

    def _index(self) -> None:
        self._services.rate_files.keep_only(self.servers)
        self._services.installer.keep_only(self.records())
        self._by_name = {server.record.spec.name: server for server in self.servers.values()}
        self._departing = {k: gone for k, gone in self._departing.items() if not gone.is_set()}
