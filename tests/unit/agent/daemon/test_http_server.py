"""What Paddock changes in Hypercorn's connection, over a real socket and on the virtual clock."""

import socket

import h2.connection
import h11
import pytest
import trio

from paddock_agent.daemon.http_server import http_handler

HOUR = 3600
IDLE = 120
SOCKET_ROOM = 4096
BODY = bytes(range(256)) * 40_000
REQUEST = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"
START = {"type": "http.response.start", "status": 200, "headers": []}


def part(body, more=False):
    return {"type": "http.response.body", "body": body, "more_body": more}


@pytest.fixture
async def connect(nursery):
    """Serves an app on one socket. Returns the other, and an event for the connection's end."""
    ours, theirs = map(trio.SocketStream, trio.socket.socketpair(socket.AF_UNIX))
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_ROOM)
    ended = trio.Event()

    async def serve(app):
        async with theirs:
            await http_handler(app)(theirs)
        ended.set()

    def connect(app):
        nursery.start_soon(serve, app)
        return ours, ended

    async with ours:
        yield connect


async def fetch_until_closed(client):
    """The body of a response, which must be well formed and complete."""
    parser = h11.Connection(h11.CLIENT)
    await client.send_all(REQUEST)
    parser.receive_data(b"".join([chunk async for chunk in client]))
    parser.receive_data(b"")
    events = iter(parser.next_event, h11.EndOfMessage())
    return b"".join(event.data for event in events if isinstance(event, h11.Data))


async def test_a_connection_that_says_nothing_is_closed(connect, autojump_clock):
    client, _ = connect(None)
    assert await client.receive_some() == b""
    assert trio.current_time() == IDLE


async def test_only_the_time_after_the_last_answer_counts_as_idle(connect, autojump_clock):
    async def app(scope, receive, send):
        await trio.sleep(HOUR)
        await send(START)
        await send(part(BODY))

    client, _ = connect(app)
    assert await fetch_until_closed(client) == BODY
    assert trio.current_time() == HOUR + IDLE


async def test_a_cancelled_task_leaves_no_half_of_a_write(connect, autojump_clock):
    async def app(scope, receive, send):
        await send(START)
        with trio.CancelScope() as cancelled:
            cancelled.cancel()
            await send(part(BODY, more=True))
        await send(part(b"last"))

    client, _ = connect(app)
    assert await fetch_until_closed(client) == b"last"


async def test_an_idle_client_that_does_not_read_is_closed(connect, autojump_clock):
    async def app(scope, receive, send):
        await send(START)
        await send(part(BODY[: 3 * SOCKET_ROOM]))

    client, ended = connect(app)
    # Over HTTP/2 a request ends while its last frame is still unwritten.
    http2 = h2.connection.H2Connection()
    http2.initiate_connection()
    target = {":method": "GET", ":path": "/", ":scheme": "http", ":authority": "localhost"}
    http2.send_headers(1, list(target.items()), end_stream=True)
    await client.send_all(http2.data_to_send())
    with trio.fail_after(IDLE + 1):
        await ended.wait()
