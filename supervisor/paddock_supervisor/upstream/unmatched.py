"""Finds the call that a reply was meant for, when the reply does not say.

Calls have no time limit, so such a call would wait for ever. It must be one of those in flight
when the reply came: once the others have their answers, it is the one that is left.
"""

from collections.abc import Callable, Collection
from typing import Final

import trio

from paddock_protocol.errors import Refusal
from paddock_protocol.jsonrpc import Reply

_GRACE_SECONDS: Final = 3.0


class UnmatchedReplies:
    def __init__(
        self, fail: Callable[[int, Reply | Refusal], None], grace: float = _GRACE_SECONDS
    ) -> None:
        self._fail = fail
        self._grace = grace
        self._suspects: set[int] = set()
        self._count = 0
        self._failure: Reply | Refusal | None = None
        self._unfinished_head: bytes | None = None
        self._timer = trio.CancelScope()

    def add(self, suspects: Collection[int], failure: Reply | Refusal, head: bytes | None) -> None:
        """`head` tells a long line's end from a further reply."""
        if not suspects or (head is not None and head == self._unfinished_head and self._count):
            return
        self._unfinished_head, self._failure = head, failure
        self._count += 1
        self._suspects.update(suspects)
        self._review()

    def explained(self, head: bytes) -> None:
        """The line that began with `head` turned out to have its id at the end."""
        if head == self._unfinished_head and self._count:
            self._count -= 1
            self._unfinished_head = None
            self._review()

    def answered(self, call_id: int) -> None:
        if self._suspects:
            self._suspects.discard(call_id)
            self._review()

    async def run(self) -> None:
        while True:
            with self._timer:
                await trio.sleep_forever()
            self._timer = trio.CancelScope()
            suspects, self._suspects, self._count = self._suspects, set(), 0
            for call_id in suspects:
                assert self._failure is not None
                self._fail(call_id, self._failure)

    def _review(self) -> None:
        if not self._suspects or not self._count:
            self._suspects.clear()
            self._count = 0
        # The true answer may yet follow a line that was mere noise, hence the grace.
        cornered = 0 < len(self._suspects) <= self._count
        deadline = trio.current_time() + self._grace
        self._timer.deadline = min(self._timer.deadline, deadline) if cornered else float("inf")
