"""The lifecycle lock: no change begins while a lease is held, and no lease during a change."""

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Final

import trio
from msgspec.structs import replace

from paddock_protocol.errors import ControlError
from paddock_protocol.lifecycle import LeaseKind
from paddock_protocol.shapes import now
from paddock_supervisor.base.tasks import Job
from paddock_supervisor.environment.registry import Registry
from paddock_supervisor.observe.events import AuditTrail
from paddock_supervisor.state.leases import LeaseRecord, Leases

# The wall clock jumps when a sandbox is paused and resumed, and trio's clock does not. But the wall
# clock can also be set back, so a lease ends when either says so.
_CLOCK_CHECK_SECONDS: Final = 5.0


class LifecycleLock:
    """Grants leases and stores them. A task must be running `expire_in_time`."""

    def __init__(self, registry: Registry, audit: AuditTrail, stored: list[LeaseRecord]) -> None:
        self._registry = registry
        self._storage = registry.storage
        self._audit = audit
        # First come, first served: a stream of changes cannot keep a lease waiting for ever.
        self._queue = trio.StrictFIFOLock()
        self._changes = 0
        self._changes_ended = trio.Event()
        self._leases_changed = trio.Event()
        self._forks = 0
        self._deadlines: dict[LeaseRecord, float] = {}
        self._adopt(self._storage.recover_leases(stored))

    def after_fork(self) -> None:
        self._forks += 1
        self._adopt([])

    def _adopt(self, records: Iterable[LeaseRecord]) -> None:
        self.leases = Leases(records)
        self._deadlines = {
            lease: self._deadlines.get(lease, trio.current_time() + lease.ttl_seconds)
            for lease in self.leases.records.values()
        }
        self._registry.rolling_back = self.leases.held_for("rollback")
        self._audit.runs = [r.id for r in self.leases.records.values() if r.kind == "run"] or None
        self._leases_changed.set()

    async def require_free(self) -> None:
        async with self._queue:
            await self.release_expired()
            self.leases.require_free()

    @asynccontextmanager
    async def change(self) -> AsyncIterator[None]:
        """Raise if a lease is held. Otherwise, no lease is granted until the block ends."""
        await self.require_free()
        self._changes += 1
        try:
            yield
        finally:
            self._changes -= 1
            self._changes_ended.set()

    async def acquire(self, kind: LeaseKind, ttl_seconds: int | None, **fields: Any) -> LeaseRecord:
        """`fields` are the optional ones of the `LeaseRecord`."""
        forks = self._forks
        async with self._queue:
            while self._changes:
                self._changes_ended = trio.Event()
                await self._changes_ended.wait()
            await self.release_expired()
            async with self._storage.writing():
                if forks != self._forks:
                    raise ControlError("environment_not_found", "the Environment has been forked")
                lease = replace(self.leases.grant(kind, ttl_seconds, now()), **fields)
                await self._store(added=[lease])
                self._report(lease, "acquired", f"{lease} holds the lock")
                stopping = self._stop_processes() if kind == "rollback" else []
        for wait_until_gone in stopping:
            await wait_until_gone()
        return lease

    async def renew(self, kind: LeaseKind, lease_id: str, ttl_seconds: int | None) -> LeaseRecord:
        await self.release_expired()
        async with self._storage.writing():
            lease = self.leases.renew(kind, lease_id, ttl_seconds, now())
            await self._store(added=[lease])
        return lease

    async def release(self, kind: LeaseKind, lease_id: str) -> None:
        await self.release_expired()
        async with self._storage.writing():
            lease = self.leases.find(kind, lease_id)
            await self._store(removed=[lease])
            await self._report_end(lease, "released")

    async def expire_in_time(self) -> None:
        while True:
            self._leases_changed = trio.Event()
            await self.release_expired()
            left = list(map(self._seconds_left, self._deadlines))
            wait = max(0, min(*left, _CLOCK_CHECK_SECONDS)) if left else float("inf")
            with trio.move_on_after(wait):
                await self._leases_changed.wait()

    def _seconds_left(self, lease: LeaseRecord) -> float:
        by_wall_clock = (lease.expires_at - now()).total_seconds()
        return min(by_wall_clock, self._deadlines[lease] - trio.current_time())

    def _expired(self) -> list[LeaseRecord]:
        return [lease for lease in self._deadlines if self._seconds_left(lease) <= 0]

    async def release_expired(self) -> None:
        if not self._expired():
            return
        async with self._storage.writing():
            expired = self._expired()
            await self._store(removed=expired)
            for lease in expired:
                await self._report_end(lease, "expired")

    async def _store(
        self, *, added: Sequence[LeaseRecord] = (), removed: Sequence[LeaseRecord] = ()
    ) -> None:
        """An added lease replaces the one that has its id."""
        by_id = self.leases.records | {lease.id: lease for lease in added}
        records = [lease for lease in by_id.values() if lease not in removed]
        await self._storage.save_leases(records)
        self._adopt(records)

    def _report(self, lease: LeaseRecord, how: str, message: str) -> None:
        self._audit.record(
            f"lease.{how}", message, runs=[lease.id] if lease.kind == "run" else None
        )

    async def _report_end(self, lease: LeaseRecord, how: str) -> None:
        self._report(lease, how, f"{lease} is {how}")
        if lease.kind == "rollback":
            await self._registry.write_mirror()
            for server in self._registry.servers.values():
                server.reconnect_listeners()

    def _stop_processes(self) -> list[Job]:
        """Return jobs that wait until the processes are gone, those of earlier revisions too."""
        stopping: list[Job] = [gone.wait for gone in self._registry.departing()]
        for server in self._registry.servers.values():
            server.revision.listing_store.forget()
            if refusal := server.why_unavailable(even_if_disabled=True):
                stopping += [each.wait_until_gone for each in server.interrupt(refusal)]
            if server.revision.predecessor_gone is not None:
                stopping.append(server.revision.predecessor_gone.wait)
        return stopping
