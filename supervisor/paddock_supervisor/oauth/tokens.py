"""Requests to the token endpoint, and the grants that come of them."""

import base64
import re
from typing import Annotated, Any, Final
from urllib.parse import quote

from msgspec import Meta, Struct, ValidationError, convert

from paddock_protocol.remedies import Remedy
from paddock_supervisor.oauth.clients import SECRET_METHODS
from paddock_supervisor.oauth.failures import OAuthFailure, ProviderRefusal
from paddock_supervisor.oauth.fetcher import Fetcher
from paddock_supervisor.state.oauth import Grant, GrantTerms

OFFLINE_ACCESS: Final = "offline_access"

_FIT_FOR_HEADER: Final = re.compile(r"[\x21-\x7e]+")
# In PEM, or as a JSON Web Key.
_PRIVATE_KEY: Final = re.compile(r'PRIVATE KEY-----|"kty"\s*:')
_LONGEST_MARGIN_SECONDS: Final = 60

_Lifetime = Annotated[float, Meta(gt=0, lt=2**31)]


class _Tokens(Struct):
    access_token: str
    refresh_token: str | None = None
    expires_in: Any = None
    scope: Any = None

    @property
    def lifetime(self) -> float | None:
        """None if `expires_in` is unreadable, which is no reason to lose the tokens."""
        try:
            return float(convert(self.expires_in, _Lifetime, strict=False))
        except ValidationError:
            return None


async def redeem_code(
    fetcher: Fetcher, terms: GrantTerms, now: float, *, code: str, verifier: str, redirect_uri: str
) -> Grant:
    form = {"grant_type": "authorization_code", "redirect_uri": redirect_uri}
    tokens = await _request(fetcher, terms, form, {"code": code, "code_verifier": verifier})
    return _grant(terms, tokens, tokens.scope if isinstance(tokens.scope, str) else None, now)


async def request_as_client(fetcher: Fetcher, terms: GrantTerms, now: float) -> Grant:
    if not fetcher.record.material.client_secret:
        raise OAuthFailure("it has no client secret or private key", Remedy("create_client"))
    form = {"grant_type": "client_credentials"}
    if terms.scopes:
        form["scope"] = " ".join(terms.scopes)
    tokens = await _request(fetcher, terms, form, {})
    tokens.refresh_token = None
    return _grant(terms, tokens, None, now)


async def refresh(fetcher: Fetcher, grant: Grant, now: float) -> Grant:
    """Some providers require `scope` here and others refuse it, so it is tried both ways."""
    if grant.terms.is_machine:
        return await request_as_client(fetcher, grant.terms, now)
    assert grant.refresh_token is not None
    form, proof = {"grant_type": "refresh_token"}, {"refresh_token": grant.refresh_token}
    scope = _scope_parameter(fetcher, grant)
    try:
        tokens = await _request(fetcher, grant.terms, form | scope, proof)
    except ProviderRefusal as refusal:
        if not scope or refusal.error not in ("invalid_scope", "invalid_request"):
            raise
        tokens = await _request(fetcher, grant.terms, form, proof)
    tokens.refresh_token = tokens.refresh_token or grant.refresh_token
    return _grant(grant.terms, tokens, grant.scope, now)


def _scope_parameter(fetcher: Fetcher, grant: Grant) -> dict[str, str]:
    """Ask for no more than was granted (RFC 6749, section 6): by default, what was asked for."""
    asked = fetcher.overrides.authorization_params.get("scope", "").split() or grant.terms.scopes
    scopes = (grant.scope or "").split() or list(asked)
    # Replies leave `offline_access` out, but having a refresh token shows that it was granted.
    if OFFLINE_ACCESS in asked and OFFLINE_ACCESS not in scopes:
        scopes.append(OFFLINE_ACCESS)
    return {"scope": " ".join(scopes)} if scopes else {}


def resource_parameter(fetcher: Fetcher, terms: GrantTerms) -> dict[str, str]:
    return {"resource": terms.resource} if fetcher.overrides.send_resource else {}


async def _request(
    fetcher: Fetcher, terms: GrantTerms, form: dict[str, str], proof: dict[str, str]
) -> _Tokens:
    """The client authenticates in one way only: some providers refuse two at once."""
    client = terms.client
    secret = client.secret or fetcher.record.material.client_secret or ""
    form = form | proof | resource_parameter(fetcher, terms) | fetcher.overrides.token_params
    headers = {}
    basic = base64.b64encode(f"{quote(client.id, '')}:{quote(secret, '')}".encode()).decode()
    method = fetcher.overrides.token_endpoint_auth_method or _method(terms, secret)
    # Whatever the settings and the provider say, a private key is never sent as a password.
    match "private_key_jwt" if _PRIVATE_KEY.search(secret) else method:
        case "private_key_jwt":
            # Only a daemon that has such a key pays for importing the cryptography.
            from paddock_supervisor.oauth.assertions import ASSERTION_TYPE, signed_assertion

            proof = proof | {"client_assertion": signed_assertion(secret, terms, fetcher.overrides)}
            form |= proof | {"client_assertion_type": ASSERTION_TYPE}
        case "client_secret_basic":
            headers["Authorization"] = f"Basic {basic}"
        case "client_secret_post":
            form |= {"client_id": client.id, "client_secret": secret}
        case _:
            form["client_id"] = client.id
    reply = await fetcher.request("POST", terms.token_endpoint, headers=headers, data=form)
    reply.raise_for_error(secrets=[*proof.values(), secret, basic])
    tokens = reply.read(_Tokens, "token reply")
    if not _FIT_FOR_HEADER.fullmatch(tokens.access_token):
        raise OAuthFailure(f"the access token from {reply.url} cannot be put in an HTTP header")
    return tokens


def _method(terms: GrantTerms, secret: str) -> str:
    if not secret:
        return "none"
    if terms.client.registered_method:
        return terms.client.registered_method
    # A grant that an earlier release stored may list no methods.
    supported = terms.auth_methods or SECRET_METHODS
    return next((method for method in SECRET_METHODS if method in supported), "none")


def _grant(terms: GrantTerms, tokens: _Tokens, scope: str | None, asked_at: float) -> Grant:
    """The lifetime counts from the request. Without one, a token is used until it gets a 401."""
    refresh_at = expires_at = None
    if lifetime := tokens.lifetime:
        expires_at = asked_at + lifetime
        refresh_at = expires_at - min(_LONGEST_MARGIN_SECONDS, lifetime / 5)
    return Grant(
        terms=terms,
        access_token=tokens.access_token,
        refresh_token=tokens.refresh_token or None,
        scope=scope,
        refresh_at=refresh_at,
        expires_at=expires_at,
    )
