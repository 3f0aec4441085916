"""`paddock serve` as process 1 of a namespace, as in an image that has no init."""

import signal
import subprocess

import psutil
import pytest

from tests.support.daemon import Daemon
from tests.support.harness import text_of
from tests.support.users import needs_root
from tests.support.waiting import eventually, is_running

pytestmark = needs_root

AS_PROCESS_ONE = ["unshare", "--pid", "--kill-child", "--mount-proc"]


@pytest.fixture
def daemon(start_daemon):
    """Its `process` is `unshare`, which exits as process 1 does."""
    daemon = start_daemon(launcher=AS_PROCESS_ONE)
    (daemon.first,) = psutil.Process(daemon.process.pid).children()
    (daemon.itself,) = daemon.first.children()
    yield daemon
    if daemon.process.poll() is None:
        daemon.first.terminate()
        assert daemon.process.wait(30) == 0


def orphan(daemon, command):
    """Started from outside, as `docker exec` starts an agent, and left by its parent."""
    before = set(daemon.first.children())
    enter = ["nsenter", f"--target={daemon.first.pid}", "--pid"]
    subprocess.run([*enter, "setsid", "--fork", *command], check=True)
    (adopted,) = eventually(lambda: set(daemon.first.children()) - before)
    return adopted


def test_it_reaps_the_agents_orphans_and_never_kills_them(daemon, family):
    family.add_to(daemon, obeys=True)
    agents = orphan(daemon, ["sleep", "120"])
    (keeper,) = daemon.itself.children()
    keeper.kill()
    assert family.goes_in_time()
    assert eventually(lambda: "result" in daemon.harness().call("echo"))
    assert is_running(agents.pid)
    agents.kill()
    eventually(lambda: not agents.is_running())
    assert text_of(daemon.harness().call("echo", {"text": "still here"})) == "still here"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_process_one_stops_the_servers_in_order(daemon, family, number):
    family.add_to(daemon, obeys=number == signal.SIGINT)
    daemon.first.send_signal(number)
    assert daemon.process.wait(30) == 0
    assert family.is_gone()
    assert "goodbye" in family.notes


def test_a_killed_daemon_is_started_again_and_the_agent_lives_on(daemon, family):
    family.add_to(daemon)
    agents, ready = orphan(daemon, ["sleep", "120"]), daemon.runtime_dir / "endpoints.json"
    for _ in range(2):
        (running,) = (each for each in daemon.first.children() if "serve" in each.cmdline())
        running.kill()
        eventually(lambda: not ready.exists())
        assert family.goes_in_time()
        eventually(ready.exists)
    assert is_running(agents.pid)
    assert text_of(daemon.harness().call("echo", {"text": "back"})) == "back"


def test_a_signal_between_two_daemons_ends_the_namespace(daemon):
    daemon.itself.kill()
    eventually(lambda: "started again" in daemon.log)
    daemon.first.terminate()
    assert daemon.process.wait(30) in (0, 128 + signal.SIGTERM)


def test_a_daemon_that_cannot_start_at_all_ends_the_namespace(scratch):
    flags = "--control-token-file", scratch / "missing"
    assert "missing" in Daemon(scratch, *flags, launcher=AS_PROCESS_ONE).refusal_to_start()
