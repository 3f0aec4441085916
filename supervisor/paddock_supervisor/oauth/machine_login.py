"""Logs in with the client's own credentials, by MCP's extension for OAuth client credentials.

A login begins when the server asks for a token or for another scope. `Refresher` renews its grant.
"""

from collections.abc import Callable
from typing import Final

import trio

from paddock_protocol.errors import AuthenticationRequired, ControlError, Refusal, Unavailable
from paddock_protocol.remedies import Remedy
from paddock_supervisor.oauth import clients, tokens
from paddock_supervisor.oauth.addresses import same_issuer
from paddock_supervisor.oauth.challenge import Challenge
from paddock_supervisor.oauth.discovery import discover
from paddock_supervisor.oauth.failures import OAuthFailure, ProviderRefusal, quote_url
from paddock_supervisor.oauth.fetcher import Fetcher, Fetchers
from paddock_supervisor.oauth.refresher import Vault, amend_at, client_refused
from paddock_supervisor.state.oauth import Grant
from paddock_supervisor.state.records import ServerRecord

_MOST_SCOPES: Final = 64


class MachineLogin:
    """The logins of one revision of a server."""

    def __init__(self, vault: Vault, fetchers: Fetchers, clock: Callable[[], float]) -> None:
        self._vault = vault
        self._revision = vault.record.revision
        self._fetchers = fetchers
        self._clock = clock
        self._turn = trio.Lock()
        self._failure: Refusal | None = None

    async def log_in(self, challenge: Challenge) -> None:
        """Store a grant that meets the challenge. Calls that wait for one login share its end."""
        earlier_failure = self._failure
        async with self._turn:
            record = self._vault.record
            grant = record.oauth.grant
            if record.revision != self._revision or (grant and _covers(grant, challenge)):
                return None
            if self._failure is earlier_failure:
                try:
                    return await self._log_in(record, challenge)
                except (OAuthFailure, ControlError) as failure:
                    self._failure = _as_refusal(record, failure)
            assert self._failure
            raise self._failure.copy()

    async def _log_in(self, record: ServerRecord, challenge: Challenge) -> None:
        async with self._fetchers.open(record) as fetcher:
            grant = await self._request_grant(fetcher, challenge)
        self._vault.conceal(*grant.secrets())
        if await amend_at(self._vault, self._revision, grant=grant):
            provider = quote_url(grant.terms.provider)
            self._vault.report("authorization.completed", f"logged in at {provider} as the client")

    async def _request_grant(self, fetcher: Fetcher, challenge: Challenge) -> Grant:
        record, expected = fetcher.record, fetcher.overrides.issuer
        found = await discover(fetcher, challenge)
        # No person sees which provider the server names, and that provider gets the secret.
        if expected and not same_issuer(expected, found.provider):
            raise OAuthFailure(
                f"the server names the provider {quote_url(found.provider)}, which is not the "
                "issuer in its settings",
                Remedy("edit_server", values=("settings.oauth",)),
            )
        client = clients.configured_client(record, found.provider)
        assert client and record.spec.oauth
        if record.spec.oauth.scopes is not None:
            wanted = record.spec.oauth.scopes
        elif record.oauth.grant:
            wanted = [*record.oauth.grant.terms.scopes, *challenge.scopes]
        else:
            offered = challenge.scopes or found.resource.scopes_supported or ()
            wanted = [scope for scope in offered if scope != tokens.OFFLINE_ACCESS]
        scopes = tuple(dict.fromkeys(wanted))[:_MOST_SCOPES]
        fetcher.url.check_no_secret_in(" ".join(scopes), "its provider")
        terms = found.terms(fetcher, client, scopes)
        return await tokens.request_as_client(fetcher, terms, self._clock())


def _covers(grant: Grant, challenge: Challenge) -> bool:
    return challenge.error != "insufficient_scope" or set(challenge.scopes) <= {*grant.terms.scopes}


def _as_refusal(record: ServerRecord, failure: OAuthFailure | ControlError) -> Refusal:
    if isinstance(failure, ProviderRefusal):
        return client_refused(record, failure)
    name, remedy = record.spec.name, failure.remedy
    needs_key = remedy and remedy.action in ("create_client", "renew_credentials")
    kind = AuthenticationRequired if needs_key else Unavailable
    return kind(f"cannot log in to {name}: {failure.cause}", remedy)
