"""Managing servers from the keyboard, against a real daemon."""

import json
import shlex
import socket
import sys

import httpx
import pytest

from tests.support.daemon import SERVERS, data
from tests.support.harness import text_of
from tests.support.oauth_provider import consent
from tests.support.tui import operating, under_asyncio

COMMAND = shlex.join([sys.executable, "-S", str(SERVERS / "scripted.py")])
KEY_FILE = "-----BEGIN KEY-----\nhunter2hunter2\n-----END KEY-----"


def only_server(daemon):
    (server,) = data(daemon.api.get("mcp-servers"))
    return server


def variables_of(daemon, server):
    daemon.put_settings(server, maskResults=False)
    return json.loads(text_of(daemon.harness(server["name"]).call("whoami")))["env"]


@under_asyncio
async def test_a_server_is_added_checked_stopped_and_removed(daemon):
    async with operating(daemon) as user:
        await user.sees("No servers yet")
        await user.open("a", "Add a server")
        await user.press("N", "o")
        await user.fill("Command or URL", COMMAND)
        await user.fill("Secret", "API_KEY")
        await user.press("down")
        await user.paste("\ufeff" + KEY_FILE.replace("\n", "\r") + " \r")
        await user.fill("Plain variables", "LEVEL='very loud'")
        await user.press("enter")
        await user.sees("name: must be a-z", "API_KEY ••••", gone=["hunter2"])
        await user.fill("Name", "mine")
        await user.press("enter")
        await user.sees("Added mine", "mine idle")
        variables = variables_of(daemon, only_server(daemon))
        assert (variables["API_KEY"], variables["LEVEL"]) == (KEY_FILE, "very loud")

        await user.press("c")
        await user.sees("mine answers", "mine running", "MiB 1 -")
        pid = daemon.status(only_server(daemon))["pid"]
        await user.agree("r")
        await user.sees("Restarted mine")
        assert daemon.status(only_server(daemon))["pid"] != pid
        for key, state in ["s", "suspended"], ["s", "idle"], ["x", "disabled"], ["x", "idle"]:
            await user.press(key)
            await user.sees(f"mine {state}")
        await user.open("d", "Remove mine,")
        await user.press("enter", "n")
        assert only_server(daemon)
        await user.agree("d")
        await user.sees("Removed mine", "No servers yet")


@under_asyncio
async def test_keys_that_arrive_together_reach_their_own_fields(daemon):
    async with operating(daemon) as user:
        await user.open("a", "Add a server")
        await user.burst(
            *(*"minx", "backspace", "e", "down", *"true"),
            *(*["down"] * 3, "space", "down", "up", "up", "enter"),
        )
        await user.sees("Added")
    server = only_server(daemon)
    assert (server["name"], server["command"]) == ("mine", "true")
    settings = daemon.get(server, "settings")
    assert settings == {"revision": 1, "isolation": "session", "pinTools": False}


@under_asyncio
async def test_keys_that_arrive_together_reach_the_rows_that_they_reveal(daemon):
    async with operating(daemon) as user:
        await user.open("a", "Add a server")
        await user.burst("n", "down", *"http://127.0.0.1:9/mcp", "down", "left")
        await user.open("enter", "Added")
    assert only_server(daemon)["transport"] == "sse"


@under_asyncio
async def test_a_secret_that_arrives_together_with_enter_is_saved_whole(daemon):
    server = daemon.add_scripted(material={"env": {"API_TOKEN": "the-first-token"}})
    token = "k3y" * 40
    async with operating(daemon) as user:
        await user.open("k", "Rotate the secrets")
        await user.burst(*token, "enter")
        await user.sees("has the new API_TOKEN")
    assert variables_of(daemon, server)["API_TOKEN"] == token


@under_asyncio
async def test_a_secret_is_given_to_a_server_as_it_stops_running_as_the_agent(daemon):
    server = daemon.add_scripted(enabled=False)
    daemon.put_settings(server, runAs="agent")
    async with operating(daemon) as user:
        await user.open("e", "Edit scripted")
        await user.fill("Secret", "API_KEY")
        await user.press("down")
        await user.paste("the-first-token")
        await user.choose("Runs as", 2)
        await user.press("enter")
        await user.sees("Saved scripted")
    assert daemon.get(server, "credentials")["stored"] == ["API_KEY"]
    assert daemon.get(server, "settings").get("runAs") != "agent"


@under_asyncio
async def test_a_conflict_is_explained_and_loses_neither_change(daemon):
    server = daemon.add_scripted()
    daemon.put_settings(server, env={"OLD": "1"})
    async with operating(daemon) as user:
        await user.open("e", "Edit scripted")
        await user.fill("Name", "renamed")
        await user.fill("Plain variables", "MINE=2")
        daemon.put(server, command="/theirs", args=[])
        daemon.put_settings(server, env={"OLD": "1", "THEIRS": "3"})
        await user.press("enter")
        await user.sees("someone else changed this", 'command to "/theirs"', "Esc discards them.")
        assert only_server(daemon)["name"] == "scripted"
        await user.press("enter")
        await user.sees("Saved renamed")
    assert only_server(daemon)["command"] == "/theirs"
    assert daemon.get(server, "settings")["env"] == {"MINE": "2", "THEIRS": "3"}


@under_asyncio
async def test_a_run_is_explained_and_leaves_rotation_open(daemon):
    server = daemon.add_scripted(material={"env": {"API_TOKEN": "the-first-token"}})
    async with operating(daemon) as user:
        run = data(daemon.api.post("runs", json={}), 201)
        await user.sees("A Run (a stretch of agent work) locks")
        await user.press("x")
        await user.sees("Nothing was changed", "paddock release")
        await user.open("k", "Rotate the secrets of scripted")
        await user.fill("API_TOKEN", "the-second-token")
        await user.sees("••••", gone=["second"])
        await user.press("enter")
        await user.sees("scripted has the new API_TOKEN")
        daemon.api.delete(f"runs/{run['id']}")
        await user.sees(gone=["A Run"])
    assert only_server(daemon)["revision"] == 1
    assert variables_of(daemon, server)["API_TOKEN"] == "the-second-token"


@under_asyncio
async def test_an_edit_asks_before_it_drops_secrets_and_sends_nothing_for_no_change(daemon):
    server = daemon.add_scripted(material={"env": {"API_TOKEN": "the-first-token"}})
    async with operating(daemon) as user:
        await user.open("e", "Edit scripted")
        await user.press("enter")
        await user.sees("scripted is unchanged")
        await user.open("e", "Edit scripted")
        await user.fill("Command or URL", "other")
        await user.press("enter")
        await user.sees("drops the stored credentials of scripted")
        await user.press("n")
        assert daemon.get(server)["revision"] == 1
        await user.sees(gone=["Go on?", "Saving"])
        await user.press("enter")
        await user.sees("Go on?")
        await user.press("y")
        await user.sees("needs secrets", "Press k to give it API_TOKEN")


@pytest.mark.parametrize(("headers", "key"), [({}, "e"), ({"Authorization": "Bearer stale"}, "k")])
@under_asyncio
async def test_a_refused_server_names_a_key_that_opens_a_form(daemon, site, headers, key):
    fields = {"authentication": "headers", "material": {"headers": headers}} if headers else {}
    daemon.check(daemon.add("notes", url=site.url, **fields))
    async with operating(daemon) as user:
        await user.sees("needs secrets", f"Press {key} to")
        await user.open(key, "enter Save")


@under_asyncio
async def test_a_confined_server_is_not_given_a_url_without_consent(daemon):
    server = daemon.add_scripted()
    limits = {"revision": 1, "processes": 4}
    data(daemon.api.put(f"mcp-servers/{server['id']}/confinement", json=limits))
    before = daemon.get(server, "config")
    async with operating(daemon) as user:
        await user.open("e", "Edit scripted")
        await user.fill("Command or URL", "http://127.0.0.1:9/mcp")
        await user.choose("Mask results")
        await user.open("enter", "takes the limits off scripted")
        await user.press("n")
        await user.sees(gone=["Go on?", "Saving"])
        assert daemon.get(server, "config") == before
        await user.agree("enter")
        await user.sees("Saved scripted")
    after = daemon.get(server, "config")
    assert (after["revision"], after["confinement"]) == (3, {})
    assert after["settings"]["maskResults"] is False


@under_asyncio
async def test_a_new_url_gets_the_transport_that_the_form_shows(daemon):
    daemon.add("x", url="http://127.0.0.1:9/events", transport="sse", enabled=False)
    async with operating(daemon) as user:
        await user.open("e", "(•) sse")
        await user.fill("Command or URL", "http://127.0.0.1:9/v2/events")
        await user.open("enter", "Saved x")
    server = only_server(daemon)
    assert (server["url"], server["transport"]) == ("http://127.0.0.1:9/v2/events", "sse")


@pytest.fixture
def listening_daemon(start_daemon):
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield start_daemon("--oauth-redirect-uri", f"http://127.0.0.1:{holder.getsockname()[1]}/")


@under_asyncio
async def test_a_remote_server_is_added_and_logged_in_to(listening_daemon, site):
    daemon = listening_daemon

    async def redirect():
        await user.open("l", "Open this address")
        await user.press("ctrl+y")
        assert user.app.clipboard in "".join(user.screen.split())
        return consent(user.app.clipboard)

    async with operating(daemon) as user:
        await user.open("a", "Add a server")
        await user.press("n")
        await user.fill("Command or URL", site.url)
        await user.choose("Authentication", 2)
        await user.press("enter")
        await user.sees("Press l to log in", "l Log in")
        pasted = await redirect()
        await user.paste(pasted.replace("state=", "state=x"))
        await user.press("enter")
        await user.sees("not this login's redirect")
        await user.fill("Last page", pasted)
        await user.press("enter")
        await user.sees("Logged in to n", "revision 2")

        httpx.get(await redirect(), trust_env=False).raise_for_status()
        await user.sees("Logged in to n", "revision 3")
    assert daemon.check(only_server(daemon))["status"] == "connected"
