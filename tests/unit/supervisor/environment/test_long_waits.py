"""Hours pass on trio's virtual clock, with the supervisor in this process and a real server."""

import datetime
import json
import os
from functools import partial

import pytest
import trio

from paddock_agent.gateway.intake import post, read
from paddock_protocol import shapes
from paddock_protocol.jsonrpc import Request
from paddock_supervisor.base.buffers import Outbox
from paddock_supervisor.downstream.session import SessionOptions
from paddock_supervisor.environment import lifecycle
from paddock_supervisor.environment.statuses import status_of
from tests.support.harness import META, MODERN

HOUR = 3600
ELICIT = {"name": "ask", "arguments": {"method": "elicitation/create"}}


class Peer:
    def __init__(self, environment, **options):
        self.session = environment.sessions.open("s", SessionOptions(**options))
        self.outbox = Outbox(environment.budget)

    def send(self, **message):
        given = read(json.dumps(message).encode())
        if isinstance(given, Request):
            self.session.submit(given, self.outbox, None, partial(post, self.outbox))
        else:
            self.session.accept(given)

    async def receive(self):
        received = []

        async def keep(line):
            received.append(json.loads(line))

        await self.outbox.wait_for_news()
        await self.outbox.write_some(keep)
        return received[0]


async def pass_time(clock, seconds):
    clock.jump(seconds)
    await trio.testing.wait_all_tasks_blocked()


async def test_a_call_that_is_silent_for_an_hour_completes(environment, mock_clock):
    peer = Peer(environment)
    params = {"name": "ask", "arguments": {"method": "wait"}}
    peer.send(id=1, method="tools/call", params=params)
    question = await peer.receive()
    await pass_time(mock_clock, HOUR + 1)
    peer.send(id=question["id"], result={})
    assert "result" in await peer.receive()


async def test_an_http_session_ends_after_an_hour_at_rest(environment, mock_clock):
    abandoned, revisited, busy = (Peer(environment).session for _ in range(3))
    for session in (revisited, abandoned, busy):
        environment.sessions.mark_idle(session)
    environment.sessions.mark_busy(busy)
    await pass_time(mock_clock, HOUR - 60)
    assert not abandoned.closed
    environment.sessions.mark_busy(revisited)
    environment.sessions.mark_idle(revisited)
    await pass_time(mock_clock, 120)
    assert [session.closed for session in (abandoned, revisited, busy)] == [True, False, False]


@pytest.mark.parametrize("keep_running", [False, True])
async def test_a_projects_process_stops_ten_minutes_after_its_last_session(
    environment, mock_clock, scratch, keep_running
):
    await environment.editor.patch("s", {"settings": {"keepRunning": keep_running}}, dry_run=False)
    server, folders = environment.registry.find("s"), {}
    for name in ("left", "revisited", "busy"):
        folders[name] = str(scratch / name)
        os.mkdir(folders[name])

    async def visit(cwd):
        peer = Peer(environment, cwd=cwd)
        peer.send(id=1, method="tools/call", params={"name": "echo", "arguments": {"text": ""}})
        assert "result" in await peer.receive()
        return peer.session

    def running():
        return {each.folder for each in server.revision.links.connections if not each.ending}

    workdir = environment.launcher.folders.workdir
    await visit(folders["busy"])
    for folder in (workdir, folders["left"], folders["revisited"]):
        (await visit(folder)).close()
    await pass_time(mock_clock, 540)
    assert running() == {workdir, *folders.values()}
    (await visit(folders["revisited"])).close()
    await pass_time(mock_clock, 120)
    assert {workdir, *folders.values()} - running() == (
        set() if keep_running else {folders["left"]}
    )
    await visit(folders["left"])


async def test_a_parked_call_expires(environment, mock_clock):
    peer, server = Peer(environment), environment.registry.find("s")
    meta = {META + "protocolVersion": MODERN, META + "clientCapabilities": {"elicitation": {}}}
    peer.send(id=1, method="tools/call", params=ELICIT | {"_meta": meta})
    state = (await peer.receive())["result"]["requestState"]
    await pass_time(mock_clock, 0)
    assert (await status_of(server)).calls_in_flight == 1
    await pass_time(mock_clock, HOUR)
    assert (await status_of(server)).calls_in_flight == 0
    peer.send(id=2, method="tools/call", params=ELICIT | {"_meta": meta, "requestState": state})
    assert (await peer.receive())["error"]["code"] == -32602


async def test_a_lease_ends_in_time_though_the_clock_is_set_back(
    environment, mock_clock, monkeypatch
):
    await environment.lock.acquire("run", 2)
    monkeypatch.setattr(lifecycle, "now", lambda: shapes.now() - datetime.timedelta(days=1))
    assert environment.lock.leases.held_for("run")
    mock_clock.jump(2)
    await environment.lock.require_free()
