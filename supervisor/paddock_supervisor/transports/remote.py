"""What the two remote transports share: each message is a POST, in a task of its own."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Final

import httpx
import trio

from paddock_protocol import limits
from paddock_protocol.errors import Refusal, Unavailable
from paddock_supervisor.base.buffers import Budget, no_room
from paddock_supervisor.transports.base import Credentials, Outgoing, Receiver, Rejected
from paddock_supervisor.transports.endpoint import Endpoint

LINGER_SECONDS: Final = 1

# A notice is a notification or a response: nothing comes back for it but the HTTP status.
_NOTICES_AT_ONCE: Final = 32
_NOTICE_SECONDS: Final = 30

Post = Callable[[Outgoing], Awaitable[None]]


class RemoteTransport:
    process = None
    takes_at_once = False
    _receiver: Receiver

    def __init__(self, url: str, credentials: Credentials, budget: Budget) -> None:
        self._endpoint = Endpoint(url, credentials)
        self._budget = budget
        self._nursery: trio.Nursery | None = None
        self._requests: dict[int, trio.CancelScope] = {}
        self._notices = 0
        self._notice_slots = trio.CapacityLimiter(_NOTICES_AT_ONCE)
        self._notices_done = trio.lowlevel.ParkingLot()
        self._handshake_failure: Refusal | None = None

    def last_words(self) -> str:
        return ""

    async def wait_for_room(self) -> None:
        """No request queues behind another here."""

    def abandon(self, request_id: int) -> None:
        if scope := self._requests.get(request_id):
            scope.cancel()

    def withdraw_requests(self) -> None:
        for scope in self._requests.values():
            scope.cancel()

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
        if crowded or not self._budget.take(len(message.data)):
            raise no_room("a message to the server")
        if message.request_id is None:
            self._notices += 1
            self._nursery.start_soon(self._carry_notice, post, message)
        else:
            scope = self._requests[message.request_id] = trio.CancelScope()
            self._nursery.start_soon(self._carry_request, post, message, message.request_id, scope)

    async def _carry_request(
        self, post: Post, message: Outgoing, request_id: int, scope: trio.CancelScope
    ) -> None:
        try:
            with scope:
                await post(message)
        except Refusal as failure:
            self._receiver.fail(request_id, failure.anew())
        finally:
            self._budget.give(len(message.data))
            if self._requests.get(request_id) is scope:
                del self._requests[request_id]

    async def _carry_notice(self, post: Post, message: Outgoing) -> None:
        failure: Refusal | None = None
        try:
            async with self._notice_slots:
                with trio.move_on_after(_NOTICE_SECONDS):
                    await post(message)
        except Refusal as error:
            failure = error.anew()
        finally:
            self._budget.give(len(message.data))
            self._notices -= 1
            if message.method == "notifications/initialized":
                self._handshake_failure = failure
            if not self._notices:
                self._notices_done.unpark_all()

    async def _discard(self, response: httpx.Response) -> None:
        """Read a body of no interest, which leaves its TCP connection fit for reuse."""
        with trio.move_on_after(LINGER_SECONDS), contextlib.suppress(httpx.HTTPError):
            async for _ in response.aiter_raw():
                pass

    async def _deliver_notices(self) -> None:
        while self._notices:
            await self._notices_done.park()

    async def _finish_handshake(self) -> None:
        await self._deliver_notices()
        if self._handshake_failure and not isinstance(self._handshake_failure, Rejected):
            raise self._handshake_failure.anew()
