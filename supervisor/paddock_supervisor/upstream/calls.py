"""The two things that can be outstanding on a connection: our calls, and the server's questions."""

from collections.abc import Callable
from typing import Protocol

import trio
from msgspec import Raw

from paddock_protocol.eras import Client
from paddock_protocol.errors import METHOD_NOT_FOUND, Refusal, RpcError
from paddock_protocol.jsonrpc import Reply
from paddock_protocol.rawjson import Members
from paddock_supervisor.base.tasks import do_nothing


class Caller(Protocol):
    """Whoever gets the notifications that belong to a call."""

    @property
    def session(self) -> object | None:
        """The session on whose behalf the call is made; None for the daemon's own."""

    def notify(self, method: str, params: Members) -> None: ...

    def hear_log(self, params: Members) -> None:
        """Take a log message that may or may not be about this call."""


class Question:
    """A request from a legacy server: sampling, elicitation or roots."""

    def __init__(self, method: str, params: Members, answer: Callable[[Reply], None]) -> None:
        self.method = method
        self.params = params
        self.on_withdrawal: Callable[[], None] = do_nothing
        self._answer: Callable[[Reply], None] | None = answer

    def answer(self, reply: Reply) -> None:
        """Only the first answer counts."""
        answer, self._answer = self._answer, None
        if answer:
            answer(reply)

    def suits(self, client: Client, *, roots: bool) -> bool:
        """Whether it may be put to this harness. If not, it is refused."""
        if self.method == "roots/list" and not roots:
            self.refuse("a shared server is offered no roots")
        elif not client.can_answer(self.method, self.params):
            self.refuse("the harness does not support this")
        else:
            return True
        return False

    def refuse(self, reason: str) -> None:
        self.answer(Reply.failure(RpcError(METHOD_NOT_FOUND, f"{self.method}: {reason}")))


class Call:
    """One request to the server, under an id of our own. One waiter at a time sets `on_change`."""

    def __init__(
        self,
        call_id: int,
        caller: Caller | None,
        progress_token: Raw | None,
        cancel: Callable[["Call"], None],
    ) -> None:
        self.id = call_id
        self.caller = caller
        self.progress_token = progress_token
        self.outcome: Reply | Refusal | None = None
        self.questions: list[Question] = []
        self.parked = False
        self.on_change: Callable[[], None] = do_nothing
        self._cancel = cancel

    @property
    def session(self) -> object | None:
        return self.caller and self.caller.session

    @property
    def is_subscription(self) -> bool:
        """Whether it is one of the daemon's standing subscriptions."""
        return self.caller is not None and self.caller.session is None

    def settle(self, outcome: Reply | Refusal) -> None:
        self.outcome = outcome
        self.on_change()

    def put(self, question: Question) -> None:
        self.questions.append(question)
        self.on_change()

    async def wait(self) -> Reply | None:
        """The reply, or None as soon as there are `questions`."""
        while self.outcome is None and not self.questions:
            changed = trio.Event()
            self.on_change = changed.set
            await changed.wait()
        if self.questions:
            return None
        if isinstance(self.outcome, Refusal):
            raise self.outcome.anew()
        return self.outcome

    async def result(self) -> Reply:
        """The reply, for a caller that has nobody to put questions to."""
        try:
            while (reply := await self.wait()) is None:
                self.refuse_questions()
            return reply
        finally:
            self.cancel()

    def take_questions(self) -> list[Question]:
        questions, self.questions = self.questions, []
        return questions

    def refuse_questions(self) -> None:
        for question in self.take_questions():
            question.refuse("no harness is there to answer")

    def cancel(self) -> None:
        """Tell the server that the answer is no longer wanted, if it has not come."""
        if self.questions:
            self.refuse_questions()
        if self.outcome is None:
            self._cancel(self)
