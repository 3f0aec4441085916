"""What OAuth needs from the Environment."""

from collections.abc import Awaitable, Callable
from typing import Protocol

from paddock_supervisor.state.oauth import OAuthCredentials
from paddock_supervisor.state.records import ServerRecord


class Vault(Protocol):
    """One server's stored credentials, across its revisions."""

    @property
    def record(self) -> ServerRecord:
        """The server as it stands now."""

    async def amend_oauth(self, amend: Callable[[ServerRecord], OAuthCredentials | None]) -> bool:
        """Store what `amend` makes of the current record, with no new revision, also in a Run.

        `amend` runs while no other change can; None from it stores nothing. False if nothing
        was stored, as for a deleted server. Raises `storage_failed`.
        """

    def start_soon(self, job: Callable[[], Awaitable[None]]) -> None:
        """Run `job` apart from every revision. It is cancelled at stop, while the store is open."""

    def conceal(self, *values: str) -> None:
        """Redact short-lived secrets that are not stored, such as a code or a verifier."""

    def report(self, event_type: str, message: str) -> None:
        """Add an event about this server to the audit trail."""
