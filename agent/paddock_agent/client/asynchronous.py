"""The client for asyncio and trio."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any, Final, Self, TypeVar

import anyio

from paddock_agent.client.address import SocketAddress
from paddock_agent.client.async_socket import AsyncSocketSender
from paddock_agent.client.errors import PaddockError, ungrouped
from paddock_agent.client.methods import ApiMethods
from paddock_agent.client.retries import OnLost, Renewal, Retries
from paddock_agent.client.wire import ApiCall, ApiRequest, FeedReader, failure
from paddock_protocol.lifecycle import DEFAULT_LEASE_SECONDS, Run
from paddock_protocol.operations import GET_EVENTS, GET_LOGS
from paddock_protocol.status import Event, EventQuery, FeedQuery, LogLine

if TYPE_CHECKING:
    from paddock_agent.client.httpx_senders import AsyncHttpxSender

R = TypeVar("R")

_RELEASE_SECONDS: Final = 10


class AsyncClient(ApiMethods):
    """Paddock's control API, under asyncio or trio. Tasks may share one client."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._sender.aclose()

    def follow_events(
        self, *, after: int = 0, limit: int | None = None, **filters: Any
    ) -> contextlib.AbstractAsyncContextManager[AsyncIterator[Event]]:
        """The events so far, and then each new one, for the length of an `async with` block."""
        return self._follow(
            ApiCall(GET_EVENTS, query=EventQuery(after, limit, follow=True, **filters))
        )

    def follow_logs(
        self, server_id: str, *, after: int = 0, limit: int | None = None
    ) -> contextlib.AbstractAsyncContextManager[AsyncIterator[LogLine]]:
        """A server's log so far, then each new line, for the length of an `async with` block."""
        return self._follow(
            ApiCall(GET_LOGS, server_id, query=FeedQuery(after, limit, follow=True))
        )

    @contextlib.asynccontextmanager
    async def hold_run(
        self,
        ttl_seconds: int = DEFAULT_LEASE_SECONDS,
        *,
        on_lost: OnLost | None = None,
        **options: Any,
    ) -> AsyncIterator[Run]:
        """Hold a Run, renewed from a task. If it is lost meanwhile, leaving the block raises."""
        run = await self.start_run(ttl_seconds, **options)
        try:
            with ungrouped():
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._renew, run, Renewal(ttl_seconds, on_lost))
                    yield run
                    tasks.cancel_scope.cancel()
            await self.end_run(run.id)
        except BaseException:
            with (
                anyio.move_on_after(_RELEASE_SECONDS, shield=True),
                contextlib.suppress(PaddockError),
            ):
                await self.end_run(run.id)
            raise

    async def _renew(self, run: Run, renewal: Renewal) -> None:
        while renewal.pause:
            await anyio.sleep(renewal.pause)
            try:
                await self.renew_run(run.id)
                renewal.succeeded()
            except PaddockError as error:
                renewal.failed(error)

    def _open(self, timeout: float | None) -> None:
        self._sender: AsyncSocketSender | AsyncHttpxSender
        if isinstance(self._address, SocketAddress):
            self._sender = AsyncSocketSender(self._address, timeout)
        else:
            from paddock_agent.client import httpx_senders

            self._sender = httpx_senders.AsyncHttpxSender(self._address, timeout)

    async def _retrying(
        self, call: ApiCall[Any], attempt: Callable[[ApiRequest], Awaitable[R]]
    ) -> R:
        """Makes attempts with the same request while their replies are lost."""
        identity = await anyio.to_thread.run_sync(self._address.identity, abandon_on_cancel=True)
        request = call.request(identity, keyed=self._retry_seconds > 0)
        retries = Retries(self._retry_seconds, self._address)
        while True:
            try:
                return await attempt(request)
            except PaddockError as error:
                pause = retries.pause_after(error)
            await anyio.sleep(pause)

    async def _send(self, call: ApiCall[R]) -> R:
        async def attempt(request: ApiRequest) -> R:
            async with self._sender.send(request) as (head, body):
                return call.result(head, b"".join([chunk async for chunk in body]))

        return self._noted(await self._retrying(call, attempt))

    @contextlib.asynccontextmanager
    async def _follow(self, call: ApiCall[list[R]]) -> AsyncIterator[AsyncIterator[R]]:
        async def attempt(request: ApiRequest) -> AsyncIterator[R]:
            await reply.aclose()
            head, body = await reply.enter_async_context(self._sender.send(request))
            if not head.is_success:
                raise failure(head, b"".join([chunk async for chunk in body]))
            reader = FeedReader(call.operation, head)
            return (entry async for chunk in body for entry in reader.feed(chunk))

        async with contextlib.AsyncExitStack() as reply:
            feed = await self._retrying(call, attempt)
            try:
                yield feed
            finally:
                # Closing would leave httpx's nested generators to the collector, and trio warns of
                # that. A cancellation unwinds them all.
                with anyio.CancelScope() as scope, contextlib.suppress(PaddockError):
                    scope.cancel()
                    async for _ in feed:
                        pass
