"""Sends our requests to a server, and takes each of its messages to whoever it is for.

Theory of operation. Many sessions share a connection, so the router sends each request under an id
of its own, which is the progress token too. It is the transport's `Receiver`, and neither blocks
nor raises. What comes in goes to:

- the call that it names, by a response's id, a progress token or a subscription's id;
- else the call on whose stream it came, where the transport has such streams;
- else, for a question, the one session that has calls in flight;
- else the listener, which stands for all sessions.

A reply that names no call is left to `UnmatchedReplies`. Once closed, the router sends nothing.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Final, Protocol

from msgspec import Raw

from paddock_protocol import eras, jsonrpc, rawjson
from paddock_protocol.errors import (
    INVALID_REQUEST,
    PARSE_ERROR,
    Refusal,
    Unavailable,
)
from paddock_protocol.framing import Dropped
from paddock_protocol.jsonrpc import Malformed, Notification, Reply, Request, Response
from paddock_protocol.rawjson import Members
from paddock_supervisor.base.buffers import no_room
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.transports.base import Outgoing, Transport
from paddock_supervisor.transports.traits import Traits
from paddock_supervisor.upstream.calls import Call, Caller, Question
from paddock_supervisor.upstream.unmatched import UnmatchedReplies

_OPEN_QUESTIONS: Final = 1024


class RouterListener(Protocol):
    """The connection, as its router sees it."""

    def broadcast(self, method: str, params: Members) -> None:
        """Take a notification that belongs to no call."""

    def take_question(self, question: Question) -> bool:
        """Take a question that belongs to no call; False if nobody can."""

    def call_failed(self, call: Call, failure: Refusal) -> None: ...

    def router_closed(self, failure: Refusal) -> None:
        """Called once, before the calls in flight fail."""


class Router:
    def __init__(
        self, transport: Transport, traits: Traits, monitor: Monitor, listener: RouterListener
    ) -> None:
        self._transport = transport
        self._traits = traits
        self._monitor = monitor
        self._listener = listener
        self._questions: dict[object, Question] = {}
        self._unmatched = UnmatchedReplies(self.fail)
        self.calls: dict[int, Call] = {}
        self.next_id = 1
        self.headers: Mapping[str, str] = {}
        # A modern HTTP server takes the end of a request's stream as its cancellation.
        self.announces_cancellation = True
        self.failure: Refusal | None = None

    async def run(self) -> None:
        """Keep the deadlines, until cancelled."""
        await self._unmatched.run()

    def start(
        self,
        method: str,
        params: Mapping[str, object],
        caller: Caller | None = None,
        progress_token: Raw | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Call:
        """Send a request under the id `next_id`. This is the one way out to the server."""
        if self.failure:
            raise self.failure.anew()
        call = Call(self.next_id, caller, progress_token, self._cancel)
        self.next_id += 1
        data = jsonrpc.encode_request(call.id, method, params)
        self._transport.send(Outgoing(data, method, call.id, headers or self.headers))
        self.calls[call.id] = call
        return call

    def notify(self, method: str, params: Mapping[str, object] | None = None) -> None:
        self._send_if_possible(jsonrpc.encode_notification(method, params), method)

    def cancel_all(self, failure: Refusal) -> None:
        """Close, having told the server to give up what it is doing for us."""
        self._transport.withdraw_requests()
        for call in list(self.calls.values()):
            if call.caller and self.announces_cancellation:
                self.notify(eras.CANCELLED, {"requestId": call.id, "reason": failure.reason})
        self.close(failure)

    def close(self, failure: Refusal) -> None:
        if self.failure:
            return
        self.failure = failure
        self._listener.router_closed(failure)
        while self._questions:
            self._questions.popitem()[1].on_withdrawal()
        while self.calls:
            self.calls.popitem()[1].settle(failure)

    def awaits(self, request_id: int) -> bool:
        return request_id in self.calls

    def fail(self, request_id: int, failure: Refusal) -> None:
        if call := self.calls.pop(request_id, None):
            call.settle(failure)
            self._unmatched.answered(request_id)
            self._listener.call_failed(call, failure)

    def receive(self, data: bytes, cause: int | None = None) -> None:
        if self.failure or not data or data.isspace():
            return
        data = jsonrpc.normalized(data)
        try:
            parts = jsonrpc.batch_items(data) or (data,)
            messages = [jsonrpc.parse(part, among_logs=True) for part in parts]
        except Malformed as error:
            self._receive_unreadable(data, error, cause)
            return
        for message in messages:
            if isinstance(message, Response):
                self._receive_response(message, data, cause)
            elif isinstance(message, Notification):
                self._receive_notification(message, self.calls.get(cause or 0))
            else:
                self._receive_question(message, self.calls.get(cause or 0))

    def receive_dropped(
        self, head: bytes, tail: bytes, failure: Refusal, cause: int | None = None
    ) -> None:
        envelope = Dropped(head, tail).envelope()
        given_id = jsonrpc.salvage_id(head, tail)
        if b"method" in envelope:
            if given_id is not jsonrpc.NULL_ID:
                self._send_if_possible(jsonrpc.encode_error(given_id, failure))
        elif self._was_sent(request_id := _our_id(given_id)):
            self.fail(request_id, failure)
            if tail:
                self._unmatched.explained(head)
        elif envelope.keys() & {b"jsonrpc", b"result", b"error"}:
            self._blame(cause, failure, head)

    def _was_sent(self, request_id: int) -> bool:
        return 0 < request_id < self.next_id

    def _receive_unreadable(self, data: bytes, error: Malformed, cause: int | None) -> None:
        head, tail = ends = Dropped.of(data)
        start = head.find(b'{"')
        if start > 0:
            # A banner that lacked its line feed has a reply stuck to it.
            with suppress(Malformed):
                message = jsonrpc.parse(data[start:], among_logs=True)
                if isinstance(message, Response) and _our_id(message.id) in self.calls:
                    self._monitor.log.noise(data[:start])
                    self._receive_response(message, data, cause)
                    return
        self._monitor.log.noise(data)
        if b"jsonrpc" in ends.envelope():
            failure = Unavailable(f"cannot read the server's message: {error.message}")
            self.receive_dropped(head, tail, failure, cause)

    def _receive_response(self, response: Response, data: bytes, cause: int | None) -> None:
        request_id = _our_id(response.id)
        if call := self.calls.pop(request_id, None):
            self._monitor.clear_failure()
            call.settle(response.reply)
            self._unmatched.answered(call.id)
        elif not self._was_sent(request_id):
            self._monitor.log.noise(data)
            # Without an id, only these errors are about a request; others answer a notification.
            about_request = response.reply.error_code in (PARSE_ERROR, INVALID_REQUEST)
            if response.id is not jsonrpc.NULL_ID or about_request:
                self._blame(cause, Unavailable("the server answered under an id that is not ours"))

    def _blame(self, cause: int | None, failure: Refusal, head: bytes | None = None) -> None:
        """Narrow down which call a reply with no usable id was meant for."""
        if self._traits.has_request_streams:
            suspects = [cause] if cause and cause in self.calls else []
        else:
            suspects = [call.id for call in self.calls.values() if not call.is_subscription]
        self._unmatched.add(suspects, failure, head)

    def _receive_notification(self, notification: Notification, cause: Call | None) -> None:
        method, params = notification.method, notification.params
        if method == eras.CANCELLED:
            named = params.get("requestId")
            if question := self._questions.pop(jsonrpc.id_key(named), None):
                question.on_withdrawal()
            elif (call := self.calls.get(_our_id(named))) and call.is_subscription:
                self.fail(call.id, Unavailable("the server ended a subscription"))
        elif method == eras.PROGRESS:
            call = self.calls.get(_our_id(params.get("progressToken")))
            if call and call.caller and call.progress_token:
                call.caller.notify(method, {**params, "progressToken": call.progress_token})
        elif (meta := eras.meta_of(params)) and eras.META_SUBSCRIPTION in meta:
            call = self.calls.get(_our_id(meta.pop(eras.META_SUBSCRIPTION)))
            if call and call.caller and call.is_subscription:
                call.caller.notify(method, {**params, "_meta": rawjson.raw(meta)})
        elif cause and cause.caller and (cause.is_subscription or not _concerns_everyone(method)):
            cause.caller.notify(method, params)
        elif method != eras.ACKNOWLEDGED:
            self._listener.broadcast(method, params)

    def _receive_question(self, request: Request, cause: Call | None) -> None:
        key = jsonrpc.id_key(request.id)
        question = Question(request.method, request.params, partial(self._answer, key, request.id))
        crowded = len(self._questions) >= _OPEN_QUESTIONS
        self._questions[key] = question
        if request.method == "ping":
            question.answer(jsonrpc.DONE)
        elif crowded:
            question.refuse("too many requests await an answer")
        elif call := (cause if cause and cause.session else self._sole_session_call()):
            call.put(question)
        elif not self._listener.take_question(question):
            question.refuse("the request belongs to no one session of this shared connection")

    def _sole_session_call(self) -> Call | None:
        """The newest call in flight, if all of them are one session's.

        A parked call waits for an answer that may never come, so it counts only if all are.
        """
        calls = [call for call in self.calls.values() if call.session]
        calls = [call for call in calls if not call.parked] or calls
        return calls[-1] if len({call.session for call in calls}) == 1 else None

    def _answer(self, key: object, request_id: Raw, reply: Reply) -> None:
        if self._questions.pop(key, None) and not self._send_if_possible(
            jsonrpc.encode_response(request_id, reply)
        ):
            self._send_if_possible(jsonrpc.encode_error(request_id, no_room("the answer")))

    def _cancel(self, call: Call) -> None:
        if self.calls.pop(call.id, None):
            self._unmatched.answered(call.id)
            if self.announces_cancellation:
                self.notify(eras.CANCELLED, {"requestId": call.id})
            self._transport.abandon(call.id)

    def _send_if_possible(self, data: bytes, method: str | None = None) -> bool:
        with suppress(Refusal):
            if not self.failure:
                self._transport.send(Outgoing(data, method, None, self.headers))
                return True
        return False


def _our_id(given: Raw | None) -> int:
    """Our ids count from 1, and some servers give them back as strings. 0 for any other."""
    try:
        return int(bytes(given).strip(b'"').removesuffix(b".0")) if given else 0
    except ValueError:
        return 0


def _concerns_everyone(method: str) -> bool:
    return method.endswith("/list_changed") or method == eras.RESOURCE_UPDATED
