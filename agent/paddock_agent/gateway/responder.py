"""Answers a POST: as JSON, or as an event stream if it takes long or other messages come first."""

import math
from collections.abc import Callable
from functools import partial
from typing import Final

import trio
from msgspec import Raw

from paddock_agent.gateway import bodies
from paddock_agent.gateway.intake import Submission
from paddock_agent.gateway.timers import Timers
from paddock_agent.gateway.web import HttpRequest
from paddock_protocol import errors
from paddock_protocol.jsonrpc import Message
from paddock_supervisor.base.budget import GUARANTEED_BYTES, Budget
from paddock_supervisor.base.buffers import Outbox
from paddock_supervisor.downstream.session import Session

QUICK_SECONDS: Final = 0.05

_JSON_SECONDS: Final = 3.0
_MODERN_STATUS: Final[dict[int, int]] = {
    errors.METHOD_NOT_FOUND: 404,
    errors.HEADER_MISMATCH: 400,
    errors.MISSING_CAPABILITY: 400,
    errors.UNSUPPORTED_VERSION: 400,
}


class Responder:
    """Answers one POST, and is the `Channel` for the messages that belong to its requests.

    Most calls get a small answer so soon that an outbox, a cancel scope and a task to watch the
    client would be most of their cost. So these are made only when needed, or when a timer of
    `quick` fires after `QUICK_SECONDS`. Nor is the connection's task woken for such an answer. The
    task that has read it from the server writes it, and the next request or that timer ends the
    wait.
    """

    def __init__(self, http: HttpRequest, budget: Budget, quick: Timers, *, modern: bool) -> None:
        self._http = http
        self._budget = budget
        self._quick = quick
        self._modern = modern
        self._outbox: Outbox | None = None
        self._wake = http.incoming.wake
        self._on_complete: Callable[[], None] | None = None
        self._done = False
        self._as_json = False
        self._status = 200
        self._has_answered = False

    def offer(self, data: bytes) -> bool:
        return self._may_stream and not self._done and self._open_outbox().offer(data)

    def offer_expendable(self, data: bytes) -> bool:
        return self._may_stream and not self._done and self._open_outbox().offer_expendable(data)

    async def respond(
        self,
        session: Session,
        given: Message | list[Raw],
        on_complete: Callable[[], None] | None = None,
    ) -> None:
        """If the answers precede the headers, `on_complete` is called first and may change them."""
        self._on_complete = on_complete
        headers = self._http.headers if self._modern else None
        submission = Submission(session, given, self, self._post, headers)
        try:
            if not submission.needs_answer:
                await self._http.respond(202)
                return
            if not (self._done or self._outbox):
                self._quick.set(self._wake)
                try:
                    await self._http.incoming.wait()
                finally:
                    self._quick.clear(self._wake)
            if self._done:
                await self._write()
                return
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._close_at_hangup)
                with trio.move_on_after(_JSON_SECONDS if self._may_stream else math.inf):
                    await self._open_outbox().wait_for_news()
                await self._write()
                nursery.cancel_scope.cancel()
        finally:
            if not self._done:
                submission.cancel()
            if self._outbox:
                self._outbox.close()

    @property
    def _may_stream(self) -> bool:
        return self._http.accepts("text/event-stream")

    def _open_outbox(self) -> Outbox:
        if self._outbox is None:
            self._outbox = Outbox(self._budget, self._http.slot.close)
            self._wake()
        return self._outbox

    def _post(self, submission: Submission) -> None:
        self._done, may_sleep_on = True, False
        if submission.answers:
            has_other_messages = self._http.begun or (self._outbox and self._outbox.has_messages)
            takes_json = self._http.accepts("application/json") or not self._may_stream
            self._as_json = takes_json and not has_other_messages
            code = submission.answers[0][1].error_code if self._modern else None
            if isinstance(code, int):
                self._status = _MODERN_STATUS.get(code, 200)
            if self._as_json and submission.is_tiny and not self._on_complete:
                self._has_answered = True
                may_sleep_on = self._http.respond_at_once(self._status, submission.encode())
                submission.answers.clear()
            else:
                submission.post(self._open_outbox())
        if self._outbox:
            self._outbox.wake()
        # While the task sleeps, it keeps the request, which no longer counts in the budget.
        if not (may_sleep_on and 0 < (self._http.head.length or 0) <= GUARANTEED_BYTES):
            self._wake()

    async def _write(self) -> None:
        if self._done and self._on_complete:
            self._on_complete()
        if self._has_answered:
            await self._http.flush()
        elif self._as_json and self._outbox and self._outbox.has_messages:
            await self._outbox.write_some(partial(self._http.respond, self._status), b"", b"")
        else:
            await bodies.open_stream(self._http)
            await bodies.stream(self._http, self._open_outbox(), lambda: self._done)

    async def _close_at_hangup(self) -> None:
        # No stream can be resumed, so nobody could ever get the answer.
        await self._http.reader.wait_for_hangup()
        self._http.slot.close()
