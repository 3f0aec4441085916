"""Published servers, written as their READMEs say, do real work once the registries are gone."""

import json
import subprocess
import tempfile
from pathlib import Path

import pytest
import trustme

from tests.outside.popular.conftest import PATH, TRUST, Machine
from tests.outside.popular.mocks import SITES
from tests.outside.popular.registries import Registries
from tests.support.daemon import data
from tests.support.harness import text_of
from tests.support.internet import Internet, loopback_only
from tests.support.users import needs_root

pytestmark = [needs_root, pytest.mark.timeout(900), pytest.mark.xdist_group("locked")]

SCOPE = "@modelcontextprotocol"
NPM = [
    *(f"{SCOPE}/server-{name}@2026.8.31" for name in ("everything", "filesystem", "memory")),
    "mcp-memory-libsql@0.0.17",
]
PYPI = ["mcp-server-git==2026.10.19", "mcp-server-time==2026.10.19"]
KEY = "sk-a-key-of-the-server"
COMMANDS = {
    "filesystem": f"npx -y {SCOPE}/server-filesystem PROJECT",
    "memory": f"npx -y {SCOPE}/server-memory",
    "everything": f"npx -y {SCOPE}/server-everything",
    "keyed": f"npx -y {SCOPE}/server-everything",
    "native": "npx -y mcp-memory-libsql",
    "git": "uvx mcp-server-git --repository PROJECT",
    "time": "uvx mcp-server-time",
}


def entity(name):
    return {"entities": [{"name": name, "entityType": "note", "observations": ["kept"]}]}


def call(daemon, server, tool, **arguments):
    harness = daemon.harness(server)
    reply = harness.call(tool, arguments)
    harness.close()
    assert "result" in reply and not reply["result"].get("isError"), reply
    return text_of(reply)


def patch(daemon, server, **changes):
    return data(daemon.api.patch(f"mcp-servers/{server}/config", json=changes))


@pytest.fixture(scope="module")
def machine():
    """Each server has been checked once. Memory had a graph under its launcher before that."""
    registries, authority = Registries(NPM, PYPI), trustme.CA()
    with (
        loopback_only(),
        Internet(authority, SITES | registries.sites) as internet,
        tempfile.TemporaryDirectory(prefix="paddock-") as root,
    ):
        machine = Machine(Path(root), authority, registries.programs, internet.sites)
        empty = ["env", "-i", *(f"{k}={v}" for k, v in {"PATH": PATH, **TRUST}.items())]
        machine.sandbox.as_agent("git init -q app && echo hello > app/notes.txt")
        with machine.sandbox.daemon(launcher=empty) as daemon:
            machine.daemon = daemon
            for name, line in COMMANDS.items():
                command, *args = line.replace("PROJECT", str(machine.project)).split()
                material = {"material": {"env": {"API_KEY": KEY}}} if name == "keyed" else {}
                daemon.add(name, command=command, args=args, **material)
            patch(daemon, "memory", settings={"install": "launcher"})
            call(daemon, "memory", "create_entities", **entity("from the launcher"))
            patch(daemon, "memory", settings={"install": "locked"})
            for name in COMMANDS:
                machine.paddock("check", name)
            internet.sites.update(dict.fromkeys(registries.sites, lambda request: 503))
            internet.seen.clear()
            daemon.stop()
            daemon.start()
            yield machine
            assert internet.seen == []


@pytest.fixture(scope="module", params=["unconfined", "confined"])
def daemon(request, machine):
    if request.param == "confined":
        limits = {"files": {"write": [str(machine.project)]}, "network": {"allow": []}}
        for name in COMMANDS:
            patch(machine.daemon, name, confinement=limits)
        patch(machine.daemon, "native", settings={"cwd": str(machine.project)})
    return machine.daemon


def test_every_server_is_locked(daemon):
    assert all(each["package"]["installed"] for each in daemon.status()["servers"])


def test_filesystem_reads_and_writes(daemon, machine):
    path = machine.project / "written.txt"
    path.unlink(missing_ok=True)
    call(daemon, "filesystem", "write_file", path=str(path), content="by the server")
    assert path.read_text() == "by the server"


def test_memory_keeps_the_graph_that_it_had_and_what_it_adds(daemon, machine):
    name = f"at revision {data(daemon.api.get('mcp-servers/memory'))['revision']}"
    earlier = machine.__dict__.setdefault("entities", ["from the launcher"])
    call(daemon, "memory", "create_entities", **entity(name))
    earlier.append(name)
    data(daemon.api.post("mcp-servers/memory/restart"))
    graph = json.loads(call(daemon, "memory", "read_graph"))
    assert [each["name"] for each in graph["entities"]] == earlier


def test_everything_and_a_keyed_copy_share_their_files(daemon):
    assert "3" in call(daemon, "everything", "get-sum", a=1, b=2)
    variables = json.loads(call(daemon, "keyed", "get-env"))
    assert variables["API_KEY"] != KEY
    assert variables["PATH"] == json.loads(call(daemon, "everything", "get-env"))["PATH"]
    size = subprocess.check_output(["du", "-sk", variables["HOME"]], text=True).split()[0]
    assert int(size) < 100


def test_a_native_module_loads(daemon):
    call(daemon, "native", "create_entities", **entity("in SQLite"))
    assert "in SQLite" in call(daemon, "native", "read_graph")
    pid = next(each["pid"] for each in daemon.status()["servers"] if each["name"] == "native")
    mapped = Path(f"/proc/{pid}/maps").read_text().split()
    assert any("/paddock-packages/" in path and path.endswith(".node") for path in mapped)


def test_git_and_time_answer(daemon, machine):
    assert "notes.txt" in call(daemon, "git", "git_status", repo_path=str(machine.project))
    zones = {"source_timezone": "UTC", "target_timezone": "Asia/Tokyo"}
    assert "T21:00:00+09:00" in call(daemon, "time", "convert_time", time="12:00", **zones)
