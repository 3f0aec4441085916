"""A network limit needs no help from the program. All hosts are mocks in a network namespace."""

import json
import shlex
import socket
import struct
import subprocess
import threading

import dns.flags
import dns.message
import dns.rcode
import psutil
import pytest

from tests.support.confined import answer
from tests.support.daemon import data, error
from tests.support.internet import ADDRESS, loopback_only
from tests.support.name_server import PublicApi, add_address, sandbox_with_dns
from tests.support.proxy import ForwardProxy
from tests.support.users import PYTHON, needs_root
from tests.support.waiting import eventually

pytestmark = needs_root

API, OTHER, INSIDE = "api.example.test", "other.example.test", "wiki.example.test"
PRIVATE, IPV6 = "10.9.8.7", "fd00:9::7"
KEY = "ntn_Zr7uQ2mXp9Lw4vTbZr7uQ2mXp9Lw4vTb"
SIGNED = {"Authorization": "Bearer $TOKEN"}


@pytest.fixture(scope="module", autouse=True)
def network():
    with loopback_only():
        add_address(PRIVATE)
        add_address(IPV6)
        yield


@pytest.fixture(scope="module")
def confined(network):
    with sandbox_with_dns({API: ADDRESS, OTHER: ADDRESS, INSIDE: PRIVATE}) as confined:
        yield confined


@pytest.fixture
def api(confined):
    with PublicApi(443, confined.authority) as api:
        yield api


@pytest.fixture
def plain_api():
    with PublicApi(80) as api:
        yield api


def limited(confined, *hosts):
    server = confined.add({"network": {"allow": list(hosts)}})
    return server, confined.harness(server)


def shell(harness, script):
    return answer(harness, "shell", script=f"CURL_CA_BUNDLE=$SSL_CERT_FILE {script}")


def python(harness, code):
    return shell(harness, shlex.join([PYTHON, "-c", f"from socket import *\n{code}"])).strip()


def suggested_command(harness, url):
    result = harness.call("fetch", {"url": url})["result"]
    assert result["isError"]
    return shlex.split(result["content"][-1]["text"].split("`")[1])[1:]


def refused_hosts(confined, server):
    return [event["remedy"]["values"][0] for event in confined.denials(server)]


def test_curl_and_python_get_what_they_get_when_free(confined, api, plain_api):
    def results(harness):
        addresses = f"getaddrinfo({API!r}, 443, family, SOCK_STREAM, 0, AI_ADDRCONFIG)"
        return [
            python(harness, f"print([{addresses} for family in (0, AF_INET)])"),
            *(answer(harness, "fetch", url=f"{each}://{API}/") for each in ("http", "https")),
            shell(harness, f"curl -sS --http1.1 -w '%{{remote_ip}}' http://{API}/ https://{API}/"),
        ]

    server, harness = limited(confined, API)
    free = results(confined.harness(confined.add({})))
    assert results(harness) == free
    assert free[1:] == ["hello", "hello", f"hello{ADDRESS}" * 2]
    assert not [name for name in answer(harness, "whoami")["env"] if "proxy" in name.lower()]
    assert confined.denials(server) == []


def test_a_lookup_that_spells_data_reaches_no_name_server(confined):
    server, harness = limited(confined, API)
    names = ["the-secret.evil.test", f"the-secret.{API}"]
    for name in names:
        assert "Name or service not known" in python(harness, f"getaddrinfo({name!r}, 443)")
    assert not [name for name in confined.name_server.asked if "secret" in name]
    assert refused_hosts(confined, server) == names


def test_service_records_are_passed_on_for_listed_names_alone(confined):
    """`mongodb+srv://` finds its hosts so. A reply that is too long for UDP comes over TCP."""
    service, unlisted = f"_mongodb._tcp.db.{API}", "_the-secret._tcp.evil.test"
    members = {f"0 0 27017 {index}-{'shard' * 10}.db.{API}." for index in range(12)}
    confined.name_server.records = {(service, "SRV"): members, (f"db.{API}", "TXT"): ['"a=b"']}
    server, harness = limited(confined, f"*.{API}:27017")

    def ask(name, kind, transport):
        query = dns.message.make_query(name, kind).to_wire()
        if transport == "SOCK_STREAM":
            query = len(query).to_bytes(2) + query
        send = f"s = socket(type={transport}); s.connect(('10.53.0.1', 53)); s.send({query!r})"
        packet = bytes.fromhex(python(harness, f"{send}; print(s.recv(9999).hex())"))
        return dns.message.from_wire(packet[2:] if transport == "SOCK_STREAM" else packet)

    assert ask(service, "SRV", "SOCK_DGRAM").flags & dns.flags.TC
    assert set(map(str, *ask(service, "SRV", "SOCK_STREAM").answer)) == members
    assert list(map(str, *ask(f"db.{API}", "TXT", "SOCK_DGRAM").answer)) == ['"a=b"']
    for name in (f"absent.{API}", unlisted):
        assert ask(name, "SRV", "SOCK_STREAM").rcode() == dns.rcode.NXDOMAIN
    assert unlisted not in confined.name_server.asked
    assert refused_hosts(confined, server) == [unlisted]


def test_names_resolve_for_a_client_that_asks_over_tcp(confined, plain_api):
    _, harness = limited(confined, API)
    assert shell(harness, f"RES_OPTIONS=use-vc curl -sS http://{API}/") == "hello"


def test_localhost_reaches_a_service_that_listens_on_ipv6_alone(confined):
    with socket.create_server(("::1", 0), family=socket.AF_INET6) as service:
        port = service.getsockname()[1]
        _, harness = limited(confined, f"localhost:{port}")
        python(harness, f"create_connection(('localhost', {port})).send(b'hello')")
        service.settimeout(10)
        with service.accept()[0] as accepted:
            assert accepted.recv(5) == b"hello"


def test_a_reset_by_the_host_is_not_taken_for_the_end_of_its_data(confined):
    def break_off():
        with service.accept()[0] as accepted:
            accepted.sendall(b"half")
            accepted.recv(1)
            accepted.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    with socket.create_server((ADDRESS, 7000)) as service:
        client = f"s = create_connection(({API!r}, 7000)); s.send(s.recv(4)[:1]); s.recv(4)"
        for harness in (confined.harness(confined.add({})), limited(confined, f"{API}:7000")[1]):
            threading.Thread(target=break_off, daemon=True).start()
            assert "ConnectionResetError" in python(harness, client)


def test_an_idle_connection_to_a_host_is_kept_alive(confined):
    with socket.create_server((ADDRESS, 7001)) as service:
        _, harness = limited(confined, f"{API}:7001")
        shell(harness, f"curl -s telnet://{API}:7001 </dev/null >/dev/null 2>&1 &")
        service.settimeout(10)
        with service.accept()[0]:
            eventually(
                lambda: b"keepalive" in subprocess.check_output(["ss", "-to", "dport = :7001"])
            )


def test_a_variable_that_only_resembles_a_proxy_setting_is_kept(confined):
    settings = {"env": {"PROXY": "a value", "npm_config_proxy": "http://127.0.0.1:1"}}
    server = confined.add({"network": {"allow": []}})
    confined.daemon.put_settings(server, **settings)
    variables = answer(confined.harness(server), "whoami")["env"]
    assert [name for name in settings["env"] if name in variables] == ["PROXY"]


def test_an_address_is_not_reached_without_its_name(confined, api, plain_api):
    server, harness = limited(confined, API)
    attempts = [
        f"https://{ADDRESS}/",
        f"http://{ADDRESS}/",
        f"--resolve {OTHER}:443:{ADDRESS} https://{OTHER}/",
        f"-H 'Host: {OTHER}' http://{ADDRESS}/",
        f"--resolve {API}:443:{PRIVATE} https://{API}/",
    ]
    for _before_and_after_a_lookup in range(2):
        for attempt in attempts:
            assert "curl: (" in shell(harness, f"curl -fksS --http1.1 {attempt}")
        assert python(harness, f"print(gethostbyname({API!r}))") == ADDRESS
    assert api.seen == plain_api.seen == []
    assert confined.denials(server)[0]["remedy"]["values"] == [ADDRESS]


def test_a_star_reaches_public_addresses_on_the_webs_ports_alone(confined, api, plain_api):
    server, harness = limited(confined, "*")
    for url in (f"https://{API}/", f"http://{OTHER}/", f"http://{ADDRESS}/"):
        assert answer(harness, "fetch", url=url) == "hello"
    with PublicApi(8080) as other_port:
        for host in (INSIDE, PRIVATE, "127.0.0.1", "0.0.0.0", f"[{IPV6}]", f"{API}:8080"):
            assert "curl: (" in shell(harness, f"curl -fsS 'http://{host}/'")
    assert (len(plain_api.seen), other_port.seen) == (2, [])
    refused = [PRIVATE, PRIVATE, "127.0.0.1", "localhost", f"{API}:8080"]
    assert refused_hosts(confined, server) == refused


def test_a_listed_ipv6_address_is_reached(confined, plain_api):
    _, harness = limited(confined, f"[{IPV6}]")
    assert answer(harness, "fetch", url=f"http://[{IPV6}]/") == "hello"


def test_of_two_names_with_one_address_only_the_brokered_one_gets_the_key(confined, api):
    limits = {"network": {"allow": [API, OTHER]}, "broker": {"TOKEN": [API]}}
    harness = confined.harness(confined.add(limits, {"TOKEN": KEY}))
    # The address was last given for the other name when the first is dialled.
    for first, second in ((API, OTHER), (OTHER, API)):
        python(harness, f"gethostbyname({first!r}), gethostbyname({second!r})")
        dial = f'--resolve {first}:443:{ADDRESS} -H "Key: $TOKEN" https://{first}/'
        assert shell(harness, f"curl -sS --http1.1 {dial}") == "hello"
    assert [each.headers["key"] == KEY for each in api.seen] == [True, False]


def test_the_suggested_command_works_in_the_same_session_and_during_a_run(confined, api):
    daemon = confined.daemon
    server, harness = limited(confined)
    pid, revision = answer(harness, "whoami")["pid"], daemon.get(server)["revision"]
    run = data(daemon.api.post("runs"), 201)
    try:
        assert daemon.cli(*suggested_command(harness, f"https://{API}/")).returncode == 0
        assert answer(harness, "fetch", url=f"https://{API}/") == "hello"
        assert answer(harness, "whoami")["pid"] == pid
        with PublicApi(8080):
            assert daemon.cli(*suggested_command(harness, f"http://{API}:8080/")).returncode == 0
            assert answer(harness, "fetch", url=f"http://{API}:8080/") == "hello"
    finally:
        daemon.api.delete(f"runs/{run['id']}")
    assert daemon.get(server)["revision"] == revision


def test_a_start_that_was_refused_a_host_succeeds_once_that_is_allowed(confined, api):
    fields = confined.sandbox.server("visitor", f"https://{API}/")
    server = confined.add({"network": {"allow": []}}, **fields)
    harness = confined.daemon.harness(server["id"], greet=False)
    assert harness.call("whoami")["error"]["data"]["remedy"]["values"] == [API]
    assert confined.daemon.cli("confine", server["name"], "--host", API).returncode == 0
    assert confined.daemon.check(server)["status"] == "connected"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_dropping_a_host_closes_its_connections_and_no_others(confined, api, plain_api, scheme):
    server, harness = limited(confined, API, OTHER)
    mock, pid = (api if scheme == "https" else plain_api), answer(harness, "whoami")["pid"]
    dropped, kept = (
        psutil.Process(int(shell(harness, f"curl -s --http1.1 {url} >/dev/null 2>&1 & echo $!")))
        for url in (f"{scheme}://{API}/events", f"{scheme}://{OTHER}/events")
    )
    eventually(lambda: len(mock.seen) == 2)
    assert confined.daemon.cli("confine", server["name"], "--drop", API).returncode == 0
    assert mock.hung_up.wait(30)
    eventually(lambda: not dropped.is_running())
    assert suggested_command(harness, f"{scheme}://{API}/")[-1] == API
    assert kept.is_running()
    assert answer(harness, "whoami")["pid"] == pid


def test_a_json_value_and_a_chosen_stand_in_are_brokered(confined, api):
    headers = {"Authorization": f"Bearer {KEY}", "Notion-Version": "2022-06-28"}
    limits = {
        "network": {"allow": [API]},
        "broker": {"HEADERS": [API], "TOKEN": [API]},
        "standIns": {"TOKEN": "MY-OWN-STAND-IN"},
    }
    secrets = {"HEADERS": json.dumps(headers), "TOKEN": "another-key-0123456789"}
    harness = confined.harness(confined.add(limits, secrets))
    variables = answer(harness, "whoami")["env"]
    given = json.loads(variables["HEADERS"])
    assert (variables["TOKEN"], given["Notion-Version"]) == ("MY-OWN-STAND-IN", "2022-06-28")
    for sent in (given, SIGNED):
        answer(harness, "fetch", url=f"https://{API}/", headers=sent)
    keys = [each.headers["authorization"].removeprefix("Bearer ") for each in api.seen]
    assert keys == [KEY, secrets["TOKEN"]]
    assert KEY not in answer(harness, "shell", script="env | rev")[::-1]


@pytest.mark.parametrize(
    ("name", "limits", "field"),
    [
        ("AWS_SECRET_ACCESS_KEY", {}, "broker"),
        ("PGPASSWORD", {}, "broker"),
        ("TOKEN", {"broker": {"TOKEN": ["*"]}}, "broker"),
        ("TOKEN", {"standIns": {"TOKEN": f"x{KEY}"}}, "standIns"),
        ("TOKEN", {"standIns": {"TOKEN": "short"}}, "standIns"),
        ("TOKEN", {"standIns": {"TOKEN": "two\r\nlines of it"}}, "standIns"),
        ("TOKEN", {"broker": None, "standIns": {"TOKEN": "MY-OWN-STAND-IN"}}, "standIns"),
    ],
)
def test_a_broker_that_cannot_work_is_refused(confined, name, limits, field):
    server = confined.add({}, {name: KEY})
    patch = {"confinement": {"broker": {name: [API]}} | limits}
    reply = confined.daemon.api.patch(f"mcp-servers/{server['id']}/config", json=patch)
    assert f"{field}.{name}" in error(reply, 400, "invalid_request")["message"]
    assert KEY not in reply.text


def test_behind_a_proxy_that_alone_knows_the_names():
    """The name server has an IPv6 address here, as in some sandboxes."""
    with ForwardProxy() as outer:
        env = {"http_proxy": outer.origin, "https_proxy": outer.origin}
        with (
            sandbox_with_dns({}, at="fd00:53::1", env=env) as confined,
            PublicApi(443, confined.authority) as api,
            PublicApi(80),
        ):
            limits = {"network": {"allow": ["*"]}, "broker": {"TOKEN": [API]}}
            harness = confined.harness(confined.add(limits, {"TOKEN": KEY}))
            for url in (f"https://{API}/", f"https://{OTHER}/", f"http://{OTHER}/"):
                assert answer(harness, "fetch", url=url, headers=SIGNED) == "hello"
            # mcp-server-fetch, for one, refuses any other address.
            is_global = f"ipaddress.ip_address(gethostbyname({API!r})).is_global"
            assert python(harness, f"import ipaddress; print({is_global})") == "True"
    assert [KEY in each.headers["authorization"] for each in api.seen] == [True, False]
    starts = [head.split(" HTTP/")[0] for head in outer.heads]
    assert starts == [f"CONNECT {API}:443", f"CONNECT {OTHER}:443", f"GET http://{OTHER}/"]
