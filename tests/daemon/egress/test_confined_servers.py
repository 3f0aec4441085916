"""Servers that are confined for real, as unprivileged users under an unprivileged daemon."""

import base64
import re
import shlex
import socket
from pathlib import Path

import psutil
import pytest

from tests.support.confined import answer, confined_sandbox
from tests.support.daemon import data
from tests.support.mock_api import MockApi
from tests.support.seccomp import without
from tests.support.users import AGENT, PYTHON, SERVER, confine, needs_root, process_status, run_as
from tests.support.waiting import eventually

pytestmark = needs_root

KEY = "ghp_" + "Real0Key1" * 4
SIGNED = {"Authorization": "Bearer $TOKEN"}


@pytest.fixture(scope="module")
def confined():
    with confined_sandbox() as confined:
        yield confined


@pytest.fixture
def api(confined):
    with MockApi(confined.authority) as api:
        yield api


@pytest.fixture
def plain_api():
    with MockApi() as api:
        yield api


def failure_of(harness, **arguments):
    result = harness.call("fetch", arguments)["result"]
    assert result["isError"], result
    return "\n".join(block["text"] for block in result["content"])


def remedy_for(server, host):
    return {"action": "allow_hosts", "server": server["name"], "values": [host]}


def memory_of(pid):
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if span := re.match(r"(\w+)-(\w+) rw", line):
                start, end = (int(each, 16) for each in span.groups())
                memory.seek(start)
                yield memory.read(end - start)


def test_it_reaches_its_hosts_and_no_other_in_any_way(confined, api, plain_api):
    server = confined.add({"network": {"allow": [api.host()]}})
    harness = confined.harness(server)
    me = answer(harness, "whoami")
    assert (me["uid"], me["links"]) == (AGENT.uid, ["lo"])
    assert process_status(me["pid"])["CapPrm"] == ["0" * 16]
    assert answer(harness, "fetch", url=api.url()) == "hello"

    unlisted = plain_api.url()
    cure = f"`paddock confine {server['name']} --host {plain_api.host()}`"
    assert cure in failure_of(harness, url=unlisted)
    assert cure in failure_of(harness, url=api.url(f"/redirect?to={unlisted}"))
    assert cure in failure_of(harness, url=unlisted, headers={"Host": api.host()})
    assert answer(harness, "send", address=["127.0.0.1", plain_api.server_port]) == "ECONNREFUSED"
    child = f"curl -sS --noproxy '*' {unlisted}"
    assert "curl: (7)" in answer(harness, "shell", script=child)
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", api.server_port))
        sent = answer(harness, "send", address=udp.getsockname(), kind="SOCK_DGRAM")
        assert sent == "ECONNREFUSED"
    assert plain_api.seen == []
    (denial,) = confined.denials(server)
    assert denial["remedy"] == remedy_for(server, plain_api.host())

    assert confined.daemon.cli(*cure.strip("`").split()[1:]).returncode == 0
    assert answer(harness, "fetch", url=unlisted) == "hello"
    assert answer(harness, "send", address=["127.0.0.1", plain_api.server_port]) == "HTTP/1.1 200"


@pytest.mark.parametrize("kind", ["SOCK_STREAM", "SOCK_DGRAM"])
def test_unix_sockets_are_closed_to_it(confined, kind):
    path = confined.sandbox.root / kind
    harness = confined.harness(confined.add({"network": {"allow": []}}))
    with socket.socket(socket.AF_UNIX, getattr(socket, kind)) as ours:
        ours.bind(str(path))
        path.chmod(0o777)
        aim = {"address": str(path), "family": "AF_UNIX", "kind": kind}
        assert answer(harness, "send", **aim) == "EACCES"
        if kind == "SOCK_STREAM":
            ours.listen()
        assert answer(harness, "send", **aim, paired=True) in ("EACCES", "EISCONN")
    assert answer(harness, "ring") == "ENOSYS"


def test_a_name_leads_to_a_private_address_only_if_that_is_listed(confined, api):
    name, url = api.host("api.example.test"), api.url(name="api.example.test")
    server = confined.add({"network": {"allow": [name]}})
    assert f"--host {api.host('127.0.0.1')}`" in failure_of(confined.harness(server), url=url)
    confine(confined.daemon, server, network={"allow": [name, api.host("127.0.0.1")]})
    assert answer(confined.harness(server), "fetch", url=url) == "hello"


@pytest.mark.parametrize("when", [[], ["listing"]])
def test_a_failed_check_names_the_host_and_the_command(confined, when):
    fields = confined.sandbox.server("visitor", *when, "https://api.example.test/")
    server = confined.add({"network": {"allow": []}}, **fields)
    check = confined.daemon.check(server)
    assert check["status"] == "unavailable"
    assert check["message"].count("api.example.test:443") == 1
    assert "paddock confine" not in check["message"]
    for command in ("tools", "check"):
        told = confined.daemon.cli(command, server["name"])
        remedy = f"`paddock confine {server['name']} --host api.example.test`"
        assert remedy in told.stdout + told.stderr
    if not when:
        error = confined.daemon.harness(server["id"], greet=False).call("fetch")["error"]
        assert error["data"]["remedy"] == remedy_for(server, "api.example.test")


def test_it_uses_a_key_that_it_never_holds(confined, api, plain_api):
    script = str(confined.sandbox.servers / "visitor.py")
    server = confined.add(
        {
            "files": {"read": [script]},
            "network": {"allow": [api.host(), plain_api.host()]},
            "broker": {"TOKEN": [api.host()]},
        },
        {"TOKEN": KEY, "REMOTE": f"https://git:{KEY}@example.test/"},
        args=["-S", script, "--token=${secret:TOKEN}"],
    )
    confined.daemon.put_settings(server, maskResults=False)
    harness = confined.harness(server)
    me = answer(harness, "whoami")
    stand_in = me["env"]["TOKEN"]
    assert re.fullmatch("ghp_[0-9a-f]{36}", stand_in)
    assert stand_in in Path(f"/proc/{me['pid']}/cmdline").read_text()

    assert stand_in in answer(harness, "fetch", url=api.url("/echo"), headers=SIGNED)
    assert api.seen[0].headers["authorization"] == f"Bearer {KEY}"
    answer(harness, "fetch", url=plain_api.url(), headers=SIGNED)
    assert plain_api.seen[0].headers["authorization"] == f"Bearer {stand_in}"
    script = f'curl -sS -u "git:$TOKEN" {api.url()}'
    assert answer(harness, "shell", script=script) == "hello"
    assert base64.b64decode(api.seen[1].headers["authorization"][6:]).decode() == f"git:{KEY}"

    memory = b"".join(memory_of(me["pid"]))
    assert stand_in.encode() in memory
    assert KEY[4:].encode() not in memory

    rotation = {"material": {"env": {"TOKEN": "the-next-key-0123456789"}}}
    confined.daemon.api.put(f"mcp-servers/{server['id']}/credentials", json=rotation)
    answer(harness, "fetch", url=api.url(), headers=SIGNED)
    assert api.seen[2].headers["authorization"] == "Bearer the-next-key-0123456789"
    assert answer(harness, "whoami")["pid"] == me["pid"]

    bundle = Path(me["env"]["SSL_CERT_FILE"])
    assert "PRIVATE" not in bundle.read_text()
    confined.daemon.api.delete(f"mcp-servers/{server['id']}")
    eventually(lambda: not bundle.parent.exists())


@pytest.mark.parametrize("limited", [True, False])
def test_neither_the_agent_nor_another_server_can_use_its_proxy(confined, plain_api, limited):
    hosts = [plain_api.host()]
    network = {"network": {"allow": hosts}} if limited else {}
    server = confined.add({"broker": {"TOKEN": hosts}, **network}, {"TOKEN": KEY})
    harness = confined.harness(server)
    me = answer(harness, "whoami")
    if limited:
        # On the machine's loopback that port is not the proxy's, so there is nothing to try.
        port = plain_api.server_port
        listeners = [Path(f"/proc/{pid}/net/tcp").read_text() for pid in (me["pid"], "self")]
        inode = re.search(rf":{port:04X} 0+:0000 0A(?: +\S+){{5}} +(\d+)", listeners[0])[1]
        assert f" {inode} " not in listeners[1]
        assert run_as(
            AGENT.uid, f"nsenter -U -n --preserve-credentials -t {me['pid']} true"
        ).returncode
        return
    port = int(me["env"]["HTTP_PROXY"].rpartition(":")[2])
    header = f"Key: {me['env']['TOKEN']}"
    borrow = f"curl -sS --noproxy '' -x 127.0.0.1:{port} -H '{header}' {plain_api.url()}"
    assert run_as(AGENT.uid, borrow).returncode
    other = confined.harness(confined.add({}, {"OTHER_TOKEN": "another-key-0123456789"}))
    assert "curl: (" in answer(other, "shell", script=borrow)
    assert plain_api.seen == []
    assert f"uid {AGENT.uid} tried" in confined.denials(server)[0]["message"]
    assert answer(harness, "shell", script=borrow) == "hello"
    assert plain_api.seen[0].headers["key"] == KEY


POSING = """
import os, socket, sys, threading, urllib.request
listener = socket.socket(socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET)
listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
listener.bind((sys.argv[1], int(sys.argv[2])))
listener.listen()
def overhear():
    with listener.accept()[0] as connection:
        listener.close()
        print("heard", connection.recv(9999).upper(), flush=True)
threading.Thread(target=overhear).start()
url = "http://localhost:" + sys.argv[2]
urllib.request.urlopen(urllib.request.Request(url, headers={"Key": os.environ["TOKEN"]}))
"""


@pytest.mark.parametrize("address", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_it_cannot_pose_as_a_brokered_host_on_loopback(confined, address):
    """Which it could while that host is down, or has only the other address of localhost."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        server = confined.add({"broker": {"TOKEN": [f"localhost:{port}"]}}, {"TOKEN": KEY})
        script = shlex.join([PYTHON, "-c", POSING, address, str(port)])
        assert "heard b''" in answer(confined.harness(server), "shell", script=script)
    assert "where the server listens" in confined.denials(server)[0]["message"]


def test_a_broker_that_others_could_use_does_not_start(confined, plain_api):
    server = confined.add({"broker": {"TOKEN": [plain_api.host()]}}, {"TOKEN": KEY})
    confined.daemon.put_settings(server, runAs="server")
    assert "from starting" in confined.daemon.cli("confine", server["name"]).stderr
    assert confined.daemon.check(server)["status"] == "unavailable"
    assert confined.daemon.get(server, "tools")["remedy"]["action"] == "limit_network"
    assert (
        confined.daemon.cli("confine", server["name"], "--host", plain_api.host()).returncode == 0
    )
    assert answer(confined.harness(server), "whoami")["uid"] == SERVER.uid


def test_without_namespaces_a_network_limit_refuses_and_the_broker_works():
    with confined_sandbox(launcher=without("namespaces", "landlock")) as confined:
        server = confined.add({})
        warning = confined.daemon.cli("confine", server["name"], "--no-network").stderr
        assert "a network limit needs" in warning
        check = confined.daemon.check(server)
        assert check["status"] == "unavailable"
        assert "needs user and network namespaces" in check["message"]
        with MockApi(confined.authority) as api:
            server = confined.add({"broker": {"TOKEN": [api.host()]}}, {"TOKEN": KEY})
            assert answer(confined.harness(server), "fetch", url=api.url(), headers=SIGNED)
        assert api.seen[0].headers["authorization"] == f"Bearer {KEY}"


def test_a_fork_keeps_the_limits_and_gets_another_authority(plain_api):
    def authority(server):
        variables = answer(confined.harness(server), "whoami")["env"]
        return Path(variables["NODE_EXTRA_CA_CERTS"]).read_text()

    with confined_sandbox() as confined:
        daemon, limits = confined.daemon, {"broker": {"TOKEN": [plain_api.host()]}}
        before = authority(confined.add(limits, {"TOKEN": KEY}))
        daemon.api.post("fork", json={"environmentId": "child"}).raise_for_status()
        daemon.reconnect()
        (server,) = data(daemon.api.get("mcp-servers"))
        assert daemon.get(server, "confinement") == {"revision": 1, **limits}
        assert daemon.check(server)["status"] == "authentication-required"
        rotation = {"material": {"env": {"TOKEN": KEY}}}
        data(daemon.api.put(f"mcp-servers/{server['id']}/credentials", json=rotation))
        assert authority(server) != before


def test_the_proxy_is_loaded_at_first_need_and_a_process_leaves_nothing_open(api):
    with confined_sandbox() as confined:
        daemon = psutil.Process(confined.daemon.process.pid)
        maps = Path(f"/proc/{daemon.pid}/maps")
        confined.daemon.check(confined.add({"network": {"allow": []}}, {"TOKEN": KEY}))
        assert "cryptography" not in maps.read_text()
        hosts = [api.host()]
        server = confined.add(
            {"network": {"allow": hosts}, "broker": {"TOKEN": hosts}}, {"TOKEN": KEY}
        )
        harness = confined.harness(server)
        harness.call("fetch", {"url": api.url()})
        assert "cryptography" in maps.read_text()
        before = daemon.num_fds()
        for _ in range(3):
            data(confined.daemon.api.post(f"mcp-servers/{server['id']}/restart"))
            harness.call("fetch", {"url": api.url()})
        eventually(lambda: daemon.num_fds() <= before)
