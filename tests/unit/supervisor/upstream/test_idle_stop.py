"""When a process that nobody needs is stopped, on the virtual clock."""

import math

import pytest
import trio
from msgspec import structs

from paddock_protocol import eras, rawjson
from paddock_protocol.errors import Unavailable
from paddock_protocol.jsonrpc import Reply
from tests.support.wired_links import Harness, WiredServer


async def running_at(server, *moments):
    seen = []
    for moment in moments:
        await trio.sleep_until(moment)
        seen.append(server.running)
    return seen


async def test_a_process_of_listings_alone_stops_a_minute_after_the_last(nursery, autojump_clock):
    server = WiredServer(nursery)
    await server.list_tools()
    await trio.sleep(50)
    await server.list_tools()
    assert await running_at(server, 109, 111) == [1, 0]
    await server.list_tools()
    assert (server.monitor.metrics.restarts, server.monitor.last_failure) == (0, None)


@pytest.mark.parametrize(
    ("options", "calls"), [({}, True), ({"keep_running": True}, False), ({"process": False}, False)]
)
async def test_what_stays(nursery, options, calls, autojump_clock):
    server = WiredServer(nursery, **options)
    await server.list_tools()
    if calls:
        await server.begin_call()
        server.wires[0].finish_call()
    assert await running_at(server, 86_400) == [1]


async def test_idle_time_counts_from_the_end_of_a_call(nursery, autojump_clock):
    server = WiredServer(nursery, idle_stop_seconds=100)
    await server.begin_call()
    assert await running_at(server, 190) == [1]
    server.wires[0].finish_call()
    assert await running_at(server, 289, 291) == [1, 0]


@pytest.mark.parametrize("offset", [-0.001, *[0] * 8, 0.001, 0.5])
async def test_a_call_at_the_moment_of_the_stop_goes_out_once(nursery, offset, autojump_clock):
    server = WiredServer(nursery)
    await server.connect()
    await trio.sleep_until(60 + offset)
    call = await server.begin_call()
    await trio.sleep(5)
    server.wires[-1].finish_call()
    assert isinstance(call.outcome, Reply)
    assert sum(wire.methods.count("tools/call") for wire in server.wires) == 1


async def test_a_server_that_pushes_stays_while_a_harness_listens(nursery, autojump_clock):
    server, harness = WiredServer(nursery), Harness()
    server.results["initialize"]["capabilities"]["experimental"] = {"channel": {}}
    link = await server.connect()
    link.members.add(harness)
    assert await running_at(server, 1000) == [1]
    link.members.clear()
    assert await running_at(server, 1061) == [0]


async def test_a_slow_start_that_nobody_claims_is_stopped(nursery, autojump_clock):
    server, owner = WiredServer(nursery, start_seconds=40, keep_running=True), Harness()
    with pytest.raises(Unavailable):
        await server.connect(owner)
    server.links.release(owner)
    assert await running_at(server, 99, 101) == [1, 0]


async def test_a_server_that_announces_with_every_listing_is_asked_a_few_times(
    nursery, autojump_clock
):
    server = WiredServer(nursery)
    await server.connect()
    for _ in range(30):
        server.wires[0].say(method="notifications/tools/list_changed")
        await trio.sleep(1)
    assert server.wires[0].methods.count("tools/list") == 9
    assert not server.listing_store


async def test_a_server_kept_running_that_cannot_start_is_tried_ever_more_seldom(
    nursery, autojump_clock
):
    server = WiredServer(nursery, keep_running=True)
    refusal = {"error": {"code": 1, "message": "no"}}
    server.results |= {"initialize": refusal, "server/discover": refusal}
    with trio.move_on_after(3600):
        await server.links.keep_running()
    starts = [wire.started_at for wire in server.wires]
    assert (starts[1] - starts[0], starts[-1] - starts[-2]) == (1, 60)


@pytest.mark.parametrize("attempt", range(8))
async def test_idle_time_counts_from_the_end_of_the_waking_call(nursery, attempt, autojump_clock):
    """Whether that call goes out before the watch begins is the scheduler's choice."""
    server = WiredServer(nursery, idle_stop_seconds=100)
    await server.begin_call()
    await trio.sleep_until(99)
    server.wires[0].finish_call()
    assert await running_at(server, 198, 200) == [1, 0]


async def test_a_slow_start_that_serves_the_retry_is_that_session_s_own(nursery, autojump_clock):
    server, owner = WiredServer(nursery, start_seconds=40, isolation="session"), Harness()
    with pytest.raises(Unavailable):
        await server.connect(owner)
    await trio.sleep(15)

    async def call(link, connection):
        connection.start("tools/call", {}, caller=owner)

    # As the relay does it.
    at_once = server.links.connect_at_once(owner, math.inf)
    await (call(*at_once) if at_once else server.use(call, owner))
    server.wires[0].finish_call()
    assert await running_at(server, 1000) == [1]
    assert server.links.connect_at_once(owner, math.inf)
    server.links.release(owner)
    assert await running_at(server, 1002) == [0]


@pytest.mark.parametrize("first_tools", [[], [{"name": "first"}]])
async def test_tools_that_come_late_are_not_promised_of_a_fresh_process(
    nursery, first_tools, autojump_clock
):
    server = WiredServer(nursery)
    server.results["initialize"]["capabilities"]["tools"] = {"listChanged": True}
    server.results["tools/list"] = {"tools": first_tools}
    link = await server.connect()
    link.members.add(Harness())
    await trio.sleep(3)
    assert bool(server.listing_store) == bool(first_tools)
    server.results["tools/list"] = {"tools": [*first_tools, {"name": "late"}]}
    server.wires[0].say(method=eras.TOOLS_CHANGED)
    assert await running_at(server, 1000) == [1]
    assert not server.listing_store
    link.members.clear()
    assert await running_at(server, 1061) == [0]


async def test_an_announcement_that_changes_nothing_leaves_it_remembered(nursery, autojump_clock):
    server = WiredServer(nursery)
    (await server.connect()).members.add(Harness())
    await trio.sleep(3)
    server.wires[0].say(method=eras.TOOLS_CHANGED)
    assert await running_at(server, 64) == [0]
    assert server.listing_store


@pytest.mark.parametrize("is_listed", [True, False])
async def test_resources_may_have_changed_while_it_slept(nursery, is_listed, autojump_clock):
    server, harness = WiredServer(nursery), Harness()
    server.results["initialize"]["capabilities"]["resources"] = {"listChanged": True}
    server.results["resources/list"] = {"resources": []}
    server.results["resources/templates/list"] = {"resourceTemplates": []}
    (await server.connect()).members.add(harness)
    if is_listed:
        await server.use(lambda _, c: c.start("resources/list", {}, caller=harness).result())
    assert (await running_at(server, 61), harness.heard) == ([0], [])
    await server.connect()
    await trio.sleep(1)
    assert harness.heard == ["notifications/resources/list_changed"] * is_listed


@pytest.mark.parametrize(
    "capabilities", [{"roots": {}}, {"large": "x" * 20_000}], ids=["roots", "large"]
)
async def test_tools_that_cannot_be_compared_are_announced(nursery, capabilities, autojump_clock):
    server, harness = WiredServer(nursery, isolation="session"), Harness()
    client = structs.replace(
        eras.SHARED_CLIENT, capabilities=rawjson.members(rawjson.raw(capabilities))
    )
    link = await server.connect(harness, client)
    link.members.add(harness)
    await server.use(lambda link, connection: connection.tools.fetch(), harness)
    server.links.interrupt(Unavailable("restarted"))
    await server.connect(harness)
    assert harness.heard == [eras.TOOLS_CHANGED]
    assert not server.listing_store


@pytest.mark.parametrize("templates", [[], [{"name": "late"}]])
async def test_changed_templates_are_forgotten_but_changed_resources_cost_nothing(
    nursery, templates, autojump_clock
):
    server = WiredServer(nursery)
    server.results["initialize"]["capabilities"]["resources"] = {"listChanged": True}
    server.results["resources/templates/list"] = {"resourceTemplates": []}
    (await server.connect()).members.add(Harness())
    await trio.sleep(3)
    server.results["resources/templates/list"] = {"resourceTemplates": templates}
    for _ in range(30):
        server.wires[0].say(method="notifications/resources/list_changed")
        await trio.sleep(1)
    assert await running_at(server, 1000) == [len(templates)]
    assert bool(server.listing_store) == (not templates)
    assert server.wires[0].methods.count("resources/templates/list") <= 9
