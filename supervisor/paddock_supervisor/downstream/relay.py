"""Takes an admitted request to the server, and brings the reply back in the harness's era.

Theory of operation. Every request takes the same two steps. `send` checks in turn that there is a
connection, that the filters have the listing that they need, that the session's earlier requests
have left, and that the filters agree. Whatever is missing is waited for, and then all is checked
again, so nothing can change between the last check and the send. `_follow` is run whenever the
server has replied or asked a question. A request that the server has certainly not acted on, as
when it was taken back from the pipe or the session had expired, goes through `send` again.

The eras ask for input differently. A legacy server asks while its call stays open, and for a modern
harness that call is parked. A modern server ends the call with `input_required`, and for a legacy
harness the relay asks the questions and repeats the call.
"""

from functools import partial
from typing import ClassVar

import trio
from msgspec import Struct

from paddock_protocol import conversions, eras, rawjson
from paddock_protocol.eras import Era
from paddock_protocol.errors import (
    HEADER_MISMATCH,
    INVALID_PARAMS,
    LimitExceeded,
    Refusal,
    RpcError,
)
from paddock_protocol.headers import Mirrored
from paddock_protocol.jsonrpc import Reply
from paddock_protocol.rawjson import Members
from paddock_supervisor.base.budget import no_room
from paddock_supervisor.base.tasks import do_nothing
from paddock_supervisor.downstream.questions import OpenQuestions, gather_answers
from paddock_supervisor.downstream.route import Route
from paddock_supervisor.downstream.subscribers import HarnessSubscriber
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Attempt
from paddock_supervisor.pipeline.waiting import TURN, Wait
from paddock_supervisor.revision import Revision
from paddock_supervisor.transports.base import SessionExpired
from paddock_supervisor.upstream.calls import Call, Question, Recalled
from paddock_supervisor.upstream.connection import Connection
from paddock_supervisor.upstream.link import Link
from paddock_supervisor.upstream.listing import Listing, ListingRefused
from paddock_supervisor.upstream.roots import ASK_HARNESS, Roots

_MOST_ROOTS_GIVEN = 8


class Relay(Struct, eq=False):
    """A legacy session's `subscriber` joins the link, to get notifications outside any call."""

    _waits_its_turn: ClassVar[bool] = True

    _exchange: Exchange
    _route: Route
    _revision: Revision
    _questions: OpenQuestions
    _subscriber: HarnessSubscriber
    _era: Era
    _params: Members
    _call: Call | None = None
    _connection: Connection | None = None
    _mirrored: Mirrored | None = None
    _asked: tuple[Question, ...] = ()
    _offers_roots: bool = False
    _is_translated: bool = False
    _was_sent_before: bool = False
    _has_retried: bool = False
    _roots_given: int = 0
    # The connection that was waited for. Only the step that follows the wait may use it.
    _connected: tuple[Link, Connection] | None = None
    # The listing that was waited for, and the one that the connection kept at that moment. Since a
    # `ttlMs` may be 0, the former is used even when stale, until the server announces a change.
    _listed: tuple[Attempt, Listing | None] | None = None
    _log_level_set_on: Connection | None = None
    # The server's refusal of our headers. It is the answer, unless a new listing asks for others.
    _header_mismatch: Reply | None = None

    @classmethod
    def start(
        cls,
        exchange: Exchange,
        route: Route,
        questions: OpenQuestions,
        subscriber: HarnessSubscriber,
    ) -> None:
        era, params = exchange.client.era, exchange.request.params
        relay = cls(exchange, route, route.revision, questions, subscriber, era, params)
        exchange.on_abort = relay._abort
        if "requestState" in params and (call := route.revision.parking.resume(exchange)):
            relay._call, relay._offers_roots = call, route.owner is not None
            relay._is_translated = era == "modern"
            exchange.record.sent = True
            exchange.queue.leave(exchange)
            exchange.step(relay._follow)
        else:
            exchange.step(relay.send)

    def send(self, exchange: Exchange) -> Wait | None:
        connected = self._connected or self._route.connect_at_once(exchange.current_as_of)
        self._connected = None
        if connected is None or (attempt := self._attempt_on(connected[1])) is None:
            return Wait(partial(self._route.use, exchange.client, self._prepare))
        if not exchange.queue.has_turn(exchange) and self._waits_its_turn:
            return TURN
        link, connection = connected
        client, method, params = exchange.client, exchange.request.method, self._params
        self._is_translated = connection.era != self._era
        if connection.roots.awaits_harness and self._can_ask_for_roots():
            if not connection.roots.learn(params):
                exchange.finish(ASK_HARNESS)
                return None
            return Wait(connection.roots.settle)
        if "inputResponses" in params and self._folder_gives_roots(connection):
            params = connection.roots.with_answers(params)
        if self._era == "legacy":
            self._subscriber.join(link)
            if self._is_translated and "cursor" in params:
                params = conversions.modern_params(params)
        elif self._is_translated:
            params = _for_legacy_server(params)
            level = client.log_level if self._log_level_set_on is not connection else None
            if level and link.log_level.must_change(connection, level):
                return Wait(partial(self._route.use, client, self._set_log_level))
        self._listed = None
        if mismatch := self._header_mismatch:
            self._header_mismatch = None
            if not self._needs_other_headers(attempt):
                self._finish(mismatch)
                return None
        if wait := self._revision.chain.before_send(exchange, attempt):
            return wait
        call = self._call = connection.start(method, params, client, exchange, attempt.mirrored)
        self._connection, self._mirrored = connection, attempt.mirrored
        self._offers_roots = connection.offers_roots
        self._was_sent_before, exchange.record.sent = exchange.record.sent, True
        call.on_unsent = self._note_unsent
        exchange.queue.leave(exchange)
        self._await_reply(call)
        return None

    def _await_reply(self, call: Call) -> None:
        call.on_change = self._wake
        if call.method in eras.LIST_METHODS and self._connection:
            # Only the time limit ends this wait. The reply ends the exchange, and so cancels it.
            time_limit = partial(self._connection.with_timeout, call.method, trio.sleep_forever)
            self._exchange.step_after(Wait(time_limit, keeps_place=False), self._follow)

    def _attempt_on(self, connection: Connection) -> Attempt | None:
        """Return None if the server must first be asked for its tools."""
        kept = connection.tools.kept
        if self._listed and self._listed[0].connection is connection:
            if kept is self._listed[1]:
                return self._listed[0]
            if kept is not None:  # It is newer than the one that was waited for.
                return Attempt(connection, kept)
        if self._exchange.record.tool is None:
            must_list = False
        elif kept is None:
            must_list = self._revision.chain.needs_listing(self._exchange, connection)
        else:
            # Headers from a stale listing do no harm, since the server refuses them.
            listings = self._revision.listings
            must_list = listings.pinned and (kept.is_stale or listings.awaits_first_approval)
        return None if must_list else Attempt(connection, kept)

    async def _prepare(self, link: Link, connection: Connection) -> None:
        await connection.wait_for_room()
        if self._attempt_on(connection) is None:
            attempt = Attempt(connection, None)
            try:
                attempt.listing = await self._revision.listings.current(connection)
            except ListingRefused as refusal:
                attempt.listing_failure = refusal.cause
            self._listed = attempt, connection.tools.kept
        self._connected = link, connection

    async def _set_log_level(self, link: Link, connection: Connection) -> None:
        await link.log_level.set(connection, self._exchange.client.log_level)
        self._log_level_set_on = connection

    def _needs_other_headers(self, attempt: Attempt) -> bool:
        listing, tool = attempt.listing, self._exchange.tool
        return bool(listing and tool and listing.mirrored(tool) != self._mirrored)

    def _wake(self) -> None:
        self._exchange.step(self._follow)

    def _follow(self, exchange: Exchange) -> Wait | None:
        call = self._call
        assert call is not None
        call.on_change, outcome = do_nothing, call.outcome
        connection = self._connection
        if connection and connection.era == "modern" and self._folder_gives_roots(connection):
            outcome = self._answer_roots(connection.roots, outcome)
            if outcome is None and call.outcome is not None:
                return None
        if call.questions:
            # In a task, so that questions which the server wrote together are put together.
            return Wait(partial(self._pass_on_questions, call), keeps_place=False)
        if outcome is None:
            self._await_reply(call)
        elif (isinstance(outcome, Refusal) or outcome.error) and self._may_retry(call, outcome):
            # Not at once, so that the other calls which failed with it are back in the queue first.
            exchange.step_after(Wait(trio.lowlevel.checkpoint), self.send)
        elif isinstance(outcome, Refusal):
            exchange.finish(outcome)
        elif self._is_translated and self._era == "legacy" and _needs_input(outcome):
            answers = Wait(partial(self._gather_answers, outcome), keeps_place=False)
            exchange.step_after(answers, self.send)
        else:
            if task := call.task:
                exchange.record.task, task.restate_progress = task, exchange.progress.keep_rising
            self._finish(outcome)
        return None

    def _folder_gives_roots(self, connection: Connection) -> bool:
        """With `isolation: session`, a modern request that declares roots gives its own."""
        if not connection.roots.is_own:
            return False
        return not (connection.offers_roots and self._can_ask_for_roots())

    def _can_ask_for_roots(self) -> bool:
        client, method = self._exchange.client, self._exchange.request.method
        return (
            client.era == "modern" and "roots" in client.capabilities and method in eras.SUBJECT_OF
        )

    def _answer_roots(
        self, roots: Roots, outcome: Reply | Refusal | None
    ) -> Reply | Refusal | None:
        """Take a request for roots out of a result. If no other is left, repeat the call."""
        if not isinstance(outcome, Reply) or (result := roots.without_question(outcome)) is None:
            return outcome
        if result["inputRequests"] != rawjson.EMPTY_OBJECT:
            return Reply.of(result)
        self._roots_given += 1
        if self._roots_given > _MOST_ROOTS_GIVEN:
            return LimitExceeded("the server keeps asking for its roots")
        # Earlier answers go along, unless the server keeps them in a state of its own.
        state = {key: result[key] for key in result.keys() & {"requestState"}}
        params = eras.without_input(self._params) if state else self._params
        self._params = {"inputResponses": rawjson.EMPTY_OBJECT, **params, **state}
        self._exchange.progress.may_restart = True
        self._exchange.step_after(Wait(trio.lowlevel.checkpoint), self.send)
        return None

    def _may_retry(self, call: Call, failure: Reply | Refusal) -> bool:
        """A call that has not run is retried once, or any number of times if it was taken back."""
        if (connection := self._connection) is None:
            return False  # It was parked, so the server has begun it.
        if isinstance(failure, Recalled):
            return True
        is_first, self._has_retried = not self._has_retried, True
        if isinstance(failure, Refusal):
            return is_first and isinstance(failure, SessionExpired)
        if connection.is_out_of_step(failure) and is_first:
            connection.expire(call)
        elif failure.error_code == HEADER_MISMATCH and connection.mirrors_headers:
            self._header_mismatch = failure
        else:
            return False
        self._note_unsent()
        return is_first

    def _finish(self, reply: Reply) -> None:
        exchange = self._exchange
        request, client = exchange.request, exchange.client
        exchange.finish(conversions.reply_for(request, reply, client, self._is_translated))

    def _note_unsent(self) -> None:
        self._exchange.record.sent = self._was_sent_before

    def _abort(self) -> None:
        for question in self._asked:
            question.on_withdrawal()
            question.refuse("its call was cancelled")
        if self._call:
            self._call.on_change = do_nothing
            self._revision.parking.drop(self._call)
            self._call.cancel()
            if self._call.task:  # The harness will never learn its id.
                self._call.task.cancel()

    async def _pass_on_questions(self, call: Call) -> None:
        exchange = self._exchange
        if self._era == "legacy":
            # One by one, so that a failure leaves the rest to be refused with the call.
            while call.questions:
                self._ask(call.questions.pop(0))
            return
        suitable = [each for each in call.take_questions() if self._suits(each)]
        if input_required := self._revision.parking.park(exchange, call, suitable):
            exchange.finish(input_required)

    async def _gather_answers(self, reply: Reply) -> None:
        exchange, result = self._exchange, rawjson.members(reply.result)
        with self._revision.budget.reserve() as reservation:
            if not reservation.resize(len(reply.result)):
                raise no_room("the server's questions")
            answered = await gather_answers(exchange.request.params, result, self._ask)
        if isinstance(answered, Reply):
            exchange.finish(answered)
            return
        self._params, self._asked = answered, ()
        self._has_retried, exchange.progress.may_restart = False, True

    def _ask(self, question: Question) -> None:
        if self._suits(question):
            self._asked = (*(each for each in self._asked if each.is_open), question)
            question.params = self._exchange.rewrite_message(question.method, question.params)
            self._questions.put(question, self._exchange.channel)

    def _suits(self, question: Question) -> bool:
        return question.suits(self._exchange.client, roots=self._offers_roots)


class TaskRelay(Relay):
    """Relays `tasks/...`, which after a rotation may concern the process that is being replaced.

    The session's calls then wait for that process to end, so these requests do not wait their turn.
    """

    _waits_its_turn: ClassVar[bool] = False

    def send(self, exchange: Exchange) -> Wait | None:
        links, owner = self._route.links, self._route.owner
        found = links.find_task(owner, exchange.session, exchange.request)
        if isinstance(found, Reply):
            self._finish(found)
            return None
        self._connected = found or self._connected
        return super().send(exchange)

    def _finish(self, reply: Reply) -> None:
        links, owner, exchange = self._route.links, self._route.owner, self._exchange
        super()._finish(links.with_kept_tasks(owner, exchange.session, exchange.request, reply))


def _needs_input(reply: Reply) -> bool:
    return eras.needs_input(reply.result_members())


def _for_legacy_server(params: Members) -> Members:
    """Refuse a `requestState` that is not parked, since the call would run a second time."""
    if params.keys().isdisjoint(eras.INPUT_PARAMS):
        return params
    if rawjson.get(params, "requestState") is not None:
        raise RpcError(INVALID_PARAMS, "requestState is unknown, expired or already used")
    return eras.without_input(params)
