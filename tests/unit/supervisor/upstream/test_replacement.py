"""When one connection takes another's place, on the virtual clock."""

import math
from types import SimpleNamespace

import pytest
import trio
from msgspec import structs

from paddock_protocol import eras, rawjson
from paddock_protocol.errors import Unavailable
from paddock_protocol.jsonrpc import Reply
from paddock_supervisor.upstream.states import State
from tests.support.wired_links import Harness, WiredServer

ROTATED = Unavailable("rotated")


async def time_out_a_listing(server):
    with pytest.raises(Unavailable, match="did not answer tools/list in 30 s"):
        await server.list_tools()


async def test_a_process_that_answers_no_probe_is_replaced(nursery, autojump_clock):
    server = WiredServer(nursery)
    await server.connect()
    server.wires[0].frozen = True
    await time_out_a_listing(server)
    assert "did not answer tools/list" in server.monitor.failure.message
    await trio.sleep(12)
    assert "ping" in server.wires[0].methods
    assert (len(server.wires), server.running, server.monitor.failure) == (2, 1, None)
    assert "has stopped answering" in server.monitor.last_failure.cause
    assert server.monitor.metrics.restarts == 1


@pytest.mark.parametrize("reply", [{}, {"error": {"code": -32601, "message": "no ping"}}])
async def test_any_reply_to_the_probe_keeps_the_process(nursery, reply, autojump_clock):
    server = WiredServer(nursery)
    server.results["ping"] = reply
    del server.results["tools/list"]
    await time_out_a_listing(server)
    await trio.sleep(25)
    assert (len(server.wires), server.running, server.monitor.failure) == (1, 1, None)


async def test_a_process_that_answers_the_probe_with_a_null_id_is_kept(nursery, autojump_clock):
    server = WiredServer(nursery)
    await server.connect()
    server.wires[0].frozen = True
    await time_out_a_listing(server)
    await trio.sleep(1)
    server.wires[0].say(id=None, error={"code": -32601, "message": "no ping"})
    await trio.sleep(25)
    assert (len(server.wires), server.running) == (1, 1)


async def test_a_silent_call_keeps_its_process_until_it_is_cancelled(nursery, autojump_clock):
    server = WiredServer(nursery)
    call = await server.begin_call()
    server.wires[0].frozen = True
    await time_out_a_listing(server)
    await trio.sleep(300)
    assert (call.outcome, len(server.wires)) == (None, 1)
    assert server.monitor.failure is not None
    call.cancel()
    await trio.sleep(12)
    assert (len(server.wires), server.running) == (2, 1)


async def test_a_replaced_process_ends_its_calls_and_gets_no_new_one(nursery, autojump_clock):
    server = WiredServer(nursery, start_seconds=5)
    call = await server.begin_call()
    [old] = server.links.replace(ROTATED)
    assert server.links.connect_at_once(None, math.inf) is None
    nursery.start_soon(server.begin_call)
    await trio.sleep(29)
    assert (len(server.wires), old.state) == (1, State.READY)
    server.wires[0].finish_call()
    await trio.sleep(7)
    assert isinstance(call.outcome, Reply)
    assert old.state is State.GONE
    assert [wire.methods.count("tools/call") for wire in server.wires] == [1, 1]
    assert server.monitor.last_failure is None


async def test_a_replaced_process_gets_thirty_seconds(nursery, autojump_clock):
    server = WiredServer(nursery)
    call = await server.begin_call()
    [old] = server.links.replace(ROTATED)
    await old.wait_until_gone()
    assert (trio.current_time(), call.outcome.message) == (31, "rotated")


async def begin_task(server, status, era="legacy"):
    """Returns a function that gives what a request about the task would be answered with."""
    call = await server.begin_call()
    state = {"taskId": "t", "status": "working"}
    result = {"task": state} if era == "legacy" else {"resultType": "task", **state}
    server.wires[0].say(id=call.id, result=result)
    server.results["tasks/get"] = {"taskId": "t", "status": status}
    server.results["tasks/result"] = {"content": ["x" * 100_000]}
    params = {"taskId": rawjson.raw("t")}
    return lambda method: server.links.find_task(
        None, call.session, SimpleNamespace(method=method, params=params)
    )


async def test_a_task_that_outlasts_the_thirty_seconds_fails_with_the_cause(
    nursery, autojump_clock
):
    server = WiredServer(nursery)
    find = await begin_task(server, "working")
    [old] = server.links.replace(ROTATED)
    await trio.sleep(29)
    assert find("tasks/get")[1].states is old
    await trio.sleep(2)
    with pytest.raises(Unavailable, match="rotated"):
        find("tasks/get")


@pytest.mark.parametrize("era", ["legacy", "modern"])
async def test_a_remote_task_delays_no_call_and_a_modern_one_outlasts_its_connection(
    nursery, autojump_clock, era
):
    server = WiredServer(nursery, process=False)
    find = await begin_task(server, "working", era)
    [old] = server.links.replace(ROTATED)
    await server.begin_call()
    assert (trio.current_time(), find("tasks/get")[1].states) == (0, old)
    await old.wait_until_gone()
    if era == "modern":
        assert find("tasks/get") is None, "the new connection is asked"
    else:
        with pytest.raises(Unavailable, match="rotated"):
            find("tasks/get")


@pytest.mark.parametrize("until", ["an hour has passed", "the server is cut off"])
async def test_a_tasks_result_is_kept_within_the_budget_until(nursery, autojump_clock, until):
    server = WiredServer(nursery)
    find = await begin_task(server, "completed")
    server.links.replace(ROTATED)
    await trio.sleep(2)
    assert (len(server.wires), server.running) == (2, 1)
    await trio.sleep(3590)
    assert b"xxx" in bytes(find("tasks/result").result)
    assert server.wires[0].budget.used > 100_000
    if until == "the server is cut off":
        server.links.interrupt(Unavailable("suspended"))
    await trio.sleep(1 if until == "the server is cut off" else 10)
    assert (find("tasks/result"), server.wires[0].budget.used) == (None, 0)


async def test_a_request_that_waits_for_a_start_follows_each_replacement(nursery, autojump_clock):
    server = WiredServer(nursery, start_seconds=2)
    nursery.start_soon(server.begin_call)
    await trio.sleep(1)
    server.links.replace(ROTATED)
    await trio.sleep(0.5)
    server.links.replace(ROTATED)
    await trio.sleep(5)
    assert [wire.methods.count("tools/call") for wire in server.wires] == [0, 1]
    assert server.wires[1].started_at == 2, "it waits for the first process, too"


async def test_a_request_that_waits_for_a_replacement_obeys_a_suspension(nursery, autojump_clock):
    async def be_refused():
        with pytest.raises(Unavailable, match="suspended"):
            await server.begin_call()

    server = WiredServer(nursery)
    await server.begin_call()
    server.links.replace(ROTATED)
    async with trio.open_nursery() as waiting:
        waiting.start_soon(be_refused)
        await trio.sleep(1)
        server.links.replace(ROTATED)
        server.why_unavailable = Unavailable("suspended")
        server.links.interrupt(server.why_unavailable)
    assert len(server.wires) == 1


async def test_a_new_remote_connection_does_not_wait_for_the_old_calls(nursery, autojump_clock):
    server = WiredServer(nursery, process=False)
    call = await server.begin_call()
    server.links.replace(ROTATED)
    await server.begin_call()
    assert (trio.current_time(), call.outcome, len(server.wires)) == (0, None, 2)


@pytest.mark.parametrize("how", ["interrupt", "replace"])
async def test_a_session_of_its_own_is_subscribed_again_without_a_request(
    nursery, how, autojump_clock
):
    server, harness = WiredServer(nursery, isolation="session"), Harness()
    await server.subscribe(harness, owner=harness)
    getattr(server.links, how)(Unavailable("restarted"))
    await trio.sleep(2)
    assert "resources/subscribe" in server.wires[1].methods
    server.links.release(harness)
    await trio.sleep(2)
    assert not server.links.connections


async def give_up(server, owner, client=eras.SHARED_CLIENT):
    with pytest.raises(Unavailable, match="did not finish its handshake"):
        await server.connect(owner, client)
    server.links.release(owner)


async def test_a_slow_start_goes_to_the_next_session_with_its_questions(nursery, autojump_clock):
    server, last = WiredServer(nursery, start_seconds=70, isolation="session"), Harness()
    await give_up(server, Harness())
    await give_up(server, Harness())
    await trio.sleep(15)
    server.wires[0].say(id="q", method="roots/list")
    await server.connect(last)
    assert (len(server.wires), last.asked) == (1, ["roots/list"])
    server.links.release(last)
    await trio.sleep(2)
    assert not server.links.connections, "a process that has served a session serves no other"


async def test_slow_starts_are_kept_for_like_harnesses_alone_and_few_of_them(
    nursery, autojump_clock
):
    server = WiredServer(nursery, start_seconds=500, isolation="session")
    for number in range(6):
        client = structs.replace(eras.SHARED_CLIENT, capabilities={f"c{number}": rawjson.raw({})})
        await give_up(server, Harness(), client)
    await trio.sleep(2)
    assert (len(server.wires), len(server.links.connections)) == (6, 4)
