"""A network limit under a baseline, and on a server that has a process for each folder."""

import json
import tempfile
from pathlib import Path

import pytest

from tests.support.confined import answer
from tests.support.daemon import data
from tests.support.internet import ADDRESS, loopback_only
from tests.support.name_server import PublicApi, sandbox_with_dns
from tests.support.users import needs_root

pytestmark = needs_root

API, DATABASE, OUTSIDE = "api.example.test", "db.example.test", "outside.example.test"
BASELINE = [API, f"{API}:8080", f"{DATABASE}:5432"]


@pytest.fixture(scope="module")
def confined():
    with loopback_only(), tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        baseline = Path(folder, "baseline.json")
        baseline.write_text(json.dumps({"confinement": {"network": {"allow": BASELINE}}}))
        names = dict.fromkeys((API, DATABASE, OUTSIDE), ADDRESS)
        with sandbox_with_dns(names, "--baseline", baseline) as confined, PublicApi(80):
            yield confined


def suggested_hosts(confined, server):
    return [event.get("remedy", {}).get("values") for event in confined.denials(server)]


def foresee(confined, server, limits):
    url = f"mcp-servers/{server['id']}/config?dryRun=true"
    preview = data(confined.daemon.api.patch(url, json={"confinement": limits}))
    return {each["code"] for each in preview["consequences"]}


@pytest.mark.parametrize("limits", [{}, {"network": {"allow": ["*", f"{API}:9090"]}}])
def test_no_command_is_suggested_for_a_host_that_the_baseline_refuses(confined, limits):
    server = confined.add(limits)
    harness = confined.harness(server)
    assert answer(harness, "fetch", url=f"http://{API}/") == "hello"
    for host in (OUTSIDE, f"{API}:9090", "127.0.0.1"):
        assert harness.call("fetch", {"url": f"http://{host}/"})["result"]["isError"]
    assert suggested_hosts(confined, server) == [None] * 3
    assert OUTSIDE not in confined.name_server.asked


def test_a_suggested_host_has_the_port_that_the_baseline_allows(confined):
    server = confined.add({"network": {"allow": []}})
    confined.harness(server).call("fetch", {"url": f"http://{DATABASE}:5432/"})
    assert suggested_hosts(confined, server) == [[f"{DATABASE}:5432"]]


def test_a_server_may_listen_on_a_port_that_only_the_baseline_lists(confined):
    harness = confined.harness(confined.add({"network": {"allow": [API]}}))
    listen = "import socket; socket.create_server(('127.0.0.1', 8080))"
    assert answer(harness, "shell", script=f'/usr/bin/python3 -c "{listen}"') == ""


def test_a_dry_run_judges_hosts_and_brokers_with_the_baseline(confined):
    server = confined.add({}, {"TOKEN": "a-key-0123456789"})
    confined.daemon.put_settings(server, runAs="server")
    assert "host_outside_baseline" in foresee(confined, server, {"network": {"allow": [OUTSIDE]}})
    unreachable = foresee(confined, server, {"broker": {"TOKEN": [OUTSIDE]}})
    assert unreachable & {"host_outside_baseline", "host_not_allowed"} == {"host_outside_baseline"}
    brokered = foresee(confined, server, {"broker": {"TOKEN": [API]}})
    assert not brokered & {"cannot_start", "host_outside_baseline"}


def test_a_change_of_hosts_reaches_the_process_of_every_folder(confined):
    server, daemon = confined.add({"network": {"allow": []}}), confined.daemon
    confined.sandbox.as_agent("mkdir one two")
    folders = [confined.sandbox.workspace / name for name in ("one", "two")]
    harnesses = [daemon.harness(server["id"], "http", cwd=each) for each in folders]

    def change_and_fetch(flag, host):
        assert daemon.cli("confine", server["name"], flag, host).returncode == 0
        replies = [each.call("fetch", {"url": f"http://{host}/"}) for each in harnesses]
        return [not reply["result"]["isError"] for reply in replies]

    def pids():
        return {answer(each, "whoami")["pid"] for each in harnesses}

    first = pids()
    assert change_and_fetch("--host", API) == [True, True]
    assert change_and_fetch("--drop", API) == [False, False]
    assert (len(first), pids()) == (2, first)
    with PublicApi(8080):
        assert change_and_fetch("--host", f"{API}:8080") == [True, True]
