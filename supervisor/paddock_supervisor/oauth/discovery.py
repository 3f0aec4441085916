"""From a server's URL to its provider's endpoints (RFC 9728, RFC 8414, OpenID Discovery)."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple, TypeVar

import httpx
from msgspec import Meta, Struct

from paddock_protocol.remedies import Remedy
from paddock_supervisor.oauth.addresses import parse_url, same_issuer, same_origin
from paddock_supervisor.oauth.challenge import Challenge
from paddock_supervisor.oauth.failures import OAuthFailure, override_remedy, quote_text, quote_url
from paddock_supervisor.oauth.fetcher import Fetcher, UnreadableReply
from paddock_supervisor.state.oauth import ClientIdentity, GrantTerms

T = TypeVar("T", bound=Struct)


class ResourceMetadata(Struct, frozen=True):
    resource: str
    authorization_servers: Annotated[list[str], Meta(min_length=1)]
    scopes_supported: list[str] | None = None


class ProviderMetadata(Struct, frozen=True):
    issuer: str
    token_endpoint: str
    # A provider for machines alone has none.
    authorization_endpoint: str = ""
    registration_endpoint: str | None = None
    scopes_supported: list[str] | None = None
    code_challenge_methods_supported: list[str] | None = None
    token_endpoint_auth_methods_supported: list[str] | None = None
    token_endpoint_auth_signing_alg_values_supported: list[str] | None = None
    client_id_metadata_document_supported: bool | None = None
    authorization_response_iss_parameter_supported: bool | None = None

    @property
    def auth_methods(self) -> tuple[str, ...]:
        """RFC 8414: a provider that lists no method takes Basic."""
        return tuple(self.token_endpoint_auth_methods_supported or ["client_secret_basic"])


class Discovered(NamedTuple):
    """`provider` is the issuer as the server named it."""

    resource: ResourceMetadata
    provider: str
    metadata: ProviderMetadata

    def terms(
        self, fetcher: Fetcher, client: ClientIdentity, scopes: tuple[str, ...]
    ) -> GrantTerms:
        issuer = self.metadata.issuer
        is_respelled = issuer != self.provider and same_issuer(issuer, self.provider)
        algorithms = self.metadata.token_endpoint_auth_signing_alg_values_supported
        return GrantTerms(
            server_url=fetcher.url.written,
            provider=self.provider,
            token_endpoint=self.metadata.token_endpoint,
            auth_methods=self.metadata.auth_methods,
            client=client,
            resource=fetcher.url.as_resource(self.resource.resource),
            scopes=scopes,
            issuer=issuer if is_respelled else None,
            signing_algorithms=tuple(algorithms or ()),
            is_machine=fetcher.record.logs_in_as_machine,
        )


class _NotFound(OAuthFailure):
    """None of the places where a document may be has it."""


async def discover(fetcher: Fetcher, challenge: Challenge | None) -> Discovered:
    server = fetcher.url.public
    named = challenge and challenge.metadata_url
    places = [named] if named else _resource_places(server)
    try:
        check = partial(_check_resource, parse_url(fetcher.url.filled))
        resource = await _find_document(
            fetcher, places, ResourceMetadata, "protected resource metadata", check
        )
    except _NotFound:
        if named:
            raise
        found = await _discover_as_in_2025_03_26(fetcher, server, challenged=challenge is not None)
    else:
        provider = _choose_provider(fetcher, resource.authorization_servers)
        found = Discovered(resource, provider, await _fetch_provider(fetcher, provider))
    await _check_provider(fetcher, found.metadata)
    return found


async def _discover_as_in_2025_03_26(
    fetcher: Fetcher, server: httpx.URL, *, challenged: bool
) -> Discovered:
    """The server's origin is its provider, with metadata or with endpoints at fixed paths."""
    origin = _origin(server)
    try:
        metadata = await _fetch_provider(fetcher, origin)
    except _NotFound:
        if not challenged:
            raise OAuthFailure(
                f"{quote_url(fetcher.url.written)} has no OAuth metadata and asks for no token",
                Remedy("edit_server", values=("url", "authentication")),
            ) from None
        metadata = ProviderMetadata(
            issuer=origin,
            authorization_endpoint=f"{origin}/authorize",
            token_endpoint=f"{origin}/token",
            registration_endpoint=f"{origin}/register",
            code_challenge_methods_supported=["S256"],
            token_endpoint_auth_methods_supported=["none", "client_secret_basic"],
        )
    return Discovered(ResourceMetadata(origin + _path(server), [origin]), origin, metadata)


def _resource_places(server: httpx.URL) -> list[str]:
    root = f"{_origin(server)}/.well-known/oauth-protected-resource"
    path = _path(server)
    exact = root + server.raw_path.decode().partition("?")[0] if path else root
    return [exact, root + path, root]


def _check_resource(server: httpx.URL, metadata: ResourceMetadata) -> None:
    """Without this check, a server could obtain a token that is meant for another."""
    resource = metadata.resource
    named = parse_url(resource)
    covers = same_origin(named, server) and f"{_path(server)}/".startswith(f"{_path(named)}/")
    if not covers or "#" in resource:
        raise OAuthFailure(
            f"the server's metadata is for another resource, {quote_url(resource)}",
            Remedy("edit_server", values=("url",)),
        )


def _choose_provider(fetcher: Fetcher, named: list[str]) -> str:
    grant = fetcher.record.oauth.grant
    preferred = filter(None, (fetcher.overrides.issuer, grant.terms.provider if grant else None))
    return next((one for want in preferred for one in named if same_issuer(one, want)), named[0])


async def _fetch_provider(fetcher: Fetcher, provider: str) -> ProviderMetadata:
    url = parse_url(provider)
    origin, path = _origin(url), _path(url)
    places = [
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    ]

    def check(metadata: ProviderMetadata) -> None:
        issuer = metadata.issuer
        if not same_issuer(issuer, provider) and issuer != fetcher.overrides.issuer:
            raise OAuthFailure(
                f"the metadata of {quote_url(provider)} names another issuer, {quote_text(issuer)}",
                override_remedy("issuer=ISSUER"),
            )

    return await _find_document(fetcher, places, ProviderMetadata, "provider metadata", check)


async def _check_provider(fetcher: Fetcher, metadata: ProviderMetadata) -> None:
    """The token endpoint is checked now, before the user goes through the consent page."""
    await fetcher.guard.approve(parse_url(metadata.token_endpoint))
    if fetcher.record.logs_in_as_machine:
        return
    if not metadata.authorization_endpoint:
        raise OAuthFailure(
            f"{quote_url(metadata.issuer)} has no authorization_endpoint, so no person can log in",
            override_remedy("grant=client_credentials"),
        )
    await fetcher.guard.approve(parse_url(metadata.authorization_endpoint))
    pkce = metadata.code_challenge_methods_supported or []
    if "S256" not in pkce and not fetcher.overrides.assume_pkce:
        raise OAuthFailure(
            f"{quote_url(metadata.issuer)} does not advertise PKCE with S256",
            override_remedy("assumePkce=true"),
        )


async def _find_document(
    fetcher: Fetcher, places: list[str], shape: type[T], what: str, check: Callable[[T], None]
) -> T:
    """Return the first valid document. Others are skipped: many sites answer any path with 200.

    An outage or an invalid document is an error, and not `_NotFound`, because that would lead on to
    a weaker way of discovery.
    """
    misses, errors = [], []
    for place in dict.fromkeys(places):
        try:
            reply = await fetcher.request("GET", place, at_server=True)
        except UnreadableReply as failure:
            misses.append(f"{quote_url(place)} (its reply {failure.fault})")
            continue
        if reply.is_outage:
            raise OAuthFailure(f"cannot get the {what}: {reply.url} answered HTTP {reply.status}")
        if reply.status != 200:
            misses.append(f"{reply.url} (HTTP {reply.status})")
            continue
        try:
            members = reply.read(dict[str, Any], what)
        except OAuthFailure:
            misses.append(f"{reply.url} (not a JSON object)")
            continue
        if members.keys().isdisjoint(shape.__struct_fields__):
            misses.append(f"{reply.url} (another document)")
            continue
        try:
            check(document := reply.read(shape, what))
        except OAuthFailure as error:
            errors.append(error)
        else:
            return document
    raise errors[0] if errors else _NotFound(f"there is no {what} at {' or '.join(misses)}")


def _origin(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _path(url: httpx.URL) -> str:
    return url.raw_path.decode().partition("?")[0].rstrip("/")
