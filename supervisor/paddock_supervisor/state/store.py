"""The database: identity, servers with their credentials, and leases."""

import contextlib
import copy
import os
import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Final, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from paddock_protocol.errors import ControlError
from paddock_protocol.status import Event
from paddock_supervisor.base.files import CannotServe, claim_directory
from paddock_supervisor.state.changes import restore
from paddock_supervisor.state.identity import Identity
from paddock_supervisor.state.leases import LeaseRecord
from paddock_supervisor.state.migration import Migration, is_from_earlier_release
from paddock_supervisor.state.mirror import Mirror
from paddock_supervisor.state.records import ServerRecord

T = TypeVar("T")

FORMAT_VERSION: Final = 3
DATABASE_NAME: Final = "paddock.db"

_TABLES: Final = ("identity", "servers", "leases", "events", "secret_folders")
_LOCK_NAME: Final = "state.lock"

_Statement = tuple[str, tuple[str, ...]]


class Contents(NamedTuple):
    """`events` are the last change's, which the audit trail may not have written yet.

    `moved` are the servers that a migration has just given a uid of their own.
    `secret_folders` has the digest of the destination that each folder of `--secrets-dir` serves.
    """

    identity: Identity
    servers: list[ServerRecord]
    leases: list[LeaseRecord]
    events: Sequence[Event] = ()
    moved: Sequence[ServerRecord] = ()
    secret_folders: Mapping[str, str] = {}


class Store:
    """Every method blocks, and is one transaction. One thread at a time may call them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = self._claim()
        self._connect()

    def load(self, migrate: Migration = copy.copy) -> Contents | None:
        """None for a new database. A database that cannot be used is left untouched.

        `migrate` is applied to each server that an earlier release has stored.
        """
        try:
            return self._load(migrate)
        except (sqlite3.Error, msgspec.DecodeError, ValueError, TypeError) as error:
            raise CannotServe(
                f"cannot read the database {self.path}: it is corrupt ({error})"
            ) from None

    def is_forked(self) -> bool:
        """Unlike `load`, this migrates nothing. A database that cannot be read is no fork."""
        try:
            return any(identity.ancestors for identity in self._rows("identity", Identity))
        except (sqlite3.Error, msgspec.DecodeError):
            return False

    def is_in_place(self) -> bool:
        """Whether the file has been neither deleted nor replaced. Safe in any thread."""
        return _is_same_file(self.path, self._file)

    def rewrite(self, contents: Contents) -> None:
        """Replace all of the contents. No byte of the former ones stays in the file."""
        try:
            if not self.is_in_place():
                self._reopen()
        except (OSError, CannotServe, sqlite3.Error) as error:
            raise self._failure(error) from None
        statements: list[_Statement] = []
        for table in _TABLES:
            columns = "id TEXT PRIMARY KEY, document TEXT NOT NULL"
            statements.append((f"CREATE TABLE IF NOT EXISTS {table} ({columns})", ()))
            statements.append((f"DELETE FROM {table}", ()))
        statements.append((f"PRAGMA user_version = {FORMAT_VERSION}", ()))
        statements.append(_upsert("identity", "self", contents.identity))
        statements.append(_upsert("secret_folders", "all", contents.secret_folders))
        statements += [_upsert("servers", each.id, each) for each in contents.servers]
        self._commit([*statements, *(_upsert("leases", each.id, each) for each in contents.leases)])

    def save_identity(self, identity: Identity) -> None:
        self._commit([_upsert("identity", "self", identity)])

    def save_secret_folders(self, folders: Mapping[str, str]) -> None:
        self._commit([_upsert("secret_folders", "all", folders)])

    def save_servers(
        self, changed: Iterable[ServerRecord], deleted: Iterable[str], events: Sequence[Event]
    ) -> None:
        statements: list[_Statement] = [("DELETE FROM events", ())] if events else []
        statements += [_upsert("events", str(each.seq), each) for each in events]
        statements += [("DELETE FROM servers WHERE id = ?", (each,)) for each in deleted]
        self._commit([*statements, *(_upsert("servers", each.id, each) for each in changed)])

    def save_leases(self, leases: Iterable[LeaseRecord]) -> None:
        rows = [_upsert("leases", lease.id, lease) for lease in leases]
        self._commit([("DELETE FROM leases", ()), *rows])

    def close(self) -> None:
        self._database.close()
        os.close(self._lock)

    def _claim(self) -> int:
        return claim_directory(self.path.parent, 0o700, _LOCK_NAME)

    def _connect(self) -> None:
        os.close(os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))
        self._database = sqlite3.connect(self.path, isolation_level=None, check_same_thread=False)
        self._file = self.path.stat()

    def _configure(self) -> None:
        # Freed pages are zeroed, and the rollback journal is deleted at each commit, so that a
        # removed secret is in no file. EXTRA makes that deletion, and so the commit, durable.
        self._database.executescript(
            "PRAGMA secure_delete = ON; PRAGMA synchronous = EXTRA;"
            "PRAGMA temp_store = MEMORY; PRAGMA cache_size = -256;"
        )

    def _reopen(self) -> None:
        if not _is_same_file(self.path.with_name(_LOCK_NAME), os.fstat(self._lock)):
            former, self._lock = self._lock, self._claim()
            os.close(former)
        # Whatever file is at the path now was put there by someone else, and is not read.
        self.path.unlink(missing_ok=True)
        former_database = self._database
        self._connect()
        former_database.close()
        self._configure()

    def _load(self, migrate: Migration) -> Contents | None:
        execute = self._database.execute
        (version,) = execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise CannotServe(
                f"cannot read the database {self.path}: a newer Paddock wrote it in format "
                f"{version}, and this one reads format {FORMAT_VERSION}"
            )
        if (verdict := execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise ValueError(verdict)
        self._configure()
        if version == 0 and not execute("SELECT 1 FROM sqlite_master").fetchone():
            return None
        (identity,) = self._rows("identity", Identity)
        servers, leases = self._rows("servers", ServerRecord), self._rows("leases", LeaseRecord)
        servers = [replace(record, material=record.material.normalized()) for record in servers]
        if version == FORMAT_VERSION:
            (folders,) = self._rows("secret_folders", dict[str, str])
            return Contents(identity, servers, leases, self._rows("events", Event), (), folders)
        events, moved = self._rows("events", Event) if version == 2 else [], []
        if version == 1:
            # In format 1, the server user ran every server.
            servers = [record.with_tenancy("server") for record in servers]
            moved = [record for record in servers if record.run_as == "private"]
        servers = list(map(migrate, servers))
        contents = Contents(identity, servers, leases, events, moved)
        self.rewrite(contents)
        return contents

    def _rows(self, table: str, shape: type[T]) -> list[T]:
        rows = self._database.execute(f"SELECT document FROM {table} ORDER BY rowid")
        return [msgspec.json.decode(document, type=shape) for (document,) in rows]

    def _commit(self, statements: Iterable[_Statement]) -> None:
        try:
            with self._database:
                self._database.execute("BEGIN IMMEDIATE")
                for statement in statements:
                    self._database.execute(*statement)
        except sqlite3.Error as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> ControlError:
        return ControlError("storage_failed", f"cannot write the database {self.path}: {error}")


def open_state(
    directory: Path,
    mirror: Mirror,
    environment_id: str,
    control_token: str | None,
    migrate: Migration = copy.copy,
) -> tuple[Store, Contents]:
    """Open the database in `directory`. A new one is seeded from the mirror."""
    store = Store(directory / DATABASE_NAME)
    try:
        contents = store.load(migrate) or _seed(store, mirror, environment_id, migrate)
        try:
            identity = contents.identity.with_flags(environment_id, control_token)
        except CannotServe as error:
            raise CannotServe(f"cannot use the database {store.path}: {error}") from None
        if identity != contents.identity:
            store.save_identity(identity)
    except ControlError as error:
        raise CannotServe(error.message) from None
    return store, contents._replace(identity=identity)


def holds_a_fork(directory: Path) -> bool:
    """Whether the database in `directory` was made by a fork. None is created if it is missing."""
    if not (directory / DATABASE_NAME).exists():
        return False
    with contextlib.closing(Store(directory / DATABASE_NAME)) as store:
        return store.is_forked()


def _seed(store: Store, mirror: Mirror, environment_id: str, migrate: Migration) -> Contents:
    configuration = mirror.read()
    identity = Identity.new(environment_id, seeded_from_mirror=configuration is not None)
    servers = [
        migrate(restore(entry)) if is_from_earlier_release(entry) else restore(entry)
        for entry in (configuration.servers if configuration else ())
    ]
    folders = configuration.secret_folders if configuration else None
    contents = Contents(identity, servers, [], secret_folders=folders or {})
    store.rewrite(contents)
    return contents


def _is_same_file(path: Path, file: os.stat_result) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(path.stat(), file)
    return False


def _upsert(table: str, key: str, document: object) -> _Statement:
    # Not REPLACE, which would move the row: servers are listed in the order of their creation.
    on_conflict = "ON CONFLICT (id) DO UPDATE SET document = excluded.document"
    return (
        f"INSERT INTO {table} VALUES (?, ?) {on_conflict}",
        (key, msgspec.json.encode(document).decode()),
    )
