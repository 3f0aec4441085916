"""Calls in flight, those among them that wait for a decision, and the marks that calls leave."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from paddock_protocol.callers import Caller
from paddock_protocol.shapes import ClosedShape, Shape, Word

CallState = Literal["held", "waiting", "running", "input-required"]


class CallInFlight(Shape, frozen=True):
    """A `held` call waits for a decision, and a `waiting` one for its server.

    A call that is answered with a task stays until the task is seen to end or its `ttl` passes. A
    call that is repeated for `input_required` is counted and approved once.
    """

    id: str
    server: str
    tool: str
    caller: Caller
    since: datetime
    state: CallState


class Mark(Shape, frozen=True):
    """The first call of a tool, which puts in force the rules whose `after` names it.

    A mark with an empty `tool` stands for calls that were not remembered one by one, and counts as
    a call of any tool. With an empty `server` too, it counts for any server. Clearing the marks
    spares those of tools that are running.
    """

    server: str
    tool: str
    since: datetime
    call_id: str | None = None
    caller: Caller | None = None

    def in_words(self) -> str:
        if not self.server:
            return "calls whose record is lost"
        tool = f"tool {self.tool!r:.130}" if self.tool else "one of too many tools"
        return f"{self.call_id} of {tool} on server {self.server}"


class Approval(Shape, frozen=True):
    """A held call, under its own id. `reason` says which rule asks.

    It is rejected at `expiresAt`. `marks` are the calls that put the asking rules in force. A
    `stateless` call is a session by itself, so a decision for its session covers no other call.

    `id` is the `callId` of its events, and only stored credentials are masked in `arguments`. A
    held call that has a progress token gets a notification every 5 s. It goes on waiting across a
    restart of its server or a rollback.
    """

    id: str
    server: str
    tool: str
    arguments: dict[str, Any]
    caller: Caller
    since: datetime
    reason: str
    expires_at: datetime | None = None
    marks: list[Mark] | None = None
    stateless: bool = False


class Decision(ClosedShape, frozen=True):
    """The harness is told the `reason` for a denial. A second decision on a call gets 404."""

    decision: Literal["allow", "deny"]
    reason: Annotated[str, Meta(max_length=1000)] | None = None
    for_: Annotated[
        Literal["session"] | None,
        Meta(description="Also allow this tool for the rest of the call's session"),
    ] = field(default=None, name="for")
    by: Annotated[Word | None, Meta(description="The approver's name, for the trail")] = None
