"""Clients of every kind get the same results under a network limit and a broker as without.

Every host is a mock, in a network namespace that has no other.
"""

import contextlib
import os
import subprocess

import pytest

from tests.support.confined import answer
from tests.support.daemon import SERVERS
from tests.support.harness import text_of
from tests.support.internet import ADDRESS, Internet, loopback_only
from tests.support.mock_api import MockApi
from tests.support.name_server import sandbox_with_dns
from tests.support.node import node_bin, npm_install
from tests.support.postgres import PASSWORD, postgres
from tests.support.proxy import ForwardProxy
from tests.support.users import PYTHON, SYSTEM_PATH, needs_root

pytestmark = [needs_root, pytest.mark.timeout(600)]

API, DATABASE, DATABASE_ADDRESS = "api.example.test", "db.example.test", "10.77.0.2"
KEY = "sk_test_kT9x2LmQ7vB4nR8sW1zY"
NODE, PROGRAMS = "/media", "/mnt"
MODULES = f"{PROGRAMS}/node_modules"
PACKAGES = (
    *("@mapbox/mcp-server@0.14.0", "deepl-mcp-server@0.1.3-beta.0"),
    *("stripe@23.4.0", "axios@1.13.5"),
)

PLACE = {
    "name": "Paddock Lane",
    "mapbox_id": "1",
    "context": {},
    "feature_type": "address",
    "coordinates": {"longitude": 1, "latitude": 2},
}
POINT = {"type": "Point", "coordinates": [1, 2]}
SITES = {
    API: lambda _: ("text/plain", b"hello"),
    "api.stripe.com": lambda _: {"object": "hello"},
    "api-free.deepl.com": lambda _: [{"lang": "nl", "name": "Dutch", "usable_as_source": True}],
    "api.mapbox.com": lambda _: {
        "type": "FeatureCollection",
        "attribution": "a mock",
        "features": [{"type": "Feature", "id": "1", "properties": PLACE, "geometry": POINT}],
    },
}

URL = f"https://{API}/"
IN_NODE = f"NODE_PATH={MODULES} node --no-warnings -e"
SIGNED = '{Authorization: "Bearer " + process.env.TOKEN}'
AXIOS = (
    f"""{IN_NODE} 'require("axios").get("%s", {{headers: {SIGNED}}})"""
    """.then(reply => console.log(reply.data), error => console.log(error.message))'"""
)
# Chromium reads no variable that names a CA, so a flag names the key of the one to trust.
PUBLIC_KEY = (
    "$(openssl x509 -in $CA -pubkey -noout | openssl pkey -pubin -outform der "
    "| openssl dgst -sha256 -binary | base64)"
)
CLIENTS = {
    "curl": f'curl -sS --cacert $SSL_CERT_FILE -H "Authorization: Bearer $TOKEN" {URL}',
    "Python": (
        f'{PYTHON} -c \'import http.client, os; c = http.client.HTTPSConnection("{API}"); '
        'c.request("GET", "/", headers={"Authorization": "Bearer " + os.environ["TOKEN"]}); '
        "print(c.getresponse().read().decode())'"
    ),
    "Node's fetch": f"""{IN_NODE} 'fetch("{URL}", {{headers: {SIGNED}}})"""
    """.then(reply => reply.text()).then(console.log)'""",
    "Stripe's SDK, which has its own agent": f"""{IN_NODE} 'new (require("stripe"))"""
    """(process.env.TOKEN).balance.retrieve().then(balance => console.log(balance.object))'""",
    "axios": AXIOS % URL,
    "Java": f"java $JAVA_FLAGS -XX:TieredStopAtLevel=1 -cp {PROGRAMS} Get {URL} 2>/dev/null",
    "Go": f"{PROGRAMS}/get {URL}",
    "Go's own resolver": f"GODEBUG=netdns=go {PROGRAMS}/get {URL}",
    "Chromium": (
        "CA=$(mktemp); tac $NODE_EXTRA_CA_CERTS | sed /BEGIN/q | tac >$CA; "
        "chromium --headless --no-sandbox --disable-gpu --user-data-dir=$(mktemp -d) "
        f"--ignore-certificate-errors-spki-list={PUBLIC_KEY} --dump-dom {URL}?key=$TOKEN "
        "2>/dev/null | sed 's/<[^>]*>//g'"
    ),
}


@pytest.fixture(scope="module")
def mounts(tmp_path_factory):
    """What needs the real network is installed here, before the tests leave it."""
    programs, sources = tmp_path_factory.mktemp("programs"), SERVERS / "clients"
    (programs / "node_modules").mkdir()
    go = os.environ | {"GOCACHE": str(tmp_path_factory.mktemp("go")), "GOPROXY": "off"}
    subprocess.run(["go", "build", "-o", programs / "get", sources / "get.go"], env=go, check=True)
    subprocess.run(["javac", "-d", programs, sources / "Get.java"], check=True)
    subprocess.run(["chmod", "-R", "a+rX", programs], check=True)
    return {NODE: node_bin().parent, PROGRAMS: programs, MODULES: npm_install(*PACKAGES)}


@contextlib.contextmanager
def sandbox(mounts, names, **variables):
    env = {"PATH": f"{NODE}/bin:{SYSTEM_PATH}", **variables}
    with (
        sandbox_with_dns(names, "--connect-timeout", 120, mounts=mounts, env=env) as confined,
        Internet(confined.authority, SITES) as confined.internet,
    ):
        yield confined


@pytest.fixture(scope="module")
def confined(mounts):
    names = dict.fromkeys(SITES, ADDRESS) | {DATABASE: DATABASE_ADDRESS}
    with loopback_only(), sandbox(mounts, names) as confined:
        yield confined


def limits_for(hosts, name="TOKEN"):
    """None, a network limit, and that with a broker."""
    network = {"network": {"allow": hosts}}
    return [{}, network, network | {"broker": {name: hosts}}]


def add(confined, limits, secrets, **fields):
    trust = {"NODE_EXTRA_CA_CERTS": str(confined.sandbox.root / "ca.pem")}
    server = confined.add(limits, secrets, **fields)
    confined.daemon.put_settings(server, env=trust, maskResults=False)
    return server


def java_flags(confined):
    """Without a broker, Java has to be told of the mocks' CA, as it would be anywhere."""
    store = confined.sandbox.root / "mocks.p12"
    if not store.exists():
        source = ["-file", confined.sandbox.root / "ca.pem", "-storepass", "changeit"]
        keytool = ["keytool", "-importcert", "-noprompt", "-keystore", store, *source]
        subprocess.run(keytool, check=True, capture_output=True, umask=0o022)
    return f"-Djavax.net.ssl.trustStore={store} -Djavax.net.ssl.trustStorePassword=changeit"


@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_reaches_a_listed_host_with_and_without_a_broker(confined, client):
    for limits in limits_for([API, "api.stripe.com"]):
        is_brokered = "broker" in limits
        flags = java_flags(confined) if client == "Java" and not is_brokered else ""
        harness = confined.harness(add(confined, limits, {"TOKEN": KEY}))
        confined.internet.seen.clear()
        printed = answer(harness, "shell", script=f"JAVA_FLAGS='{flags}'; {CLIENTS[client]}")
        assert printed.strip() == "hello", limits
        request = confined.internet.seen[0]
        assert KEY in request.headers.get("authorization", request.query)
        assert (answer(harness, "whoami")["env"]["TOKEN"] == KEY) is not is_brokered


@pytest.mark.parametrize(
    ("program", "name", "key", "host", "call", "expected"),
    [
        (
            "@mapbox/mcp-server/dist/esm/index.js",
            "MAPBOX_ACCESS_TOKEN",
            "pk.eyJ1IjoicGFkZG9jayIsImEiOiJrVDl4MkxtUTd2In0.B4nR8sW1zYkT9x2LmQ7vB4",
            "api.mapbox.com",
            ("reverse_geocode_tool", {"longitude": 1, "latitude": 2}),
            "Paddock Lane",
        ),
        (
            "deepl-mcp-server/src/index.mjs",
            "DEEPL_API_KEY",
            "279a2e9d-83b3-c416-7e2d-f721593e42a0:fx",
            "api-free.deepl.com",
            ("get-source-languages", {}),
            "Dutch",
        ),
    ],
    ids=["Mapbox", "DeepL"],
)
def test_a_server_that_reads_its_key_accepts_the_stand_in(
    confined, program, name, key, host, call, expected
):
    free, _, brokered = limits_for([host], name)
    results = []
    for limits in (free, brokered):
        server = add(confined, limits, {name: key}, command="node", args=[f"{MODULES}/{program}"])
        results.append(text_of(confined.harness(server).call(*call)))
        request = confined.internet.seen[-1]
        assert key in request.headers.get("authorization", request.query)
    assert expected in results[0] == results[1]


def test_psql_reaches_a_database_in_another_network_namespace(confined):
    def ip(command):
        subprocess.run(["ip", *command.split()], check=True)

    with open("/proc/thread-self/ns/net") as ours, contextlib.ExitStack() as running:
        with loopback_only():
            ip(f"link add db type veth peer name db netns /proc/{os.getpid()}/fd/{ours.fileno()}")
            ip(f"address add {DATABASE_ADDRESS}/24 dev db")
            ip("link set db up")
            port = running.enter_context(postgres(DATABASE_ADDRESS))
        ip("address add 10.77.0.1/24 dev db")
        ip("link set db up")

        def query(limits):
            harness = confined.harness(confined.add(limits, {"PGPASSWORD": PASSWORD}))
            script = f"psql -h {DATABASE} -p {port} -U app -tAc 'select current_user' postgres"
            return answer(harness, "shell", script=script)

        hosts = [f"{DATABASE}:{port}", f"{DATABASE_ADDRESS}:{port}"]
        assert query({"network": {"allow": hosts}}) == query({}) == "app\n"
        assert "could not translate host name" in query({"network": {"allow": hosts[1:]}})


def test_axios_and_fetch_go_through_the_sandboxs_proxy_once(mounts):
    """Only that proxy knows the names. axios sends it whole URLs, which it serves for HTTP."""
    with loopback_only(), ForwardProxy() as outer, MockApi() as plain:
        url, host = plain.url(name=API), plain.host(API)
        proxies = {"http_proxy": outer.origin, "https_proxy": outer.origin}
        with sandbox(mounts, {}, **proxies) as confined:
            broker_alone = {"broker": {"TOKEN": [API]}}
            for limits in ({}, {"network": {"allow": [API, host]}}, broker_alone):
                harness = confined.harness(add(confined, limits, {"TOKEN": KEY}))
                outer.heads.clear()
                for script in (AXIOS % url, CLIENTS["Node's fetch"]):
                    assert answer(harness, "shell", script=script) == "hello\n", limits
                starts = [head.split(" HTTP/")[0] for head in outer.heads]
                assert starts == [f"GET {url}", f"CONNECT {API}:443"]
            assert answer(harness, "shell", script=AXIOS % URL) == "hello\n"
            assert confined.internet.seen[-1].headers["authorization"] == f"Bearer {KEY}"
