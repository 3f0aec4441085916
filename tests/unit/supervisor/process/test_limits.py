"""How soon a limit acts, on trio's virtual clock, and what it counts."""

import errno
import sys
from unittest.mock import Mock

import psutil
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
            await server.exited() == "was killed, because it had 2 processes, past its limit of 1"
        )


async def test_pages_that_processes_share_count_once(launcher):
    code = "import os; held = b'x' * (40 << 20); os.fork(); os.fork(); print(flush=True); input()"
    async with running(launcher, sys.executable, "-S", "-c", code, memory_mib=100) as server:
        await server.stdout.receive_some()
        assert not await server.is_gone_within(0.8)


async def test_a_family_that_keeps_forking_does_not_outrun_it(launcher, family):
    async with running(launcher, *family.prefix, "sleep", "60", processes=8) as server:
        assert "past its limit of 8" in await server.exited()
        assert await server.is_gone_within(30)
        assert family.is_gone()


async def test_a_poll_that_finds_no_free_descriptor_is_made_again(launcher, monkeypatch):
    too_much = Mock(rss=1 << 30, pss=1 << 30)
    readings = [OSError(errno.EMFILE, "Too many open files"), *[too_much] * 8]
    monkeypatch.setattr(psutil.Process, "memory_info", Mock(side_effect=readings))
    monkeypatch.setattr(psutil.Process, "memory_full_info", Mock(return_value=too_much))
    async with running(launcher, "sleep", "60", memory_mib=100) as server:
        assert "past its memory limit of 100 MiB" in await server.exited()
