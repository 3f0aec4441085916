"""On a laptop, a person runs `paddock serve` with no flags, and secures servers that are in use."""

import contextlib
import json
import os
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.outside.popular.conftest import AS_AGENT, PATH, TRUST, Machine
from tests.outside.popular.servers import do_work, set_up
from tests.support.daemon import BIN
from tests.support.users import AGENT, needs_root
from tests.support.waiting import eventually

pytestmark = [needs_root, pytest.mark.timeout(1200)]


@pytest.fixture
def laptop(network):
    """The umask is 002, and the user has a group of their own, as on Debian or Ubuntu."""
    with (
        tempfile.TemporaryDirectory(prefix="paddock-") as root,
        tempfile.TemporaryDirectory(dir="/dev/shm") as session_dir,
    ):
        os.chown(session_dir, AGENT.uid, AGENT.uid)
        machine = Machine(Path(root), network.authority, network.programs, network.internet.sites)
        Path(root, "group").write_text(f"root:x:0:\n{AGENT.name}:x:{AGENT.uid}:\n")
        launcher = machine.sandbox.daemon().launcher
        with_mounts = launcher[: launcher.index("setpriv")]
        env = {"PATH": PATH, "HOME": machine.home, "XDG_RUNTIME_DIR": session_dir, **TRUST}
        command = [
            *(*with_mounts, *AS_AGENT, "env", "-i", f"--chdir={machine.home}"),
            *(*(f"{name}={value}" for name, value in env.items()), BIN / "paddock", "serve"),
        ]
        with subprocess.Popen(command) as process:
            try:
                runtime_dir = Path(session_dir, "paddock")
                eventually((runtime_dir / "endpoints.json").exists)
                machine.daemon = SimpleNamespace(process=process, runtime_dir=runtime_dir)
                yield machine
            finally:
                process.terminate()


def test_servers_that_ran_free_are_secured_and_keep_their_data(laptop, network):
    servers = set_up(laptop, network, ["github", "git", "memory", "playwright"])
    laptop.paddock("import", "claude", "--unconfined")
    laptop.paddock("edit", "memory", "--install", "launcher")
    earlier = [{"name": "Grace", "entityType": "person", "observations": ["sails"]}]
    laptop.paddock("call", "memory", "create_entities", f"entities:={json.dumps(earlier)}")

    report = json.loads(laptop.paddock("secure", "--yes", "--json"))["servers"]
    assert {step["state"] for server in report for step in server["steps"]} == {"applied"}, report
    laptop.paddock("harness", "claude", "--replace")
    assert laptop.paddock("list").count("locked, confined") == len(servers)
    assert "sails" in laptop.paddock("call", "memory", "read_graph")
    for name, server in servers.items():
        with contextlib.closing(laptop.connect(name)) as harness:
            do_work(harness, server)
