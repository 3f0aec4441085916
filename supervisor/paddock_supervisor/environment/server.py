"""A configured server across its revisions. Its parts are put together here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from paddock_protocol import eras
from paddock_protocol.errors import (
    AuthenticationRequired,
    ControlError,
    Fenced,
    Refusal,
    Unavailable,
)
from paddock_protocol.remedies import Remedy
from paddock_protocol.status import ServerState
from paddock_supervisor.base.tasks import StartSoon
from paddock_supervisor.downstream.session import Session, SessionOptions
from paddock_supervisor.environment.services import Services
from paddock_supervisor.environment.vault import ServerVault
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.packages.server_package import ServerPackage
from paddock_supervisor.pipeline.quota import Quota
from paddock_supervisor.process import Account
from paddock_supervisor.process.network import Network
from paddock_supervisor.revision import Revision
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.state.stored import StoredServer
from paddock_supervisor.transports.choice import Transports
from paddock_supervisor.transports.traits import traits_of
from paddock_supervisor.upstream.states import STARTING, State, StateMachine


class ManagedServer:
    """A method that closes connections returns their state machines, for the caller to wait on."""

    def __init__(
        self,
        stored: StoredServer,
        services: Services,
        start_soon: StartSoon,
        rolling_back: Callable[[], bool],
        predecessor_gone: trio.Event | None,
    ) -> None:
        self.stored = stored
        self._missing_secrets = _refusal_for_missing_secrets(stored.record)
        self._violation = _refusal_for_violation(services, stored.record)
        self.monitor = Monitor(stored, services.audit, services.redactor)
        self.vault = ServerVault(stored, self.monitor, services, start_soon)
        self._services = services
        self._start_soon = start_soon
        self._rolling_back = rolling_back
        self._quota = Quota(services.calls, services.budget, self.monitor.metrics)
        self.package = ServerPackage(stored, services.installer, self.monitor, start_soon)
        self._transports = Transports(
            stored,
            services.launcher,
            services.budget,
            self.monitor,
            self.package,
            self.vault.oauth_credentials,
            self._confine,
        )
        self._sessions: set[Session] = set()
        self._pause: Refusal | None = None
        self.refused_files: Refusal | None = None
        self._networks: set[Network] = set()
        self.revision = self._start_revision(predecessor_gone)

    @property
    def record(self) -> ServerRecord:
        return self.stored.record

    def why_unavailable(self, *, even_if_disabled: bool = False) -> Refusal | None:
        """The refusal that a request to the server gets now, or None if it may be sent."""
        record = self.stored.record
        spec = record.spec
        if self._violation:
            return self._violation.copy()
        if record.suspended:
            return Unavailable(f"server {spec.name} is suspended", Remedy("resume", spec.name))
        if self._rolling_back() and traits_of(spec).runs_process:
            return Unavailable(f"server {spec.name} is stopped until the rollback ends")
        if self._pause:
            return self._pause.copy()
        if not spec.enabled and not even_if_disabled:
            return Unavailable(f"server {spec.name} is disabled", Remedy("enable", spec.name))
        return self._missing_secrets and self._missing_secrets.copy()

    def require_baseline(self) -> None:
        """For an operation that would reach the server or its code other than by a connection."""
        if refusal := self._violation:
            raise ControlError("baseline_violation", refusal.cause, remedy=refusal.remedy)

    def open_session(self, options: SessionOptions) -> Session:
        session = Session(self.revision, options, self._quota, self._start_soon)
        self._sessions.add(session)
        session.on_close.append(lambda: self._sessions.discard(session))
        return session

    def adopt(self, record: ServerRecord) -> list[StateMachine]:
        """Make a stored record the current one."""
        old, self.stored.record = self.record, record
        was_unavailable = old.suspended or self._missing_secrets or self._violation
        self._violation = _refusal_for_violation(self._services, record)
        self._missing_secrets = _refusal_for_missing_secrets(record)
        self.monitor.secrets.update(record)
        if record.revision != old.revision:
            self.monitor.begin_revision()
            self.revision.listing_store.forget()
            fenced, self.revision = self.revision, self._start_revision(self.revision.gone)
            change = f"server {record.spec.name} has changed to revision {record.revision}"
            return self._fence(fenced, Fenced(change), self.revision)
        if new_rules := record.rules_version != old.rules_version:
            self.revision.calls.approvals.reconsider()
            for connection in self.revision.links.connections:
                connection.recall()
        if new_rules or (record.pins != old.pins and old.pins is not None):
            for session in self._sessions:
                session.announce(eras.TOOLS_CHANGED)
        if record.confinement != old.confinement:
            self._update_hosts()
        if record.material != old.material:
            self.revision.rotate(reconnect=record.process_secrets() != old.process_secrets())
        if (record.suspended or self._missing_secrets) and (refusal := self.why_unavailable()):
            self.revision.calls.withdraw_unsent(refusal)
            return self.interrupt(refusal)
        if was_unavailable:
            self.reconnect_listeners()
        return []

    def reconnect_listeners(self) -> None:
        for session in self._sessions:
            session.reconnect()

    def interrupt(self, cause: Refusal) -> list[StateMachine]:
        """Fail the calls in flight and close the connections. The sessions go on."""
        self.package.cancel_install()
        return self.revision.links.interrupt(cause)

    @contextmanager
    def paused(self, refusal: Refusal) -> Iterator[None]:
        """Within the block, requests get this refusal, and no connection is started."""
        self._pause = refusal
        try:
            yield
        finally:
            self._pause = None
            self.reconnect_listeners()

    def restart(self) -> list[StateMachine]:
        self.monitor.clear_failure()
        self.revision.links.reset_backoff()
        self.revision.listing_store.forget()
        return self.interrupt(Unavailable(f"server {self.record.spec.name} was restarted"))

    def retire(self, cause: Refusal, *, graceful: bool = True) -> list[StateMachine]:
        """Fence the last revision. `revision.gone` is set once its connections have ended."""
        self._start_soon(self._forget_when_gone)
        self.package.cancel_install()
        return self._fence(self.revision, cause, None, graceful=graceful)

    def leave_to_parent(self) -> None:
        """After a fork. The parent still uses the remote sessions, so they are not closed."""
        self.monitor.mute()
        self.vault.cut_off()
        self.retire(Fenced("the Environment has been forked"), graceful=False)

    @property
    def last_failure(self) -> Refusal | None:
        lasting = self._violation or self.refused_files or self._missing_secrets
        return lasting or self.monitor.last_failure

    @property
    def account(self) -> Account | None:
        """Who runs its command, if that is known without starting it."""
        record = self.stored.under_baseline(self.record)
        return self._services.launcher.users.known_account_of(record)

    @property
    def state(self) -> ServerState:
        if self.record.suspended:
            return "suspended"
        if not self.record.spec.enabled:
            return "disabled"
        if self._violation:
            return "failed"
        if self._missing_secrets:
            return "authentication-required"
        if self.why_unavailable():
            return "paused"
        states = {connection.state for connection in self.revision.links.connections}
        if states.intersection(STARTING):
            return "starting"
        if isinstance(self.monitor.failure, AuthenticationRequired):
            return "authentication-required"
        if self.monitor.failure:
            return "failed"
        return "running" if State.READY in states else "idle"

    def _confine(self, record: ServerRecord) -> tuple[ServerRecord, Network]:
        # Only a daemon that confines a server's network pays for importing the proxy.
        from paddock_supervisor.egress.confined_network import ConfinedNetwork

        network = ConfinedNetwork(
            record, self.stored, self.monitor.denials, self._start_soon, self._networks
        )
        return network.record, network

    def _update_hosts(self) -> None:
        # A start that failed for want of a host may succeed now.
        self.monitor.clear_failure()
        self.revision.links.reset_backoff()
        if [network for network in self._networks if not network.update_hosts()]:
            cause = f"server {self.record.spec.name} was restarted to reach a new port"
            self.revision.links.replace(Unavailable(cause))

    def _start_revision(self, predecessor_gone: trio.Event | None) -> Revision:
        revision = Revision(
            self.stored,
            monitor=self.monitor,
            quota=self._quota,
            transports=self._transports,
            connect_timeout=self._services.connect_timeout,
            why_unavailable=self.why_unavailable,
            predecessor_gone=predecessor_gone,
            listing_files=self._services.listing_files,
            folders=self._services.launcher.folders,
        )
        self._start_soon(revision.run)
        return revision

    def _fence(
        self,
        revision: Revision,
        cause: Refusal,
        successor: Revision | None,
        *,
        graceful: bool = True,
    ) -> list[StateMachine]:
        closed = revision.fence(cause, graceful=graceful)
        affected = [session for session in self._sessions if session.revision is revision]
        for session in affected:
            session.fence(cause, successor)
        if closed or affected:
            message = f"sessions affected: {len(affected)}; connections ended: {len(closed)}"
            self.monitor.report("server.fenced", message, revision.record)
        return closed

    async def _forget_when_gone(self) -> None:
        await self.revision.gone.wait()
        self.monitor.log.close()
        self.vault.forget()


def _refusal_for_violation(services: Services, record: ServerRecord) -> Unavailable | None:
    """A mirror or a database may hold a server from before the baseline."""
    violation = services.find_violation(record)
    return violation and Unavailable(violation.describe(record.spec.name), Remedy("see_baseline"))


def _refusal_for_missing_secrets(record: ServerRecord) -> AuthenticationRequired | None:
    """A server that lacks a secret is not started: it might run, but keep its data elsewhere."""
    missing, name = record.missing, record.spec.name
    needed = missing.flat() if record.logs_in_as_machine else [*missing.env, *missing.headers]
    if names := ", ".join(needed):
        cause = f"server {name} has no value for {names}"
        return AuthenticationRequired(cause, Remedy("supply_credentials", name))
    return None
