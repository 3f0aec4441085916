"""The holders of the lifecycle lock: any number of Runs, or one rollback."""

import secrets
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Final, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from paddock_protocol import limits
from paddock_protocol.errors import ControlError
from paddock_protocol.lifecycle import DEFAULT_LEASE_SECONDS, LeaseKind
from paddock_protocol.status import Lock, LockHolder
from paddock_supervisor.base.files import write_in_place

# Without its optional fields, a record takes less than 192 bytes as JSON.
_RESERVE_BYTES: Final = 192 * limits.LEASES


class RequestKey(NamedTuple):
    """The digests of an idempotency key, and of the request that carried it."""

    key: str
    request: str


class LeaseRecord(Struct, frozen=True, omit_defaults=True):
    """The times are those of the wall clock, so a lease also expires while the daemon is down."""

    id: str
    kind: LeaseKind
    ttl_seconds: int
    acquired_at: datetime
    expires_at: datetime
    label: str | None = None
    # It is stored with the lease, so that a retry finds the lease even after a restart.
    request_key: RequestKey | None = None
    cwd: str | None = None

    def __str__(self) -> str:
        return f"{self.kind} {self.id}" + (f" ({self.label})" if self.label else "")


class Leases:
    """A set of leases, and the rules for changing it. No method changes the set itself."""

    def __init__(self, records: Iterable[LeaseRecord]) -> None:
        self.records = {record.id: record for record in records}

    def held_for(self, kind: LeaseKind) -> bool:
        return any(record.kind == kind for record in self.records.values())

    def to_status(self) -> Lock:
        holders = [
            LockHolder(record.id, record.kind, record.acquired_at, record.expires_at, record.label)
            for record in self.records.values()
        ]
        return Lock(holders[0].kind if holders else "free", holders)

    def started_with(self, key: str) -> LeaseRecord | None:
        """The lease that was granted to a request with this idempotency key."""
        for record in self.records.values():
            if record.request_key and record.request_key.key == key:
                return record
        return None

    def require_free(self) -> None:
        if holders := self.to_status().holders:
            last = max(holders, key=lambda holder: holder.expires_at)
            raise ControlError(
                "environment_busy",
                f"the Environment is locked by {last.kind} {last.id} until "
                f"{last.expires_at:%Y-%m-%dT%H:%M:%SZ}, unless that is released or renewed",
                {"holders": msgspec.to_builtins(holders)},
            )

    def grant(self, kind: LeaseKind, ttl_seconds: int | None, now: datetime) -> LeaseRecord:
        if kind == "rollback" or self.held_for("rollback"):
            self.require_free()
        if len(self.records) >= limits.LEASES:
            raise ControlError("limit_exceeded", f"{limits.LEASES} Runs are open already")
        ttl = ttl_seconds or DEFAULT_LEASE_SECONDS
        lease_id = f"{kind}_{secrets.token_hex(10)}"
        return LeaseRecord(lease_id, kind, ttl, now, now + timedelta(seconds=ttl))

    def renew(
        self, kind: LeaseKind, lease_id: str, ttl_seconds: int | None, now: datetime
    ) -> LeaseRecord:
        lease = self.find(kind, lease_id)
        ttl = ttl_seconds or lease.ttl_seconds
        return replace(lease, ttl_seconds=ttl, expires_at=now + timedelta(seconds=ttl))

    def find(self, kind: LeaseKind, lease_id: str) -> LeaseRecord:
        lease = self.records.get(lease_id)
        if lease is None or lease.kind != kind:
            raise ControlError("lease_not_found", f"there is no such {kind}; it may have expired")
        return lease


class LeaseReserve:
    """A file that holds the leases while the database cannot be written, and is otherwise blank.

    It always has its full size, so it can be overwritten on a full disk. The methods block.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> list[LeaseRecord] | None:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self._path.read_bytes(), type=list[LeaseRecord])
        return None

    def write(self, leases: list[LeaseRecord] | None) -> None:
        """None blanks the file. A failure is ignored, since the leases are in force regardless."""
        data = b"" if leases is None else msgspec.json.encode(leases)
        if leases and len(data) > _RESERVE_BYTES:
            bare = [replace(each, label=None, request_key=None, cwd=None) for each in leases]
            data = msgspec.json.encode(bare)
        with suppress(OSError):
            write_in_place(self._path, data.ljust(_RESERVE_BYTES), 0o600)
