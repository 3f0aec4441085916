"""Paddock's errors: `ControlError` for a control plane, and `Refusal` for a harness.

Each has a code for programs, a cause in words, and perhaps a `Remedy`. The cause never says what
to do, since that depends on who reads it: `remedies.explain` adds it.
"""

from typing import Any, ClassVar, Final, Self

import msgspec

from paddock_protocol.remedies import Remedy, explain

STATUS_OF_CODE: Final = {
    "invalid_request": 400,
    "mcp_oauth_state_invalid": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "baseline_violation": 403,
    "environment_not_found": 404,
    "mcp_server_not_found": 404,
    "lease_not_found": 404,
    "approval_not_found": 404,
    "call_not_found": 404,
    "token_not_found": 404,
    "package_not_found": 404,
    "not_found": 404,
    "method_not_allowed": 405,
    "mcp_revision_conflict": 409,
    "mcp_server_name_taken": 409,
    "environment_busy": 409,
    "mcp_oauth_not_configured": 409,
    "secret_file_refused": 409,
    "limit_exceeded": 409,
    "request_too_large": 413,
    "idempotency_key_reused": 422,
    "internal_error": 500,
    "mcp_oauth_failed": 502,
    "package_failed": 502,
    "storage_failed": 507,
}

PARSE_ERROR: Final = -32700
INVALID_REQUEST: Final = -32600
METHOD_NOT_FOUND: Final = -32601
INVALID_PARAMS: Final = -32602
INTERNAL_ERROR: Final = -32603
RESOURCE_NOT_FOUND: Final = -32002
URL_ELICITATION_REQUIRED: Final = -32042
HEADER_MISMATCH: Final = -32020
MISSING_CAPABILITY: Final = -32021
UNSUPPORTED_VERSION: Final = -32022


class ControlError(Exception):
    """A control operation failed. `code` is a key of `STATUS_OF_CODE`."""

    def __init__(
        self,
        code: str,
        cause: str,
        details: dict[str, Any] | None = None,
        remedy: Remedy | None = None,
    ) -> None:
        self.code = code
        self.cause = cause
        self.remedy = remedy
        self.message = explain(cause, remedy, "api")
        self.details = {**(details or {}), **remedy_fields(cause, remedy)} or None
        super().__init__(self.message)

    @property
    def status(self) -> int:
        return STATUS_OF_CODE[self.code]


class RpcError(Exception):
    """A JSON-RPC error that Paddock itself answers with."""

    def __init__(self, code: int, message: str, data: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.data = data

    def as_json(self) -> dict[str, Any]:
        error: dict[str, Any] = {"code": self.code, "message": self.message}
        return error if self.data is None else {**error, "data": self.data}


class Refusal(RpcError):
    """An MCP request that the daemon will not or cannot serve; `reason` is `error.data.code`.

    A harness shows the message to its user, so the remedy in it is worded for an operator.
    """

    number: ClassVar[int]
    reason: ClassVar[str]

    def __init__(self, cause: str, remedy: Remedy | None = None) -> None:
        data = {"code": self.reason, **remedy_fields(cause, remedy)}
        super().__init__(self.number, explain(cause, remedy, "operator"), data)
        self.cause = cause
        self.remedy = remedy

    def copy(self) -> Self:
        """A copy to raise: a kept exception would gather tracebacks, and with them payloads."""
        return type(self)(self.cause, self.remedy)


def remedy_fields(cause: str, remedy: Remedy | None) -> dict[str, Any]:
    """What an error's `details` or `data` gain, so that a client can word the remedy itself."""
    return {"cause": cause, "remedy": msgspec.to_builtins(remedy)} if remedy else {}


class ToolDenied(Refusal):
    """The policy or a rule does not allow the tool."""

    number, reason = INVALID_PARAMS, "mcp_tool_denied"


class ToolChanged(Refusal):
    """A pinned tool has changed, and awaits approval."""

    number, reason = INVALID_PARAMS, "mcp_tool_changed"


class ArgumentsDenied(Refusal):
    """The arguments break a rule, hold a `[redacted:NAME]` mark, or misuse a substitute cursor."""

    number, reason = INVALID_PARAMS, "mcp_arguments_denied"


class MethodDenied(Refusal):
    """The server has rules or a policy, and its `settings.methods` does not allow the method."""

    number, reason = METHOD_NOT_FOUND, "mcp_method_denied"


class Fenced(Refusal):
    """The server has changed since the session opened."""

    number, reason = 1001, "mcp_revision_fenced"

    def __init__(self, cause: str, remedy: Remedy | None = None) -> None:
        super().__init__(cause, remedy or Remedy("reconnect"))


class Unavailable(Refusal):
    """The server has crashed, is disabled, suspended or unreachable, or its reply is unreadable."""

    number, reason = 1002, "mcp_unavailable"


class AuthenticationRequired(Refusal):
    """The server wants credentials, or other ones."""

    number, reason = 1003, "mcp_authentication_required"


class LimitExceeded(Refusal):
    """The request would pass one of the daemon's limits."""

    number, reason = 1004, "mcp_limit_exceeded"


class CallRejected(Refusal):
    """An operator has rejected or cancelled the call."""

    number, reason = 1005, "mcp_call_rejected"


class RateLimited(Refusal):
    """A rule's rate is used up. `error.data.retryAfterMs` says for how long."""

    number, reason = 1006, "mcp_rate_limited"

    def __init__(
        self, cause: str, remedy: Remedy | None = None, *, retry_after_ms: int = 0
    ) -> None:
        super().__init__(cause, remedy)
        self.data = {**(self.data or {}), "retryAfterMs": retry_after_ms}


class CallTimedOut(Refusal):
    """The call has outlasted a rule's time limit."""

    number, reason = 1007, "mcp_call_timed_out"
