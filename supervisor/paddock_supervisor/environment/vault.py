"""One server's OAuth across its revisions."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from paddock_supervisor.base.tasks import StartSoon
from paddock_supervisor.environment.services import Services
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.state.oauth import OAuthCredentials
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.state.stored import StoredServer
from paddock_supervisor.transports.base import Credentials

if TYPE_CHECKING:
    from paddock_supervisor.oauth.authorizer import Authorizer


class ServerVault:
    """Implements OAuth's `Vault` for one server, and creates its `Authorizer` at first use."""

    def __init__(
        self, stored: StoredServer, monitor: Monitor, services: Services, start_soon: StartSoon
    ) -> None:
        self._stored = stored
        self._monitor = monitor
        self._redirect_uri = services.oauth_redirect_uri
        self._client_metadata_url = services.oauth_client_metadata_url
        self.start_soon = start_soon
        self.report = monitor.report
        self._authorizer: Authorizer | None = None

    @property
    def record(self) -> ServerRecord:
        return self._stored.record

    @property
    def authorizer(self) -> "Authorizer":
        if self._authorizer is None:
            # Only a daemon that has an OAuth server pays for this import.
            from paddock_supervisor.oauth.authorizer import Authorizer

            self._authorizer = Authorizer(
                self, redirect_uri=self._redirect_uri, client_metadata_url=self._client_metadata_url
            )
        return self._authorizer

    def oauth_credentials(self, record: ServerRecord) -> Credentials:
        return self.authorizer.credentials(record)

    async def amend_oauth(self, amend: Callable[[ServerRecord], OAuthCredentials | None]) -> bool:
        def amendment(record: ServerRecord) -> ServerRecord | None:
            oauth = amend(record)
            return None if oauth is None else replace(record, oauth=oauth)

        return await self._stored.amend(amendment)

    def conceal(self, *values: str) -> None:
        self._monitor.secrets.update(self.record, values)

    def cut_off(self) -> None:
        """After a fork, the parent's grant must not be used."""
        if self._authorizer:
            self._authorizer.cut_off()

    def forget(self) -> None:
        """Drop the secrets of a deleted server, to which a fenced session may still refer."""
        self._stored.record = self.record.without_credentials()
        self._authorizer = None
        self._monitor.secrets.forget()
