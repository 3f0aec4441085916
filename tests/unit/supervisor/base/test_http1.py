import collections
import copy
import random

import pytest
import trio

from paddock_supervisor.base import http1
from paddock_supervisor.base.http1 import BadMessage, CutShort, RequestReader, ResponseReader

POST = b"POST /a HTTP/1.1\r\nHost: x\r\n"
CHUNKED = POST + b"Transfer-Encoding: chunked\r\n\r\n"


class Pieces(trio.abc.ReceiveStream):
    def __init__(self, data, sizes=lambda: 1 << 20):
        self.data, self.sizes = data, sizes

    async def receive_some(self, max_bytes):
        size = min(self.sizes(), max_bytes)
        piece, self.data = self.data[:size], self.data[size:]
        return piece

    async def aclose(self):
        pass


async def body_of(reader):
    body = b""
    while piece := await reader.read_some():
        body += piece
    return body


async def requests_in(stream):
    reader, found = RequestReader(stream), []
    while head := await reader.next_head():
        found.append((head.method, head.target, await body_of(reader)))
    return found


async def test_a_pipeline_is_read_the_same_wherever_it_is_cut():
    chance = random.Random(1)
    for _ in range(300):
        sent, wire = [], b""
        for number in range(chance.randint(1, 4)):
            words = [b"\r\n", b"\n", b"\r", b"0\r\n\r\n", b"GET / HTTP/1.1", b"a"]
            parts = chance.choices(words, k=chance.randint(0, 6))
            body = b"".join(parts)
            wire += chance.choice([b"", b"\r\n"]) + b"POST /%d HTTP/1.1\r\nHost: x\r\n" % number
            wire += chance.choice([b"", b"Connection: Upgrade\r\nUpgrade: h2c\r\n"])
            if chance.random() < 0.5:
                wire += b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
            else:
                wire += b"Transfer-Encoding: chunked\r\n\r\n"
                wire += b"".join(map(http1.encode_chunk, parts))
                wire += chance.choice([http1.LAST_CHUNK, b"0;a=b\r\nLate: header\r\n\r\n"])
            sent.append(("POST", b"/%d" % number, body))
        most = chance.choice([1, 3, 40, 4000])
        assert await requests_in(Pieces(wire, lambda n=most: chance.randint(1, n))) == sent


@pytest.mark.parametrize(
    "wire",
    [
        POST + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        POST + b"Transfer-Encoding: chunked\r\nContent-Length: 5\r\n\r\n0\r\n\r\n",
        POST + b"Content-Length: 1\r\nContent-Length: 1\r\n\r\na",
        POST + b"Content-Length: 1, 1\r\n\r\na",
        POST + b"Content-Length: +1\r\n\r\na",
        POST + b"Content-Length: -1\r\n\r\n",
        POST + b"Content-Length: 0x1\r\n\r\na",
        POST + b"Content-Length:\r\n\r\n",
        POST + b"Content-Length : 1\r\n\r\na",
        POST + b"Content-Length: 99999999999999999999999\r\n\r\n",
        POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        POST + b"Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        POST + b"Transfer-Encoding: xchunked\r\n\r\n0\r\n\r\n",
        POST + b"Transfer-Encoding:\r\n\r\n",
        POST + b"A: b\r\n Content-Length: 1\r\n\r\na",
        POST + b"A: b\nContent-Length: 1\r\n\r\na",
        POST + b"A: b\r\n\nGET / HTTP/1.1\r\n\r\n",
        POST + b"A: b\0\r\n\r\n",
        POST + b"Host: y\r\n\r\n",
        b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"GET / HTTP/2.0\r\n\r\n",
        b"GET /\r\n\r\n",
        b"CONNECT x:1 HTTP/1.1\r\nContent-Length: 1\r\n\r\na",
        CHUNKED + b"1\na\r\n0\r\n\r\n",
        CHUNKED + b"1\r\nab\r\n0\r\n\r\n",
        CHUNKED + b"1;a\nb\r\na\r\n0\r\n\r\n",
        CHUNKED + b"fffffffffffffffff\r\n",
        CHUNKED + b"0\r\n\nGET / HTTP/1.1\r\n\r\n",
    ],
)
async def test_what_could_be_framed_in_two_ways_is_refused(wire):
    with pytest.raises(BadMessage) as caught:
        await requests_in(Pieces(wire))
    assert not isinstance(caught.value, CutShort)


@pytest.mark.parametrize(
    "start, filler",
    [
        (b"GET /", b"a"),
        (b"", b"\r\n"),
        (POST + b"A: ", b"a"),
        (POST, b"A: b\r\n"),
        (CHUNKED + b"1;", b"a"),
        (CHUNKED + b"0\r\n", b"A: b\r\n"),
    ],
)
async def test_all_but_the_body_is_bounded(start, filler):
    stream = Pieces(start + filler * 1_000_000)
    with pytest.raises(BadMessage) as caught:
        await requests_in(stream)
    assert caught.value.status == 431 and len(stream.data) > 700_000


@pytest.mark.parametrize("wire", [POST, POST + b"Content-Length: 2\r\n\r\na", CHUNKED + b"1\r\na"])
async def test_a_message_that_is_cut_short_is_not_taken_for_whole(wire):
    with pytest.raises(CutShort):
        await requests_in(Pieces(wire))


async def test_a_head_that_is_like_the_last_is_read_as_if_it_were_the_first():
    async def read(reader):
        try:
            head = await reader.next_head()
            found = copy.deepcopy(head), await body_of(reader)
        except BadMessage as error:
            return str(error)
        head.fields.clear()
        head.headers.clear()
        return found

    lengths = [b"2", b"12", b"0", b"02", b"2 ", b"2a", b"", b"-2", b"9" * 30, b"2\r\nA: b"]
    lengths += [b"2\r\nContent-Length: 3", b"2\r\nTransfer-Encoding: chunked"]
    for layout in (b"Content-Length: %b\r\n\r\n", b"content-length: %b\r\nB: c\r\n\r\n"):
        for length in lengths:
            first, second = POST + layout % b"2" + b"ab", POST + layout % length + b"x" * 12
            sizes = iter([len(first), len(first), 999, 999])
            reader = RequestReader(Pieces(first + first + second, sizes.__next__))
            assert await read(reader) == await read(reader)
            assert await read(reader) == await read(RequestReader(Pieces(second)))


async def test_a_tunnel_gets_the_bytes_that_came_with_its_head():
    reader = RequestReader(Pieces(b"CONNECT x:443 HTTP/1.1\r\nHost: x:443 \r\n\r\n\x16\3\r\n\r\n"))
    head = await reader.next_head()
    assert (head.method, head.target, head.headers) == ("CONNECT", b"x:443", {"host": "x:443"})
    assert reader.take_unread() == b"\x16\3\r\n\r\n"


@pytest.mark.parametrize(
    "method, head, body, rest",
    [
        ("GET", b"200 OK\r\nContent-Length: 2", b"re", b"st"),
        ("GET", b"200 OK", b"rest", b""),
        ("HEAD", b"200 OK\r\nContent-Length: 2", b"", b"rest"),
        ("GET", b"304 Not Modified\r\nTransfer-Encoding: chunked", b"", b"rest"),
        ("GET", b"204", b"", b"rest"),
        ("POST", b"100 Continue", b"", b"rest"),
        ("GET", b"101 Switching\r\nConnection: upgrade\r\nUpgrade: websocket", b"", b"rest"),
        ("CONNECT", b"200 OK", b"", b"rest"),
        ("CONNECT", b"403 No\r\nContent-Length: 4", b"rest", b""),
    ],
)
async def test_a_response_has_the_body_that_its_request_and_status_allow(method, head, body, rest):
    reader = ResponseReader(Pieces(b"HTTP/1.1 %b\r\n\r\nrest" % head))
    assert (await reader.next_head(method)).status == int(head[:3])
    assert (await body_of(reader), reader.take_unread()) == (body, rest)


@pytest.mark.parametrize("value", [b"a\r\nB: c", b"a\n", b"\r"])
def test_no_value_can_add_a_header(value):
    assert http1.encode_head(b"GET /", [(b"A", b"b")]) == b"GET /\r\nA: b\r\n\r\n"
    with pytest.raises(ValueError):
        http1.encode_head(b"GET /", [(b"A", value)])


@pytest.mark.parametrize(
    "wire",
    [
        b"\r\n" * 30_000 + POST + b"\r\n",
        CHUNKED + http1.encode_chunk(b"\n\r\n" * 5000) + http1.LAST_CHUNK,
    ],
    ids=["before a head", "in a chunk"],
)
async def test_blank_lines_do_not_keep_the_event_loop(wire, monkeypatch, nursery):
    turns, fed = [0], collections.Counter()

    async def count_turns():
        while True:
            turns[0] += 1
            await trio.lowlevel.checkpoint()

    feed = http1._feed
    monkeypatch.setattr(http1, "_feed", lambda *given: (fed.update(turns), feed(*given)))
    nursery.start_soon(count_turns)
    assert len(await requests_in(Pieces(wire))) == 1
    assert 0 < max(fed.values()) < 100
