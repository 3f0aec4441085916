"""Three commands take popular servers from Claude Code's file to a safe set-up that works."""

import contextlib
import json
from pathlib import Path

import psutil
import pytest

from paddock_protocol.package_commands import read_command
from paddock_protocol.presets import presets
from tests.outside.popular.mocks import KEYS
from tests.outside.popular.servers import SERVERS, do_work, set_up
from tests.support.users import needs_root

pytestmark = [needs_root, pytest.mark.timeout(1200)]

DATABASES = ["postgres", "postgres-private-name"]


@pytest.fixture(scope="module")
def servers(machine, network):
    return set_up(machine, network)


@pytest.fixture(scope="module")
def report(machine, servers):
    """Runs the three commands, and gives what `secure` reported, by server."""
    # The answer is to the warning that `ps` shows a key among the arguments.
    machine.paddock("import", "claude", "--yes")
    secured = json.loads(machine.paddock("secure", "--yes", "--json"))
    machine.paddock("harness", "claude", "--replace")
    return {server["name"]: server for server in secured["servers"]}


def test_each_preset_is_tried_here():
    commands = (server.command.split() for server in SERVERS.values())
    assert {read_command(command, args).keys[0] for command, *args in commands} == presets().keys()


def test_nothing_is_undone_and_only_the_database_password_stays_with_its_server(report):
    steps = [(name, step) for name, server in report.items() for step in server["steps"]]
    left = [(name, step) for name, step in steps if step["state"] != "applied"]
    assert [(name, step["part"], step["state"]) for name, step in left] == [
        (name, "broker", "open") for name in DATABASES
    ], left


@pytest.mark.parametrize("name", SERVERS)
def test_it_is_locked_confined_and_brokered_and_does_real_work(machine, servers, report, name):
    with contextlib.closing(machine.connect(name)) as harness:
        do_work(harness, servers[name])
        (status,) = (each for each in machine.daemon.status()["servers"] if each["name"] == name)
        process = psutil.Process(status["pid"])
        held = b"".join(
            Path(f"/proc/{each.pid}/{part}").read_bytes()
            for each in (process, *process.children())
            for part in ("environ", "cmdline")
        )
    assert [key for key in KEYS.values() if key.encode() in held] == []
    assert status["package"]["installed"]
    assert "files" in status["confinement"]
    assert status["confinement"]["network"]["allow"] == servers[name].hosts
    assert machine.daemon.get(status, "config")["pins"]


def test_a_second_run_changes_nothing_and_doctor_names_what_is_left(machine, report):
    before = machine.paddock("export")
    machine.paddock("secure", "--yes")
    assert machine.paddock("export") == before
    findings = json.loads(machine.paddock("doctor", "--json", status=1))["findings"]
    assert {(each["code"], each["server"]) for each in findings if "server" in each} == {
        (code, name) for code in ("not_brokered", "secret_in_ps") for name in DATABASES
    }
    assert "locked, confined, brokered" in machine.paddock("list")
