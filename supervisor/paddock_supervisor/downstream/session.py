"""A harness's view of one server, whichever face and era it comes through.

Theory of operation. A face hands each message to the session, and never waits for it. `submit`
makes a request an `Exchange`, counts it against the limits, and takes it through the filters, all
before the face reads on. A request that passes goes to `SessionSetup` if it shapes the session, to
`lists` if it asks for a list, and else to a `Relay`. Its answer comes to the face's callback
exactly once, perhaps before `submit` returns.

A session belongs to one revision. A fence fails its requests and refuses all later ones, unless the
session follows: then it moves to the successor.
"""

import math
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Final, NamedTuple

import trio
from msgspec import Raw, structs

from paddock_protocol import eras, jsonrpc, limits, rawjson
from paddock_protocol.callers import Caller
from paddock_protocol.eras import McpClient
from paddock_protocol.errors import INVALID_REQUEST, Refusal, RpcError
from paddock_protocol.jsonrpc import Notification, Request, Response
from paddock_protocol.rawjson import Members
from paddock_supervisor.base.budget import Share, no_room
from paddock_supervisor.base.tasks import StartSoon
from paddock_supervisor.downstream import lists, setup
from paddock_supervisor.downstream.questions import OpenQuestions
from paddock_supervisor.downstream.relay import Relay, TaskRelay
from paddock_supervisor.downstream.route import Route
from paddock_supervisor.pipeline.call_record import CallRecord
from paddock_supervisor.pipeline.exchange import Channel, Deliver, Exchange, notify_harness
from paddock_supervisor.pipeline.quota import CallCount, Quota
from paddock_supervisor.pipeline.waiting import TURN, SendQueue, Wait
from paddock_supervisor.process.folders import Place
from paddock_supervisor.revision import Revision
from paddock_supervisor.upstream.calls import Question
from paddock_supervisor.upstream.projects import Project

_CLIENT_NAME_LENGTH: Final = 100
# Capabilities and clientInfo up to this size are not counted against the memory budget.
_UNCOUNTED_BYTES: Final = 4096


class SessionOptions(NamedTuple):
    """`stateless` is a session made for one modern HTTP request. `uid` and `pid` are its peer's."""

    revision: int | None = None
    follow: bool = False
    text: bool = False
    stateless: bool = False
    uid: int | None = None
    pid: int | None = None
    parent_pid: int | None = None
    cwd: str | None = None
    inode: tuple[int, int] | None = None


class Session:
    """`outlet` carries the messages that belong to no request.

    `caller` has the client's name from `initialize`, or from the latest modern request.
    """

    def __init__(
        self, revision: Revision, options: SessionOptions, quota: Quota, start_soon: StartSoon
    ) -> None:
        cwd = options.cwd and os.path.normpath(options.cwd)
        self.caller = Caller(
            os.urandom(6).hex(), None, options.uid, options.pid, options.parent_pid, cwd
        )
        self.budget = quota.budget
        self.stateless = options.stateless
        self.wants_text = options.text
        self.questions = OpenQuestions()
        self.outlet: Channel | None = None
        self.closed = False
        self.on_close: list[Callable[[], object]] = []
        self._client_info = eras.OWN_INFO
        # A stateless request may come at any time in its harness's life.
        self._began = -math.inf if options.stateless else trio.current_time()
        self._follow = options.follow
        self._quota = quota
        self._calls = CallCount()
        self._introduction = Share(quota.budget)
        self._queue = SendQueue(start_soon)
        place = Place(options.cwd, options.inode, options.uid)
        self._route = Route(revision, None if options.stateless else self, place)
        self._setup = setup.SessionSetup(
            self._route, self._send_notification, follow=options.follow
        )
        self._locating: Wait | None = None
        self._fenced: Refusal | None = None
        self._exchanges: dict[object, Exchange] = {}
        self._early_questions: list[Question] = []

    @property
    def revision(self) -> Revision:
        return self._route.revision

    @property
    def project(self) -> Project | None:
        return self._route.project

    @property
    def client(self) -> McpClient:
        return self._setup.client

    @property
    def initialized(self) -> bool:
        return self._setup.initialized

    @property
    def has_calls(self) -> bool:
        return bool(self._exchanges)

    def submit(
        self,
        request: Request,
        channel: Channel,
        headers: Mapping[str, str] | None,
        deliver: Deliver,
        arrived_at: float = math.inf,
    ) -> Exchange:
        """`arrived_at` is when the face saw the request, by `time.perf_counter`, if it knows."""
        chain, queue, client = self._route.revision.chain, self._queue, self._setup.client
        record = CallRecord(request.method, self.caller)
        exchange = Exchange(
            request, self, client, channel, headers, chain, queue, record, deliver, arrived_at
        )
        exchange.step(self._admit)
        return exchange

    def accept(self, message: Notification | Response) -> None:
        """Take a message that needs no answer. A request that lacks its id is never relayed."""
        if isinstance(message, Response):
            self.questions.receive(message)
        elif message.method == eras.CANCELLED:
            if exchange := self._exchanges.get(jsonrpc.id_key(message.params.get("requestId"))):
                exchange.cancel()
        elif message.method == "notifications/initialized":
            self._put_early_questions()
        elif message.is_request_without_id:
            self.record_refusal(message, jsonrpc.id_missing())
        elif self._is_for_server(message.method) and (link := self._setup.subscriber.link):
            link.notify(message.method, message.params)

    def record_refusal(self, message: Request | Notification | None, error: RpcError) -> None:
        """Record a message that a face has refused. It is None if it could not be parsed."""
        self.revision.chain.record_refusal(message, error, self.caller)

    def ask(self, question: Question) -> None:
        """Pass on a question outside any call, once the harness is initialized and listening."""
        if not question.suits(self.client, roots=True):
            return
        if (params := self.revision.chain.screen(question.method, question.params)) is None:
            question.refuse("it could not be passed on")
            return
        question.params = params
        self._early_questions = [
            *(each for each in self._early_questions if each.is_open),
            question,
        ]
        self._put_early_questions()

    def open_outlet(self, outlet: Channel) -> None:
        self.outlet = outlet
        self._put_early_questions()

    def reconnect(self) -> None:
        if not self._fenced:
            self._setup.reconnect()

    def announce(self, method: str) -> None:
        if not self._fenced:
            self._setup.announce(method)

    def notify(self, method: str, params: Members) -> None:
        """Pass on a notification that is this session's alone, but belongs to no request."""
        if self._fenced or self.closed or not self.initialized:
            return
        if (screened := self.revision.chain.screen(method, params)) is not None:
            self._send_notification(method, screened)

    def fence(self, cause: Refusal, successor: Revision | None = None) -> None:
        """Fail what is in flight. With `follow`, carry on at the `successor`."""
        if self._fenced:
            return
        successor = successor if self._follow else None
        for exchange in list(self._exchanges.values()):
            if not (successor and exchange.request.method in setup.METHODS):
                exchange.finish(cause)
        self._setup.subscriber.leave()
        if successor:
            self._setup.move_to(successor)
        else:
            self._fenced = cause

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        for exchange in list(self._exchanges.values()):
            exchange.cancel()
        self.questions.close()
        while self._early_questions:
            self._early_questions.pop().refuse("the harness has gone")
        self._setup.close()
        self._introduction.release(self._introduction.size)
        if not self.stateless:
            self.revision.release(self)
        self._route.close()
        while self.on_close:
            self.on_close.pop()()

    def _admit(self, exchange: Exchange) -> None:
        request = exchange.request
        if request.method == "initialize":
            self._count_introduction(eras.legacy_client(request.params))
        exchange.client = client = self._setup.client_of(request)
        if client.info != self._client_info:
            self._update_caller(client.info)
        key = jsonrpc.id_key(request.id)
        if key in self._exchanges:
            raise RpcError(INVALID_REQUEST, "a request with this id is in flight")
        size = request.size
        if client is not self._setup.client:
            size += len(client.capabilities) * rawjson.MEMBER_BYTES
        self._quota.take(size, self._calls)
        self._exchanges[key] = exchange
        exchange.on_finish = partial(self._forget, key, size)
        if self._fenced:
            raise self._fenced.copy()
        if self._early_questions:
            self._put_early_questions()
        if self._route.is_located:
            exchange.chain.admit(exchange, self._serve)
        else:
            exchange.step(self._locate)

    def _locate(self, exchange: Exchange) -> Wait | None:
        if self._route.is_located:
            exchange.chain.admit(exchange, self._serve)
            return None
        if outside := self._route.outside:
            return self._setup.answer_outside(exchange, outside)
        # The requests share one wait, so that they go on in the order in which they came.
        self._locating = self._locating or Wait(self._route.try_to_locate)
        return self._locating

    def _count_introduction(self, client: McpClient) -> None:
        """Count the capabilities and clientInfo, which are kept as long as the session."""
        size = len(client.info) + sum(
            len(key) + len(value) + rawjson.MEMBER_BYTES
            for key, value in client.capabilities.items()
        )
        growth = size - self._introduction.size
        if self.closed or growth <= _UNCOUNTED_BYTES:
            return
        if not self._introduction.take(growth):
            raise no_room("the capabilities and clientInfo")

    def _update_caller(self, info: Raw) -> None:
        is_given = info != eras.OWN_INFO and len(info) <= limits.INTRODUCTION_BYTES
        self._client_info = info.copy() if len(info) <= _UNCOUNTED_BYTES else rawjson.ABSENT
        name = rawjson.get_text(rawjson.members_or_none(info), "name") if is_given else None
        self.caller = structs.replace(self.caller, client=name and name[:_CLIENT_NAME_LENGTH])

    def _serve(self, exchange: Exchange) -> Wait | None:
        method = exchange.request.method
        if method == "resources/unsubscribe" and not self._queue.has_turn(exchange):
            return TURN  # The subscription that it ends may still be waiting for the server.
        if method in setup.METHODS:
            return Wait(partial(self._setup.answer, exchange))
        if method in eras.LIST_METHODS:
            age = trio.current_time() - self._began
            answer = partial(lists.answer, exchange, self._route, self._setup.subscriber, age)
            exchange.step_after(Wait(answer), self._relay)
        else:
            self._relay(exchange)
        return None

    def _relay(self, exchange: Exchange) -> None:
        kind = TaskRelay if exchange.request.method.startswith("tasks/") else Relay
        kind.start(exchange, self._route, self.questions, self._setup.subscriber)

    def _forget(self, key: object, size: int) -> None:
        del self._exchanges[key]
        self._quota.release(size, self._calls)

    def _put_early_questions(self) -> None:
        if self.initialized and (channel := self._channel()) is not None:
            questions, self._early_questions = self._early_questions, []
            for question in questions:
                if question.is_open:
                    self.questions.put(question, channel)

    def _send_notification(self, method: str, params: Members) -> None:
        # A log message is most likely about a call in flight, and should come before its answer.
        channel = self._channel(prefer_request=method == eras.LOG_MESSAGE)
        if channel is not None:
            notify_harness(channel, self.client, method, params)

    def _channel(self, *, prefer_request: bool = False) -> Channel | None:
        if self._exchanges and (prefer_request or self.outlet is None):
            return next(reversed(self._exchanges.values())).channel
        return self.outlet

    def _is_for_server(self, method: str) -> bool:
        if method == "notifications/roots/list_changed":
            return self._route.owner is not None
        return method != eras.PROGRESS or bool(self.questions)
