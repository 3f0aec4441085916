"""Faults of the HTTP+SSE transport, whose one stream is the session."""

import pytest

from paddock_protocol import limits
from tests.support.harness import refusal_of, text_of
from tests.support.waiting import PATIENCE, eventually


@pytest.fixture
def streams(stand_in):
    """Makes the stand-in an SSE server, and holds the stream of each of its sessions."""
    streams = []

    @stand_in.on("GET")
    def open_session(exchange):
        streams.append(exchange)
        exchange.stream(b"event: endpoint\ndata: post?session=%d\n\n" % (len(streams) - 1)).hold()

    @stand_in.on("*")
    def answer_on_the_stream(exchange):
        exchange.reply(202)
        if exchange.id is not None:
            stream = streams[int(exchange.path.removeprefix("/post?session="))]
            stream.send(exchange.answer(stand_in.result(exchange)))

    return streams


@pytest.fixture
def harness(paddock, stand_in, streams):
    return paddock.connect(url=stand_in.url, transport="sse")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda post, stream: (post.reply(202), stream.end()), "ended its event stream"),
        (lambda post, stream: (post.reply(202), stream.cut()), "cut short"),
        (lambda post, stream: post.reply(404, b"No such session"), "ended the session"),
    ],
    ids=["ended", "cut", "disowned"],
)
def test_a_reconnection_is_a_new_session(stand_in, streams, harness, fault, cause):
    stand_in.on("tools/call")(lambda exchange: fault(exchange, streams[0]))
    response = harness.call("echo")
    assert refusal_of(response) == "mcp_unavailable"
    assert cause in response["error"]["message"]
    del stand_in.handlers["tools/call"]
    assert text_of(harness.call("echo")) == "fine"
    for kind in ("initialize", "tools/call"):
        assert [e.path for e in stand_in.seen(kind)] == ["/post?session=0", "/post?session=1"]


def test_a_refused_post_fails_its_call_alone(stand_in, streams, harness):
    stand_in.on("tools/call")(lambda exchange: exchange.reply(503))
    assert "HTTP 503" in harness.call("echo")["error"]["message"]
    assert harness.tool_names() == ["echo"]
    assert len(streams) == 1


def test_an_oversized_event_fails_its_call_alone(stand_in, streams, harness):
    @stand_in.on("tools/call")
    def flood(exchange):
        exchange.reply(202)
        tail = b'"},"jsonrpc":"2.0","id":%d}\n\n' % exchange.id
        streams[0].send(b'data: {"result":{"x":"', b"x" * limits.MESSAGE_BYTES, tail)

    assert refusal_of(harness.call("echo")) == "mcp_limit_exceeded"
    assert harness.tool_names() == ["echo"]
    assert len(streams) == 1


def test_a_stream_that_names_no_endpoint_is_told_apart(paddock, stand_in):
    stand_in.on("GET")(lambda exchange: exchange.stream(b": hello\n\n").end())
    assert "names no endpoint" in paddock.check(url=stand_in.url, transport="sse")["message"]


def test_a_fence_cancels_the_calls_and_closes_the_stream(paddock, stand_in, streams):
    stand_in.on("tools/call")(lambda exchange: exchange.reply(202))
    server = paddock.add(url=stand_in.url, transport="sse")
    paddock.harness(server).send_call("echo")
    eventually(lambda: stand_in.seen("tools/call"))
    paddock.daemon.put(server)
    assert streams[0].hung_up.wait(PATIENCE)
    assert stand_in.seen("notifications/cancelled")


def test_a_stream_that_ends_under_load_fails_each_call_cleanly(stand_in, streams, harness):
    calls = []
    for _ in range(5):
        calls += [harness.send_call("echo") for _ in range(40)]
        streams[-1].end()
        calls += [harness.send_call("echo") for _ in range(40)]
        eventually(lambda: "result" in harness.call("echo"))
    failures = [response for response in map(harness.response, calls) if "error" in response]
    assert {refusal_of(failure) for failure in failures} == {"mcp_unavailable"}
