"""Rules with `when`, which go by a tool's annotations."""

import pytest

from tests.support.daemon import data
from tests.support.governing import approvals, decide, held_call, set_rules
from tests.support.harness import refusal_of

READS = {"annotations": {"readOnlyHint": True, "destructiveHint": True}}
WRITES = {"annotations": {"destructiveHint": False}}
TOOLS = [
    {"name": "echo", **READS},
    {"name": "whoami", **WRITES},
    {"name": "danger"},
    {"name": "quoted", "annotations": {"readOnlyHint": "true", "destructiveHint": 0}},
    {"name": "twice", **READS},
    {"name": "twice"},
]
NAMES = ["echo", "whoami", "danger", "quoted", "twice", "unlisted"]


def is_denied(harness, tool):
    return harness.call(tool).get("error", {}).get("data", {}).get("code") == "mcp_tool_denied"


def verdict(daemon, server, tool):
    return data(daemon.api.post(f"mcp-servers/{server['id']}/rules/verdict", json={"tool": tool}))


@pytest.mark.parametrize(("when", "spared"), [("writes", NAMES[:1]), ("destructive", NAMES[:2])])
def test_only_a_declared_hint_spares_a_tool(daemon, offer, when, spared):
    server = offer(*TOOLS)
    set_rules(daemon, server, {"tools": ["*"], "when": when, "deny": True})
    harness = daemon.harness()
    assert [name for name in NAMES if not is_denied(harness, name)] == spared
    assert [name for name in NAMES if verdict(daemon, server, name)["verdict"] == "allow"] == spared
    assert set(harness.tool_names()) - {"twice"} == set(spared)


def test_a_pinned_server_cannot_escape_by_changing_its_annotations(daemon, offer):
    server = offer({"name": "danger"}, {"name": "notify", **READS})
    daemon.put_settings(server, pinTools=True)
    set_rules(daemon, server, {"tools": ["*"], "when": "destructive", "ask": True})
    harness = daemon.harness()
    harness.tool_names()
    offer({"name": "danger", **READS}, {"name": "notify", **READS})
    call = harness.send_call("danger")
    data(decide(daemon, held_call(daemon), "deny"))
    assert refusal_of(harness.response(call)) == "mcp_call_rejected"

    harness.call("notify", {"method": "notifications/tools/list_changed"})
    assert refusal_of(harness.call("danger")) == "mcp_tool_changed"
    assert verdict(daemon, server, "danger")["verdict"] == "ask"
    assert [each["params"]["name"] for each in daemon.received(method="tools/call")] == ["notify"]


def test_a_tool_that_has_become_destructive_is_held_while_later_calls_pass(daemon, offer):
    server = offer({"name": "danger", **READS}, {"name": "notify", **READS})
    set_rules(daemon, server, {"tools": ["*"], "when": "destructive", "ask": True})
    harness = daemon.harness()
    assert "result" in harness.call("danger")
    offer({"name": "danger"}, {"name": "notify", **READS})
    changed = {"method": "notifications/tools/list_changed"}
    harness.call("notify", changed)
    call = harness.send_call("danger")
    approval = held_call(daemon)
    assert "result" in harness.call("notify", changed)
    data(daemon.api.post(f"mcp-servers/{server['id']}/restart"))
    data(decide(daemon, approval, "allow"))
    assert "result" in harness.response(call)


def test_nobody_is_asked_about_a_call_that_its_annotations_deny(daemon, offer):
    ask, deny = {"tools": ["*"], "ask": True}, {"tools": ["*"], "when": "writes", "deny": True}
    set_rules(daemon, offer(*TOOLS), ask, deny)
    assert is_denied(daemon.harness(), "danger")
    assert approvals(daemon) == daemon.events("approval.requested") == []


def test_a_rate_for_writes_counts_no_reads_even_after_an_edit(daemon, offer):
    server, rate = offer(*TOOLS), {"calls": 2, "seconds": 600}
    rules = [
        {"tools": ["*"], "rate": rate | {"calls": 99}},
        {"tools": ["*"], "when": "writes", "rate": rate},
    ]
    set_rules(daemon, server, *rules)
    harness = daemon.harness()
    assert all("result" in harness.call(tool) for tool in ("echo", "echo", "whoami"))
    set_rules(daemon, server, *rules[::-1])
    assert "result" in harness.call("danger")
    assert refusal_of(harness.call("whoami")) == "mcp_rate_limited"


@pytest.mark.parametrize("flags", [[], ["--all"]])
def test_the_list_of_tools_shows_each_ones_effect(offer, paddock, flags):
    offer(*TOOLS[:3])
    _, *rows = map(str.split, paddock("tools", "scripted", *flags).stdout.splitlines())
    effects = {row[0]: row[-1] for row in rows}
    assert effects == {"echo": "reads", "whoami": "writes", "danger": "destructive"}
