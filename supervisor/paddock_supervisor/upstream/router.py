"""Sends our requests to a server, and matches its replies to them.

Theory of operation. Many sessions share a connection, so the router sends each request under an id
of its own, which is the progress token too. It is the transport's `Receiver`, and neither blocks
nor raises. Notifications and questions go to `Inbound`, and a reply that names no call is left to
`UnmatchedReplies`.

A request that has been sent may still wait: in the transport, or in a queue inside the server. When
the router closes, it takes back what the server has not read. If the server has read a call that it
has not answered, the transport is told to halt it, since the call could yet begin.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol

from msgspec import Raw

from paddock_protocol import conversions, eras, jsonrpc
from paddock_protocol.eras import Era, McpClient
from paddock_protocol.errors import URL_ELICITATION_REQUIRED, LimitExceeded, Refusal, Unavailable
from paddock_protocol.framing import Dropped
from paddock_protocol.jsonrpc import Malformed, Notification, Reply, Request, Response
from paddock_protocol.rawjson import Members
from paddock_supervisor.base.budget import no_room
from paddock_supervisor.transports.base import Outgoing, Transport
from paddock_supervisor.upstream.attribution import Attribution
from paddock_supervisor.upstream.calls import (
    Call,
    CallListener,
    PendingCalls,
    Recalled,
    Recipient,
    our_id,
)
from paddock_supervisor.upstream.context import ServerContext
from paddock_supervisor.upstream.inbound import Inbound, InboundListener
from paddock_supervisor.upstream.tasks import Tasks, task_id_of
from paddock_supervisor.upstream.unmatched import UnmatchedReplies


class RouterListener(InboundListener, Protocol):
    """The callbacks of a router, which `Connection` implements."""

    @property
    def is_private(self) -> bool:
        """Whether the connection belongs to a single session."""

    def start(self, method: str, params: Members, client: McpClient) -> Call:
        """Send a request, restated for the server's era."""

    def call_failed(self, call: Call, failure: Refusal) -> None: ...

    def router_closed(self, failure: Refusal) -> None:
        """Called once, before the calls in flight fail."""


class Router:
    def __init__(
        self, transport: Transport, server: ServerContext, listener: RouterListener
    ) -> None:
        self._transport = transport
        self._monitor = server.monitor
        self._listener = listener
        self.calls = PendingCalls()
        self.tasks = Tasks(listener.start)
        self._attribution = Attribution(self.calls, self.tasks)
        self._inbound = Inbound(
            self.calls,
            self._attribution,
            self.tasks,
            listener,
            server.monitor.log,
            transport.budget,
            self._respond,
        )
        self._unmatched = UnmatchedReplies(
            self.calls, self._time_out, server.name, on_streams=server.traits.has_request_streams
        )
        self.next_id = 1
        self.headers: Mapping[str, str] = {}
        # A modern HTTP server takes the end of a request's stream as its cancellation.
        self.announces_cancellation = True
        self.failure: Refusal | None = None

    @property
    def busy(self) -> bool:
        """Whether the server is working for a session: on a call, or on a task."""
        return bool(self.calls.by_session) or any(self.tasks.working_sessions())

    async def run(self) -> None:
        """Enforce the time limits that unmatched replies set, until cancelled."""
        await self._unmatched.run()

    def start(
        self,
        method: str,
        params: Mapping[str, object],
        caller: CallListener | None = None,
        progress_token: Raw | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Call:
        """Send a request under the id `next_id`. This is the one way out to the server."""
        if self.failure:
            raise self.failure.copy()
        session = caller.session if caller else None
        call = Call(self.next_id, method, caller, session, progress_token, self._cancel)
        if session and method.startswith("tasks/") and method != "tasks/list":
            call.task_id = task_id_of(params)
            if not self._listener.is_private:
                self.tasks.require_open_to(session, call.task_id, self._era)
        self.next_id += 1
        data = jsonrpc.encode_request(call.id, method, params)
        self._transport.send(Outgoing(data, method, call.id, headers or self.headers, session))
        self.calls.add(call)
        if session:
            self._attribution.note_call(session, method)
        return call

    def notify(self, method: str, params: Mapping[str, object] | None = None) -> None:
        self._send_if_possible(jsonrpc.encode_notification(method, params), method)

    def recall(self) -> None:
        """Take back the sessions' calls that the server has not read, to be sent again."""
        ids = [call.id for call in self.calls.values() if call.session]
        for call in [self.calls.remove(each) for each in self._take_back(ids)]:
            call.on_unsent()
            call.settle(Recalled("the call was taken back"))

    def close(self, failure: Refusal, *, cancel: bool = False) -> None:
        """Fail all calls, and send no more. With `cancel`, the server gets their cancellations."""
        if self.failure:
            return
        unread = set(self._take_back(list(self.calls)))
        for call in self.calls.values():
            if call.id in unread:
                call.on_unsent()
                continue
            self._transport.abandon(call.id)
            self._attribution.give_up(call)
            if call.caller and cancel and self.announces_cancellation:
                self.notify(eras.CANCELLED, {"requestId": call.id, "reason": failure.reason})
        if self._attribution.may_have_other_work:
            self._transport.halt(at_once=False)
        self.failure = failure
        self._listener.router_closed(failure)
        self._inbound.withdraw_all()
        self.tasks.close()
        while self.calls:
            self.calls.remove(next(reversed(self.calls))).settle(failure)

    def awaits(self, request_id: int) -> bool:
        return request_id in self.calls

    def fail(self, request_id: int, failure: Refusal, *, unsent: bool = False) -> None:
        if call := self.calls.get(request_id):
            if unsent:
                call.on_unsent()
            else:
                self._attribution.give_up(call)
                self._unmatched.abandoned.append(call.id)
            self._end(call, failure)

    def answer(self, request_id: int, reply: Reply) -> None:
        if call := self.calls.get(request_id):
            self._end(call, reply)

    def receive(self, data: bytes, stream_id: int | None = None) -> None:
        if not data or data.isspace():
            return
        if self.failure:
            self._receive_after_closing(data)
            return
        data = jsonrpc.normalized(data)
        try:
            if parts := jsonrpc.batch_items(data):
                messages = [jsonrpc.parse(part, among_logs=True) for part in parts]
            else:
                messages = [jsonrpc.parse(data, among_logs=True)]
        except Malformed as error:
            self._receive_unreadable(data, error, stream_id)
            return
        for message in messages:
            if isinstance(message, Response):
                self._receive_response(message, data, stream_id)
                continue
            try:
                self._receive_inbound(message, stream_id)
            except LimitExceeded as failure:
                self._monitor.log.note(f"a message of the server is dropped: {failure.cause}")
                if isinstance(message, Request) and self._inbound.withdraw(message.id):
                    self._respond(message.id, Reply.failure(failure))

    def receive_dropped(
        self, head: bytes, tail: bytes, failure: Refusal, stream_id: int | None = None
    ) -> None:
        envelope = Dropped(head, tail).envelope()
        given_id = jsonrpc.salvage_id(head, tail)
        request_id = our_id(given_id)
        if b"method" in envelope:
            if given_id is not jsonrpc.NULL_ID:
                self._send_if_possible(jsonrpc.encode_error(given_id, failure))
        elif request_id in self.calls or request_id in self._unmatched.abandoned:
            if call := self.calls.get(request_id):
                # A line that is still arriving is reported again when it ends.
                self._unmatched.abandoned.append(request_id)
                self._end(call, failure)
            self._attribution.note_late_reply(request_id)
            self._unmatched.note_id_at_end(head)
        elif envelope.keys() & {b"jsonrpc", b"result", b"error"}:
            self._monitor.log.note(f"a reply that names no call is dropped: {failure.cause}")
            if tail:
                self._unmatched.note(stream_id)
            else:
                self._unmatched.note_unfinished(stream_id, head)

    @property
    def _era(self) -> Era:
        return peer.era if (peer := self._listener.peer) else "legacy"

    def _take_back(self, ids: list[int]) -> list[int]:
        """Remove those of the calls that the server has not read, and return their ids.

        Unread calls that were cancelled are removed too, since a server may ignore a cancellation.
        """
        unread = self._transport.take_back([*ids, *self._attribution.given_up])
        for request_id in unread:
            if request_id not in self.calls:
                self._attribution.note_late_reply(request_id)
        return [request_id for request_id in unread if request_id in self.calls]

    def _receive_unreadable(self, data: bytes, error: Malformed, stream_id: int | None) -> None:
        head, tail = ends = Dropped.of(data)
        start = head.find(b'{"')
        if start > 0:
            # A banner without a line feed may have a reply stuck to its end.
            with suppress(Malformed):
                message = jsonrpc.parse(data[start:], among_logs=True)
                if isinstance(message, Response) and our_id(message.id) in self.calls:
                    self._monitor.log.noise(data[:start])
                    self._receive_response(message, data, stream_id)
                    return
        self._monitor.log.noise(data)
        if b"jsonrpc" in ends.envelope():
            failure = Unavailable(f"cannot read the server's message: {error.message}")
            self.receive_dropped(head, tail, failure, stream_id)

    def _receive_response(self, response: Response, data: bytes, stream_id: int | None) -> None:
        request_id, reply = our_id(response.id), response.reply
        if call := self.calls.get(request_id):
            self._monitor.clear_failure()
            ending: Reply | Refusal = reply
            try:
                if (session := call.session) and (
                    reply.error or _may_concern_task(call, reply, data)
                ):
                    ending = self._track_ownership(call, session, reply)
            except LimitExceeded as failure:
                ending = failure.copy()
            self._end(call, ending)
        elif request_id in self._attribution.given_up:
            # If a cancelled call has become a task, the server is not done with it.
            if b'"taskId"' not in data or not self.tasks.note_late_reply(reply):
                self._attribution.note_late_reply(request_id)
        elif request_id not in self._unmatched.abandoned:
            self._monitor.log.noise(data)
            is_null_id_error = response.id is jsonrpc.NULL_ID and reply.error
            self._unmatched.note(stream_id, reply if is_null_id_error else None)

    def _track_ownership(self, call: Call, session: Recipient, reply: Reply) -> Reply:
        """Record the session as owner of a reply's task or URL, and hide other sessions' tasks."""
        if reply.error_code == URL_ELICITATION_REQUIRED:
            for elicitation in conversions.demanded_visits(reply):
                self._attribution.note_url_elicitation(session, elicitation)
        elif call.method != "tasks/list":
            self.tasks.note_reply(call, session, reply)
        elif not self._listener.is_private:
            return self.tasks.filter_page(session, reply)
        return reply

    def _receive_after_closing(self, data: bytes) -> None:
        """A server that finishes one cancelled call is about to begin the next, so kill it."""
        with suppress(Malformed):
            message = jsonrpc.parse(data) if self._attribution.given_up else None
            if isinstance(message, Response):
                finished = self._attribution.note_late_reply(our_id(message.id))
                if finished and message.reply.result and self._attribution.given_up:
                    self._transport.halt(at_once=True)

    def _time_out(self, call: Call, ending: Reply | Refusal) -> None:
        """End a call, and cancel it at the server, which may still be working on it."""
        self._give_up(call)
        self._end(call, ending)

    def _receive_inbound(self, message: Request | Notification, stream_id: int | None) -> None:
        if isinstance(message, Request):
            self._inbound.receive_question(message, stream_id)
        elif message.method != eras.CANCELLED:
            self._inbound.receive_notification(message, stream_id)
        elif not self._inbound.withdraw(named := message.params.get("requestId")):
            call = self.calls.get(our_id(named))
            if call and call.is_subscription:
                self._end(call, Unavailable("the server ended a subscription"))

    def _end(self, call: Call, ending: Reply | Refusal) -> None:
        self.calls.remove(call.id)
        call.settle(ending)
        if not isinstance(ending, Reply):
            self._listener.call_failed(call, ending)

    def _cancel(self, call: Call) -> None:
        if call.id in self.calls:
            self.calls.remove(call.id)
            if not self.failure:
                self._give_up(call)

    def _give_up(self, call: Call) -> None:
        if self._transport.abandon(call.id):
            call.on_unsent()
            return
        self._attribution.give_up(call)
        self._unmatched.abandoned.append(call.id)
        if self.announces_cancellation:
            self.notify(eras.CANCELLED, {"requestId": call.id})

    def _respond(self, request_id: Raw, reply: Reply) -> None:
        if not self._send_if_possible(jsonrpc.encode_response(request_id, reply)):
            self._send_if_possible(jsonrpc.encode_error(request_id, no_room("the answer")))

    def _send_if_possible(self, data: bytes, method: str | None = None) -> bool:
        with suppress(Refusal):
            if not self.failure:
                self._transport.send(Outgoing(data, method, None, self.headers))
                self._unmatched.first_id_after_notice = self.next_id
                return True
        return False


def _may_concern_task(call: Call, reply: Reply, data: bytes) -> bool:
    if call.method in eras.SUBJECT_OF:
        # These are needed anyway for the call's outcome, so a large result need not be searched.
        result = reply.result_members()
        return "task" in result or "taskId" in result
    return call.method.startswith("tasks/") or b'"taskId"' in data
