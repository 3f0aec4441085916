"""The two ways in which Paddock says no: to a control plane, and to a harness."""

from typing import Any, ClassVar, Final

STATUS_OF_CODE: Final = {
    "invalid_request": 400,
    "mcp_oauth_state_invalid": 400,
    "unauthorized": 401,
    "environment_not_found": 404,
    "mcp_server_not_found": 404,
    "lease_not_found": 404,
    "approval_not_found": 404,
    "call_not_found": 404,
    "not_found": 404,
    "method_not_allowed": 405,
    "mcp_revision_conflict": 409,
    "mcp_server_name_taken": 409,
    "environment_busy": 409,
    "mcp_oauth_not_configured": 409,
    "limit_exceeded": 409,
    "request_too_large": 413,
    "internal_error": 500,
    "mcp_oauth_failed": 502,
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

    def __init__(self, code: str, message: str, details: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.details = details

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
    """An MCP request that the daemon will not or cannot serve; `reason` is `error.data.code`."""

    number: ClassVar[int]
    reason: ClassVar[str]

    def __init__(self, message: str) -> None:
        super().__init__(self.number, message, {"code": self.reason})

    def anew(self) -> "Refusal":
        """A copy to raise: a kept exception would gather tracebacks, and with them payloads."""
        return type(self)(self.message)


class ToolDenied(Refusal):
    number, reason = INVALID_PARAMS, "mcp_tool_denied"


class ToolChanged(Refusal):
    number, reason = INVALID_PARAMS, "mcp_tool_changed"


class ArgumentsDenied(Refusal):
    number, reason = INVALID_PARAMS, "mcp_arguments_denied"


class Fenced(Refusal):
    number, reason = 1001, "mcp_revision_fenced"

    @classmethod
    def because(cls, cause: str) -> "Fenced":
        return cls(f"{cause}; restart the terminal to connect to the current configuration")


class Unavailable(Refusal):
    number, reason = 1002, "mcp_unavailable"


class AuthenticationRequired(Refusal):
    number, reason = 1003, "mcp_authentication_required"


class LimitExceeded(Refusal):
    number, reason = 1004, "mcp_limit_exceeded"


class CallRejected(Refusal):
    number, reason = 1005, "mcp_call_rejected"


class RateLimited(Refusal):
    number, reason = 1006, "mcp_rate_limited"

    def __init__(self, message: str, retry_after_ms: int = 0) -> None:
        super().__init__(message)
        self.data = {"code": self.reason, "retryAfterMs": retry_after_ms}


class CallTimedOut(Refusal):
    number, reason = 1007, "mcp_call_timed_out"
