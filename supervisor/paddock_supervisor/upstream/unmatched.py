"""The rule for a reply that names no call.

A server sometimes replies with a null id, with an id that it was never sent or has already
answered, or with JSON that cannot be read. If that was the answer to a call, the call would wait
for ever, since calls have no time limit. But it may also be noise, or the server's answer to a
notification, and nothing in it says which. So the reply is only logged, and one rule applies:

    Each call that was in flight when the reply came is cancelled and fails, once the server has
    said nothing about it for ten minutes. Progress and questions count as saying something.

Where each request has a stream of its own, only the call of that stream is affected. The daemon's
own requests are not affected, since whatever waits for one has a time limit.

The wait is needless if an error with a null id can be about only one request. `_sole_cause` lists
the cases. That request gets the error as its answer.
"""

from collections import deque
from collections.abc import Callable
from typing import Final, NamedTuple

import trio

from paddock_protocol import limits
from paddock_protocol.errors import PARSE_ERROR, Refusal, Unavailable
from paddock_protocol.jsonrpc import Reply
from paddock_protocol.remedies import Remedy
from paddock_supervisor.upstream.calls import Call, PendingCalls

SILENCE_SECONDS: Final = 600.0

# A request's proper answer may still follow an error that was only noise.
_GRACE_SECONDS: Final = 3.0
_HANDSHAKES_AND_PROBES: Final = ("initialize", "server/discover", "ping")


class _Limit(NamedTuple):
    """A call's silence counts from `since`. It has an `error` if that can be about no other."""

    since: float
    error: Reply | None = None


class UnmatchedReplies:
    """`stream_id` names the request on whose stream a reply came. `fail` ends a call."""

    def __init__(
        self,
        calls: PendingCalls,
        fail: Callable[[Call, Reply | Refusal], None],
        server_name: str,
        *,
        on_streams: bool,
    ) -> None:
        self._calls = calls
        self._fail = fail
        self._on_streams = on_streams
        # The reply itself is not shown, since it may be about another session's call.
        self._failure = Unavailable(
            "the server sent a reply that names no call, and has said nothing about this call for "
            f"{SILENCE_SECONDS:g} s since",
            Remedy("read_logs", server_name),
        )
        self._limits: dict[int, _Limit] = {}
        self._unfinished: tuple[bytes, set[int]] | None = None
        self._timer = trio.CancelScope()
        # The latest calls that nobody waits for any longer. A reply to one is not unmatched.
        self.abandoned: deque[int] = deque(maxlen=limits.CALLS_IN_FLIGHT)
        # The id of the first request after the last notification or response that was sent.
        self.first_id_after_notice = 0

    def note(self, stream_id: int | None, null_id_error: Reply | None = None) -> None:
        """Apply the rule to a reply that has just come."""
        now = trio.current_time()
        # A steady flow of such replies must not leave an entry for every call that has ended.
        for ended in self._limits.keys() - self._calls.keys():
            del self._limits[ended]
        # A call keeps its first limit, or that flow would never let it end.
        if new := self._newly_affected(stream_id):
            self._limits.update(dict.fromkeys(new, _Limit(now)))
            self._wake_at(now + SILENCE_SECONDS)
        call = self._sole_cause(null_id_error, stream_id) if null_id_error else None
        if null_id_error and call and not self._limits.get(call.id, _Limit(now)).error:
            self._limits[call.id] = _Limit(now, Reply(error=null_id_error.error.copy()))
            self._wake_at(now + _GRACE_SECONDS)

    def note_unfinished(self, stream_id: int | None, head: bytes) -> None:
        """Apply the rule to a line that is being dropped as it arrives, and may never end."""
        self._unfinished = head, self._newly_affected(stream_id)
        self.note(stream_id)

    def note_id_at_end(self, head: bytes) -> None:
        """Undo `note_unfinished`, since the line that began with `head` has named its call."""
        if self._unfinished and self._unfinished[0] == head:
            for call_id in self._unfinished[1]:
                self._limits.pop(call_id, None)
        self._unfinished = None

    async def run(self) -> None:
        """Enforce the limits, until cancelled."""
        while True:
            with self._timer:
                await trio.sleep_forever()
            self._timer = trio.CancelScope()
            for call_id, limit in list(self._limits.items()):
                if (call := self._calls.get(call_id)) is None:
                    self._limits.pop(call_id, None)
                    continue
                deadline, outcome = self._end_of(call, limit)
                if deadline <= trio.current_time():
                    self._fail(call, outcome)
                else:
                    self._wake_at(deadline)

    def _newly_affected(self, stream_id: int | None) -> set[int]:
        in_flight = self._calls.keys() & {stream_id} if self._on_streams else self._calls.keys()
        return in_flight - self._calls.of_the_daemon.keys() - self._limits.keys()

    def _sole_cause(self, error: Reply, stream_id: int | None) -> Call | None:
        """The request that an error with a null id answers, if there is no doubt about that."""
        if self._on_streams:
            return self._calls.get(stream_id or 0)
        # Nothing else is sent during a handshake, and a probe only asks for a sign of life.
        for call in self._calls.of_the_daemon.values():
            if call.method in _HANDSHAKES_AND_PROBES:
                return call
        if len(self._calls) - len(self._calls.of_the_daemon) > 1:
            return None  # A flood of such errors must not cost a look at every call.
        requests = [call for call in self._calls.values() if not call.is_subscription]
        if error.error_code != PARSE_ERROR or len(requests) != 1 or requests[0].active_at:
            return None
        # A server parses its input in order. If it has answered a request that followed our last
        # notification or response, it can only have failed to parse the request in flight.
        return requests[0] if self.first_id_after_notice < requests[0].id else None

    def _end_of(self, call: Call, limit: _Limit) -> tuple[float, Reply | Refusal]:
        """When and how the call ends, if the server says nothing more about it."""
        # While a question is open, it is the server that waits.
        active_at = trio.current_time() if call.open_questions else call.active_at
        if limit.error and active_at <= limit.since:
            return limit.since + _GRACE_SECONDS, limit.error
        return max(limit.since, active_at) + SILENCE_SECONDS, self._failure

    def _wake_at(self, deadline: float) -> None:
        self._timer.deadline = min(self._timer.deadline, deadline)
