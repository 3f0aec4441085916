"""The installed units under a real systemd. The tests share one guest, and run in this order."""

import json

import pytest

from tests.outside.boot.image import NPX_SERVER, UVX_SERVER
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(3600)

EMULATED_PATIENCE = 300
V8_OPTIMIZED = 16
FAMILY_IS_GONE = "flock --nonblock /workspace/witness true"


def add(guest, name, command):
    guest.run(f"paddock add {name} -- {command}", "operator-user")


def tokens(guest):
    return guest.run("cat /run/paddock/*.token")


def await_restart(guest, restarts):
    eventually(lambda: int(guest.service("NRestarts")) > restarts, EMULATED_PATIENCE)
    eventually(lambda: guest.service("ActiveState") == "active", EMULATED_PATIENCE)


def test_it_starts_at_boot(guest):
    assert guest.service("ActiveState") == "active"
    assert guest.service("NRestarts") == "0"
    assert guest.run("ls /sys/class/net") == "lo"
    assert guest.run(f"ps -o user= {guest.service('MainPID')}") == "paddock"
    print("\n", guest.run("systemd-analyze security paddock.service | tail -1"))


def test_an_unprivileged_user_calls_a_tool(guest):
    add(guest, "scripted", "python3 /opt/scripted.py")
    server = json.loads(guest.call("scripted", "whoami"))
    assert (server["cwd"], server["env"]["HOME"]) == ("/workspace", "/var/lib/paddock-server")
    assert guest.run(f"ps -o user:20=,supgrp:40= {server['pid']}").split() in (
        ["paddock-server", "paddock-server,agent"],
        ["paddock-server", "agent,paddock-server"],
    )
    held = guest.run(f"grep -E '^Cap(Inh|Prm|Eff|Amb)' /proc/{server['pid']}/status | cut -f2")
    assert held.split() == ["0" * 16] * 4
    assert guest.paddock("status")["servers"][0]["memoryBytes"] > 1 << 20


@pytest.mark.parametrize("user", ["agent", "paddock-server"])
def test_the_secrets_are_out_of_reach(guest, user):
    connect = "import socket; socket.socket(socket.AF_UNIX).connect('/run/paddock/control.sock')"
    for command in (
        f'python3 -c "{connect}"',
        "cat /run/paddock/control.token",
        "ls /run/paddock/state",
        "ls /var/lib/paddock",
        f"cat /proc/{guest.service('MainPID')}/environ",
    ):
        assert "Permission denied" in guest.attempt(command, user)[2], command


def test_npx_runs_a_server_that_writes_to_the_workspace(guest):
    add(guest, "files", f"npx --offline --yes {NPX_SERVER} /workspace")
    guest.call("files", "write_file", path="/workspace/note", content="from the server")
    edited = guest.run("echo ', and the agent' >> /workspace/note && cat /workspace/note", "agent")
    assert edited == "from the server, and the agent"


def test_uvx_runs_a_server(guest):
    add(guest, "time", f"uvx --offline --no-index --find-links /opt/wheels {UVX_SERVER}")
    assert json.loads(guest.call("time", "get_current_time", timezone="UTC"))["timezone"] == "UTC"


def test_a_jit_compiles(guest):
    program = (
        "const f = x => x + 1; %PrepareFunctionForOptimization(f); f(1); "
        "%OptimizeFunctionOnNextCall(f); f(2); "
        f"console.log((%GetOptimizationStatus(f) & {V8_OPTIMIZED}) > 0)"
    )
    script = f'node --allow-natives-syntax -e "{program}" > jit; exec python3 /opt/scripted.py'
    add(guest, "jit", f"sh -c '{script}'")
    guest.call("jit", "echo")
    assert guest.run("cat /workspace/jit") == "true"


def test_it_recovers_from_sigkill(guest):
    guest.run("touch /workspace/witness", "agent")
    guest.run("chmod g+w /workspace/witness")
    add(guest, "family", "python3 /opt/family.py /workspace/witness python3 /opt/scripted.py")
    guest.call("family", "echo")
    assert guest.attempt(FAMILY_IS_GONE)[0] != 0
    before = tokens(guest), [server["id"] for server in guest.paddock("list")]

    guest.run(f"kill -KILL {guest.service('MainPID')}")
    guest.run("flock --wait 10 /workspace/witness true")
    assert guest.call("scripted", "echo", text="back") == "back"
    await_restart(guest, 0)
    assert (tokens(guest), [server["id"] for server in guest.paddock("list")]) == before


def test_the_watchdog_replaces_a_daemon_that_hangs(guest):
    restarts = int(guest.service("NRestarts"))
    guest.run(f"kill -STOP {guest.service('MainPID')}")
    await_restart(guest, restarts)
    assert "Watchdog timeout" in guest.run("journalctl -u paddock -o cat | grep -i watchdog")
    assert guest.call("scripted", "echo", text="back") == "back"


def test_a_stop_is_clean_and_a_client_starts_it_again(guest):
    guest.call("family", "echo")
    guest.run("systemctl stop paddock.service")
    assert (guest.service("Result"), guest.service("ExecMainStatus")) == ("success", "0")
    guest.run(FAMILY_IS_GONE)
    assert guest.call("scripted", "echo", text="activated") == "activated"


def test_a_reboot_keeps_the_servers_and_no_token(guest):
    names, old_tokens = {server["name"] for server in guest.paddock("list")}, tokens(guest)
    guest.run("systemd-run --on-active=1 --timer-property=AccuracySec=1 systemctl reboot")
    guest.await_boot()
    assert {server["name"] for server in guest.paddock("list")} == names
    assert guest.paddock("status")["seededFromMirror"]
    assert not set(tokens(guest).split()) & set(old_tokens.split())
    assert guest.call("scripted", "echo", text="rebooted") == "rebooted"
