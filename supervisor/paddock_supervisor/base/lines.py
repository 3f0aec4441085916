"""Reads a peer's lines, and limits the memory and the processor time that this takes."""

from collections.abc import Awaitable, Callable
from typing import Final, Protocol, cast

import trio

from paddock_protocol import limits
from paddock_protocol.errors import Refusal
from paddock_protocol.framing import LINE_FEED, Dropped, LineSplitter
from paddock_supervisor.base.budget import Budget, PartialMessage, too_large

FLOOD_PAUSE_SECONDS: Final = 0.002

# Other tasks run after so many lines, so that the next process can begin on them meanwhile.
_LINES_BETWEEN_CHECKPOINTS: Final = 12
_LINES_BETWEEN_PAUSES: Final = 256
_CHUNK_BYTES: Final = 64 * 1024
_LONG_LINE_CHUNK_BYTES: Final = limits.MIB
_SLICE_BYTES: Final = 2048


class ByteSource(Protocol):
    async def receive_some(self, max_bytes: int, /) -> bytes: ...


class LineHandler(Protocol):
    def receive(self, data: bytes, /) -> None: ...

    def receive_dropped(self, head: bytes, tail: bytes, failure: Refusal) -> None:
        """Handle a line that is being dropped. It may be reported again when it ends."""


async def read_lines(
    stream: ByteSource,
    budget: Budget,
    handler: LineHandler,
    throttle: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """Hand over each line until the stream ends. `throttle` is awaited before each read."""
    reader = _LineReader(budget, handler)
    try:
        while (chunk := await reader.receive(stream)) != b"":
            await reader.hand_over(chunk or b"")
            # Otherwise it would stay in memory while the peer is idle, outside the budget.
            del chunk
            if throttle:
                await throttle()
            reader.report_early()
    finally:
        reader.arrival.end()


class _LineReader:
    def __init__(self, budget: Budget, handler: LineHandler) -> None:
        self._handler = handler
        self._splitter = LineSplitter()
        self._failure: Refusal | None = None
        self._is_reported = False
        self.arrival = PartialMessage(budget, self._drop)

    async def receive(self, stream: ByteSource) -> bytes | None:
        """The next chunk: empty at the end, and None if the unfinished line has been given up."""
        try:
            if not (buffered := self._splitter.buffered):
                return await stream.receive_some(_CHUNK_BYTES)
            size = _LONG_LINE_CHUNK_BYTES if buffered >= _CHUNK_BYTES else _CHUNK_BYTES
            with self.arrival.waiting():
                return await stream.receive_some(size)
            return None
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            return b""

    async def hand_over(self, chunk: bytes) -> None:
        # Split at once, a chunk of short lines would take many times its size.
        has_many_lines = LINE_FEED in chunk and chunk.count(b"\n") > _LINES_BETWEEN_PAUSES
        step = _SLICE_BYTES if has_many_lines else len(chunk) or 1
        receive, count = self._handler.receive, 0
        for start in range(0, len(chunk), step):
            lines = self._split(chunk[start : start + step])
            for first in range(0, len(lines), _LINES_BETWEEN_CHECKPOINTS):
                if count >= _LINES_BETWEEN_PAUSES:
                    count = 0
                    await trio.sleep(FLOOD_PAUSE_SECONDS)
                elif count:
                    await trio.lowlevel.checkpoint()
                count += len(group := lines[first : first + _LINES_BETWEEN_CHECKPOINTS])
                for line in group:
                    receive(line)

    def report_early(self) -> None:
        """Report a line that is being dropped without waiting for its end, which may never come."""
        if (dropping := self._splitter.dropping) and not self._is_reported:
            self._is_reported = True
            self._handler.receive_dropped(dropping.head, b"", self._cause())

    def _split(self, piece: bytes) -> list[bytes]:
        """The lines that `piece` completes. One that was dropped is reported instead."""
        lines = self._splitter.feed(piece)
        # Release them before they are handled, or a message would count twice in the budget.
        if lines or self._splitter.dropping:
            self.arrival.end()
        # A piece is far below the limit, so only a line that began before it can be too long.
        if lines and isinstance(dropped := lines[0], Dropped):
            del lines[0]
            cause, self._failure, self._is_reported = self._cause(), None, False
            self._handler.receive_dropped(*dropped, cause)
        if self._splitter.buffered:
            self.arrival.resize(self._splitter.buffered)
        return cast("list[bytes]", lines)

    def _drop(self) -> None:
        self._failure = self.arrival.failure
        self._splitter.drop()

    def _cause(self) -> Refusal:
        return self._failure or too_large("the message")
