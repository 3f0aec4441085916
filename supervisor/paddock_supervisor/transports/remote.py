"""What the two remote transports share: each message is a POST, in a task of its own."""

import contextlib
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Final

import httpx
import trio

from paddock_protocol import limits
from paddock_protocol.errors import Refusal, Unavailable
from paddock_supervisor.base.budget import Budget, no_room
from paddock_supervisor.transports.base import (
    Outgoing,
    Receiver,
    Rejected,
    SessionExpired,
)
from paddock_supervisor.transports.endpoint import Body, Endpoint

LINGER_SECONDS: Final = 1

# "Notice" stands for a notification or a response, for which only an HTTP status comes back.
_NOTICES_AT_ONCE: Final = 32
_NOTICE_SECONDS: Final = 30

# One request that stalls, as on a connection that does not open, holds the next back for this long.
_TURN_SECONDS: Final = 2

Post = Callable[[Outgoing, Body], Awaitable[None]]


class _RequestBody(Body):
    """A body that is written only after the earlier ones of its sender. `scope` cancels its POST.

    Each request has its own task and TCP connection, and trio runs tasks in a random order. Without
    this, half of the calls that a harness sends together would reach the server swapped.
    """

    def __init__(self, message: Outgoing, unwritten: dict[object, deque[trio.Event]]) -> None:
        super().__init__(message.data)
        self.scope = trio.CancelScope()
        self._sender, self._unwritten, self._turn = message.sender or self, unwritten, trio.Event()
        (turns := unwritten.setdefault(self._sender, deque())).append(self._turn)
        turns[0].set()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if not self._turn.is_set():
            with trio.move_on_after(_TURN_SECONDS):
                await self._turn.wait()
        self.may_be_acted_on = True
        yield self.data
        self.leave_queue()

    def leave_queue(self) -> None:
        if self._turn in (turns := self._unwritten.get(self._sender, deque())):
            turns.remove(self._turn)
            if turns:
                turns[0].set()
            else:
                del self._unwritten[self._sender]


class RemoteTransport:
    process = None
    takes_at_once = False
    _receiver: Receiver

    def __init__(self, endpoint: Endpoint, budget: Budget) -> None:
        self._endpoint = endpoint
        self.budget = budget
        self._nursery: trio.Nursery | None = None
        self._requests: dict[int, _RequestBody] = {}
        self._unwritten: dict[object, deque[trio.Event]] = {}
        self._notices = 0
        self._notice_slots = trio.CapacityLimiter(_NOTICES_AT_ONCE)
        self._notices_done = trio.lowlevel.ParkingLot()
        self._handshake_failure: Refusal | None = None

    def start_deadline(self, began: float, timeout: float) -> float:
        return began + timeout

    def explain(self, failure: Refusal) -> Refusal:
        return failure

    async def wait_for_room(self) -> None:
        """No request queues behind another here."""

    async def finish_handshake(self) -> None:
        await self._deliver_notices()
        if self._handshake_failure and not isinstance(self._handshake_failure, Rejected):
            raise self._handshake_failure.copy()

    async def shut_down(self) -> None:
        await self._deliver_notices()

    def abandon(self, request_id: int) -> bool:
        if (body := self._requests.get(request_id)) is None:
            return False
        body.scope.cancel()
        return not body.may_be_acted_on

    def take_back(self, request_ids: Sequence[int]) -> Sequence[int]:
        unsent = {each for each, body in self._requests.items() if not body.may_be_acted_on}
        return [each for each in request_ids if each in unsent and self.abandon(each)]

    def halt(self, *, at_once: bool) -> None:
        """A remote server can only be asked to stop, which the cancellations do."""

    @contextlib.asynccontextmanager
    async def _running(self, receiver: Receiver) -> AsyncIterator[trio.Nursery]:
        self._receiver = receiver
        async with self._endpoint.client, trio.open_nursery() as nursery:
            self._nursery = nursery
            try:
                yield nursery
            finally:
                self._nursery = None

    def _start(self, post: Post, message: Outgoing) -> None:
        if self._nursery is None:
            raise Unavailable(f"cannot reach {self._endpoint.origin}: the connection has ended")
        crowded = message.request_id is None and self._notices >= 2 * limits.CALLS_IN_FLIGHT
        if crowded or not self.budget.take(len(message.data)):
            raise no_room("a message to the server")
        if message.request_id is None:
            self._notices += 1
            self._nursery.start_soon(self._post_notice, post, message)
        else:
            body = self._requests[message.request_id] = _RequestBody(message, self._unwritten)
            self._nursery.start_soon(self._post_request, post, message, message.request_id, body)

    async def _post_request(
        self, post: Post, message: Outgoing, request_id: int, body: _RequestBody
    ) -> None:
        try:
            with body.scope:
                await post(message, body)
        except Refusal as failure:
            unsent = isinstance(failure, SessionExpired) or not body.may_be_acted_on
            self._receiver.fail(request_id, failure.copy(), unsent=unsent)
        finally:
            body.leave_queue()
            self.budget.release(len(message.data))
            self._requests.pop(request_id, None)

    async def _post_notice(self, post: Post, message: Outgoing) -> None:
        failure: Refusal | None = None
        try:
            async with self._notice_slots:
                with trio.move_on_after(_NOTICE_SECONDS):
                    await post(message, Body(message.data))
        except Refusal as error:
            failure = error.copy()
        finally:
            self.budget.release(len(message.data))
            self._notices -= 1
            if message.method == "notifications/initialized":
                self._handshake_failure = failure
            if not self._notices:
                self._notices_done.unpark_all()

    async def _discard(self, response: httpx.Response) -> None:
        """Read a body that is not needed, so that its TCP connection can be used again."""
        with trio.move_on_after(LINGER_SECONDS), contextlib.suppress(httpx.HTTPError):
            async for _ in response.aiter_raw():
                pass

    async def _deliver_notices(self) -> None:
        while self._notices:
            await self._notices_done.park()
