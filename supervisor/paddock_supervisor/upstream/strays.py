"""Decides which calls a reply that names none may have been meant for.

Where a request has a stream of its own, it is that request. Otherwise it is one of the calls in
flight, but such a reply can also be noise, which must not cost a healthy call. So the calls become
suspects, for `UnmatchedReplies` to narrow down, only if no other session may have caused it. An
error with a null id is a stronger sign: unless `NullIdErrors` explains it, it always ends a wait,
though late if there is doubt.
"""

from collections.abc import Callable
from functools import partial
from typing import Final

import trio

from paddock_protocol import jsonrpc
from paddock_protocol.errors import LimitExceeded, Refusal, Unavailable
from paddock_protocol.jsonrpc import Reply, Response
from paddock_supervisor.upstream.attribution import DOUBT_SECONDS, Attribution
from paddock_supervisor.upstream.calls import PendingCalls
from paddock_supervisor.upstream.null_ids import NullIdErrors
from paddock_supervisor.upstream.unmatched import UnmatchedReplies

_UNCLAIMED: Final = (
    "the server sent an error that names no call, and has not answered this one since; "
    "`paddock logs` has the error"
)


class Strays:
    """`cause` is the id of the request on whose stream a reply came."""

    def __init__(
        self,
        calls: PendingCalls,
        attribution: Attribution,
        null_ids: NullIdErrors,
        fail: Callable[[int, Reply | Refusal], None],
        *,
        on_streams: bool,
    ) -> None:
        self._calls = calls
        self._attribution = attribution
        self._null_ids = null_ids
        self._on_streams = on_streams
        self._likely = UnmatchedReplies(fail)
        self._doubtful = UnmatchedReplies(fail, DOUBT_SECONDS)
        self.explained = self._likely.explained

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            for part in (self._likely, self._doubtful, self._null_ids):
                nursery.start_soon(part.run)

    def answered(self, call_id: int) -> None:
        self._likely.answered(call_id)
        self._doubtful.answered(call_id)

    def receive(self, response: Response, cause: int | None) -> None:
        """Take a reply whose id is null, or was never sent."""
        attribution = self._attribution
        if response.id is not jsonrpc.NULL_ID or not response.reply.error:
            if self._on_streams or attribution.only_user or not attribution.was_used:
                self.blame(cause, Unavailable("the server answered under an id that is not ours"))
            return
        error = Reply(error=response.reply.error.copy())
        if self._on_streams:
            self.blame(cause, error)
            return
        ids = self._awaiting_replies()
        blame = partial(self._blame_among, ids, error, attribution.calls_are_alone())
        self._null_ids.add(error, blame if ids else None)

    def blame(self, cause: int | None, ending: Reply | Refusal, head: bytes | None = None) -> None:
        """Have the call that a reply was meant for end with `ending`, once it is known."""
        if self._on_streams:
            suspects = [cause] if cause and cause in self._calls else []
        elif isinstance(ending, LimitExceeded):
            # Nothing so large is mere noise, so some call has lost its reply.
            suspects = [*self._awaiting_replies(), *self._attribution.given_up]
        else:
            suspects = self._awaiting_replies() if self._attribution.calls_are_alone() else []
        self._likely.add(suspects, ending, head)

    def _blame_among(self, ids: list[int], error: Reply, alone: bool, for_a_call: bool) -> None:
        """`ids` were in flight when the error came, and `alone` if they were one session's."""
        suspects = self._calls.keys() & ids
        if given_up := self._attribution.given_up:
            suspects |= given_up & ids
        if alone and for_a_call:
            self._likely.add(suspects, error, None)
        else:
            # The error's own words may be another session's business.
            self._doubtful.add(suspects, Unavailable(_UNCLAIMED), None)

    def _awaiting_replies(self) -> list[int]:
        own = self._calls.of_the_daemon.values()
        exempt = {call.id for call in own if call.is_subscription or call.is_probe}
        return list(self._calls.keys() - exempt if exempt else self._calls)
