import itertools
import json

import pytest
import trio
from msgspec import Raw

from paddock_protocol import eras, rawjson
from paddock_protocol.errors import Fenced, RpcError
from paddock_protocol.jsonrpc import DONE
from paddock_supervisor.transports.traits import Traits
from paddock_supervisor.upstream.calls import Call, Recalled
from paddock_supervisor.upstream.router import Router
from tests.support.wire import Wire, new_monitor


class Session:
    """Hears what is its own, with a call or without."""

    closed = False

    def __init__(self, *, stateless=False):
        self.stateless = stateless
        self.heard = []
        self.asked = []
        self.ask = self.asked.append

    def tell(self, method, params):
        self.heard.append((method, json.loads(rawjson.encode(params))))


class Listener:
    """Stands for a call's caller, and for the router's connection."""

    peer = None
    is_private = False

    def __init__(self, session=None):
        self.session = session
        self.heard = session.heard if session else []

    notify = broadcast = Session.tell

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


@pytest.fixture
def a():
    return Session()


@pytest.fixture
def b():
    return Session()


def start(router, *sessions, method="tools/call", **params):
    """A letter stands for a session that the test has no other use for."""
    named = {each: Session() if isinstance(each, str) else each for each in sessions}
    params = {key: rawjson.raw(value) for key, value in params.items()}
    return [
        router.start(method, params, Listener(named[each]), Raw(b'"mine"')) for each in sessions
    ]


def start_task(router, wire, session, task_id="t", **state):
    (call,) = start(router, session)
    wire.say(id=call.id, result={"task": {"taskId": task_id, "status": "working", **state}})
    return call


def about(task_id):
    return {"_meta": {eras.META_RELATED_TASK: {"taskId": task_id}}}


async def answer_lists(router, wire, seconds):
    for _ in range(10 * seconds):
        await trio.sleep(0.1)
        for call in [each for each in router.calls.values() if each.method == "tools/list"]:
            wire.say(id=call.id, result={"tools": []})


def is_refused(wire, cause=None, **params):
    """Whether a question that the server asks now is refused at once."""
    before = len(wire.sent)
    wire.say(cause, id=f"q{before}", method="elicitation/create", params=params)
    return any("error" in message for message in wire.sent[before:])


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


async def test_closing_tells_what_was_read_from_what_was_not(router, wire):
    read, unread = start(router, "a", "a")
    unsent = []
    read.on_unsent, unread.on_unsent = lambda: unsent.append(read), lambda: unsent.append(unread)
    wire.unread = {unread.id}
    router.cancel_all(Fenced("fenced"))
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
    router.cancel_all(Fenced("fenced"))
    assert wire.halts == ([] if left == "nothing" else [False])


async def test_a_server_that_works_on_through_its_queue_is_halted_at_once(router, wire):
    first, second, _ = start(router, "a", "a", "a")
    router.cancel_all(Fenced("fenced"))
    wire.say(id=first.id, error={"code": 0, "message": "cancelled"})
    assert wire.halts == [False]
    wire.say(id=second.id, result={})
    assert wire.halts == [False, True]


async def test_only_unread_tool_calls_are_recalled(router, wire):
    read, unread = start(router, "a", "a")
    (other,) = start(router, "a", method="prompts/get")
    wire.unread = {unread.id, other.id}
    router.recall()
    assert isinstance(unread.outcome, Recalled)
    assert list(router.calls) == [read.id, other.id]


async def test_a_cancelled_call_that_is_unread_is_recalled_for_good(router, wire, a, b):
    cancelled, other = start(router, a, b)
    cancelled.cancel()
    wire.unread = {cancelled.id}
    router.recall()
    assert (cancelled.outcome, list(router.calls)) == (None, [other.id])
    assert not is_refused(wire)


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


async def test_all_that_names_a_task_goes_to_its_session(router, wire, a, b):
    begun = start_task(router, wire, a)
    (other,) = start(router, b)
    assert not is_refused(wire, **about("t"))
    assert is_refused(wire)
    wire.say(method="notifications/progress", params={"progressToken": begun.id})
    wire.say(method="notifications/message", params=about("t"))
    wire.say(method="notifications/tasks/status", params={"taskId": "t", "status": "completed"})
    assert len(a.asked) == 1
    assert [params.get("progressToken") for _, params in a.heard] == ["mine", None, None]
    assert b.heard == other.questions == []
    assert not is_refused(wire)


async def test_a_task_keeps_the_server_busy_until_its_lifetime_ends(
    router, wire, a, autojump_clock
):
    start_task(router, wire, a, ttl=5000)
    assert router.busy
    await trio.sleep(5)
    assert not router.busy


async def test_a_session_sees_only_its_own_tasks(router, wire, a, b):
    start_task(router, wire, a, "mine")
    start_task(router, wire, b, "theirs")
    for method in ("tasks/get", "tasks/result", "tasks/cancel"):
        start(router, a, method=method, taskId="mine")
        for task_id in ("theirs", "unknown", 5):
            with pytest.raises(RpcError, match="no task"):
                start(router, a, method=method, taskId=task_id)
    (listing,) = start(router, a, method="tasks/list")
    tasks = [{"taskId": each} for each in ("theirs", "mine", "unknown")]
    wire.say(id=listing.id, result={"tasks": tasks, "nextCursor": "c"})
    assert rawjson.load(listing.outcome.result) == {"tasks": [tasks[1]], "nextCursor": "c"}


async def test_a_modern_task_outlasts_its_session(router, wire, connection, a, b):
    connection.peer = eras.Peer(eras.MODERN_VERSION, {}, eras.OWN_INFO, {})
    for session, task_id in ((a, "a's"), (Session(stateless=True), "anonymous")):
        (call,) = start(router, session)
        wire.say(id=call.id, result={"resultType": "task", "taskId": task_id})
        with pytest.raises(RpcError, match="no task"):
            start(router, b, method="tasks/get", taskId=task_id)
    start(router, Session(stateless=True), method="tasks/get", taskId="anonymous")
    a.closed = True
    start(router, b, method="tasks/get", taskId="a's")


async def test_a_cancelled_call_that_became_a_task_still_counts(router, wire, a, b):
    cancelled, _ = start(router, a, b)
    cancelled.cancel()
    wire.say(id=cancelled.id, result={"task": {"taskId": "t"}})
    assert is_refused(wire, **about("t"))


async def test_one_session_after_another_gets_its_error_with_no_id(router, wire, autojump_clock):
    for session in "ab":
        (call,) = start(router, session)
        wire.say(id=None, error={"code": -32603})
        await answer_lists(router, wire, 7)
        assert call.outcome.error_code == -32603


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
    monkeypatch.setattr(Call, "session", counted)
    router.receive(json.dumps([{"jsonrpc": "2.0", **message}] * 1024).encode())
    assert next(looks) < 10 * 1024


async def test_a_call_that_is_taken_up_by_another_session_is_that_sessions(router, wire, a, b):
    (call,) = start(router, a)
    call.hand_to(Listener(b))
    wire.say(method="notifications/message")
    wire.say(id=call.id, result={})
    assert (len(a.heard), len(b.heard), router.busy) == (0, 1, False)
