"""Makes the transport that a definition asks for."""

from collections.abc import Callable, Mapping
from typing import Final

from paddock_protocol.remedies import Remedy
from paddock_supervisor.base.budget import Budget
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.packages.server_package import ServerPackage
from paddock_supervisor.process import Launcher
from paddock_supervisor.process.network import Network
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.state.stored import StoredServer
from paddock_supervisor.transports.base import Credentials, Transport
from paddock_supervisor.transports.stdio import StdioTransport

_TO_AUTHORIZE: Final = {"none": "add_credentials", "headers": "renew_credentials", "oauth": "login"}


class ServerCredentials:
    """A server's secret headers, and its OAuth token if it has one. Both are read at each use."""

    def __init__(self, current: Callable[[], ServerRecord], oauth: Credentials | None) -> None:
        self._current = current
        self._oauth = oauth

    async def headers(self) -> Mapping[str, str]:
        token = await self._oauth.headers() if self._oauth else {}
        return {**self._stored_headers(), **token}

    async def challenged(self, status: int, challenge: str, sent: Mapping[str, str]) -> bool:
        token = {name: value for name, value in sent.items() if self._is_for_token(name)}
        # They were rotated while the request was on its way.
        if status == 401 and {**self._stored_headers(), **token} != sent:
            return True
        return self._oauth is not None and await self._oauth.challenged(status, challenge, token)

    def _stored_headers(self) -> dict[str, str]:
        stored = self._current().material.headers or {}
        # Space around a value means nothing in HTTP, and httpx refuses it.
        return {
            name: value.strip() for name, value in stored.items() if not self._is_for_token(name)
        }

    def _is_for_token(self, header: str) -> bool:
        return self._oauth is not None and header.lower() == "authorization"


class Transports:
    """Makes one server's transports. `oauth_credentials` is asked only if it uses OAuth."""

    def __init__(
        self,
        stored: StoredServer,
        launcher: Launcher,
        budget: Budget,
        monitor: Monitor,
        package: ServerPackage,
        oauth_credentials: Callable[[ServerRecord], Credentials],
        confine: Callable[[ServerRecord], tuple[ServerRecord, Network]],
    ) -> None:
        """`confine` gives the record to start a process from, and that process's way out."""
        self._stored = stored
        self._launcher = launcher
        self._budget = budget
        self._monitor = monitor
        self._package = package
        self._oauth_credentials = oauth_credentials
        self._confine = confine

    def new(self, record: ServerRecord) -> Transport:
        def current() -> ServerRecord:
            """The latest record of this revision. A later one's keys may be for another URL."""
            nonlocal record
            if self._stored.record.revision == record.revision:
                record = self._stored.record
            return record

        spec = record.spec
        if spec.url is None:
            limited = self._stored.under_baseline(record)
            has_proxy = limited.confinement.has_proxy
            started, network = self._confine(limited) if has_proxy else (limited, None)
            return StdioTransport(
                started, self._launcher, self._budget, self._monitor, self._package, network
            )

        # Only a daemon that has a remote server pays for importing httpx.
        from paddock_supervisor.transports.endpoint import Endpoint
        from paddock_supervisor.transports.http import HttpTransport
        from paddock_supervisor.transports.sse import SseTransport

        oauth = self._oauth_credentials(record) if spec.authentication == "oauth" else None
        credentials = ServerCredentials(current, oauth)
        kind = HttpTransport if spec.transport == "http" else SseTransport
        authorize = Remedy(_TO_AUTHORIZE[spec.authentication], spec.name)
        return kind(Endpoint(record.filled_url(), credentials, authorize), self._budget)
