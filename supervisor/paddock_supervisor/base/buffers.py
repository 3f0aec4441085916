"""Queues messages for a peer, within the memory budget."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Final

import trio

from paddock_protocol import limits
from paddock_supervisor.base.budget import LARGE_BYTES, SMALL_BYTES, Budget, Share
from paddock_supervisor.base.descriptors import DescriptorStream
from paddock_supervisor.base.tasks import do_nothing

# What a queued message costs beyond its bytes.
_ENTRY_BYTES: Final = 64
_BATCH_BYTES: Final = 256 * 1024
_UNREAD_REFUSAL_BYTES: Final = 4096
_OVERDRAFT_BYTES: Final = 16 * limits.MIB


class Outbox:
    """Messages on their way to one peer. Adding never blocks, so a slow peer stalls nobody.

    One task drains it, so no cancelled call can leave half a line behind. `cut_off` ends the
    connection of a peer that leaves more refusals unread than can be kept.
    """

    def __init__(self, budget: Budget, cut_off: Callable[[], None] = do_nothing) -> None:
        self._budget = budget
        self._share = Share(budget)
        self._cut_off = cut_off
        self._queue: deque[bytes] = deque()
        self._size = 0
        self._refusal_bytes = 0
        self.closed = False
        self._filled = trio.lowlevel.ParkingLot()
        self._drained = trio.lowlevel.ParkingLot()

    @property
    def has_messages(self) -> bool:
        return bool(self._queue)

    def offer(self, data: bytes) -> bool:
        """Queue a message, unless this peer or all of them have too much queued."""
        if self.closed or not self._share.take(len(data) + _ENTRY_BYTES):
            return False
        self._append(data)
        return True

    def offer_expendable(self, data: bytes) -> bool:
        """Queue a message, such as a notification, that is dropped if the peer is far behind."""
        return self._size <= LARGE_BYTES and self.offer(data)

    def queue_refusal(self, data: bytes) -> None:
        """Queue a refusal, even if the budget is used up."""
        self._refusal_bytes += len(data)
        if self.closed or self.offer(data):
            return
        overdrawn = self._size - self._share.size + len(data)
        if overdrawn > _UNREAD_REFUSAL_BYTES and (
            self._budget.overdraft + len(data) > _OVERDRAFT_BYTES
        ):
            self.close()
            self._cut_off()
            return
        self._budget.overdraft += len(data) + _ENTRY_BYTES
        self._append(data)

    async def wait_for_refusals(self) -> None:
        """Await this before reading more requests, so that unread refusals cannot pile up."""
        if self._refusal_bytes > SMALL_BYTES:
            await self.wait_until_empty()
            self._refusal_bytes = 0

    async def wait_until_empty(self) -> None:
        while self._size:
            await self._drained.park()

    async def wait_for_news(self) -> None:
        """Wait until there is a message, or `wake` is called."""
        if not self._queue:
            await self._filled.park()

    def wake(self) -> None:
        if self._filled:
            self._filled.unpark_all()

    async def write_some(
        self, write: Callable[[bytes], Awaitable[None]], before: bytes = b"", after: bytes = b"\n"
    ) -> None:
        """Write the messages at the head of the queue, each framed by `before` and `after`."""
        batch = self._take_batch()
        size = sum(map(len, batch))
        try:
            if size <= _BATCH_BYTES:
                await write(before + (after + before).join(batch) + after)
            else:
                for part in filter(None, (before, batch[0], after)):
                    await write(part)
        finally:
            self._release(size + len(batch) * _ENTRY_BYTES)

    async def write_lines(self, stream: DescriptorStream) -> None:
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
        self._release(sum(map(len, self._queue)) + len(self._queue) * _ENTRY_BYTES)
        self._queue.clear()

    def _take_batch(self) -> list[bytes]:
        if self._size <= _BATCH_BYTES:
            batch = list(self._queue)
            self._queue.clear()
            return batch
        batch = [self._queue.popleft()]
        size = len(batch[0])
        while self._queue and (size := size + len(self._queue[0])) <= _BATCH_BYTES:
            batch.append(self._queue.popleft())
        return batch

    def _append(self, data: bytes) -> None:
        self._queue.append(data)
        self._size += len(data) + _ENTRY_BYTES
        if len(self._queue) == 1:
            self.wake()

    def _release(self, size: int) -> None:
        repaid = min(size, self._size - self._share.size)
        self._size -= size
        self._budget.overdraft -= repaid
        self._share.release(size - repaid)
        if self._drained:
            self._drained.unpark_all()
