"""Makes the transport that a definition asks for."""

from collections.abc import Callable, Mapping

from paddock_supervisor.base.buffers import Budget
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.process import Launcher
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.transports.base import Credentials, Transport
from paddock_supervisor.transports.stdio import StdioTransport


class FixedHeaders:
    """Credentials that no challenge can improve."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        # Space around a value means nothing in HTTP, and httpx refuses it.
        self._headers = {name: value.strip() for name, value in headers.items()}

    async def headers(self) -> Mapping[str, str]:
        return self._headers

    async def challenged(self, status: int, challenge: str, sent: Mapping[str, str]) -> bool:
        return False


class Transports:
    """Makes one server's transports. `oauth_credentials` is asked only if it uses OAuth."""

    def __init__(
        self,
        launcher: Launcher,
        budget: Budget,
        monitor: Monitor,
        oauth_credentials: Callable[[ServerRecord], Credentials],
    ) -> None:
        self._launcher = launcher
        self._budget = budget
        self._monitor = monitor
        self._oauth_credentials = oauth_credentials

    def new(self, record: ServerRecord) -> Transport:
        spec = record.spec
        if spec.url is None:
            return StdioTransport(record, self._launcher, self._budget, self._monitor)

        # Only a daemon that has a remote server pays for importing httpx.
        from paddock_supervisor.transports.http import HttpTransport
        from paddock_supervisor.transports.sse import SseTransport

        credentials: Credentials = (
            self._oauth_credentials(record)
            if spec.authentication == "oauth"
            else FixedHeaders(record.material.headers or {})
        )
        kind = HttpTransport if spec.transport == "http" else SseTransport
        return kind(spec.url, credentials, self._budget)
