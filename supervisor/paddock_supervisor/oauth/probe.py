"""Asks a server something without a token, to hear its challenge.

A legacy server may turn a modern request away before it looks for a token, and a server of
either era may let the handshake through. So each era is asked in its own way, up to a listing.
"""

import contextlib
from typing import Any, Final

from paddock_protocol import __version__, eras, headers
from paddock_supervisor.oauth.challenge import Challenge
from paddock_supervisor.oauth.failures import OAuthFailure
from paddock_supervisor.oauth.fetcher import Fetcher, Reply
from paddock_supervisor.transports.traits import traits_of

_SESSION: Final = "Mcp-Session-Id"
_MODERN_LISTING: Final = {
    "id": 1,
    "method": "tools/list",
    "params": {"_meta": {eras.META_VERSION: eras.MODERN_VERSION, eras.META_CAPABILITIES: {}}},
}
_INITIALIZE: Final = {
    "id": 1,
    "method": "initialize",
    "params": {
        "protocolVersion": eras.LEGACY_VERSIONS[0],
        "capabilities": {},
        "clientInfo": {"name": "paddock", "version": __version__},
    },
}


async def probe(fetcher: Fetcher) -> Challenge | None:
    """None if the server does not object."""
    if traits_of(fetcher.record.spec).opens_with_get:
        return _challenge(await fetcher.knock("GET", {"Accept": "text/event-stream"}))
    # A legacy server can fail in any way at a request that comes before `initialize`.
    with contextlib.suppress(OAuthFailure):
        modern = {headers.VERSION: eras.MODERN_VERSION, "Mcp-Method": "tools/list"}
        if challenge := _challenge(await _post(fetcher, _MODERN_LISTING, modern)):
            return challenge
    return _challenge(await _list_as_legacy(fetcher))


async def _list_as_legacy(fetcher: Fetcher) -> Reply:
    greeting = await _post(fetcher, _INITIALIZE, {})
    if greeting.status != 200:
        return greeting
    session = {_SESSION: greeting.headers[_SESSION]} if _SESSION in greeting.headers else {}
    await _post(fetcher, {"method": "notifications/initialized"}, session)
    listing = await _post(fetcher, {"id": 2, "method": "tools/list"}, session)
    if session:
        with contextlib.suppress(OAuthFailure):
            await fetcher.knock("DELETE", session)
    return listing


async def _post(fetcher: Fetcher, message: dict[str, Any], extra: dict[str, str]) -> Reply:
    sent = {"Accept": "application/json, text/event-stream", **extra}
    return await fetcher.knock("POST", sent, json={"jsonrpc": "2.0", **message})


def _challenge(reply: Reply) -> Challenge | None:
    if reply.status in (401, 403):
        return Challenge.parse(reply.headers.get("WWW-Authenticate", ""))
    return None
