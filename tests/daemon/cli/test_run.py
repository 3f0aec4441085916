import json
import signal
import sys

import pytest

from tests.support.daemon import data
from tests.support.terminal import Terminal, running
from tests.support.waiting import eventually

# Prints the number of each signal, and exits with 42 at SIGTERM.
LISTENER = """
import signal, sys
heard = {signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
print("ready", flush=True)
while (number := signal.sigwait(heard)) != signal.SIGTERM:
    print("heard", int(number), flush=True)
sys.exit(42)
"""


def holders(daemon):
    return daemon.status()["lock"]["holders"]


def test_the_run_is_held_and_renewed_while_the_command_lives(daemon, paddock):
    script = 'echo "$PADDOCK_RUN_ID"; read line; exit "$line"'
    with running(daemon, "run", "--ttl", "6", "--json", "sh", "-c", script) as process:
        run = json.loads(process.stdout.readline())
        assert process.stdout.readline().strip() == run["id"]
        assert run["id"] in paddock("add", "x", "--", "y", status=1).stderr
        eventually(lambda: holders(daemon)[0]["expiresAt"] != run["expiresAt"])
        assert process.communicate("7\n") == ("", "")
    assert process.returncode == 7
    assert holders(daemon) == []


@pytest.mark.parametrize(
    ("command", "status"),
    [(["no-such-command"], 127), (["/etc/passwd"], 126), (["sh", "-c", "kill -PIPE $$"], 141)],
)
def test_the_exit_status_is_a_shells(daemon, command, status):
    result = daemon.cli("run", "--", *command)
    assert result.returncode == status, result.stderr
    assert holders(daemon) == []


def test_signals_are_passed_on(daemon):
    with running(daemon, "run", "--", sys.executable, "-Sc", LISTENER) as process:
        assert process.stdout.readline() == "ready\n"
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):
            process.send_signal(number)
            assert process.stdout.readline() == f"heard {number:d}\n"
        process.terminate()
        assert process.wait() == 42
    assert holders(daemon) == []


def test_ctrl_c_reaches_the_command_once(daemon):
    with Terminal(daemon, "run", "--", sys.executable, "-Sc", LISTENER) as terminal:
        terminal.expect("ready")
        # Stopped, `paddock` sees the signal after the command has, so the two cannot merge.
        terminal.kill(signal.SIGSTOP)
        terminal.sendintr()
        terminal.expect("heard 2")
        terminal.kill(signal.SIGCONT)
        terminal.kill(signal.SIGUSR1)
        terminal.expect("heard 10")
        terminal.kill(signal.SIGTERM)
        assert terminal.finish() == 42
    assert terminal.screen.count("heard 2") == 1


def test_a_lost_run_is_reported_and_the_command_goes_on(daemon, paddock):
    with running(daemon, "run", "--ttl", "6", "--", "cat") as process:
        paddock("release", eventually(lambda: holders(daemon))[0]["id"])
        assert "the Run has ended early" in process.stderr.readline()
        assert process.communicate("still here") == ("still here", "")
    assert process.returncode == 0


def test_no_command_starts_during_a_rollback(daemon):
    data(daemon.api.post("rollbacks"), 201)
    result = daemon.cli("run", "--", "echo", "started")
    assert (result.returncode, result.stdout) == (1, "")
    assert "rollback" in result.stderr
