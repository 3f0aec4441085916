"""What is known of a call apart from its payload, and the words for how it ended."""

import time
from typing import Final

from paddock_protocol import eras, rawjson
from paddock_protocol.errors import INTERNAL_ERROR, Refusal, RpcError
from paddock_protocol.jsonrpc import Reply

CANCELLED: Final = "cancelled"
ERROR: Final = "error"
INPUT_REQUIRED: Final = "input_required"
INVALID: Final = "invalid_request"

_TRUE: Final = rawjson.raw(True)


class Summary:
    """A call that is repeated for `input_required` has one summary for all of its requests.

    `method` is None for a message that could not be read. `tool` is None for all but tool calls.
    `sent` tells whether any of it went to the server.
    """

    __slots__ = ("method", "outcome", "repeats", "sent", "started", "tool")

    def __init__(self, method: str | None) -> None:
        self.method = method
        self.tool: str | None = None
        self.started = time.perf_counter()
        self.sent = False
        self.repeats = 0
        self.outcome = CANCELLED

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started


def outcome_of_reply(method: str, reply: Reply) -> str:
    if reply.error:
        return ERROR
    result = rawjson.members_or_none(reply.result) if method in eras.SUBJECT_OF else {}
    if "resultType" in result and eras.needs_input(result):
        return INPUT_REQUIRED
    return "tool_error" if result.get("isError") == _TRUE else "ok"


def outcome_of_error(error: RpcError, *, sent: bool) -> str:
    """For an answer of the daemon's own."""
    if isinstance(error, Refusal):
        return error.reason
    return ERROR if sent or error.code == INTERNAL_ERROR else INVALID
