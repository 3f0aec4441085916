"""The two things that can be outstanding on a connection: our calls, and the server's questions."""

import hashlib
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Protocol

import trio
from msgspec import Raw, Struct

from paddock_protocol.eras import McpClient
from paddock_protocol.errors import METHOD_NOT_FOUND, Refusal, RpcError, Unavailable
from paddock_protocol.jsonrpc import Reply
from paddock_protocol.rawjson import Members
from paddock_supervisor.base.tasks import do_nothing

if TYPE_CHECKING:
    from paddock_supervisor.upstream.tasks import Task


class Recalled(Unavailable):
    """The call was taken back before the server had read it, and is to be judged and sent again."""


class Recipient(Protocol):
    """A session, as the owner of calls and tasks."""

    @property
    def stateless(self) -> bool:
        """Whether it was made for one modern HTTP request."""

    @property
    def closed(self) -> bool: ...

    def notify(self, method: str, params: Members) -> None:
        """Deliver a notification that is for this session alone, outside any call."""

    def ask(self, question: "Question") -> None:
        """Deliver a question that is for this session, outside any call."""


class CallListener(Protocol):
    """Receives the notifications that belong to a call."""

    @property
    def session(self) -> Recipient | None:
        """The session on whose behalf the call is made; None for the daemon's own."""

    def notify(self, method: str, params: Members) -> None: ...


class Question:
    """A request from a legacy server: sampling, elicitation or roots."""

    def __init__(self, method: str, params: Members, answer: Callable[[Reply], None]) -> None:
        self.method = method
        self.params = params
        self.on_withdrawal: Callable[[], None] = do_nothing
        self._answer: Callable[[Reply], None] | None = answer

    @property
    def is_open(self) -> bool:
        return self._answer is not None

    def answer(self, reply: Reply) -> None:
        """Only the first answer counts."""
        answer, self._answer = self._answer, None
        if answer:
            answer(reply)

    def withdraw(self) -> None:
        """Close the question, because the server no longer wants an answer."""
        self._answer = None
        self.on_withdrawal()

    def suits(self, client: McpClient, *, roots: bool) -> bool:
        """Return whether this harness may be asked the question, and refuse it otherwise."""
        if not self.is_open:
            return False
        if self.method == "roots/list" and not roots:
            self.refuse("a shared server is offered no roots")
        elif not client.can_answer(self.method, self.params):
            self.refuse("the harness does not support this")
        else:
            return True
        return False

    def refuse(self, reason: str) -> None:
        self.answer(Reply.failure(RpcError(METHOD_NOT_FOUND, f"{self.method}: {reason}")))


class Call(Struct, eq=False):
    """One request to the server, under an id of our own.

    One waiter at a time sets `on_change`. `on_unsent` is called before a failure if it is certain
    that the server has not acted on the request, and never will.
    """

    id: int
    method: str
    caller: CallListener | None
    session: Recipient | None
    progress_token: Raw | None
    _cancel: Callable[["Call"], None]
    outcome: Reply | Refusal | None = None
    questions: list[Question] = []
    awaited_answers: Collection[Question] = ()
    open_questions: int = 0
    on_change: Callable[[], None] = do_nothing
    on_unsent: Callable[[], None] = do_nothing
    task: "Task | None" = None
    """The task that the server's reply has turned this call into, unless that has ended too."""
    task_id: str | None = None
    """The task that a `tasks/...` request is about."""
    active_at: float = 0.0
    """When the server last reported progress on it, or last had a question about it settled."""
    table: "PendingCalls | None" = None

    @property
    def parked(self) -> bool:
        """Whether the server waits for answers that a modern harness has gone to get."""
        return any(question.is_open for question in self.awaited_answers)

    @property
    def is_subscription(self) -> bool:
        """Whether it is one of the daemon's standing subscriptions."""
        return self.caller is not None and self.session is None

    def hand_to(self, caller: CallListener) -> None:
        """Change the caller, since a parked call's answers may come from another session."""
        table = self.table
        if table is not None:
            table.remove(self.id)
        self.caller, self.session = caller, caller.session
        if table is not None:
            table.add(self)

    def settle(self, outcome: Reply | Refusal) -> None:
        self.outcome = outcome
        self.on_unsent = do_nothing  # It refers to this call, and a cycle would keep the payload.
        self.on_change()

    def put(self, question: Question) -> None:
        self.questions.append(question)
        self.on_change()

    async def result(self) -> Reply:
        """Wait for the reply to a request of the daemon's own, and refuse any questions."""
        try:
            while self.outcome is None:
                changed = trio.Event()
                self.on_change = changed.set
                self.refuse_questions()
                await changed.wait()
        finally:
            self.cancel()
        if isinstance(self.outcome, Refusal):
            raise self.outcome.copy()
        return self.outcome

    def take_questions(self) -> list[Question]:
        questions, self.questions = self.questions, []
        return questions

    def refuse_questions(self) -> None:
        for question in self.take_questions():
            question.refuse("no harness is there to answer")

    def cancel(self) -> None:
        """Cancel the call at the server, unless it has already ended."""
        if self.questions:
            self.refuse_questions()
        if self.outcome is None:
            self._cancel(self)
            self.on_unsent = do_nothing


class PendingCalls(dict[int, Call]):
    """The calls in flight, to be changed only by `add` and `remove`.

    They are also indexed by session, so that a message that names no call needs no search.
    """

    __slots__ = ("by_session", "of_the_daemon")

    def __init__(self) -> None:
        super().__init__()
        self.by_session: dict[Recipient, dict[int, Call]] = {}
        self.of_the_daemon: dict[int, Call] = {}

    def add(self, call: Call) -> None:
        session = call.session
        group = self.by_session.setdefault(session, {}) if session else self.of_the_daemon
        self[call.id] = group[call.id] = call
        call.table = self

    def remove(self, call_id: int) -> Call:
        call = self.pop(call_id)
        call.table = None
        if not (session := call.session):
            del self.of_the_daemon[call_id]
        elif len(group := self.by_session[session]) > 1:
            del group[call_id]
        else:
            del self.by_session[session]
        return call


def our_id(given: Raw | None) -> int:
    """Our ids count from 1, and some servers give them back as strings. 0 for any other."""
    try:
        return int(bytes(given).strip(b'"').removesuffix(b".0")) if given else 0
    except ValueError:
        return 0


def fingerprint(name: str) -> bytes:
    """A short key for an id that a server chose, which could be too long to keep."""
    return hashlib.sha256(name.encode()).digest()
