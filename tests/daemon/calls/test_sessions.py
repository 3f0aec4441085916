"""Many sessions on one connection."""

import itertools
import json

import pytest

from tests.support.harness import LEGACY, MODERN, text_of
from tests.support.waiting import eventually

ELICIT = {"method": "elicitation/create", "params": {"message": "?", "requestedSchema": {}}}
CAN_ELICIT = {"elicitation": {}}


def test_fifty_sessions_with_the_same_ids_get_their_own_answers(daemon):
    server = daemon.add_scripted()
    harnesses = [daemon.harness(face=("http", "bridge")[n % 5 == 0]) for n in range(50)]
    ids = [
        harness.send_call("echo", {"text": str(n), "delay": (50 - n) / 200})
        for n, harness in enumerate(harnesses)
    ]
    assert len(set(ids)) == 1
    assert [text_of(harness.response(ids[0])) for harness in harnesses] == list(map(str, range(50)))
    assert len(daemon.received(method="initialize")) == 1
    assert daemon.status(server)["sessions"] == 50


@pytest.mark.parametrize("version", [LEGACY, MODERN])
def test_a_cancellation_reaches_the_server_under_the_right_id(daemon, face, version):
    server = daemon.add_scripted()
    staying, leaving = (daemon.harness(face=face, version=version) for _ in range(2))
    staying.send_call("hang")
    request_id = leaving.send_call("echo", {"delay": 600})
    eventually(lambda: len(daemon.received(method="tools/call")) == 2)

    leaving.cancel(request_id)

    (cancelled,) = eventually(lambda: daemon.received(method="notifications/cancelled"))
    names = {call["id"]: call["params"]["name"] for call in daemon.received(method="tools/call")}
    assert names[cancelled["params"]["requestId"]] == "echo"
    assert daemon.status(server)["callsInFlight"] == 1
    assert leaving.inbox == []


def test_cancelling_a_finished_call_tells_the_server_nothing(daemon):
    daemon.add_scripted()
    harness = daemon.harness()
    harness.cancel(harness.call("echo")["id"])
    harness.call("echo")
    assert daemon.received(method="notifications/cancelled") == []


def test_a_harness_that_vanishes_takes_its_calls_along(daemon, face):
    server = daemon.add_scripted()
    harness = daemon.harness(face=face)
    harness.send_call("hang")
    eventually(lambda: daemon.received(method="tools/call"))
    harness.close()
    eventually(lambda: daemon.received(method="notifications/cancelled"))
    assert daemon.status(server)["callsInFlight"] == 0


def test_pipelined_requests_keep_their_order(daemon):
    daemon.add_scripted()
    harness = daemon.harness()
    # A tool call can go out without a task, and must not overtake a request that needs one.
    methods = ["prompts/get" if n % 50 == 25 else "tools/call" for n in range(200)]
    calls = [
        {"jsonrpc": "2.0", "id": f"r{n}", "method": method, "params": {"name": f"t{n}"}}
        for n, method in enumerate(methods)
    ]
    harness.write_bytes("\n".join(map(json.dumps, calls)).encode())
    eventually(lambda: len(harness.inbox) == 200)
    names = [call["params"]["name"] for call in daemon.received() if call.get("method") in methods]
    assert names == [f"t{n}" for n in range(200)]


def test_a_call_cancelled_in_the_same_write_is_audited_and_never_answered(daemon):
    server = daemon.add_scripted()
    harness = daemon.harness()
    for n in range(50):
        call = {"id": f"r{n}", "method": "tools/call", "params": {"name": "echo"}}
        cancellation = {"method": "notifications/cancelled", "params": {"requestId": f"r{n}"}}
        harness.write_bytes(f"{json.dumps(call)}\n{json.dumps(cancellation)}".encode())
        harness.request("ping")
    assert "result" in harness.call("echo")
    assert harness.inbox == []
    assert daemon.status(server)["callsInFlight"] == 0
    # One that is cancelled before it has gone out is `tool.unsent`.
    outcomes = [event["outcome"] for event in daemon.events() if event["type"].startswith("tool.")]
    assert outcomes == ["cancelled"] * 50 + ["ok"]


def test_progress_that_comes_together_with_the_result_stays_ahead_of_it(daemon, face):
    daemon.add_scripted()
    harness = daemon.harness(face=face)
    lines = (
        '{"jsonrpc":"2.0","method":"notifications/progress",'
        '"params":{"progressToken":$ID,"progress":1}}\n'
        '{"jsonrpc":"2.0","id":$ID,"result":{"content":[]}}\n'
    )
    assert "result" in harness.call("raw", {"line": lines}, _meta={"progressToken": "t"})
    assert [each["params"] for each in harness.inbox] == [{"progressToken": "t", "progress": 1}]


def test_progress_goes_to_its_own_session_under_its_own_token(daemon, face):
    daemon.add_scripted()
    harnesses = {steps: daemon.harness(face=face) for steps in (2, 3)}
    for steps, harness in harnesses.items():
        harness.send_call("progress", {"steps": steps, "delay": 0.02}, _meta={"progressToken": "t"})
    for steps, harness in harnesses.items():
        harness.response(2)
        assert [message["params"] for message in harness.inbox] == [
            {"progressToken": "t", "progress": step + 1, "total": steps} for step in range(steps)
        ]


def test_subscriptions_are_counted_and_outlive_a_crash(daemon):
    daemon.add_scripted()
    first, second, other = (daemon.harness() for _ in range(3))
    resource = {"uri": "file:///notes"}
    for harness in (first, second):
        assert harness.request("resources/subscribe", resource)["result"] == {}
    first.request("resources/unsubscribe", resource)
    assert len(daemon.received(method="resources/subscribe")) == 1
    assert daemon.received(method="resources/unsubscribe") == []

    other.call("crash")
    eventually(lambda: len(daemon.received(method="resources/subscribe")) == 2)
    other.call("notify", {"method": "notifications/resources/updated", "params": resource})

    assert second.message("notifications/resources/updated")["params"] == resource
    first.call("echo")
    assert first.inbox == other.inbox == []
    second.close()
    eventually(lambda: daemon.received(method="resources/unsubscribe"))


def test_each_session_has_its_own_log_level(daemon):
    daemon.add_scripted()
    curious, stern = daemon.harness(), daemon.harness()
    curious.request("logging/setLevel", {"level": "debug"})
    stern.request("logging/setLevel", {"level": "error"})
    assert daemon.received(method="logging/setLevel")[-1]["params"] == {"level": "debug"}
    for harness, level in itertools.product((curious, stern), ("debug", "error")):
        harness.call("notify", {"method": "notifications/message", "params": {"level": level}})
    curious.call("echo")
    assert [message["params"]["level"] for message in curious.inbox] == ["debug", "error"]
    assert [message["params"]["level"] for message in stern.inbox] == ["error"]
    assert stern.request("logging/setLevel", {"level": "loud"})["error"]["code"] == -32602


def test_a_question_goes_to_the_only_session_with_a_call_in_flight(daemon, face):
    daemon.add_scripted()
    asker, other = (daemon.harness(face=face, capabilities=CAN_ELICIT) for _ in range(2))
    asking = asker.send_call("ask", ELICIT)
    asker.answer(asker.message("elicitation/create"), {"action": "decline"})
    assert json.loads(text_of(asker.response(asking)))["result"] == {"action": "decline"}

    other.send_call("hang")
    eventually(lambda: len(daemon.received(method="tools/call")) == 2)
    assert "no one session" in text_of(asker.call("ask", ELICIT))
    assert asker.inbox == other.inbox == []


def test_a_question_that_the_harness_cannot_answer_is_refused_at_once(daemon):
    daemon.add_scripted()
    assert "does not support" in text_of(daemon.harness().call("ask", ELICIT))


def test_only_a_private_process_is_offered_the_harnesss_roots(daemon):
    server = daemon.add_scripted()
    daemon.put_settings(server, cwd="/")
    roots = {"roots": {"listChanged": True}}
    shared = daemon.harness(capabilities=roots)
    assert "no roots" in text_of(shared.call("ask", {"method": "roots/list"}))

    daemon.put_settings(server, isolation="session")
    private = daemon.harness(capabilities=roots)
    asking = private.send_call("ask", {"method": "roots/list"})
    private.answer(private.message("roots/list"), {"roots": []})
    assert "result" in json.loads(text_of(private.response(asking)))
    declared = [each["params"]["capabilities"] for each in daemon.received(method="initialize")]
    assert [set(each) for each in declared] == [{"sampling", "elicitation"}, {"roots"}]


def test_a_parked_call_is_taken_up_once_and_never_sent_again(daemon, face):
    daemon.add_scripted()
    harness = daemon.harness(face=face, version=MODERN, capabilities=CAN_ELICIT)
    first = harness.call("ask", ELICIT)["result"]
    state = first["requestState"]
    for other in (["echo", ELICIT], ["ask", {"method": "ping"}]):
        assert harness.call(*other, requestState=state)["error"]["code"] == -32602

    unanswered = harness.call("ask", ELICIT, requestState=state)["result"]
    (key,) = unanswered["inputRequests"]
    retry = {"requestState": unanswered["requestState"], "inputResponses": {key: {"action": "x"}}}
    assert '"action": "x"' in text_of(harness.call("ask", ELICIT, **retry))

    assert harness.call("ask", ELICIT, **retry)["error"]["code"] == -32602
    assert len(daemon.received(method="tools/call")) == 1


def test_a_retry_that_forgets_its_era_does_not_run_the_tool_again(daemon):
    daemon.add_scripted()
    harness = daemon.harness(version=MODERN, capabilities=CAN_ELICIT)
    first = harness.call("ask", ELICIT)["result"]
    answers = {key: {"action": "accept"} for key in first["inputRequests"]}
    retry = {"requestState": first["requestState"], "inputResponses": answers}
    params = {"name": "ask", "arguments": ELICIT, **retry}
    harness.write({"jsonrpc": "2.0", "id": "retry", "method": "tools/call", "params": params})
    assert "accept" in text_of(harness.response("retry"))
    assert len(daemon.received(method="tools/call")) == 1


@pytest.mark.parametrize("version", ["2024-11-05", "2025-03-26", "2025-06-18", LEGACY])
def test_a_harness_gets_its_own_revision_whatever_the_server_speaks(daemon, face, version):
    daemon.add_scripted("scripted", "--version=2025-03-26")
    greeting = daemon.harness(face=face, version=version).greeting["result"]
    assert greeting["protocolVersion"] == version
    assert (greeting["serverInfo"]["name"], greeting["instructions"]) == ("scripted", "Call echo.")


def test_a_batch_gets_a_batch_in_the_revisions_that_have_them(daemon, face):
    daemon.add_scripted()
    batch = [{"jsonrpc": "2.0", "id": name, "method": "ping"} for name in ("a", "b")]
    old, new = daemon.harness(face=face, version="2025-03-26"), daemon.harness(face=face)
    for harness in (old, new):
        harness.write_bytes(json.dumps(batch).encode())
    assert old.response("a")["result"] == old.response("b")["result"] == {}
    assert old.lines[-1].startswith(b"[")
    assert new.response(None)["error"]["code"] == -32600


@pytest.mark.parametrize(
    ("line", "request_id", "code"),
    [
        (b"{not json", None, -32700),
        (b'{"jsonrpc":"2.0","id":7,"method":"ping","params":{', 7, -32700),
        (b'{"jsonrpc":"2.0","id":7}', 7, -32600),
        (b'{"jsonrpc":"2.0","id":7,"method":5}', 7, -32600),
        (b'{"jsonrpc":"2.0","id":{},"method":"ping"}', None, -32600),
        (b'{"jsonrpc":"2.0","id":7,"method":"tools/call"}', 7, -32602),
    ],
)
def test_a_bad_message_is_answered_and_the_session_goes_on(daemon, face, line, request_id, code):
    daemon.add_scripted()
    harness = daemon.harness(face=face)
    harness.write_bytes(line)
    assert harness.response(request_id)["error"]["code"] == code
    assert "result" in harness.call("echo")


def test_text_is_added_only_on_request_and_only_where_there_is_none(daemon, face):
    daemon.add_scripted()
    bare = {"content": [], "structuredContent": {"n": 1}}
    full = bare | {"content": [{"type": "text", "text": "one"}]}
    plain, texted = daemon.harness(face=face), daemon.harness(face=face, text=True)
    assert plain.call("result", {"value": bare})["result"] == bare
    assert texted.call("result", {"value": full})["result"] == full
    assert json.loads(text_of(texted.call("result", {"value": bare}))) == {"n": 1}


def test_the_question_of_a_cancelled_call_is_withdrawn(daemon):
    daemon.add_scripted()
    harness = daemon.harness(capabilities=CAN_ELICIT)
    asking = harness.send_call("ask", ELICIT)
    question = harness.message("elicitation/create")
    harness.cancel(asking)
    assert harness.message("notifications/cancelled")["params"] == {"requestId": question["id"]}


def test_a_legacy_demand_to_visit_a_url_becomes_an_input_request(daemon):
    daemon.add_scripted()
    visit = {"mode": "url", "url": "https://example.com/consent", "message": "Consent"}
    demand = {"error": {"code": -32042, "message": "visit", "data": {"elicitations": [visit]}}}
    harness = daemon.harness(version=MODERN, capabilities={"elicitation": {"url": {}}})
    ((key, request),) = harness.call("fail", demand)["result"]["inputRequests"].items()
    assert request == {"method": "elicitation/create", "params": visit}
    again = harness.call("fail", demand, inputResponses={key: {"action": "decline"}})
    assert again["error"] == demand["error"] | {"code": -32603}
