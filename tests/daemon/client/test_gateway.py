import pytest
import trio

from paddock_agent.client import Client, PaddockError, gateway, listings
from paddock_protocol import rawjson
from paddock_protocol.remedies import Remedy
from tests.support.daemon import deny
from tests.support.waiting import eventually


def text(result):
    return rawjson.load(result)["content"][0]["text"]


async def code_of(awaitable):
    with pytest.raises(PaddockError) as caught:
        await awaitable
    return caught.value.code


async def received(daemon, method):
    return await trio.to_thread.run_sync(eventually, lambda: daemon.received(method=method))


@pytest.fixture
def server(daemon):
    return daemon.add_scripted(toolPolicy=deny("danger"))


@pytest.fixture
def connect(daemon, server):
    return lambda **options: gateway.open_session(str(daemon.runtime_dir), "scripted", **options)


async def test_only_enabled_servers_are_listed_and_reached(daemon, server):
    directory = str(daemon.runtime_dir)
    daemon.add_scripted("off", enabled=False)
    assert [
        listed.id for listed in await trio.to_thread.run_sync(listings.list_servers, directory)
    ] == [server["id"]]
    assert (
        await code_of(trio.to_thread.run_sync(listings.list_tools, directory, "off"))
        == "mcp_unavailable"
    )
    assert (
        await code_of(trio.to_thread.run_sync(listings.list_tools, directory, "missing"))
        == "mcp_unavailable"
    )
    assert (
        await code_of(trio.to_thread.run_sync(listings.list_servers, directory + "/x"))
        == "daemon_unreachable"
    )


async def test_concurrent_calls_get_their_own_results_and_progress(connect):
    async def call(number):
        reports = []
        await session.call_tool("progress", {"steps": number}, reports.append)
        assert [report["total"] for report in reports] == [number] * number
        said = str(number) * 100_000
        assert text(await session.call_tool("echo", {"text": said})) == said

    async with connect() as session, trio.open_nursery() as nursery:
        for number in range(1, 11):
            nursery.start_soon(call, number)


async def test_a_cancelled_call_is_cancelled_at_the_server_and_the_session_goes_on(daemon, connect):
    async with connect() as session:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(session.call_tool, "hang", {})
            [call] = await received(daemon, "tools/call")
            nursery.cancel_scope.cancel()
        [notice] = await received(daemon, "notifications/cancelled")
        assert notice["params"]["requestId"] == call["id"]
        assert text(await session.call_tool("echo", {"text": "on"})) == "on"


async def test_refusals_are_told_from_a_servers_own_errors(daemon, server, connect):
    async with connect() as session, connect(follow=True) as follower:
        assert await code_of(session.call_tool("danger", {})) == "mcp_tool_denied"
        assert await code_of(session.call_tool("unknown", {})) == "mcp_server_error"
        daemon.put(server)
        assert await code_of(session.call_tool("echo", {})) == "mcp_revision_fenced"
        assert text(await follower.call_tool("echo", {"text": "on"})) == "on"


@pytest.mark.own_daemon
async def test_calls_fail_when_the_daemon_dies(daemon, connect):
    async def kill_during_the_call():
        await received(daemon, "tools/call")
        daemon.kill()

    async with connect() as session, trio.open_nursery() as nursery:
        nursery.start_soon(kill_during_the_call)
        assert await code_of(session.call_tool("hang", {})) == "no_reply"
        assert session.ended
        assert await code_of(session.call_tool("echo", {})) == "no_reply"


async def test_the_clients_own_errors_have_a_cause_and_a_remedy(scratch):
    with pytest.raises(PaddockError) as on_mcp_socket:
        await trio.to_thread.run_sync(listings.list_servers, str(scratch))
    with pytest.raises(PaddockError) as on_control_socket, Client(scratch) as client:
        client.list_servers()
    for error in (on_mcp_socket.value, on_control_socket.value):
        assert (error.code, error.remedy) == ("daemon_unreachable", Remedy("start_daemon"))
        assert error.explain("operator").startswith(error.cause)
        assert "`paddock serve`" in error.explain("operator")
        assert "`paddock" not in error.message + error.explain("agent")


async def test_a_servers_own_error_may_hold_anything(connect):
    error = {"code": -32000, "message": "boom", "remedy": 5}
    async with connect() as session:
        with pytest.raises(PaddockError) as caught:
            await session.call_tool("fail", {"error": error})
    assert (caught.value.remedy, caught.value.explain("agent")) == (None, "boom")
