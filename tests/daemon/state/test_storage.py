import contextlib
import itertools
import json
import random
import resource
import sqlite3
import threading
from pathlib import Path

import httpx
import pytest

from tests.support.daemon import data, definition, error
from tests.support.harness import text_of


def test_sigkill_during_writes_loses_nothing_answered_and_mixes_nothing_up(daemon):
    chance = random.Random(7)
    server = daemon.add_scripted(material={"env": {"KEY": "secret-of-1"}})
    answered = 1
    for _ in range(6):
        killer = threading.Timer(chance.uniform(0.02, 0.25), daemon.process.kill)
        killer.start()
        with contextlib.suppress(httpx.TransportError):
            for revision in itertools.count(answered):
                change = {
                    "revision": revision,
                    "name": f"at-{revision + 1}",
                    "material": {"env": {"KEY": f"secret-of-{revision + 1}"}},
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
        assert described["env"]["KEY"] == f"secret-of-{answered}"
        assert stored["name"] == (f"at-{answered}" if answered > 1 else "scripted")
    assert answered > 1


def test_a_full_disk_fails_the_change_and_calls_go_on(daemon):
    server = daemon.add_scripted()
    harness = daemon.harness()
    # No file of the daemon's may grow or be written past this size.
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (1024, resource.RLIM_INFINITY))

    for refused in (
        daemon.api.post("mcp-servers", json=definition("more", command="true")),
        daemon.api.put(f"mcp-servers/{server['id']}", json=server),
        daemon.api.delete(f"mcp-servers/{server['id']}"),
        daemon.api.post("runs"),
        daemon.api.post("fork", json={"environmentId": "child"}),
    ):
        error(refused, 507, "storage_failed")

    assert "result" in harness.call("echo")
    assert data(daemon.api.get("mcp-servers")) == [server]
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert daemon.put(server)["revision"] == 2


def execute(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript(statement)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(b"not a database" * 100), "corrupt"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "corrupt"),
        (lambda path: execute(path, "UPDATE servers SET document = '{}'"), "corrupt"),
        (lambda path: execute(path, "PRAGMA user_version = 2"), "newer Paddock"),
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


def test_a_database_of_format_1_opens_whole(start_daemon, scratch):
    state = scratch / "daemon" / "state"
    state.mkdir(parents=True)
    execute(state / "paddock.db", (Path(__file__).parent / "format-1.sql").read_text())

    daemon = start_daemon()

    assert daemon.token("control") == "control-token-of-format-1"
    assert daemon.status()["lock"]["holders"][0]["id"] == "run_1"
    local, remote = data(daemon.api.get("mcp-servers"))
    assert (local["revision"], local["lastCheck"]["status"]) == (3, "connected")
    assert local["credentialConfigured"] and remote["credentialConfigured"]
    assert daemon.status(local)["state"] == "suspended"
    exported = json.loads((Path(__file__).parent / "format-1.json").read_text())
    assert data(daemon.api.get("mcp-config")) == exported

    seeded = start_daemon(home="seeded")
    data(seeded.api.put("mcp-config", json=exported))
    assert data(seeded.api.get("mcp-config")) == exported
