"""Rules with `after`, and the marks that put them in force."""

import json

import pytest

from tests.support.daemon import data, deny, error
from tests.support.governing import (
    approvals,
    arguments_received,
    calls_in_flight,
    decide,
    events,
    held_call,
    put_rules,
    set_rules,
)
from tests.support.harness import LEGACY, MODERN, refusal_of, text_of
from tests.support.toolsets import open_toolset
from tests.support.waiting import eventually

AFTER = {"tools": ["echo"], "after": [{"server": "we*", "tools": ["ec*", "hang"]}]}
DENY = AFTER | {"deny": True}
ASK = AFTER | {"ask": True}
DENIED = "mcp_tool_denied"


@pytest.fixture
def web(daemon, server):
    set_rules(daemon, server, DENY)
    return daemon.add_scripted("web")


def marks(daemon):
    return data(daemon.api.get("marks"))


def fetch(daemon):
    assert "result" in daemon.harness("web").call("echo")


def post(daemon, *way, **options):
    response = daemon.harness("scripted", *way, **options).call("echo")
    return "ok" if "result" in response else refusal_of(response)


def test_a_rule_applies_from_the_call_that_it_names_until_the_marks_are_cleared(daemon, web):
    assert "result" in daemon.harness("web").call("whoami")
    assert (post(daemon), marks(daemon)) == ("ok", [])
    fetch(daemon)
    fetch(daemon)

    (mark,) = marks(daemon)
    first = events(daemon, server=web["id"], type="tool.called", tool="echo")[0]
    assert (mark["server"], mark["tool"]) == ("web", "echo")
    assert (mark["callId"], mark["caller"]) == (first["callId"], first["caller"])
    assert [each["callId"] for each in daemon.events("mark.set")] == [mark["callId"]]
    assert mark["callId"] in daemon.harness().call("echo")["error"]["message"]
    assert "echo" in daemon.harness().tool_names()
    for face in ("bridge", "http"):
        assert {post(daemon, face, version) for version in (LEGACY, MODERN)} == {DENIED}

    assert daemon.api.delete("marks").status_code == 204
    assert (post(daemon), marks(daemon)) == ("ok", [])
    assert len(arguments_received(daemon)) == 2


async def test_the_runtime_set_sets_a_mark_and_is_bound_by_it(daemon, web):
    async with open_toolset(daemon.runtime_dir, "runtime") as tools:
        await tools.ok("call_tool", server="scripted", tool="echo")
        await tools.ok("call_tool", server="web", tool="echo")
        await tools.refused(DENIED, "call_tool", server="scripted", tool="echo")


def test_a_call_that_is_refused_or_held_sets_no_mark_and_delays_nobody(daemon, web):
    daemon.put(web, toolPolicy=deny("hang"))
    set_rules(daemon, web, {"tools": ["echo"], "when": "writes", "ask": True})
    harness = daemon.harness("web")
    assert refusal_of(harness.call("hang")) == DENIED
    call = harness.send_call("echo")
    approval = held_call(daemon)
    assert (post(daemon), marks(daemon)) == ("ok", [])
    data(decide(daemon, approval, "allow"))
    harness.response(call)
    assert [mark["callId"] for mark in marks(daemon)] == [approval["id"]]


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_call_waits_for_an_earlier_one_whose_server_is_still_starting(
    daemon, server, scratch, is_cancelled
):
    set_rules(daemon, server, DENY)
    daemon.add_scripted("web", "--wait-for", str(scratch / "go"))
    posting, fetching = daemon.harness(), daemon.harness("web", version=MODERN, greet=False)
    assert "result" in posting.call("echo")
    first = fetching.send_call("echo")
    eventually(lambda: calls_in_flight(daemon))
    second = posting.send_call("echo")
    eventually(lambda: [each["state"] for each in calls_in_flight(daemon)] == ["waiting"] * 2)
    if is_cancelled:
        fetching.cancel(first)
        assert "result" in posting.response(second)
    else:
        (scratch / "go").touch()
        assert refusal_of(posting.response(second)) == DENIED
        assert "result" in fetching.response(first)


def test_in_a_batch_a_call_binds_those_after_it_and_never_itself(daemon, server):
    set_rules(daemon, server, DENY | {"after": [{"server": "*", "tools": ["*"]}]})
    harness = daemon.harness(version="2025-03-26")
    call = {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "echo"}}
    harness.write_bytes(json.dumps([call | {"id": number} for number in (100, 101)]).encode())
    assert "result" in harness.response(100)
    assert refusal_of(harness.response(101)) == DENIED


def test_a_rule_knows_of_a_call_that_came_before_it_on_a_server_that_is_gone(daemon, server):
    web = daemon.add_scripted("web")
    fetch(daemon)
    assert daemon.api.delete(f"mcp-servers/{web['id']}").is_success
    assert marks(daemon) == []
    set_rules(daemon, server, DENY)
    daemon.put(server, toolPolicy=deny("danger"))
    assert post(daemon) == DENIED


@pytest.mark.parametrize(("name", "is_lost"), [("web2", False), ("pages", True)])
def test_a_rename_keeps_the_marks_and_asks_before_it_leaves_a_rule_behind(
    daemon, server, web, name, is_lost
):
    fetch(daemon)
    path, rename = "mcp-servers/web/config", {"name": name}
    foreseen = data(daemon.api.patch(path, json=rename, params={"dryRun": "true"}))["consequences"]
    assert [each["code"] for each in foreseen if each.get("confirm")] == (
        ["after_unmatched"] if is_lost else []
    )
    data(daemon.api.patch(path, json=rename))
    assert post(daemon) == DENIED
    set_rules(daemon, server, DENY | {"after": [{"server": name, "tools": ["echo"]}]})
    assert post(daemon) == DENIED


def test_a_held_call_is_judged_again_when_a_mark_is_set(daemon, server, web):
    only_good = AFTER | {"arguments": {"required": ["text"]}}
    set_rules(daemon, server, {"tools": ["echo"], "ask": True}, ASK, only_good)
    harness = daemon.harness()
    good, bad = harness.send_call("echo", {"text": "good"}), harness.send_call("echo")
    eventually(lambda: len(approvals(daemon)) == 2)
    fetch(daemon)
    assert refusal_of(harness.response(bad)) == "mcp_arguments_denied"
    approval = eventually(lambda: [each for each in approvals(daemon) if "marks" in each])[0]
    assert approval["marks"] == marks(daemon)
    assert marks(daemon)[0]["callId"] in approval["reason"]
    data(decide(daemon, approval, "allow"))
    assert text_of(harness.response(good)) == "good"


def test_an_allowance_for_a_session_does_not_cover_a_later_mark(daemon, server, web):
    set_rules(daemon, server, {"tools": ["echo"], "ask": True}, ASK)
    harness = daemon.harness()
    for _ in ("before the mark", "after it"):
        call = harness.send_call("echo")
        data(decide(daemon, held_call(daemon), "allow", **{"for": "session"}))
        assert "result" in harness.response(call)
        assert "result" in harness.call("echo")
        fetch(daemon)


def test_a_fresh_run_clears_the_marks_only_if_it_is_the_only_run(daemon, web):
    fetch(daemon)
    other = data(daemon.api.post("runs", json={}), 201)
    second = data(daemon.api.post("runs", json={"fresh": True}), 201)
    assert post(daemon) == DENIED
    for run in (other, second):
        assert daemon.api.delete(f"runs/{run['id']}").is_success
    assert post(daemon) == DENIED
    assert daemon.cli("run", "--fresh", "--", "true").returncode == 0
    assert post(daemon) == "ok"


def test_a_tool_that_is_running_keeps_its_mark(daemon, web):
    fetch(daemon)
    daemon.harness("web").send_call("hang")
    eventually(lambda: len(marks(daemon)) == 2 and len(daemon.received("web", "tools/call")) == 2)
    assert daemon.api.delete("marks").is_success
    assert [mark["tool"] for mark in marks(daemon)] == ["hang"]


def test_a_flood_of_names_cannot_keep_a_call_from_being_remembered(daemon, server, web):
    set_rules(daemon, server)
    harness = daemon.harness("web")
    for first in range(0, 520, 104):
        for call in [harness.send_call(f"x{number}") for number in range(first, first + 104)]:
            harness.response(call)
    fetch(daemon)
    set_rules(daemon, server, DENY)
    assert [(mark["server"], mark["tool"]) for mark in marks(daemon)] == [("web", "")]
    assert post(daemon) == DENIED


def test_a_rate_with_after_counts_no_call_from_before_the_mark(daemon, server, web):
    rules = [{"tools": ["*"], "rate": {"calls": 99, "seconds": 600}}]
    set_rules(daemon, server, *rules)
    assert post(daemon) == "ok"
    fetch(daemon)
    rules.append(AFTER | {"rate": {"calls": 1, "seconds": 600}})
    for expected in ("ok", "mcp_rate_limited"):
        set_rules(daemon, server, *rules)
        assert post(daemon) == expected


@pytest.mark.own_daemon
def test_a_mark_outlasts_a_kill_a_damaged_file_and_a_fork(daemon, web):
    daemon.harness("web").send_call("hang")
    eventually(lambda: daemon.received("web", "tools/call"))
    before = marks(daemon)
    daemon.kill()
    daemon.start()
    assert (marks(daemon), post(daemon)) == (before, DENIED)

    assert daemon.api.delete("marks").is_success
    daemon.kill()
    daemon.start()
    assert marks(daemon) == []

    daemon.stop()
    (daemon.state_dir / "marks.json").write_text("[{")
    daemon.start()
    assert post(daemon) == DENIED

    data(daemon.api.post("fork", json={"environmentId": "child"}))
    daemon.reconnect()
    assert post(daemon) == DENIED


@pytest.fixture
def mirrored(start_daemon, scratch):
    daemon = start_daemon("--mirror", str(scratch / "servers.json"))
    daemon.add_scripted()
    daemon.add_scripted("web", material={"env": {"KEY": "echo-0123456789abcdef"}})
    return daemon


@pytest.mark.parametrize("is_rule_first", [True, False])
def test_a_reboot_brings_back_the_marks_with_the_rules(mirrored, scratch, is_rule_first):
    daemon = mirrored
    if not is_rule_first:
        fetch(daemon)
        assert not (scratch / "servers.json.marks").exists()
    set_rules(daemon, {"id": "scripted"}, DENY)
    fetch(daemon)
    before = marks(daemon)
    daemon.reboot()
    assert (marks(daemon), post(daemon)) == (before, DENIED)
    assert daemon.api.delete("marks").is_success
    daemon.reboot()
    assert post(daemon) == "ok"


def test_the_mirrored_marks_hold_no_secret_and_outlast_a_rollback(mirrored, scratch):
    daemon, copy = mirrored, scratch / "servers.json.marks"
    set_rules(daemon, {"id": "scripted"}, DENY)
    daemon.harness("web").call("echo-0123456789abcdef")
    assert "0123456789abcdef" not in copy.read_text()
    lease = data(daemon.api.post("rollbacks", json={}), 201)
    copy.unlink()
    assert daemon.api.delete(f"rollbacks/{lease['id']}").is_success
    daemon.reboot()
    assert post(daemon) == DENIED


def test_marks_that_cannot_be_mirrored_make_the_mirror_stale(mirrored, scratch):
    daemon = mirrored
    set_rules(daemon, {"id": "scripted"}, DENY)
    (obstacle := scratch / "servers.json.marks").mkdir()
    fetch(daemon)
    assert data(daemon.api.get("status"))["mirrorStale"]
    obstacle.rmdir()
    daemon.add_scripted("other")
    assert not data(daemon.api.get("status"))["mirrorStale"]
    daemon.reboot()
    assert post(daemon) == DENIED


@pytest.mark.own_daemon
def test_a_named_call_is_not_sent_while_its_mark_cannot_be_stored(daemon, web):
    (obstacle := daemon.state_dir / "marks.json").mkdir()
    harness = daemon.harness("web")
    assert "result" in harness.call("whoami")
    assert refusal_of(harness.call("echo")) == "mcp_unavailable"
    assert len(daemon.received("web", "tools/call")) == 1
    obstacle.rmdir()
    assert "result" in harness.call("echo")


@pytest.mark.parametrize(
    ("field", "keys"),
    [
        ("after", {"deny": True, "after": [{"server": "a,b", "tools": ["*"]}]}),
        ("after", {"deny": True, "after": []}),
        ("askSeconds", {"deny": True, "askSeconds": 5}),
        ("when", {"deny": True, "when": "reads"}),
        ("except", {"deny": True, "except": ["**/.env"]}),
        *(
            ("except", {"paths": {"path": ["/"]}, "except": [glob]})
            for glob in ("~/.ssh", "*.{pem,key}", "/a/**.pem", "/a/../b", "[a")
        ),
    ],
)
def test_a_key_that_would_do_less_than_it_seems_to_is_refused(daemon, server, field, keys):
    refusal = error(put_rules(daemon, server, {"tools": ["*"], **keys}), 400, "invalid_request")
    assert refusal["details"]["field"] == f"rules[0].{field}"


def test_the_commands_make_such_rules_and_show_their_marks(daemon, server, web, paddock):
    set_rules(daemon, server)
    fetch(daemon)
    add = "rules", "scripted", "add", "echo"
    paddock(*add, "--destructive", "--ask", "--ask-for", "10m")
    paddock(*add, "--path", "path=/w", "--except", "**/.env", "--except", "**/.git")
    warned = paddock(*add, "--after", "web:echo,hnag", "--after", "wbe:*", "--deny").stderr
    assert all(word in warned for word in ("hnag", "wbe", marks(daemon)[0]["callId"]))
    earlier = [{"server": "web", "tools": ["echo", "hnag"]}, {"server": "wbe", "tools": ["*"]}]
    assert daemon.get(server, "rules")["rules"] == [
        {"tools": ["echo"], "when": "destructive", "ask": True, "askSeconds": 600},
        {"tools": ["echo"], "paths": {"path": ["/w"]}, "except": ["**/.env", "**/.git"]},
        {"tools": ["echo"], "after": earlier, "deny": True},
    ]
    for words in (["--writes"], ["--deny", "--after", "web"], ["--deny", "--ask-for", "1m"]):
        paddock(*add, *words, status=2)
    assert marks(daemon)[0]["callId"] in paddock("marks").stdout
    assert json.loads(paddock("marks", "--clear", "--json").stdout) == []


def test_a_rule_of_the_baseline_names_calls_and_guards_other_methods(start_daemon, scratch):
    (scratch / "baseline.json").write_text(json.dumps({"rules": [DENY]}))
    daemon = start_daemon("--baseline", str(scratch / "baseline.json"))
    server = daemon.add_scripted()
    daemon.add_scripted("web")
    fetch(daemon)
    set_rules(daemon, server, {"tools": ["danger"], "deny": True})
    assert (post(daemon), len(marks(daemon))) == (DENIED, 1)
    assert refusal_of(daemon.harness("web").request("events/list")) == "mcp_method_denied"
