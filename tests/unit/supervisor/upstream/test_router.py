"""How the router matches replies to calls, and cancels, recalls and fails them."""

import itertools
import json

import pytest
import trio

from paddock_protocol import rawjson
from paddock_protocol.errors import Fenced
from paddock_supervisor.upstream.calls import Call, Recalled
from tests.unit.supervisor.upstream.routing import Session, is_refused, start, start_task


@pytest.mark.parametrize("spelled", [int, str, float])
async def test_replies_find_their_calls_in_any_order(router, wire, spelled):
    calls = start(router, "a", "b", "a")
    for call in reversed(calls):
        wire.say(id=spelled(call.id), result={"for": call.id})
    assert [rawjson.load(call.outcome.result)["for"] for call in calls] == [1, 2, 3]
    assert not router.calls


async def test_a_cancelled_call_is_announced_once_and_its_reply_ignored(
    router, wire, autojump_clock
):
    cancelled, other = start(router, "a", "b")
    cancelled.cancel()
    cancelled.cancel()
    wire.say(id=cancelled.id, result={})
    await trio.sleep(3600)
    assert wire.methods[2:] == ["notifications/cancelled"]
    assert wire.abandoned == [cancelled.id]
    assert cancelled.outcome is other.outcome is None


async def test_a_closed_router_fails_its_calls_and_sends_no_more(router, wire, connection):
    (call,) = start(router, "a")
    heard_when_failed = []
    call.on_change = lambda: heard_when_failed.extend(connection.heard)
    router.close(Fenced("fenced"), cancel=True)
    router.close(Fenced("again"))
    with pytest.raises(Fenced, match="fenced"):
        start(router, "a")
    router.notify("notifications/initialized")
    wire.say(id="q", method="ping")

    assert call.outcome.cause == "fenced"
    assert heard_when_failed == connection.heard == [("closed", "fenced")]
    assert wire.methods == ["tools/call", "notifications/cancelled"]


async def test_closing_tells_what_was_read_from_what_was_not(router, wire):
    read, unread = start(router, "a", "a")
    unsent = []
    read.on_unsent, unread.on_unsent = lambda: unsent.append(read), lambda: unsent.append(unread)
    wire.unread = {unread.id}
    router.close(Fenced("fenced"), cancel=True)
    assert unsent == [unread]
    assert [each["params"]["requestId"] for each in wire.sent[2:]] == [read.id]
    assert wire.halts == [False]


@pytest.mark.parametrize("left", ["nothing", "a cancelled call", "an old one", "a task"])
async def test_a_server_is_halted_only_if_it_may_have_work(router, wire, a, autojump_clock, left):
    if left == "a task":
        start_task(router, wire, a)
    elif left != "nothing":
        start(router, a)[0].cancel()
        await trio.sleep(3600 if left == "an old one" else 1)
    router.close(Fenced("fenced"), cancel=True)
    assert wire.halts == ([] if left == "nothing" else [False])


async def test_a_server_that_works_on_through_its_queue_is_halted_at_once(router, wire):
    first, second, _ = start(router, "a", "a", "a")
    router.close(Fenced("fenced"), cancel=True)
    wire.say(id=first.id, error={"code": 0, "message": "cancelled"})
    assert wire.halts == [False]
    wire.say(id=second.id, result={})
    assert wire.halts == [False, True]


async def test_only_the_unread_calls_of_sessions_are_recalled(router, wire):
    read, unread = start(router, "a", "a")
    (prompt,) = start(router, "a", method="prompts/get")
    own = router.start("tools/list", {})
    wire.unread = {unread.id, prompt.id, own.id}
    router.recall()
    assert type(unread.outcome) is type(prompt.outcome) is Recalled
    assert list(router.calls) == [read.id, own.id]


async def test_a_cancelled_call_that_is_unread_is_recalled_for_good(router, wire, a, b):
    cancelled, other = start(router, a, b)
    cancelled.cancel()
    wire.unread = {cancelled.id}
    router.recall()
    assert (cancelled.outcome, list(router.calls)) == (None, [other.id])
    assert not is_refused(wire)


@pytest.mark.parametrize("sessions", [1, 4096])
@pytest.mark.parametrize(
    "message",
    [
        {"method": "notifications/message"},
        {"id": "q", "method": "elicitation/create"},
        {"id": None, "error": {"code": 1}},
        {"id": 99_999, "result": {}},
    ],
)
async def test_a_full_batch_that_names_no_call_needs_no_look_at_each_call(
    router, monkeypatch, sessions, message
):
    start(router, *[Session() for _ in range(sessions)] * (4096 // sessions))
    looks = itertools.count()
    counted = property(lambda call: (next(looks), call.caller.session)[1])
    monkeypatch.setattr(Call, "session", counted, raising=False)
    router.receive(json.dumps([{"jsonrpc": "2.0", **message}] * 1024).encode())
    assert next(looks) < 10 * 1024
