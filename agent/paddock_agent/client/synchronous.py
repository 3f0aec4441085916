"""The blocking client."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self, TypeVar

from paddock_agent.client.address import SocketAddress
from paddock_agent.client.control_socket import SocketSender
from paddock_agent.client.errors import PaddockError
from paddock_agent.client.methods import ApiMethods
from paddock_agent.client.retries import OnLost, Renewal, Retries
from paddock_agent.client.wire import ApiCall, ApiRequest, FeedReader, failure
from paddock_protocol.lifecycle import DEFAULT_LEASE_SECONDS, Run
from paddock_protocol.operations import GET_EVENTS, GET_LOGS
from paddock_protocol.status import Event, EventQuery, FeedQuery, LogLine

if TYPE_CHECKING:
    from paddock_agent.client.httpx_senders import HttpxSender

R = TypeVar("R")


class Client(ApiMethods):
    """Paddock's control API. Threads may share one client."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._sender.close()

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

    def _open(self, timeout: float | None) -> None:
        self._sender: SocketSender | HttpxSender
        if isinstance(self._address, SocketAddress):
            self._sender = SocketSender(self._address, timeout)
        else:
            from paddock_agent.client import httpx_senders

            self._sender = httpx_senders.HttpxSender(self._address, timeout)

    def _retrying(self, call: ApiCall[Any], attempt: Callable[[ApiRequest], R]) -> R:
        """Makes attempts with the same request while their replies are lost."""
        request = call.request(self._address.identity(), keyed=self._retry_seconds > 0)
        retries = Retries(self._retry_seconds, self._address)
        while True:
            try:
                return attempt(request)
            except PaddockError as error:
                pause = retries.pause_after(error)
            time.sleep(pause)

    def _send(self, call: ApiCall[R]) -> R:
        def attempt(request: ApiRequest) -> R:
            with self._sender.send(request) as (head, body):
                return call.result(head, b"".join(body))

        return self._noted(self._retrying(call, attempt))

    @contextlib.contextmanager
    def _follow(self, call: ApiCall[list[R]]) -> Iterator[Iterator[R]]:
        def attempt(request: ApiRequest) -> Iterator[R]:
            reply.close()
            head, body = reply.enter_context(self._sender.send(request))
            if not head.is_success:
                raise failure(head, b"".join(body))
            reader = FeedReader(call.operation, head)
            return (entry for chunk in body for entry in reader.feed(chunk))

        with contextlib.ExitStack() as reply:
            yield self._retrying(call, attempt)
