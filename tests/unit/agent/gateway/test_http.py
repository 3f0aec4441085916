"""The MCP face's refusals, which need no server behind it."""

import gc
import socket
import weakref
from types import SimpleNamespace

import pytest
import trio

from paddock_agent.gateway.arrivals import Arrivals
from paddock_agent.gateway.connections import ConnectionLimiter
from paddock_agent.gateway.http import HttpFace
from paddock_agent.gateway.web import serve_requests
from paddock_supervisor.base.budget import Budget

PING = b'{"id":1,"method":"ping"}'
REQUEST = (
    b"POST /mcp/s HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer right\r\n"
    b"Content-Type: application/json\r\nMcp-Session-Id: ended\r\n"
    b"Content-Length: %d\r\n\r\n%b" % (len(PING), PING)
)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    ("old", "new", "status", "is_recorded"),
    [
        (b"right", b"wrong", 401, False),
        (b"POST", b"PUT", 405, False),
        (b"application/json", b"text/plain", 415, True),
        (b'"ping"}', b'"ping" ', 400, True),
        (b"", b"", 404, True),
    ],
)
async def test_a_refused_request_is_freed_with_its_connection(
    nursery, no_collector, old, new, status, is_recorded
):
    recorded = []
    environment = SimpleNamespace(
        budget=Budget(),
        identity=SimpleNamespace(harness_token="right"),
        sessions=SimpleNamespace(record_refusal=lambda server, *_: recorded.append(server)),
    )
    face, readers = HttpFace(environment, open_to_local=False), []

    def handle(http):
        readers.append(weakref.ref(http.reader))
        return face.handle(http)

    nursery.start_soon((arrivals := Arrivals()).run)
    ours, theirs = map(trio.SocketStream, trio.socket.socketpair(socket.AF_UNIX))
    async with ours, theirs:
        await ours.send_all(REQUEST.replace(old, new))
        await ours.send_eof()
        await serve_requests(handle, arrivals, theirs, ConnectionLimiter(1).admit())
        assert (await ours.receive_some()).startswith(b"HTTP/1.1 %d" % status)
    assert [reader() for reader in readers] == [None]
    assert recorded == ["s"] * is_recorded and environment.budget.used == 0
