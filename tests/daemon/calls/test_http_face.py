import contextlib
import json
import random
import re
import socket

import httpx
import pytest

from tests.support.harness import LEGACY, META, MODERN, text_of

INITIALIZE = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {}}
PING = {"jsonrpc": "2.0", "id": 2, "method": "ping"}
MODERN_META = {META + "protocolVersion": MODERN, META + "clientCapabilities": {}}


@contextlib.contextmanager
def client_of(daemon):
    daemon.add_scripted()
    headers = {
        "Authorization": f"Bearer {daemon.token('harness')}",
        "Accept": "application/json, text/event-stream",
    }
    base_url = daemon.endpoints["mcpUrl"] + "/mcp/"
    with httpx.Client(base_url=base_url, headers=headers, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture
def http(daemon):
    with client_of(daemon) as client:
        yield client


def enter_session(http):
    http.headers["Mcp-Session-Id"] = http.post("scripted", json=INITIALIZE).headers[
        "Mcp-Session-Id"
    ]


def call(tool, arguments, **params):
    params = {"name": tool, "arguments": arguments, **params}
    return {"jsonrpc": "2.0", "id": 3, "method": "tools/call", "params": params}


def test_token_host_and_origin_are_checked(daemon, http):
    for headers, status in [
        ({"Authorization": ""}, 401),
        ({"Authorization": f"Bearer {daemon.token('control')}"}, 401),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "127.0.0.1.rebound.example:80"}, 403),
        ({"Origin": "http://rebound.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Host": "localhost:1", "Origin": "http://[::1]:6274"}, 200),
    ]:
        assert http.post("scripted", json=INITIALIZE, headers=headers).status_code == status, (
            headers
        )


def test_with_no_authentication_only_the_token_is_waived(start_daemon):
    with client_of(start_daemon("--mcp-auth=none")) as http:
        del http.headers["Authorization"]
        assert http.post("scripted", json=INITIALIZE).status_code == 200
        foreign = {"Origin": "http://rebound.example"}
        assert http.post("scripted", json=INITIALIZE, headers=foreign).status_code == 403


def test_a_session_lives_from_initialize_to_delete(daemon, http):
    daemon.add_scripted("other")
    assert http.post("scripted", json=PING).status_code == 400
    assert http.get("scripted").status_code == 405
    assert http.post("nobody", json=INITIALIZE).status_code == 404
    assert http.post("scripted?revison=1", json=INITIALIZE).status_code == 400
    enter_session(http)
    assert http.post("scripted", json=PING).json()["result"] == {}
    assert http.post("other", json=PING).status_code == 404
    assert http.post("scripted", json={"jsonrpc": "2.0", "method": "x"}).status_code == 202
    unknown = {"MCP-Protocol-Version": "1999-01-01"}
    assert http.post("scripted", json=PING, headers=unknown).status_code == 400
    assert http.delete("scripted").status_code == 200
    assert http.post("scripted", json=PING).status_code == 404


def test_a_failed_initialize_leaves_no_session(daemon, http):
    server = daemon.add("broken", command="false")
    response = http.post("broken", json=INITIALIZE)
    assert (response.status_code, response.json()["error"]["code"]) == (200, 1002)
    assert "Mcp-Session-Id" not in response.headers
    assert daemon.status(server)["sessions"] == 0


def test_calls_on_one_connection_are_answered_in_order_however_they_are_spaced(http):
    enter_session(http)
    head = "".join(f"{name}: {value}\r\n" for name, value in http.headers.items())
    head = f"POST /mcp/scripted HTTP/1.1\r\nHost: localhost\r\n{head}".replace("keep-alive", "%s")
    head += "Content-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    chance, received = random.Random(1), b""
    with socket.create_connection((http.base_url.host, http.base_url.port), 30) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for number in range(200):
            body = json.dumps(call("echo", {}) | {"id": number})
            post = (head % ("keep-alive" if number < 199 else "close", len(body)) + body).encode()
            cut = chance.randrange(len(post))
            connection.sendall(post[:cut])
            connection.sendall(post[cut:])
            must_wait = chance.random() < 0.5
            while must_wait and b'"id":%d,' % number not in received:
                received += (piece := connection.recv(65536))
                assert piece
        with connection.makefile("rb") as rest:
            received += rest.read()
    assert list(map(int, re.findall(rb'"id":(\d+),"result"', received))) == list(range(200))


def test_a_quick_answer_is_json_and_one_with_more_to_say_is_a_stream(http):
    enter_session(http)
    quick = http.post("scripted", json=call("echo", {}))
    assert quick.headers["Content-Type"] == "application/json"
    talkative = call("progress", {}, _meta={"progressToken": 1})
    events = http.post("scripted", json=talkative).text.split("\n\n")
    assert [event.partition("\n")[0] for event in events] == ["event: message"] * 3 + [""]
    json_only = http.post("scripted", json=talkative, headers={"Accept": "application/json"})
    assert text_of(json_only.json()) == "finished"


@pytest.mark.parametrize(
    ("method", "meta", "version", "status", "code"),
    [
        ("tools/list", {}, MODERN, 400, -32602),
        ("tools/list", {META + "protocolVersion": MODERN}, MODERN, 400, -32602),
        ("tools/list", MODERN_META, LEGACY, 400, -32020),
        ("tools/list", MODERN_META | {META + "protocolVersion": "2099"}, "2099", 400, -32022),
        ("initialize", MODERN_META, MODERN, 404, -32601),
        ("ping", MODERN_META, MODERN, 404, -32601),
        ("prompts/list", MODERN_META, MODERN, 404, -32601),
    ],
)
def test_modern_errors_have_their_statuses(http, method, meta, version, status, code):
    body = {"jsonrpc": "2.0", "id": 4, "method": method, "params": {"_meta": meta}}
    headers = {"MCP-Protocol-Version": version, "Mcp-Method": method}
    response = http.post("scripted", json=body, headers=headers)
    assert response.status_code == status
    assert (response.json()["id"], response.json()["error"]["code"]) == (4, code)


@pytest.mark.parametrize(
    "nonsense",
    [
        b"\x16\x03\x01 not http\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + b"\xff" * 64,
        b"GET / HTTP/1.1\r\nHost: x\r\nUpgrade: h2c\r\nHTTP2-Settings: \xff\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: x\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n",
        b"POST /mcp/scripted HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{",
    ],
)
def test_one_connections_nonsense_harms_no_other(http, nonsense):
    with socket.create_connection((http.base_url.host, http.base_url.port), 30) as connection:
        connection.sendall(nonsense)
        connection.shutdown(socket.SHUT_WR)
        with contextlib.suppress(ConnectionResetError):
            while connection.recv(4096):
                pass
    assert http.post("scripted", json=INITIALIZE).status_code == 200


@pytest.mark.parametrize("listener", ["mcpUrl", "controlUrl"])
def test_both_listeners_take_expect_chunks_and_pipelines_but_no_smuggling(start_daemon, listener):
    daemon = start_daemon("--control-listen=127.0.0.1:0")
    daemon.add_scripted()
    path, token, body = {
        "mcpUrl": ("/mcp/scripted", "harness", json.dumps(INITIALIZE)),
        "controlUrl": ("/v1/environments/local/runs", "control", "{}"),
    }[listener]
    post = (
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Accept: application/json\r\nAuthorization: Bearer {daemon.token(token)}\r\n"
    )
    chunks = "".join(f"1\r\n{character}\r\n" for character in body) + "0\r\n\r\n"
    whole = f"{post}Content-Length: {len(body)}\r\n\r\n{body}"
    url = httpx.URL(daemon.endpoints[listener])
    with socket.create_connection((url.host, url.port), 30) as connection:
        connection.sendall(
            f"{post}Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n".encode()
        )
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        smuggling = f"{post}Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"
        connection.sendall((chunks + whole + smuggling + whole).encode())
        with connection.makefile("rb") as answers:
            statuses = re.findall(rb"HTTP/1.1 (\d+)", answers.read())
    served = b"200" if listener == "mcpUrl" else b"201"
    assert statuses == [served, served, b"400"]
