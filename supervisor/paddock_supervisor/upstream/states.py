"""The states of a connection, and the transitions between them.

    QUEUED -> OPENING <-> READY
       |         |          |
       +---------+----------+-> CLOSING -> SILENT -> GONE

A connection is never opened a second time: its link makes a new one.
"""

from collections.abc import Collection
from enum import Enum, auto
from typing import Final, NamedTuple

import trio

from paddock_protocol.errors import Refusal


class State(Enum):
    QUEUED = auto()
    """It waits for the processes before it to be gone, and for the pause after a failure."""
    OPENING = auto()
    """It starts its transport and performs the handshake, or renews an expired session."""
    READY = auto()
    """Requests go out."""
    CLOSING = auto()
    """Its calls have failed. Only cancellations and the end of the session still go out."""
    SILENT = auto()
    """Nothing more goes out. Its processes are being stopped."""
    GONE = auto()
    """Nothing is left of it."""


_NEXT: Final[dict[State, tuple[State, ...]]] = {
    State.QUEUED: (State.OPENING, State.CLOSING),
    State.OPENING: (State.READY, State.CLOSING),
    State.READY: (State.OPENING, State.CLOSING),
    State.CLOSING: (State.SILENT,),
    State.SILENT: (State.GONE,),
    State.GONE: (),
}

STARTING: Final = (State.QUEUED, State.OPENING)
CLOSED: Final = (State.CLOSING, State.SILENT, State.GONE)


class Ending(NamedTuple):
    """Why a connection closed, and whether the daemon closed it on purpose."""

    failure: Refusal
    wanted: bool


class StateMachine:
    """A task that waits for a connection's end holds only this, so that the rest can be freed."""

    def __init__(self) -> None:
        self.state = State.QUEUED
        self.is_ready = False
        self._waiters = trio.lowlevel.ParkingLot()

    def enter(self, state: State) -> None:
        if state not in _NEXT[self.state]:
            raise RuntimeError(f"a connection cannot go from {self.state.name} to {state.name}")
        self.state, self.is_ready = state, state is State.READY
        self._waiters.unpark_all()

    async def wait_for(self, states: Collection[State]) -> None:
        while self.state not in states:
            await self._waiters.park()

    async def wait_until_silent(self) -> None:
        await self.wait_for((State.SILENT, State.GONE))

    async def wait_until_gone(self) -> None:
        await self.wait_for((State.GONE,))
