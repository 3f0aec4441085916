"""Setting a confinement, by the API and the command, and how it travels. No server starts."""

import json

import pytest

from tests.support.daemon import data, error

LIMITS = {
    "files": {"read": ["/data"], "write": ["/workspace/out"]},
    "network": {"allow": ["api.example.test", "*.example.test", "127.0.0.1:5432"]},
    "broker": {"TOKEN": ["api.example.test"]},
    "memoryMiB": 512,
    "processes": 64,
}
KEYED = {"command": "npx", "args": ["a/repo"], "material": {"env": {"TOKEN": "secret-0123456789"}}}


def put(daemon, server, revision=1, **parts):
    body = {"revision": revision, **parts}
    return daemon.api.put(f"mcp-servers/{server['id']}/confinement", json=body)


def test_a_put_replaces_the_limits_and_raises_the_revision(daemon):
    server = daemon.add("s", **KEYED)
    assert daemon.get(server, "confinement") == {"revision": 1}
    assert data(put(daemon, server, **LIMITS)) == {"revision": 2, **LIMITS}
    error(put(daemon, server), 409, "mcp_revision_conflict")
    daemon.put(server, enabled=False)
    daemon.put_settings(server, pinTools=True)
    assert daemon.status(server)["confinement"] == LIMITS
    assert "confinement" not in daemon.get(server)
    assert data(put(daemon, server, 4)) == {"revision": 5}
    assert "confinement" not in daemon.status(server)


def test_a_put_that_changes_only_the_hosts_keeps_the_revision_and_passes_during_a_run(daemon):
    server, one, other = daemon.add("s", **KEYED), {"allow": ["a.test"]}, {"allow": ["*"]}
    assert data(put(daemon, server, network=one))["revision"] == 2
    data(daemon.api.post("runs"), 201)
    error(put(daemon, server, 1, network=other), 409, "mcp_revision_conflict")
    assert data(put(daemon, server, 2, network=other)) == {"revision": 2, "network": other}
    for more in ({"network": one, "processes": 9}, {}):
        error(put(daemon, server, 2, **more), 409, "environment_busy")


def test_the_command_chooses_a_stand_in_and_drops_it_with_its_key(daemon):
    server = daemon.add("s", **KEYED)
    chosen = ["--broker", "TOKEN=api.example.test", "--stand-in", "TOKEN=MY-STAND-IN=="]
    assert "MY-STAND-IN==" in daemon.cli("confine", "s", *chosen).stdout
    daemon.cli("confine", "s", "--memory", "1G")
    assert daemon.get(server, "confinement")["standIns"] == {"TOKEN": "MY-STAND-IN=="}
    daemon.cli("confine", "s", "--drop", "TOKEN")
    assert daemon.get(server, "confinement") == {"revision": 4, "memoryMiB": 1024}


@pytest.mark.parametrize(
    ("parts", "complaint"),
    [
        ({"network": {}}, "allow"),
        ({"network": {"allow": ["https://example.test"]}}, "network.allow[0]: must be a host"),
        ({"network": {"allow": ["a", "a*"]}}, "network.allow[1]: a wildcard"),
        ({"network": {"allow": ["example.test:0"]}}, "a port"),
        ({"network": {"allow": ["::1"]}}, "brackets"),
        ({"network": {"allow": ["127.1"]}}, "not a host name"),
        ({"network": {"allow": ["example.test\n"]}}, "not a host name"),
        ({"network": {"allow": ["bücher.test"]}}, "xn--"),
        ({"files": {"write": ["out"]}}, "files.write[0]: must be an absolute path"),
        ({"broker": {"TOKEN": []}}, "at least one host"),
        ({"broker": {"TOKN": ["example.test"]}}, "broker.TOKN: the server has no such variable"),
        ({"memoryMiB": 0}, "memoryMiB"),
        ({"memory": 5}, "unknown field"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(daemon, parts, complaint):
    server = daemon.add("s", **KEYED)
    assert complaint in error(put(daemon, server, **parts), 400, "invalid_request")["message"]
    assert daemon.get(server, "confinement") == {"revision": 1}


def test_a_remote_server_has_nothing_to_confine(daemon):
    refusal = put(daemon, daemon.add("s", url="http://127.0.0.1:1/mcp"), processes=3)
    assert "only a stdio server" in error(refusal, 400, "invalid_request")["message"]


def test_limits_travel_and_a_document_that_omits_them_keeps_them(start_daemon, scratch):
    daemon = start_daemon("--mirror", scratch / "mirror.json")
    server = daemon.add("keyed", **KEYED)
    without = data(daemon.api.get("mcp-config"))
    assert without["servers"][0].pop("confinement") == {}
    data(put(daemon, server, **LIMITS))
    exported = data(daemon.api.get("mcp-config"))
    assert exported["servers"][0]["confinement"] == LIMITS
    for document in (without, exported):
        assert data(daemon.api.put("mcp-config", json=document))["unchanged"] == ["keyed"]

    seeded = start_daemon("--mirror", scratch / "mirror.json", home="seeded")
    (copy,) = data(seeded.api.get("mcp-servers"))
    assert seeded.get(copy, "confinement") == {"revision": 1, **LIMITS}

    daemon.stop()
    daemon.start()
    assert daemon.get(server, "confinement") == {"revision": 2, **LIMITS}
    exported["servers"][0]["confinement"] = {}
    assert data(daemon.api.put("mcp-config", json=exported))["updated"] == ["keyed"]
    assert daemon.get(server, "confinement") == {"revision": 3}
    assert daemon.get(server)["credentialConfigured"]


def test_the_command_adds_to_the_limits_and_tells_of_them(daemon):
    name = daemon.add("s", **KEYED)["name"]
    first = daemon.cli("confine", name, "--host", "*.example.test", "--memory", "0.5G")
    assert f"`paddock confine {name} --host registry.npmjs.org`" in first.stderr
    more = ["--broker", "TOKEN=api.example.test,127.0.0.1:81", "--host", "registry.npmjs.org"]
    second = daemon.cli("confine", name, *more, "--read", ".", "--json", cwd="/usr")
    assert json.loads(second.stdout) == {
        "revision": 3,
        "files": {"read": ["/usr"]},
        "network": {"allow": ["*.example.test", "registry.npmjs.org", "127.0.0.1:81"]},
        "broker": {"TOKEN": ["api.example.test", "127.0.0.1:81"]},
        "memoryMiB": 512,
    }
    again = daemon.cli("confine", name, *more)
    assert (again.stdout.splitlines()[0], again.stderr) == (f"{name} is already confined:", "")
    for command in (["show", name], ["status"]):
        assert "TOKEN to api.example.test, 127.0.0.1:81" in daemon.cli(*command).stdout
    assert daemon.cli("confine", name, "--lift", "all").stdout == f"{name} is now unconfined.\n"


def test_the_command_tells_of_a_brokered_host_that_the_server_may_not_reach(daemon):
    daemon.add("s", **KEYED)
    daemon.cli("confine", "s", "--broker", "TOKEN=api.example.test")
    told = daemon.cli("confine", "s", "--host", "other.example.test").stderr
    assert "`paddock confine s --host api.example.test`" in told
