"""Calls in flight, and those among them that wait for a decision."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta

from paddock_protocol.callers import Caller
from paddock_protocol.shapes import ClosedShape, Shape

CallState = Literal["held", "waiting", "running", "input-required"]


class CallInFlight(Shape, frozen=True):
    """A `held` call waits for a decision, and a `waiting` one for its server."""

    id: str
    server: str
    tool: str
    caller: Caller
    since: datetime
    state: CallState


class Approval(Shape, frozen=True):
    """A held call, under its own id. `reason` says which rule asks."""

    id: str
    server: str
    tool: str
    arguments: dict[str, Any]
    caller: Caller
    since: datetime
    reason: str


class Decision(ClosedShape, frozen=True):
    """The harness is told the `reason` for a denial."""

    decision: Literal["allow", "deny"]
    reason: Annotated[str, Meta(max_length=1000)] | None = None
