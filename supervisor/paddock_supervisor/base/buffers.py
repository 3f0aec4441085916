"""Bounded memory for messages in transit."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Final

import trio

from paddock_protocol import limits
from paddock_protocol.errors import LimitExceeded

_SMALL_BYTES: Final = 64 * 1024
_RESERVED_FOR_SMALL: Final = 16 * limits.MIB
_BATCH_BYTES: Final = 256 * 1024
_CONGESTED_BYTES: Final = 8 * limits.MIB
# Leaves room for a message of the largest size to someone else.
PEER_BYTES: Final = limits.BUFFERED_BYTES - _RESERVED_FOR_SMALL - limits.MESSAGE_BYTES * 5 // 4


def too_large(what: str) -> LimitExceeded:
    return LimitExceeded(f"{what} is larger than {limits.MESSAGE_BYTES // limits.MIB} MiB")


def no_room(what: str) -> LimitExceeded:
    return LimitExceeded(f"there is no room for {what}: too much is buffered already")


class Budget:
    """The bytes that all peers together may have buffered.

    Large messages cannot take the last of it, so small ones go on whoever hoards.
    """

    def __init__(self, total: int = limits.BUFFERED_BYTES) -> None:
        self._total = total
        self.used = 0

    def take(self, size: int, *, of_message: int = 0) -> bool:
        """Count `size` bytes if they fit. `of_message` is the size so far, if they are a part."""
        reserved = _RESERVED_FOR_SMALL if max(size, of_message) > _SMALL_BYTES else 0
        if self.used + size > self._total - reserved:
            return False
        self.used += size
        return True

    def give(self, size: int) -> None:
        self.used -= size

    @contextmanager
    def holding(self) -> Iterator["Holding"]:
        holding = Holding(self)
        try:
            yield holding
        finally:
            holding.resize(0)


class Holding:
    """The share of the budget that one message takes up while it arrives."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._size = 0

    def resize(self, size: int) -> bool:
        if size <= self._size:
            self._budget.give(self._size - size)
        elif not self._budget.take(size - self._size, of_message=size):
            return False
        self._size = size
        return True


class Outbox:
    """Messages on their way to one peer. Adding never blocks, so a slow peer stalls nobody.

    One task drains it, so no cancelled call can leave half a line behind.
    """

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._queue: deque[tuple[bytes, bool]] = deque()
        self._size = 0
        self._insisted = 0
        self.closed = False
        self._filled = trio.lowlevel.ParkingLot()
        self._drained = trio.lowlevel.ParkingLot()

    @property
    def has_messages(self) -> bool:
        return bool(self._queue)

    @property
    def congested(self) -> bool:
        return self._size > _CONGESTED_BYTES

    def offer(self, data: bytes, *, withdrawable: bool = False) -> bool:
        """Queue a message, unless this peer or all of them have too much queued."""
        if self.closed or self._size + len(data) > PEER_BYTES or not self._budget.take(len(data)):
            return False
        self._queue.append((data, withdrawable))
        self._size += len(data)
        self.nudge()
        return True

    def offer_expendable(self, data: bytes) -> bool:
        """Queue a message that is better lost than hoarded for a peer that does not read."""
        return not self.congested and self.offer(data)

    def insist(self, data: bytes) -> None:
        """Queue a refusal whatever the limits. `wait_for_refusals` keeps their number bounded."""
        if not self.closed:
            self._budget.used += len(data)
            self._insisted += len(data)
            self._queue.append((data, False))
            self._size += len(data)
            self.nudge()

    def withdraw(self) -> None:
        self._release(sum(len(data) for data, withdrawable in self._queue if withdrawable))
        self._queue = deque(entry for entry in self._queue if not entry[1])

    async def wait_for_refusals(self) -> None:
        if self._insisted > _SMALL_BYTES:
            await self.wait_until_empty()
            self._insisted = 0

    async def wait_while_congested(self) -> None:
        while self.congested:
            await self._drained.park()

    async def wait_until_empty(self) -> None:
        while self._size:
            await self._drained.park()

    async def wait_for_news(self) -> None:
        """Until there is a message, or a `nudge`."""
        if not self._queue:
            await self._filled.park()

    def nudge(self) -> None:
        if self._filled:
            self._filled.unpark_all()

    async def write_some(
        self, write: Callable[[bytes], Awaitable[None]], before: bytes = b"", after: bytes = b"\n"
    ) -> None:
        """Write the messages at the head of the queue, each framed by `before` and `after`."""
        batch = [self._queue.popleft()[0]]
        size = len(batch[0])
        while self._queue and size + len(self._queue[0][0]) <= _BATCH_BYTES:
            batch.append(self._queue.popleft()[0])
            size += len(batch[-1])
        try:
            if size <= _BATCH_BYTES:
                await write(before + (after + before).join(batch) + after)
            else:
                for part in filter(None, (before, batch[0], after)):
                    await write(part)
        finally:
            self._release(size)

    async def write_lines(self, stream: trio.abc.SendStream) -> None:
        """Drain into `stream` until it breaks."""
        try:
            while True:
                await self.wait_for_news()
                if self._queue:
                    await self.write_some(stream.send_all)
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            pass
        finally:
            self.close()

    def close(self) -> None:
        self.closed = True
        self._release(sum(len(data) for data, _ in self._queue))
        self._queue.clear()

    def _release(self, size: int) -> None:
        self._size -= size
        self._budget.give(size)
        if self._drained:
            self._drained.unpark_all()
