"""A control plane that has only an exec channel, and loses replies on it."""

import asyncio
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import trio

from paddock_agent.client import AsyncClient, Client, PaddockError
from tests.support.daemon import BIN, SERVERS, Daemon, definition
from tests.support.lossy import FAULTS, LossyProxy, dial_stdio

KEYS = {"env": {"API_KEY": "the-key-of-this-tenant", "REGION": "eu"}}
SERVER = definition("scripted", command=sys.executable, args=["-S", str(SERVERS / "scripted.py")])
CONFIGURATION = {"version": 1, "servers": [SERVER | {"material": KEYS}]}


def failure(code):
    return pytest.raises(PaddockError, check=lambda error: error.code == code)


def first_attempts(fault):
    """Chooses the fault for every other request."""
    seen = []
    return lambda line: seen.append(line) or (fault if len(seen) % 2 else None)


def tunnels():
    return [p for p in psutil.Process().children() if "dial-stdio" in p.cmdline()]


def drive_a_sandbox(home, seed):
    """Nothing here retries. Returns the faults that it met."""
    chance = random.Random(seed)
    with (
        Daemon(home, "--environment", f"box{seed}") as daemon,
        LossyProxy(
            daemon, lambda _: chance.choice(FAULTS) if chance.random() < 0.4 else None
        ) as proxy,
        Client(
            command=proxy.command, token=daemon.token("control"), environment_id=f"box{seed}"
        ) as client,
    ):
        assert client.apply_config(CONFIGURATION).created == ["scripted"]
        issued = client.create_token("metrics", "read")
        with client.hold_run(label=f"job {seed}") as run:
            assert "result" in daemon.harness(run.servers[0].id, "http").call("echo", {"text": "a"})
            assert [(h["id"], h["label"]) for h in daemon.status()["lock"]["holders"]] == [
                (run.id, f"job {seed}")
            ]
        client.end_rollback(client.start_rollback().id)

        assert daemon.status()["lock"]["state"] == "free"
        assert [each["id"] for each in daemon.api.get("tokens").json()["data"]] == [issued.id]
        changes = [event["type"] for event in daemon.events() if "by" in event]
        leases = ["lease.acquired", "lease.released"] * 2
        assert changes == ["server.created", "token.created", *leases]

        forked = client.fork(f"child{seed}")
        assert forked.control_token == daemon.token("control")
        assert client.rotate_credentials("scripted", KEYS).missing == []
        assert client.get_status().environment_id == f"child{seed}"
        return proxy.faults


def test_twenty_daemons_end_with_no_orphan_and_no_lost_token(scratch):
    with ThreadPoolExecutor(3) as pool:
        faults = pool.map(lambda seed: drive_a_sandbox(scratch / str(seed), seed), range(20))
        met = [
            (line.split()[1].rpartition("/")[2], fault) for each in faults for line, fault in each
        ]
    assert {fault for _, fault in met} == set(FAULTS)
    after_effect = {route for route, fault in met if "reply" in fault}
    assert after_effect >= {"mcp-config", "tokens", "runs", "rollbacks", "fork", "credentials"}
    assert tunnels() == []


@pytest.mark.own_daemon
def test_a_run_whose_reply_went_with_the_daemon_is_found_after_the_restart(daemon):
    def restart():
        daemon.kill()
        daemon.start()

    with (
        LossyProxy(daemon, first_attempts("lose the reply"), restart) as proxy,
        Client(command=proxy.command, token=daemon.token("control")) as client,
    ):
        run = client.start_run()
    assert [holder["id"] for holder in daemon.status()["lock"]["holders"]] == [run.id]


@pytest.mark.own_daemon
def test_a_fork_can_be_called_again_after_the_client_has_given_up(daemon):
    with (
        LossyProxy(daemon, first_attempts("lose the reply")) as proxy,
        Client(command=proxy.command, token=daemon.token("control"), retry_seconds=0) as client,
    ):
        with failure("no_reply"):
            client.fork("child")
        assert client.fork("child").control_token == daemon.token("control")


@pytest.mark.parametrize(
    "run", [lambda main: asyncio.run(main()), trio.run], ids=["asyncio", "trio"]
)
def test_the_async_client_retries_through_a_command(daemon, run):
    async def main():
        async with AsyncClient(command=proxy.command, token=daemon.token("control")) as client:
            server = await client.create_server(SERVER)
            await client.delete_server(server.id)

    with LossyProxy(daemon, first_attempts("lose the reply")) as proxy:
        run(main)
    assert len(proxy.faults) == 2
    assert len(daemon.events("server.created")) == 1
    assert tunnels() == []


def test_one_command_serves_many_requests_and_a_large_one(daemon):
    pins = {
        f"t{n}": {"digest": "sha256:" + "0" * 64, "definition": {"d": "x" * 9000}}
        for n in range(300)
    }
    with Client(command=dial_stdio(daemon.runtime_dir), token=daemon.token("control")) as client:
        client.add_servers([SERVER | {"settings": {"pinTools": True}, "pins": pins}])
        (tunnel,) = tunnels()
        assert len(client.get_config("scripted").pins) == 300
        assert tunnels() == [tunnel]


def test_a_channel_that_fails_to_open_is_tried_again(daemon, scratch):
    fails_once = f'mkdir {scratch}/failed && exit 255; exec "$@"'
    command = ["sh", "-c", fails_once, "sh", *dial_stdio(daemon.runtime_dir)]
    with Client(command=command, token=daemon.token("control")) as client:
        assert client.list_servers() == []


def test_a_command_that_fails_says_why(scratch):
    def error_of(command, code):
        with (
            Client(command=command, token="t", retry_seconds=0.05) as client,
            failure(code) as caught,
        ):
            client.get_status()
        assert caught.value.remedy.action == "check_command"
        return caught.value.cause

    assert str(scratch) in error_of(dial_stdio(scratch), "daemon_unreachable")
    assert "No such file" in error_of([scratch / "absent"], "daemon_unreachable")
    fail = "echo no such container >&2; exit 1"
    for script, code in (fail, "daemon_unreachable"), (f"sed -n '/^.$/q'; {fail}", "no_reply"):
        cause = error_of(["sh", "-c", script, "hunter2"], code)
        assert "no such container" in cause
        assert "hunter2" not in cause
    with pytest.raises(TypeError):
        Client(command="ssh box paddock dial-stdio", token="t")


def test_dial_stdio_answers_a_caller_that_has_closed_its_input_and_loads_little(daemon):
    done = subprocess.run(
        [
            sys.executable,
            "-X",
            "importtime",
            BIN / "paddock",
            "--runtime-dir",
            daemon.runtime_dir,
            "dial-stdio",
        ],
        input=b"GET /healthz HTTP/1.1\r\nHost: paddock\r\n\r\n",
        capture_output=True,
        timeout=60,
    )
    assert (done.returncode, done.stdout[:12]) == (0, b"HTTP/1.1 200")
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert "click" in loaded
    assert not loaded & {"httpx", "msgspec", "rich", "trio"}
