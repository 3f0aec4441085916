"""Methods that are not MCP's own: which of them pass, and the skills and events extensions."""

import json
import sys

import pytest

from tests.support.daemon import SERVERS, allow, data
from tests.support.governing import set_rules
from tests.support.harness import LEGACY, META, MODERN, refusal_of, text_of
from tests.support.waiting import eventually

KEY = "sk-4f9QzT7mWc2LxB8vRn5K"
both_eras = pytest.mark.parametrize("era", ["legacy", "modern"])
both_versions = pytest.mark.parametrize("version", [LEGACY, MODERN])


def add(daemon, era="legacy", name="ext", **fields):
    args = ["-S", str(SERVERS / "extensions.py"), era]
    return daemon.add(name, command=sys.executable, args=args, **fields)


def open_stream(harness, name):
    stream = harness.send("events/stream", {"name": name})
    active = harness.message("notifications/events/active")
    assert active["params"]["_meta"] == {META + "subscriptionId": stream}
    return stream


@pytest.mark.parametrize("limit", ["policy", "rule"])
def test_a_limited_server_gets_another_method_only_if_it_is_listed(daemon, face, paddock, limit):
    server = add(daemon, **{"toolPolicy": allow("emit")} if limit == "policy" else {})
    if limit == "rule":
        assert "result" in daemon.harness("ext", face).request("events/subscribe")
        set_rules(daemon, server, {"tools": ["log"], "deny": True})
    refused = daemon.harness("ext", face).request("events/subscribe")
    assert refusal_of(refused) == "mcp_method_denied"
    assert refused["error"]["data"]["remedy"]["values"] == ["events/subscribe"]
    (denial,) = daemon.events("method.denied")
    assert "events/subscribe" in denial["message"]

    paddock("edit", "ext", "--method", "events/l*", "--method", "events/stream", "--yes")

    assert daemon.get(server, "settings")["methods"] == ["events/l*", "events/stream"]
    harness = daemon.harness("ext", face)
    assert harness.request("events/list")["result"] == {"events": []}
    assert daemon.events("method.called")[-1]["message"] == "events/list"
    for method in ("events/subscribe", "Events/List", "tasks/other", "skills/other"):
        assert refusal_of(harness.request(method)) == "mcp_method_denied"
    paddock("edit", "ext", "--method", "", "--yes")
    assert refusal_of(daemon.harness("ext", face).request("events/list")) == "mcp_method_denied"


@both_eras
@both_versions
def test_skills_are_declared_and_served_by_a_limited_server(daemon, face, era, version):
    add(daemon, era, toolPolicy=allow())
    harness = daemon.harness("ext", face, version, greet=False)
    harness.greet()
    greeting = json.loads(harness.lines[0])["result"]["capabilities"]
    assert greeting["events"] == {"listChanged": True}
    assert greeting["extensions"][META + "skills"] == {"directoryRead": True}
    assert ("example/two-sided" in greeting["extensions"]) == (
        era == "modern" and version == MODERN
    )
    listing = harness.request("skills/list")["result"]
    (skill,) = listing["skills"]
    assert version == LEGACY or {"resultType", "ttlMs", "cacheScope"} <= listing.keys()
    assert harness.request("skills/get", {"uri": skill["uri"]})["result"]["skill"] == skill
    assert "result" in harness.request("resources/directory/read", {"uri": "skill://tidy"})


@both_eras
@both_versions
def test_a_stream_of_events_stays_with_its_session(daemon, face, era, version):
    server = add(daemon, era, toolPolicy=allow("emit", "log"), material={"env": {"API_KEY": KEY}})
    daemon.put_settings(server, methods=["events/*"])
    one, two = (daemon.harness("ext", face, version) for _ in range(2))
    caller = daemon.harness("ext")
    streams = {"one": open_stream(one, "one"), "two": open_stream(two, "two")}
    caller.call("emit")
    for name, harness in (("one", one), ("two", two)):
        event = harness.message("notifications/events/event")["params"]
        assert (event["name"], event["_meta"][META + "subscriptionId"]) == (name, streams[name])
        assert KEY not in json.dumps(event)

    one.cancel(streams["one"])
    eventually(lambda: text_of(caller.call("log")) == '["two"]')
    # Neither an open stream nor a cancelled one makes it unclear whose call a message is about.
    caller.lines.clear()
    caller.call("log")
    assert any(b"for the caller" in line for line in caller.lines)
    assert not any(b"for the caller" in line for line in one.lines + two.lines)
    assert not any(b"events/event" in line for line in caller.lines)
    two.close()
    eventually(lambda: text_of(caller.call("log")) == "[]")


def test_a_stream_keeps_its_process_awake(daemon):
    streaming, idle = add(daemon), add(daemon, name="idle")
    for server in (streaming, idle):
        patch = {"settings": {"idleStopSeconds": 1}}
        data(daemon.api.patch(f"mcp-servers/{server['id']}/config", json=patch))
    harness = daemon.harness("ext")
    stream = open_stream(harness, "one")
    daemon.harness("idle").call("log")
    eventually(lambda: "pid" not in daemon.status(idle))
    assert "pid" in daemon.status(streaming)
    harness.cancel(stream)
    eventually(lambda: "pid" not in daemon.status(streaming))


def test_a_rotation_ends_a_stream_and_does_not_wait_for_it(daemon):
    server = add(daemon, material={"env": {"API_KEY": KEY}})
    harness = daemon.harness("ext")
    stream = open_stream(harness, "one")
    daemon.rotate(server, env={"API_KEY": KEY[::-1]})
    # A replaced process would get 30 s to finish a call.
    assert refusal_of(harness.response(stream, timeout=20)) == "mcp_unavailable"
    open_stream(harness, "again")
