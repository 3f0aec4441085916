"""The blocking client."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any, Self, TypeVar

import httpx

from paddock_agent.client.address import CommandAddress
from paddock_agent.client.errors import PaddockError
from paddock_agent.client.methods import ApiMethods
from paddock_agent.client.retries import OnLost, Renewal, Retries
from paddock_agent.client.tunnel import CommandTransport
from paddock_agent.client.wire import ApiCall, FeedReader, failure, transport_errors
from paddock_protocol.lifecycle import DEFAULT_LEASE_SECONDS, Run
from paddock_protocol.operations import GET_EVENTS, GET_LOGS
from paddock_protocol.status import Event, EventQuery, FeedQuery, LogLine

R = TypeVar("R")


class Client(ApiMethods):
    """Paddock's control API. Threads may share one client."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def follow_events(
        self, *, after: int = 0, limit: int | None = None, **filters: Any
    ) -> contextlib.AbstractContextManager[Iterator[Event]]:
        """The events so far, and then each new one, for the length of a `with` block."""
        return self._follow(
            ApiCall(GET_EVENTS, query=EventQuery(after, limit, follow=True, **filters))
        )

    def follow_logs(
        self, server_id: str, *, after: int = 0, limit: int | None = None
    ) -> contextlib.AbstractContextManager[Iterator[LogLine]]:
        """A server's log so far, and then each new line, for the length of a `with` block."""
        return self._follow(
            ApiCall(GET_LOGS, server_id, query=FeedQuery(after, limit, follow=True))
        )

    @contextlib.contextmanager
    def hold_run(
        self,
        ttl_seconds: int = DEFAULT_LEASE_SECONDS,
        *,
        on_lost: OnLost | None = None,
        **options: Any,
    ) -> Iterator[Run]:
        """Hold a Run, renewed from a thread. If it is lost meanwhile, leaving the block raises."""
        run = self.start_run(ttl_seconds, **options)
        try:
            with self._renewing(run, Renewal(ttl_seconds, on_lost)):
                yield run
        except BaseException:
            with contextlib.suppress(PaddockError):
                self.end_run(run.id)
            raise
        self.end_run(run.id)

    @contextlib.contextmanager
    def _renewing(self, run: Run, renewal: Renewal) -> Iterator[None]:
        done = threading.Event()

        def renew() -> None:
            while renewal.pause and not done.wait(renewal.pause):
                try:
                    self.renew_run(run.id)
                    renewal.succeeded()
                except PaddockError as error:
                    renewal.failed(error)

        thread = threading.Thread(target=renew, name="paddock-run", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _open(self, **options: Any) -> None:
        transport: httpx.HTTPTransport
        if isinstance(self._address, CommandAddress):
            transport = CommandTransport(self._address.argv)
        else:
            transport = httpx.HTTPTransport(**self._address.transport_options())
        self._http = httpx.Client(transport=transport, **options)

    def _respond(self, call: ApiCall[Any], *, stream: bool = False) -> httpx.Response:
        """The successful response to a call, which is sent again while its replies are lost."""
        request = call.request(self._http, self._address.identity(), keyed=self._retry_seconds > 0)
        retries = Retries(self._retry_seconds, self._address)
        while True:
            try:
                with transport_errors(self._address):
                    response = self._http.send(request, stream=stream)
                    if response.is_success:
                        return response
                    response.read()
                raise failure(response)
            except PaddockError as error:
                pause = retries.pause_after(error)
            time.sleep(pause)

    def _send(self, call: ApiCall[R]) -> R:
        return self._noted(call.result(self._respond(call)))

    @contextlib.contextmanager
    def _follow(self, call: ApiCall[list[R]]) -> Iterator[Iterator[R]]:
        response = self._respond(call, stream=True)

        def entries() -> Iterator[R]:
            reader = FeedReader(call.operation, response)
            with transport_errors(self._address):
                for chunk in response.iter_bytes():
                    yield from reader.feed(chunk)

        with contextlib.closing(response):
            yield entries()
