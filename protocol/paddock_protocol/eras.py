"""The protocol revisions, and what differs between the legacy ones and the modern one."""

from typing import Final, Literal, NamedTuple

from msgspec import Raw, Struct

from paddock_protocol import __version__, limits, rawjson
from paddock_protocol.errors import INVALID_PARAMS, UNSUPPORTED_VERSION, LimitExceeded, RpcError
from paddock_protocol.rawjson import BadJson, Members

Era = Literal["legacy", "modern"]

MODERN_VERSION: Final = "2026-07-28"
LEGACY_VERSIONS: Final = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
VERSIONS: Final = (MODERN_VERSION, *LEGACY_VERSIONS)
BATCHING_VERSIONS: Final = ("2025-03-26", "2024-11-05")

META_VERSION: Final = "io.modelcontextprotocol/protocolVersion"
META_CAPABILITIES: Final = "io.modelcontextprotocol/clientCapabilities"
META_CLIENT_INFO: Final = "io.modelcontextprotocol/clientInfo"
META_LOG_LEVEL: Final = "io.modelcontextprotocol/logLevel"
META_SERVER_INFO: Final = "io.modelcontextprotocol/serverInfo"
META_SUBSCRIPTION: Final = "io.modelcontextprotocol/subscriptionId"
META_RELATED_TASK: Final = "io.modelcontextprotocol/related-task"
TASKS_EXTENSION: Final = "io.modelcontextprotocol/tasks"
# A server has these whatever its client declares, and they work alike in both eras.
ONE_SIDED_EXTENSIONS: Final = ("io.modelcontextprotocol/skills", "io.modelcontextprotocol/events")

LOG_LEVELS: Final = (
    *("debug", "info", "notice", "warning"),
    *("error", "critical", "alert", "emergency"),
)
DEFAULT_LOG_LEVEL: Final = "info"

LEGACY_ONLY_METHODS: Final = frozenset(
    {"initialize", "ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe"}
)
MODERN_ONLY_METHODS: Final = frozenset({"server/discover", "subscriptions/listen"})
LIST_METHODS: Final = frozenset(
    {"tools/list", "prompts/list", "resources/list", "resources/templates/list"}
)
SKILL_METHODS: Final = frozenset({"skills/list", "skills/get", "resources/directory/read"})
# The requests of MCP itself, and of its extensions for tasks and skills.
KNOWN_METHODS: Final = frozenset(
    {"tools/call", "prompts/get", "resources/read", "completion/complete"}
    | {"tasks/get", "tasks/result", "tasks/list", "tasks/cancel", "tasks/update"}
).union(LEGACY_ONLY_METHODS, MODERN_ONLY_METHODS, LIST_METHODS, SKILL_METHODS)
# A request of the events extension, which stays open until the harness cancels it.
EVENT_STREAM: Final = "events/stream"
# The requests that may need input, each with the parameter that names its subject.
SUBJECT_OF: Final = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
# What a modern client adds to a request that it repeats for `input_required`.
INPUT_PARAMS: Final = ("inputResponses", "requestState")
# A capability with a list, its notification, and the key of a `subscriptions/listen` filter.
LISTS: Final = tuple(
    (kind, f"notifications/{kind}/list_changed", f"{kind}ListChanged")
    for kind in ("tools", "prompts", "resources")
)
TOOLS_CHANGED: Final = "notifications/tools/list_changed"
RESOURCE_UPDATED: Final = "notifications/resources/updated"
LOG_MESSAGE: Final = "notifications/message"
PROGRESS: Final = "notifications/progress"
CANCELLED: Final = "notifications/cancelled"
ACKNOWLEDGED: Final = "notifications/subscriptions/acknowledged"
ELICITATION_COMPLETE: Final = "notifications/elicitation/complete"
TASK_CHANGED: Final = "notifications/tasks"
TASK_STATUSES: Final = (TASK_CHANGED, "notifications/tasks/status")

OWN_INFO: Final = rawjson.raw({"name": "paddock", "version": __version__})
COMPLETE: Final = rawjson.raw("complete")
_MODERN_AS_JSON: Final = rawjson.raw(MODERN_VERSION)


class McpClient(Struct, frozen=True):
    """What a harness declares: once in the legacy era, and with each request in the modern one."""

    version: str
    capabilities: Members
    info: Raw = OWN_INFO
    log_level: str | None = None

    @property
    def era(self) -> Era:
        return "modern" if self.version == MODERN_VERSION else "legacy"

    def has_extension(self, name: str) -> bool:
        return name in rawjson.members_or_none(self.capabilities.get("extensions"))

    def wants_log(self, params: Members) -> bool:
        if self.log_level is None:
            return self.era == "legacy"
        level = rawjson.get(params, "level")
        return level not in LOG_LEVELS[: LOG_LEVELS.index(self.log_level)]

    def can_answer(self, method: str, params: Members) -> bool:
        """Whether its capabilities cover a request that a server makes of it."""
        kind = method.partition("/")[0]
        if kind not in ("roots", "sampling", "elicitation"):
            return self.era == "legacy"
        if kind not in self.capabilities:
            return False
        details = rawjson.members_or_none(self.capabilities[kind])
        if kind == "elicitation":
            return (rawjson.get_text(params, "mode") or "form") in (details or ("form",))
        return kind == "roots" or "tools" not in params or "tools" in details


# The daemon when it speaks for all sessions. It has no roots: a harness could use them to widen
# the reach of a filesystem server that others rely on.
SHARED_CLIENT: Final = McpClient(
    MODERN_VERSION,
    {"sampling": rawjson.raw({}), "elicitation": rawjson.raw({"form": {}, "url": {}})},
)
UNINITIALIZED_CLIENT: Final = McpClient(LEGACY_VERSIONS[0], {})


class Peer(NamedTuple):
    """What a server declared in the handshake."""

    version: str
    capabilities: Members
    info: Raw
    other_fields: Members

    @property
    def era(self) -> Era:
        return "modern" if self.version == MODERN_VERSION else "legacy"

    def has(self, capability: str, flag: str) -> bool:
        return rawjson.get(rawjson.members_or_none(self.capabilities.get(capability)), flag) is True


def meta_of(params: Members) -> Members:
    return rawjson.members_or_none(params["_meta"]) if "_meta" in params else {}


def array_in(fields: Members, key: str) -> list[Raw]:
    """The items of a member; none if it is absent or no array."""
    try:
        return rawjson.items(fields[key])
    except (KeyError, BadJson):
        return []


def related_task(meta: Members) -> str | None:
    return rawjson.get_text(rawjson.members_or_none(meta.get(META_RELATED_TASK)), "taskId")


def seconds_of(fields: Members, key: str) -> float | None:
    """A lifetime that is given in milliseconds. A negative one counts as 0."""
    value = rawjson.get(fields, key) if len(fields.get(key, b"")) <= 32 else None
    return max(value, 0) / 1000 if isinstance(value, int | float) else None


def needs_input(result: Members) -> bool:
    if result.get("resultType", COMPLETE) == COMPLETE:
        return False
    return rawjson.get_text(result, "resultType") == "input_required"


def without_input(params: Members) -> Members:
    return {key: value for key, value in params.items() if key not in INPUT_PARAMS}


def claims_modern(method: str, meta: Members) -> bool:
    if method in MODERN_ONLY_METHODS:
        return True
    if (version := meta.get(META_VERSION)) is None:
        return META_CAPABILITIES in meta
    return version == _MODERN_AS_JSON or rawjson.get_text(meta, META_VERSION) not in LEGACY_VERSIONS


def modern_client(meta: Members) -> McpClient:
    """The sender of a modern request. Raises if its `_meta` is not what the revision demands."""
    if meta.get(META_VERSION) != _MODERN_AS_JSON:
        if (version := rawjson.get_text(meta, META_VERSION)) is None:
            raise RpcError(INVALID_PARAMS, f"_meta needs the string {META_VERSION}")
        if version != MODERN_VERSION:
            raise unsupported_version(version)
    try:
        capabilities = rawjson.members(meta[META_CAPABILITIES])
    except (KeyError, BadJson):
        raise RpcError(INVALID_PARAMS, f"_meta needs the object {META_CAPABILITIES}") from None
    level = log_level(meta, META_LOG_LEVEL) if META_LOG_LEVEL in meta else None
    return McpClient(MODERN_VERSION, capabilities, meta.get(META_CLIENT_INFO, OWN_INFO), level)


def legacy_client(initialize_params: Members) -> McpClient:
    """The sender of `initialize`. It lasts as long as the session, so it is limited and copied."""
    asked = rawjson.get(initialize_params, "protocolVersion")
    capabilities = initialize_params.get("capabilities", rawjson.EMPTY_OBJECT)
    info = initialize_params.get("clientInfo", OWN_INFO)
    if len(capabilities) + len(info) > limits.INTRODUCTION_BYTES:
        size = limits.INTRODUCTION_BYTES // 1024
        raise LimitExceeded(f"capabilities and clientInfo are larger than {size} KiB")
    version = asked if asked in LEGACY_VERSIONS else LEGACY_VERSIONS[0]
    return McpClient(version, rawjson.members_or_none(capabilities.copy()), info.copy())


def log_level(fields: Members, key: str) -> str:
    level = rawjson.get_text(fields, key)
    if level is None or level not in LOG_LEVELS:
        raise RpcError(INVALID_PARAMS, f"{key} must be one of {', '.join(LOG_LEVELS)}")
    return level


def unsupported_version(requested: str) -> RpcError:
    details = {"supported": list(VERSIONS), "requested": requested[:100]}
    return RpcError(UNSUPPORTED_VERSION, "unsupported protocol version", details)
