"""Requests that follow each other on one HTTP connection, as a harness's pool sends them.

A request that closely follows an answer takes a shorter way through the daemon than the first one
of a connection. Most tests open a connection for each request, and so never take it.
"""

import contextlib
import http.client
import json
import random
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import urlsplit

import pytest

from paddock_agent.gateway.responder import QUICK_SECONDS
from tests.support.daemon import data, deny
from tests.support.harness import META, MODERN, refusal_of, text_of
from tests.support.waiting import PATIENCE, eventually

BATCHING = "2025-03-26"
MODERN_META = {META + "protocolVersion": MODERN, META + "clientCapabilities": {}}


class Client(contextlib.AbstractContextManager):
    """One connection, with the headers of `harness`. `name` keeps its ids apart from others'."""

    def __init__(self, harness, name):
        self.harness, self.name, self.count = harness, name, 0
        self.is_modern = harness.version == MODERN
        url = urlsplit(f"//{harness.address}")
        self.socket = socket.create_connection((url.hostname, url.port), PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.answers = self.socket.makefile("rb")

    def __exit__(self, *_):
        self.answers.close()
        self.socket.close()

    def call(self, tool, **arguments):
        self.count += 1
        meta = {"progressToken": 1} | (MODERN_META if self.is_modern else {})
        params = {"name": tool, "arguments": arguments, "_meta": meta}
        return {"id": f"{self.name}.{self.count}", "method": "tools/call", "params": params}

    def encode(self, message, **headers):
        body = message if isinstance(message, str) else json.dumps(message)
        if self.is_modern:
            tool = message["params"]["name"] if isinstance(message, dict) else "echo"
            headers |= {"MCP-Protocol-Version": MODERN, "Mcp-Method": "tools/call"}
            headers |= {"Mcp-Name": tool}
        headers = self.harness.headers | headers | {"Host": "localhost"}
        lines = [f"POST {self.harness.path} HTTP/1.1", *map(": ".join, headers.items())]
        return "\r\n".join([*lines, f"Content-Length: {len(body)}", "", body]).encode()

    def receive(self):
        """The status and the messages of the next response. Raises `EOFError` if there is none."""
        if not (line := self.answers.readline()):
            raise EOFError
        status, headers = int(line.split()[1]), http.client.parse_headers(self.answers)
        if length := headers["Content-Length"]:
            body = self.answers.read(int(length))
            return status, [json.loads(body)] if body else []
        events = b""
        while size := int(self.answers.readline(), 16):
            events += self.answers.read(size + 2)[:-2]
        self.answers.readline()
        lines = events.splitlines()
        return status, [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]


def gist(message):
    if isinstance(message, list):
        return dict(map(gist, message))
    if "method" in message:
        return message["method"]
    return message["id"], message["error"]["code"] if "error" in message else text_of(message)


def draw_request(client, draw):
    """A request, the status and the gist of its response, and the events that it causes."""
    text = "x" * draw.choice([0, 1, 10, 100, 100, 100, 5000, 100_000])
    echo = client.call("echo", text=text)
    match draw.choice([*["echo"] * 8, "slow", "progress", "denied", "garbage", "token", "other"]):
        case "slow":
            echo["params"]["arguments"]["delay"] = QUICK_SECONDS * draw.uniform(0.8, 1.2)
        case "progress":
            call = client.call("progress", steps=1)
            expected = ["notifications/progress", (call["id"], "finished")]
            return client.encode(call), (200, expected), ["tool.called"]
        case "denied":
            call = client.call("danger")
            return client.encode(call), (200, [(call["id"], -32602)]), ["tool.denied"]
        case "garbage":
            return client.encode("{"), (400, [(None, -32700)]), ["message.refused"]
        case "token":
            return client.encode(echo, Authorization="Bearer x"), (401, [(None, -32600)]), []
        case "other" if draw.random() < 0.5:
            del echo["id"]
            return client.encode(echo), (202, []), ["tool.denied"]
        case "other" if not client.is_modern:
            denied = client.call("danger")
            expected = [{echo["id"]: text, denied["id"]: -32602}]
            return client.encode([echo, denied]), (200, expected), ["tool.called", "tool.denied"]
    return client.encode(echo), (200, [(echo["id"], text)]), ["tool.called"]


def converse(daemon, harness, seed):
    """Check each response, and hang up on a last call. Returns the events that must be recorded."""
    draw, events = random.Random(seed), Counter()
    with Client(harness, seed) as client:
        for _ in range(60):
            requests = [draw_request(client, draw) for _ in range(draw.choice([1, 1, 1, 1, 2]))]
            sent = b"".join(request for request, _, _ in requests)
            cut = draw.choice([0, 0, 0, draw.randrange(len(sent)), len(sent) - 1])
            client.socket.sendall(sent[:cut])
            time.sleep(draw.choice([0] * 15 + [0.002] * 4 + [QUICK_SECONDS]))
            client.socket.sendall(sent[cut:])
            for _, expected, recorded in requests:
                status, messages = client.receive()
                assert (status, list(map(gist, messages))) == expected
                events.update(recorded)
        last = client.call("echo", text=(mark := f"the last of {seed}"), delay=PATIENCE)
        client.socket.sendall(client.encode(last))
        eventually(lambda: mark in (daemon.home / "scripted.record").read_text())
    return events + Counter(["tool.called"])


def test_any_mix_of_requests_is_answered_in_order_and_recorded_and_leaves_nothing(daemon):
    server = daemon.add_scripted(toolPolicy=deny("danger"))
    harnesses = [daemon.harness(face="http", version=version) for version in (BATCHING, MODERN)]
    with ThreadPoolExecutor(6) as pool:
        expected = sum(pool.map(partial(converse, daemon), harnesses * 3, range(6)), Counter())

    eventually(lambda: len(daemon.received(method="notifications/cancelled")) == 6)
    recorded = Counter(event["type"] for event in daemon.events())
    assert {kind: recorded[kind] for kind in expected} == expected
    assert len(daemon.received(method="tools/call")) == expected["tool.called"]
    assert daemon.status(server)["callsInFlight"] == 0
    eventually(lambda: "\npaddock_buffered_bytes 0\n" in daemon.metrics())


def call_until_refused(client, is_over):
    """The status and error of the refusal, or None if the daemon closed the connection first."""
    with client, contextlib.suppress(EOFError, ConnectionError):
        while True:
            is_late, call = is_over(), client.call("echo", text=str(client.count))
            client.socket.sendall(client.encode(call))
            status, [answer] = client.receive()
            if "error" in answer:
                return status, answer
            assert gist(answer) == (call["id"], call["params"]["arguments"]["text"])
            assert not is_late
    return None


@pytest.mark.own_daemon
def test_a_fence_a_fork_and_a_stop_each_end_a_run_of_calls(daemon):
    def interrupt(action, versions):
        harnesses = [daemon.harness(face="http", version=version) for version in versions]
        clients, done = [Client(each, name) for name, each in enumerate(harnesses * 2)], []
        with ThreadPoolExecutor(len(clients)) as pool:
            endings = pool.map(call_until_refused, clients, [lambda: bool(done)] * len(clients))
            try:
                eventually(lambda: all(client.count > 20 for client in clients))
                action()
            finally:
                done.append(True)
            return list(endings)

    server = daemon.add_scripted()
    for status, answer in interrupt(lambda: daemon.put(server, toolPolicy=deny("x")), [BATCHING]):
        assert (status, refusal_of(answer)) == (200, "mcp_revision_fenced")

    def fork():
        data(daemon.api.post("fork", json={"environmentId": "child"}))

    for status, answer in interrupt(fork, [BATCHING, MODERN]):
        assert status == 401 or refusal_of(answer) == "mcp_revision_fenced"

    for _, answer in filter(None, interrupt(daemon.stop, [BATCHING, MODERN])):
        assert refusal_of(answer) == "mcp_unavailable"
    assert daemon.process.returncode == 0
    assert "a connection ended with" not in daemon.log and "never awaited" not in daemon.log
