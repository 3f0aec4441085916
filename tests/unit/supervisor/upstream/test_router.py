import json

import pytest
import trio
from msgspec import Raw

from paddock_protocol import rawjson
from paddock_protocol.errors import Fenced
from paddock_protocol.jsonrpc import DONE
from paddock_supervisor.transports.traits import Traits
from paddock_supervisor.upstream.router import Router
from tests.support.wire import Wire, new_monitor


class Listener:
    """Stands for a call's caller, and for the router's connection."""

    def __init__(self, session=None):
        self.session = session
        self.heard = []

    def notify(self, method, params):
        self.heard.append((method, json.loads(rawjson.encode(params))))

    broadcast = notify

    def take_question(self, question):
        return False

    def call_failed(self, call, failure):
        self.heard.append(("failed", call.id))

    def router_closed(self, failure):
        self.heard.append(("closed", failure.message))


@pytest.fixture
def traits():
    return Traits()


@pytest.fixture
def wire():
    return Wire()


@pytest.fixture
def connection():
    return Listener()


@pytest.fixture
async def router(wire, traits, connection, nursery):
    wire.receiver = router = Router(wire, traits, new_monitor(), connection)
    nursery.start_soon(router.run)
    return router


def start(router, *sessions):
    return [router.start("tools/call", {}, Listener(each), Raw(b'"mine"')) for each in sessions]


@pytest.mark.parametrize("spelled", [int, str, float])
async def test_replies_find_their_calls_in_any_order(router, wire, spelled):
    calls = start(router, "a", "b", "a")
    for call in reversed(calls):
        wire.say(id=spelled(call.id), result={"for": call.id})
    assert [rawjson.load(call.outcome.result)["for"] for call in calls] == [1, 2, 3]
    assert not router.calls


async def test_progress_goes_to_its_caller_under_the_callers_token(router, wire, connection):
    first, second = start(router, "a", "b")
    wire.say(method="notifications/progress", params={"progressToken": second.id, "progress": 1})
    wire.say(method="notifications/progress", params={"progressToken": 99, "progress": 1})
    assert second.caller.heard == [
        ("notifications/progress", {"progressToken": "mine", "progress": 1})
    ]
    assert first.caller.heard == connection.heard == []


async def test_a_change_of_a_list_is_for_all_on_whichever_stream(router, wire, connection):
    (call,) = start(router, "a")
    wire.say(call.id, method="notifications/tools/list_changed")
    wire.say(call.id, method="notifications/message")
    assert connection.heard == [("notifications/tools/list_changed", {})]
    assert call.caller.heard == [("notifications/message", {})]


async def test_a_question_goes_to_the_only_session_with_calls(router, wire):
    older, newer = start(router, "a", "a")
    wire.say(id="q", method="elicitation/create")
    assert not older.questions
    (question,) = newer.questions
    question.answer(DONE)
    question.refuse("a second answer")
    assert wire.sent[2:] == [{"jsonrpc": "2.0", "id": "q", "result": {}}]


async def test_a_question_among_sessions_goes_by_its_stream_or_is_refused(router, wire):
    first, second = start(router, "a", "b")
    wire.say(id="whose", method="elicitation/create")
    assert (wire.sent[-1]["id"], wire.sent[-1]["error"]["code"]) == ("whose", -32601)
    wire.say(first.id, id="streamed", method="elicitation/create")
    assert (len(first.questions), len(second.questions)) == (1, 0)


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


async def test_a_reply_with_no_id_fails_the_call_that_is_left_after_a_grace(
    router, wire, autojump_clock
):
    answered, left = start(router, "a", "b")
    wire.say(id=None, error={"code": -32700, "message": "parse error"})
    (later,) = start(router, "c")
    await trio.sleep(3600)
    assert answered.outcome is left.outcome is None
    wire.say(id=answered.id, result={})
    await trio.sleep(2.9)
    assert left.outcome is None
    await trio.sleep(0.2)
    assert "not ours" in left.outcome.message
    assert later.outcome is None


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


async def test_a_closed_router_fails_its_calls_and_sends_no_more(router, wire, connection):
    (call,) = start(router, "a")
    heard_when_failed = []
    call.on_change = lambda: heard_when_failed.extend(connection.heard)
    router.cancel_all(Fenced("fenced"))
    router.close(Fenced("again"))
    with pytest.raises(Fenced, match="fenced"):
        start(router, "a")
    router.notify("notifications/initialized")
    wire.say(id="q", method="ping")

    assert call.outcome.message == "fenced"
    assert heard_when_failed == connection.heard == [("closed", "fenced")]
    assert wire.methods == ["tools/call", "notifications/cancelled"]
