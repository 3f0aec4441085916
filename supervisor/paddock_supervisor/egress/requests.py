"""Where a server's request wants to go, and the head with which it goes on."""

import re
from typing import Final, NamedTuple

from paddock_protocol.confinement import WEB_PORTS, Destination, HostPattern, is_loopback
from paddock_supervisor.base.http1 import BadMessage, Fields, Head, RequestHead
from paddock_supervisor.egress.broker import Broker
from paddock_supervisor.egress.hosts import Denied, spellings_of

_URL: Final = re.compile(
    rb"(?P<scheme>(?i:https?))://(?:[^/?#]*@)?(?P<authority>[^/?#]*)(?P<target>[^#]*)(?:#.*)?"
)
_HOP_BY_HOP: Final = frozenset(
    {b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"te", b"trailer"}
    | {b"transfer-encoding", b"content-length", b"upgrade"}
)


class Origin(NamedTuple):
    destination: Destination
    is_secure: bool


class Request(NamedTuple):
    """What is sent on. `target` is a path, and `fields` have the real values if any are due."""

    origin: Origin
    target: bytes
    fields: Fields
    is_upgrade: bool


def tunnel_destination(head: RequestHead) -> Destination:
    return _parse_authority(head.target, None)


def prepare(head: RequestHead, tunnel: Origin | None, broker: Broker | None) -> Request:
    """`tunnel` is where the connection leads; without one the request names a whole URL."""
    origin, target = _origin_and_target(head, tunnel)
    destination = origin.destination
    authority = head.headers.get("host", str(destination)).encode("latin-1")
    # Hosts share addresses, and are told apart by this header alone.
    named = _parse_authority(authority, destination.port)
    if named not in spellings_of(destination):
        raise Denied(f"a request to {destination} named another host, {named}")

    is_upgrade = head.headers.get("upgrade", "").lower() == "websocket"
    fields = end_to_end(head, b"host")
    if broker and broker.serves(destination):
        target, fields = _brokered(broker, origin, target, fields, is_upgrade)
    fields.insert(0, (b"Host", authority))
    if head.chunked:
        fields.append((b"Transfer-Encoding", b"chunked"))
    elif "content-length" in head.headers:
        fields.append((b"Content-Length", b"%d" % (head.length or 0)))
    if is_upgrade:
        fields += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    return Request(Origin(named, origin.is_secure), target, fields, is_upgrade)


def end_to_end(head: Head, *also_without: bytes) -> Fields:
    """The headers that are not about this one connection, or about the framing on it."""
    options = head.headers.get("connection", "").encode("latin-1").lower().split(b",")
    dropped = _HOP_BY_HOP.union(map(bytes.strip, options), also_without)
    return [field for field in head.fields if field[0].lower() not in dropped]


def _brokered(
    broker: Broker, origin: Origin, target: bytes, fields: Fields, is_upgrade: bool
) -> tuple[bytes, Fields]:
    destination = origin.destination
    filled = broker.fill(destination, target, fields)
    dropped = {b"accept-encoding"}
    if filled != (target, fields):
        if not (origin.is_secure or is_loopback(destination.host)):
            raise Denied(f"a brokered key is not sent to {destination} over plain HTTP")
        if is_upgrade:
            raise Denied(f"a brokered key is not sent to {destination} to open a WebSocket")
        # An echo that is fetched in parts would show the value in none of them.
        dropped |= {b"range", b"if-range"}
    target, fields = filled
    kept = [field for field in fields if field[0].lower() not in dropped]
    return target, [*kept, (b"Accept-Encoding", b"identity")]


def _origin_and_target(head: RequestHead, tunnel: Origin | None) -> tuple[Origin, bytes]:
    if tunnel and (head.target.startswith(b"/") or head.target == b"*"):
        return tunnel, head.target
    if not (url := _URL.fullmatch(head.target)):
        raise BadMessage("this is a proxy: ask for a whole http:// URL, or use CONNECT")
    is_secure = url["scheme"].lower() == b"https"
    origin = Origin(_parse_authority(url["authority"], 443 if is_secure else 80), is_secure)
    if tunnel not in (None, origin):
        raise Denied(f"a request in a tunnel named another host, {origin.destination}")
    return origin, b"/" + url["target"].removeprefix(b"/")


def _parse_authority(authority: bytes, default_port: int | None) -> Destination:
    """As an entry of the list is read, so that whatever can be listed can be asked for."""
    try:
        host, ports, wildcard = HostPattern.parse(authority.decode("latin-1"))
    except ValueError as error:
        raise BadMessage(f"the host is malformed: {error}") from None
    port = default_port if ports == WEB_PORTS else ports[0]
    if wildcard or not port:
        raise BadMessage("a host and a port were expected")
    return Destination(host, port)
