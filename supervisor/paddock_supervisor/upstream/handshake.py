"""The handshake, which finds a server's protocol revision and capabilities."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from paddock_protocol import conversions, eras, headers, rawjson
from paddock_protocol.eras import Era, McpClient, Peer
from paddock_protocol.errors import Refusal, Unavailable
from paddock_protocol.jsonrpc import Reply
from paddock_protocol.rawjson import Members
from paddock_supervisor.transports.base import Rejected
from paddock_supervisor.upstream.router import Router

_HANDSHAKE_FIELDS: Final = (
    *("protocolVersion", "capabilities", "serverInfo"),
    *("supportedVersions", "resultType", "ttlMs", "cacheScope"),
)


class HandshakeOptions(NamedTuple):
    """How a connection is opened: the eras to try, as which client, and if for one session."""

    eras: Sequence[Era]
    client: McpClient
    private: bool


class EraRefused(Unavailable):
    """The server refused the handshake of one era, and may accept that of the other."""

    @classmethod
    def of(cls, *failures: Refusal) -> "EraRefused":
        """Combine failures: all of their causes, and the first remedy."""
        causes = dict.fromkeys(failure.cause for failure in failures)
        return cls("; ".join(causes), next(filter(None, (f.remedy for f in failures)), None))


async def perform_handshake(router: Router, handshake: HandshakeOptions) -> Peer:
    # No revision lets a client cancel its handshake.
    router.announces_cancellation = False
    refusals = []
    for era in handshake.eras:
        try:
            peer = await (_initialize if era == "legacy" else _discover)(router, handshake.client)
        except EraRefused as refusal:
            refusals.append(refusal.copy())
        else:
            router.headers = {headers.VERSION: peer.version}
            return peer
    raise EraRefused.of(*refusals)


async def _initialize(router: Router, client: McpClient) -> Peer:
    async def offer(version: str) -> Reply:
        params = {
            "protocolVersion": version,
            "capabilities": conversions.capabilities_for("legacy", client.capabilities, client.era),
            "clientInfo": client.info,
        }
        router.headers = {}
        return await router.start("initialize", params).result()

    try:
        reply = await offer(eras.LEGACY_VERSIONS[0])
        if older := _named_version(reply, eras.LEGACY_VERSIONS):
            reply = await offer(older)
    except Rejected as rejection:
        raise EraRefused.of(rejection) from None
    result = _accepted("initialize", reply)
    version = rawjson.get_text(result, "protocolVersion")
    if version is None or version not in eras.LEGACY_VERSIONS:
        raise EraRefused(f"the server answered initialize with protocol version {version!r:.40}")
    return _peer(version, result, result, "serverInfo")


async def _discover(router: Router, client: McpClient) -> Peer:
    async def ask() -> Reply:
        params = {"_meta": conversions.modern_meta({}, client, roots=False)}
        sent = {headers.VERSION: eras.MODERN_VERSION, "Mcp-Method": "server/discover"}
        return await router.start("server/discover", params, headers=sent).result()

    try:
        reply = await ask()
        if _named_version(reply, [eras.MODERN_VERSION]):
            reply = await ask()
    except Unavailable as failure:
        # A legacy server can fail in any way at a request that comes before `initialize`.
        raise (failure if router.failure else EraRefused.of(failure)) from None
    result = _accepted("server/discover", reply)
    versions = rawjson.get(result, "supportedVersions")
    if not isinstance(versions, list) or eras.MODERN_VERSION not in versions:
        raise EraRefused(f"the server's server/discover does not offer {eras.MODERN_VERSION}")
    return _peer(eras.MODERN_VERSION, result, eras.meta_of(result), eras.META_SERVER_INFO)


def _named_version(reply: Reply, spoken: Sequence[str]) -> str | None:
    """The best of `spoken` that a refusal says the server supports."""
    details = rawjson.members_or_none(rawjson.members_or_none(reply.error).get("data"))
    supported = rawjson.get(details, "supported")
    if not isinstance(supported, list):
        return None
    return next((version for version in spoken if version in supported), None)


def _accepted(method: str, reply: Reply) -> Members:
    if reply.error:
        raise EraRefused(f"the server refused {method}: {reply.error_message}")
    return rawjson.members_or_none(reply.result)


def _peer(version: str, result: Members, info_holder: Members, info_key: str) -> Peer:
    return Peer(
        version,
        rawjson.members_or_none(result.get("capabilities")),
        info_holder.get(info_key) or result.get("serverInfo") or eras.OWN_INFO,
        {key: value for key, value in result.items() if key not in _HANDSHAKE_FIELDS},
    )
