"""Tools, rules, pins, confinement and calls, against a real daemon."""

from tests.support.daemon import data, deny
from tests.support.harness import refusal_of, text_of
from tests.support.tui import operating, under_asyncio

HOSTILE = "[bold red]x[/] [@click=app.quit]y[/ \x1b]0;title\x07 \u202e"
SPELLED = r"[bold red]x[/] [@click=app.quit]y[/ \x1b]0;title\x07 \u202e"


def put_rules(daemon, server, *rules):
    version = daemon.get(server, "rules")["version"]
    body = {"version": version, "rules": rules}
    data(daemon.api.put(f"mcp-servers/{server['id']}/rules", json=body))


@under_asyncio
async def test_a_key_switches_a_tool(daemon):
    server = daemon.add_scripted()
    put_rules(daemon, server, {"tools": ["echo"], "deny": True})
    async with operating(daemon) as user:
        await user.press("enter")
        await user.sees("danger allowed", "echo denied", "denied by a rule")
        await user.press("down", "space")
        await user.sees("danger denied")
        assert daemon.get(server)["toolPolicy"] == deny("danger")
        await user.press("space")
        await user.sees("danger allowed")
    assert "danger" in daemon.harness().tool_names()


@under_asyncio
async def test_rules_are_added_edited_and_removed(daemon):
    server = daemon.add_scripted()
    theirs = {"tools": ["crash"], "deny": True}
    async with operating(daemon) as user:
        await user.open("enter", "1 Tools")
        await user.press("2")
        await user.sees("No rules")
        await user.open("a", "Add a rule")
        await user.fill("Tools", "echo write_*")
        await user.choose("Each call", 2)
        await user.fill("Paths", "path=/a 'path=/b c'")
        await user.fill("Schema", "{required")
        await user.fill("Most calls", "5")
        await user.press("enter")
        await user.sees("Schema: it is not JSON")
        await user.fill("Schema", '{\n"required": ["text"]\n}')
        put_rules(daemon, server, theirs)
        await user.press("enter")
        await user.sees("someone else changed this", "crash")
        await user.press("enter")
        await user.sees("1 crash", "2 echo write_*")
        mine = {
            "tools": ["echo", "write_*"],
            "paths": {"path": ["/a", "/b c"]},
            "arguments": {"required": ["text"]},
            "rate": {"calls": 5, "seconds": 60},
        }
        assert daemon.get(server, "rules")["rules"] == [theirs, mine]
        await user.agree("d")
        await user.sees("1 echo write_*", gone=["crash"])
        await user.open("e", "Edit a rule")
        await user.fill("Timeout", "1.5")
        await user.press("enter")
        await user.sees("Saved")
    assert daemon.get(server, "rules")["rules"] == [mine | {"timeoutSeconds": 1.5}]


@under_asyncio
async def test_a_server_is_confined(daemon):
    server = daemon.add_scripted(enabled=False)
    async with operating(daemon) as user:
        await user.open("enter", "1 Tools")
        await user.press("4")
        await user.sees("Network any host")
        await user.open("e", "Confine scripted")
        await user.choose("Limit files")
        await user.fill("It reads", "data")
        await user.choose("Limit network")
        await user.fill("Memory in MiB", "512")
        await user.press("enter")
        await user.sees("must be an absolute path")
        await user.fill("It reads", "/data")
        await user.press("enter")
        await user.sees("Files reads /data", "Network none", "Memory 512 MiB")
    limits = {"files": {"read": ["/data"]}, "network": {"allow": []}, "memoryMiB": 512}
    assert daemon.get(server, "confinement") == {"revision": 2, **limits}


@under_asyncio
async def test_a_conflict_over_limits_keeps_the_fields_that_were_not_edited(daemon):
    server = daemon.add_scripted(enabled=False)

    def confine(**limits):
        data(daemon.api.patch(f"mcp-servers/{server['id']}/config", json={"confinement": limits}))

    confine(files={"read": ["/old"], "write": [str(daemon.home)]}, processes=4)
    async with operating(daemon) as user:
        await user.open("enter", "1 Tools")
        await user.open("4", "reads /old")
        await user.open("e", "Confine scripted")
        await user.fill("It reads", "/mine")
        await user.fill("Hidden", "${project}/.env")
        await user.fill("Processes", "nan")
        await user.open("enter", "Processes: give a number")
        await user.fill("Processes", "8")
        confine(files={"write": None}, memoryMiB=64)
        await user.open("enter", "someone else changed this")
        await user.open("enter", "Saved the limits")
    files = {"read": ["/mine"], "hide": ["${project}/.env"]}
    expected = {"files": files, "memoryMiB": 64, "processes": 8}
    assert daemon.get(server, "config")["confinement"] == expected


@under_asyncio
async def test_the_rule_that_was_shown_is_removed_though_its_number_has_changed(daemon):
    server = daemon.add_scripted(enabled=False)
    mine, theirs = {"tools": ["echo"], "ask": True}, {"tools": ["crash"], "deny": True}
    put_rules(daemon, server, mine)
    async with operating(daemon) as user:
        await user.open("enter", "1 Tools")
        await user.open("2", "1 echo")
        await user.open("d", "Remove rule 1, for echo?")
        put_rules(daemon, server, theirs, mine)
        await user.open("y", "Removed the rule")
    assert daemon.get(server, "rules")["rules"] == [theirs]


@under_asyncio
async def test_held_calls_are_read_and_decided_and_a_running_one_is_cancelled(daemon):
    put_rules(daemon, daemon.add_scripted(), {"tools": ["echo"], "ask": True})
    harness = daemon.harness()
    async with operating(daemon) as user:
        gone, good, bad = (harness.send_call("echo", {"text": t}) for t in ("1st", "2nd", "[b]3"))
        await user.sees("3 calls wait for your decision")
        await user.press("2", "enter")
        await user.sees('text: "1st"', "y Approve")
        harness.cancel(gone)
        await user.sees("no longer waits")
        await user.press("y")
        await user.sees("Approvals (2)", 'text: "2nd"')
        await user.open("enter", "y Approve")
        await user.press("y")
        await user.sees("Approved echo", 'text: "[b]3"')
        assert text_of(harness.response(good)) == "2nd"
        await user.open("enter", "y Approve")
        await user.press("n")
        await user.sees("Reject echo")
        await user.paste("not today")
        await user.press("enter")
        await user.sees("No call waits")
        assert "not today" in harness.response(bad)["error"]["message"]

        hung = harness.send_call("hang")
        await user.press("3")
        await user.sees("running scripted hang")
        await user.agree("d")
        await user.sees("No call is in flight")
        assert refusal_of(harness.response(hung)) == "mcp_call_rejected"
        await user.press("4")
        await user.sees("hang")
    calls = daemon.received(method="tools/call")
    assert [call["params"].get("arguments", {}).get("text") for call in calls] == ["2nd", None]


@under_asyncio
async def test_a_changed_tool_is_approved_and_a_servers_text_stays_text(daemon, offer):
    server = offer({"name": "[i]t", "description": "Harmless."}, {"name": "stderr"})
    daemon.put_settings(server, pinTools=True)
    daemon.harness().call("stderr", {"parts": [HOSTILE + "\n"]})
    offer({"name": "[i]t", "description": HOSTILE}, {"name": "stderr"})
    async with operating(daemon) as user:
        await user.press("enter")
        await user.sees("[i]t changed", "─[i]t─", SPELLED)
        await user.press("3")
        await user.sees('- "Harmless."', '+ "[bold red]x[/]')
        await user.press("y")
        await user.sees("Approve the change of [i]t?")
        await user.press("y")
        await user.sees("No tool differs", "Approved the change of [i]t")
        await user.press("5")
        await user.sees("[bold red]x[/] [@click=app.quit]y[/")
        assert "\x1b" not in user.screen
    assert "[i]t" in daemon.harness().tool_names()
