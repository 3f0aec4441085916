"""One server's OAuth, across its revisions: the authorization code flow, and tokens for calls."""

import base64
import hashlib
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Final

import httpx
import trio
from msgspec.structs import replace

from paddock_protocol.errors import ControlError
from paddock_protocol.remedies import Remedy
from paddock_protocol.servers import CLIENT_SECRET, AuthorizationCallback, AuthorizationStart
from paddock_protocol.shapes import InvalidField
from paddock_supervisor.oauth import clients, tokens
from paddock_supervisor.oauth.addresses import parse_url
from paddock_supervisor.oauth.challenge import Challenge, ChallengeHistory, probe
from paddock_supervisor.oauth.discovery import Discovered, discover
from paddock_supervisor.oauth.failures import (
    OAuthFailure,
    ProviderRefusal,
    missing_value,
    quote_text,
    quote_url,
)
from paddock_supervisor.oauth.fetcher import ClientFactory, Fetcher, Fetchers
from paddock_supervisor.oauth.machine_login import MachineLogin
from paddock_supervisor.oauth.refresher import BearerCredentials, Refresher, Vault, amend_at
from paddock_supervisor.state.oauth import ClientIdentity, GrantTerms, OAuthCredentials
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.transports import web
from paddock_supervisor.transports.base import Credentials

_STATE_SECONDS: Final = 600
_BEGIN_SECONDS: Final = 45
_PENDING_PER_SERVER: Final = 64


@dataclass(frozen=True, kw_only=True, repr=False)
class PendingLogin:
    """An authorization that awaits the provider's redirect. It is kept only in memory."""

    revision: int
    expires_at: float
    terms: GrantTerms
    issuer: str
    sends_iss: bool
    state: str = field(default_factory=lambda: secrets.token_urlsafe(32))
    verifier: str = field(default_factory=lambda: secrets.token_urlsafe(48))

    @property
    def code_challenge(self) -> str:
        digest = hashlib.sha256(self.verifier.encode()).digest()
        return base64.urlsafe_b64encode(digest).rstrip(b"=").decode()


class Authorizer:
    def __init__(
        self,
        vault: Vault,
        *,
        redirect_uri: str,
        client_metadata_url: str | None,
        new_client: ClientFactory = web.new_client,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._vault = vault
        self._redirect_uri = redirect_uri
        self._client_metadata_url = client_metadata_url
        self._fetchers = Fetchers(new_client)
        self._clock = clock
        self._refresher = Refresher(vault, self._fetchers, clock)
        self._pending: dict[str, PendingLogin] = {}
        self._challenges = ChallengeHistory()
        self._registering = trio.Lock()

    def credentials(self, record: ServerRecord) -> Credentials:
        """Return the credentials for the transports of this revision."""
        log_in = None
        if record.logs_in_as_machine:
            log_in = MachineLogin(self._vault, self._fetchers, self._clock).log_in
        return BearerCredentials(record, self._vault, self._refresher, self._challenges, log_in)

    def cut_off(self) -> None:
        """Stop all requests. If a fork sent its parent's refresh token, it would be revoked."""
        self._fetchers.cut_off()

    async def begin(self) -> AuthorizationStart:
        """Metadata is fetched afresh each time, since a server can move to another provider."""
        record = self._vault.record
        with _as_control_error("cannot begin to authorize", record.spec.name):
            with trio.move_on_after(_BEGIN_SECONDS):
                async with self._fetchers.open(record) as fetcher:
                    return await self._begin(fetcher)
            raise OAuthFailure(f"discovery took more than {_BEGIN_SECONDS} s")

    async def complete(self, callback: AuthorizationCallback) -> tuple[int, OAuthCredentials]:
        """Redeem the code. Returns the revision that it is for, and the credentials to store."""
        if (callback.code is None) == (callback.error is None):
            raise InvalidField("code", "give either it or `error`, as the redirect did")
        record, now = self._vault.record, self._clock()
        pending = self._take_pending(callback.state, callback.iss)
        if callback.code is None:
            raise _denial(callback, record.spec.name)
        self._vault.conceal(callback.code, pending.verifier)
        if callback.iss is None:
            self._vault.report(
                "oauth.iss_unchecked", "the callback left out `iss`, so its issuer was not checked"
            )
        with _as_control_error("cannot finish authorizing", record.spec.name):
            try:
                async with self._fetchers.open(record) as fetcher:
                    grant = await tokens.redeem_code(
                        fetcher,
                        pending.terms,
                        now,
                        code=callback.code,
                        verifier=pending.verifier,
                        redirect_uri=self._redirect_uri,
                    )
            except ProviderRefusal as refusal:
                if refusal.error == "invalid_client":
                    client = pending.terms.client
                    await self._vault.amend_oauth(lambda r: clients.without_client(r.oauth, client))
                raise
        return pending.revision, replace(self._vault.record.oauth, grant=grant)

    def _take_pending(self, state: str, iss: str | None) -> PendingLogin:
        """A wrong `iss` uses the state up too, or the callback could be sent again without it."""
        pending, record = self._pending.pop(state, None), self._vault.record
        if pending is None:
            problem = "the state is unknown, or has been used"
        elif self._clock() >= pending.expires_at:
            problem = f"the state is older than {_STATE_SECONDS} s"
        elif pending.revision != record.revision:
            problem = "the server has changed since the state was made"
        elif iss == "" and pending.sends_iss:
            problem = "the callback has no `iss`, though the provider says that it sends one"
        elif iss and iss != pending.issuer:
            problem = "the callback's `iss` is not the issuer to which the browser was sent"
        else:
            return pending
        cause = f"cannot finish the authorization: {problem}"
        remedy = Remedy("login", record.spec.name)
        raise ControlError("mcp_oauth_state_invalid", cause, remedy=remedy)

    async def _begin(self, fetcher: Fetcher) -> AuthorizationStart:
        if fetcher.record.missing.client_secret:
            raise missing_value(fetcher.record.spec.name, CLIENT_SECRET)
        challenge = self._challenges.merged_with(fetcher.record, await probe(fetcher))
        found = await discover(fetcher, challenge)
        scopes = self._scopes(fetcher.record, found, challenge)
        known_scopes = (*scopes, *(found.resource.scopes_supported or ()))
        fetcher.url.check_no_secret_in(" ".join(known_scopes), "its provider")
        metadata = found.metadata
        pending = PendingLogin(
            revision=fetcher.record.revision,
            terms=found.terms(fetcher, await self._client(fetcher, found, scopes), scopes),
            issuer=metadata.issuer,
            sends_iss=bool(metadata.authorization_response_iss_parameter_supported),
            expires_at=self._clock() + _STATE_SECONDS,
        )
        url = _with_query(metadata.authorization_endpoint, self._query(fetcher, pending))
        fetcher.url.check_no_secret_in(url, "a browser")
        if len(self._pending) >= _PENDING_PER_SERVER:
            del self._pending[next(iter(self._pending))]
        self._pending[pending.state] = pending
        return AuthorizationStart(
            state=pending.state,
            authorization_url=url,
            expires_at=datetime.fromtimestamp(pending.expires_at, UTC),
        )

    def _scopes(
        self, record: ServerRecord, found: Discovered, challenge: Challenge | None
    ) -> tuple[str, ...]:
        """Ask for the old grant's scopes, the configured or else the server's, and any missing."""
        grant = record.oauth.grant
        scopes = [*grant.terms.scopes] if grant and grant.terms.provider == found.provider else []
        if record.spec.oauth and record.spec.oauth.scopes is not None:
            scopes += record.spec.oauth.scopes
        else:
            scopes += (challenge and challenge.scopes) or found.resource.scopes_supported or ()
        scopes += self._challenges.missing_scopes(record)
        # Asked for alone, it would displace the provider's default scopes.
        if scopes and tokens.OFFLINE_ACCESS in (found.metadata.scopes_supported or ()):
            scopes.append(tokens.OFFLINE_ACCESS)
        return tuple(dict.fromkeys(scopes))

    def _query(self, fetcher: Fetcher, pending: PendingLogin) -> dict[str, str]:
        terms = pending.terms
        query = {
            "response_type": "code",
            "client_id": terms.client.id,
            "redirect_uri": self._redirect_uri,
            "state": pending.state,
            "code_challenge": pending.code_challenge,
            "code_challenge_method": "S256",
            **tokens.resource_parameter(fetcher, terms),
        }
        if terms.scopes:
            query["scope"] = " ".join(terms.scopes)
        if tokens.OFFLINE_ACCESS in terms.scopes:
            # Without this, OpenID Connect has the provider ignore that scope.
            query["prompt"] = "consent"
        return query | fetcher.overrides.authorization_params

    async def _client(
        self, fetcher: Fetcher, found: Discovered, scopes: tuple[str, ...]
    ) -> ClientIdentity:
        if configured := clients.configured_client(fetcher.record, found.provider):
            return configured
        if self._client_metadata_url and found.metadata.client_id_metadata_document_supported:
            return ClientIdentity(id=self._client_metadata_url)
        async with self._registering:
            known = self._vault.record.oauth.registration
            if (
                known
                and (known.expires_at is None or known.expires_at > self._clock() + _STATE_SECONDS)
                and clients.is_reusable(known, found, self._redirect_uri, scopes)
            ):
                return known.client
            fresh = await clients.register(fetcher, found, self._redirect_uri, scopes)
            if await amend_at(self._vault, fetcher.record.revision, registration=fresh):
                self._vault.report("oauth.registered", f"registered at {quote_url(found.provider)}")
            return fresh.client


def _denial(callback: AuthorizationCallback, name: str) -> ControlError:
    """Call this only after `iss` is checked: another issuer's error may be phishing (RFC 9207)."""
    detail = f" ({callback.error_description})" if callback.error_description else ""
    return ControlError(
        "mcp_oauth_failed",
        f"cannot authorize {name}: the provider answered {quote_text(f'{callback.error}{detail}')}",
        remedy=Remedy("login", name),
    )


def _with_query(endpoint: str, query: dict[str, str]) -> str:
    try:
        return str(parse_url(endpoint).copy_merge_params(query))
    except httpx.InvalidURL:
        remedy = Remedy("edit_server", values=("oauth.scopes",))
        raise OAuthFailure("the authorization URL would be too long", remedy) from None


@contextmanager
def _as_control_error(what: str, server: str) -> Iterator[None]:
    try:
        yield
    except OAuthFailure as failure:
        cause = f"{what} {server}: {failure}"
        raise ControlError("mcp_oauth_failed", cause, remedy=failure.remedy) from None
