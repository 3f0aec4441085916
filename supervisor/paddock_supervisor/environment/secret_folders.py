"""Gives each server the secrets in the folder of `--secrets-dir` that has its name.

A file is taken if its value is missing, or if it has changed since it was last seen. A record has
the digests of its files for that, so a change is noticed across a restart too, and a value that a
request has given stays until the file next changes.

A folder is found by a name, and anyone with control access can give that name to another command.
So the destination that a folder first served is recorded apart from the server, and outlasts it.
"""

import json
from collections.abc import Callable, Mapping
from typing import Final

import trio

from paddock_protocol.errors import ControlError, Unavailable
from paddock_protocol.remedies import Remedy
from paddock_protocol.servers import CLIENT_SECRET, Material
from paddock_supervisor.environment.editor import Editor
from paddock_supervisor.environment.registry import Registry
from paddock_supervisor.environment.server import ManagedServer
from paddock_supervisor.environment.services import SecretSource
from paddock_supervisor.state.changes import recipient_of
from paddock_supervisor.state.identity import digest_of
from paddock_supervisor.state.records import ServerRecord

_POLL_SECONDS: Final = 1.0


class SecretFolders:
    """Files are read without the write lock, so a mount that hangs does not hold it."""

    def __init__(self, files: SecretSource, registry: Registry, editor: Editor) -> None:
        self._files = files
        self._registry = registry
        self._editor = editor
        # For each server that is up to date: its record, and the version of its files.
        self._settled: dict[str, tuple[ServerRecord, object]] = {}

    async def watch(self) -> None:
        """Files are polled, since inotify misses network mounts and would need a watch per link."""
        while True:
            await trio.sleep(_POLL_SECONDS)
            await self.update()

    async def update(self, wanted: Callable[[ServerRecord], object] = bool) -> None:
        """Bring the wanted servers up to date. A refusal is reported, and never raised."""
        servers = self._registry.servers
        self._settled = {key: each for key, each in self._settled.items() if key in servers}
        records = [record for record in self._registry.records() if wanted(record)]
        if not records:
            return
        stale = await trio.to_thread.run_sync(self._stale_among, records, abandon_on_cancel=True)
        for server in filter(None, map(self._registry.servers.get, stale)):
            try:
                await self._take(server, on_request=False)
            except ControlError as error:
                _report(server, error)

    async def fill_missing(self) -> None:
        await self.update(lambda record: record.missing)

    async def take_all(self, server_id: str) -> ServerRecord:
        """Take every file of a server, and let its folder serve its present destination."""
        server = self._registry.get(server_id)
        while not await self._take(server, on_request=True):
            server = self._registry.get(server_id)
        return server.record

    def names_in_files(self, record: ServerRecord) -> set[str]:
        """The names whose stored value its folder would supply again."""
        _, version = self._settled.get(record.id, (None, None))
        if not (version and self._may_serve(record)):
            return set()
        stored = _values(record.material).items()
        return {name for name, value in stored if record.file_digests.get(name) == digest_of(value)}

    def _stale_among(self, records: list[ServerRecord]) -> list[str]:
        def is_settled(record: ServerRecord) -> bool:
            try:
                return self._settled.get(record.id) == (record, self._version(record))
            except ControlError:
                return False

        return [record.id for record in records if not is_settled(record)]

    def _version(self, record: ServerRecord) -> object:
        names = record.material_names
        return self._files.version(record.spec.name, names) if names else None

    def _read(self, record: ServerRecord) -> tuple[object, dict[str, str]]:
        """The files as they were at one moment, so that a key never gets another key's id."""
        while version := self._version(record):
            values = self._files.read(record.spec.name, record.material_names)
            if self._version(record) == version:
                return version, values
        return version, {}

    async def _take(self, server: ManagedServer, *, on_request: bool) -> bool:
        """Returns False if the server has changed while its files were read."""
        old = server.record
        self._settled.pop(old.id, None)
        version, values = await trio.to_thread.run_sync(self._read, old, abandon_on_cancel=True)
        if on_request and not values:
            names = ", ".join(old.material_names.flat()) or "any secret, since it names none"
            raise ControlError("secret_file_refused", f"{old.spec.name} has no file for {names}")
        digests = {name: digest_of(value) for name, value in values.items()}
        taken = {
            name: value
            for name, value in values.items()
            if on_request
            or name in old.missing.flat()
            or old.file_digests.get(name, digests[name]) != digests[name]
        }
        if values and (on_request or self._may_serve(old)):
            async with self._registry.writing():
                if self._registry.servers.get(old.id) is not server or server.record is not old:
                    return False
                await self._registry.bind_secret_folder(old.spec.name, _destination(old))
                material = _with_values(old, taken)
                await self._editor.store_files(old, material, old.file_digests | digests)
        elif taken:
            raise ControlError(
                "secret_file_refused",
                f"the secret files of {old.spec.name} have served another command or URL",
                remedy=Remedy("take_secret_files", old.spec.name),
            )
        server.refused_files = None
        # A record that has just changed is looked at once more, and is then found up to date.
        self._settled[old.id] = old, version
        return True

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
