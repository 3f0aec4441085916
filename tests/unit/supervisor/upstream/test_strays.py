"""Which call a reply that names none is held against."""

import pytest
import trio

from paddock_supervisor.transports.traits import Traits
from tests.unit.supervisor.upstream.routing import start


async def answer_lists(router, wire, seconds):
    for _ in range(round(10 * seconds)):
        await trio.sleep(0.1)
        for call in [each for each in router.calls.values() if each.method == "tools/list"]:
            wire.say(id=call.id, result={"tools": []})


@pytest.mark.parametrize("code", [-32700, -32603, -32000])
async def test_an_error_with_no_id_fails_the_call_that_is_left_and_cancels_it(
    router, wire, autojump_clock, code
):
    answered, left = start(router, "a", "a")
    wire.say(id=None, error={"code": code, "message": "no"})
    (later,) = start(router, "c")
    await trio.sleep(3600)
    assert answered.outcome is left.outcome is None
    wire.say(id=answered.id, result={})
    await trio.sleep(2.9)
    assert left.outcome is None
    await trio.sleep(0.2)
    assert left.outcome.error_code == code
    assert wire.sent[-1]["params"] == {"requestId": left.id}
    assert later.outcome is None


STRAYS = [
    b'{"jsonrpc":"2.0","id":999,"result":{}}',
    b'{"jsonrpc":"2.0","id":null,"error":{"code":-32700,"message":"no"}}',
    b'{"jsonrpc":"2.0","result":{"broken',
]


@pytest.mark.parametrize("stray", STRAYS)
@pytest.mark.parametrize("other", ["answered later", "answered first", "cancelled"])
async def test_a_stray_reply_spares_the_call_of_another_session(
    router, wire, autojump_clock, stray, other
):
    healthy, culprit = start(router, "b", "a")
    if other == "answered first":
        wire.say(id=culprit.id, result={})
    elif other == "cancelled":
        culprit.cancel()
        await trio.sleep(10)
    router.receive(stray)
    wire.say(id=culprit.id, result={})
    await trio.sleep(599 if b"error" in stray else 3600)
    assert healthy.outcome is None


@pytest.mark.parametrize("other", ["answered", "cancelled", "notified"])
async def test_an_error_of_doubtful_cause_ends_the_wait_late_and_is_not_shown(
    router, wire, autojump_clock, other
):
    (left,) = start(router, "a")
    if other == "answered":
        wire.say(id=start(router, "b")[0].id, result={})
    elif other == "cancelled":
        start(router, "b")[0].cancel()
    else:
        router.notify("notifications/custom")
    wire.say(id=None, error={"code": -32603, "message": "private"})
    await answer_lists(router, wire, 10)
    assert left.outcome is None
    await trio.sleep(600)
    assert "names no call" in left.outcome.message
    assert "private" not in left.outcome.message


async def test_a_true_reply_within_the_grace_saves_the_call(
    router, wire, connection, autojump_clock
):
    (call,) = start(router, "a")
    wire.say(id=999, result={})
    await trio.sleep(2)
    wire.say(id=call.id, result={})
    await trio.sleep(3600)
    assert not call.outcome.error
    assert connection.heard == []


@pytest.mark.parametrize("traits", [Traits(has_request_streams=True)])
async def test_a_reply_with_no_id_on_a_stream_fails_that_streams_call(router, wire, autojump_clock):
    spared, doomed = start(router, "a", "b")
    wire.say(doomed.id, id=999, result={})
    await trio.sleep(3.1)
    assert (spared.outcome, doomed.outcome.reason) == (None, "mcp_unavailable")


async def test_one_session_after_another_gets_its_error_with_no_id(router, wire, autojump_clock):
    for session in "ab":
        (call,) = start(router, session)
        wire.say(id=None, error={"code": -32603})
        await answer_lists(router, wire, 7)
        assert call.outcome.error_code == -32603


async def test_an_answer_to_a_notification_may_come_after_that_to_a_later_call(
    router, wire, autojump_clock
):
    router.notify("notifications/custom")
    wire.say(id=start(router, "a")[0].id, result={})
    (healthy,) = start(router, "a")
    seen = 0
    for _ in range(50):
        notifications = [message for message in wire.sent if "id" not in message]
        for _ in notifications[seen:]:
            wire.say(id=None, error={"code": -32601, "message": "unknown"})
        seen = len(notifications)
        await answer_lists(router, wire, 0.1)
    await trio.sleep(3600)
    assert healthy.outcome is None
