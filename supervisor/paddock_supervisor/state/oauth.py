"""What the database keeps of OAuth. Every record holds this, so it imports no HTTP client.

These are a stored format: a field may be added with a default, but never renamed or retyped.
Times are seconds since the epoch, since they must outlast the process.
"""

from msgspec import Struct


class _Stored(Struct, frozen=True, omit_defaults=True):
    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"


class ClientIdentity(_Stored, frozen=True, kw_only=True):
    """Paddock's identity at a provider. A configured client's secret is in the material."""

    id: str
    secret: str | None = None
    registered_method: str | None = None


class Registration(_Stored, frozen=True, kw_only=True):
    """A client that we registered. `scopes` is set if the provider limits it to them."""

    provider: str
    client: ClientIdentity
    redirect_uri: str
    scopes: tuple[str, ...] | None = None
    expires_at: float | None = None


class GrantTerms(_Stored, frozen=True, kw_only=True):
    """What an authorization asked for, and of whom. No refresh changes them.

    `provider` is the issuer as the server named it, which its metadata cannot forge. `issuer` is
    the metadata's spelling of it, if that differs. A machine's grant has no user and no refresh
    token: it is renewed by asking again.
    """

    server_url: str
    provider: str
    token_endpoint: str
    auth_methods: tuple[str, ...]
    client: ClientIdentity
    resource: str
    scopes: tuple[str, ...]
    issuer: str | None = None
    signing_algorithms: tuple[str, ...] = ()
    is_machine: bool = False


class Grant(_Stored, frozen=True, kw_only=True):
    """`scope` is what the provider said it granted, if it did.

    `revoked` has the provider's words if it has refused the refresh token for good.
    """

    terms: GrantTerms
    access_token: str
    refresh_token: str | None = None
    scope: str | None = None
    refresh_at: float | None = None
    expires_at: float | None = None
    revoked: str | None = None

    @property
    def is_renewable(self) -> bool:
        return bool(self.refresh_token) or self.terms.is_machine

    def secrets(self) -> list[str]:
        return list(filter(None, (self.access_token, self.refresh_token, self.terms.client.secret)))


class OAuthCredentials(_Stored, frozen=True):
    grant: Grant | None = None
    registration: Registration | None = None

    def secrets(self) -> list[str]:
        """Every value that must not appear in text."""
        values = self.grant.secrets() if self.grant else []
        if self.registration and self.registration.client.secret:
            values.append(self.registration.client.secret)
        return values
