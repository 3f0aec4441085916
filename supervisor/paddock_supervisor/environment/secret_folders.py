"""Gives each server the secrets in the folder of `--secrets-dir` that has its name.

A file is taken if its value is missing, or if it has changed since it was last seen. A record has
the digests of its files for that, so a change is noticed across a restart too, and a value that a
request has given stays until the file next changes.

A folder is found by a name, and anyone with control access can give that name to another command.
So the destination that a folder first served is recorded apart from the server, and outlasts it.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Final, NamedTuple

import trio

from paddock_protocol.errors import ControlError, Unavailable
from paddock_protocol.remedies import Remedy
from paddock_protocol.servers import CLIENT_SECRET, Material
from paddock_supervisor.environment.editor import Editor
from paddock_supervisor.environment.registry import Edit, Registry
from paddock_supervisor.environment.server import ManagedServer
from paddock_supervisor.environment.services import SecretSource
from paddock_supervisor.state.changes import recipient_of
from paddock_supervisor.state.identity import digest_of
from paddock_supervisor.state.records import ServerRecord

_POLL_SECONDS: Final = 1.0

_Version = Mapping[str, object]


class _Reading(NamedTuple):
    """The files of the server that had `record`, or the reason why they cannot be used."""

    record: ServerRecord
    version: _Version
    values: dict[str, str]
    error: ControlError | None = None


class SecretFolders:
    """Files are read without the write lock, so a mount that hangs does not hold it."""

    def __init__(self, files: SecretSource, registry: Registry, editor: Editor) -> None:
        self._files = files
        self._registry = registry
        self._editor = editor
        # For each server that is up to date: its record, and the version of its files.
        self._settled: dict[str, tuple[ServerRecord, _Version]] = {}

    async def watch(self) -> None:
        """Files are polled, since inotify misses network mounts and would need a watch per link."""
        while True:
            await trio.sleep(_POLL_SECONDS)
            await self.update()

    async def update(self, wanted: Callable[[ServerRecord], object] = bool) -> None:
        """Bring the wanted servers up to date. A refusal is reported, and never raised."""
        servers = self._registry.servers
        self._settled = {key: each for key, each in self._settled.items() if key in servers}
        records = list(filter(wanted, self._registry.records()))
        read = partial(self._read_changed, records)
        if records and (readings := await trio.to_thread.run_sync(read, abandon_on_cancel=True)):
            # A failed write is reported by the storage, and is tried again at the next poll.
            with suppress(ControlError):
                async with self._registry.writing():
                    await self._store(await self._plan_all(readings))

    async def fill_missing(self) -> None:
        await self.update(lambda record: record.missing)

    async def would_supply(self, record: ServerRecord) -> set[str]:
        """The names that its folder would fill, if this record were committed."""
        if self._may_serve(record):
            with suppress(ControlError):
                reading = await trio.to_thread.run_sync(self._read, record, abandon_on_cancel=True)
                return set(reading.values)
        return set()

    async def take_all(self, server_id: str) -> ServerRecord:
        """Take every file of a server, and let its folder serve its present destination."""
        while True:
            server = self._registry.get(server_id)
            reading = await trio.to_thread.run_sync(
                self._read, server.record, abandon_on_cancel=True
            )
            if not reading.values:
                raise ControlError("secret_file_refused", self._why_none(reading.record))
            async with self._registry.writing():
                if self._current(reading):
                    await self._store([(reading, await self._edit(reading, reading.values))])
                    return server.record

    def names_in_files(self, record: ServerRecord) -> set[str]:
        """The names whose stored value its folder would supply again."""
        _, version = self._settled.get(record.id, (None, {}))
        if not self._may_serve(record):
            return set()
        # A record keeps the digest of a file that has been deleted.
        return {
            name
            for name, value in _values(record.material).items()
            if name in version and record.file_digests.get(name) == digest_of(value)
        }

    def _why_none(self, record: ServerRecord) -> str:
        if names := record.material_names.flat():
            return f"{self._files.directory / record.spec.name} has no file {' or '.join(names)}"
        return f"{record.spec.name} has no secret variable or header that a file could fill"

    def _read_changed(self, records: list[ServerRecord]) -> list[_Reading]:
        readings = []
        for record in records:
            try:
                if self._settled.get(record.id) != (record, self._version(record)):
                    readings.append(self._read(record))
            except ControlError as error:
                readings.append(_Reading(record, {}, {}, error))
        return readings

    def _version(self, record: ServerRecord) -> _Version:
        names = record.material_names
        return self._files.version(record.spec.name, names) if names else {}

    def _read(self, record: ServerRecord) -> _Reading:
        """The files as they were at one moment, so that a key never gets another key's id."""
        while version := self._version(record):
            values = self._files.read(record.spec.name, record.material_names)
            if self._version(record) == version:
                return _Reading(record, version, values)
        return _Reading(record, version, {})

    def _current(self, reading: _Reading) -> ManagedServer | None:
        """Its server, unless that has changed while the files were read."""
        server = self._registry.servers.get(reading.record.id)
        return server if server and server.record is reading.record else None

    async def _plan_all(self, readings: list[_Reading]) -> list[tuple[_Reading, Edit | None]]:
        planned = []
        for reading in readings:
            if server := self._current(reading):
                try:
                    planned.append((reading, await self._plan(reading)))
                except ControlError as error:
                    self._settled.pop(reading.record.id, None)
                    _report(server, error)
        return planned

    async def _plan(self, reading: _Reading) -> Edit | None:
        """Returns None if the folder has nothing for this server."""
        if reading.error:
            raise reading.error
        old = reading.record
        taken = {
            name: value
            for name, value in reading.values.items()
            if name in old.missing.flat()
            or old.file_digests.get(name) not in (None, digest_of(value))
        }
        if reading.values and self._may_serve(old):
            return await self._edit(reading, taken)
        if taken:
            cause = f"the secret files of {old.spec.name} have served another command or URL"
            remedy = Remedy("take_secret_files", old.spec.name)
            raise ControlError("secret_file_refused", cause, remedy=remedy)
        return None

    async def _edit(self, reading: _Reading, taken: Mapping[str, str]) -> Edit:
        old = reading.record
        seen = {name: digest_of(value) for name, value in reading.values.items()}
        material = _with_values(old, taken)
        return await self._editor.draft_from_files(old, material, old.file_digests | seen)

    async def _store(self, planned: Sequence[tuple[_Reading, Edit | None]]) -> None:
        """All servers share one commit, since each commit rewrites the whole mirror."""
        edits = [edit for _, edit in planned if edit]
        served = {edit.record.spec.name: _destination(edit.record) for edit in edits}
        await self._registry.bind_secret_folders(served)
        if changed := [edit for edit in edits if edit.new is not edit.old]:
            await self._registry.commit(changed)
        for reading, _ in planned:
            server = self._registry.servers[reading.record.id]
            server.refused_files = None
            self._settled[reading.record.id] = server.record, reading.version

    def _may_serve(self, record: ServerRecord) -> bool:
        return self._registry.secret_folders.get(record.spec.name) in (None, _destination(record))


def _destination(record: ServerRecord) -> str:
    return digest_of(json.dumps(recipient_of(record.spec)))


def _values(material: Material) -> dict[str, str]:
    secret = {CLIENT_SECRET: material.client_secret} if material.client_secret else {}
    return {**(material.env or {}), **(material.headers or {}), **secret}


def _with_values(record: ServerRecord, values: Mapping[str, str]) -> Material:
    names, old = record.material_names, record.material
    return Material(
        (old.headers or {}) | {name: values[name] for name in names.headers if name in values},
        (old.env or {}) | {name: values[name] for name in names.env if name in values},
        (values.get(CLIENT_SECRET) if names.client_secret else None) or old.client_secret,
    ).normalized()


def _report(server: ManagedServer, error: ControlError) -> None:
    """A harness is not told the cause, which may name a file that the agent can read."""
    cause = f"cannot use its secret files: {error.cause}"
    if not server.refused_files or server.refused_files.cause != cause:
        server.refused_files = Unavailable(cause, error.remedy)
        server.monitor.report("credentials.refused", cause, remedy=error.remedy)
