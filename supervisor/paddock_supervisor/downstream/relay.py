"""Takes an admitted request to the server, and brings the reply back in the harness's era.

Theory of operation. There is one way out, `_send`, and the filters' last look is part of
it. What differs is how a request waits. A tool call to a running process of the same era needs
nothing but its reply, so it has no task: the process's reader finishes it. All else waits in a
task: for a connection, a listing, the answer to a question, or a round of translation.

The eras ask for input differently. A legacy server asks while its call stays open, and for a modern
harness that call is parked. A modern server ends the call with `input_required`, and for a legacy
harness the relay asks the questions and repeats the call.
"""

from collections.abc import Callable
from functools import partial
from typing import Final

import trio

from paddock_protocol import conversions, downgrades, eras, rawjson
from paddock_protocol.eras import Era
from paddock_protocol.errors import HEADER_MISMATCH, INVALID_PARAMS, RpcError
from paddock_protocol.jsonrpc import Reply
from paddock_protocol.rawjson import Members
from paddock_supervisor.base.budget import Budget, no_room
from paddock_supervisor.base.tasks import do_nothing
from paddock_supervisor.downstream.questions import OpenQuestions, gather_answers
from paddock_supervisor.downstream.route import Route
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Attempt
from paddock_supervisor.transports.base import SessionExpired
from paddock_supervisor.upstream.calls import Call, Question, Recalled
from paddock_supervisor.upstream.connection import Connection
from paddock_supervisor.upstream.link import Link
from paddock_supervisor.upstream.listing import Listing, ListingRefused

_ROOM_SECONDS: Final = 10.0
_ROOM_POLL_SECONDS: Final = 0.05


class Relay:
    """A legacy session hears what belongs to no call, so it must `join` the link that serves it."""

    __slots__ = (
        *("_asked", "_call", "_chain", "_exchange", "_join", "_listings", "_parking"),
        *("_questions", "_refused_unrun", "_roots", "_route", "_sent_before", "_server_era"),
    )

    def __init__(
        self,
        exchange: Exchange,
        route: Route,
        questions: OpenQuestions,
        join: Callable[[Link], None],
    ) -> None:
        self._exchange = exchange
        self._route = route
        self._listings = route.revision.listings
        self._parking = route.revision.parking
        self._chain = route.revision.chain
        self._questions = questions
        self._join = join
        self._server_era: Era | None = "legacy"
        self._roots = False
        self._refused_unrun = self._sent_before = False
        self._call: Call | None = None
        self._asked: list[Question] = []
        exchange.on_abort = self._abort

    def start_without_task(self) -> bool:
        """False if the request needs a task from the start. Nothing has been done then."""
        exchange = self._exchange
        params = exchange.request.params
        if exchange.tool is None or "requestState" in params:
            return False
        if downgrades.lacks_blocks(exchange.client.version):
            return False
        connected = self._route.connect_at_once()
        if connected is None or connected[1].era != exchange.client.era:
            return False
        link, connection = connected
        if self._must_list(connection):
            return False
        self._note(link, connection)
        self._send(Attempt(connection, connection.tools.kept), params).on_change = self._wake
        return True

    async def run(self) -> Reply:
        request, client = self._exchange.request, self._exchange.client
        if request.method in eras.LIST_METHODS and (remembered := await self._from_memory()):
            reply = remembered
        elif request.method == "tools/list":
            reply = await self._route.use(client, self._list_tools)
        else:
            reply = await self._forward()
        if client.era == "legacy":
            return conversions.legacy_reply(request, reply, client, self._server_era)
        if self._server_era == "legacy":
            return conversions.modern_reply(request, reply, client)
        return reply

    def _wake(self) -> None:
        call = self._call
        assert call is not None
        call.on_change = do_nothing
        if call.questions:
            self._exchange.step(lambda exchange: exchange.answer_later(partial(self._follow, call)))
        elif isinstance(call.outcome, Recalled):
            self._exchange.step(self._start_again)
        else:
            self._exchange.finish(call.outcome)

    def _start_again(self, exchange: Exchange) -> None:
        if not self.start_without_task():
            exchange.answer_later(self.run)

    def _note_unsent(self) -> None:
        self._exchange.summary.sent = self._sent_before

    def _abort(self) -> None:
        for question in self._asked:
            question.on_withdrawal()
            question.refuse("its call was cancelled")
        if self._call:
            self._call.on_change = do_nothing
            self._parking.drop(self._call)
            self._call.cancel()

    async def _from_memory(self) -> Reply | None:
        request, client = self._exchange.request, self._exchange.client
        if (known := await self._route.remembered(client)) is None:
            return None
        self._server_era = known.peer.era
        if client.era == "legacy":
            self._join(known.link)
        return self._listings.from_memory(known, request, client, self._listed)

    async def _list_tools(self, link: Link, connection: Connection) -> Reply:
        self._note(link, connection)
        request, client = self._exchange.request, self._exchange.client
        try:
            listing = await self._listings.fetch(connection, request.params, client)
        except ListingRefused as refusal:
            return refusal.reply
        reply = self._listed(listing)
        if listing.is_large:
            await _wait_for_room(self._route.revision.budget, len(reply.result))
        return reply

    def _listed(self, listing: Listing) -> Reply:
        shown = [tool for tool in listing.tools if self._chain.judge_tool(tool) == "allowed"]
        return listing.answer(shown, self._exchange.client.era)

    async def _forward(self) -> Reply:
        exchange, params = self._exchange, self._exchange.request.params
        if "requestState" in params and (call := self._parking.resume(exchange)):
            self._call, self._roots = call, self._route.owner is not None
            exchange.summary.sent = True
            return await self._follow(call)
        while True:
            try:
                reply = await self._route.use(exchange.client, partial(self._try, params))
            except Recalled:
                continue
            if self._server_era == "legacy" or exchange.client.era == "modern":
                return reply
            result = rawjson.members_or_none(reply.result)
            if not eras.needs_input(result):
                return reply
            with self._route.revision.budget.holding() as holding:
                if not holding.resize(len(reply.result)):
                    raise no_room("the server's questions")
                answered = await gather_answers(exchange.request.params, result, self._ask)
            if isinstance(answered, Reply):
                return answered
            params = answered
            self._asked.clear()

    async def _try(self, params: Members, link: Link, connection: Connection) -> Reply:
        self._note(link, connection)
        exchange, client = self._exchange, self._exchange.client
        if client.era == "modern" and self._server_era == "legacy":
            params = _for_legacy_server(params)
            if client.log_level:
                await link.log_level.set(connection, client.log_level)
        elif client.era != self._server_era and "cursor" in params:
            params = conversions.modern_params(params)
        await connection.wait_for_room()
        call = self._send(attempt := await self._prepare(connection), params)
        method = exchange.request.method
        if method in eras.LIST_METHODS:
            reply = await connection.with_timeout(method, partial(self._follow, call))
        else:
            reply = await self._follow(call)
        if not reply.error:
            return reply
        if connection.is_out_of_step(reply) and not self._refused_unrun:
            self._refused_unrun = True
            self._note_unsent()
            connection.expire(call)
            raise SessionExpired("the server now speaks another protocol version")
        if reply.error_code == HEADER_MISMATCH and connection.mirrors_headers and exchange.tool:
            self._note_unsent()
            renewed = await self._prepare(connection)
            if renewed.listing and renewed.listing.mirrored(exchange.tool) != attempt.mirrored:
                return await self._follow(self._send(renewed, params))
        return reply

    def _must_list(self, connection: Connection) -> bool:
        if self._exchange.tool is None:
            return False
        if (kept := connection.tools.kept) is not None:
            # Headers from a stale listing do no harm, since the server refuses them.
            return self._listings.pinned and (kept.is_stale or self._listings.awaits_first_approval)
        return self._chain.needs_listing(self._exchange, connection)

    async def _prepare(self, connection: Connection) -> Attempt:
        attempt = Attempt(connection, connection.tools.kept)
        if self._must_list(connection):
            try:
                attempt.listing = await self._listings.current(connection)
            except ListingRefused as refusal:
                attempt.listing, attempt.listing_failure = None, refusal.message
        return attempt

    def _send(self, attempt: Attempt, params: Members) -> Call:
        exchange = self._exchange
        exchange.require_unfinished()
        self._chain.before_send(exchange, attempt)
        self._call = attempt.connection.start(
            exchange.request.method, params, exchange.client, exchange, attempt.mirrored
        )
        self._call.on_unsent = self._note_unsent
        self._sent_before, exchange.summary.sent = exchange.summary.sent, True
        return self._call

    async def _follow(self, call: Call) -> Reply:
        """Wait for the reply, and meanwhile get the server's questions answered."""
        exchange = self._exchange
        while (reply := await call.wait()) is None:
            exchange.require_unfinished()
            if exchange.client.era == "legacy":
                # One by one, so that a failure leaves the rest to be refused with the call.
                self._ask(call.questions.pop(0))
                continue
            suitable = [each for each in call.take_questions() if self._suits(each)]
            if input_required := self._parking.park(exchange, call, suitable):
                return input_required
        return reply

    def _ask(self, question: Question) -> None:
        if self._suits(question):
            self._asked = [*(each for each in self._asked if each.is_open), question]
            question.params = self._exchange.rewrite_message(question.method, question.params)
            self._questions.put(question, self._exchange.channel)

    def _suits(self, question: Question) -> bool:
        return question.suits(self._exchange.client, roots=self._roots)

    def _note(self, link: Link, connection: Connection) -> None:
        self._server_era = connection.era
        self._roots = connection.offers_roots
        if self._exchange.client.era == "legacy":
            self._join(link)


async def _wait_for_room(budget: Budget, size: int) -> None:
    """Each session gets a copy of a shared answer. They take turns, rather than be refused."""
    with trio.move_on_after(_ROOM_SECONDS):
        while not budget.take(size, held=size):  # noqa: ASYNC110
            await trio.sleep(_ROOM_POLL_SECONDS)
        budget.give(size)


def _for_legacy_server(params: Members) -> Members:
    """Refuses a `requestState` that is not parked: to send the call would run it a second time."""
    if rawjson.get(params, "requestState") is not None:
        raise RpcError(INVALID_PARAMS, "requestState is unknown, expired or already used")
    return eras.without_input(params)
