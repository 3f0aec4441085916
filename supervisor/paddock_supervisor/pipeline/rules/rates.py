"""Counts calls over a sliding stretch of time."""

from collections import deque
from typing import Final

from paddock_protocol.rules import Rate

_SLICES: Final = 1000


class Window:
    """Calls that come close together share a slice, so a large rate takes no more memory.

    A slice is forgotten with its last call. So a call may be refused a thousandth of the stretch
    too long, and never passes too early. Unless the window `is_crowded`, there is room for a call.
    """

    def __init__(self, rate: Rate) -> None:
        self.rate = rate
        self.is_crowded = False
        self._slices: deque[list[float]] = deque()  # When each expires, and `_total` before it.
        self._slice_ends = float("-inf")
        self._total = 0
        self._most: float = rate.calls

    def wait(self, now: float) -> float:
        """The seconds until there is room for a call."""
        slices = self._slices
        while slices and slices[0][0] <= now:
            slices.popleft()
        self._most = (slices[0][1] if slices else self._total) + self.rate.calls
        self.is_crowded = self._total >= self._most
        return slices[0][0] - now if self.is_crowded else 0

    def charge(self, now: float) -> None:
        if now >= self._slice_ends:
            self.wait(now)
            self._slice_ends = now + self.rate.seconds / _SLICES
            self._slices.append([now, self._total])
        self._slices[-1][0] = now + self.rate.seconds
        self._total += 1
        self.is_crowded = self._total >= self._most
