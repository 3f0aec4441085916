"""When the clients send a request again, and when they renew a lease."""

import time
from collections.abc import Callable
from typing import Final

from paddock_agent.client.address import Address, CommandAddress
from paddock_agent.client.errors import NO_REPLY, UNEXPECTED_REPLY, UNREACHABLE, PaddockError

OnLost = Callable[[PaddockError], None]

_FIRST_PAUSE_SECONDS: Final = 0.01
_LONGEST_PAUSE_SECONDS: Final = 0.5
_COMMAND_SECONDS: Final = 2.0
_RENEWAL_RETRY_SECONDS: Final = 1.0
# A reverse proxy answers with one of these when it has lost the daemon's reply.
_GATEWAY_ERRORS: Final = (502, 503, 504)


class Retries:
    """The attempts at one request. They go on for `seconds` after the first one has failed.

    A daemon that cannot be reached is waited for only if an earlier attempt may have taken effect.
    But an exec channel can fail to open and work a moment later, so it is tried for a short while.
    """

    def __init__(self, seconds: float, address: Address) -> None:
        self._seconds = seconds
        self._seconds_to_connect = _COMMAND_SECONDS if isinstance(address, CommandAddress) else 0
        self._pause = _FIRST_PAUSE_SECONDS
        self._first_failure: float | None = None
        self._lost: PaddockError | None = None

    def pause_after(self, error: PaddockError) -> float:
        """How long to wait before the next attempt. If there is none, this raises its error."""
        is_from_proxy = error.code == UNEXPECTED_REPLY and error.status in _GATEWAY_ERRORS
        if error.code == NO_REPLY or is_from_proxy:
            self._lost = error
        elif error.code != UNREACHABLE and not (self._lost and error.status == 503):
            raise error
        seconds = self._seconds if self._lost else min(self._seconds, self._seconds_to_connect)
        self._first_failure = self._first_failure or time.monotonic()
        if time.monotonic() + self._pause > self._first_failure + seconds:
            raise self._lost or error
        pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        return pause


class Renewal:
    """`pause` is how long to wait before the next attempt, or None once the lease is lost."""

    def __init__(self, ttl_seconds: int, on_lost: OnLost | None) -> None:
        self._interval = ttl_seconds / 3
        self._on_lost = on_lost
        self.pause: float | None = self._interval

    def succeeded(self) -> None:
        self.pause = self._interval

    def failed(self, error: PaddockError) -> None:
        """A lease survives a restart of the daemon, so it is lost only if the daemon says so."""
        if error.status not in (401, 404):
            self.pause = min(self._interval, _RENEWAL_RETRY_SECONDS)
            return
        self.pause = None
        if self._on_lost:
            self._on_lost(error)
