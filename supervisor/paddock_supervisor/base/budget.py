"""Limits the memory that harnesses and servers can make the daemon use for their messages.

All peers draw on one budget. So that a greedy one cannot lock the others out, the more a peer holds
already, the more of the budget it must leave free:

    it holds                  it must leave free
    up to GUARANTEED_BYTES    nothing, and it gets that much even if the budget is used up
    up to SMALL_BYTES         nothing
    up to LARGE_BYTES         a reserve for small messages
    more                      that reserve, and room for one message of the largest size

A message that is still arriving may never be finished, so it is evicted when another needs its
room, the oldest first. A small message evicts it at once. A large one does so only after it has
had two seconds to arrive.
"""

import ctypes
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

import trio

from paddock_protocol import limits
from paddock_protocol.errors import LimitExceeded, Unavailable

GUARANTEED_BYTES: Final = 4096
SMALL_BYTES: Final = 64 * 1024
LARGE_BYTES: Final = 8 * limits.MIB
STALLED_SECONDS: Final = 30
ARRIVAL_SECONDS: Final = 300
TRIM_SECONDS: Final = 5

_RESERVE: Final = 16 * limits.MIB
_LARGE_RESERVE: Final = _RESERVE + limits.MESSAGE_BYTES * 5 // 4

_OVERDUE_SECONDS: Final = 2.0
_CALM_SECONDS: Final = 1.0

# By itself, glibc returns only the top of its heap. musl has no such function, and needs none.
_trim_heap: Final = getattr(ctypes.CDLL(None), "malloc_trim", lambda padding: 0)


def too_large(what: str) -> LimitExceeded:
    return LimitExceeded(f"{what} is larger than {limits.MESSAGE_BYTES // limits.MIB} MiB")


def no_room(what: str) -> LimitExceeded:
    return LimitExceeded(f"there is no room for {what}: too much is buffered already")


class Budget:
    """The memory that all peers share.

    `overdraft` counts the bytes of refusals that were queued although there was no room. `pressure`
    is set whenever more than `LARGE_BYTES` is in use, and wakes `return_freed_memory`.
    """

    def __init__(self, total: int = limits.BUFFERED_BYTES) -> None:
        self._total = total
        self._unchecked_up_to = min(LARGE_BYTES, total - _RESERVE)
        self.used = 0
        self.overdraft = 0
        self.arriving: dict[PartialMessage, None] = {}
        self.pressure = trio.Event()

    def take(self, size: int, *, of_message: int = 0, held: int | None = None) -> bool:
        """Count `size` bytes if they fit, for a peer that has `held` bytes already.

        If the bytes are part of a message, `of_message` is its size so far.
        """
        if self.used + size > self._unchecked_up_to:
            self.pressure.set()
            is_guaranteed = held is not None and held + size <= GUARANTEED_BYTES
            if not (self._make_room(size, of_message, held or 0) or is_guaranteed):
                return False
        self.used += size
        return True

    def release(self, size: int) -> None:
        self.used -= size

    @contextmanager
    def keeping(self, size: int) -> Iterator[None]:
        """During the block, count bytes that are already in memory and so cannot be refused."""
        self.used += size
        try:
            yield
        finally:
            self.release(size)

    @contextmanager
    def reserve(self) -> Iterator["Reservation"]:
        reservation = Reservation(self)
        try:
            yield reservation
        finally:
            reservation.resize(0)

    async def return_freed_memory(self) -> None:
        """Give free memory back to the system: after the start, and each second while much is used.

        `used` need not fall for there to be some: a large message arrives in pieces, which are
        freed when they are joined.
        """
        while True:
            await trio.sleep(_CALM_SECONDS)
            is_calm = self.used <= LARGE_BYTES and not self.pressure.is_set()
            self.pressure = trio.Event()
            if is_calm:
                gc.collect()
            _trim_heap(0)
            if is_calm:
                await self._trim_until_pressure()
                self.pressure = trio.Event()

    async def _trim_until_pressure(self) -> None:
        """Small work leaves gaps in the heap too, which would add up to several MiB."""
        while not self.pressure.is_set():
            with trio.move_on_after(TRIM_SECONDS):
                await self.pressure.wait()
            _trim_heap(0)

    def _make_room(self, size: int, of_message: int, held: int) -> bool:
        is_small = held + max(size, of_message) <= SMALL_BYTES
        kept_free = _LARGE_RESERVE if held > LARGE_BYTES else 0 if is_small else _RESERVE
        while self.used + size > self._total - kept_free:
            if not self._evict(even_if_recent=is_small):
                return False
        return True

    def _evict(self, *, even_if_recent: bool) -> bool:
        oldest = next((each for each in self.arriving if not each.is_growing), None)
        if oldest is None:
            return False
        if not even_if_recent and trio.current_time() < oldest.began + _OVERDUE_SECONDS:
            return False
        oldest.evict()
        return True


class Share:
    """The bytes that one peer holds of the budget."""

    __slots__ = ("_budget", "size")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.size = 0

    def take(self, size: int) -> bool:
        if not self._budget.take(size, held=self.size):
            return False
        self.size += size
        return True

    def keep(self, size: int) -> None:
        """Count bytes that are already in memory and so cannot be refused."""
        self.size += size
        self._budget.used += size

    def release(self, size: int) -> None:
        self.size -= size
        self._budget.used -= size


class Reservation:
    """The bytes that one buffer holds of the budget, as it grows and shrinks."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._size = 0

    def resize(self, size: int) -> bool:
        if size <= self._size:
            self._budget.release(self._size - size)
        elif not self._budget.take(size - self._size, of_message=size):
            return False
        self._size = size
        return True


class PartialMessage:
    """Counts a message that is still arriving against the budget, and gives it a deadline.

    If it is evicted or takes too long, `failure` is set and `discard` is called to free its bytes.
    """

    def __init__(self, budget: Budget, discard: Callable[[], None]) -> None:
        self._budget = budget
        self._discard = discard
        self._reservation = Reservation(budget)
        self._waiting: trio.CancelScope | None = None
        self.began = 0.0
        self._has_begun = False
        self.is_growing = False
        self.failure: LimitExceeded | Unavailable | None = None

    def resize(self, size: int) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._budget.arriving[self] = None
            self.began = trio.current_time()
        self.is_growing = True
        has_room = self._reservation.resize(size)
        self.is_growing = False
        if not has_room:
            self.evict()

    def end(self) -> None:
        """The message is complete. The next `resize` begins another."""
        self._has_begun = False
        self._release()

    def evict(self) -> None:
        self.fail(no_room("the message"))
        if self._waiting:
            self._waiting.cancel()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Wrap each wait for more of the message in this. It ends the wait if the message fails."""
        now = trio.current_time()
        last = (self.began if self._has_begun else now) + ARRIVAL_SECONDS
        with trio.move_on_at(deadline := min(now + STALLED_SECONDS, last)) as self._waiting:
            yield
        if self._waiting.cancelled_caught and trio.current_time() >= deadline:
            is_slow = last < now + STALLED_SECONDS
            stalled = f"stopped midway for {STALLED_SECONDS} s"
            how = f"took more than {ARRIVAL_SECONDS} s to arrive" if is_slow else stalled
            self.fail(Unavailable(f"a message {how}"))

    def fail(self, failure: LimitExceeded | Unavailable) -> None:
        self.failure = failure
        self._discard()
        self._release()

    def _release(self) -> None:
        self._budget.arriving.pop(self, None)
        self._reservation.resize(0)
