"""What is known of a call apart from its payload, and the names of its outcomes."""

import secrets
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, Final, Protocol

from msgspec import Struct, field

from paddock_protocol import eras, rawjson, shapes
from paddock_protocol.callers import Caller
from paddock_protocol.errors import INTERNAL_ERROR, Refusal, RpcError
from paddock_protocol.jsonrpc import Reply
from paddock_supervisor.base.tasks import do_nothing
from paddock_supervisor.upstream.tasks import Task

CANCELLED: Final = "cancelled"
ERROR: Final = "error"
INPUT_REQUIRED: Final = "input_required"
OK: Final = "ok"
INVALID: Final = "invalid_request"

_TRUE: Final = rawjson.raw(True)


class _Unfinished(Protocol):
    def finish(self, ending: Refusal) -> None: ...


class CallRecord(Struct, eq=False):
    """A call that is repeated for `input_required` has one record for all of its requests.

    `method` is None for a message that could not be parsed. `tool` is None for all but tool calls.
    `sent` is true if any of its requests went to the server. `exchange` is the request in flight,
    and None while a repeat is awaited. `why` and `arguments` are for the audit trail. `task` is the
    MCP task that the server has turned the call into.
    """

    method: str | None
    caller: Caller | None = None
    tool: str | None = None
    id: str | None = None
    started: float = field(default_factory=time.perf_counter)
    sent: bool = False
    repeats: int = 0
    outcome: str = CANCELLED
    why: str | None = None
    exchange: _Unfinished | None = None
    task: Task | None = None
    runs: list[str] | None = None
    approved: bool = False
    arguments: dict[str, Any] | None = None
    stopped: Refusal | None = None
    on_stop: Callable[[], None] = do_nothing
    _since: datetime | None = None

    def identify(self) -> str:
        """Return the id, and create it if need be. It is random, to be unique across restarts."""
        self.id = self.id or f"call_{secrets.token_hex(6)}"
        return self.id

    def stop(self, cause: Refusal) -> None:
        """End the request in flight. If there is none, cancel the task or refuse the repeat."""
        if self.exchange:
            self.exchange.finish(cause)
        else:
            self.stopped, self.outcome, self.why = cause, cause.reason, cause.cause
            self.on_stop()

    @property
    def since(self) -> datetime:
        """The time of arrival. It is computed on demand, since most calls never need it."""
        self._since = self._since or shapes.now() - timedelta(seconds=self.seconds)
        return self._since

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started


def outcome_of_reply(method: str, reply: Reply) -> str:
    if reply.error:
        return ERROR
    result = reply.result_members() if method in eras.SUBJECT_OF else {}
    if "resultType" in result and eras.needs_input(result):
        return INPUT_REQUIRED
    return "tool_error" if result.get("isError") == _TRUE else OK


def outcome_of_error(error: RpcError, *, sent: bool) -> str:
    """The outcome of a call that the daemon itself has failed."""
    if isinstance(error, Refusal):
        return error.reason
    return ERROR if sent or error.code == INTERNAL_ERROR else INVALID
