"""Which session gets a server's notification or question."""

import gc
import weakref

import pytest
import trio

from paddock_protocol import eras, rawjson
from paddock_protocol.jsonrpc import DONE
from tests.unit.supervisor.upstream.routing import Listener, Session, is_refused, start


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


@pytest.mark.parametrize("ending", ["answer", "silence"])
async def test_a_cancelled_call_may_still_be_the_one_that_asks(
    router, wire, a, b, autojump_clock, ending
):
    cancelled, other = start(router, a, b)
    cancelled.cancel()
    await trio.sleep(500)
    wire.say(method="notifications/progress", params={"progressToken": cancelled.id})
    await trio.sleep(500)
    assert is_refused(wire)
    wire.say(method="notifications/message")
    assert a.heard == b.heard == other.questions == []
    if ending == "answer":
        wire.say(id=cancelled.id, result={})
    else:
        await trio.sleep(101)
    assert not is_refused(wire)
    assert len(other.questions) == 1


async def test_what_comes_on_the_stream_of_an_ended_call_is_not_anothers(router, wire, a, b):
    ended, _ = start(router, a, b)
    wire.say(id=ended.id, result={})
    assert is_refused(wire, ended.id)
    wire.say(ended.id, method="notifications/message")
    assert b.heard == []


@pytest.mark.parametrize("stateless", [False, True])
async def test_a_call_that_waits_for_an_answer_counts_unless_it_is_stateless(
    router, wire, b, stateless
):
    (parked,) = start(router, Session(stateless=stateless))
    wire.say(id="first", method="elicitation/create")
    parked.awaited_answers = parked.take_questions()
    start(router, b)
    wire.say(method="notifications/message")
    assert b.heard == []
    assert is_refused(wire) is not stateless
    wire.say(method="notifications/cancelled", params={"requestId": "first"})
    assert is_refused(wire)


async def test_a_message_outside_any_call_is_for_all_only_until_the_first_call(
    router, wire, connection, a, b
):
    def audience():
        wire.say(method="notifications/message")
        return [len(each.heard) for each in (connection, a, b)]

    assert audience() == [1, 0, 0]
    wire.say(id=start(router, a)[0].id, result={})
    assert audience() == [1, 1, 0]
    wire.say(id=start(router, b)[0].id, result={})
    assert audience() == [1, 1, 0]


async def test_a_declared_channel_is_for_all_even_during_a_call(router, wire, connection, a):
    capabilities = {"experimental": rawjson.raw({"acme/channel": {}})}
    connection.peer = eras.Peer("2025-11-25", capabilities, eras.OWN_INFO, {})
    start(router, a)
    wire.say(method="notifications/acme/channel")
    wire.say(method="notifications/acme/other")
    assert connection.heard == [("notifications/acme/channel", {})]
    assert a.heard == [("notifications/acme/other", {})]


@pytest.mark.parametrize("way", ["question", "error"])
async def test_the_completion_of_a_visit_goes_to_who_was_asked(router, wire, a, b, way):
    visit = {"mode": "url", "elicitationId": "e"}
    (call,) = start(router, a)
    if way == "question":
        assert not is_refused(wire, **visit)
        wire.say(id=call.id, result={})
    else:
        wire.say(id=call.id, error={"code": -32042, "data": {"elicitations": [visit]}})
    start(router, b)
    for _ in range(2):
        wire.say(method=eras.ELICITATION_COMPLETE, params={"elicitationId": "e"})
    assert (a.heard, b.heard) == ([(eras.ELICITATION_COMPLETE, {"elicitationId": "e"})], [])


async def test_the_answer_to_an_old_question_does_not_pass_for_a_new_one(router, wire):
    (call,) = start(router, "a")
    for _ in range(2):
        wire.say(id="q", method="elicitation/create")
    old, new = call.questions
    old.answer(DONE)
    assert len(wire.sent) == 1
    assert wire.budget.used > 0
    new.answer(DONE)
    assert (len(wire.sent), wire.budget.used) == (2, 0)


async def test_a_call_that_is_taken_up_by_another_session_is_that_sessions(router, wire, a, b):
    (call,) = start(router, a)
    call.hand_to(Listener(b))
    wire.say(method="notifications/message")
    wire.say(id=call.id, result={})
    assert (len(a.heard), len(b.heard), router.busy) == (0, 1, False)


async def test_a_cancelled_call_keeps_no_session_in_memory_and_still_counts(router, wire, b):
    (call,) = start(router, "gone")
    gone = weakref.ref(call.session)
    call.cancel()
    del call
    start(router, b)
    gc.collect()
    assert gone() is None
    assert is_refused(wire)
