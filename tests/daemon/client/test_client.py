import asyncio
import gc
import json
import pickle
import re
import socket
import subprocess
import sys
import threading

import anyio
import pytest
import trio
from msgspec.structs import replace

from paddock_agent.client import AsyncClient, Client, PaddockError
from paddock_agent.client.address import ControlIdentity, TcpAddress
from paddock_agent.client.httpx_senders import transport_options
from paddock_protocol import operations
from paddock_protocol.rules import Rule
from paddock_protocol.status import FeedQuery
from tests.support.daemon import SERVERS, definition
from tests.support.lossy import dial_stdio
from tests.support.oauth_site import Answer, Site
from tests.support.paths import CHECKOUT
from tests.support.proxy import ForwardProxy
from tests.support.shared_daemon import shared_daemon
from tests.support.terminal import environment
from tests.support.waiting import eventually

SCRIPTED = definition("scripted", command=sys.executable, args=[str(SERVERS / "scripted.py")])
LOOPS = {"asyncio": lambda main: asyncio.run(main()), "trio": trio.run}
FLAGS = ("--control-listen", "127.0.0.1:0")


@pytest.fixture(scope="module")
def listening_daemon():
    with shared_daemon(*FLAGS) as daemon:
        yield daemon


@pytest.fixture
def daemon(request):
    if request.node.get_closest_marker("own_daemon"):
        yield request.getfixturevalue("start_daemon")(*FLAGS)
    else:
        with request.getfixturevalue("listening_daemon").borrowed() as daemon:
            yield daemon


@pytest.fixture
def client(daemon):
    with Client(daemon.runtime_dir) as client:
        yield client


@pytest.fixture(params=["socket", "tcp", "command"])
def address(request, daemon):
    if request.param == "socket":
        return {"runtime_dir": daemon.runtime_dir}
    if request.param == "command":
        return {"command": dial_stdio(daemon.runtime_dir), "token": daemon.token("control")}
    return {"url": daemon.endpoints["controlUrl"], "token": daemon.token("control") + "\n"}


def failure(code):
    return pytest.raises(PaddockError, check=lambda error: error.code == code)


@pytest.mark.own_daemon
def test_each_operation_of_the_catalog_has_a_method_that_performs_it(client, monkeypatch):
    performed = []
    send = Client._send
    monkeypatch.setattr(Client, "_send", lambda c, call: performed.append(call) or send(c, call))
    server = client.create_server(SCRIPTED | {"material": {"env": {"A_TOKEN": "first value"}}})
    assert client.list_servers() == [client.get_server(server.id)] == [server]
    assert client.update_server(server.id, replace(server, name="renamed")).revision == 2
    settings = replace(client.get_settings(server.id), pin_tools=True)
    assert client.update_settings(server.id, settings).pin_tools
    assert client.check_server(server.id).status == "connected"
    assert client.list_tools(server.id).tools[0].verdict == "allowed"
    assert client.approve_pins(server.id, client.get_pins(server.id).digest).changes == []
    assert client.suspend_server(server.id).state == "suspended"
    assert client.resume_server(server.id).state != "suspended"
    assert client.restart_server(server.id).state == "running"
    assert client.get_logs(server.id, limit=1) == []
    with failure("mcp_oauth_not_configured"):
        client.start_authorization(server.id)
    with failure("mcp_oauth_not_configured"):
        client.complete_authorization(server.id, state="s" * 32, code="c", iss="")
    rotated = client.rotate_credentials(server.id, {"env": {"A_TOKEN": "second value"}})
    assert rotated == client.get_credentials(server.id)
    assert client.remove_credentials(server.id).revision == 4
    assert client.update_confinement(server.id, client.get_confinement(server.id)).revision == 5
    rules = replace(client.get_rules(server.id), rules=[Rule(["echo"], ask=True)])
    assert client.update_rules(server.id, rules).version == 1
    assert client.try_rules(server.id, "echo", {"text": "a"}).verdict == "ask"
    for method in client.get_package, client.upgrade_package:
        with failure("package_not_found"):
            method(server.id)
    assert client.list_approvals() == client.list_calls() == []
    client.clear_marks()
    assert client.list_marks() == []
    with failure("approval_not_found"):
        client.decide_approval("call_0", "deny", "no")
    with failure("call_not_found"):
        client.cancel_call("call_0")
    assert [event.type for event in client.get_events(type="rules.*")] == ["rules.updated"]
    assert client.end_run(client.renew_run(client.start_run(60).id).id) is None
    assert client.end_rollback(client.renew_rollback(client.start_rollback().id, 5).id) is None
    assert client.apply_config(client.export_config()).unchanged == ["renamed"]
    config = client.get_config("renamed")
    patch = {"etag": config.etag, "settings": {"idleStopSeconds": 60}}
    assert client.preview_patch("renamed", patch).consequences[0].code == "sessions_fenced"
    assert client.patch_config("renamed", patch).revision == config.revision + 1
    twin = replace(client.export_config().servers[0], name="twin")
    assert client.add_servers([twin], dry_run=True).ids == {}
    client.delete_server(client.add_servers([twin]).ids["twin"])
    assert client.delete_server(server.id) is None
    assert client.get_events(after=1)[0].seq == 2
    assert client.get_health().version == client.get_status().version
    assert "# TYPE" in client.get_metrics()
    assert json.loads(client.get_openapi())["openapi"].startswith("3.1")
    issued = client.create_token("metrics", "read")
    assert [token.id for token in client.list_tokens()] == [issued.id]
    assert client.delete_token(issued.id) is None
    assert client.get_baseline().allow is None
    assert client.fork("child").environment_id == "child"
    assert {call.operation.name for call in performed} == {op.name for op in operations.CATALOG}
    assert all(hasattr(AsyncClient, operation.name) for operation in operations.CATALOG)


def test_a_refusal_carries_code_request_id_and_details(address):
    with Client(**address) as client:
        server = client.perform(operations.CREATE_SERVER, body=SCRIPTED)
        with failure("mcp_revision_conflict") as caught:
            client.update_server(server.id, replace(server, revision=9))
        for bad_id in (f"{server.id}/authorization", "..", ""):
            with failure("invalid_request"):
                client.delete_server(bad_id)
        with failure("mcp_server_not_found"):
            client.delete_server(f"{server.id}?x=#")
        with pytest.raises(TypeError):
            client.perform(operations.GET_SERVER)
        with pytest.raises(TypeError):
            client.perform(operations.GET_EVENTS, query=FeedQuery(follow=True))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.status, error.details) == (409, {"currentRevision": 1})
    assert error.request_id in str(error)


@pytest.mark.own_daemon
def test_the_client_carries_on_after_its_own_fork(address):
    with Client(**address) as client:
        client.fork("team:child@1")
        assert client.get_status().environment_id == "team:child@1"


# httpcore leaves the socket of a refused connection to the collector.
@pytest.mark.filterwarnings("ignore:unclosed <socket.socket:ResourceWarning")
@pytest.mark.own_daemon
def test_a_socket_client_outlasts_anothers_fork_and_a_restart(daemon, client):
    assert client.get_status().environment_id == "local"
    daemon.api.post("fork", json={"environmentId": "child"})
    assert client.get_status().environment_id == "child"
    daemon.kill()
    with failure("daemon_unreachable"):
        client.get_status()
    gc.collect()
    daemon.start()
    assert client.get_status().environment_id == "child"


def test_following_splits_at_line_feeds_alone(daemon):
    server = daemon.add_scripted()
    harness = daemon.harness()
    with Client(daemon.runtime_dir) as client:
        with client.follow_logs(server["id"]) as lines:
            harness.call("stderr", {"parts": ["a\u2028b\u0085c\n"]})
            assert next(line.text for line in lines if line.stream == "stderr") == "a\u2028b\u0085c"
        with failure("mcp_server_not_found"), client.follow_logs("missing"):
            pass


def test_a_followed_feed_may_be_silent_for_longer_than_the_timeout(daemon):
    late = threading.Timer(1, daemon.add_scripted, ["late"])
    with Client(daemon.runtime_dir, timeout=0.3) as client, client.follow_events() as events:
        late.start()
        assert any(event.server == "late" for event in events)
    late.join()


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.own_daemon
def test_the_async_client(address, loop):
    async def main():
        async with AsyncClient(**address) as client:
            async with client.follow_events() as events:
                server = await client.create_server(SCRIPTED)
                async for event in events:
                    if event.server_id == server.id:
                        break
            assert event.type == "server.created"
            async with client.follow_logs(server.id) as silent:
                with anyio.move_on_after(0.1):
                    await anext(silent)
            with failure("mcp_server_not_found"):
                async with client.follow_logs("missing"):
                    pass
            await client.fork("child")
            return await client.get_status()

    assert LOOPS[loop](main).environment_id == "child"


@pytest.mark.own_daemon
def test_a_held_run_is_renewed_across_a_restart_and_released_on_an_exception(daemon, client):
    with pytest.raises(KeyError), client.hold_run(60) as run:
        raise KeyError
    assert client.get_status().lock.state == "free"
    with client.hold_run(15) as run:
        daemon.kill()
        daemon.start()
        eventually(lambda: client.get_status().lock.holders[0].expires_at > run.expires_at)
    assert client.get_status().lock.state == "free"


def test_a_lost_run_is_reported_at_once_and_raised_at_the_end(client):
    lost = []
    with failure("lease_not_found"), client.hold_run(4, on_lost=lost.append) as run:
        client.end_run(run.id)
        assert eventually(lambda: lost)[0].code == "lease_not_found"


@pytest.mark.parametrize("loop", LOOPS)
def test_an_async_run_is_renewed_and_released_however_the_block_ends(daemon, loop):
    async def main():
        async with AsyncClient(daemon.runtime_dir) as client:
            async with client.hold_run(4) as run:
                first = daemon.status()["lock"]["holders"]
                assert first[0]["id"] == run.id
                await anyio.to_thread.run_sync(
                    eventually, lambda: daemon.status()["lock"]["holders"] != first
                )
            with pytest.raises(KeyError):
                async with client.hold_run():
                    raise KeyError
            with anyio.CancelScope() as scope:
                async with client.hold_run():
                    scope.cancel()
                    await anyio.sleep_forever()
            return await client.get_status()

    assert LOOPS[loop](main).lock.state == "free"


def test_no_proxy_stands_between_the_client_and_this_machine(address, monkeypatch):
    with ForwardProxy() as proxy:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.server_address[1]}")
        monkeypatch.setenv("no_proxy", "[::1],fd00::/8")
        with Client(**address) as client:
            assert client.get_health().status == "ok"
    assert proxy.heads == []


def test_another_host_is_reached_as_the_environment_says(monkeypatch):
    monkeypatch.setenv("http_proxy", "127.0.0.1:3128")
    monkeypatch.setenv("no_proxy", "[::1],fd00::/8,direct.test")

    def proxy_for(url):
        return transport_options(TcpAddress(url, ControlIdentity("local", "token"), None))["proxy"]

    assert proxy_for("http://sandbox.test:7420") == "http://127.0.0.1:3128"
    assert proxy_for("http://direct.test:7420") is None


def test_what_is_not_paddock_gives_the_same_exception():
    class Other(Site):
        def answer(self, request):
            return Answer(200 if request.path == "/healthz" else 502, b"<html>")

    with Other() as other, Client(url=other.origin, token="token", retry_seconds=0.1) as client:
        for method in (client.get_health, client.get_status):
            with failure("unexpected_reply"):
                method()


def test_a_daemon_that_does_not_answer():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        client = Client(url=url, token="token", timeout=0.5, retry_seconds=0.1)
        with client, failure("no_reply"):
            client.get_status()


def test_an_unusable_token_is_not_repeated():
    with failure("unauthorized") as caught:
        Client(url="http://127.0.0.1:9", token="hunter2\nmore")
    assert "hunter2" not in repr(caught.value)


@pytest.mark.own_daemon
def test_the_manuals_examples_run(daemon):
    manual = (CHECKOUT / "docs/client.md").read_text()
    examples = re.findall("```python\n(.*?)```\n\n```text\n(.*?)```", manual, re.DOTALL)
    assert len(examples) == manual.count("```python") > 0
    for program, printed in examples:
        command = [sys.executable, "-W", "error", "-c", program]
        done = subprocess.run(command, env=environment(daemon), capture_output=True, text=True)
        assert (done.stdout, done.stderr) == (printed, "")
