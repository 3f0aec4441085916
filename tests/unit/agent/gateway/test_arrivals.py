import socket
from contextlib import closing

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from paddock_agent.gateway.arrivals import Arrivals, Incoming


@pytest.fixture
async def pair(nursery):
    ours, theirs = map(trio.SocketStream, trio.socket.socketpair(socket.AF_UNIX))
    nursery.start_soon((arrivals := Arrivals()).run)
    async with ours, theirs:
        with closing(Incoming(theirs, arrivals)) as incoming:
            yield ours, incoming


async def test_bytes_that_are_left_unread_keep_nothing_running_and_are_not_lost(pair):
    client, incoming = pair
    await client.send_all(b"abc")
    assert await incoming.receive_some(1) == b"a"
    with trio.fail_after(10):
        await wait_all_tasks_blocked()
    await client.send_eof()
    assert [await incoming.receive_some(1) for _ in range(4)] == [b"b", b"c", b"", b""]


async def test_a_wait_can_be_woken_or_cancelled_and_a_read_waits_on(pair):
    client, incoming = pair
    with trio.move_on_after(0):
        await incoming.wait()
    pieces = []

    async def read():
        await incoming.wait()
        pieces.append("woken")
        pieces.append(await incoming.receive_some(9))

    async with trio.open_nursery() as readers:
        readers.start_soon(read)
        for _ in range(2):
            await wait_all_tasks_blocked()
            incoming.wake()
        await wait_all_tasks_blocked()
        assert pieces == ["woken"]
        await client.send_all(b"abc")
    assert pieces == ["woken", b"abc"]
