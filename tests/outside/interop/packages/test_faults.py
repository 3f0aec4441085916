"""An install that is cut short leaves a clear error and no half package."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.daemon import data
from tests.support.harness import text_of
from tests.support.package_registry import entries, versions
from tests.support.users import needs_root
from tests.support.waiting import PATIENCE, eventually


def assert_failed_cleanly(daemon, server, words):
    (failed,) = daemon.events("package.failed")
    assert words in failed["cause"]
    assert daemon.status(server)["lastErrorRemedy"]["action"] == "retry_install"
    assert "lock" not in daemon.get(server, "config")
    assert entries(daemon) == []
    assert list(daemon.home.glob("homes/installer-*/home/*")) == []


def test_a_dead_registry_is_named_and_the_next_check_installs(daemon, registry, launcher):
    registry.publish(launcher, "notes", "1.0.0")
    server = daemon.add("notes", command=launcher, args=["notes"])
    registry.is_down = True
    assert daemon.check(server)["status"] == "unavailable"
    assert_failed_cleanly(daemon, server, registry.address)
    registry.is_down = False
    assert daemon.check(server)["status"] == "connected"


def test_a_killed_installer_is_reported(daemon, registry):
    registry.publish("npx", "notes", "1.0.0", scripts={"install": "kill -9 $PPID"})
    server = daemon.add("notes", command="npx", args=["notes"])
    assert daemon.check(server)["status"] == "unavailable"
    assert_failed_cleanly(daemon, server, "SIGKILL")


def test_a_killed_daemon_leaves_no_installer_and_the_next_begins_again(daemon, registry, launcher):
    registry.publish(launcher, "notes", "1.0.0")
    server = daemon.add("notes", command=launcher, args=["notes"])
    registry.flowing.clear()
    with ThreadPoolExecutor() as pool:
        checking = pool.submit(daemon.check, server)
        assert registry.stalled.wait(PATIENCE)
        installers = psutil.Process(daemon.process.pid).children(recursive=True)
        daemon.kill()
        with pytest.raises(httpx.TransportError):
            checking.result()
    eventually(lambda: not any(map(is_alive, installers)))
    assert entries(daemon) == []
    # This is what a kill in the middle of the copy leaves.
    (daemon.home / "paddock-packages/.partial-abcdefgh/files").mkdir(parents=True)

    registry.flowing.set()
    daemon.start()
    assert versions(daemon.harness("notes")) == {"notes": "1.0.0"}
    assert len(entries(daemon)) == 1


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@needs_root
@pytest.mark.parametrize("full", ["paddock-packages", "homes"])
def test_a_full_disk_is_named(start_daemon, registry, scratch, full):
    registry.publish("npx", "notes", "1.0.0", files={"large.bin": "x" * 2_000_000})
    (small := scratch / "daemon" / full).mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m,mode=755", "none", small], check=True)
    try:
        daemon = start_daemon(env=registry.env)
        server = daemon.add("notes", command="npx", args=["notes"])
        assert daemon.check(server)["status"] == "unavailable"
        assert_failed_cleanly(daemon, server, "o space left")
    finally:
        subprocess.run(["umount", "--lazy", small], check=True)


def test_an_install_goes_on_when_the_harness_has_given_up(start_daemon, registry):
    daemon = start_daemon("--connect-timeout", "1", env=registry.env)
    registry.publish("uvx", "notes", "1.0.0")
    server = daemon.add("notes", command="uvx", args=["notes"])
    daemon.put_settings(server, isolation="session")
    registry.flowing.clear()
    harness = daemon.harness("notes", greet=False)
    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "a", "version": "1"},
    }
    assert (
        harness.request("initialize", hello)["error"]["data"]["remedy"]["action"]
        == "wait_for_install"
    )
    harness.close()
    assert daemon.status(server)["installing"]

    registry.flowing.set()
    eventually(lambda: daemon.events("package.installed"))
    assert daemon.get(server, "package")["installed"]


WRITE = {
    "npx": "require('fs').writeFileSync(__dirname + '/data', '')",
    "uvx": "open(__file__ + '.db', 'w')",
}


def test_a_server_that_writes_into_its_package_is_told_the_way_round(daemon, registry, launcher):
    registry.publish(launcher, "notes", "1.0.0")
    daemon.expects_traceback = launcher == "uvx"
    registry.publish(launcher, "eager", "1.0.0", start=WRITE[launcher])
    servers = [daemon.add(name, command=launcher, args=[name]) for name in ("notes", "eager")]

    result = daemon.harness("notes").call("run", {"code": WRITE[launcher]})["result"]
    assert "--install launcher" in result["content"][-1]["text"]
    assert daemon.check(servers[1])["status"] == "unavailable"
    assert daemon.status(servers[1])["lastErrorRemedy"]["action"] == "write_elsewhere"
    data(daemon.api.patch("mcp-servers/eager/config", json={"settings": {"install": "launcher"}}))
    assert "1.0.0" in text_of(daemon.harness("eager").call("versions"))


def test_two_daemons_with_one_folder_of_homes_install_at_once_and_keep_each_others_packages(
    daemon, start_daemon, registry
):
    second = start_daemon("--server-homes", daemon.home / "homes", home="second", env=daemon.env)
    for name in "notes", "other":
        registry.publish("uvx", name, "1.0.0")
    pairs = [(daemon, "notes"), (second, "other"), (second, "notes")]
    servers = [(each, each.add(name, command="uvx", args=[name])) for each, name in pairs]
    with ThreadPoolExecutor() as pool:
        checks = list(pool.map(lambda pair: pair[0].check(pair[1]), servers))
    assert [check["status"] for check in checks] == ["connected"] * 3

    second.api.delete("mcp-servers/notes")
    second.api.delete("mcp-servers/other")
    eventually(lambda: len(entries(daemon)) == 1)
    assert daemon.get(servers[0][1], "package")["installed"]
