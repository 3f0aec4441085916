"""How many connections the daemon keeps, and which of them gives way to a new one.

Theory of operation. A connection is a stranger until it has greeted or shown a token. From then on
it is working or resting. When the seats are full, the one that has rested longest loses its seat,
since a stranger has most likely just come. But once an eighth are strangers, or if none rests, the
oldest stranger does. So silent connections soon displace only each other, and none that works is
ever displaced.
"""

import math
from collections import OrderedDict
from typing import Final

import trio

from paddock_agent.gateway.alarms import Alarms

GREETING_SECONDS: Final = 30
IDLE_SECONDS: Final = 120

_MOST_STRANGERS: Final = 2048


class Seats:
    """`resting.run` must run beside the connections."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.closing = False
        self.taken: set[Seat] = set()
        self.strangers: OrderedDict[Seat, None] = OrderedDict()
        self.resting = Alarms(IDLE_SECONDS)

    def take(self) -> "Seat | None":
        """None if all are working."""
        if len(self.taken) >= self.capacity or len(self.strangers) >= _MOST_STRANGERS:
            are_few = len(self.strangers) <= self.capacity // 8
            if not (are_few and self.resting.ring_oldest()):
                if not self.strangers:
                    return None
                next(iter(self.strangers)).leave()
        return Seat(self)

    def close(self) -> None:
        """Each connection ends as soon as it owes no answer."""
        self.closing = True
        for seat in list(self.taken):
            if not seat.owes_answer:
                seat.leave()


class Seat:
    """The connection is served inside `scope`."""

    def __init__(self, seats: Seats) -> None:
        self._seats = seats
        self.scope = trio.CancelScope(deadline=trio.current_time() + GREETING_SECONDS)
        self.owes_answer = False
        self.has_left = False
        seats.taken.add(self)
        seats.strangers[self] = None

    def work(self) -> None:
        """The peer has shown that it may be here."""
        if self in self._seats.strangers:
            del self._seats.strangers[self]
            self.scope.deadline = math.inf
        self._seats.resting.clear(self.leave)
        self.owes_answer = True

    def visit(self) -> None:
        """A request that needs no token gets more time, but its seat is no safer for it."""
        if self in self._seats.strangers:
            self.scope.deadline = trio.current_time() + IDLE_SECONDS
        else:
            self.rest()
        self.owes_answer = True

    def stream(self) -> None:
        """Its work has no end, so a daemon that stops does not wait for that."""
        self.owes_answer = False
        if self._seats.closing:
            self.leave()

    def rest(self) -> None:
        self.owes_answer = False
        if self._seats.closing:
            self.leave()
        elif self in self._seats.strangers:
            self.scope.deadline = trio.current_time() + GREETING_SECONDS
        elif not self.has_left:
            self._seats.resting.set(self.leave)

    def leave(self) -> None:
        self.has_left = True
        self._seats.taken.discard(self)
        self._seats.strangers.pop(self, None)
        self._seats.resting.clear(self.leave)
        self.scope.cancel()
