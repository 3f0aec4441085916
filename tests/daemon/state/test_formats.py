"""What earlier releases stored opens whole. Those releases wrote the files beside this one."""

import contextlib
import json
import os
import sqlite3
import sys
from pathlib import Path

import pytest

from paddock_supervisor.state.store import Store
from tests.support.daemon import SERVERS, data, definition, error
from tests.support.governing import set_rules
from tests.support.harness import text_of

HERE = Path(__file__).parent
DEFAULT_SETTINGS = {
    "project": "",
    "env": {},
    "maskResults": True,
    "runAs": "auto",
    "idleStopSeconds": 0,
    "keepRunning": False,
    "install": "locked",
    "methods": [],
}


def written_out(name):
    """An earlier release's export, with the defaults that it left out."""
    document = json.loads((HERE / name).read_text())
    document["servers"] = [
        {"rules": [], "confinement": {}, "materialNames": {}}
        | server
        | {"settings": DEFAULT_SETTINGS | server["settings"]}
        for server in document["servers"]
    ]
    return document


def migrated(name, **private):
    """The same, with what keeps its commands running as they did. `private` have secret names."""
    document = written_out(name)
    for server in document["servers"]:
        server["materialNames"] = private.get(server["name"], server["materialNames"])
        if server["transport"] == "stdio":
            server["settings"]["install"] = "launcher"
            if not server["materialNames"]:
                server["settings"].setdefault("cwd", os.getcwd())
    return document


def exported(daemon):
    return data(daemon.api.get("mcp-config"))


@pytest.fixture
def start_from_database(start_daemon, scratch):
    def start(name):
        state = scratch / "daemon" / "state"
        state.mkdir(parents=True)
        with contextlib.closing(sqlite3.connect(state / "paddock.db")) as database:
            database.executescript((HERE / name).read_text())
        return start_daemon()

    return start


@pytest.fixture
def start_from_mirror(start_daemon, scratch):
    def start(text):
        (scratch / "servers.json").write_text(text)
        return start_daemon("--mirror", scratch / "servers.json")

    return start


def test_a_database_of_format_1_opens_whole(start_from_database):
    daemon = start_from_database("format-1.sql")

    assert daemon.token("control") == "control-token-of-format-1"
    assert daemon.status()["lock"]["holders"][0]["id"] == "run_1"
    local, remote = data(daemon.api.get("mcp-servers"))
    assert (local["revision"], local["lastCheck"]["status"]) == (3, "connected")
    assert local["credentialConfigured"] and remote["credentialConfigured"]
    assert daemon.status(local)["state"] == "suspended"
    assert exported(daemon) == migrated("format-1.json", local={"env": ["KEY"]})
    assert daemon.get(local, "credentials") == {"stored": ["KEY"], "missing": []}
    assert [event["server"] for event in daemon.events("server.moved")] == ["local"]

    daemon.stop()
    with contextlib.closing(Store(daemon.state_dir / "paddock.db")) as store:
        contents = store.load()
    assert [record.run_as for record in contents.servers] == ["private", "server"]
    assert not contents.moved


def test_an_export_of_format_1_applies_whole(daemon):
    data(daemon.api.put("mcp-config", content=(HERE / "format-1.json").read_text()))
    assert exported(daemon) == written_out("format-1.json")


def test_a_mirror_of_format_1_seeds_whole(start_from_mirror, scratch):
    (scratch / ".servers.json.k1ll3d_x").write_text("left by a killed write")
    daemon = start_from_mirror((HERE / "format-1.json").read_text())
    assert exported(daemon) == migrated("format-1.json")
    assert not list(scratch.glob(".servers.json.*"))


def test_a_server_from_a_mirror_without_names_takes_its_key(start_from_mirror):
    local = definition("local", command=sys.executable, args=["-S", str(SERVERS / "scripted.py")])
    remote = definition("remote", url="http://127.0.0.1:9/mcp", authentication="headers")
    daemon = start_from_mirror(json.dumps({"version": 1, "servers": [local, remote]}))
    keyless = daemon.add("keyless", command="true")
    daemon.reboot()
    keyless, local, remote = data(daemon.api.get("mcp-servers"))
    key = {"API_KEY": "the-key-0123456789"}

    assert data(daemon.rotate(local, env=key))["stored"] == ["API_KEY"]
    assert data(daemon.rotate(remote, headers=key))["stored"] == ["API_KEY"]

    assert "API_KEY" in json.loads(text_of(daemon.harness("local").call("whoami")))["env"]
    for server in (keyless, local):
        error(daemon.rotate(server, env={"OTHER_KEY": "value"}), 400, "invalid_request")


def test_a_database_of_format_2_opens_whole(start_from_database):
    daemon = start_from_database("format-2.sql")

    assert daemon.token("control") == "control-token-of-format-2"
    assert exported(daemon) == migrated("format-2-export.json")
    local, _, remote = data(daemon.api.get("mcp-servers"))
    assert daemon.get(local, "credentials") == {"stored": ["KEY"], "missing": ["LOST"]}
    assert daemon.get(remote, "credentials") == {"stored": ["X-Key"], "missing": []}
    assert daemon.status(local)["state"] == "suspended"
    for document in ((HERE / "format-2-export.json").read_text(), json.dumps(exported(daemon))):
        applied = data(daemon.api.put("mcp-config", content=document))
        assert applied["unchanged"] == ["local", "plain", "remote"]


def test_a_mirror_of_format_2_seeds_whole_and_only_once(start_from_mirror):
    daemon = start_from_mirror((HERE / "format-2-mirror.json").read_text())
    assert exported(daemon) == migrated("format-2-export.json")
    daemon.add("new", command="true")
    changed = {"settings": {"cwd": None, "install": None}}
    data(daemon.api.patch("mcp-servers/plain/config", json=changed))
    before = {server["name"]: server for server in exported(daemon)["servers"]}
    daemon.reboot()
    assert {server["name"]: server for server in exported(daemon)["servers"]} == before


def test_settings_that_an_earlier_program_puts_keep_a_migrated_cwd(start_from_mirror):
    old = definition("old", command="true") | {"materialNames": {}}
    daemon = start_from_mirror(json.dumps({"version": 1, "servers": [old]}))
    (server,) = data(daemon.api.get("mcp-servers"))
    assert daemon.put_settings(server)["cwd"] == os.getcwd()
    assert "cwd" not in daemon.put_settings(server, install="launcher")


@pytest.mark.parametrize(
    "patch", [{"material": {"env": {"KEY": "k"}}}, {"settings": {"runAs": "private"}}]
)
def test_a_migrated_server_loses_its_cwd_when_it_gets_a_user_of_its_own(start_from_database, patch):
    daemon = start_from_database("format-2.sql")
    daemon.api.patch("mcp-servers/plain/config", json={"settings": {"runAs": None}})
    assert data(daemon.api.get("mcp-servers/plain/config"))["settings"]["cwd"] == os.getcwd()
    assert "cwd" not in data(daemon.api.patch("mcp-servers/plain/config", json=patch))["settings"]


def test_a_stored_rule_that_is_now_refused_blocks_no_change_and_no_fork(start_from_database):
    daemon = start_from_database("format-2.sql")
    local, plain, _ = data(daemon.api.get("mcp-servers"))
    refused, other = daemon.get(local, "rules")["rules"]
    new_to_it = daemon.api.patch("mcp-servers/plain/config", json={"rules": [refused]})
    assert error(new_to_it, 400, "invalid_request")["details"]["field"] == "rules[0].arguments"

    daemon.put(local, enabled=False)
    daemon.put_settings(local)
    set_rules(daemon, local, {"tools": ["x"], "deny": True}, refused, other)
    data(daemon.api.patch("mcp-servers/local/config", json={"rules": [refused]}))
    data(daemon.api.post("fork", json={"environmentId": "child"}))

    daemon.reconnect()
    assert data(daemon.api.get("mcp-servers/local/rules"))["rules"] == [refused]
    assert plain["name"] in [each["name"] for each in daemon.status()["servers"]]
