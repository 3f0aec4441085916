"""Tool calls that go on in the background after `call_tool` has answered `running`."""

import math
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Final, Literal

import trio
from msgspec import Meta, Raw

from paddock_agent.client import PaddockError
from paddock_agent.client.mcp_wire import OnProgress
from paddock_agent.toolsets.tool import StrictStruct
from paddock_protocol import limits
from paddock_protocol.errors import LimitExceeded

MAX_CALLS: Final = 64
MAX_RESULT_BYTES: Final = 128 * limits.MIB
KEEP_SECONDS: Final = 3600

Perform = Callable[[OnProgress], Awaitable[Raw]]


class CallState(StrictStruct):
    """Where a call stands."""

    status: Literal["running", "completed", "cancelled"]
    call_id: Annotated[str | None, Meta(description="For wait_call and cancel_call")] = None
    progress: Annotated[
        dict[str, Any] | None, Meta(description="The server's latest report, while running")
    ] = None
    result: Annotated[Any, Meta(description="The tool's own result, once completed")] = None


@dataclass(eq=False)
class _BackgroundCall:
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(6)}")
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    settled: trio.Event = field(default_factory=trio.Event)
    waiters: int = 0
    progress: dict[str, Any] | None = None
    outcome: Raw | PaddockError | None = None

    def report(self, progress: dict[str, Any]) -> None:
        self.progress = {key: value for key, value in progress.items() if key != "progressToken"}

    def reset_expiry(self) -> None:
        self.scope.deadline = math.inf if self.waiters else trio.current_time() + KEEP_SECONDS


class BackgroundCalls:
    """A call is forgotten when its outcome is collected, or when nobody has asked for too long."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._calls: dict[str, _BackgroundCall] = {}

    async def start(self, perform: Perform, seconds: float) -> CallState:
        if len(self._calls) >= MAX_CALLS:
            raise _limit_exceeded(f"cannot start a call: {MAX_CALLS} are open")
        call = _BackgroundCall()
        self._calls[call.id] = call
        self._nursery.start_soon(self._run, call, perform)
        try:
            return await self.wait(call.id, seconds)
        except trio.Cancelled:
            # Nobody has the id yet, so nobody could cancel the call later.
            self._forget(call)
            raise

    async def wait(self, call_id: str, seconds: float) -> CallState:
        call = self._find(call_id)
        call.waiters += 1
        call.reset_expiry()
        try:
            with trio.move_on_after(seconds):
                await call.settled.wait()
        finally:
            call.waiters -= 1
            call.reset_expiry()
        if call.settled.is_set():
            return self._collect(call)
        return CallState(status="running", call_id=call.id, progress=call.progress)

    def cancel(self, call_id: str) -> CallState:
        """A call that has already ended gives its outcome instead."""
        return self._collect(self._find(call_id))

    async def _run(self, call: _BackgroundCall, perform: Perform) -> None:
        with call.scope:
            try:
                call.outcome = self._checked_size(call, await perform(call.report))
            except PaddockError as error:
                call.outcome = error
            call.settled.set()
            call.reset_expiry()
            await trio.sleep_forever()
        self._forget(call)

    def _checked_size(self, call: _BackgroundCall, result: Raw) -> Raw:
        kept = sum(len(c.outcome) for c in self._calls.values() if isinstance(c.outcome, Raw))
        if not call.waiters and kept + len(result) > MAX_RESULT_BYTES:
            raise _limit_exceeded("the call ended, but there was no room to keep its result")
        return result

    def _find(self, call_id: str) -> _BackgroundCall:
        if call_id not in self._calls:
            raise PaddockError(
                "call_not_found",
                "no call has that id: it was collected or cancelled, or it has expired; "
                f"open calls: {', '.join(self._calls) or 'none'}",
            )
        return self._calls[call_id]

    def _collect(self, call: _BackgroundCall) -> CallState:
        self._forget(call)
        if isinstance(call.outcome, PaddockError):
            raise call.outcome
        if call.outcome is None:
            return CallState(status="cancelled", call_id=call.id)
        return CallState(status="completed", result=call.outcome)

    def _forget(self, call: _BackgroundCall) -> None:
        self._calls.pop(call.id, None)
        call.scope.cancel()
        call.settled.set()


def _limit_exceeded(problem: str) -> PaddockError:
    return PaddockError(LimitExceeded.reason, f"{problem}; end some with wait_call or cancel_call")
