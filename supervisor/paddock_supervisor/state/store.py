"""The database: identity, servers with their credentials, and leases. It is the truth."""

import os
import sqlite3
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Final, NamedTuple, TypeVar

import msgspec

from paddock_protocol.errors import ControlError
from paddock_supervisor.base.files import CannotServe
from paddock_supervisor.state.identity import Identity
from paddock_supervisor.state.leases import LeaseRecord
from paddock_supervisor.state.records import ServerRecord

T = TypeVar("T")

FORMAT_VERSION: Final = 2

_TABLES: Final = ("identity", "servers", "leases")


class Contents(NamedTuple):
    """`moved` are the servers that a migration has just given a uid of their own."""

    identity: Identity
    servers: list[ServerRecord]
    leases: list[LeaseRecord]
    moved: Sequence[ServerRecord] = ()


class Store:
    """Every method blocks, and is one transaction. One thread at a time may call them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        os.close(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600))
        self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)

    def load(self) -> Contents | None:
        """None for a new database. One that cannot be used is left as it is."""
        try:
            return self._load()
        except (sqlite3.Error, msgspec.DecodeError, ValueError, TypeError) as error:
            raise CannotServe(
                f"cannot read the database {self.path}: it is corrupt ({error})"
            ) from None

    def reset(self, identity: Identity, servers: Sequence[ServerRecord]) -> None:
        """Begin afresh, leaving no byte of what was there."""
        statements: list[tuple[str, tuple[str, ...]]] = []
        for table in _TABLES:
            columns = "id TEXT PRIMARY KEY, document TEXT NOT NULL"
            statements.append((f"CREATE TABLE IF NOT EXISTS {table} ({columns})", ()))
            statements.append((f"DELETE FROM {table}", ()))
        statements.append((f"PRAGMA user_version = {FORMAT_VERSION}", ()))
        statements.append(_upsert("identity", "self", identity))
        self._commit([*statements, *(_upsert("servers", each.id, each) for each in servers)])

    def save_identity(self, identity: Identity) -> None:
        self._commit([_upsert("identity", "self", identity)])

    def save_servers(self, changed: Iterable[ServerRecord], deleted: Iterable[str]) -> None:
        deletions = [("DELETE FROM servers WHERE id = ?", (each,)) for each in deleted]
        self._commit([*deletions, *(_upsert("servers", each.id, each) for each in changed)])

    def save_leases(self, leases: Iterable[LeaseRecord]) -> None:
        rows = [_upsert("leases", lease.id, lease) for lease in leases]
        self._commit([("DELETE FROM leases", ()), *rows])

    def close(self) -> None:
        self._database.close()

    def _load(self) -> Contents | None:
        execute = self._database.execute
        (version,) = execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise CannotServe(
                f"cannot read the database {self.path}: a newer Paddock wrote it in format "
                f"{version}, and this one reads format {FORMAT_VERSION}"
            )
        if (verdict := execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
            raise ValueError(verdict)
        # Freed pages are zeroed, and the rollback journal is deleted at each commit, so that a
        # removed secret is in no file. EXTRA makes that deletion, and so the commit, durable.
        execute("PRAGMA secure_delete = ON")
        execute("PRAGMA synchronous = EXTRA")
        execute("PRAGMA temp_store = MEMORY")
        execute("PRAGMA cache_size = -256")
        if version == 0 and not execute("SELECT 1 FROM sqlite_master").fetchone():
            return None
        (identity,) = self._rows("identity", Identity)
        servers, leases = self._rows("servers", ServerRecord), self._rows("leases", LeaseRecord)
        if version == FORMAT_VERSION:
            return Contents(identity, servers, leases)
        # In format 1, the server user ran every server.
        servers = [record.housed("server") for record in servers]
        rows = [_upsert("servers", each.id, each) for each in servers]
        self._commit([*rows, (f"PRAGMA user_version = {FORMAT_VERSION}", ())])
        moved = [record for record in servers if record.run_as == "private"]
        return Contents(identity, servers, leases, moved)

    def _rows(self, table: str, shape: type[T]) -> list[T]:
        rows = self._database.execute(f"SELECT document FROM {table} ORDER BY rowid")
        return [msgspec.json.decode(document, type=shape) for (document,) in rows]

    def _commit(self, statements: Iterable[tuple[str, tuple[str, ...]]]) -> None:
        try:
            with self._database:
                self._database.execute("BEGIN IMMEDIATE")
                for statement in statements:
                    self._database.execute(*statement)
        except sqlite3.Error as error:
            message = f"cannot write the database {self.path}: {error}; nothing has changed"
            raise ControlError("storage_failed", message) from None


def _upsert(table: str, key: str, document: object) -> tuple[str, tuple[str, ...]]:
    # Not REPLACE, which would move the row: servers are listed in the order of their creation.
    on_conflict = "ON CONFLICT (id) DO UPDATE SET document = excluded.document"
    return (
        f"INSERT INTO {table} VALUES (?, ?) {on_conflict}",
        (key, msgspec.json.encode(document).decode()),
    )
