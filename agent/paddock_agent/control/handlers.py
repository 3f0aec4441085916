"""A method for each operation of the catalog. Each only translates to and from the supervisor."""

import json
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import trio
from msgspec import structs
from msgspec.structs import asdict

from paddock_agent import runtime
from paddock_protocol import __version__
from paddock_protocol.baseline import Baseline
from paddock_protocol.calls import Approval, CallInFlight, Decision, Mark
from paddock_protocol.config import (
    Applied,
    ChangeQuery,
    Configuration,
    MergePatch,
    Preview,
    ServerConfig,
)
from paddock_protocol.confinement import ConfinementAtRevision
from paddock_protocol.errors import ControlError
from paddock_protocol.lifecycle import (
    Forked,
    ForkRequest,
    Lease,
    LeaseRequest,
    Run,
    RunRequest,
    RunServer,
)
from paddock_protocol.packages import Package, Upgrade, UpgradeRequest
from paddock_protocol.pins import PinApproval, Pins
from paddock_protocol.rules import RuleSet, Trial, TrialVerdict
from paddock_protocol.servers import (
    AuthorizationCallback,
    AuthorizationStart,
    Check,
    CredentialNames,
    Definition,
    Replacement,
    Rotation,
    Server,
    ToolListing,
)
from paddock_protocol.settings import SettingsAtRevision
from paddock_protocol.status import (
    EventQuery,
    FeedQuery,
    Health,
    ServerStatus,
    Setup,
    Status,
    StatusQuery,
)
from paddock_protocol.tokens import IssuedToken, LimitedToken, TokenRequest
from paddock_supervisor.environment.environment import Environment
from paddock_supervisor.environment.governing import Governing
from paddock_supervisor.environment.statuses import status_of, statuses_of
from paddock_supervisor.observe import metrics
from paddock_supervisor.observe.event_reading import read_events
from paddock_supervisor.packages.registries import why_cannot_lock
from paddock_supervisor.state.leases import LeaseRecord, RequestKey
from paddock_supervisor.state.records import ServerRecord


class PagedReply(NamedTuple):
    """A reply that is read only as fast as the client takes it."""

    pages: AsyncGenerator[Sequence[object], None]
    follow: bool


class Handlers:
    def __init__(
        self, environment: Environment, runtime_dir: Path, urls: Mapping[str, str], setup: Setup
    ) -> None:
        self.environment = environment
        self._registry = environment.registry
        self._editor = environment.editor
        self._lock = environment.lock
        self._governing = Governing(environment.registry)
        self._runtime_dir = runtime_dir
        self._setup = setup
        self._mcp_url = urls.get("mcpUrl")
        self._bridge = runtime.program_path("paddock-connect")

    async def create_server(self, body: Definition) -> Server:
        return self._as_server(await self._editor.create(body))

    async def list_servers(self) -> list[Server]:
        return [self._as_server(record) for record in self._registry.records()]

    async def get_server(self, server_id: str) -> Server:
        return self._as_server(self._registry.get(server_id).record)

    async def update_server(self, server_id: str, body: Replacement) -> Server:
        return self._as_server(await self._editor.replace_definition(server_id, body))

    async def delete_server(self, server_id: str) -> None:
        await self._editor.delete(server_id)

    async def check_server(self, server_id: str) -> Check:
        return await self.environment.check(server_id)

    async def start_authorization(self, server_id: str) -> AuthorizationStart:
        return await self.environment.start_authorization(server_id)

    async def complete_authorization(self, server_id: str, body: AuthorizationCallback) -> Server:
        return self._as_server(await self.environment.complete_authorization(server_id, body))

    async def remove_credentials(self, server_id: str) -> Server:
        return self._as_server(await self._editor.remove_credentials(server_id))

    async def get_config(self, server_id: str) -> ServerConfig:
        return self._registry.get(server_id).record.config()

    async def patch_config(
        self, server_id: str, body: MergePatch, query: ChangeQuery
    ) -> ServerConfig | Preview:
        return await self._editor.patch(server_id, body, dry_run=query.dry_run)

    async def get_credentials(self, server_id: str) -> CredentialNames:
        return self._registry.get(server_id).record.credential_names()

    async def rotate_credentials(self, server_id: str, body: Rotation) -> CredentialNames:
        return (await self.environment.rotate(server_id, body)).credential_names()

    async def get_settings(self, server_id: str) -> SettingsAtRevision:
        return _settings(self._registry.get(server_id).record)

    async def update_settings(self, server_id: str, body: SettingsAtRevision) -> SettingsAtRevision:
        return _settings(await self._editor.replace_settings(server_id, body))

    async def get_confinement(self, server_id: str) -> ConfinementAtRevision:
        return _confinement(self._registry.get(server_id).record)

    async def update_confinement(
        self, server_id: str, body: ConfinementAtRevision
    ) -> ConfinementAtRevision:
        return _confinement(await self._editor.replace_confinement(server_id, body))

    async def list_tools(self, server_id: str) -> ToolListing:
        return await self.environment.inspect(server_id).list_tools()

    async def get_package(self, server_id: str) -> Package:
        package = self._registry.get(server_id).package
        if found := package.describe():
            return found
        raise package.not_found()

    async def upgrade_package(
        self, server_id: str, body: UpgradeRequest, query: ChangeQuery
    ) -> Upgrade:
        request = structs.replace(body, dry_run=body.dry_run or query.dry_run)
        return await self.environment.upgrade(server_id, request)

    async def get_pins(self, server_id: str) -> Pins:
        return await self.environment.inspect(server_id).pending_pins()

    async def approve_pins(self, server_id: str, body: PinApproval) -> Pins:
        return await self.environment.inspect(server_id).approve_pins(body.digest)

    async def get_rules(self, server_id: str) -> RuleSet:
        return _rules(self._registry.get(server_id).record)

    async def update_rules(self, server_id: str, body: RuleSet) -> RuleSet:
        return _rules(await self._editor.replace_rules(server_id, body))

    async def try_rules(self, server_id: str, body: Trial) -> TrialVerdict:
        return await self._governing.try_out(server_id, body)

    async def list_approvals(self) -> list[Approval]:
        return await self._governing.approvals()

    async def decide_approval(self, approval_id: str, body: Decision) -> Decision:
        self._governing.decide(approval_id, body)
        return body

    async def list_marks(self) -> list[Mark]:
        return self.environment.marks.all()

    async def clear_marks(self) -> None:
        await self.environment.marks.clear()

    async def list_calls(self) -> list[CallInFlight]:
        return self._governing.calls()

    async def cancel_call(self, call_id: str) -> None:
        self._governing.cancel(call_id)

    async def restart_server(self, server_id: str) -> ServerStatus:
        return await status_of(await self.environment.restart(server_id))

    async def suspend_server(self, server_id: str) -> ServerStatus:
        return await status_of(await self.environment.set_suspended(server_id, True))

    async def resume_server(self, server_id: str) -> ServerStatus:
        return await status_of(await self.environment.set_suspended(server_id, False))

    async def get_logs(self, server_id: str, query: FeedQuery) -> PagedReply:
        return PagedReply(self._registry.get(server_id).monitor.log.read(query), query.follow)

    async def start_run(self, body: RunRequest, key: RequestKey | None = None) -> Run:
        lease = await self._lock.acquire(
            "run", body.ttl_seconds, label=body.label, cwd=body.cwd, request_key=key
        )
        if body.fresh and len(self._lock.leases.records) == 1:
            with suppress(ControlError):  # They are cleared all the same, and the Run is held.
                await self.environment.marks.clear()
        return self._run(lease)

    async def renew_run(self, lease_id: str, body: LeaseRequest) -> Run:
        return self._run(await self._lock.renew("run", lease_id, body.ttl_seconds))

    async def end_run(self, lease_id: str) -> None:
        await self._lock.release("run", lease_id)

    async def start_rollback(self, body: LeaseRequest, key: RequestKey | None = None) -> Lease:
        return self.granted(await self._lock.acquire("rollback", body.ttl_seconds, request_key=key))

    async def renew_rollback(self, lease_id: str, body: LeaseRequest) -> Lease:
        return self.granted(await self._lock.renew("rollback", lease_id, body.ttl_seconds))

    async def end_rollback(self, lease_id: str) -> None:
        await self._lock.release("rollback", lease_id)

    async def export_config(self) -> Configuration:
        return self._registry.configuration()

    async def apply_config(self, body: Configuration, query: ChangeQuery) -> Applied:
        return await self._editor.apply(body, dry_run=query.dry_run)

    async def add_servers(self, body: Configuration, query: ChangeQuery) -> Applied:
        return await self._editor.add(body, dry_run=query.dry_run)

    async def fork(self, body: ForkRequest) -> Forked:
        identity = await self.environment.fork(body.environment_id, body.control_token)
        return Forked(identity.environment_id, identity.control_token)

    async def create_token(self, body: TokenRequest) -> IssuedToken:
        return await self.environment.tokens.create(body)

    async def list_tokens(self) -> list[LimitedToken]:
        return list(self.environment.tokens.in_force().values())

    async def delete_token(self, token_id: str) -> None:
        await self.environment.tokens.delete(token_id)

    async def get_baseline(self) -> Baseline:
        return self.environment.baseline

    async def get_status(self, query: StatusQuery) -> Status:
        import psutil  # It is loaded at the first request for the status.

        servers = await statuses_of(self._registry.servers.values(), usage=query.usage)
        mirror, identity, times = self._registry.mirror, self.environment.identity, os.times()
        launcher = self.environment.launcher
        return Status(
            environment_id=identity.environment_id,
            version=__version__,
            pid=os.getpid(),
            started_at=self.environment.started_at,
            memory_bytes=psutil.Process().memory_info().rss,
            cpu_seconds=round(times.user + times.system, 2),
            lock=self._lock.leases.to_status(),
            mirror=str(mirror.path or "off"),
            servers_apart=launcher.users.are_separate,
            agent_user=launcher.users.agent.name if launcher.users.agent else None,
            cannot_enforce=await launcher.cannot_enforce(),
            cannot_lock=why_cannot_lock() or None,
            confinement_gaps=launcher.gaps(),
            mirror_stale=mirror.stale,
            seeded_from_mirror=identity.seeded_from_mirror,
            servers=servers,
            setup=self._setup,
            last_seq=self.environment.audit.last_seq,
            storage_error=self.environment.storage.error,
        )

    async def get_events(self, query: EventQuery) -> PagedReply:
        return PagedReply(read_events(self.environment.audit, query), query.follow)

    async def get_health(self) -> Health:
        return Health("ok", __version__)

    async def get_metrics(self) -> str:
        servers = list(self._registry.servers.values())
        statuses = await statuses_of(servers)
        memory = {status.name: status.memory_bytes or 0 for status in statuses}
        by_name = {server.record.spec.name: server.monitor.metrics for server in servers}
        tasks = trio.lowlevel.current_statistics().tasks_living
        descriptors = len(os.listdir("/proc/self/fd"))
        trail, budget = self.environment.audit, self.environment.budget
        return metrics.render(by_name, memory, trail, budget.used, tasks, descriptors)

    async def get_openapi(self) -> str:
        from paddock_agent.control import openapi  # It is loaded at the first request for it.

        return json.dumps(openapi.document())

    def granted(self, lease: LeaseRecord) -> Lease:
        """The reply to the request that was granted this lease."""
        return self._run(lease) if lease.kind == "run" else Lease(lease.id, lease.expires_at)

    def _as_server(self, record: ServerRecord) -> Server:
        return record.as_server(self.environment.identity.environment_id)

    def _run(self, lease: LeaseRecord) -> Run:
        enabled = [record for record in self._registry.records() if record.spec.enabled]
        servers = [self._run_server(record, lease.cwd) for record in enabled]
        return Run(lease.id, lease.expires_at, servers, lease.label)

    def _run_server(self, record: ServerRecord, cwd: str | None) -> RunServer:
        revision = record.revision
        args = [record.id, "--revision", str(revision), "--runtime-dir", str(self._runtime_dir)]
        url = self._mcp_url and f"{self._mcp_url}/mcp/{record.id}?revision={revision}"
        if cwd:
            args += ["--cwd", cwd]
            url = url and f"{url}&cwd={quote(cwd)}"
        return RunServer(record.id, record.spec.name, revision, self._bridge, args, url)


def _settings(record: ServerRecord) -> SettingsAtRevision:
    return SettingsAtRevision(**asdict(record.settings), revision=record.revision)


def _rules(record: ServerRecord) -> RuleSet:
    return RuleSet(record.rules_version, list(record.rules))


def _confinement(record: ServerRecord) -> ConfinementAtRevision:
    return ConfinementAtRevision(**asdict(record.confinement), revision=record.revision)
