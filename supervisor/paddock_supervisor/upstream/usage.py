"""Tracks whether a connection is in use, idle or unresponsive, to decide when to close it."""

import math
from collections.abc import Callable
from typing import Final

import trio

from paddock_protocol import eras
from paddock_protocol.errors import LimitExceeded, Refusal, Unavailable
from paddock_protocol.servers import Settings
from paddock_supervisor.upstream.calls import Call
from paddock_supervisor.upstream.router import Router

LISTINGS_ONLY_SECONDS: Final = 60.0

# The end of a call is polled for, so that watching for it adds no work to each call.
_POLL_SECONDS: Final = 0.1
# These requests do not show that anybody needs the server.
_UPKEEP: Final = frozenset({"ping", "server/discover", "subscriptions/listen"})
# These leave no state in a process that the next process would lack.
_STATELESS: Final = _UPKEEP | eras.LIST_METHODS | {"logging/setLevel"}


class Unresponsive(Unavailable):
    """The server is still running, but answers nothing."""


class Usage:
    def __init__(self, router: Router) -> None:
        self._router = router
        # How many trio tasks have been handed the connection, and may be about to send on it.
        self.holders = 0
        # Whether it has had a request that may have left some state in the server.
        self.has_served = False
        self.has_listed_resources = False
        self._requested: trio.Event | None = None

    def note(self, method: str, for_session: bool) -> None:
        if method not in _STATELESS:
            self.has_served = True
        elif method == "resources/list" and for_session:
            self.has_listed_resources = True
        if self._requested is not None and method not in _UPKEEP:
            self._requested.set()
            self._requested = None

    def is_busy(self) -> bool:
        """Whether the server is working on a session's call or task."""
        return self._router.busy

    def has_calls(self) -> bool:
        return bool(self._router.calls.by_session)

    def has_requests(self) -> bool:
        """Whether a session's request is in flight, or about to be."""
        return self.holders > 0 or self.has_calls()

    def has_requests_that_end(self) -> bool:
        """Like `has_requests`, but a stream of events never ends, and so does not count."""
        calls = (call for each in self._router.calls.by_session.values() for call in each.values())
        return self.holders > 0 or any(call.method != eras.EVENT_STREAM for call in calls)

    def is_in_use(self) -> bool:
        return self.has_requests() or self._router.tasks.has_results_to_fetch()

    def idle_seconds(self, settings: Settings) -> float:
        """How long the process may be idle. By default, one that may hold state has no limit."""
        if settings.keep_running:
            return math.inf
        seconds = settings.idle_stop_seconds or math.inf
        return seconds if self.has_served else min(seconds, LISTINGS_ONLY_SECONDS)

    async def wait_until_idle(
        self, allowed: Callable[[], float], has_listeners: Callable[[], bool]
    ) -> bool:
        """Wait until it has been idle for `allowed()` seconds. False if that becomes infinite.

        Nothing is awaited between the last check and the return, so a caller that closes the
        connection at once cannot cut off a request.
        """
        while allowed() < math.inf:
            # The time counts from the end of a call, even of one that went out before this began.
            await _wait_while(lambda: allowed() < math.inf and self.is_in_use())
            self._requested = trio.Event()
            with trio.move_on_after(seconds := allowed()) as quiet:
                await self._requested.wait()
            is_due = quiet.cancelled_caught and allowed() <= seconds
            if is_due and not self.is_in_use() and not has_listeners():
                return True
        return False

    async def answers_probe(self, send_probe: Callable[[], Call], seconds: float) -> bool:
        """False once the server has ignored a probe for `seconds`, with no work to keep it busy."""
        while True:
            # A server that does one thing at a time is rightly silent while it works on a call.
            was_busy = self.is_busy()
            with trio.move_on_after(seconds):
                try:
                    await send_probe().result()
                except LimitExceeded:
                    await trio.sleep_forever()  # Its input is full, so it is not even reading.
                except Refusal:
                    pass  # The transport has failed, and has reported that itself.
                return True
            if not was_busy and not self.is_busy():
                return False
            await _wait_while(self.is_busy)


async def _wait_while(condition: Callable[[], bool]) -> None:
    while condition():  # noqa: ASYNC110
        await trio.sleep(_POLL_SECONDS)
