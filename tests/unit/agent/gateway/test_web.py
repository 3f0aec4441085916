"""An HTTP connection and its slot, over a real socket and on the virtual clock."""

import random
import socket
import time

import h11
import pytest
import trio
import trio.testing

from paddock_agent.gateway import bodies
from paddock_agent.gateway.arrivals import Arrivals
from paddock_agent.gateway.connections import GREETING_SECONDS, IDLE_SECONDS, ConnectionLimiter
from paddock_agent.gateway.web import serve_requests
from paddock_supervisor.base.budget import ARRIVAL_SECONDS, Budget

HOUR = 3600
LARGE = bytes(range(256)) * 40_000
GET = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"
POST = b"POST / HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture
async def connect(nursery, autojump_clock):
    """Serves a handler on one socket. Returns the other, and an event for the connection's end."""
    ours, theirs = map(trio.SocketStream, trio.socket.socketpair(socket.AF_UNIX))
    limiter, arrivals, ended = ConnectionLimiter(1), Arrivals(), trio.Event()

    async def serve(handle):
        async with theirs:
            with (slot := limiter.admit()).scope:
                await serve_requests(handle, arrivals, theirs, slot)
        ended.set()

    def connect(handle):
        nursery.start_soon(limiter.idle.run)
        nursery.start_soon(arrivals.run)
        nursery.start_soon(serve, handle)
        return ours, ended

    async with ours:
        yield connect


async def echo(http):
    http.slot.mark_busy()
    budget = Budget()
    try:
        await http.respond(200, await bodies.read_message(http, budget))
    finally:
        assert budget.used == 0


async def until_closed(client):
    return b"".join([chunk async for chunk in client])


def responses(data):
    """The status and body of each, as another parser reads them."""
    found = []
    while data:
        parser = h11.Connection(h11.CLIENT)
        parser.send(h11.Request(method="GET", target="/", headers=[("Host", "x")]))
        parser.receive_data(data)
        parser.receive_data(b"")
        head, *parts = iter(parser.next_event, h11.EndOfMessage())
        found.append((head.status_code, b"".join(part.data for part in parts)))
        data = parser.trailing_data[0]
    return found


async def test_an_anonymous_connection_has_one_deadline_for_its_whole_head(connect, autojump_clock):
    client, ended = connect(echo)
    with pytest.raises(trio.BrokenResourceError):
        for byte in GET:
            await client.send_all(bytes([byte]))
            await trio.sleep(7)
    assert ended.is_set() and trio.current_time() < GREETING_SECONDS + 7


async def test_only_the_time_after_the_last_answer_counts_as_idle(connect, autojump_clock):
    async def slow(http):
        http.slot.mark_busy()
        await trio.sleep(HOUR)
        await http.begin(200)
        await http.write(LARGE)
        await http.end()

    client, _ = connect(slow)
    await client.send_all(GET)
    assert responses(await until_closed(client)) == [(200, LARGE)]
    assert trio.current_time() == HOUR + IDLE_SECONDS


async def test_a_pipeline_is_answered_in_order_up_to_a_smuggled_length(connect, autojump_clock):
    client, _ = connect(echo)
    await client.send_all(
        POST + b"Content-Length: 3\r\n\r\none"
        b"%bTransfer-Encoding: chunked\r\n\r\n1\r\nt\r\n2;x\r\nwo\r\n0\r\n\r\n"
        b"%bConnection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 5\r\n\r\nthree"
        b"%bContent-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n%b"
        % (POST, POST, POST, GET)
    )
    *served, (status, _) = responses(await until_closed(client))
    assert (served, status) == ([(200, b"one"), (200, b"two"), (200, b"three")], 400)


async def test_a_client_that_expects_is_asked_for_its_body(connect, autojump_clock):
    client, _ = connect(echo)
    await client.send_all(POST + b"Expect: 100-Continue\r\nContent-Length: 2\r\n\r\n")
    assert await client.receive_some() == b"HTTP/1.1 100 Continue\r\n\r\n"
    await client.send_all(b"ok")
    assert responses(await until_closed(client)) == [(200, b"ok")]


async def test_a_client_that_expects_is_refused_without_its_body(connect, autojump_clock):
    async def refuse(http):
        await http.discard_body()
        await http.respond(401)

    client, _ = connect(refuse)
    await client.send_all(POST + b"Expect: 100-continue\r\nContent-Length: 99\r\n\r\n")
    answer = await until_closed(client)
    assert responses(answer) == [(401, b"")] and b"connection: close" in answer
    assert trio.current_time() == 0


@pytest.mark.parametrize(("pause", "ends_at"), [(HOUR, 30), (29, 300)])
async def test_a_body_that_stalls_or_trickles_has_a_deadline(
    connect, autojump_clock, nursery, pause, ends_at
):
    async def trickle():
        while trio.current_time() < ends_at:
            await client.send_all(b" ")
            await trio.sleep(pause)

    client, _ = connect(echo)
    await client.send_all(POST + b"Content-Length: 999\r\n\r\n")
    nursery.start_soon(trickle)
    assert responses(await until_closed(client))[0][0] == 408
    assert trio.current_time() == ends_at


@pytest.mark.parametrize(
    "sent, body, is_finished",
    [
        (GET, b"{}", True),
        (GET, LARGE, False),
        (GET + GET[:5], b"{}", False),
        (b"GET / HTTP/1.0\r\n\r\n", b"{}", False),
    ],
    ids=["quiet", "unsent", "pipelined", "closing"],
)
async def test_a_response_sent_at_once_says_whether_work_is_left(
    connect, autojump_clock, sent, body, is_finished
):
    said = []

    async def handle(http):
        http.respond_at_once(200, body)
        said.append(http.is_complete)
        await http.flush()

    client, _ = connect(handle)
    await client.send_all(sent)
    assert responses(await until_closed(client)) == [(200, body)]
    assert said == [is_finished]


class EchoFromElsewhere:
    """Answers from another task, as the MCP face does. `steps` are the beginnings and the ends."""

    def __init__(self, nursery):
        self.nursery, self.steps, self.tasks = nursery, [], []

    def __call__(self, http):
        self.tasks.append(trio.lowlevel.current_task())
        if http.head.length > http.reader.unread_bytes:
            return self.read_first(http)
        return self.submit(http, http.reader.read_buffered())

    async def read_first(self, http):
        self.submit(http, await bodies.read_message(http, Budget()))

    def submit(self, http, body):
        if body == b"raise":
            raise ZeroDivisionError
        answered = trio.Event()

        async def answer():
            http.respond_at_once(200, body)
            answered.set()

        async def resume():
            await answered.wait()
            await http.flush()

        self.steps.append(("begin", body))
        http.resume, http.on_end = resume, lambda: self.steps.append(("end", body))
        self.nursery.start_soon(answer)


def posting(body):
    return b"%bContent-Length: %d\r\n\r\n%b" % (POST, len(body), body)


async def send_each(client, pieces):
    for piece in pieces:
        await client.send_all(piece)
        await trio.testing.wait_all_tasks_blocked()


async def test_whole_requests_that_follow_an_answer_do_not_wake_the_task(connect, nursery):
    client, _ = connect(handler := EchoFromElsewhere(nursery))
    await send_each(client, map(posting, (b"1", b"22", b"333")))
    await client.send_eof()
    assert responses(await until_closed(client)) == [(200, b"1"), (200, b"22"), (200, b"333")]
    first, second, third = handler.tasks
    assert first is not second is third


async def test_a_request_is_never_dated_before_it_was_sent(connect, nursery):
    """With an earlier date, it could rely on a check of the file limit that is out of date."""
    echo_from_elsewhere, dates = EchoFromElsewhere(nursery), []

    def handle(http):
        dates.append(http.arrived_at)
        return echo_from_elsewhere(http)

    client, _ = connect(handle)
    await send_each(client, [posting(b"first")])
    for _ in range(3):
        before = time.perf_counter()
        await send_each(client, [posting(b"next")])
        assert before <= dates[-1] <= time.perf_counter()


@pytest.mark.parametrize("seed", range(20))
async def test_requests_begin_and_end_in_turn_however_they_are_cut(connect, nursery, seed):
    draw = random.Random(seed)
    sent = [b"%d" % number * draw.randint(1, 12) for number in range(12)]
    pieces = [b""]
    for request in map(posting, sent):
        cut = draw.choice([0, 0, 0, draw.randrange(len(request)), len(request) - 1])
        pieces[-1] += request[:cut]
        pieces += [request[cut:]] if draw.random() < 0.3 else [request[cut:], b""]
    client, _ = connect(handler := EchoFromElsewhere(nursery))
    await send_each(client, pieces)
    await client.send_eof()
    assert responses(await until_closed(client)) == [(200, body) for body in sent]
    assert handler.steps == [(step, body) for body in sent for step in ("begin", "end")]


async def test_a_handler_that_raises_in_another_task_fails_its_own_connection(nursery):
    ours, theirs = map(trio.SocketStream, trio.socket.socketpair(socket.AF_UNIX))
    nursery.start_soon((arrivals := Arrivals()).run)
    nursery.start_soon(send_each, ours, map(posting, (b"first", b"raise")))
    handler = EchoFromElsewhere(nursery)
    async with ours, theirs:
        with pytest.raises(ZeroDivisionError):
            await serve_requests(handler, arrivals, theirs, ConnectionLimiter(1).admit())
    assert handler.tasks[1] is not trio.lowlevel.current_task()
    assert handler.steps == [("begin", b"first"), ("end", b"first")]


async def test_a_client_that_does_not_read_is_closed(connect, autojump_clock):
    async def flood(http):
        http.slot.mark_busy()
        await http.respond(200, LARGE)

    client, ended = connect(flood)
    await client.send_all(GET)
    await ended.wait()
    assert trio.current_time() == IDLE_SECONDS


async def test_nothing_follows_a_write_that_was_cut_short(connect, autojump_clock):
    async def impatient(http):
        await http.begin(200)
        with trio.move_on_after(1):
            await http.write(LARGE)
        await http.end()

    client, ended = connect(impatient)
    await client.send_all(GET)
    await ended.wait()
    with pytest.raises(h11.RemoteProtocolError, match="without sending complete"):
        responses(await until_closed(client))


async def test_http_1_0_gets_a_stream_without_chunks(connect, autojump_clock):
    async def stream(http):
        await http.begin(200)
        await http.write(b"plain")
        await http.end()

    client, _ = connect(stream)
    await client.send_all(b"GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n")
    assert (await until_closed(client)).endswith(b"connection: close\r\n\r\nplain")


async def test_anonymous_connections_are_closed_before_idle_ones_and_busy_ones_never():
    limiter = ConnectionLimiter(3)
    busy, idle, anonymous = (limiter.admit() for _ in range(3))
    busy.mark_busy()
    idle.mark_busy()
    idle.mark_idle()
    gone = []
    for _ in range(2):
        limiter.admit().mark_busy()
        gone.append([each.scope.cancel_called for each in (busy, idle, anonymous)])
    assert gone == [[False, False, True], [False, True, True]]
    assert limiter.admit() is None


async def test_newcomers_do_not_displace_each_other_while_others_are_idle():
    limiter = ConnectionLimiter(64)
    for slot in [limiter.admit() for _ in range(64)]:
        slot.mark_busy()
        slot.mark_idle()
    newcomers = [limiter.admit() for _ in range(8)]
    assert not any(each.closed for each in newcomers)
    for _ in range(100):
        limiter.admit()
    assert len(limiter.slots) - len(limiter.anonymous) == 55


async def test_a_refused_body_has_a_deadline_too(connect, nursery, autojump_clock):
    async def refuse(http):
        http.slot.mark_busy()
        await http.discard_body()

    async def trickle():
        for _ in range(ARRIVAL_SECONDS // 7):
            await trio.sleep(7)
            await client.send_all(b"x")

    client, _ = connect(refuse)
    await client.send_all(POST + b"Content-Length: 9999\r\n\r\n")
    nursery.start_soon(trickle)
    assert responses(await until_closed(client)) == [
        (408, b"the body took more than 300 s to arrive\n")
    ]
