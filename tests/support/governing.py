"""Rules, held calls and the audit trail of a real daemon."""

from tests.support.daemon import data
from tests.support.waiting import eventually


def put_rules(daemon, server, *rules):
    body = {"version": daemon.get(server, "rules")["version"], "rules": list(rules)}
    return daemon.api.put(f"mcp-servers/{server['id']}/rules", json=body)


def set_rules(daemon, server, *rules):
    return data(put_rules(daemon, server, *rules))


def approvals(daemon):
    return data(daemon.api.get("approvals"))


def held_call(daemon):
    (approval,) = eventually(lambda: approvals(daemon))
    return approval


def decide(daemon, approval, decision, **more):
    return daemon.api.put(f"approvals/{approval['id']}", json={"decision": decision, **more})


def calls_in_flight(daemon):
    return data(daemon.api.get("calls"))


def events(daemon, **query):
    return data(daemon.api.get("events", params=query))


def arguments_received(daemon, name="scripted"):
    return [call["params"]["arguments"] for call in daemon.received(name, "tools/call")]


def assert_no_silent_gap(entries, after=0):
    for entry in entries:
        assert entry["seq"] - entry.get("missed", 1) == after, (after, entry)
        after = entry["seq"]
