"""A stream over a pipe or a socket, for the path of a call.

Trio's own streams yield to the event loop before they try, and then again to wait. Here a read
yields once, and a write only if it has to wait, which saves a call half of its turns of the loop.
"""

import os
import time
from typing import Protocol

import trio


class _HasDescriptor(Protocol):
    def fileno(self) -> int:
        """A descriptor that does not block, or -1 once it is closed."""


class DescriptorStream:
    """`received_at` is when the last read ended, by `time.perf_counter`."""

    def __init__(self, source: _HasDescriptor) -> None:
        self._source = source
        self.received_at = 0.0

    async def receive_some(self, max_bytes: int) -> bytes:
        while (descriptor := self._source.fileno()) >= 0:
            await trio.lowlevel.wait_readable(descriptor)
            try:
                data = os.read(self._source.fileno(), max_bytes)
            except BlockingIOError:
                continue
            except OSError as error:
                raise trio.BrokenResourceError from error
            self.received_at = time.perf_counter()
            return data
        raise trio.ClosedResourceError

    async def send_all(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self._source.fileno(), rest) :]
            except BlockingIOError:
                await trio.lowlevel.wait_writable(self._source.fileno())
            except OSError as error:
                raise trio.BrokenResourceError from error
