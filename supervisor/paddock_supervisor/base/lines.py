"""Reads a peer's lines without letting it hoard memory or the processor."""

from collections.abc import Awaitable, Callable
from typing import Final, Protocol

import trio

from paddock_protocol import limits
from paddock_protocol.errors import Refusal, Unavailable
from paddock_protocol.framing import Dropped, LineSplitter
from paddock_supervisor.base.buffers import Budget, no_room, too_large

FLOOD_PAUSE_SECONDS: Final = 0.002

# Few enough that the next process works on these while the daemon handles the following ones.
_LINES_A_TURN: Final = 8
_LINES_BETWEEN_PAUSES: Final = 256
_CHUNK_BYTES: Final = 64 * 1024
_LONG_LINE_CHUNK_BYTES: Final = limits.MIB
_STALLED_SECONDS: Final = 30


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
    """Hand over each line until the stream ends. `throttle` is awaited before each read."""
    splitter = LineSplitter()
    reported: Refusal | None = None
    with budget.holding() as holding:
        while True:
            if throttle:
                await throttle()
            chunk = await _receive(stream, splitter)
            lines = splitter.feed(chunk or b"")
            # Before the lines are handled, or a message would count twice.
            has_room = holding.resize(splitter.buffered)
            for count, line in enumerate(lines, 1):
                if isinstance(line, Dropped):
                    handler.receive_dropped(*line, reported or too_large("the message"))
                    reported = None
                else:
                    handler.receive(line)
                if count % _LINES_BETWEEN_PAUSES == 0:
                    await trio.sleep(FLOOD_PAUSE_SECONDS)
                elif count % _LINES_A_TURN == 0 and count < len(lines):
                    await trio.lowlevel.checkpoint()
            # Or an idle peer's last message would stay in memory, where the budget cannot see it.
            lines, line = [], b""
            if chunk == b"":
                return
            failure: Refusal | None = None
            if chunk is None:
                failure = Unavailable(f"a message stopped midway for {_STALLED_SECONDS} s")
            elif not has_room:
                failure = no_room("the message")
            if failure:
                splitter.drop()
                holding.resize(0)
            # The line may never end, so whoever waits for it is told now.
            if splitter.dropping and not reported:
                reported = failure or too_large("the message")
                handler.receive_dropped(splitter.dropping.head, b"", reported)


async def _receive(stream: trio.abc.ReceiveStream, splitter: LineSplitter) -> bytes | None:
    """The next chunk: empty at the end, and None if the peer has stalled within a message."""
    try:
        if not splitter.within_message:
            return bytes(await stream.receive_some(_CHUNK_BYTES))
        size = _LONG_LINE_CHUNK_BYTES if splitter.buffered >= _CHUNK_BYTES else _CHUNK_BYTES
        with trio.move_on_after(_STALLED_SECONDS):
            return bytes(await stream.receive_some(size))
        return None
    except (trio.BrokenResourceError, trio.ClosedResourceError):
        return b""
