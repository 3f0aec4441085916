"""Held calls: each is decided once, and one that is not approved is never sent."""

import json
from datetime import datetime

import pytest

from tests.support.daemon import data, error
from tests.support.governing import (
    approvals,
    arguments_received,
    calls_in_flight,
    decide,
    events,
    held_call,
    set_rules,
)
from tests.support.harness import LEGACY, MODERN, refusal_of, text_of
from tests.support.waiting import eventually

ASK = {"tools": ["echo"], "ask": True}


def trail_of(daemon, approval):
    return [(e["type"], e.get("outcome")) for e in events(daemon, mentions=approval["id"])]


@pytest.mark.parametrize("version", [LEGACY, MODERN])
def test_a_held_call_reports_progress_is_announced_and_completes(daemon, server, face, version):
    set_rules(daemon, server, ASK)
    harness = daemon.harness(face=face, version=version)
    query = {"follow": True, "type": "approval.requested", "server": server["id"]}
    with daemon.api.stream("GET", "events", params=query) as stream:
        call = harness.send_call("echo", {"text": "may I"}, _meta={"progressToken": "mine"})
        announced = json.loads(next(stream.iter_lines()))
    approval = held_call(daemon)
    assert (approval["id"], approval["caller"]) == (announced["callId"], announced["caller"])
    assert (approval["server"], approval["tool"]) == ("scripted", "echo")
    assert approval["arguments"] == {"text": "may I"}
    assert harness.message("notifications/progress")["params"]["progressToken"] == "mine"
    assert [each["state"] for each in calls_in_flight(daemon)] == ["held"]
    assert 'paddock_calls_held{server="scripted"} 1' in daemon.metrics()
    assert arguments_received(daemon) == []

    data(decide(daemon, approval, "allow"))

    error(decide(daemon, approval, "deny"), 404, "approval_not_found")
    assert text_of(harness.response(call)) == "may I"
    assert arguments_received(daemon) == [{"text": "may I"}]
    assert 'paddock_calls_held{server="scripted"} 0' in daemon.metrics()
    assert trail_of(daemon, approval) == [
        ("approval.requested", None),
        ("approval.allowed", None),
        ("tool.called", "ok"),
    ]


def test_the_harness_is_told_why_a_call_was_rejected(daemon, server):
    set_rules(daemon, server, ASK)
    harness = daemon.harness()
    call = harness.send_call("echo")
    approval = held_call(daemon)
    data(decide(daemon, approval, "deny", reason="use staging"))
    rejected = harness.response(call)
    assert refusal_of(rejected) == "mcp_call_rejected"
    assert "use staging" in rejected["error"]["message"]
    error(decide(daemon, approval, "allow"), 404, "approval_not_found")
    assert trail_of(daemon, approval)[-1] == ("tool.denied", "mcp_call_rejected")


ENDINGS = {
    "cancelled": lambda daemon, server, harness, call: harness.cancel(call),
    "closed": lambda daemon, server, harness, call: harness.close(),
    "mcp_revision_fenced": lambda daemon, server, *_: daemon.put(server),
    "mcp_unavailable": lambda daemon, s, *_: daemon.api.put(f"mcp-servers/{s['id']}/suspension"),
    "mcp_tool_denied": lambda daemon, s, *_: set_rules(daemon, s, ASK | {"deny": True}),
    "mcp_call_rejected": lambda daemon, *_: daemon.api.delete(f"calls/{held_call(daemon)['id']}"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_held_call_that_ends_is_withdrawn_and_never_sent(daemon, server, ending):
    set_rules(daemon, server, ASK)
    harness = daemon.harness()
    call = harness.send_call("echo")
    approval = held_call(daemon)
    ENDINGS[ending](daemon, server, harness, call)
    if ending.startswith("mcp_"):
        assert refusal_of(harness.response(call)) == ending
    eventually(lambda: not approvals(daemon))
    error(decide(daemon, approval, "allow"), 404, "approval_not_found")
    types = [kind for kind, _ in trail_of(daemon, approval)]
    assert "approval.withdrawn" in types
    assert "tool.called" not in types
    assert arguments_received(daemon) == []


def test_a_held_call_that_loses_its_daemon_is_never_sent(start_daemon):
    daemon = start_daemon()
    set_rules(daemon, daemon.add_scripted(), ASK)
    harness = daemon.harness()
    call = harness.send_call("echo", {"text": "lost"})
    lost = held_call(daemon)
    daemon.kill()
    assert refusal_of(harness.response(call)) == "mcp_unavailable"
    daemon.start()
    call = harness.send_call("echo", {"text": "new"})
    approval = held_call(daemon)
    error(decide(daemon, lost, "allow"), 404, "approval_not_found")
    data(decide(daemon, approval, "allow"))
    assert text_of(harness.response(call)) == "new"
    assert arguments_received(daemon) == [{"text": "new"}]


def test_a_call_that_is_held_when_the_daemon_stops_did_not_run(start_daemon, face):
    daemon = start_daemon()
    set_rules(daemon, daemon.add_scripted(), ASK)
    harness = daemon.harness(face=face)
    held, running = harness.send_call("echo"), harness.send_call("hang")
    held_call(daemon)
    eventually(lambda: arguments_received(daemon))
    daemon.stop()
    assert harness.response(held)["error"]["data"]["mayHaveRun"] is False
    assert harness.response(running)["error"]["data"]["mayHaveRun"] is True


def test_progress_keeps_rising_when_the_server_begins_at_zero(daemon, server):
    set_rules(daemon, server, ASK | {"tools": ["progress"]})
    harness = daemon.harness()
    call = harness.send_call("progress", {"first": 0}, _meta={"progressToken": 1})
    waiting = harness.message("notifications/progress")
    data(decide(daemon, held_call(daemon), "allow"))
    assert "result" in harness.response(call)
    progress = [each["params"]["progress"] for each in (waiting, *harness.inbox)]
    assert progress == sorted(set(progress))
    assert [round(each) for each in progress[-3:]] == [0, 1, 2]


def test_only_credentials_are_masked_for_who_decides(daemon):
    token, folder, tool = "ghp_0123456789abcdefghijABCDEFGHIJ012345", "/srv/production", "t" * 256
    server = daemon.add_scripted(material={"env": {"API_TOKEN": token, "DATA_DIR": folder}})
    set_rules(daemon, server, ASK | {"tools": ["*"]})
    daemon.harness().send_call(tool, {"text": f"rm -r {folder} {token}", "count": 10**30 + 1})
    approval = held_call(daemon)
    assert approval["arguments"] == {"text": f"rm -r {folder} [redacted]", "count": 10**30 + 1}
    assert approval["tool"] == tool


def test_removing_the_rule_that_asked_lets_no_held_call_through(daemon, server):
    set_rules(daemon, server, ASK)
    harness = daemon.harness()
    harness.send_call("echo", {"text": "held"})
    approval = held_call(daemon)
    set_rules(daemon, server)
    assert text_of(harness.call("echo", {"text": "later"})) == "later"
    assert approvals(daemon) == [approval]
    assert arguments_received(daemon) == [{"text": "later"}]


def test_a_held_call_shows_the_reason_that_the_newest_rules_give(daemon, server):
    set_rules(daemon, server, ASK)
    daemon.harness().send_call("echo", {"text": "/elsewhere"})
    approval = held_call(daemon)
    set_rules(daemon, server, ASK, {"tools": ["*"], "paths": {"text": ["/a"]}, "otherwise": "ask"})
    eventually(lambda: "breaks rule 2" in held_call(daemon)["reason"])
    assert held_call(daemon)["id"] == approval["id"]


def test_a_path_is_resolved_again_after_its_approval(daemon, server, scratch):
    (scratch / "inside").mkdir()
    set_rules(daemon, server, ASK | {"paths": {"text": [str(scratch / "inside")]}})
    harness = daemon.harness()
    call = harness.send_call("echo", {"text": str(scratch / "inside/new/file")})
    approval = held_call(daemon)
    (scratch / "inside/new").symlink_to(scratch)
    data(decide(daemon, approval, "allow"))
    assert refusal_of(harness.response(call)) == "mcp_arguments_denied"


def test_nobody_is_asked_about_a_call_that_cannot_be_shown_or_sent(daemon, server):
    set_rules(daemon, server, ASK)
    harness = daemon.harness()
    for text in ("x" * 2**20, [0] * 10_001, json.loads("[" * 500 + "]" * 500)):
        assert refusal_of(harness.call("echo", {"text": text})) == "mcp_limit_exceeded"
    params = b'{"name":"echo","arguments":{"text":"sent","text":"shown"}}'
    harness.write_bytes(b'{"jsonrpc":"2.0","id":77,"method":"tools/call","params":%b}' % params)
    assert refusal_of(harness.response(77)) == "mcp_arguments_denied"
    data(daemon.api.put(f"mcp-servers/{server['id']}/suspension"))
    assert refusal_of(harness.call("echo")) == "mcp_unavailable"
    assert events(daemon, server=server["id"], type="approval.*") == []


def test_a_held_call_tells_its_id_and_is_rejected_when_its_time_is_up(daemon, server):
    set_rules(daemon, server, ASK | {"askSeconds": 600}, ASK)
    harness = daemon.harness()
    call = harness.send_call("echo", _meta={"progressToken": 1})
    approval = held_call(daemon)
    assert approval["id"] in harness.message("notifications/progress")["params"]["message"]
    since, until = (datetime.fromisoformat(approval[key]) for key in ("since", "expiresAt"))
    assert 600 <= (until - since).total_seconds() < 660

    set_rules(daemon, server, ASK | {"askSeconds": 600}, ASK | {"askSeconds": 0.05})

    assert refusal_of(harness.response(call)) == "mcp_call_rejected"
    error(decide(daemon, approval, "allow"), 404, "approval_not_found")
    assert arguments_received(daemon) == []
    assert trail_of(daemon, approval) == [
        ("approval.requested", None),
        ("approval.expired", None),
        ("tool.denied", "mcp_call_rejected"),
    ]


def test_an_allowance_for_a_session_covers_that_tool_in_that_session_alone(daemon, server, face):
    short = {"tools": ["echo"], "arguments": {"properties": {"text": {"maxLength": 3}}}}
    set_rules(daemon, server, {"tools": ["*"], "ask": True}, short)
    mine, other = daemon.harness(face=face), daemon.harness(face=face)
    calls = [mine.send_call("echo"), mine.send_call("echo")]
    first = eventually(lambda: len(held := approvals(daemon)) == 2 and held)[0]
    other.send_call("echo")
    mine.send_call("danger")
    eventually(lambda: len(approvals(daemon)) == 4)
    error(decide(daemon, first, "deny", **{"for": "session"}), 400, "invalid_request")

    data(decide(daemon, first, "allow", **{"for": "session", "by": "Ada"}))

    assert all("result" in mine.response(call) for call in [*calls, mine.send_call("echo")])
    assert refusal_of(mine.call("echo", {"text": "long"})) == "mcp_arguments_denied"
    assert sorted(each["tool"] for each in approvals(daemon)) == ["danger", "echo"]
    assert [each["by"]["name"] for each in daemon.events("approval.allowed")] == ["Ada"] * 2
