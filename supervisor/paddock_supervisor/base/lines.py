"""Reads a peer's lines without letting it hoard memory or the processor."""

from collections.abc import Awaitable, Callable
from typing import Final, Protocol

import trio

from paddock_protocol import limits
from paddock_protocol.errors import Refusal
from paddock_protocol.framing import Dropped, LineSplitter
from paddock_supervisor.base.budget import Arrival, Budget, too_large

FLOOD_PAUSE_SECONDS: Final = 0.002

# Few enough that the next process works on these while the daemon handles the following ones.
_LINES_A_TURN: Final = 8
_LINES_BETWEEN_PAUSES: Final = 256
_CHUNK_BYTES: Final = 64 * 1024
_LONG_LINE_CHUNK_BYTES: Final = limits.MIB


class LineHandler(Protocol):
    def receive(self, data: bytes, /) -> None: ...

    def receive_dropped(self, head: bytes, tail: bytes, failure: Refusal) -> None:
        """A line that cannot be had whole. If it ever ends, it may be reported a second time."""


async def read_lines(
    stream: trio.abc.ReceiveStream,
    budget: Budget,
    handler: LineHandler,
    throttle: Callable[[], Awaitable[None]] | None = None,
) -> None:
    """Hand over each line until the stream ends. `throttle` is awaited between turns."""
    splitter = LineSplitter()
    arrival = Arrival(budget, splitter.drop)
    reported: Refusal | None = None
    try:
        while (chunk := await _receive(stream, splitter, arrival)) != b"":
            lines = splitter.feed(chunk or b"")
            # Before the lines are handled, or a message would count twice.
            if lines or splitter.dropping:
                arrival.end()
            failure, arrival.failure = arrival.failure, None
            if splitter.buffered:
                arrival.resize(splitter.buffered)
            for count, line in enumerate(lines, 1):
                if isinstance(line, Dropped):
                    handler.receive_dropped(*line, reported or failure or too_large("the message"))
                    reported = failure = None
                else:
                    handler.receive(line)
                if count % _LINES_BETWEEN_PAUSES == 0:
                    await trio.sleep(FLOOD_PAUSE_SECONDS)
                elif count % _LINES_A_TURN == 0 and count < len(lines):
                    await trio.lowlevel.checkpoint()
                    if throttle:
                        await throttle()
            # Or an idle peer's last message would stay in memory, where the budget cannot see it.
            lines, line, chunk = [], b"", None
            if throttle:
                await throttle()
            # The line may never end, so whoever waits for it is told now.
            if splitter.dropping and not reported:
                reported = arrival.failure or failure or too_large("the message")
                arrival.failure = None
                handler.receive_dropped(splitter.dropping.head, b"", reported)
    finally:
        arrival.end()


async def _receive(
    stream: trio.abc.ReceiveStream, splitter: LineSplitter, arrival: Arrival
) -> bytes | None:
    """The next chunk: empty at the end, and None if the unfinished line has been given up."""
    try:
        if not splitter.buffered:
            return bytes(await stream.receive_some(_CHUNK_BYTES))
        size = _LONG_LINE_CHUNK_BYTES if splitter.buffered >= _CHUNK_BYTES else _CHUNK_BYTES
        with arrival.waiting():
            return bytes(await stream.receive_some(size))
        return None
    except (trio.BrokenResourceError, trio.ClosedResourceError):
        return b""
