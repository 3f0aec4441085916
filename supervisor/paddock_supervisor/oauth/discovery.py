"""From a server's URL to its provider's endpoints (RFC 9728, RFC 8414, OpenID Discovery)."""

from typing import Annotated, Final, NamedTuple, TypeVar

import httpx
from msgspec import Meta, Struct

from paddock_protocol.eras import META_CAPABILITIES, META_VERSION, MODERN_VERSION
from paddock_supervisor.oauth.addresses import parse_url, same_origin
from paddock_supervisor.oauth.challenge import Challenge
from paddock_supervisor.oauth.failures import OAuthFailure, quoted, shown
from paddock_supervisor.oauth.fetcher import Fetcher
from paddock_supervisor.transports.traits import traits_of

T = TypeVar("T")

# Some servers let the handshake through, and challenge only what follows it.
_PROBE: Final = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "tools/list",
    "params": {"_meta": {META_VERSION: MODERN_VERSION, META_CAPABILITIES: {}}},
}
_PROBE_HEADERS: Final = {
    "Accept": "application/json, text/event-stream",
    "MCP-Protocol-Version": MODERN_VERSION,
    "Mcp-Method": "tools/list",
}


class ResourceMetadata(Struct, frozen=True):
    resource: str
    authorization_servers: Annotated[list[str], Meta(min_length=1)]
    scopes_supported: list[str] | None = None


class ProviderMetadata(Struct, frozen=True):
    issuer: str
    authorization_endpoint: str
    token_endpoint: str
    registration_endpoint: str | None = None
    scopes_supported: list[str] | None = None
    code_challenge_methods_supported: list[str] | None = None
    token_endpoint_auth_methods_supported: list[str] | None = None
    client_id_metadata_document_supported: bool | None = None
    authorization_response_iss_parameter_supported: bool | None = None


class Discovered(NamedTuple):
    """`provider` is the issuer as the server named it."""

    resource: ResourceMetadata
    provider: str
    metadata: ProviderMetadata


class _NotFound(OAuthFailure):
    """None of the places where a document may be has it."""


async def probe(fetcher: Fetcher) -> Challenge | None:
    """Ask the server something without a token. None if it does not object."""
    if traits_of(fetcher.record.spec).opens_with_get:
        method, headers, body = "GET", {"Accept": "text/event-stream"}, None
    else:
        method, headers, body = "POST", _PROBE_HEADERS, _PROBE
    reply = await fetcher.request(
        method, fetcher.server_url, at_server=True, head_only=True, headers=headers, json=body
    )
    if reply.status in (401, 403):
        return Challenge.parse(reply.headers.get("WWW-Authenticate", ""))
    return None


async def discover(fetcher: Fetcher, challenge: Challenge | None) -> Discovered:
    server = parse_url(fetcher.server_url)
    named = challenge and challenge.metadata_url
    places = [named] if named else _resource_places(server)
    try:
        resource = await _first(fetcher, places, ResourceMetadata, "protected resource metadata")
    except _NotFound:
        if named:
            raise
        found = await _discover_as_in_2025_03_26(fetcher, server, challenged=challenge is not None)
    else:
        _check_resource(resource.resource, server)
        provider = _choose_provider(fetcher, resource.authorization_servers)
        found = Discovered(resource, provider, await _fetch_provider(fetcher, provider, provider))
    await _check_provider(fetcher, found.metadata)
    return found


async def _discover_as_in_2025_03_26(
    fetcher: Fetcher, server: httpx.URL, *, challenged: bool
) -> Discovered:
    """The server's origin is its provider, with metadata or with endpoints at fixed paths."""
    origin = _origin(server)
    try:
        metadata = await _fetch_provider(fetcher, origin, origin, f"{origin}/")
    except _NotFound:
        if not challenged:
            raise OAuthFailure(
                f"{shown(fetcher.server_url)} has no OAuth metadata and asks for no token;"
                " check its `url` and `authentication`"
            ) from None
        metadata = ProviderMetadata(
            issuer=origin,
            authorization_endpoint=f"{origin}/authorize",
            token_endpoint=f"{origin}/token",
            registration_endpoint=f"{origin}/register",
            code_challenge_methods_supported=["S256"],
        )
    return Discovered(ResourceMetadata(origin + _path(server), [origin]), origin, metadata)


def _resource_places(server: httpx.URL) -> list[str]:
    root = f"{_origin(server)}/.well-known/oauth-protected-resource"
    path = _path(server)
    exact = root + server.raw_path.decode().partition("?")[0] if path else root
    return [exact, root + path, root]


def _check_resource(resource: str, server: httpx.URL) -> None:
    """Otherwise a server could have us fetch, and hand to it, a token for another."""
    named = parse_url(resource)
    covers = same_origin(named, server) and f"{_path(server)}/".startswith(f"{_path(named)}/")
    if not covers or "#" in resource:
        raise OAuthFailure(
            f"the server's metadata is for another resource, {shown(resource)};"
            " if that is the server's real address, use it as `url`"
        )


def _choose_provider(fetcher: Fetcher, named: list[str]) -> str:
    grant = fetcher.record.oauth.grant
    preferred = (fetcher.overrides.issuer, grant and grant.terms.provider)
    return next((issuer for issuer in preferred if issuer and issuer in named), named[0])


async def _fetch_provider(fetcher: Fetcher, provider: str, *issuers: str) -> ProviderMetadata:
    url = parse_url(provider)
    origin, path = _origin(url), _path(url)
    places = [
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    ]
    metadata = await _first(fetcher, places, ProviderMetadata, "provider metadata")
    if metadata.issuer not in (*issuers, fetcher.overrides.issuer):
        raise OAuthFailure(
            f"the metadata of {shown(provider)} names another issuer, {quoted(metadata.issuer)};"
            " if you trust it, set oauth.issuer in the settings to that"
        )
    return metadata


async def _check_provider(fetcher: Fetcher, metadata: ProviderMetadata) -> None:
    """The token endpoint is judged now, so that nobody gives consent in vain."""
    for endpoint in (metadata.authorization_endpoint, metadata.token_endpoint):
        await fetcher.guard.approve(parse_url(endpoint))
    pkce = metadata.code_challenge_methods_supported or []
    if "S256" not in pkce and not fetcher.overrides.assume_pkce:
        raise OAuthFailure(
            f"{shown(metadata.issuer)} does not advertise PKCE with S256;"
            " if it supports that, set oauth.assumePkce in the settings"
        )


async def _first(fetcher: Fetcher, places: list[str], shape: type[T], what: str) -> T:
    """An outage is never taken for absence, which would lead on to a weaker way of discovery."""
    misses = []
    for place in dict.fromkeys(places):
        reply = await fetcher.request("GET", place, at_server=True)
        if reply.is_outage:
            raise OAuthFailure(f"cannot get the {what}: {reply.url} answered HTTP {reply.status}")
        if reply.status != 200:
            misses.append(f"{reply.url} (HTTP {reply.status})")
        elif reply.body.lstrip().startswith(b"<"):
            # Many sites answer every unknown path with their front page.
            misses.append(f"{reply.url} (a web page, not JSON)")
        else:
            return reply.read(shape, what)
    raise _NotFound(f"there is no {what} at {' or '.join(misses)}")


def _origin(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _path(url: httpx.URL) -> str:
    return url.raw_path.decode().partition("?")[0].rstrip("/")
