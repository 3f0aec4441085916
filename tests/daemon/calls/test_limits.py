"""Each limit, at it and past it, in a daemon whose memory is capped."""

import contextlib
import json
import resource
import select
import socket

import pytest

from paddock_protocol import limits
from tests.support.daemon import data, definition, error
from tests.support.harness import refusal_of
from tests.support.waiting import eventually

DATA_CAP = 700 * limits.MIB


@pytest.fixture
def daemon(start_daemon):
    daemon = start_daemon()
    resource.prlimit(daemon.process.pid, resource.RLIMIT_DATA, (DATA_CAP, DATA_CAP))
    return daemon


@pytest.fixture
def open_socket(daemon):
    """Opens a session on mcp.sock; gives the connection and the daemon's greeting."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with contextlib.ExitStack() as stack:

        def open_socket():
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(60)
            connection.connect(str(daemon.runtime_dir / "mcp.sock"))
            connection.sendall(b'{"version":1,"server":"scripted"}\n')
            return connection, json.loads(connection.recv(4096))

        yield open_socket


def test_servers(daemon):
    servers = [definition(f"s{n}", command="true") for n in range(limits.SERVERS + 1)]
    too_many = daemon.api.put("mcp-config", json={"version": 1, "servers": servers})
    error(too_many, 409, "limit_exceeded")
    data(daemon.api.put("mcp-config", json={"version": 1, "servers": servers[:-2]}))
    data(daemon.api.post("mcp-servers", json=servers[-2]), 201)
    error(daemon.api.post("mcp-servers", json=servers[-1]), 409, "limit_exceeded")


def test_control_body(daemon):
    body = json.dumps(definition("padded", command="true")).ljust(limits.CONTROL_BODY_BYTES)
    for content in (body + " ", iter([body.encode(), b" "])):
        error(daemon.api.post("mcp-servers", content=content), 413, "request_too_large")
    data(daemon.api.post("mcp-servers", content=body), 201)


def test_sessions_and_the_longest_idle_makes_room(daemon, open_socket):
    server = daemon.add_scripted()
    idle = [daemon.harness(face="http", greet=False) for _ in range(2)]
    for harness in (*idle, idle[0]):
        harness.request("ping" if harness.lines else "initialize")
    for _ in range(limits.SESSIONS - 1):
        assert "id" in open_socket()[1]
    assert "result" in idle[0].request("ping")
    assert idle[1].statuses[idle[1].request("ping")["id"]] == 404

    last, welcome = open_socket()
    assert "id" in welcome
    assert refusal_of(open_socket()[1]) == "mcp_limit_exceeded"
    last.close()
    eventually(lambda: daemon.status(server)["sessions"] < limits.SESSIONS)
    assert "result" in daemon.harness().call("echo")


def test_the_process_with_the_most_sessions_gives_way(daemon, open_socket):
    daemon.add_scripted("scripted", "--ignore=prompts/list")
    earlier = daemon.harness()
    calling, *quiet = [open_socket()[0] for _ in range(limits.SESSIONS - 1)]
    calling.sendall(b'{"id":1,"method":"prompts/list"}\n')
    eventually(lambda: daemon.received(method="prompts/list"))
    for harness in (daemon.harness(), daemon.harness(face="http"), earlier):
        assert "result" in harness.call("echo")
    assert [each.recv(1) for each in quiet[:2]] == [b"", b""]
    for kept in (calling, quiet[2]):
        kept.sendall(b'{"id":2,"method":"ping"}\n')
        assert json.loads(kept.recv(4096))["result"] == {}


def test_calls_in_flight(daemon):
    server = daemon.add_scripted("scripted", "--ignore=tools/call")
    greedy, other = daemon.harness(), daemon.harness(face="http")
    calls = [greedy.send_call("echo") for _ in range(limits.CALLS_IN_FLIGHT)]
    eventually(lambda: daemon.status(server)["callsInFlight"] == limits.CALLS_IN_FLIGHT)
    assert greedy.inbox == []
    failure = greedy.call("echo")
    assert (failure["error"]["code"], refusal_of(failure)) == (1004, "mcp_limit_exceeded")
    assert "result" in other.request("tools/list")
    daemon.add_scripted("second")
    assert "result" in daemon.harness("second").call("echo")
    greedy.cancel(calls[0])
    eventually(lambda: "result" in greedy.request("tools/list"))


def test_message_size(daemon, face):
    daemon.add_scripted()
    harness = daemon.harness(face=face)
    request = '{"method":"tools/call","params":{"name":"hidden","arguments":{"":"%s"}},"id":"%s"}'
    for request_id, excess in (("at", 0), ("no", 1)):
        padding = "x" * (limits.MESSAGE_BYTES + excess - len(request % ("", request_id)))
        harness.write_bytes((request % (padding, request_id)).encode())
        failure = harness.response(request_id, timeout=120)["error"]
        assert failure["code"] == (1004 if excess else -32602)
    assert len(daemon.received(method="tools/call")) == 1

    reply = '{"jsonrpc":"2.0","id":$ID,"result":"$PAD"}'
    padding = limits.MESSAGE_BYTES - len(reply) + len("$ID$PAD") - 1
    assert "result" in harness.call("raw", {"line": reply + "\n", "padding": padding})
    past = harness.call("raw", {"line": reply + "\n", "padding": padding + 1})
    assert refusal_of(past) == "mcp_limit_exceeded"


def test_an_endless_line_on_the_socket_is_refused_once(daemon, open_socket):
    daemon.add_scripted()
    connection, _ = open_socket()
    connection.sendall(b'{"id":1,"method":"ping","params":{"":"')
    for _ in range(3):
        connection.sendall(b"x" * limits.MESSAGE_BYTES)
    connection.sendall(b'"}}\n{"id":2,"method":"ping"}\n')
    with connection.makefile("rb") as answers:
        refused, served = json.loads(answers.readline()), json.loads(answers.readline())
    assert (refused["id"], refusal_of(refused)) == (1, "mcp_limit_exceeded")
    assert (served["id"], served["result"]) == (2, {})


def test_nesting(daemon, face):
    daemon.add_scripted()
    harness = daemon.harness(face=face)
    request = '{"id":%d,"method":"tools/call","params":{"name":"result","arguments":{"value":%s}}}'
    for depth in (200, 1_000_000):
        harness.write_bytes((request % (depth, "[" * depth + "]" * depth)).encode())
    assert "result" in harness.response(200)
    assert "nested too deeply" in harness.response(1_000_000)["error"]["message"]


def test_all_that_is_buffered(daemon, open_socket):
    daemon.add_scripted()
    harness = daemon.harness()
    hoarders = [open_socket()[0] for _ in range(5)]
    for hoarder in hoarders:
        hoarder.sendall(b'{"id":1,"method":"ping","params":{"":"' + b"x" * 55 * limits.MIB)
    # The last is refused, or on a slow machine the first, which by then is overdue.
    (refused,) = select.select(hoarders, [], [], 60)[0]
    assert refusal_of(json.loads(refused.recv(4096))) == "mcp_limit_exceeded"
    assert "result" in harness.call("echo")
    hoarders[2].sendall(b'"}}\n')
    assert json.loads(hoarders[2].recv(4096))["result"] == {}
