"""`paddock secure` locks a package first, and limits only a server that needs no launcher."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.package_registry import versions
from tests.support.waiting import PATIENCE, eventually


def secure(daemon):
    done = daemon.cli("secure", "--yes", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    (server,) = json.loads(done.stdout)["servers"]
    return {step["part"]: step["state"] for step in server["steps"]}


def add_with_launcher(daemon, launcher):
    server = daemon.add("notes", command=launcher, args=["notes", "http://127.0.0.1:9"])
    daemon.put_settings(server, install="launcher")
    return server


@pytest.mark.own_daemon
def test_a_server_that_ran_by_its_launcher_is_locked(daemon, registry, launcher, scratch):
    registry.publish(launcher, "notes", "1.0.0")
    server = add_with_launcher(daemon, launcher)
    findings = json.loads(daemon.cli("doctor", "--json", "--agent-home", scratch).stdout)[
        "findings"
    ]
    (finding,) = (each for each in findings if each["code"] == "not_locked")
    assert daemon.status(server)["notLocked"]["cause"] in finding["problem"]

    assert secure(daemon) == dict.fromkeys(("lock", "files", "network", "pins"), "applied")
    registry.publish(launcher, "notes", "2.0.0")
    daemon.reboot()
    assert versions(daemon.harness("notes")) == {"notes": "1.0.0"}


def test_a_lock_that_breaks_a_server_is_undone_and_its_launcher_stays_free(daemon, registry):
    start = "if (process.argv[1].includes('paddock-packages')) process.exit(1)"
    registry.publish("npx", "notes", "1.0.0", start=start)
    server = add_with_launcher(daemon, "npx")
    assert secure(daemon) == {
        "lock": "undone",
        "files": "open",
        "network": "open",
        "pins": "applied",
    }
    assert versions(daemon.harness("notes")) == {"notes": "1.0.0"}
    assert daemon.get(server, "config")["settings"]["install"] == "launcher"


@pytest.mark.own_daemon
def test_a_package_that_turns_out_to_need_its_launcher_gets_no_limit(daemon, registry, scratch):
    registry.publish("npx", "notes", "1.0.0")
    (scratch / "work/package.json").write_text("{}")
    (scratch / "work/.npmrc").write_text("@corp:registry=http://127.0.0.1:9\n")
    daemon.add("notes", command="npx", args=["notes", "http://127.0.0.1:9"])
    assert secure(daemon) == {"lock": "open", "files": "open", "network": "open", "pins": "applied"}


def test_an_install_that_outlasts_a_check_is_waited_for(start_daemon, registry):
    registry.publish("uvx", "notes", "1.0.0")
    daemon = start_daemon("--connect-timeout", 2, env=registry.env)
    server = daemon.add("notes", command="uvx", args=["notes"])
    registry.flowing.clear()
    with ThreadPoolExecutor() as pool:
        securing = pool.submit(secure, daemon)
        assert registry.stalled.wait(PATIENCE)
        eventually(lambda: "lastCheck" in daemon.get(server))
        registry.flowing.set()
        assert securing.result()["lock"] == "applied"


def test_a_migrated_server_with_a_preset_follows_the_project_afterwards(daemon, registry):
    registry.publish("uvx", "mcp-server-git", "1.0.0")
    server = daemon.add("git", command="uvx", args=["mcp-server-git"])
    daemon.put_settings(server, install="launcher", cwd=daemon.status()["setup"]["workdir"])
    assert secure(daemon) == dict.fromkeys(("lock", "files", "network", "pins"), "applied")
    assert "cwd" not in daemon.get(server, "config")["settings"]
