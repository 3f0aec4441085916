import contextlib
import itertools
import json
import random
import resource
import shutil
import sqlite3
import threading

import httpx
import pytest

from tests.support.daemon import data, definition, deny, error
from tests.support.harness import text_of
from tests.support.waiting import eventually

# Each of these kills the daemon, or damages its files.
pytestmark = pytest.mark.own_daemon


def fill_disk(daemon):
    """No file of the daemon's may grow or be written past this size."""
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (1024, resource.RLIM_INFINITY))


def free_disk(daemon):
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


def test_sigkill_during_writes_loses_nothing_answered_and_mixes_nothing_up(daemon):
    chance = random.Random(7)
    server = daemon.add_scripted(material={"env": {"MARK": "value-of-1"}})
    answered = 1
    for _ in range(6):
        killer = threading.Timer(chance.uniform(0.02, 0.25), daemon.process.kill)
        killer.start()
        with contextlib.suppress(httpx.TransportError):
            for revision in itertools.count(answered):
                change = {
                    "revision": revision,
                    "name": f"at-{revision + 1}",
                    "material": {"env": {"MARK": f"value-of-{revision + 1}"}},
                }
                data(daemon.api.put(f"mcp-servers/{server['id']}", json=server | change))
                answered = revision + 1
        killer.join()
        daemon.kill()
        daemon.start()

        stored = daemon.get(server)
        assert stored["revision"] in (answered, answered + 1)
        answered = stored["revision"]
        described = json.loads(text_of(daemon.harness(server["id"]).call("whoami")))
        assert described["env"]["MARK"] == f"value-of-{answered}"
        assert stored["name"] == (f"at-{answered}" if answered > 1 else "scripted")
    assert answered > 1


def test_a_full_disk_fails_the_change_and_calls_go_on(daemon):
    server = daemon.add_scripted()
    harness = daemon.harness()
    fill_disk(daemon)

    for refused in (
        daemon.api.post("mcp-servers", json=definition("more", command="true")),
        daemon.api.put(f"mcp-servers/{server['id']}", json=server),
        daemon.api.post("fork", json={"environmentId": "child"}),
    ):
        assert "inForce" not in error(refused, 507, "storage_failed").get("details", {})

    assert "result" in harness.call("echo")
    assert data(daemon.api.get("mcp-servers")) == [server]
    free_disk(daemon)
    assert daemon.put(server)["revision"] == 2


def test_a_mirror_that_could_not_be_written_catches_up(start_daemon, scratch):
    daemon = start_daemon("--mirror", scratch / "servers.json")
    kept, removed = (daemon.add(name, command="true") for name in ("kept", "removed"))
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    daemon.api.put(f"mcp-servers/{kept['id']}/suspension")
    daemon.api.delete(f"mcp-servers/{removed['id']}")
    assert daemon.status()["mirrorStale"]
    free_disk(daemon)
    daemon.reboot()
    assert [(s["name"], s["state"]) for s in daemon.status()["servers"]] == [("kept", "suspended")]


def test_on_a_full_disk_access_is_taken_away_at_once_and_stored_later(daemon):
    names = ("suspended", "disabled", "narrowed", "deleted", "stripped")
    servers = {
        n: daemon.add_scripted(n, material={"env": {"TOKEN": "t-0123456789"}}) for n in names
    }
    path = {name: f"mcp-servers/{server['id']}" for name, server in servers.items()}
    harnesses = {name: daemon.harness(name, follow=True) for name in names[:4]}
    run = data(daemon.api.post("runs"), 201)
    fill_disk(daemon)
    assert daemon.api.delete(f"runs/{run['id']}").status_code == 204

    for answer in (
        daemon.api.put(f"{path['suspended']}/suspension"),
        daemon.api.put(f"{path['suspended']}/suspension"),
        daemon.api.put(path["disabled"], json=servers["disabled"] | {"enabled": False}),
        daemon.api.put(path["narrowed"], json=servers["narrowed"] | {"toolPolicy": deny("echo")}),
        daemon.api.delete(path["deleted"]),
        daemon.api.delete(f"{path['stripped']}/authorization"),
    ):
        assert error(answer, 507, "storage_failed")["details"] == {"inForce": True}

    for harness in harnesses.values():
        assert "error" in harness.call("echo")
    assert "details" not in error(
        daemon.api.delete(f"{path['suspended']}/suspension"), 507, "storage_failed"
    )
    assert "paddock.db" in daemon.status()["storageError"]
    assert len(daemon.events("storage.failed")) == 1
    in_force = data(daemon.api.get("mcp-servers"))

    free_disk(daemon)
    eventually(lambda: "storageError" not in daemon.status())
    assert daemon.events("storage.recovered")
    daemon.kill()
    daemon.start()
    assert data(daemon.api.get("mcp-servers")) == in_force
    assert daemon.status(servers["suspended"])["state"] == "suspended"
    assert daemon.status()["lock"]["state"] == "free"


@pytest.mark.parametrize("then_suspend", [True, False])
def test_a_deleted_state_directory_is_written_again(daemon, then_suspend):
    server = daemon.add_scripted(material={"env": {"TOKEN": "t-0123456789"}})
    token = daemon.token("control")
    shutil.rmtree(daemon.state_dir)
    if then_suspend:
        data(daemon.api.put(f"mcp-servers/{server['id']}/suspension"))
    eventually(lambda: daemon.events("storage.recovered"))
    assert daemon.state_dir.stat().st_mode & 0o777 == 0o700
    daemon.kill()
    daemon.start()
    assert (daemon.get(server), daemon.token("control")) == (server, token)
    assert (daemon.status(server)["state"] == "suspended") == then_suspend


def execute(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript(statement)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(b"not a database" * 100), "corrupt"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "corrupt"),
        (lambda path: execute(path, "UPDATE servers SET document = '{}'"), "corrupt"),
        (lambda path: execute(path, "PRAGMA user_version = 99"), "newer Paddock"),
    ],
)
def test_a_database_that_cannot_be_read_stops_the_start_untouched(daemon, damage, cause):
    daemon.add_scripted()
    daemon.stop()
    database = daemon.state_dir / "paddock.db"
    damage(database)
    before = database.read_bytes()
    message = daemon.refusal_to_start()
    assert cause in message
    assert str(database) in message
    assert database.read_bytes() == before
