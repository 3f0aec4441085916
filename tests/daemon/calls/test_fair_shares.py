"""No peer freezes the daemon, fills its memory or keeps the others out."""

import contextlib
import hashlib
import json
import resource
import select
import socket
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from paddock_protocol.limits import MIB
from tests.support.daemon import data, definition, error
from tests.support.harness import refusal_of
from tests.support.stalls import StallWatch, memory_mib
from tests.support.waiting import PATIENCE, eventually

BATCHING = "2025-03-26"
REPLY = '{"jsonrpc":"2.0","id":$ID,"result":%s}\n'


class Sockets(contextlib.ExitStack):
    def open(self, address):
        family = socket.AF_INET if isinstance(address, tuple) else socket.AF_UNIX
        connection = self.enter_context(socket.socket(family))
        connection.connect(address if isinstance(address, tuple) else str(address))
        connection.settimeout(PATIENCE)
        return connection

    def session(self, daemon, server="scripted"):
        connection = self.open(daemon.runtime_dir / "mcp.sock")
        connection.sendall(b'{"version":1,"server":"%b"}\n' % server.encode())
        return connection, json.loads(connection.recv(4096))


@pytest.fixture
def sockets():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with Sockets() as sockets:
        yield sockets


def address_of(url):
    return urlsplit(url).hostname, urlsplit(url).port


def call(request_id, tool, **arguments):
    params = {"name": tool, "arguments": arguments}
    return {"jsonrpc": "2.0", "id": request_id, "method": "tools/call", "params": params}


def post(harness, message):
    body = json.dumps(message)
    head = harness.headers | {"Host": "localhost", "Content-Length": len(body)}
    lines = [f"POST {harness.path} HTTP/1.1", *(f"{k}: {v}" for k, v in head.items()), "", body]
    return "\r\n".join(lines).encode()


def buffered_mib(daemon):
    return float(daemon.metrics().partition("\npaddock_buffered_bytes ")[2].split()[0]) / MIB


@pytest.mark.own_daemon
def test_no_message_stalls_the_loop_or_fills_the_memory(daemon, sockets):
    daemon.add_scripted()
    harness = daemon.harness()
    connection, _ = sockets.session(daemon)
    answers = sockets.enter_context(connection.makefile("rb"))
    zeros = b"0," * 30 * MIB
    keys = b",".join(b'"%x":0' % number for number in range(500_000))
    resting = memory_mib(daemon, "VmRSS")
    with StallWatch(daemon, "scripted") as watch:
        for parts, code in [
            ((b"[NaN,", zeros, b"0]"), 1004),
            ((b"[", zeros), 1004),
            ((b'{"id":1,"method":"ping","params":{"a":[', zeros), -32700),
            ((b'{"id":1,"method":[', zeros, b"0]}"), 1004),
            ((b'{"id":1,"method":"ping","params":{"a":[', zeros, b"NaN]}}"), None),
            ((b'{"id":1,"method":"ping","params":{', keys, b"}}"), 1004),
            (
                (b'{"id":1,"method":"initialize","params":{"protocolVersion":[', zeros, b"0]}}"),
                1004,
            ),
        ]:
            for part in (*parts, b"\n"):
                connection.sendall(part)
            assert json.loads(answers.readline()).get("error", {}).get("code") == code, parts[0]
        honest = REPLY % '{"content":[],"structuredContent":{"text":"$PAD","mean":NaN}}'
        assert "result" in harness.call("raw", {"line": honest, "padding": 29 * MIB})
    assert watch.cpu_seconds < 3, "it was over 20 s; the margin is for slow machines"
    assert memory_mib(daemon, "VmHWM") < 600
    eventually(lambda: memory_mib(daemon, "VmRSS") < resting + 20)


@pytest.mark.own_daemon
def test_the_answers_of_a_batch_are_counted_and_given_back(daemon):
    daemon.add_scripted()
    harness = daemon.harness(version=BATCHING)
    resting = memory_mib(daemon, "VmRSS")
    batch = [call(n, "raw", line=REPLY % '"$PAD"', padding=MIB) for n in range(100, 400)]
    harness.write(batch)
    answers = [harness.response(request["id"]) for request in batch]
    refusals = [refusal_of(answer) for answer in answers if "error" in answer]
    assert refusals == ["mcp_limit_exceeded"] * (len(batch) - 63)
    assert memory_mib(daemon, "VmHWM") < 300
    eventually(lambda: memory_mib(daemon, "VmRSS") < resting + 20)


@pytest.mark.own_daemon
def test_one_open_call_does_not_keep_the_rest_of_its_batch(daemon, sockets):
    server = daemon.add_scripted("scripted", "--ignore=tools/call")
    harness = daemon.harness(face="http", version=BATCHING)
    resting = memory_mib(daemon, "VmRSS")
    large = {"id": 0, "method": "ping", "params": {"padding": "x" * 20 * MIB}}
    for number in range(1, 5):
        connection = sockets.open(address_of(daemon.endpoints["mcpUrl"]))
        connection.sendall(post(harness, [large, call(number, "echo")]))
    eventually(lambda: daemon.status(server)["callsInFlight"] == 4)
    eventually(lambda: memory_mib(daemon, "VmRSS") < resting + 20)


@pytest.mark.parametrize("rest", [{}, {"method": "ping"}], ids=["refused", "answered"])
@pytest.mark.own_daemon
def test_the_ids_that_a_waiting_batch_keeps_are_counted(daemon, sockets, rest):
    server = daemon.add_scripted("scripted", "--ignore=tools/call")
    harness = daemon.harness(face="http", version=BATCHING)
    resting = memory_mib(daemon, "VmRSS")
    parts = [{"id": letter * 3 * MIB, **rest} for letter in "abcdefgh"]
    with sockets.open(address_of(daemon.endpoints["mcpUrl"])) as connection:
        connection.sendall(post(harness, [*parts, call(1, "echo")]))
        eventually(lambda: daemon.status(server)["callsInFlight"] == 1)
        eventually(lambda: memory_mib(daemon, "VmRSS") < resting + buffered_mib(daemon) + 10)
    eventually(lambda: buffered_mib(daemon) == 0)


@pytest.mark.own_daemon
def test_a_client_that_does_not_read_is_charged_for_all_that_it_keeps(daemon, sockets):
    daemon.add_scripted()
    harness = daemon.harness(face="http")
    resting = memory_mib(daemon, "VmRSS")
    request = call(1, "raw", line=REPLY % '"$PAD"', padding=40 * MIB)
    request["params"]["padding"] = "x" * 10 * MIB
    with sockets.open(address_of(daemon.endpoints["mcpUrl"])) as connection:
        connection.sendall(post(harness, request))
        # The answer is kept, and the request is not.
        eventually(lambda: 40 < buffered_mib(daemon) < 41)
        eventually(lambda: memory_mib(daemon, "VmRSS") < resting + 48)
    eventually(lambda: buffered_mib(daemon) == 0)


def test_a_body_without_the_token_is_refused_before_it_is_sent(daemon, sockets):
    connection = sockets.open(daemon.runtime_dir / "control.sock")
    path = daemon.api.base_url.raw_path + b"mcp-config"
    connection.sendall(b"PUT %b HTTP/1.1\r\nHost: x\r\nContent-Length: 999999\r\n\r\n" % path)
    assert connection.recv(4096).startswith(b"HTTP/1.1 401")


@pytest.mark.own_daemon
def test_unfinished_lines_keep_nobody_out(daemon, sockets):
    daemon.add_scripted()
    harnesses = [daemon.harness(face=face) for face in ("bridge", "http")]
    for size, count in ((MIB, 250), (60_000, 300)):
        for _ in range(count):
            sockets.session(daemon)[0].sendall(b"[" + b" " * size)
    for harness in harnesses:
        assert "result" in harness.call("echo")
        eventually(lambda h=harness: "result" in h.call("echo", {"text": "x" * 4 * MIB}))


def test_control_and_the_watchdog_get_through_a_crowd(start_daemon, scratch, sockets):
    manager = sockets.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    manager.bind(str(scratch / "notify"))
    manager.settimeout(PATIENCE)
    daemon = start_daemon(
        "--control-listen=127.0.0.1:0",
        launcher=["prlimit", "--nofile=1024"],
        env={"NOTIFY_SOCKET": str(scratch / "notify"), "WATCHDOG_USEC": "1000000"},
    )
    ports = [address_of(daemon.endpoints[name]) for name in ("mcpUrl", "controlUrl")]
    for address in (*ports, daemon.runtime_dir / "mcp.sock"):
        with Sockets() as silent:
            for _ in range(1100):
                silent.open(address)
            health = httpx.get(daemon.endpoints["controlUrl"] + "/healthz", trust_env=False)
            assert health.status_code == 200
            server = daemon.add_scripted(f"s{len(daemon.status()['servers'])}")
            for face in ("bridge", "http"):
                assert "result" in daemon.harness(server["name"], face).call("echo")
            while select.select([manager], [], [], 0)[0]:
                manager.recv(100)
            assert manager.recv(100) == b"WATCHDOG=1"

    while "error" not in (welcome := sockets.session(daemon, "s0")[1]):
        pass
    assert "640 connections" in welcome["error"]["message"]
    full = httpx.post(daemon.endpoints["mcpUrl"] + "/mcp/s0", trust_env=False)
    assert (full.status_code, refusal_of(full.json())) == (503, "mcp_limit_exceeded")
    assert daemon.check(daemon.add_scripted("late"))["status"] == "connected"
    assert "cannot send" not in daemon.log and "Too many open files" not in daemon.log


@pytest.mark.own_daemon
def test_what_was_exported_can_be_applied_and_what_was_read_put_back(daemon):
    daemon.add_scripted("watched")
    schema = {"properties": {f"p{n}": {"description": "d" * 100} for n in range(20)}}
    digest = "sha256:" + hashlib.sha256().hexdigest()
    pins = {f"t{n}": {"digest": digest, "definition": {"inputSchema": schema}} for n in range(5000)}
    pinned = definition("pinned", command="true", settings={"pinTools": True}, pins=pins)
    document = data(daemon.api.get("mcp-config"))
    document["servers"].append(pinned)
    with StallWatch(daemon, "watched") as watch:
        assert data(daemon.api.put("mcp-config", json=document))["created"] == ["pinned"]
        exported = data(daemon.api.get("mcp-config"))
        assert [each.get("pins") for each in exported["servers"]].count(pins) == 1
        assert len(data(daemon.api.put("mcp-config", json=exported))["unchanged"]) == 2
    assert watch.cpu_seconds < 3

    pins["t9"] = {"digest": "wrong", "definition": {}}
    refused = error(daemon.api.put("mcp-config", json=document), 400, "invalid_request")
    assert refused["details"]["field"] == "servers[1].pins[...].digest"
    server = daemon.add("checked", command="true")
    assert daemon.put(server, lastCheck={"tools": ["x" * 5 * MIB]})["revision"] == 2
    padded = daemon.get(server) | {"args": ["x" * 5 * MIB]}
    error(daemon.api.put(f"mcp-servers/{server['id']}", json=padded), 413, "request_too_large")


def test_it_goes_on_when_the_folder_that_it_started_in_is_deleted(start_daemon, scratch, stand_in):
    (folder := scratch / "start").mkdir()
    daemon = start_daemon(f"--workdir={scratch}", launcher=["env", f"--chdir={folder}"])
    folder.rmdir()
    assert daemon.api.get("http://paddock/healthz").status_code == 200
    server = daemon.add_scripted()
    assert "result" in daemon.harness().call("echo")
    assert daemon.status(server)["memoryBytes"] > 0
    assert daemon.check(daemon.add("remote", url=stand_in.url))["status"] == "connected"


@pytest.mark.own_daemon
def test_at_sigterm_every_http_call_gets_its_answer(daemon, sockets):
    server = daemon.add_scripted("scripted", "--ignore=tools/call")
    harness = daemon.harness(face="http")
    connections = [sockets.open(address_of(daemon.endpoints["mcpUrl"])) for _ in range(1000)]
    for number, connection in enumerate(connections):
        connection.sendall(post(harness, call(number, "echo")))
    eventually(lambda: daemon.status(server)["callsInFlight"] == len(connections))
    assert daemon.stop() == 0
    for connection in connections:
        with connection.makefile("rb") as answer:
            assert b"the daemon is stopping" in answer.read()


@pytest.mark.own_daemon
def test_the_web_framework_loads_for_control_alone_and_beside_the_calls(daemon):
    def has_loaded():
        return "markupsafe" in Path(f"/proc/{daemon.process.pid}/maps").read_text()

    daemon.add_scripted()
    daemon.stop()
    daemon.start()
    assert "result" in daemon.harness(face="http").call("echo")
    assert not has_loaded()
    before = sum(psutil.Process(daemon.process.pid).cpu_times()[:2])
    with StallWatch(daemon, "scripted") as watch:
        daemon.status()
    loading = sum(psutil.Process(daemon.process.pid).cpu_times()[:2]) - before
    assert has_loaded() and watch.cpu_seconds < loading / 3
