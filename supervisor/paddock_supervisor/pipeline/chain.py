"""Runs the filters, in order, on every request and on all that comes back for it.

Theory of operation. The chain never blocks. If a filter makes a request wait for its admission, the
chain resumes at that filter, so those before it are not run twice.
A request's steps are:

    admit -> before_send -> (the server) -> rewrite_message ... -> rewrite_reply -> ended

A request that is refused or cancelled goes straight to `conclude`, which runs the last two steps.
Unless the outcome is `ok`, `explain_failure` runs before them.
What a filter raises there becomes the answer, and the remaining filters still run.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Concatenate, Final, ParamSpec, TypeVar

from paddock_protocol import conversions, policy
from paddock_protocol.callers import Caller
from paddock_protocol.errors import (
    ArgumentsDenied,
    CallRejected,
    CallTimedOut,
    RateLimited,
    RpcError,
    ToolDenied,
)
from paddock_protocol.jsonrpc import Notification, Reply, Request
from paddock_protocol.rawjson import Members
from paddock_supervisor.base.tasks import StartSoon
from paddock_supervisor.pipeline.call_record import (
    CANCELLED,
    ERROR,
    INPUT_REQUIRED,
    OK,
    CallRecord,
    outcome_of_error,
    outcome_of_reply,
)
from paddock_supervisor.pipeline.exchange import INTERNAL_FAILURE, Exchange, Step
from paddock_supervisor.pipeline.filter import Attempt, Filter, Verdict
from paddock_supervisor.pipeline.repeats import Repeats
from paddock_supervisor.pipeline.waiting import Wait
from paddock_supervisor.upstream.connection import Connection
from paddock_supervisor.upstream.listing import Tool

F = TypeVar("F", bound=Filter)
P = ParamSpec("P")
T = TypeVar("T")

# Their causes go into the audit trail: each names the rule or the decision, and quotes no argument.
_BY_RULE: Final = (ToolDenied, ArgumentsDenied, RateLimited, CallRejected, CallTimedOut)

_log: Final = logging.getLogger("paddock")


class Chain:
    def __init__(self, server_name: str, filters: Sequence[Filter], spawn: StartSoon) -> None:
        self._server_name = server_name
        self._filters = filters
        self._repeats = Repeats(self._end, spawn)

        def overriding(step: Callable[Concatenate[Filter, P], T]) -> list[Callable[P, T]]:
            """The filters' methods that override a step. The others then cost nothing in it."""
            methods = [getattr(each, step.__name__) for each in filters]
            return [method for method in methods if method.__func__ is not step]

        self._admitting = overriding(Filter.admit)
        self._needing_listing = overriding(Filter.needs_listing)
        self._sending = overriding(Filter.before_send)
        self._judging_tools = overriding(Filter.judge_tool)
        self._rewriting_replies = overriding(Filter.rewrite_reply)
        self._rewriting_failures = overriding(Filter.explain_failure) + self._rewriting_replies
        self._rewriting_messages = overriding(Filter.rewrite_message)
        self._ending = overriding(Filter.ended)

    def find(self, kind: type[F]) -> F:
        return next(each for each in self._filters if isinstance(each, kind))

    def admit(self, exchange: Exchange, serve: Step) -> None:
        """Run the filters' `admit`, and then `serve`. A repeat has been admitted already."""
        request, call = exchange.request, exchange.record
        call.tool = policy.tool_of(request.method, request.params)
        if earlier := self._repeats.take(exchange):
            exchange.record, earlier.exchange = earlier, exchange
            if earlier.stopped:
                raise earlier.stopped.copy()
            exchange.step(serve)
        else:
            call.exchange, call.caller = exchange, exchange.session.caller
            self._admit(self._admitting, serve, exchange)

    def _admit(self, steps: Sequence[Step], serve: Step, exchange: Exchange) -> None:
        for admit in steps:
            if wait := admit(exchange):
                rest = steps[steps.index(admit) :]
                exchange.step_after(wait, partial(self._admit, rest, serve))
                return
        exchange.step(serve)

    def needs_listing(self, exchange: Exchange, connection: Connection) -> bool:
        for needs_listing in self._needing_listing:  # noqa: SIM110 - `any` is slower.
            if needs_listing(exchange, connection):
                return True
        return False

    def before_send(self, exchange: Exchange, attempt: Attempt) -> Wait | None:
        for before_send in self._sending:
            if wait := before_send(exchange, attempt):
                return wait
        return None

    def judge_tool(self, tool: Tool) -> Verdict:
        for judge_tool in self._judging_tools:
            if (verdict := judge_tool(tool)) != "allowed":
                return verdict
        return "allowed"

    def rewrite_message(self, exchange: Exchange | None, method: str, params: Members) -> Members:
        for rewrite_message in self._rewriting_messages:
            params = rewrite_message(exchange, method, params)
        return params

    def screen(self, method: str, params: Members) -> Members | None:
        """Rewrite a message that belongs to no call. If a filter fails, return None to drop it."""
        try:
            return self.rewrite_message(None, method, params)
        except Exception as error:
            self.log_if_unexpected(error)
            return None

    def conclude(self, exchange: Exchange, ending: Reply | Exception | None) -> Reply | None:
        """Return the harness's answer for a reply or an error, and None for a cancellation."""
        call, request = exchange.record, exchange.request
        if isinstance(ending, Reply):
            call.outcome = outcome_of_reply(request.method, ending)
            needs_input = call.outcome == INPUT_REQUIRED
            reply = self._with_questions_rewritten(exchange, ending) if needs_input else ending
        else:
            if call.tool is None:
                call.tool = policy.attempted_tool(request.method, request.params)
            if ending is None:
                call.outcome = CANCELLED
                self._end(call)
                return None
            reply = self._own_answer(exchange, ending)
        for rewrite in self._rewriting_replies if call.outcome == OK else self._rewriting_failures:
            try:
                reply = rewrite(exchange, reply)
            except Exception as error:
                reply = self._own_answer(exchange, error)
        if call.outcome == INPUT_REQUIRED and self._repeats.expect(exchange, reply):
            return reply
        if self._end(call):
            return reply
        exchange.own_answer = True
        return INTERNAL_FAILURE

    def record_refusal(
        self, message: Request | Notification | None, error: RpcError, caller: Caller | None = None
    ) -> None:
        """Record a message that a face has refused. It is None if it could not be parsed."""
        if isinstance(message, Notification) and not message.is_request_without_id:
            return
        call = CallRecord(message.method if message else None, caller)
        if message:
            call.tool = policy.attempted_tool(message.method, message.params)
        call.outcome = outcome_of_error(error, sent=False)
        self._end(call)

    def abandon(self, session: object = None) -> None:
        """End the calls whose repeat will never come: those of one session, or else of all."""
        self._repeats.abandon(session)

    def log_if_unexpected(self, error: Exception) -> None:
        if not isinstance(error, RpcError):
            _log.error("a request failed", exc_info=error, extra={"server": self._server_name})

    def _with_questions_rewritten(self, exchange: Exchange, reply: Reply) -> Reply:
        try:
            rewrite = partial(self.rewrite_message, exchange)
            return Reply(conversions.with_questions_rewritten(reply.result, rewrite))
        except Exception as error:
            return self._own_answer(exchange, error)

    def _own_answer(self, exchange: Exchange, error: Exception) -> Reply:
        call = exchange.record
        exchange.own_answer, call.outcome = True, ERROR
        if isinstance(error, RpcError):
            try:
                reply = Reply.failure(error)
            except Exception as unencodable:
                error = unencodable
            else:
                call.outcome = outcome_of_error(error, sent=call.sent)
                call.why = error.cause if isinstance(error, _BY_RULE) else None
                return reply
        self.log_if_unexpected(error)
        return INTERNAL_FAILURE

    def _end(self, call: CallRecord) -> bool:
        """Call `ended` on every filter. Return False if any of them raised."""
        succeeded = True
        for ended in self._ending:
            try:
                ended(call)
            except Exception:
                _log.exception("a filter failed", extra={"server": self._server_name})
                succeeded, call.outcome = False, ERROR
        return succeeded
