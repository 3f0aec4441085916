"""The client for asyncio and trio."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any, Final, Self, TypeVar

import anyio
import httpx

from paddock_agent.client.address import CommandAddress
from paddock_agent.client.errors import PaddockError, ungrouped
from paddock_agent.client.methods import ApiMethods
from paddock_agent.client.retries import OnLost, Renewal, Retries
from paddock_agent.client.tunnel import AsyncCommandTransport
from paddock_agent.client.wire import ApiCall, FeedReader, failure, transport_errors
from paddock_protocol.lifecycle import DEFAULT_LEASE_SECONDS, Run
from paddock_protocol.operations import GET_EVENTS, GET_LOGS
from paddock_protocol.status import Event, EventQuery, FeedQuery, LogLine

R = TypeVar("R")

_RELEASE_SECONDS: Final = 10


class AsyncClient(ApiMethods):
    """Paddock's control API, under asyncio or trio. Tasks may share one client."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._http.aclose()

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

    def _open(self, **options: Any) -> None:
        transport: httpx.AsyncHTTPTransport
        if isinstance(self._address, CommandAddress):
            transport = AsyncCommandTransport(self._address.argv)
        else:
            transport = httpx.AsyncHTTPTransport(**self._address.transport_options())
        self._http = httpx.AsyncClient(transport=transport, **options)

    async def _respond(self, call: ApiCall[Any], *, stream: bool = False) -> httpx.Response:
        """The successful response to a call, which is sent again while its replies are lost."""
        identity = await anyio.to_thread.run_sync(self._address.identity, abandon_on_cancel=True)
        request = call.request(self._http, identity, keyed=self._retry_seconds > 0)
        retries = Retries(self._retry_seconds, self._address)
        while True:
            try:
                with transport_errors(self._address):
                    response = await self._http.send(request, stream=stream)
                    if response.is_success:
                        return response
                    await response.aread()
                raise failure(response)
            except PaddockError as error:
                pause = retries.pause_after(error)
            await anyio.sleep(pause)

    async def _send(self, call: ApiCall[R]) -> R:
        return self._noted(call.result(await self._respond(call)))

    @contextlib.asynccontextmanager
    async def _follow(self, call: ApiCall[list[R]]) -> AsyncIterator[AsyncIterator[R]]:
        response = await self._respond(call, stream=True)

        async def entries() -> AsyncIterator[R]:
            reader = FeedReader(call.operation, response)
            with transport_errors(self._address):
                async for chunk in response.aiter_bytes():
                    for entry in reader.feed(chunk):
                        yield entry

        feed = entries()
        try:
            yield feed
        finally:
            # Closing would leave httpx's nested generators to the collector, and trio warns of
            # that. A cancellation unwinds them all.
            with anyio.CancelScope() as scope, contextlib.suppress(PaddockError):
                scope.cancel()
                async for _ in feed:
                    pass
            await response.aclose()
