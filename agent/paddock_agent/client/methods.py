"""A method for each operation of the catalog, written once for both clients."""

import os
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, Literal, TypeVar

from paddock_agent.client.base import ApiMethod, BaseClient
from paddock_agent.client.wire import ApiCall
from paddock_protocol import operations as ops
from paddock_protocol.baseline import Baseline
from paddock_protocol.calls import Approval, CallInFlight, Decision, Mark
from paddock_protocol.config import (
    CONFIGURATION_VERSION,
    Applied,
    Configuration,
    ConfiguredServer,
    Preview,
    ServerConfig,
)
from paddock_protocol.confinement import ConfinementAtRevision
from paddock_protocol.lifecycle import Forked, ForkRequest, Lease, LeaseRequest, Run, RunRequest
from paddock_protocol.packages import Package, Upgrade, UpgradeRequest
from paddock_protocol.pins import PinApproval, Pins
from paddock_protocol.rules import RuleSet, Trial, TrialVerdict
from paddock_protocol.servers import (
    AuthorizationCallback,
    AuthorizationStart,
    Check,
    CredentialNames,
    Definition,
    Material,
    Replacement,
    Server,
    ToolListing,
)
from paddock_protocol.settings import SettingsAtRevision
from paddock_protocol.status import (
    Event,
    EventQuery,
    FeedQuery,
    Health,
    LogLine,
    ServerStatus,
    Status,
    StatusQuery,
)
from paddock_protocol.tokens import IssuedToken, LimitedToken, Role, TokenRequest

R = TypeVar("R")

Json = Mapping[str, Any]


class ApiMethods(BaseClient):
    @ApiMethod
    def create_server(self, definition: Definition | Json) -> ApiCall[Server]:
        return ApiCall(ops.CREATE_SERVER, body=definition)

    @ApiMethod
    def list_servers(self) -> ApiCall[list[Server]]:
        return ApiCall(ops.LIST_SERVERS)

    @ApiMethod
    def get_server(self, server_id: str) -> ApiCall[Server]:
        return ApiCall(ops.GET_SERVER, server_id)

    @ApiMethod
    def update_server(self, server_id: str, server: Replacement | Server | Json) -> ApiCall[Server]:
        return ApiCall(ops.UPDATE_SERVER, server_id, server)

    @ApiMethod
    def delete_server(self, server_id: str) -> ApiCall[None]:
        return ApiCall(ops.DELETE_SERVER, server_id)

    @ApiMethod
    def check_server(self, server_id: str) -> ApiCall[Check]:
        return ApiCall(ops.CHECK_SERVER, server_id)

    @ApiMethod
    def start_authorization(self, server_id: str) -> ApiCall[AuthorizationStart]:
        return ApiCall(ops.START_AUTHORIZATION, server_id)

    @ApiMethod
    def complete_authorization(
        self,
        server_id: str,
        *,
        state: str,
        iss: str | None,
        code: str | None = None,
        error: str | None = None,
        error_description: str | None = None,
    ) -> ApiCall[Server]:
        callback = AuthorizationCallback(state, code, iss, error, error_description)
        return ApiCall(ops.COMPLETE_AUTHORIZATION, server_id, callback)

    @ApiMethod
    def remove_credentials(self, server_id: str) -> ApiCall[Server]:
        return ApiCall(ops.REMOVE_CREDENTIALS, server_id)

    @ApiMethod
    def get_config(self, server_id: str) -> ApiCall[ServerConfig]:
        return ApiCall(ops.GET_CONFIG, server_id)

    @ApiMethod
    def patch_config(self, server_id: str, patch: Json) -> ApiCall[ServerConfig]:
        return ApiCall(ops.PATCH_CONFIG, server_id, patch)

    @ApiMethod
    def preview_patch(self, server_id: str, patch: Json) -> ApiCall[Preview]:
        """A dry run of `patch_config`."""
        return ApiCall(ops.PATCH_CONFIG.dry_run, server_id, patch)

    @ApiMethod
    def get_credentials(self, server_id: str) -> ApiCall[CredentialNames]:
        return ApiCall(ops.GET_CREDENTIALS, server_id)

    @ApiMethod
    def rotate_credentials(
        self, server_id: str, material: Material | Json | None = None, *, from_files: bool = False
    ) -> ApiCall[CredentialNames]:
        body: Json = {"fromFiles": True} if from_files else {}
        body = body if material is None else {**body, "material": material}
        return ApiCall(ops.ROTATE_CREDENTIALS, server_id, body)

    @ApiMethod
    def get_settings(self, server_id: str) -> ApiCall[SettingsAtRevision]:
        return ApiCall(ops.GET_SETTINGS, server_id)

    @ApiMethod
    def update_settings(
        self, server_id: str, settings: SettingsAtRevision | Json
    ) -> ApiCall[SettingsAtRevision]:
        return ApiCall(ops.UPDATE_SETTINGS, server_id, settings)

    @ApiMethod
    def get_confinement(self, server_id: str) -> ApiCall[ConfinementAtRevision]:
        return ApiCall(ops.GET_CONFINEMENT, server_id)

    @ApiMethod
    def update_confinement(
        self, server_id: str, confinement: ConfinementAtRevision | Json
    ) -> ApiCall[ConfinementAtRevision]:
        return ApiCall(ops.UPDATE_CONFINEMENT, server_id, confinement)

    @ApiMethod
    def list_tools(self, server_id: str) -> ApiCall[ToolListing]:
        return ApiCall(ops.LIST_TOOLS, server_id)

    @ApiMethod
    def get_package(self, server_id: str) -> ApiCall[Package]:
        return ApiCall(ops.GET_PACKAGE, server_id)

    @ApiMethod
    def upgrade_package(
        self,
        server_id: str,
        version: str | None = None,
        *,
        undo: bool = False,
        dry_run: bool = False,
    ) -> ApiCall[Upgrade]:
        return ApiCall(ops.UPGRADE_PACKAGE, server_id, UpgradeRequest(version, undo, dry_run))

    @ApiMethod
    def get_pins(self, server_id: str) -> ApiCall[Pins]:
        return ApiCall(ops.GET_PINS, server_id)

    @ApiMethod
    def approve_pins(self, server_id: str, digest: str) -> ApiCall[Pins]:
        return ApiCall(ops.APPROVE_PINS, server_id, PinApproval(digest))

    @ApiMethod
    def get_rules(self, server_id: str) -> ApiCall[RuleSet]:
        return ApiCall(ops.GET_RULES, server_id)

    @ApiMethod
    def update_rules(self, server_id: str, rules: RuleSet | Json) -> ApiCall[RuleSet]:
        return ApiCall(ops.UPDATE_RULES, server_id, rules)

    @ApiMethod
    def try_rules(
        self, server_id: str, tool: str, arguments: Json | None = None
    ) -> ApiCall[TrialVerdict]:
        return ApiCall(ops.TRY_RULES, server_id, Trial(tool, dict(arguments or {})))

    @ApiMethod
    def list_approvals(self) -> ApiCall[list[Approval]]:
        return ApiCall(ops.LIST_APPROVALS)

    @ApiMethod
    def decide_approval(
        self,
        approval_id: str,
        decision: Literal["allow", "deny"],
        reason: str | None = None,
        *,
        for_: Literal["session"] | None = None,
        by: str | None = None,
    ) -> ApiCall[Decision]:
        return ApiCall(ops.DECIDE_APPROVAL, approval_id, Decision(decision, reason, for_, by))

    @ApiMethod
    def list_marks(self) -> ApiCall[list[Mark]]:
        return ApiCall(ops.LIST_MARKS)

    @ApiMethod
    def clear_marks(self) -> ApiCall[None]:
        return ApiCall(ops.CLEAR_MARKS)

    @ApiMethod
    def list_calls(self) -> ApiCall[list[CallInFlight]]:
        return ApiCall(ops.LIST_CALLS)

    @ApiMethod
    def cancel_call(self, call_id: str) -> ApiCall[None]:
        return ApiCall(ops.CANCEL_CALL, call_id)

    @ApiMethod
    def restart_server(self, server_id: str) -> ApiCall[ServerStatus]:
        return ApiCall(ops.RESTART_SERVER, server_id)

    @ApiMethod
    def suspend_server(self, server_id: str) -> ApiCall[ServerStatus]:
        return ApiCall(ops.SUSPEND_SERVER, server_id)

    @ApiMethod
    def resume_server(self, server_id: str) -> ApiCall[ServerStatus]:
        return ApiCall(ops.RESUME_SERVER, server_id)

    @ApiMethod
    def get_logs(
        self, server_id: str, *, after: int = 0, limit: int | None = None
    ) -> ApiCall[list[LogLine]]:
        return ApiCall(ops.GET_LOGS, server_id, query=FeedQuery(after, limit))

    @ApiMethod
    def start_run(self, /, ttl_seconds: int | None = None, **options: Any) -> ApiCall[Run]:
        """`options` are the further fields of `RunRequest`."""
        return ApiCall(ops.START_RUN, body=RunRequest(ttl_seconds, **options))

    @ApiMethod
    def renew_run(self, lease_id: str, ttl_seconds: int | None = None) -> ApiCall[Run]:
        return ApiCall(ops.RENEW_RUN, lease_id, LeaseRequest(ttl_seconds))

    @ApiMethod
    def end_run(self, lease_id: str) -> ApiCall[None]:
        return ApiCall(ops.END_RUN, lease_id)

    @ApiMethod
    def start_rollback(self, ttl_seconds: int | None = None) -> ApiCall[Lease]:
        return ApiCall(ops.START_ROLLBACK, body=LeaseRequest(ttl_seconds))

    @ApiMethod
    def renew_rollback(self, lease_id: str, ttl_seconds: int | None = None) -> ApiCall[Lease]:
        return ApiCall(ops.RENEW_ROLLBACK, lease_id, LeaseRequest(ttl_seconds))

    @ApiMethod
    def end_rollback(self, lease_id: str) -> ApiCall[None]:
        return ApiCall(ops.END_ROLLBACK, lease_id)

    @ApiMethod
    def export_config(self) -> ApiCall[Configuration]:
        return ApiCall(ops.EXPORT_CONFIG)

    @ApiMethod
    def apply_config(
        self, configuration: Configuration | Json, *, dry_run: bool = False
    ) -> ApiCall[Applied]:
        return ApiCall(
            ops.APPLY_CONFIG.dry_run if dry_run else ops.APPLY_CONFIG, body=configuration
        )

    @ApiMethod
    def add_servers(
        self, servers: Iterable[ConfiguredServer | Json], *, dry_run: bool = False
    ) -> ApiCall[Applied]:
        body = {"version": CONFIGURATION_VERSION, "servers": list(servers)}
        return ApiCall(ops.ADD_SERVERS.dry_run if dry_run else ops.ADD_SERVERS, body=body)

    @ApiMethod
    def fork(self, environment_id: str, control_token: str | None = None) -> ApiCall[Forked]:
        """The client chooses the child's token, so that a lost reply cannot lock it out.

        It keeps that choice, so this method can be called again after `no_reply`.
        """
        chosen = self._child_tokens.setdefault(environment_id, os.urandom(32).hex())
        return ApiCall(ops.FORK, body=ForkRequest(environment_id, control_token or chosen))

    @ApiMethod
    def create_token(
        self, name: str, role: Role, expires_at: datetime | None = None
    ) -> ApiCall[IssuedToken]:
        return ApiCall(ops.CREATE_TOKEN, body=TokenRequest(name, role, expires_at))

    @ApiMethod
    def list_tokens(self) -> ApiCall[list[LimitedToken]]:
        return ApiCall(ops.LIST_TOKENS)

    @ApiMethod
    def delete_token(self, token_id: str) -> ApiCall[None]:
        return ApiCall(ops.DELETE_TOKEN, token_id)

    @ApiMethod
    def get_baseline(self) -> ApiCall[Baseline]:
        return ApiCall(ops.GET_BASELINE)

    @ApiMethod
    def get_status(self, *, usage: bool = True) -> ApiCall[Status]:
        return ApiCall(ops.GET_STATUS, query=StatusQuery(usage))

    @ApiMethod
    def get_events(
        self, /, *, after: int = 0, limit: int | None = None, **filters: Any
    ) -> ApiCall[list[Event]]:
        """`filters` are the further fields of `EventQuery`."""
        return ApiCall(ops.GET_EVENTS, query=EventQuery(after, limit, **filters))

    @ApiMethod
    def get_health(self) -> ApiCall[Health]:
        return ApiCall(ops.GET_HEALTH)

    @ApiMethod
    def get_metrics(self) -> ApiCall[str]:
        return ApiCall(ops.GET_METRICS)

    @ApiMethod
    def get_openapi(self) -> ApiCall[str]:
        return ApiCall(ops.GET_OPENAPI)

    @ApiMethod
    def perform(
        self,
        operation: ops.Operation[R],
        target: str | None = None,
        *,
        body: object = None,
        query: FeedQuery | StatusQuery | None = None,
    ) -> ApiCall[R]:
        """Any operation of the catalog. `target` is the server id or lease id in its route."""
        if isinstance(query, FeedQuery) and query.follow:
            raise TypeError("use follow_events or follow_logs to follow")
        return ApiCall(operation, target, body, query)
