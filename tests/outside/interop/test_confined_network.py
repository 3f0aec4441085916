"""Published servers do their work with a limited network, and with keys that they never hold."""

import json
import re
import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from tests.support import warm
from tests.support.harness import text_of
from tests.support.internet import loopback_only
from tests.support.mock_api import MockApi
from tests.support.name_server import sandbox_with_dns
from tests.support.node import _installing, node_bin
from tests.support.postgres import PASSWORD, postgres
from tests.support.proxy import ForwardProxy
from tests.support.registry import publish
from tests.support.standin import LoopbackServer
from tests.support.users import PYTHON, needs_root

pytestmark = [needs_root, pytest.mark.timeout(600)]

KEY = "glpat-kT9x2LmQ7vB4nR8sW1zY"
API = "api.example.test"
VENVS, NODE = "/mnt", "/media"
PACKAGES = {
    "fetch": ["mcp-server-fetch==2026.10.24"],
    "sentry": ["mcp-server-sentry==2025.1.14", "mcp==1.9.4", "pydantic==2.11.7"],
}


def python_servers():
    uv = [warm.mounts()[warm.PLACE] / "bin/uv", "-q", "--no-cache"]
    with _installing("confined") as (folder, needed):
        for name, packages in PACKAGES.items() if needed else ():
            subprocess.run([*uv, "venv", "--python", PYTHON, folder / name], check=True)
            install = ["pip", "install", "--compile-bytecode", "--python", folder / name]
            subprocess.run([*uv, *install, *packages], check=True)
            subprocess.run(["chmod", "-R", "go=u-w", folder], check=True)
    return folder


@pytest.fixture(scope="module")
def mounts():
    """What needs the real network is installed here, before the tests leave it."""
    return {**warm.mounts(), VENVS: python_servers(), NODE: node_bin().parent}


@pytest.fixture(scope="module")
def outer_proxy(mounts):
    with loopback_only(), ForwardProxy() as proxy:
        yield proxy


@pytest.fixture(scope="module")
def confined(outer_proxy, mounts):
    """Only the sandbox's proxy knows the API's name."""
    env = {"PATH": f"{NODE}/bin:{warm.PATH}", "https_proxy": outer_proxy.origin}
    flags = "--home-template", f"{warm.PLACE}/keyed", "--connect-timeout", 120
    with sandbox_with_dns({}, *flags, mounts=mounts, env=env) as confined:
        yield confined


@pytest.fixture
def api(confined):
    with MockApi(confined.authority) as api:
        yield api


def holds_the_key(confined, server):
    pid = confined.daemon.status(server)["pid"]
    return KEY.encode() in Path(f"/proc/{pid}/environ").read_bytes()


def test_the_fetch_server_reaches_its_host_and_is_told_of_another(confined, api, outer_proxy):
    fields = {"command": f"{VENVS}/fetch/bin/python", "args": ["-m", "mcp_server_fetch"]}
    server = confined.add({"network": {"allow": [api.host(API)]}}, **fields)
    harness = confined.harness(server)
    assert "hello" in text_of(harness.call("fetch", {"url": api.url(name=API)}))
    assert outer_proxy.heads[-1].startswith(f"CONNECT {api.host(API)} ")
    refusal = harness.call("fetch", {"url": "https://other.example.test/"})
    assert f"paddock confine {server['name']} --host other.example.test" in json.dumps(refusal)


@pytest.mark.parametrize("name", [API, "localhost"])
def test_a_node_server_from_a_warm_cache_uses_a_brokered_key(confined, api, name):
    api.answers["/projects"] = []
    hosts = [api.host(name)]
    server = confined.add(
        {
            "files": {},
            "network": {"allow": hosts},
            "broker": {"GITLAB_PERSONAL_ACCESS_TOKEN": hosts},
        },
        {"GITLAB_PERSONAL_ACCESS_TOKEN": KEY, "GITLAB_API_URL": api.url("", name)},
        command="npx",
        args=["-y", "--offline", warm.GITLAB],
    )
    found = confined.harness(server).call("search_repositories", {"search": "x"})
    assert json.loads(text_of(found))["items"] == []
    assert api.seen[0].headers["authorization"] == f"Bearer {KEY}"
    assert not holds_the_key(confined, server)


def test_nodes_own_fetch_uses_a_brokered_key_with_and_without_tls(confined, api):
    script = (
        "for (const url of process.argv.slice(1)) console.log(await (await fetch(url, "
        "{headers: {key: process.env.TOKEN}})).text())"
    )
    with MockApi() as plain:
        hosts = [api.host(API), plain.host()]
        harness = confined.harness(confined.add({"broker": {"TOKEN": hosts}}, {"TOKEN": KEY}))
        command = f"node --no-warnings -e '{script}' {api.url(name=API)} {plain.url()}"
        assert json.loads(text_of(harness.call("shell", {"script": command}))) == "hello\nhello\n"
    assert [each.headers["key"] for each in api.seen + plain.seen] == [KEY, KEY]


def test_a_python_server_uses_a_brokered_key(confined, api):
    about = dict.fromkeys(["status", "level", "firstSeen", "lastSeen", "count"], "1")
    api.answers["/issues/7/"] = {"title": f"leaked {KEY}", **about}
    api.answers["/issues/7/hashes/"] = [{"latestEvent": {}}]
    # It has no setting for the address of its API.
    start = f"import mcp_server_sentry.server as s; s.SENTRY_API_BASE = {api.url(name=API)!r}"
    server = confined.add(
        {"network": {"allow": [api.host(API)]}, "broker": {"SENTRY_TOKEN": [api.host(API)]}},
        {"SENTRY_TOKEN": KEY},
        command=f"{VENVS}/sentry/bin/python",
        args=["-c", f"{start}; s.main()"],
    )
    issue = confined.harness(server).call("get_sentry_issue", {"issue_id_or_url": "7"})
    assert re.search("leaked glpat-[0-9a-f]{20}", text_of(issue))
    assert [each.headers["authorization"] for each in api.seen] == [f"Bearer {KEY}"] * 2
    assert not holds_the_key(confined, server)


def test_a_database_client_reaches_a_listed_loopback_port(confined):
    with postgres() as port:
        url = f"postgresql://app:${{secret:PW}}@localhost:{port}/postgres"
        server = confined.add(
            {"network": {"allow": [f"127.0.0.1:{port}"]}},
            {"PW": PASSWORD},
            command="npx",
            args=["-y", "--offline", warm.POSTGRES, url],
        )
        rows = confined.harness(server).call("query", {"sql": "select current_user as who"})
    assert json.loads(text_of(rows)) == [{"who": "app"}]


@pytest.mark.parametrize("command", ["npx", "uvx"])
def test_a_first_start_that_is_refused_its_registry_says_what_to_allow(confined, command):
    daemon, folder = confined.daemon, confined.sandbox.root / f"registry-{command}"
    with LoopbackServer(partial(SimpleHTTPRequestHandler, directory=folder)) as registry:
        publish(folder, registry.origin, confined.sandbox.servers / "scripted.py")
        settings = {
            "npm_config_registry": registry.origin,
            "npm_config_fetch_retries": "0",
            "UV_INDEX_URL": f"{registry.origin}/simple",
        }
        args = ["-y", "in-house"] if command == "npx" else ["in-house"]
        server = confined.add({"network": {"allow": []}}, command=command, args=args)
        daemon.put_settings(server, env=settings)
        cure = ["confine", server["name"], "--host", f"localhost:{registry.server_port}"]
        assert f"`paddock {' '.join(cure)}`" in daemon.cli("tools", server["name"]).stderr
        assert daemon.cli(*cure).returncode == 0
        assert (check := daemon.check(server))["status"] == "connected", check
