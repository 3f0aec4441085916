"""The newest entries of a numbered sequence, for readers who can never slow its writer."""

from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Generic, TypeVar

import trio

T = TypeVar("T")


class Feed(Generic[T]):
    """`gap(seq, count)` makes the entry that stands for `count` lost ones, up to `seq`."""

    def __init__(self, capacity: int, gap: Callable[[int, int], T]) -> None:
        self._entries: deque[T] = deque(maxlen=capacity)
        self._gap = gap
        self._followers = trio.lowlevel.ParkingLot()
        self.last_seq = 0
        self.closed = False

    def add(self, entry: T) -> None:
        """Append the entry whose number is `last_seq + 1`."""
        self.last_seq += 1
        self._entries.append(entry)
        if self._followers:
            self._followers.unpark_all()

    def skip(self, count: int) -> None:
        """Count entries that were not worth making, since newer ones would push them out."""
        self._entries.clear()
        self.last_seq += count

    def read(self, after: int, limit: int | None = None) -> list[T]:
        wanted = max(0, self.last_seq - after)
        wanted = min(wanted, limit or wanted)
        entries = list(islice(reversed(self._entries), wanted))
        if missed := wanted - len(entries):
            entries.append(self._gap(self.last_seq - len(entries), missed))
        return entries[::-1]

    async def wait_beyond(self, seq: int) -> None:
        while self.last_seq <= seq and not self.closed:
            await self._followers.park()

    def close(self) -> None:
        self.closed = True
        self._followers.unpark_all()
