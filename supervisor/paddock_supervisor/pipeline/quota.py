"""The limits on requests in flight: their number, and the bytes that are kept of them.

Any session may add requests up to `CALLS_IN_FLIGHT`. Beyond that there is a reserve, so that one
busy session or server cannot shut out the others: only a session with few requests may use it, and
its last part is only for servers with few requests.
"""

from typing import Final

from paddock_protocol import limits
from paddock_protocol.errors import LimitExceeded
from paddock_supervisor.base.budget import SMALL_BYTES, Budget, no_room
from paddock_supervisor.observe.metrics import ServerMetrics

_RESERVE_PER_SESSION: Final = 64
_MOST_PER_SERVER: Final = limits.CALLS_IN_FLIGHT + 256
_LAST_PART_PER_SERVER: Final = 4
_LAST_PART_BEGINS: Final = limits.CALLS_IN_FLIGHT + 1024


class CallCount:
    """The requests in flight of one session, or of all, and their bytes."""

    __slots__ = ("in_flight", "size")

    def __init__(self) -> None:
        self.in_flight = 0
        self.size = 0


class Quota:
    """Counts one server's requests. `count` is shared by all servers."""

    def __init__(self, count: CallCount, budget: Budget, metrics: ServerMetrics) -> None:
        self.budget = budget
        self._all = count
        self._metrics = metrics
        self._own = CallCount()

    def take(self, size: int = 0, session: CallCount | None = None) -> None:
        """Count a request, and the `size` bytes of it that are kept until it is answered."""
        if self._all.in_flight >= limits.CALLS_IN_FLIGHT:
            self._require_reserve(session)
        # The budget is stricter with a holder of many bytes. A small request's holder is its
        # session, so that it is not refused because other sessions have sent large ones.
        holder = session if session and size <= SMALL_BYTES else self._own
        if not self.budget.take(size, held=holder.size):
            raise no_room("the request")
        self._all.in_flight += 1
        self._metrics.calls_in_flight += 1
        self._own.size += size
        if session:
            session.in_flight += 1
            session.size += size

    def release(self, size: int = 0, session: CallCount | None = None) -> None:
        self.budget.release(size)
        self._all.in_flight -= 1
        self._metrics.calls_in_flight -= 1
        self._own.size -= size
        if session:
            session.in_flight -= 1
            session.size -= size

    def _require_reserve(self, session: CallCount | None) -> None:
        is_last_part = self._all.in_flight >= _LAST_PART_BEGINS
        own = self._metrics.calls_in_flight
        if own >= (_LAST_PART_PER_SERVER if is_last_part else _MOST_PER_SERVER):
            whose = f"{own} of them to this server"
        elif session and session.in_flight >= _RESERVE_PER_SESSION:
            whose = f"{session.in_flight} of them from this session"
        else:
            return
        raise LimitExceeded(f"{self._all.in_flight} calls are in flight already, {whose}")
