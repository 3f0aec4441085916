"""What a connection has been asked, and whether it is at work: all that decides if it may go."""

from collections.abc import Callable
from typing import Final

import trio

from paddock_protocol import eras

# The end of a call is polled for, so that the calls themselves pay nothing for being watched.
_POLL_SECONDS: Final = 0.1
# These are no sign that anybody needs the server.
_UPKEEP: Final = frozenset({"ping", "server/discover", "subscriptions/listen"})
# These leave nothing in a process that its next start would lack.
_STATELESS: Final = _UPKEEP | eras.LIST_METHODS | {"logging/setLevel"}


class Usage:
    def __init__(self, has_calls: Callable[[], bool]) -> None:
        self.has_calls = has_calls
        # How many tasks have been handed the connection, and may be about to send on it.
        self.holders = 0
        # Whether it has had a request that may have left some state in the server.
        self.has_served = False
        self.has_listed_resources = False
        self._requested: trio.Event | None = None

    def note(self, method: str) -> None:
        if method not in _STATELESS:
            self.has_served = True
        elif method == "resources/list":
            self.has_listed_resources = True
        if self._requested is not None and method not in _UPKEEP:
            self._requested.set()
            self._requested = None

    def is_in_use(self) -> bool:
        return self.holders > 0 or self.has_calls()

    async def wait_for_request(self) -> None:
        self._requested = trio.Event()
        await self._requested.wait()

    async def wait_until_unused(self) -> None:
        await _wait_while(self.is_in_use)

    async def wait_for_calls(self) -> None:
        await _wait_while(self.has_calls)


async def _wait_while(condition: Callable[[], bool]) -> None:
    while condition():  # noqa: ASYNC110
        await trio.sleep(_POLL_SECONDS)
