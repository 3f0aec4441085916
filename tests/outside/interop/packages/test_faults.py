"""An install that is cut short leaves a clear error and no half package."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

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


@pytest.mark.own_daemon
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


@contextmanager
def mounted(place, *arguments):
    place.mkdir(parents=True)
    subprocess.run(["mount", *arguments, place], check=True)
    try:
        yield place
    finally:
        subprocess.run(["umount", "--lazy", place], check=True)


@needs_root
@pytest.mark.parametrize("full", ["paddock-packages", "homes"])
def test_a_full_disk_is_named(start_daemon, registry, scratch, full):
    registry.publish("npx", "notes", "1.0.0", files={"large.bin": "x" * 2_000_000})
    with mounted(scratch / "daemon" / full, "-t", "tmpfs", "-o", "size=1m,mode=755", "none"):
        daemon = start_daemon(env=registry.env)
        server = daemon.add("notes", command="npx", args=["notes"])
        assert daemon.check(server)["status"] == "unavailable"
        assert_failed_cleanly(daemon, server, "o space left")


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


def test_a_check_and_a_harness_wait_for_an_install_past_the_connect_timeout(start_daemon, registry):
    daemon = start_daemon("--connect-timeout", "2", env=registry.env)
    registry.publish("uvx", "notes", "1.0.0")
    server = daemon.add("notes", command="uvx", args=["notes"])
    registry.flowing.clear()
    with ThreadPoolExecutor() as pool:
        pool.submit(daemon.check, server)
        assert registry.stalled.wait(PATIENCE)
        check = pool.submit(daemon.check, server)
        harness = pool.submit(daemon.harness, "notes")
        assert not wait([check, harness], timeout=2.5).done
        registry.flowing.set()
        assert check.result()["status"] == "connected"
        assert versions(harness.result()) == {"notes": "1.0.0"}


@needs_root
def test_a_snapshot_of_the_disk_has_all_of_a_package_that_is_installed(
    start_daemon, registry, scratch
):
    disk, snapshot = scratch / "disk.img", scratch / "snapshot.img"
    subprocess.run(["/sbin/mkfs.ext4", "-q", disk, "16M"], check=True, capture_output=True)
    registry.publish("uvx", "notes", "1.0.0")
    with mounted(scratch / "daemon/paddock-packages", "-o", "loop", disk) as store:
        daemon = start_daemon(env=registry.env)
        daemon.check(daemon.add("notes", command="uvx", args=["notes"]))
        shutil.copyfile(disk, snapshot)
        with mounted(scratch / "restored", "-o", "loop", snapshot) as restored:
            assert contents(restored) == contents(store) != {}


def contents(store):
    files = (path for path in store.glob("notes-*/**/*") if path.is_file())
    return {path.relative_to(store): path.read_bytes() for path in files}


WRITE = {
    "npx": "require('fs').writeFileSync(__dirname + '/data', '')",
    "uvx": "open(__file__ + '.db', 'w')",
}


@pytest.mark.own_daemon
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


@pytest.mark.own_daemon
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
