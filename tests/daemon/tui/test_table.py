"""A list that is longer than the screen, and the polls of a TUI that has nothing to show."""

import asyncio
import sys
from pathlib import Path

from paddock_agent.client import AsyncClient
from paddock_agent.tui.parts.environment import EnvironmentView
from tests.support.governing import set_rules
from tests.support.tui import operating, under_asyncio

ECHO = Path(__file__).parents[3] / "benchmarks/echo_server.py"


@under_asyncio
async def test_the_cursor_is_kept_in_view_among_thousands_of_tools(daemon):
    daemon.add("many", command=sys.executable, args=[str(ECHO), "5000"])
    async with operating(daemon) as operator:
        await operator.open("enter", "filler_0 allowed")
        await operator.press("end")
        await operator.sees("filler_4999 allowed", gone=["filler_0 "])
        await operator.press("pageup", "pageup")
        await operator.sees("filler_49", gone=["filler_4999"])
        await operator.press("home", "up")
        await operator.sees("filler_4999 allowed")
        await operator.press("down")
        await operator.sees("echo allowed")


@under_asyncio
async def test_an_idle_poll_is_one_request_and_misses_no_call_between_two(daemon, monkeypatch):
    server = daemon.add_scripted()
    set_rules(
        daemon,
        server,
        {"tools": ["x"], "deny": True, "after": [{"server": "*", "tools": ["echo"]}]},
    )
    harness = daemon.harness()
    harness.request("tools/list")
    sent, send = [], AsyncClient._send
    monkeypatch.setattr(AsyncClient, "_send", lambda c, call: sent.append(call) or send(c, call))
    async with AsyncClient(daemon.runtime_dir) as client:
        view = EnvironmentView(client)
        counts = []
        for _ in range(5):
            sent.clear()
            await view.refresh()
            counts.append(len(sent))
        assert min(counts) == 1
        await asyncio.to_thread(harness.call, "echo", {"text": "quick"})
        await view.refresh()
        assert [mark.tool for mark in view.marks] == ["echo"]
