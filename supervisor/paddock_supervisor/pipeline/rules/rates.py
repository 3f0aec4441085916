"""Counts calls over a sliding stretch of time."""

from collections import deque
from typing import Final

from paddock_protocol.rules import Rate

_SLICES: Final = 1000


class Window:
    """Calls that come close together share a slice, so a large rate takes no more memory.

    A slice is forgotten with its last call. So a call may be refused a thousandth of the stretch
    too long, and never passes too early.
    """

    def __init__(self, rate: Rate) -> None:
        self.rate = rate
        self._slices: deque[list[float]] = deque()  # Each is its expiry and its count.
        self._slice_ends = -1.0
        self._count = 0.0

    def wait(self, now: float) -> float:
        """The seconds until there is room for a call."""
        slices = self._slices
        while slices and slices[0][0] <= now:
            self._count -= slices.popleft()[1]
        return slices[0][0] - now if self._count >= self.rate.calls else 0

    def charge(self, now: float) -> None:
        self._count += 1
        seconds = self.rate.seconds
        if now < self._slice_ends and self._slices:
            newest = self._slices[-1]
            newest[0] = now + seconds
            newest[1] += 1
        else:
            self._slices.append([now + seconds, 1])
            self._slice_ends = now + seconds / _SLICES
