"""Answers a POST: as JSON, or as an event stream if it takes long or other messages come first."""

import math
from collections.abc import Callable
from functools import partial
from typing import Final

import trio
from msgspec import Raw, Struct

from paddock_agent.gateway import bodies
from paddock_agent.gateway.intake import Batch, post
from paddock_agent.gateway.timers import Timers
from paddock_agent.gateway.web import HttpRequest, Work
from paddock_protocol import errors
from paddock_protocol.jsonrpc import Message, Reply, Request, encode_response
from paddock_supervisor.base.budget import GUARANTEED_BYTES, Budget
from paddock_supervisor.base.buffers import Outbox
from paddock_supervisor.downstream.session import Session
from paddock_supervisor.pipeline.exchange import Exchange

QUICK_SECONDS: Final = 0.05

_JSON_SECONDS: Final = 3.0
_MODERN_STATUS: Final[dict[int, int]] = {
    errors.METHOD_NOT_FOUND: 404,
    errors.HEADER_MISMATCH: 400,
    errors.MISSING_CAPABILITY: 400,
    errors.UNSUPPORTED_VERSION: 400,
}


class Responder(Struct, eq=False):
    """Answers one POST, and is the `Channel` for the messages that belong to its requests.

    Most calls get a small answer so soon that an outbox, a cancel scope and a task to watch the
    client would be most of their cost. So these are made only when needed, or when a timer of
    `_quick` fires after `QUICK_SECONDS`. Until then the connection's task sleeps, and the task that
    reads such an answer from the server writes it.

    `_on_end` is called when the connection is done with the POST. If the answer is known before
    the headers are written, `_before_headers` is called in between, and may change them.
    """

    _http: HttpRequest
    _budget: Budget
    _quick: Timers
    _modern: bool
    _on_end: Callable[[], None]
    _before_headers: Callable[[], None] | None = None
    _pending: Exchange | Batch | None = None
    _outbox: Outbox | None = None
    _done: bool = False
    _as_json: bool = False
    _status: int = 200
    _has_answered: bool = False

    def offer(self, data: bytes) -> bool:
        return self._may_stream and not self._done and self._open_outbox().offer(data)

    def offer_expendable(self, data: bytes) -> bool:
        return self._may_stream and not self._done and self._open_outbox().offer_expendable(data)

    def submit(self, session: Session, given: Message | list[Raw]) -> Work | None:
        """Hand the POST's message to its session. This returns as a `Handler` does."""
        http = self._http
        http.on_end = self._close
        pending: Exchange | Batch
        if isinstance(given, Request):
            headers = http.headers if self._modern else None
            pending = session.submit(given, self, headers, self._post, http.arrived_at)
        elif not isinstance(given, list):
            session.accept(given)
            return http.respond(202)
        elif not (pending := Batch(session, given, self, self._post_batch)).needs_answer:
            return http.respond(202)
        if not self._done:
            self._pending = pending
        if self._done or self._outbox:
            return self._finish()
        self._quick.set(http.incoming.wake)
        http.resume = self._finish
        return None

    async def _finish(self) -> None:
        self._quick.clear(self._http.incoming.wake)
        if self._done:
            await self._write()
            return
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._close_at_hangup)
            with trio.move_on_after(_JSON_SECONDS if self._may_stream else math.inf):
                await self._open_outbox().wait_for_news()
            await self._write()
            nursery.cancel_scope.cancel()

    def _close(self) -> None:
        if self._pending:
            self._pending.cancel()
        if self._outbox:
            self._outbox.close()
        self._on_end()

    @property
    def _may_stream(self) -> bool:
        return self._http.accepts("text/event-stream")

    def _open_outbox(self) -> Outbox:
        if self._outbox is None:
            self._outbox = Outbox(self._budget, self._http.slot.close)
            self._http.incoming.wake()
        return self._outbox

    def _post(self, request_id: Raw, reply: Reply | None) -> None:
        self._done, self._pending = True, None
        if reply is not None:
            self._choose_format()
            if reply.error and self._modern and isinstance(code := reply.error_code, int):
                self._status = _MODERN_STATUS.get(code, 200)
            # An answer of this size need not be counted against the budget.
            is_tiny = len(request_id) + len(reply.error or reply.result) <= GUARANTEED_BYTES
            if self._as_json and is_tiny and not self._before_headers:
                self._has_answered = True
                self._http.respond_at_once(self._status, encode_response(request_id, reply))
            else:
                post(self._open_outbox(), request_id, reply)
        # After a complete response, the next request or the timer of `_quick` ends this one.
        if self._outbox or not self._http.is_complete:
            self._wake()

    def _post_batch(self, batch: Batch) -> None:
        self._done, self._pending = True, None
        if batch.answers:
            self._choose_format()
            batch.post(self._open_outbox())
        self._wake()

    def _choose_format(self) -> None:
        has_other_messages = self._http.begun or (self._outbox and self._outbox.has_messages)
        takes_json = self._http.accepts("application/json") or not self._may_stream
        self._as_json = takes_json and not has_other_messages

    def _wake(self) -> None:
        if self._outbox:
            self._outbox.wake()
        self._http.incoming.wake()

    async def _write(self) -> None:
        if self._done and self._before_headers:
            self._before_headers()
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
