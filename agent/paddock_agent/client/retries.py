"""When the clients send a request again, and when they renew a lease."""

import time
from collections.abc import Callable
from typing import Final

from paddock_agent.client.errors import NO_REPLY, UNEXPECTED_REPLY, UNREACHABLE, PaddockError

OnLost = Callable[[PaddockError], None]

_FIRST_PAUSE_SECONDS: Final = 0.01
_LONGEST_PAUSE_SECONDS: Final = 0.5
_RENEWAL_RETRY_SECONDS: Final = 1.0
# A reverse proxy answers with one of these when it has lost the daemon's reply.
_GATEWAY_ERRORS: Final = (502, 503, 504)


class Retries:
    """The attempts at one request. They go on for `seconds` after the first reply was lost."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._pause = _FIRST_PAUSE_SECONDS
        self._deadline: float | None = None
        self._lost: PaddockError | None = None

    def pause_after(self, error: PaddockError) -> float:
        """How long to wait before the next attempt. If there is none, this raises its error."""
        is_from_proxy = error.code == UNEXPECTED_REPLY and error.status in _GATEWAY_ERRORS
        if error.code == NO_REPLY or is_from_proxy:
            self._lost = error
        elif error.code != UNREACHABLE and error.status != 503:
            raise error
        # A daemon that is down is waited for only if an earlier attempt may have taken effect.
        if self._lost is None:
            raise error
        self._deadline = self._deadline or time.monotonic() + self._seconds
        if time.monotonic() + self._pause > self._deadline:
            raise self._lost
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
