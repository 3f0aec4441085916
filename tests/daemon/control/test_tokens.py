import contextlib
import json
import re
import sys
import time
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from paddock_protocol.operations import CATALOG
from tests.support.daemon import SERVERS, data, error
from tests.support.governing import held_call, set_rules
from tests.support.shared_daemon import shared_daemon
from tests.support.waiting import eventually

KEY = "sk-a-key-that-no-reader-may-see"
OPEN = {"GET /healthz", "GET /openapi.json"}
E = "/v1/environments/{environmentId}"
FOR_APPROVERS = {f"PUT {E}/approvals/{{approvalId}}", f"DELETE {E}/calls/{{callId}}"}


def issue(daemon, role="read", name="metrics", **more):
    return data(daemon.api.post("tokens", json={"name": name, "role": role, **more}), 201)


def bearer(issued):
    return {"Authorization": f"Bearer {issued['token']}"}


def url_of(operation, server="absent"):
    path = operation.path.replace("{environmentId}", "local").replace("{serverId}", server)
    return "http://paddock" + re.sub(r"\{\w+\}", "absent", path)


@pytest.fixture(scope="module")
def holders():
    with shared_daemon() as daemon:
        yield (
            daemon,
            {"nobody": {"token": "wrong"}} | {r: issue(daemon, r) for r in ("read", "approve")},
        )


@pytest.mark.parametrize("operation", CATALOG, ids=lambda operation: operation.name)
def test_each_route_against_each_role(holders, operation):
    """The expectation comes from the route's method, and not from the role that it declares."""
    daemon, tokens = holders
    is_get = operation.method == "GET"
    expected = {
        "nobody": None if operation.route in OPEN else "unauthorized",
        "read": None if is_get else "forbidden",
        "approve": None if is_get or operation.route in FOR_APPROVERS else "forbidden",
    }

    def refusal(**options):
        # The body is no JSON, so a request that is let in changes nothing.
        url = url_of(operation) + ("" if is_get or operation.body else "?dryRun=true")
        reply = daemon.api.request(
            operation.method, url, content=None if is_get else "?", **options
        )
        return reply.json()["error"]["code"] if reply.status_code in (401, 403) else None

    assert {role: refusal(headers=bearer(token)) for role, token in tokens.items()} == expected
    assert refusal() is None


@pytest.mark.parametrize("pins", [False, True])
def test_a_reader_starts_no_server_and_sees_no_secret(daemon, pins):
    server = daemon.add_scripted(material={"env": {"API_KEY": KEY}})
    daemon.put_settings(server, pinTools=pins)
    issued = issue(daemon)

    def read_everything():
        gets = [each for each in CATALOG if each.method == "GET"]
        replies = [
            daemon.api.get(url_of(each, "scripted"), headers=bearer(issued)) for each in gets
        ]
        assert {reply.status_code for reply in replies} <= {200, 404}
        return "".join(reply.text for reply in replies)

    def tools():
        return data(daemon.api.get("mcp-servers/scripted/tools", headers=bearer(issued)))

    read_everything()
    assert tools()["status"] == "unavailable"
    assert daemon.received() == []
    assert daemon.status(server)["state"] == "idle"

    set_rules(daemon, server, {"tools": ["echo"], "ask": True, "record": True})
    harness = daemon.harness()
    harness.call("stderr", {"parts": [KEY + "\n"]})
    harness.send_call("echo", {"text": KEY})
    held_call(daemon)
    everything = read_everything()
    for secret in KEY, issued["token"], daemon.token("control"), daemon.token("harness"):
        assert secret not in everything
    assert tools() == daemon.get(server, "tools")


@pytest.mark.own_daemon
def test_a_reader_gets_the_remembered_tools_of_a_stopped_server(daemon):
    server = daemon.add("scripted", command=sys.executable, args=[str(SERVERS / "scripted.py")])
    issued = issue(daemon)
    daemon.check(server)
    listing = daemon.get(server, "tools")
    daemon.stop()
    daemon.start()
    assert data(daemon.api.get("mcp-servers/scripted/tools", headers=bearer(issued))) == listing
    assert daemon.status(server)["state"] == "idle"


def test_an_approver_decides_a_call_and_the_event_names_the_token(daemon):
    set_rules(daemon, daemon.add_scripted(), {"tools": ["echo"], "ask": True})
    issued = issue(daemon, "approve", "alice")
    daemon.harness().send_call("echo")
    path = f"approvals/{held_call(daemon)['id']}"
    data(daemon.api.put(path, json={"decision": "allow"}, headers=bearer(issued)))
    authors = [event["by"] for event in daemon.events() if "token" in event.get("by", {})]
    assert [(each["token"], each["tokenId"]) for each in authors] == [("alice", issued["id"])]


@pytest.mark.own_daemon
def test_only_a_hash_is_stored_and_it_outlasts_a_restart_but_not_a_fork(daemon):
    issued, deleted = issue(daemon), issue(daemon)
    daemon.api.delete(f"tokens/{deleted['id']}")
    daemon.kill()
    for path in filter(lambda path: path.is_file(), daemon.home.rglob("*")):
        assert issued["token"].encode() not in path.read_bytes(), path
    daemon.start()
    (listed,) = data(daemon.api.get("tokens", headers=bearer(issued)))
    assert (listed["id"], listed["name"], listed["role"]) == (issued["id"], "metrics", "read")
    error(daemon.api.get("status", headers=bearer(deleted)), 401, "unauthorized")

    data(daemon.api.post("fork", json={"environmentId": "child"}))
    for _ in range(2):
        daemon.reconnect()
        assert data(daemon.api.get("tokens")) == []
        error(daemon.api.get("status", headers=bearer(issued)), 401, "unauthorized")
        daemon.stop()
        daemon.start()


@pytest.mark.parametrize("feed", ["events", "mcp-servers/scripted/logs"])
@pytest.mark.parametrize("end", ["deleted", "expired"])
def test_a_token_that_ends_takes_its_streams_along(daemon, feed, end):
    daemon.add_scripted()
    expiry = datetime.now(UTC) + timedelta(seconds=2 if end == "expired" else 3600)
    issued, other = issue(daemon, expiresAt=expiry.isoformat()), issue(daemon)
    with (
        daemon.api.stream("GET", f"{feed}?follow=true", headers=bearer(issued)) as stream,
        daemon.api.stream("GET", "events?follow=true", headers=bearer(other)) as other_stream,
    ):
        assert stream.status_code == 200
        if end == "deleted":
            assert daemon.api.delete(f"tokens/{issued['id']}").status_code == 204
        stream.read()
        assert end == "deleted" or time.time() >= expiry.timestamp()
        later = daemon.add_scripted("later")
        assert any(later["id"] in line for line in other_stream.iter_lines())
    error(daemon.api.get("status", headers=bearer(issued)), 401, "unauthorized")
    error(daemon.api.delete(f"tokens/{issued['id']}"), 404, "token_not_found")


def test_readers_cannot_take_every_connection(start_daemon):
    daemon = start_daemon(launcher=["prlimit", "--nofile=128"])
    headers = bearer(issue(daemon))
    with contextlib.ExitStack() as held:
        streams = [
            daemon.api.stream("GET", "events?follow=true", headers=headers) for _ in range(6)
        ]
        statuses = [held.enter_context(each).status_code for each in streams]
        assert statuses == [200] * 4 + [503] * 2
        assert daemon.api.get("status").status_code == 200
    eventually(lambda: daemon.api.get("status", headers=headers).is_success)


def test_a_limited_token_does_not_open_the_mcp_face(daemon):
    daemon.add_scripted()
    url = daemon.endpoints["mcpUrl"] + "/mcp/scripted"
    reply = httpx.post(url, json={}, headers=bearer(issue(daemon, "approve")), trust_env=False)
    assert reply.status_code == 401


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("role", "control"),
        ("name", ""),
        ("expiresAt", "2020-01-01T00:00:00Z"),
        ("expiresAt", "2999-01-01T00:00:00"),
    ],
)
def test_a_bad_request_for_a_token(daemon, field, value):
    reply = daemon.api.post("tokens", json={"name": "a", "role": "read", field: value})
    assert error(reply, 400, "invalid_request")["details"] == {"field": field}


def test_the_tokens_command(daemon):
    added = daemon.cli("tokens", "add", "alice\x1b[2J", "--role", "approve", "--expires", "8h")
    issued = {"token": added.stdout.strip()}
    assert daemon.api.get("status", headers=bearer(issued)).status_code == 200
    (listed,) = json.loads(daemon.cli("tokens", "--json").stdout)
    assert listed["role"] == "approve"
    table = daemon.cli("tokens").stdout
    assert listed["id"] in table
    assert "\x1b" not in table
    assert daemon.cli("tokens", "remove", "bob").returncode == 1
    assert daemon.cli("tokens", "remove", listed["name"]).returncode == 0
    error(daemon.api.get("status", headers=bearer(issued)), 401, "unauthorized")
