"""Timers for waits that nearly always end early. One costs a tenth of a trio cancel scope."""

from collections import OrderedDict
from collections.abc import Callable

import trio


class Timers:
    """Calls each callback `seconds` after it was set, as long as a task is running `run`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._due: OrderedDict[Callable[[], None], float] = OrderedDict()
        self._first_set: trio.Event | None = None

    def set(self, callback: Callable[[], None]) -> None:
        self._due[callback] = trio.current_time() + self._seconds
        self._due.move_to_end(callback)
        if self._first_set is not None:
            self._first_set.set()
            self._first_set = None

    def clear(self, callback: Callable[[], None]) -> None:
        self._due.pop(callback, None)

    def fire_oldest(self) -> bool:
        """Call the oldest callback now, even if it is not due. False if none is set."""
        if not self._due:
            return False
        self._due.popitem(last=False)[0]()
        return True

    async def run(self) -> None:
        while True:
            if not self._due:
                self._first_set = first_set = trio.Event()
                await first_set.wait()
                # Even if that timer is gone already, or each of the next would wake this task.
                await trio.sleep(self._seconds)
            elif (due := next(iter(self._due.values()))) > trio.current_time():
                await trio.sleep_until(due)
            else:
                self.fire_oldest()
