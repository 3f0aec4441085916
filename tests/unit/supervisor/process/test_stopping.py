"""How a server's tree ends while the daemon lives."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import trio

from paddock_supervisor.process.keeper import tree
from tests.support.launching import running
from tests.support.waiting import PATIENCE, eventually, is_running


@contextlib.asynccontextmanager
async def settled(launcher, family, script):
    """The family is in place, and the server has become this shell script."""
    command, *args = *family.prefix, "sh", "-c", script
    async with running(launcher, command, *args) as server:
        await trio.to_thread.run_sync(eventually, lambda: "started" in family.notes)
        yield server


@pytest.mark.parametrize(
    ("script", "ending"),
    [
        ("exit 0", "exited with status 0"),
        ("exit 3", "exited with status 3"),
        ("exit 255", "exited with status 255"),
        ("kill -KILL $$", "was killed by SIGKILL"),
        ("kill -TERM 0", "was killed by SIGTERM"),
    ],
)
async def test_an_exit_is_seen_while_a_descendant_holds_the_pipes(launcher, script, ending):
    async with running(launcher, "sh", "-c", f"sleep 60 & {script}") as server:
        assert await server.wait_for_exit() == ending
        assert await server.stderr.receive_some() == b""


@pytest.mark.parametrize(
    ("script", "ending"),
    [
        ("echo; cat; echo bye", "exited with status 0"),
        ("trap 'echo bye; exit 7' TERM; echo; sleep 60 & wait", "exited with status 7"),
        ("trap 'echo bye' TERM; echo; while :; do sleep 1 & wait; done", "was killed by SIGKILL"),
    ],
)
async def test_a_stop_goes_from_end_of_file_to_term_to_kill(launcher, script, ending):
    async with running(launcher, "sh", "-c", script) as server:
        await server.stdout.receive_some()
        await server.stop()
        assert not is_running(server.pid)
        assert await server.wait_for_exit() == ending
        assert await server.stdout.receive_some() == b"bye\n"


@pytest.mark.parametrize("shell", ["sh", "bash --posix"])
@pytest.mark.parametrize(("children", "is_swept"), [("children", False), ("no-such-file", True)])
def test_a_sweep_is_left_out_only_if_the_keeper_is_known_to_have_no_child(
    scratch, shell, children, is_swept
):
    script = Path(tree.__file__).with_name("wait.sh").read_text()
    (scratch / "wait.sh").write_text(script.replace("-self/children", f"-self/{children}"))
    (scratch / "run.sh").write_text('[ "$1" = sweep ] && exec touch swept; exit 3')
    subprocess.run(f"{shell} wait.sh sh run.sh 4>status", shell=True, cwd=scratch, check=True)
    assert (scratch / "status").read_text() == "3\n"
    assert (scratch / "swept").exists() == is_swept


async def test_cancellation_takes_the_whole_tree_and_asks_first(launcher, family):
    with trio.CancelScope() as scope:
        async with settled(launcher, family, "exec cat"):
            scope.cancel()
            await trio.sleep_forever()
    assert family.is_gone()
    assert "goodbye" in family.notes


async def test_kill_lets_nobody_say_goodbye(launcher, family):
    async with settled(launcher, family, f"cat; echo goodbye >> {family.witness}") as server:
        server.kill()
    assert await server.wait_for_exit() == "was killed by SIGKILL"
    assert family.is_gone()
    assert family.notes == ["started"]


async def test_a_killed_keeper_leaks_nothing_and_harms_no_other(launcher, family):
    async with (
        settled(launcher, family, "exec sleep 60") as server,
        running(launcher, "cat") as neighbour,
    ):
        with subprocess.Popen("cat", stdin=subprocess.PIPE) as unrelated:
            psutil.Process(server.pid).parent().kill()
            assert "its keeper was killed by SIGKILL" in await server.wait_for_exit()
            assert family.is_gone()
            assert unrelated.poll() is None
        await neighbour.stdin.send_all(b"here")
        assert await neighbour.stdout.receive_some() == b"here"


async def test_a_frozen_keeper_cannot_hold_up_a_stop(launcher, family):
    async with settled(launcher, family, "exec sleep 60") as server:
        psutil.Process(server.pid).parent().suspend()
    assert family.is_gone()


async def test_orphans_are_reaped_while_the_server_runs(launcher):
    async with running(launcher, "sh", "-c", "(true & echo $!); cat") as server:
        orphan = int(await server.stdout.receive_some())
        await trio.to_thread.run_sync(eventually, lambda: not psutil.pid_exists(orphan))
        assert is_running(server.pid)


async def test_usage_counts_orphans_and_a_keeper_costs_little(launcher, family):
    hog = "import os; held = b'x' * (32 << 20); os.fork() or (print(flush=True), os.read(0, 1))"
    script = f'{family.prefix[0]} -c "{hog}"; cat'
    async with running(launcher, "sh", "-c", script) as server:
        await server.stdout.receive_some()
        memory, seconds = server.usage()
        assert 16 << 20 < memory < 64 << 20
        assert 0 < seconds < PATIENCE
        assert psutil.Process(server.pid).parent().memory_full_info().uss < 1 << 20
    assert server.usage() == (0, 0)


def test_a_recycled_pid_is_not_signalled():
    with subprocess.Popen("cat", stdin=subprocess.PIPE) as stranger:
        earlier_holder = tree.Process(stranger.pid)
        earlier_holder.started -= 1
        earlier_holder.send(signal.SIGKILL)
    assert stranger.returncode == 0


def test_a_tree_is_killed_on_a_kernel_without_child_lists_or_pidfds(monkeypatch, scratch):
    monkeypatch.setattr(tree, "_KERNEL_LISTS_CHILDREN", False)
    monkeypatch.delattr(signal, "pidfd_send_signal", raising=False)
    odd_name = scratch / "a) R 1 (\n"
    odd_name.symlink_to("/bin/sh")
    script = "(sleep 60 & echo $!; wait) & wait"
    with subprocess.Popen([odd_name, "-c", script], stdout=subprocess.PIPE) as root:
        grandchild = int(root.stdout.readline())
        assert root.pid in tree.child_pids(os.getpid())
        top = tree.Process(root.pid)
        tree.kill([top, *top.descendants()])
    assert root.returncode == -signal.SIGKILL
    eventually(lambda: not is_running(grandchild))
