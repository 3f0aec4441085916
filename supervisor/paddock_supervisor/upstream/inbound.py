"""Delivers a server's notifications and questions to the session that they are for, if any.

Theory of operation. The first of these that applies decides:

1. A change of a list or of a resource concerns every session.
2. The message names its owner: by a progress token, a subscription, a task or an elicitation.
3. It came on the stream of one request, where the transport has such streams.
4. `Attribution` finds just one session that the server may be working for.

A question that has no owner is refused. A notification that has none goes to the server's log.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Final, NamedTuple, Protocol

import trio
from msgspec import Raw

from paddock_protocol import eras, jsonrpc, rawjson
from paddock_protocol.eras import Peer
from paddock_protocol.jsonrpc import Notification, Reply, Request
from paddock_protocol.rawjson import Members
from paddock_supervisor.base.budget import Budget, Share
from paddock_supervisor.observe.server_log import ServerLog
from paddock_supervisor.upstream.attribution import Attribution
from paddock_supervisor.upstream.calls import Call, Question, Recipient, our_id
from paddock_supervisor.upstream.tasks import Tasks

_OPEN_QUESTIONS: Final = 1024
_NO_OWNER: Final = (
    "the request belongs to no one session of this shared connection, where another may have "
    "a call, a task, or a cancelled call that is still unanswered; "
    "`isolation: session` gives each session its own"
)


class _OpenQuestion(NamedTuple):
    question: Question
    size: int
    call: Call | None = None


class InboundListener(Protocol):
    """The callbacks for messages that belong to no call, which `Connection` implements."""

    @property
    def peer(self) -> Peer | None: ...

    def answer_for_folder(self, question: Question) -> bool:
        """Answer a `roots/list`, if the connection's folder is its root. Else return False."""

    def broadcast(self, method: str, params: Members) -> None:
        """Deliver a notification to every session."""

    def take_question(self, question: Question) -> bool:
        """Deliver a question to the connection's owner. Returns False if it is shared."""


class Inbound:
    """`stream_id` names the request on whose stream a message came. `respond` sends a reply."""

    def __init__(
        self,
        calls: Mapping[int, Call],
        attribution: Attribution,
        tasks: Tasks,
        listener: InboundListener,
        log: ServerLog,
        budget: Budget,
        respond: Callable[[Raw, Reply], None],
    ) -> None:
        self._calls = calls
        self._attribution = attribution
        self._tasks = tasks
        self._listener = listener
        self._log = log
        self._share = Share(budget)
        self._respond = respond
        self._questions: dict[object, _OpenQuestion] = {}

    def receive_notification(self, notification: Notification, stream_id: int | None) -> None:
        method, params = notification.method, notification.params
        if method == eras.PROGRESS:
            self._progress(params)
            return
        if method in eras.TASK_STATUSES:
            self._tasks.note_status(params)
        meta, stream = eras.meta_of(params), self._calls.get(stream_id or 0)
        if eras.META_SUBSCRIPTION in meta:
            call = self._calls.get(our_id(meta.pop(eras.META_SUBSCRIPTION)))
            if call and call.caller and call.is_subscription:
                call.caller.notify(method, {**params, "_meta": rawjson.raw(meta)})
            elif call and call.caller:
                call.caller.notify(method, params)
        elif stream and stream.caller and stream.is_subscription:
            stream.caller.notify(method, params)
        elif method.endswith("/list_changed") or method == eras.RESOURCE_UPDATED:
            self._listener.broadcast(method, params)
        elif method != eras.ACKNOWLEDGED and not self._deliver(method, params, meta, stream_id):
            self._log.noise(jsonrpc.encode_notification(method, params))

    def receive_question(self, request: Request, stream_id: int | None) -> None:
        if request.method == "ping":
            self._respond(request.id, jsonrpc.DONE)
            return
        # If the server uses an id again, the answer to the old question must not pass for the new.
        self.withdraw(request.id)
        if len(self._questions) >= _OPEN_QUESTIONS or not self._share.take(request.size):
            question = Question(request.method, {}, partial(self._respond, request.id))
            question.refuse("too many requests await an answer")
            return
        key = jsonrpc.id_key(request.id)
        question = Question(request.method, request.params, partial(self._answer, key, request.id))
        self._questions[key] = _OpenQuestion(question, request.size)
        if self._listener.answer_for_folder(question):
            return
        has_owner = self._deliver_question(key, question, stream_id)
        if not has_owner and not self._listener.take_question(question):
            self._log.note(f"a question of the server is refused: {_NO_OWNER}")
            question.refuse(_NO_OWNER)

    def withdraw(self, request_id: Raw | None) -> bool:
        """Withdraw an open question. Returns whether there was one with this id."""
        if question := self._pop_question(jsonrpc.id_key(request_id)):
            question.withdraw()
        return question is not None

    def withdraw_all(self) -> None:
        for key in list(self._questions):
            if question := self._pop_question(key):
                question.withdraw()

    def _progress(self, params: Members) -> None:
        call_id = our_id(params.get("progressToken"))
        if call := self._calls.get(call_id):
            call.active_at = trio.current_time()
            if call.caller and call.progress_token:
                call.caller.notify(eras.PROGRESS, {**params, "progressToken": call.progress_token})
        elif (task := self._tasks.find_by_call(call_id)) and task.progress_token:
            params = task.restate_progress(params)
            task.session.notify(eras.PROGRESS, {**params, "progressToken": task.progress_token})
        else:
            self._attribution.note_progress(call_id)

    def _deliver(self, method: str, params: Members, meta: Members, stream_id: int | None) -> bool:
        """Deliver a notification. Returns False if it has no owner."""
        stream = self._calls.get(stream_id or 0)
        owner = self._named_owner(method, params, meta)
        if stream and stream.caller and owner in (None, stream.session):
            stream.caller.notify(method, params)
        elif owner:
            owner.notify(method, params)
        elif not self._attribution.only_user and (
            method == eras.ELICITATION_COMPLETE or method.startswith("notifications/events/")
        ):
            return False
        elif self._is_pushed(method):
            self._listener.broadcast(method, params)
        elif stream_id is None and (candidates := self._attribution.candidates()):
            if len(candidates) > 1 or (sole := next(iter(candidates))) is None:
                return False
            if (call := self._attribution.newest_call(sole)) and call.caller:
                call.caller.notify(method, params)
            else:
                sole.notify(method, params)
        elif only_user := self._attribution.only_user:
            only_user.notify(method, params)
        elif self._attribution.was_used:
            return False
        else:
            self._listener.broadcast(method, params)
        return True

    def _named_owner(self, method: str, params: Members, meta: Members) -> Recipient | None:
        if method == eras.ELICITATION_COMPLETE:
            return self._attribution.pop_elicitation_owner(params)
        if method in eras.TASK_STATUSES:
            task = self._tasks.find(rawjson.get_text(params, "taskId"))
        else:
            task = self._tasks.find(eras.related_task(meta))
        return task.session if task else None

    def _is_pushed(self, method: str) -> bool:
        """Whether the server has declared it as an experimental capability, such as a channel."""
        peer = self._listener.peer
        declared = rawjson.members_or_none(peer.capabilities.get("experimental")) if peer else {}
        return method != eras.LOG_MESSAGE and method.removeprefix("notifications/") in declared

    def _deliver_question(self, key: object, question: Question, stream_id: int | None) -> bool:
        """Returns False if the question has no owner."""
        call = self._calls.get(stream_id or 0)
        if task := self._tasks.find(eras.related_task(eras.meta_of(question.params))):
            if not call or call.session is not task.session:
                return self._deliver_outside_call(question, task.session)
        elif stream_id is None:
            candidates = list(self._attribution.candidates(for_question=True))
            call = self._attribution.newest_call(candidates[0]) if len(candidates) == 1 else None
        if not call or not call.session:
            return False
        self._attribution.note_url_elicitation(call.session, question.params)
        self._questions[key] = self._questions[key]._replace(call=call)
        call.open_questions += 1
        call.put(question)
        return True

    def _deliver_outside_call(self, question: Question, session: Recipient) -> bool:
        if session.closed:
            question.refuse("the harness has gone")
        elif question.method == "roots/list":
            return False
        else:
            self._attribution.note_url_elicitation(session, question.params)
            session.ask(question)
        return True

    def _answer(self, key: object, request_id: Raw, reply: Reply) -> None:
        if self._pop_question(key):
            self._respond(request_id, reply)

    def _pop_question(self, key: object) -> Question | None:
        if key not in self._questions:
            return None
        question, size, call = self._questions.pop(key)
        self._share.release(size)
        if call:
            call.open_questions -= 1
            call.active_at = trio.current_time()
        return question
