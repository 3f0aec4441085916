"""Messages on their way into a process, which can be taken back until the process reads them.

Theory of operation. A message is in one of three places: the queue, the batch that is being
written, or the pipe. One task writes, and whenever it waits these three together are exactly what
the process has yet to read. A pipe gives each byte to one reader, so whatever the daemon reads back
out of it the process will never see. Lines that come back whole return to the queue.
"""

import fcntl
import itertools
import os
from collections import OrderedDict, deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Final

import trio
from trio.lowlevel import FdStream

from paddock_protocol import jsonrpc
from paddock_supervisor.base.budget import LARGE_BYTES, Budget

_BATCH_BYTES: Final = 256 * 1024
_LINE_FEED: Final = memoryview(b"\n")


class StdinQueue:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        # A request is under its id. Other messages get negative keys.
        self._queue: OrderedDict[int, bytes] = OrderedDict()
        self._other_keys = itertools.count(-1, -1)
        self._batch: deque[memoryview] = deque()
        self._size = 0
        self._pipe: FdStream | None = None
        self._broken = self._closed = False
        self._filled = trio.lowlevel.ParkingLot()
        self._drained = trio.lowlevel.ParkingLot()

    @property
    def congested(self) -> bool:
        return self._size > LARGE_BYTES

    def offer(self, data: bytes, request_id: int | None) -> bool:
        """Queue a message, unless too much is queued. Never blocks."""
        if self._closed:
            return True  # The process has ended, and its calls are about to fail with the cause.
        size = len(data) + 1
        if not self._budget.take(size, held=self._size):
            return False
        if not self._size:
            self._filled.unpark_all()
        self._size += size
        self._queue[request_id or next(self._other_keys)] = data
        return True

    def remove(self, request_id: int) -> bool:
        """Drop a request if it is still in the queue."""
        data = self._queue.pop(request_id, None)
        if data is not None:
            self._release(len(data) + 1)
        return data is not None

    def take_back(self, request_ids: Iterable[int]) -> list[int]:
        """Drop and return those of the requests of which the process has read nothing."""
        lines = b"".join((self._read_back(), *self._batch)).split(b"\n")[:-1]
        self._batch.clear()
        for line in reversed(lines):
            try:
                message = jsonrpc.parse(line)
            except jsonrpc.Malformed:
                # The process has the beginning of this one.
                self._batch.appendleft(memoryview(line + b"\n"))
                continue
            request_id = message.id if isinstance(message, jsonrpc.Request) else None
            key = int(bytes(request_id)) if request_id else next(self._other_keys)
            self._queue[key] = line
            self._queue.move_to_end(key, last=False)
        self._filled.unpark_all()
        return [request_id for request_id in request_ids if self.remove(request_id)]

    async def wait_while_congested(self) -> None:
        while self.congested and not self._broken:
            await self._drained.park()

    async def wait_until_written(self) -> None:
        while self._size and not self._broken:
            await self._drained.park()

    async def write_to(self, pipe: FdStream) -> None:
        """Write until the pipe breaks or is closed."""
        self._pipe = pipe
        try:
            with suppress(OSError, trio.ClosedResourceError):
                while True:
                    if not self._size:
                        await self._filled.park()
                    elif not self._write_some(pipe):
                        await trio.lowlevel.wait_writable(pipe)
                    elif self._size:
                        await trio.lowlevel.checkpoint()
        finally:
            self._broken = True
            self._drained.unpark_all()

    def close(self) -> None:
        self._broken = self._closed = True
        self._pipe = None
        self._queue.clear()
        self._batch.clear()
        self._release(self._size)

    def _write_some(self, pipe: FdStream) -> bool:
        """Write as much as the pipe takes. Returns False if it is full."""
        if not self._batch:
            self._begin_batch()
        try:
            written = os.write(pipe.fileno(), self._batch[0])
        except BlockingIOError:
            return False
        if rest := self._batch.popleft()[written:]:
            self._batch.appendleft(rest)
        self._release(written)
        return not rest

    def _begin_batch(self) -> None:
        if self._size <= _BATCH_BYTES:
            self._batch.append(memoryview(b"\n".join((*self._queue.values(), b""))))
            self._queue.clear()
            return
        lines = [self._queue.popitem(last=False)[1]]
        size = len(lines[0])
        if size > _BATCH_BYTES:
            self._batch += memoryview(lines[0]), _LINE_FEED
            return
        while self._queue and (size := size + len(next(iter(self._queue.values())))) < _BATCH_BYTES:
            lines.append(self._queue.popitem(last=False)[1])
        self._batch.append(memoryview(b"\n".join((*lines, b""))))

    def _read_back(self) -> bytes:
        """Empty the pipe, in one read so that the process cannot take a piece from the middle."""
        if self._pipe is None:
            return b""
        ours = self._pipe.fileno()
        try:
            # Opened only briefly: with a reader of our own, writes would never break the pipe.
            reader = os.open(f"/proc/self/fd/{ours}", os.O_RDONLY | os.O_NONBLOCK)
            try:
                unread = os.read(reader, fcntl.fcntl(ours, fcntl.F_GETPIPE_SZ))
            finally:
                os.close(reader)
        except OSError:
            return b""
        self._size += len(unread)
        self._budget.used += len(unread)
        return unread

    def _release(self, size: int) -> None:
        self._size -= size
        self._budget.release(size)
        if self._drained:
            self._drained.unpark_all()
