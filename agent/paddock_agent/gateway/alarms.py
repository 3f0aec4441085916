"""Timers that nearly always are cleared, for a tenth of the cost of a cancel scope each."""

from collections import OrderedDict
from collections.abc import Callable

import trio


class Alarms:
    """Calls each callback `seconds` after it was set, while `run` runs."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._due: OrderedDict[Callable[[], None], float] = OrderedDict()
        self._idle = trio.lowlevel.ParkingLot()

    def set(self, callback: Callable[[], None]) -> None:
        self._due[callback] = trio.current_time() + self._seconds
        self._due.move_to_end(callback)
        if len(self._due) == 1:
            self._idle.unpark()

    def clear(self, callback: Callable[[], None]) -> None:
        self._due.pop(callback, None)

    def ring_oldest(self) -> bool:
        """Ahead of its time. False if none is set."""
        if not self._due:
            return False
        self._due.popitem(last=False)[0]()
        return True

    async def run(self) -> None:
        while True:
            if not self._due:
                await self._idle.park()
            elif (due := next(iter(self._due.values()))) > trio.current_time():
                await trio.sleep_until(due)
            else:
                self.ring_oldest()
