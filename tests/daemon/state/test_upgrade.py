"""A real daemon of release 0.2 is upgraded during a Run, and is then taken back."""

import contextlib
import json
from unittest import mock

import pytest

from tests.support.confined import answer, confined_sandbox
from tests.support.daemon import data, deny, error
from tests.support.earlier_release import earlier_release
from tests.support.governing import assert_no_silent_gap, events, set_rules
from tests.support.harness import refusal_of, text_of
from tests.support.mock_api import MockApi
from tests.support.package_registry import PackageRegistry, evaluate
from tests.support.users import AGENT, confine, needs_root

pytestmark = needs_root

KEYS = {
    "limited": {"TOKEN": "ghp_" + "Brokered0" * 4},
    "keyed": {"API_KEY": "ghp_" + "Kept1Key2" * 4},
}


class Installation:
    """A sandbox that release 0.2 serves, with a server for each thing that an upgrade must keep."""

    def __init__(self, stack):
        self.earlier = stack.enter_context(earlier_release())
        self.registry = stack.enter_context(PackageRegistry())
        confined = stack.enter_context(confined_sandbox(env=self.earlier))
        self.daemon, self.sandbox = confined.daemon, confined.sandbox
        self.api = stack.enter_context(MockApi(confined.authority))
        self.mirror = self.daemon.home / "servers.json"
        self.daemon.flags += ["--mirror", str(self.mirror)]
        self.daemon.stop()
        self.daemon.start()
        self._add_limited()
        self._add_governed()
        self._add_package()
        visitor = self.sandbox.server("visitor")
        keyed = self.daemon.add("keyed", **visitor, material={"env": KEYS["keyed"]})
        self.daemon.put_settings(keyed, maskResults=False)
        self.bridges = self._open_earlier_bridges()
        answer(self.bridges["keyed"], "shell", script="echo kept > ~/note")

    def upgrade(self):
        assert self.daemon.stop() == 0
        self.daemon.env["PYTHONPATH"] = ""
        self.daemon.start()
        assert self.daemon.events("daemon.started")

    def behaviour(self):
        """What the open bridges can observe of each server."""
        limited, keyed, governed, package = self.bridges.values()
        self.api.seen.clear()
        for name in "localhost", "other.example.test":
            fetch = {"url": self.api.url(name=name), "headers": {"Authorization": "Bearer $TOKEN"}}
            limited.call("fetch", fetch)
        files = f"cd {self.sandbox.workspace}; cat open/f closed/f 2>&-; touch open/g 2>&-; ls open"
        stand_in = "echo $TOKEN | cut -c-4; echo $TOKEN | grep -c Brokered0"
        calls = ("echo", {"text": "too long"}), ("notify", {}), ("crash", {})
        return {
            "sent": [each.headers["authorization"] for each in self.api.seen],
            "files": answer(limited, "shell", script=files).split(),
            "stand-in": answer(limited, "shell", script=stand_in).split(),
            "keyed": answer(keyed, "shell", script="echo $API_KEY; id -u; cat note").split(),
            "tools": governed.tool_names(),
            "allowed": text_of(governed.call("echo", {"text": "short"})),
            "refused": [refusal_of(governed.call(*call)) for call in calls],
            "package": evaluate(package, "[process.getuid(), process.cwd(), __filename]"),
        }

    def _open_earlier_bridges(self):
        with_variable = ["env", f"PYTHONPATH={self.earlier['PYTHONPATH']}"]
        command = self.daemon.bridge_command
        with mock.patch.object(
            self.daemon, "bridge_command", lambda name: [*with_variable, *command(name)]
        ):
            return {name: self.daemon.harness(name) for name in (*KEYS, "governed", "package")}

    def _offer(self, **descriptions):
        tools = [{"name": name, "description": text} for name, text in descriptions.items()]
        (self.sandbox.root / "tools.json").write_text(json.dumps(tools))

    def _add_limited(self):
        self.sandbox.as_agent("mkdir open closed; echo shown > open/f; echo hidden > closed/f")
        visitor = self.sandbox.server("visitor")
        confine(
            self.daemon,
            self.daemon.add("limited", **visitor, material={"env": KEYS["limited"]}),
            files={"read": [str(self.sandbox.servers), str(self.sandbox.workspace / "open")]},
            network={"allow": [self.api.host()]},
            broker={"TOKEN": [self.api.host()]},
            memoryMiB=512,
        )

    def _add_governed(self):
        self._offer(echo="first", notify="first", crash="first", whoami="first")
        scripted = self.sandbox.server("scripted", f"--tools-file={self.sandbox.root}/tools.json")
        server = self.daemon.add("governed", **scripted, toolPolicy=deny("crash"))
        self.daemon.put_settings(server, pinTools=True)
        short = {"properties": {"text": {"maxLength": 5}}}
        set_rules(self.daemon, server, {"tools": ["echo"], "arguments": short})
        self.daemon.check(server)
        self.daemon.harness("governed", "http").tool_names()
        self._offer(echo="first", notify="changed", crash="first", whoami="first")

    def _add_package(self):
        self.registry.publish("npx", "notes", "1.0.0")
        server = self.daemon.add("package", command="npx", args=["-y", "notes"])
        self.daemon.put_settings(server, env={"npm_config_registry": self.registry.url})


@pytest.fixture
def installation():
    with contextlib.ExitStack() as stack:
        yield Installation(stack)


def without_new_fields(document):
    """The mirror or an export, less what this release writes even if no new feature is used."""
    for server in document["servers"]:
        for name in "install", "project", "methods":
            server["settings"].pop(name, None)
        server.get("tenancy", {}).pop("cwdMigrated", None)
    return document


def test_all_goes_on_as_it_ran_and_there_are_two_ways_back(installation):
    daemon, mirror = installation.daemon, installation.mirror
    database = daemon.state_dir / "paddock.db"
    run = data(daemon.api.post("runs", json={}), 201)
    before = installation.behaviour()
    uid, cwd, script = before["package"]
    assert (uid, cwd) == (AGENT.uid, str(installation.sandbox.workspace))
    assert "/_npx/" in script
    assert before == {
        "sent": [f"Bearer {KEYS['limited']['TOKEN']}"],
        "files": ["shown", "f"],
        "stand-in": ["ghp_", "0"],
        "keyed": [KEYS["keyed"]["API_KEY"], "60707", "kept"],
        "tools": ["echo", "whoami"],
        "allowed": "short",
        "refused": ["mcp_arguments_denied", "mcp_tool_changed", "mcp_tool_denied"],
        "package": [uid, cwd, script],
    }
    servers, trail = data(daemon.api.get("mcp-servers")), events(daemon)
    lock, earlier_export = daemon.status()["lock"], data(daemon.api.get("mcp-config"))
    copies = {file: file.read_bytes() for file in (database, mirror)}

    installation.upgrade()

    assert installation.behaviour() == before
    assert data(daemon.api.get("mcp-servers")) == servers
    assert daemon.status()["lock"] == lock
    error(daemon.api.delete("mcp-servers/keyed"), 409, "environment_busy")
    assert events(daemon)[: len(trail)] == trail
    assert_no_silent_gap(events(daemon))
    assert len(events(daemon, run=run["id"], type="tool.called")) == 2 * sum(
        event["type"] == "tool.called" and "runs" in event for event in trail
    )
    assert daemon.api.delete(f"runs/{run['id']}").is_success
    applied = data(daemon.api.put("mcp-config", json=earlier_export))
    assert len(applied["unchanged"]) == len(servers)
    export, trail = data(daemon.api.get("mcp-config")), events(daemon)

    # Release 0.2 refuses the database and the mirror, and leaves them as they are.
    daemon.stop()
    daemon.env |= installation.earlier
    migrated = database.read_bytes(), mirror.read_text()
    assert str(database) in daemon.refusal_to_start()
    assert database.read_bytes() == migrated[0]
    database.unlink()
    assert str(mirror) in daemon.refusal_to_start()
    assert mirror.read_text() == migrated[1]

    # With copies from before the upgrade, all is as it was then, and the whole trail is there.
    for file, content in copies.items():
        file.write_bytes(content)
    daemon.start()
    assert installation.behaviour() == before
    kept = events(daemon)[: len(trail)]
    assert [(e["seq"], e["type"]) for e in kept] == [(e["seq"], e["type"]) for e in trail]
    daemon.api.delete(f"runs/{run['id']}")
    error(daemon.api.put("mcp-config", json=export), 400, "invalid_request")
    data(daemon.api.put("mcp-config", json=without_new_fields(export)))

    # Without copies, an edited mirror brings back all but the keys.
    daemon.stop()
    database.unlink()
    mirror.write_text(json.dumps(without_new_fields(json.loads(migrated[1]))))
    daemon.start()
    for server in data(daemon.api.get("mcp-servers")):
        if server["name"] in KEYS:
            data(daemon.rotate(server, env=KEYS[server["name"]]))
    installation.bridges = {name: daemon.harness(name) for name in installation.bridges}
    assert installation.behaviour() == before
