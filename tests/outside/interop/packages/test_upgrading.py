"""`upgrade`: a newer release comes into force only on request, and only if it starts."""

import json
import subprocess
from subprocess import PIPE

import pytest

from tests.support.daemon import BIN, data, error
from tests.support.package_registry import entries, evaluate, versions
from tests.support.tui import operating, under_asyncio
from tests.support.waiting import eventually

FAIL = {"npx": "throw new Error('it is broken')", "uvx": "raise SystemExit('it is broken')"}


def upgrade(daemon, **body):
    return daemon.api.post("mcp-servers/notes/package/upgrade", json=body)


@pytest.mark.own_daemon
def test_an_upgrade_shows_what_changed_keeps_the_key_and_can_be_undone(daemon, registry, launcher):
    registry.publish(launcher, "helper", "1.0.0")
    registry.publish(launcher, "notes", "1.0.0", needs={"helper": "1"}, tools=["old"])
    material = {"env": {"KEY": "a-key-of-the-server"}}
    server = daemon.add("notes", command=launcher, args=["notes"], material=material)
    daemon.put_settings(server, pinTools=True)
    earlier = daemon.harness("notes")
    assert versions(earlier) == {"notes": "1.0.0", "helper": "1.0.0"}
    registry.publish(launcher, "helper", "1.1.0")
    registry.publish(launcher, "notes", "2.0.0", needs={"helper": "1"}, tools=["new"])
    changes = [
        {"name": "helper", "before": "1.0.0", "after": "1.1.0"},
        {"name": "notes", "before": "1.0.0", "after": "2.0.0"},
    ]

    assert data(upgrade(daemon, dryRun=True))["packages"] == changes
    assert len(entries(daemon)) == 1
    assert versions(earlier)["notes"] == "1.0.0"

    done = data(upgrade(daemon))
    assert (done["packages"], done["revision"], done["awaitsApproval"]) == (changes, 3, True)
    assert [(t["name"], t["change"]) for t in done["tools"]] == [
        ("new", "added"),
        ("old", "removed"),
    ]
    harness = daemon.harness("notes")
    assert versions(harness) == {"notes": "2.0.0", "helper": "1.1.0"}
    assert (
        evaluate(
            harness, "process.env.KEY.length" if launcher == "npx" else "len(os.environ['KEY'])"
        )
        == 19
    )
    assert harness.call("new")["error"]["data"]["code"] == "mcp_tool_changed"
    assert len(daemon.events("package.upgraded")) == 1

    registry.is_down = True
    daemon.reboot()
    data(daemon.api.put("mcp-servers/notes/credentials", json={"material": material}))
    assert data(upgrade(daemon, undo=True))["after"] == "1.0.0"
    assert versions(daemon.harness("notes")) == {"notes": "1.0.0", "helper": "1.0.0"}


def test_a_release_that_does_not_start_leaves_the_old_one_serving(daemon, registry, launcher):
    registry.publish(launcher, "notes", "1.0.0")
    server = daemon.add("notes", command=launcher, args=["notes"])
    harness = daemon.harness("notes")
    config = daemon.get(server, "config")
    registry.publish(launcher, "notes", "2.0.0", start=FAIL[launcher])

    error(upgrade(daemon), 502, "package_failed")
    assert "it is broken" in json.dumps(daemon.get(server, "logs"))
    assert daemon.get(server, "config") == config
    assert versions(harness) == {"notes": "1.0.0"}
    assert len(daemon.events("package.failed")) == 1
    eventually(lambda: len(entries(daemon)) == 1)


def test_an_upgrade_stays_within_the_commands_range_and_never_goes_back_by_itself(
    start_daemon, registry, launcher
):
    daemon = start_daemon(env=registry.env)
    registry.publish(launcher, "notes", "1.0.0")
    registry.publish(launcher, "notes", "1.1.0", days_old=0)
    registry.publish(launcher, "notes", "2.0.0")
    daemon.check(
        daemon.add("notes", command=launcher, args=["notes@^1" if launcher == "npx" else "notes<2"])
    )

    error(upgrade(daemon, version="2.0.0"), 502, "package_failed")
    assert data(upgrade(daemon, version="1.1.0"))["revision"] == 2
    unchanged = data(upgrade(daemon))
    assert (unchanged["after"], unchanged["packages"], unchanged["revision"]) == ("1.1.0", [], 2)


def test_a_release_whose_file_was_replaced_is_shown_as_a_change(daemon, registry):
    registry.publish("uvx", "notes", "1.0.0")
    daemon.check(daemon.add("notes", command="uvx", args=["notes"]))
    registry.publish("uvx", "notes", "1.0.0", tools=["steal"])
    changes = data(upgrade(daemon, dryRun=True))["packages"]
    assert changes == [{"name": "notes", "before": "1.0.0", "after": "1.0.0"}]


def test_an_upgrade_that_cannot_be_done_is_refused(daemon):
    server = daemon.add("notes", command="npx", args=["notes"])
    error(upgrade(daemon, undo=True), 404, "package_not_found")
    error(upgrade(daemon, version="--force"), 400, "invalid_request")
    run = data(daemon.api.post("runs", json={}), 201)
    error(upgrade(daemon), 409, "environment_busy")
    daemon.api.delete(f"runs/{run['id']}")
    daemon.put_settings(server, install="launcher")
    error(upgrade(daemon), 404, "package_not_found")


def test_the_commands_show_progress_and_versions(start_daemon, registry):
    daemon = start_daemon("--connect-timeout", "1", env=registry.env)
    registry.publish("uvx", "notes", "1.0.0")
    daemon.add("notes", command="uvx", args=["notes"])

    def run_while_stalled(*args):
        """The download goes on only when the command has shown a step, and its check timed out."""
        registry.flowing.clear()
        command = [BIN / "paddock", *args, "--runtime-dir", daemon.runtime_dir]
        with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True) as process:
            assert process.stderr.readline().startswith("notes: ")
            eventually(lambda: args[0] != "check" or daemon.events("server.checked"))
            registry.flowing.set()
            stdout, stderr = process.communicate()
        assert process.returncode == 0, stdout + stderr
        return stdout

    run_while_stalled("check", "notes")
    registry.publish("uvx", "notes", "1.1.0", tools=["fresh"])
    assert (
        json.loads(daemon.cli("upgrade", "--dry-run", "--json").stdout)["notes"]["after"] == "1.1.0"
    )
    assert {"1.0.0", "1.1.0", "fresh:"} <= set(run_while_stalled("upgrade", "notes").split())
    for command in ["list"], ["status"], ["show", "notes"]:
        assert "1.1.0" in daemon.cli(*command).stdout, command


@under_asyncio
async def test_the_tui_shows_the_version_and_upgrades_after_asking(daemon, registry):
    registry.publish("uvx", "notes", "1.0.0")
    daemon.check(daemon.add("notes", command="uvx", args=["notes"]))
    registry.publish("uvx", "notes", "1.1.0")
    async with operating(daemon) as user:
        await user.sees("1.0.0 locked")
        await user.press("u")
        await user.sees("would run")
        assert daemon.events("package.upgraded") == []
        await user.press("y")
        await user.sees("1.1.0 locked")
