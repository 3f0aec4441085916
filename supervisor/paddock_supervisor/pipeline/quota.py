"""The limits on requests in flight: their number, and the bytes that are kept of them."""

from paddock_protocol import limits
from paddock_protocol.errors import LimitExceeded
from paddock_supervisor.base.buffers import PEER_BYTES, Budget, no_room
from paddock_supervisor.observe.metrics import ServerMetrics


class CallCount:
    """The requests in flight to all servers."""

    def __init__(self) -> None:
        self.in_flight = 0


class Quota:
    """One server's part."""

    def __init__(self, count: CallCount, budget: Budget, metrics: ServerMetrics) -> None:
        self._count = count
        self._budget = budget
        self._metrics = metrics
        self._bytes = 0

    def take(self, size: int = 0) -> None:
        """Count a request, and the `size` bytes of it that are kept until it is answered."""
        if self._count.in_flight >= limits.CALLS_IN_FLIGHT:
            raise LimitExceeded(f"{limits.CALLS_IN_FLIGHT} calls are in flight already")
        if self._bytes + size > PEER_BYTES or not self._budget.take(size):
            raise no_room("the request")
        self._bytes += size
        self._count.in_flight += 1
        self._metrics.calls_in_flight += 1

    def give(self, size: int = 0) -> None:
        self._budget.give(size)
        self._bytes -= size
        self._count.in_flight -= 1
        self._metrics.calls_in_flight -= 1
