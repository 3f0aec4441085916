"""A method for each operation of the catalog, written once for both clients."""

import functools
import os
import secrets
import ssl
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Literal, ParamSpec, TypeVar, overload

from paddock_agent.client.address import choose_address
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
)
from paddock_protocol.tokens import IssuedToken, LimitedToken, Role, TokenRequest

if TYPE_CHECKING:
    from paddock_agent.client.asynchronous import AsyncClient
    from paddock_agent.client.synchronous import Client

P = ParamSpec("P")
R = TypeVar("R")

Json = Mapping[str, Any]


class _Method(Generic[P, R]):
    """Turns a function that returns an `ApiCall` into a method that sends it, blocking or not."""

    def __init__(self, describe: Callable[Concatenate[Any, P], ApiCall[R]]) -> None:
        self._describe = describe

    @overload
    def __get__(self, client: "Client", owner: type) -> Callable[P, R]: ...
    @overload
    def __get__(
        self, client: "AsyncClient", owner: type
    ) -> Callable[P, Coroutine[Any, Any, R]]: ...
    def __get__(self, client: Any, owner: type) -> Any:
        @functools.wraps(self._describe)
        def method(bound: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
            return bound._send(self._describe(bound, *args, **kwargs))

        return method.__get__(client, owner)


class BaseClient:
    def __init__(
        self,
        runtime_dir: str | os.PathLike[str] | None = None,
        *,
        url: str | None = None,
        command: Sequence[str | os.PathLike[str]] | None = None,
        token: str | None = None,
        environment_id: str = "local",
        timeout: float | None = 120,
        retry_seconds: float = 20,
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        """Reach the daemon through `runtime_dir`, or else `url` or `command` with a `token`."""
        self._address = choose_address(
            runtime_dir, url, command, token, environment_id, ssl_context
        )
        self._retry_seconds = retry_seconds
        self._open(base_url=self._address.base_url, timeout=timeout, trust_env=False)

    def _open(self, **options: Any) -> None:
        raise NotImplementedError

    def _noted(self, result: R) -> R:
        if isinstance(result, Forked):
            self._address.adopt(result)
        return result

    @_Method
    def create_server(self, definition: Definition | Json) -> ApiCall[Server]:
        return ApiCall(ops.CREATE_SERVER, body=definition)

    @_Method
    def list_servers(self) -> ApiCall[list[Server]]:
        return ApiCall(ops.LIST_SERVERS)

    @_Method
    def get_server(self, server_id: str) -> ApiCall[Server]:
        return ApiCall(ops.GET_SERVER, server_id)

    @_Method
    def update_server(self, server_id: str, server: Replacement | Server | Json) -> ApiCall[Server]:
        return ApiCall(ops.UPDATE_SERVER, server_id, server)

    @_Method
    def delete_server(self, server_id: str) -> ApiCall[None]:
        return ApiCall(ops.DELETE_SERVER, server_id)

    @_Method
    def check_server(self, server_id: str) -> ApiCall[Check]:
        return ApiCall(ops.CHECK_SERVER, server_id)

    @_Method
    def start_authorization(self, server_id: str) -> ApiCall[AuthorizationStart]:
        return ApiCall(ops.START_AUTHORIZATION, server_id)

    @_Method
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

    @_Method
    def remove_credentials(self, server_id: str) -> ApiCall[Server]:
        return ApiCall(ops.REMOVE_CREDENTIALS, server_id)

    @_Method
    def get_config(self, server_id: str) -> ApiCall[ServerConfig]:
        return ApiCall(ops.GET_CONFIG, server_id)

    @_Method
    def patch_config(self, server_id: str, patch: Json) -> ApiCall[ServerConfig]:
        return ApiCall(ops.PATCH_CONFIG, server_id, patch)

    @_Method
    def preview_patch(self, server_id: str, patch: Json) -> ApiCall[Preview]:
        """A dry run of `patch_config`."""
        return ApiCall(ops.PATCH_CONFIG.dry_run, server_id, patch)

    @_Method
    def get_credentials(self, server_id: str) -> ApiCall[CredentialNames]:
        return ApiCall(ops.GET_CREDENTIALS, server_id)

    @_Method
    def rotate_credentials(
        self, server_id: str, material: Material | Json
    ) -> ApiCall[CredentialNames]:
        return ApiCall(ops.ROTATE_CREDENTIALS, server_id, {"material": material})

    @_Method
    def get_settings(self, server_id: str) -> ApiCall[SettingsAtRevision]:
        return ApiCall(ops.GET_SETTINGS, server_id)

    @_Method
    def update_settings(
        self, server_id: str, settings: SettingsAtRevision | Json
    ) -> ApiCall[SettingsAtRevision]:
        return ApiCall(ops.UPDATE_SETTINGS, server_id, settings)

    @_Method
    def get_confinement(self, server_id: str) -> ApiCall[ConfinementAtRevision]:
        return ApiCall(ops.GET_CONFINEMENT, server_id)

    @_Method
    def update_confinement(
        self, server_id: str, confinement: ConfinementAtRevision | Json
    ) -> ApiCall[ConfinementAtRevision]:
        return ApiCall(ops.UPDATE_CONFINEMENT, server_id, confinement)

    @_Method
    def list_tools(self, server_id: str) -> ApiCall[ToolListing]:
        return ApiCall(ops.LIST_TOOLS, server_id)

    @_Method
    def get_package(self, server_id: str) -> ApiCall[Package]:
        return ApiCall(ops.GET_PACKAGE, server_id)

    @_Method
    def upgrade_package(
        self,
        server_id: str,
        version: str | None = None,
        *,
        undo: bool = False,
        dry_run: bool = False,
    ) -> ApiCall[Upgrade]:
        return ApiCall(ops.UPGRADE_PACKAGE, server_id, UpgradeRequest(version, undo, dry_run))

    @_Method
    def get_pins(self, server_id: str) -> ApiCall[Pins]:
        return ApiCall(ops.GET_PINS, server_id)

    @_Method
    def approve_pins(self, server_id: str, digest: str) -> ApiCall[Pins]:
        return ApiCall(ops.APPROVE_PINS, server_id, PinApproval(digest))

    @_Method
    def get_rules(self, server_id: str) -> ApiCall[RuleSet]:
        return ApiCall(ops.GET_RULES, server_id)

    @_Method
    def update_rules(self, server_id: str, rules: RuleSet | Json) -> ApiCall[RuleSet]:
        return ApiCall(ops.UPDATE_RULES, server_id, rules)

    @_Method
    def try_rules(
        self, server_id: str, tool: str, arguments: Json | None = None
    ) -> ApiCall[TrialVerdict]:
        return ApiCall(ops.TRY_RULES, server_id, Trial(tool, dict(arguments or {})))

    @_Method
    def list_approvals(self) -> ApiCall[list[Approval]]:
        return ApiCall(ops.LIST_APPROVALS)

    @_Method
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

    @_Method
    def list_marks(self) -> ApiCall[list[Mark]]:
        return ApiCall(ops.LIST_MARKS)

    @_Method
    def clear_marks(self) -> ApiCall[None]:
        return ApiCall(ops.CLEAR_MARKS)

    @_Method
    def list_calls(self) -> ApiCall[list[CallInFlight]]:
        return ApiCall(ops.LIST_CALLS)

    @_Method
    def cancel_call(self, call_id: str) -> ApiCall[None]:
        return ApiCall(ops.CANCEL_CALL, call_id)

    @_Method
    def restart_server(self, server_id: str) -> ApiCall[ServerStatus]:
        return ApiCall(ops.RESTART_SERVER, server_id)

    @_Method
    def suspend_server(self, server_id: str) -> ApiCall[ServerStatus]:
        return ApiCall(ops.SUSPEND_SERVER, server_id)

    @_Method
    def resume_server(self, server_id: str) -> ApiCall[ServerStatus]:
        return ApiCall(ops.RESUME_SERVER, server_id)

    @_Method
    def get_logs(
        self, server_id: str, *, after: int = 0, limit: int | None = None
    ) -> ApiCall[list[LogLine]]:
        return ApiCall(ops.GET_LOGS, server_id, query=FeedQuery(after, limit))

    @_Method
    def start_run(self, /, ttl_seconds: int | None = None, **options: Any) -> ApiCall[Run]:
        """`options` are the further fields of `RunRequest`."""
        return ApiCall(ops.START_RUN, body=RunRequest(ttl_seconds, **options))

    @_Method
    def renew_run(self, lease_id: str, ttl_seconds: int | None = None) -> ApiCall[Run]:
        return ApiCall(ops.RENEW_RUN, lease_id, LeaseRequest(ttl_seconds))

    @_Method
    def end_run(self, lease_id: str) -> ApiCall[None]:
        return ApiCall(ops.END_RUN, lease_id)

    @_Method
    def start_rollback(self, ttl_seconds: int | None = None) -> ApiCall[Lease]:
        return ApiCall(ops.START_ROLLBACK, body=LeaseRequest(ttl_seconds))

    @_Method
    def renew_rollback(self, lease_id: str, ttl_seconds: int | None = None) -> ApiCall[Lease]:
        return ApiCall(ops.RENEW_ROLLBACK, lease_id, LeaseRequest(ttl_seconds))

    @_Method
    def end_rollback(self, lease_id: str) -> ApiCall[None]:
        return ApiCall(ops.END_ROLLBACK, lease_id)

    @_Method
    def export_config(self) -> ApiCall[Configuration]:
        return ApiCall(ops.EXPORT_CONFIG)

    @_Method
    def apply_config(
        self, configuration: Configuration | Json, *, dry_run: bool = False
    ) -> ApiCall[Applied]:
        return ApiCall(
            ops.APPLY_CONFIG.dry_run if dry_run else ops.APPLY_CONFIG, body=configuration
        )

    @_Method
    def add_servers(
        self, servers: Iterable[ConfiguredServer | Json], *, dry_run: bool = False
    ) -> ApiCall[Applied]:
        body = {"version": CONFIGURATION_VERSION, "servers": list(servers)}
        return ApiCall(ops.ADD_SERVERS.dry_run if dry_run else ops.ADD_SERVERS, body=body)

    @_Method
    def fork(self, environment_id: str, control_token: str | None = None) -> ApiCall[Forked]:
        """The client chooses the child's token, so that a lost reply cannot lock it out."""
        token = control_token or secrets.token_urlsafe(32)
        return ApiCall(ops.FORK, body=ForkRequest(environment_id, token))

    @_Method
    def create_token(
        self, name: str, role: Role, expires_at: datetime | None = None
    ) -> ApiCall[IssuedToken]:
        return ApiCall(ops.CREATE_TOKEN, body=TokenRequest(name, role, expires_at))

    @_Method
    def list_tokens(self) -> ApiCall[list[LimitedToken]]:
        return ApiCall(ops.LIST_TOKENS)

    @_Method
    def delete_token(self, token_id: str) -> ApiCall[None]:
        return ApiCall(ops.DELETE_TOKEN, token_id)

    @_Method
    def get_baseline(self) -> ApiCall[Baseline]:
        return ApiCall(ops.GET_BASELINE)

    @_Method
    def get_status(self) -> ApiCall[Status]:
        return ApiCall(ops.GET_STATUS)

    @_Method
    def get_events(
        self, /, *, after: int = 0, limit: int | None = None, **filters: Any
    ) -> ApiCall[list[Event]]:
        """`filters` are the further fields of `EventQuery`."""
        return ApiCall(ops.GET_EVENTS, query=EventQuery(after, limit, **filters))

    @_Method
    def get_health(self) -> ApiCall[Health]:
        return ApiCall(ops.GET_HEALTH)

    @_Method
    def get_metrics(self) -> ApiCall[str]:
        return ApiCall(ops.GET_METRICS)

    @_Method
    def get_openapi(self) -> ApiCall[str]:
        return ApiCall(ops.GET_OPENAPI)

    @_Method
    def perform(
        self,
        operation: ops.Operation[R],
        target: str | None = None,
        *,
        body: object = None,
        query: FeedQuery | None = None,
    ) -> ApiCall[R]:
        """Any operation of the catalog. `target` is the server id or lease id in its route."""
        if query and query.follow:
            raise TypeError("use follow_events or follow_logs to follow")
        return ApiCall(operation, target, body, query)
