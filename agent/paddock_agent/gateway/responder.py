"""Answers a POST: as JSON if that is quick, and as a stream if there is more to say or to wait."""

import math
from collections.abc import Callable
from functools import partial
from typing import Final

import trio
from msgspec import Raw

from paddock_agent.gateway import bodies
from paddock_agent.gateway.alarms import Alarms
from paddock_agent.gateway.intake import Submission
from paddock_agent.gateway.web import Http
from paddock_protocol import errors
from paddock_protocol.jsonrpc import Message
from paddock_supervisor.base.buffers import Budget, Outbox
from paddock_supervisor.base.tasks import do_nothing
from paddock_supervisor.downstream.session import Session

QUICK_SECONDS: Final = 0.05

_JSON_SECONDS: Final = 3.0
_MODERN_STATUS: Final[dict[object, int]] = {
    errors.METHOD_NOT_FOUND: 404,
    errors.HEADER_MISMATCH: 400,
    errors.MISSING_CAPABILITY: 400,
    errors.UNSUPPORTED_VERSION: 400,
}


class Responder:
    """Is the `Channel` of the POST's requests. `quick` rings after `QUICK_SECONDS`."""

    def __init__(self, http: Http, budget: Budget, quick: Alarms, *, modern: bool) -> None:
        self._quick = quick
        self._http = http
        self._modern = modern
        self._outbox = Outbox(budget, http.seat.leave)
        self._may_stream = http.accepts("text/event-stream")
        self._done = False
        self._as_json = False

    def offer(self, data: bytes) -> bool:
        return self._may_stream and not self._done and self._outbox.offer(data)

    def offer_expendable(self, data: bytes) -> bool:
        return self._may_stream and not self._done and self._outbox.offer_expendable(data)

    async def respond(
        self,
        session: Session,
        given: Message | list[Raw],
        before_whole: Callable[[], None] = do_nothing,
    ) -> None:
        """`before_whole` may still change the headers, if all is answered before they go out."""
        headers = self._http.headers if self._modern else None
        submission = Submission(session, given, self, self._post, headers)
        try:
            if not submission.needs_answer:
                await self._http.respond(202)
                return
            # Most are answered so soon that a task to watch the client would be most of their cost.
            if not self._done:
                self._quick.set(self._outbox.nudge)
                await self._outbox.wait_for_news()
                self._quick.clear(self._outbox.nudge)
            if self._done:
                await self._write(submission, before_whole)
                return
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._leave_at_hangup)
                await self._wait_for_news(_JSON_SECONDS if self._may_stream else math.inf)
                await self._write(submission, before_whole)
                nursery.cancel_scope.cancel()
        finally:
            if not self._done:
                submission.cancel()
            self._outbox.close()

    def _post(self, submission: Submission) -> None:
        self._done = True
        is_alone = bool(submission.answers) and not (self._outbox.has_messages or self._http.begun)
        takes_json = not self._may_stream or self._http.accepts("application/json")
        self._as_json = is_alone and takes_json
        if not (self._as_json and submission.is_tiny):
            submission.post(self._outbox)
        self._outbox.nudge()

    async def _wait_for_news(self, seconds: float) -> None:
        if not self._done and not self._outbox.has_messages:
            with trio.move_on_after(seconds):
                await self._outbox.wait_for_news()

    async def _write(self, submission: Submission, before_whole: Callable[[], None]) -> None:
        if self._done:
            before_whole()
        if self._as_json:
            code = submission.answers[0][1].error_code if self._modern else None
            status = _MODERN_STATUS.get(code, 200) if isinstance(code, int) else 200
            if self._outbox.has_messages:
                await self._outbox.write_some(partial(self._http.respond, status), b"", b"")
            else:
                await self._http.respond(status, submission.encoded())
        else:
            await bodies.open_stream(self._http)
            await bodies.stream(self._http, self._outbox, lambda: self._done)

    async def _leave_at_hangup(self) -> None:
        # No stream can be resumed, so nobody could ever get the answer.
        await self._http.reader.wait_for_hangup()
        self._http.seat.leave()
