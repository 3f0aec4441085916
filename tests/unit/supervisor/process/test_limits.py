"""How soon a limit acts, on trio's virtual clock, and what it counts."""

import os
import resource
import sys

import pytest
import trio
import trio.testing

from tests.support.launching import running
from tests.support.waiting import eventually, is_running


async def test_a_server_past_its_limit_is_killed_within_a_second(launcher, mock_clock):
    mock_clock.rate = 0
    async with running(launcher, "sh", "-c", "sleep 60 & echo; wait", processes=1) as server:
        await server.stdout.receive_some()
        assert is_running(server.pid)
        await trio.testing.wait_all_tasks_blocked()
        # The clock then stands still, so no later poll can do the work.
        mock_clock.jump(1)
        await trio.to_thread.run_sync(eventually, lambda: not is_running(server.pid))
        mock_clock.rate = 1
        assert (
            await server.wait_for_exit()
            == "was killed, because it had 2 processes, past its limit of 1"
        )


@pytest.mark.parametrize("growth", ["held = b'x' * (60 << 20)", "os.fork()"])
async def test_an_idle_server_is_not_measured_until_it_runs_again(launcher, monkeypatch, growth):
    code = (
        "import os, threading, time\n"
        f"def grow(): input('ready'); {growth}; time.sleep(60)\n"
        "threading.Thread(target=grow).start()"
    )
    limits = {"memory_mib": 50, "processes": 1}
    async with running(launcher, sys.executable, "-S", "-c", code, **limits) as server:
        await server.stdout.receive_some()
        listings, descendants = [], server.keeper.descendants
        monkeypatch.setattr(
            server.keeper, "descendants", lambda: listings.append(1) or descendants()
        )
        with trio.fail_after(20):
            count = 0
            while not listings or count != len(listings):
                count = len(listings)
                await trio.sleep(0.6)
            await server.stdin.send_all(b"\n")
            assert "past its" in await server.wait_for_exit()


async def test_pages_that_processes_share_count_once(launcher):
    code = "import os; held = b'x' * (40 << 20); os.fork(); os.fork(); print(flush=True); input()"
    async with running(launcher, sys.executable, "-S", "-c", code, memory_mib=100) as server:
        await server.stdout.receive_some()
        assert not await server.is_gone_within(0.8)


async def test_a_family_that_keeps_forking_does_not_outrun_it(launcher, family):
    async with running(launcher, *family.prefix, "sleep", "60", processes=8) as server:
        assert "past its limit of 8" in await server.wait_for_exit()
        assert await server.is_gone_within(30)
        assert family.is_gone()


async def test_a_poll_that_finds_no_free_descriptor_is_made_again(launcher):
    code = "input('ready'); held = b'x' * (60 << 20); input('holding')"
    async with running(launcher, sys.executable, "-S", "-c", code, memory_mib=50) as server:
        await server.stdout.receive_some()
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            await server.stdin.send_all(b"\n")
            await server.stdout.receive_some()
            assert not await server.is_gone_within(1.1)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        # An empty measurement must not pass for an idle server, which is left alone for a minute.
        assert await server.is_gone_within(30)
        assert "past its memory limit of 50 MiB" in await server.wait_for_exit()


WITHOUT_MAIN_THREAD = """
import ctypes, os, signal, threading, time

def hold():
    global held
    while "State:\\tZ" not in open("/proc/self/status").read():
        time.sleep(0.01)
    held = b"x" * (MEGABYTES << 20)
    print(flush=True)
    THEN

def hop():
    threading.Thread(target=hop).start()

signal.signal(signal.SIGTERM, signal.SIG_IGN)
threading.Thread(target=hold).start()
ctypes.CDLL(None).pthread_exit(None)
"""


def without_main_thread(megabytes, then="time.sleep(60)"):
    code = WITHOUT_MAIN_THREAD.replace("MEGABYTES", str(megabytes)).replace("THEN", then)
    return sys.executable, "-S", "-c", code


@pytest.mark.parametrize(
    "then", ["time.sleep(60)", "hop()", "os.fork() and os._exit(0); time.sleep(60)"]
)
async def test_memory_counts_after_the_main_thread_has_exited(launcher, then):
    command = "sh", "-c", '"$@"; sleep 60', "sh", *without_main_thread(120, then)
    async with running(launcher, *command, memory_mib=100) as server:
        assert await server.is_gone_within(20)
        assert "past its memory limit of 100 MiB" in await server.wait_for_exit()


async def test_without_its_main_thread_a_process_is_measured_and_stopped(launcher):
    async with running(launcher, *without_main_thread(40)) as server:
        await server.stdout.receive_some()
        assert server.usage()[0] > 40 << 20
        server.terminate()
    assert not os.path.exists(f"/proc/{server.pid}")


async def test_a_process_that_keeps_changing_its_pid_is_measured(launcher):
    code = "import os\nheld = b'x' * (120 << 20)\nwhile True: os.fork() and os._exit(0)"
    command = "sh", "-c", '"$@"; sleep 60', "sh", sys.executable, "-S", "-c", code
    async with running(launcher, *command, memory_mib=100) as server:
        assert await server.is_gone_within(20)
        assert "past its memory limit of 100 MiB" in await server.wait_for_exit()


async def test_the_limit_holds_while_all_shared_threads_are_taken(launcher):
    threads = trio.to_thread.current_default_thread_limiter()
    for borrower in range(threads.total_tokens):
        threads.acquire_on_behalf_of_nowait(borrower)
    async with running(launcher, "sh", "-c", "sleep 60 & wait", processes=1) as server:
        assert await server.is_gone_within(20)
