"""The operation catalog. Routes, OpenAPI, the client and the tool sets are derived from it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Final, Generic, Literal, TypeVar

from paddock_protocol import (
    baseline,
    calls,
    config,
    confinement,
    lifecycle,
    packages,
    pins,
    rules,
    servers,
    settings,
    status,
    tokens,
)

R = TypeVar("R")

# Who may use a route, from the least trusted up. Each may use the routes of those before it.
Access = Literal["open", "read", "approve", "control"]

# Any request but a GET may carry this header, and is then performed at most once.
IDEMPOTENCY_HEADER: Final = "Idempotency-Key"
IDEMPOTENCY_KEY_PATTERN: Final = "[ -~]{1,255}"

_E: Final = "/v1/environments/{environmentId}"
_S: Final = _E + "/mcp-servers/{serverId}"
_RUN: Final = _E + "/runs/{leaseId}"
_ROLLBACK: Final = _E + "/rollbacks/{leaseId}"

_STORED: Final = ("storage_failed",)
_CHANGE: Final = ("environment_busy", *_STORED)
_CONFLICT: Final = (*_CHANGE, "mcp_revision_conflict")
_OAUTH: Final = (*_CHANGE, "mcp_oauth_not_configured", "mcp_oauth_failed")


@dataclass(frozen=True, eq=False)
class Operation(Generic[R]):
    """One route. Its reply is `{"data": R}`, unless `document` gives a media type of its own.

    `dry_run_reply` is the shape of the reply to `?dryRun=true`, for a route that takes that.
    `access` is the weakest role that may use it. A route for `read` must start no server.
    """

    name: str
    route: str
    summary: str
    reply: type[R]
    body: type[Any] | None = None
    query: type[Any] | None = None
    status: int = 200
    access: Access = "control"
    errors: tuple[str, ...] = ()
    document: str | None = None
    dry_run_reply: type[Any] | None = None

    @property
    def method(self) -> str:
        return self.route.partition(" ")[0]

    @property
    def path(self) -> str:
        return self.route.partition(" ")[2]

    @cached_property
    def dry_run(self) -> "Operation[Any]":
        assert self.dry_run_reply, f"{self.name} has no dry run"
        return replace(self, route=f"{self.route}?dryRun=true", reply=self.dry_run_reply)


CREATE_SERVER: Final = Operation(
    "create_server",
    f"POST {_E}/mcp-servers",
    "Add a server.",
    servers.Server,
    body=servers.Definition,
    status=201,
    errors=(*_CHANGE, "mcp_server_name_taken", "limit_exceeded"),
)
LIST_SERVERS: Final = Operation(
    "list_servers",
    f"GET {_E}/mcp-servers",
    "List the configured servers.",
    list[servers.Server],
    access="read",
)
GET_SERVER: Final = Operation(
    "get_server", f"GET {_S}", "Show a server's definition.", servers.Server, access="read"
)
UPDATE_SERVER: Final = Operation(
    "update_server",
    f"PUT {_S}",
    "Replace a server's definition, and fence its open sessions.",
    servers.Server,
    body=servers.Replacement,
    errors=(*_CONFLICT, "mcp_server_name_taken"),
)
DELETE_SERVER: Final = Operation(
    "delete_server",
    f"DELETE {_S}",
    "Remove a server, with its credentials and processes.",
    type(None),
    status=204,
    errors=_CHANGE,
)
CHECK_SERVER: Final = Operation(
    "check_server",
    f"POST {_S}/check",
    "Connect to a server and list the tools that its policy allows.",
    servers.Check,
    errors=_CHANGE,
)
START_AUTHORIZATION: Final = Operation(
    "start_authorization",
    f"POST {_S}/authorization",
    "Begin an OAuth authorization.",
    servers.AuthorizationStart,
    errors=(*_OAUTH, "mcp_revision_conflict"),
)
COMPLETE_AUTHORIZATION: Final = Operation(
    "complete_authorization",
    f"PUT {_S}/authorization",
    "Finish an OAuth authorization with what the provider's redirect carried.",
    servers.Server,
    body=servers.AuthorizationCallback,
    errors=(*_OAUTH, "mcp_oauth_state_invalid", "mcp_revision_conflict"),
)
REMOVE_CREDENTIALS: Final = Operation(
    "remove_credentials",
    f"DELETE {_S}/authorization",
    "Forget all of a server's credentials and grants.",
    servers.Server,
    errors=_CHANGE,
)
GET_CONFIG: Final = Operation(
    "get_config",
    f"GET {_S}/config",
    "Show all of a server's configuration.",
    config.ServerConfig,
    access="read",
)
PATCH_CONFIG: Final = Operation(
    "patch_config",
    f"PATCH {_S}/config",
    "Change any parts of a server's configuration and secrets, all or nothing.",
    config.ServerConfig,
    body=config.MergePatch,
    query=config.ChangeQuery,
    errors=(*_CONFLICT, "mcp_server_name_taken"),
    dry_run_reply=config.Preview,
)
GET_CREDENTIALS: Final = Operation(
    "get_credentials",
    f"GET {_S}/credentials",
    "Name a server's stored and missing secrets.",
    servers.CredentialNames,
    access="read",
)
ROTATE_CREDENTIALS: Final = Operation(
    "rotate_credentials",
    f"PUT {_S}/credentials",
    "Give credentials new values, even during a Run. Sessions go on.",
    servers.CredentialNames,
    body=servers.Rotation,
    errors=(*_CHANGE, "secret_file_refused"),
)
GET_SETTINGS: Final = Operation(
    "get_settings",
    f"GET {_S}/settings",
    "Show a server's settings.",
    settings.SettingsAtRevision,
    access="read",
)
UPDATE_SETTINGS: Final = Operation(
    "update_settings",
    f"PUT {_S}/settings",
    "Replace a server's settings, and fence its open sessions.",
    settings.SettingsAtRevision,
    body=settings.SettingsAtRevision,
    errors=_CONFLICT,
)
GET_CONFINEMENT: Final = Operation(
    "get_confinement",
    f"GET {_S}/confinement",
    "Show the limits on a stdio server's files, hosts, keys, memory and processes.",
    confinement.ConfinementAtRevision,
    access="read",
)
UPDATE_CONFINEMENT: Final = Operation(
    "update_confinement",
    f"PUT {_S}/confinement",
    "Replace a stdio server's limits. A part left out does not limit. Unless only its hosts "
    "change, this fences its open sessions.",
    confinement.ConfinementAtRevision,
    body=confinement.ConfinementAtRevision,
    errors=_CONFLICT,
)
LIST_TOOLS: Final = Operation(
    "list_tools",
    f"GET {_S}/tools",
    "List every tool of a server, each with the policy's verdict.",
    servers.ToolListing,
    access="read",
)
GET_PACKAGE: Final = Operation(
    "get_package",
    f"GET {_S}/package",
    "Show the package that a server is locked to.",
    packages.Package,
    access="read",
    errors=("package_not_found",),
)
UPGRADE_PACKAGE: Final = Operation(
    "upgrade_package",
    f"POST {_S}/package/upgrade",
    "Lock a server to newer releases, if it starts with them, and fence its open sessions.",
    packages.Upgrade,
    body=packages.UpgradeRequest,
    query=config.ChangeQuery,
    errors=(*_CONFLICT, "baseline_violation", "package_not_found", "package_failed"),
    dry_run_reply=packages.Upgrade,
)
GET_PINS: Final = Operation(
    "get_pins",
    f"GET {_S}/pins",
    "Show the tools that differ from the approved ones.",
    pins.Pins,
    access="read",
)
APPROVE_PINS: Final = Operation(
    "approve_pins",
    f"PUT {_S}/pins",
    "Approve changed tools by digest.",
    pins.Pins,
    body=pins.PinApproval,
    errors=(*_STORED, "mcp_revision_conflict"),
)
GET_RULES: Final = Operation(
    "get_rules", f"GET {_S}/rules", "Show a server's rules.", rules.RuleSet, access="read"
)
UPDATE_RULES: Final = Operation(
    "update_rules",
    f"PUT {_S}/rules",
    "Replace a server's rules, even during a Run. Sessions go on.",
    rules.RuleSet,
    body=rules.RuleSet,
    errors=(*_STORED, "mcp_revision_conflict"),
)
TRY_RULES: Final = Operation(
    "try_rules",
    f"POST {_S}/rules/verdict",
    "Show what the rules would do with a call, without making it.",
    rules.TrialVerdict,
    body=rules.Trial,
)
LIST_APPROVALS: Final = Operation(
    "list_approvals",
    f"GET {_E}/approvals",
    "List the calls that wait for a decision.",
    list[calls.Approval],
    access="read",
)
DECIDE_APPROVAL: Final = Operation(
    "decide_approval",
    f"PUT {_E}/approvals/{{approvalId}}",
    "Let a held call go on, or reject it.",
    calls.Decision,
    body=calls.Decision,
    access="approve",
)
LIST_MARKS: Final = Operation(
    "list_marks",
    f"GET {_E}/marks",
    "List the earlier calls that have put rules with `after` in force.",
    list[calls.Mark],
    access="read",
)
CLEAR_MARKS: Final = Operation(
    "clear_marks",
    f"DELETE {_E}/marks",
    "Forget the earlier calls, so that rules with `after` wait for new ones.",
    type(None),
    status=204,
    errors=_STORED,
)
LIST_CALLS: Final = Operation(
    "list_calls",
    f"GET {_E}/calls",
    "List the tool calls in flight.",
    list[calls.CallInFlight],
    access="read",
)
CANCEL_CALL: Final = Operation(
    "cancel_call",
    f"DELETE {_E}/calls/{{callId}}",
    "Cancel a call at its server, and fail it.",
    type(None),
    status=204,
    access="approve",
)
RESTART_SERVER: Final = Operation(
    "restart_server",
    f"POST {_S}/restart",
    "End a server's connections and start afresh. Sessions go on.",
    status.ServerStatus,
)
SUSPEND_SERVER: Final = Operation(
    "suspend_server",
    f"PUT {_S}/suspension",
    "Cut a server off at once, even during a Run.",
    status.ServerStatus,
    errors=_STORED,
)
RESUME_SERVER: Final = Operation(
    "resume_server",
    f"DELETE {_S}/suspension",
    "End a server's suspension.",
    status.ServerStatus,
    errors=_STORED,
)
GET_LOGS: Final = Operation(
    "get_logs",
    f"GET {_S}/logs",
    "Show a server's stderr, with secrets redacted.",
    list[status.LogLine],
    query=status.FeedQuery,
    access="read",
)
START_RUN: Final = Operation(
    "start_run",
    f"POST {_E}/runs",
    "Take the lifecycle lock for a Run, and get its servers.",
    lifecycle.Run,
    body=lifecycle.RunRequest,
    status=201,
    errors=(*_CHANGE, "limit_exceeded"),
)
RENEW_RUN: Final = Operation(
    "renew_run",
    f"PUT {_RUN}",
    "Renew a Run's lease.",
    lifecycle.Run,
    body=lifecycle.LeaseRequest,
    errors=_STORED,
)
END_RUN: Final = Operation(
    "end_run", f"DELETE {_RUN}", "Release a Run's lease.", type(None), status=204, errors=_STORED
)
START_ROLLBACK: Final = Operation(
    "start_rollback",
    f"POST {_E}/rollbacks",
    "Take the lifecycle lock alone, and stop the stdio processes.",
    lifecycle.Lease,
    body=lifecycle.LeaseRequest,
    status=201,
    errors=_CHANGE,
)
RENEW_ROLLBACK: Final = Operation(
    "renew_rollback",
    f"PUT {_ROLLBACK}",
    "Renew a rollback's lease.",
    lifecycle.Lease,
    body=lifecycle.LeaseRequest,
    errors=_STORED,
)
END_ROLLBACK: Final = Operation(
    "end_rollback",
    f"DELETE {_ROLLBACK}",
    "Release a rollback's lease, and rewrite the mirror.",
    type(None),
    status=204,
    errors=_STORED,
)
EXPORT_CONFIG: Final = Operation(
    "export_config",
    f"GET {_E}/mcp-config",
    "Export the configuration, with no ids, revisions or credentials.",
    config.Configuration,
    access="read",
)
APPLY_CONFIG: Final = Operation(
    "apply_config",
    f"PUT {_E}/mcp-config",
    "Make the configuration equal an exported one, all or nothing.",
    config.Applied,
    body=config.Configuration,
    query=config.ChangeQuery,
    errors=(*_CHANGE, "limit_exceeded"),
    dry_run_reply=config.Applied,
)
ADD_SERVERS: Final = Operation(
    "add_servers",
    f"POST {_E}/mcp-config",
    "Add fully configured servers to the existing ones, all or nothing.",
    config.Applied,
    body=config.Configuration,
    query=config.ChangeQuery,
    errors=(*_CHANGE, "mcp_server_name_taken", "limit_exceeded"),
    dry_run_reply=config.Applied,
)
FORK: Final = Operation(
    "fork",
    f"POST {_E}/fork",
    "Turn a daemon that was cloned with its memory into another Environment.",
    lifecycle.Forked,
    body=lifecycle.ForkRequest,
    errors=_STORED,
)
CREATE_TOKEN: Final = Operation(
    "create_token",
    f"POST {_E}/tokens",
    "Issue a token that may only read, or also approve. It is shown only this once.",
    tokens.IssuedToken,
    body=tokens.TokenRequest,
    status=201,
    errors=(*_STORED, "limit_exceeded"),
)
LIST_TOKENS: Final = Operation(
    "list_tokens",
    f"GET {_E}/tokens",
    "List the limited tokens that are in force, without their values.",
    list[tokens.LimitedToken],
    access="read",
)
DELETE_TOKEN: Final = Operation(
    "delete_token",
    f"DELETE {_E}/tokens/{{tokenId}}",
    "Delete a limited token, and end its open streams.",
    type(None),
    status=204,
    errors=_STORED,
)
GET_BASELINE: Final = Operation(
    "get_baseline",
    f"GET {_E}/baseline",
    "Show which servers may be configured, and the rules and limits that all of them have.",
    baseline.Baseline,
    access="read",
)
GET_STATUS: Final = Operation(
    "get_status",
    f"GET {_E}/status",
    "Show the lock, and each server's state and usage.",
    status.Status,
    query=status.StatusQuery,
    access="read",
)
GET_EVENTS: Final = Operation(
    "get_events",
    f"GET {_E}/events",
    "Show the audit trail: changes, calls, denials, fences and exits.",
    list[status.Event],
    query=status.EventQuery,
    access="read",
)
GET_HEALTH: Final = Operation(
    "get_health",
    "GET /healthz",
    "Show whether the daemon is serving.",
    status.Health,
    access="open",
)
GET_METRICS: Final = Operation(
    "get_metrics",
    "GET /metrics",
    "Give calls, denials, latency, restarts and sessions as Prometheus text.",
    str,
    document="text/plain; version=0.0.4; charset=utf-8",
    access="read",
)
GET_OPENAPI: Final = Operation(
    "get_openapi",
    "GET /openapi.json",
    "Describe this API.",
    str,
    access="open",
    document="application/json",
)

CATALOG: Final[tuple[Operation[Any], ...]] = tuple(
    value for value in list(globals().values()) if isinstance(value, Operation)
)
