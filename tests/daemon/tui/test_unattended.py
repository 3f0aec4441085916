"""Rules for an agent that works alone, and their approvals and marks."""

from tests.support.daemon import data
from tests.support.governing import set_rules
from tests.support.tui import operating, under_asyncio

RULE = {
    "tools": ["echo"],
    "when": "writes",
    "after": [{"server": "scr*", "tools": ["whoami", "hang"]}],
    "ask": True,
    "askSeconds": 3600,
}


@under_asyncio
async def test_a_held_call_rings_and_is_allowed_for_its_session_and_its_mark_is_cleared(daemon):
    set_rules(daemon, daemon.add_scripted(), RULE)
    harness, rings = daemon.harness(), []
    harness.call("whoami")
    (mark,) = data(daemon.api.get("marks"))
    async with operating(daemon) as user:
        user.app.bell = lambda: rings.append(True)
        call = harness.send_call("echo")
        await user.sees("A call waits for your decision")
        await user.press("2")
        await user.sees("min left")
        await user.open("enter", "a Approve for this session")
        await user.sees("min left", mark["callId"])
        await user.open("a", "for the rest of its session")
        assert "result" in harness.response(call)
        assert "result" in harness.call("echo")
        await user.open("5", f"scripted whoami {mark['callId']}")
        await user.agree("d")
        await user.sees("Cleared the marks")
    assert (rings, data(daemon.api.get("marks"))) == ([True], [])


@under_asyncio
async def test_an_edit_keeps_the_keys_that_it_does_not_touch(daemon):
    server = daemon.add_scripted(enabled=False)
    rule = RULE | {"paths": {"path": ["/w"]}, "except": ["**/.env", "my secrets"]}
    set_rules(daemon, server, rule)
    async with operating(daemon) as user:
        await user.open("enter", "1 Tools")
        await user.open("2", "1 echo")
        await user.open("e", "Edit a rule")
        await user.fill("Ask for", "60")
        await user.open("enter", "Saved")
    assert daemon.get(server, "rules")["rules"] == [rule | {"askSeconds": 60}]
