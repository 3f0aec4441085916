"""Supplies one server's access token to its transports, and keeps it fresh.

A provider that rotates refresh tokens revokes the whole grant when it sees one twice. So a grant
has one refresh at a time, which no caller can cancel, and whose outcome is stored before use.
"""

import logging
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Final, Protocol

import trio
from msgspec.structs import replace

from paddock_protocol.errors import AuthenticationRequired, ControlError, Refusal, Unavailable
from paddock_protocol.remedies import Remedy
from paddock_supervisor.base.tasks import Job
from paddock_supervisor.oauth import tokens
from paddock_supervisor.oauth.challenge import Challenge, ChallengeHistory
from paddock_supervisor.oauth.clients import without_client
from paddock_supervisor.oauth.failures import OAuthFailure, ProviderRefusal, quote_text
from paddock_supervisor.oauth.fetcher import Fetchers
from paddock_supervisor.state.oauth import Grant, OAuthCredentials
from paddock_supervisor.state.records import ServerRecord

_STOP_GRACE_SECONDS: Final = 4
_EARLY_RETRY_SECONDS: Final = 10

_log: Final = logging.getLogger(__name__)


class Vault(Protocol):
    """What OAuth needs from the Environment: one server's stored credentials."""

    @property
    def record(self) -> ServerRecord:
        """The server's current record."""

    async def amend_oauth(self, amend: Callable[[ServerRecord], OAuthCredentials | None]) -> bool:
        """Store what `amend` makes of the current record, with no new revision, also in a Run.

        No other change runs meanwhile. Returns False if nothing was stored, because `amend`
        returned None or the server is deleted. Raises `storage_failed`.
        """

    def start_soon(self, job: Job, /) -> None:
        """Run `job` apart from every revision. It is cancelled at stop, while the store is open."""

    def conceal(self, *values: str) -> None:
        """Redact short-lived secrets that are not stored, such as a code or a verifier."""

    def report(self, event_type: str, message: str, /) -> None:
        """Add an event about this server to the audit trail."""


async def amend_at(vault: Vault, revision: int, **parts: object) -> bool:
    """Store these parts of the credentials, unless the server has left that revision."""
    return await vault.amend_oauth(
        lambda record: replace(record.oauth, **parts) if record.revision == revision else None
    )


def _login_needed(record: ServerRecord, cause: str) -> AuthenticationRequired:
    name = record.spec.name
    return AuthenticationRequired(f"{name} needs authorization: {cause}", Remedy("login", name))


def client_refused(record: ServerRecord, refusal: ProviderRefusal) -> AuthenticationRequired:
    """The provider has refused a machine's login."""
    name = record.spec.name
    remedy = Remedy("edit_server", name, ("oauth",))
    if refusal.error == "invalid_client":
        remedy = Remedy("renew_credentials", name)
    return AuthenticationRequired(f"cannot log in to {name}: {refusal}", remedy)


def _grant_ended(record: ServerRecord, verdict: str) -> AuthenticationRequired:
    return _login_needed(record, f"its grant has expired or was revoked: {verdict}")


@dataclass
class _Attempt:
    """One refresh of `grant`. `unsaved` is the new grant, until the database has stored it."""

    grant: Grant
    started_at: float
    unsaved: Grant | None = None
    failure: Refusal | None = None
    done: trio.Event = field(default_factory=trio.Event)


class Refresher:
    def __init__(self, vault: Vault, fetchers: Fetchers, clock: Callable[[], float]) -> None:
        self._vault = vault
        self._fetchers = fetchers
        self._clock = clock
        self._latest: _Attempt | None = None

    async def keep_fresh(self, grant: Grant) -> None:
        """Refresh if it is time. No call waits or fails while the token is still valid."""
        now = self._clock()
        if not (grant.is_renewable and grant.refresh_at and grant.expires_at):
            return
        if now >= grant.expires_at:
            await self.refresh(grant)
        elif now >= grant.refresh_at:
            latest = self._latest_for(grant)
            if not latest or now >= latest.started_at + _EARLY_RETRY_SECONDS:
                self._attempt(grant)

    async def refresh(self, grant: Grant) -> None:
        """Wait until `grant` has been replaced. Raise the cause if the refresh fails."""
        attempt = self._attempt(grant)
        await attempt.done.wait()
        if attempt.failure and self._vault.record.oauth.grant == grant:
            raise attempt.failure.copy()

    def _latest_for(self, grant: Grant) -> _Attempt | None:
        return self._latest if self._latest and self._latest.grant == grant else None

    def _attempt(self, grant: Grant) -> _Attempt:
        latest = self._latest_for(grant)
        if latest and not latest.done.is_set():
            return latest
        self._latest = attempt = _Attempt(grant, self._clock(), latest.unsaved if latest else None)
        self._vault.start_soon(partial(self._run, attempt))
        return attempt

    async def _run(self, attempt: _Attempt) -> None:
        """At the daemon's stop, an exchange that has begun gets a little longer to be stored."""
        attempt.failure = self._unavailable("the daemon is stopping")
        shield = trio.CancelScope(shield=True)

        async def refresh_shielded() -> None:
            with shield:
                attempt.failure = await self._refresh(attempt)
            attempt.done.set()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(refresh_shielded)
            try:
                await attempt.done.wait()
            finally:
                shield.deadline = trio.current_time() + _STOP_GRACE_SECONDS

    async def _refresh(self, attempt: _Attempt) -> Refusal | None:
        old = attempt.grant
        try:
            try:
                attempt.unsaved = attempt.unsaved or await self._exchange(old)
            except ProviderRefusal as refusal:
                return await self._handle_refusal(old, refusal)
            if await self._store(old, attempt.unsaved):
                self._vault.report("oauth.refreshed", "the access token was refreshed")
        except (OAuthFailure, ControlError) as failure:
            return self._unavailable(failure.cause, failure.remedy)
        except Exception:
            _log.exception("a token refresh failed unexpectedly")
            return self._unavailable("an internal error, which the daemon's log has")
        attempt.unsaved = None
        return None

    async def _exchange(self, old: Grant) -> Grant:
        async with self._fetchers.open(self._vault.record) as fetcher:
            new = await tokens.refresh(fetcher, old, self._clock())
        self._vault.conceal(*old.secrets(), *new.secrets())
        return new

    async def _handle_refusal(self, old: Grant, refusal: ProviderRefusal) -> Refusal:
        """A grant ends only if it can never work again. A wrong client secret can be corrected."""
        record = self._vault.record
        if old.terms.is_machine:
            return client_refused(record, refusal)
        configured = record.spec.oauth and record.spec.oauth.client_id
        client_gone = refusal.error == "invalid_client" and not configured
        if client_gone or refusal.error == "invalid_grant":
            ended = replace(old, revoked=str(refusal))
            if await self._store(old, ended, client_gone=client_gone):
                self._vault.report("oauth.revoked", f"the grant has ended: {refusal}")
            return _grant_ended(record, str(refusal))
        if refusal.error == "invalid_client":
            name = record.spec.name
            cause = f"the token of {name} cannot be refreshed with its client secret: {refusal}"
            return AuthenticationRequired(cause, Remedy("supply_credentials", name))
        return _login_needed(record, f"its token cannot be refreshed: {refusal}")

    async def _store(self, old: Grant, new: Grant, *, client_gone: bool = False) -> bool:
        def amend(record: ServerRecord) -> OAuthCredentials | None:
            if record.oauth.grant != old:
                return None
            credentials = replace(record.oauth, grant=new)
            return without_client(credentials, old.terms.client) if client_gone else credentials

        return await self._vault.amend_oauth(amend)

    def _unavailable(self, cause: str, remedy: Remedy | None = None) -> Unavailable:
        name = self._vault.record.spec.name
        cause = f"cannot refresh the token of {name}: {cause}; the grant is kept"
        return Unavailable(cause, remedy)


class BearerCredentials:
    """The `Authorization` header for one revision's transports, and its renewal on a 401.

    Without a grant, requests are sent with no token, and a login can use the challenge they get.
    A machine does that at once, by `log_in`.
    """

    def __init__(
        self,
        record: ServerRecord,
        vault: Vault,
        refresher: Refresher,
        challenges: ChallengeHistory,
        log_in: Callable[[Challenge], Awaitable[None]] | None,
    ) -> None:
        self._log_in = log_in
        self._record = record
        self._vault = vault
        self._refresher = refresher
        self._challenges = challenges
        self._last_headers: Mapping[str, str] = {}

    async def headers(self) -> Mapping[str, str]:
        if grant := self._usable_grant():
            await self._refresher.keep_fresh(grant)
        # A superseded revision only ends its session, and must do that with its old token.
        if not self._superseded:
            self._last_headers = _headers(self._usable_grant())
        return self._last_headers

    async def challenged(self, status: int, challenge: str, sent: Mapping[str, str]) -> bool:
        if self._superseded:
            return False
        demand = Challenge.parse(challenge)
        if status == 401 or demand != Challenge():
            self._challenges.remember(self._vault.record, demand)
        grant = self._usable_grant()
        if self._log_in and (grant is None or not sent):
            await self._log_in(demand)
            return not self._superseded
        if grant is None:
            raise _login_needed(self._record, f"it answered HTTP {status}, and no grant is stored")
        if demand.error == "insufficient_scope":
            scopes = (
                f"the scope `{quote_text(' '.join(demand.scopes))}`" if demand.scopes else "a scope"
            )
            if not self._log_in:
                raise _login_needed(self._record, f"its grant lacks {scopes}")
            client, name = self._record.spec.oauth, self._record.spec.name
            # An operator's list of scopes is a limit, since nobody is asked to consent to more.
            if client and client.scopes is None:
                await self._log_in(demand)
            if sent == _headers(self._usable_grant()):
                remedy = Remedy("edit_server", name, ("oauth.scopes",))
                raise AuthenticationRequired(f"the client of {name} lacks {scopes}", remedy)
            return not self._superseded
        if status != 401:
            return False
        if sent == _headers(grant):
            if not grant.is_renewable:
                cause = "its token has expired or was revoked, and came with no refresh token"
                raise _login_needed(self._record, cause)
            await self._refresher.refresh(grant)
        return not self._superseded

    @property
    def _superseded(self) -> bool:
        return self._vault.record.revision > self._record.revision

    def _usable_grant(self) -> Grant | None:
        grant = self._vault.record.oauth.grant
        if self._superseded or not grant or grant.terms.server_url != self._record.spec.url:
            return None
        if grant.revoked:
            raise _grant_ended(self._record, grant.revoked)
        return grant


def _headers(grant: Grant | None) -> Mapping[str, str]:
    return {"Authorization": f"Bearer {grant.access_token}"} if grant else {}
