"""Which host a client's first bytes ask for, and so where its connection may lead.

Many sites can share an address, and the name in a TLS hello or a `Host` header chooses among them.
The hello is read by RFC 8446 and RFC 6066. The `ssl` module could report its name, but it prints a
traceback for each one that is not ASCII.
"""

import io
import re
from collections.abc import Iterator
from typing import Final, NamedTuple

from paddock_protocol.confinement import WEB_PORTS, Destination, canonical_host
from paddock_supervisor.egress.dialing import Traffic
from paddock_supervisor.egress.hosts import Denied, HostRoute, Hosts
from paddock_supervisor.egress.streams import ProxyStream

# The 3 distinguishes a record from the length with which a database's message begins.
HANDSHAKE_RECORD: Final = b"\x16\x03"
# A host may pass over these, and read the hello behind them.
_OTHER_RECORDS: Final = (b"\x14\x03", b"\x15\x03", b"\x17\x03")
_RECORD_HEAD_BYTES: Final = 5
_MOST_BYTES: Final = 64 * 1024
_CLIENT_HELLO: Final = b"\x01"
_SERVER_NAME: Final = b"\x00\x00"

_HTTP_PORT, _HTTPS_PORT = WEB_PORTS
_HTTP2_PREFACE: Final = b"PRI * HTTP/2.0\r\n"
_REQUEST_LINE: Final = re.compile(rb"(?!CONNECT )[A-Z]+ \S+ HTTP/1\.[01]\r\n")
_HOST_HEADER: Final = re.compile(rb"(?i)\r\nhost:[ \t]*(\[[^]\s]*\]|[^:\s]+)")


class Opening(NamedTuple):
    traffic: Traffic
    name: str | None = None


async def read_opening(client: ProxyStream, dialled: Destination) -> Opening:
    """Read on from what the client has sent so far, and put it all back.

    Raises `Denied` for a name or a hello that can't be read, since the host might read it anyway.
    """
    seen = bytearray(await client.receive_some() if client.unread else b"")
    records = (HANDSHAKE_RECORD, *_OTHER_RECORDS)
    if len(seen) == 1 and any(kind.startswith(seen) for kind in records):
        seen += await client.receive_some()
    try:
        if seen.startswith(records):
            name, *others = list(_names_in(await _read_hello(client, seen))) or [""]
            if others:
                raise ValueError("it has several names")
            return Opening("tls", canonical_host(name) if name else None)
        if _is_http(seen, dialled.port):
            name = await _read_host_header(client, seen)
            return Opening("http", canonical_host(name) if name else None)
        return Opening("other")
    except ValueError:
        raise Denied(f"a connection to {dialled} began with a malformed name or hello") from None
    finally:
        client.put_back(bytes(seen))


def choose_route(routes: list[HostRoute], hosts: Hosts, opening: Opening) -> HostRoute:
    """The allowed route that the client asks for. Raises `Denied` if there is none."""
    allowed = [each for each in routes if each.destination in hosts]
    named = [each for each in routes if each.destination.host == opening.name]
    by_address = [each for each in allowed if not each.is_by_name]
    if opening.name:
        fitting = [each for each in named if each in allowed] + by_address
    elif opening.traffic == "tls":
        # A client leaves the name out when it was given an address. Some do for databases too.
        fitting = by_address + [each for each in allowed if each.destination.port != _HTTPS_PORT]
    else:
        fitting = allowed
    if fitting:
        return fitting[0]
    if named or not allowed:
        raise hosts.denial_of((named or routes)[0].destination)
    asked = f"another host, {opening.name}" if opening.name else "no host"
    raise Denied(f"a connection to {allowed[0].destination} named {asked}")


def _is_http(seen: bytearray, port: int) -> bool:
    """On port 80 anything is, since the first bytes of a slow request do not look like HTTP."""
    if port == _HTTP_PORT:
        return bool(seen) and not seen.startswith(_HTTP2_PREFACE)
    return bool(_REQUEST_LINE.match(seen))


async def _read_host_header(client: ProxyStream, seen: bytearray) -> str:
    """This only chooses the route. Each request is then checked against it by a real parser."""
    while b"\n\r\n" not in seen and len(seen) < _MOST_BYTES:
        if not (piece := await client.receive_some()):
            break
        seen += piece
    found = _HOST_HEADER.search(seen.partition(b"\r\n\r\n")[0])
    return found[1].decode("ascii") if found else ""


async def _read_hello(client: ProxyStream, seen: bytearray) -> io.BytesIO:
    """Read the hello, which may span many records. The raw bytes are added to `seen`."""

    async def read_to(end: int) -> None:
        while len(seen) < end:
            if not (piece := await client.receive_some()):
                raise ValueError("it is cut short")
            seen.extend(piece)

    message, start = bytearray(), 0
    while len(message) < 4 + int.from_bytes(message[1:4]):
        content = start + _RECORD_HEAD_BYTES
        await read_to(content)
        end = content + int.from_bytes(seen[content - 2 : content])
        if not seen.startswith(HANDSHAKE_RECORD, start) or end > _MOST_BYTES:
            raise ValueError("it is no handshake, or too long")
        await read_to(end)
        message += seen[content:end]
        start = end
    if not message.startswith(_CLIENT_HELLO):
        raise ValueError("it is no hello")
    return io.BytesIO(_field(io.BytesIO(message[1:]), 3))


def _names_in(hello: io.BytesIO) -> Iterator[str]:
    # The version and the random; then the session, the ciphers and the compressions.
    hello.seek(2 + 32)
    for length_bytes in (1, 2, 1):
        _field(hello, length_bytes)
    extensions = io.BytesIO(_field(hello, 2))
    while kind := extensions.read(2):
        extension = io.BytesIO(_field(extensions, 2))
        if kind == _SERVER_NAME:
            entries = io.BytesIO(_field(extension, 2))
            while entries.read(1):
                yield _field(entries, 2).decode("ascii")


def _field(source: io.BytesIO, length_bytes: int) -> bytes:
    """Read a field that follows its length. It is empty at the end, as without extensions."""
    length = int.from_bytes(source.read(length_bytes))
    if len(content := source.read(length)) < length:
        raise ValueError("a field is cut short")
    return content
