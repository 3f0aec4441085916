"""Extensions, and among them the tasks of a modern server."""

import pytest

from tests.support.harness import META, MODERN
from tests.support.standin import acknowledgement
from tests.support.waiting import PATIENCE

TASKS = {"extensions": {META + "tasks": {}}}


@pytest.mark.parametrize("isolation", ["shared", "session"])
def test_a_harness_is_told_of_extensions_only_if_the_server_heard_its_own(
    paddock, stand_in, isolation
):
    extensions = {"extensions": {META + "ui": {}}}
    result = stand_in.result
    stand_in.result = lambda e: result(e) | {"capabilities": extensions}
    server = paddock.add(url=stand_in.url)
    paddock.daemon.put_settings(server, isolation=isolation)
    told = paddock.harness(server, capabilities=extensions).greeting["result"]["capabilities"]
    heard = stand_in.seen("initialize")[-1].message["params"]["capabilities"]
    assert ("extensions" in told) == ("extensions" in heard) == (isolation == "session")


def test_a_harness_hears_of_its_own_tasks_and_no_others(paddock, modern, face):
    modern.discovery["capabilities"] = TASKS
    modern.on("tools/call")(
        lambda e: e.succeed({"resultType": "task", "taskId": e.message["params"]["name"]})
    )

    @modern.on("subscriptions/listen")
    def report(exchange):
        exchange.stream(acknowledgement(exchange))
        for task_id in ("theirs", "mine"):
            params = {"taskId": task_id, "_meta": {META + "subscriptionId": exchange.id}}
            exchange.send({"jsonrpc": "2.0", "method": "notifications/tasks", "params": params})
        exchange.hold()

    server = paddock.add(url=modern.url)
    harness = paddock.harness(server, face, MODERN, capabilities=TASKS)
    harness.call("mine")
    paddock.harness(server, "bridge", MODERN, capabilities=TASKS).call("theirs")
    stranger = paddock.harness(server, "bridge", MODERN, capabilities=TASKS)
    assert stranger.request("tasks/get", {"taskId": "mine"})["error"]["code"] == -32602

    wanted = {"notifications": {"taskIds": ["mine", "theirs"]}}
    listen = harness.send("subscriptions/listen", wanted)
    granted = harness.message("notifications/subscriptions/acknowledged")["params"]
    assert granted["notifications"] == {"taskIds": ["mine"]}
    assert harness.message("notifications/tasks")["params"] == {
        "taskId": "mine",
        "_meta": {META + "subscriptionId": listen},
    }
    (upstream,) = modern.seen("subscriptions/listen")
    assert upstream.message["params"]["notifications"] == {"taskIds": ["mine"]}
    assert upstream.message["params"]["_meta"][META + "clientCapabilities"] == TASKS
    harness.cancel(listen)
    assert upstream.hung_up.wait(PATIENCE)

    unable = paddock.harness(server, face, MODERN).request("subscriptions/listen", wanted)["error"]
    assert (unable["code"], unable["data"]) == (-32021, {"requiredCapabilities": TASKS})


def test_a_legacy_task_keeps_to_its_session(paddock, stand_in):
    related = {"_meta": {META + "related-task": {"taskId": "t"}}}

    @stand_in.on("tools/call")
    def call(exchange):
        params = exchange.message["params"]
        if "task" in params:
            stand_in.token = params["_meta"]["progressToken"]
            exchange.succeed({"task": {"taskId": "t", "status": "working"}})
            return
        progress = {"method": "notifications/progress", "params": {"progressToken": stand_in.token}}
        question = {"id": "q", "method": "elicitation/create", "params": related}
        messages = [{"jsonrpc": "2.0", **each} for each in (progress, question)]
        exchange.stream(*messages, exchange.answer({})).end()

    server = paddock.add(url=stand_in.url)
    owner, other = (paddock.harness(server, capabilities={"elicitation": {}}) for _ in range(2))
    owner.call("echo", task={}, _meta={"progressToken": "p"})
    other.call("echo")
    assert owner.message("notifications/progress")["params"] == {"progressToken": "p"}
    assert owner.message("elicitation/create")["params"] == related
    assert other.inbox == []
    assert "result" in owner.request("tasks/get", {"taskId": "t"})
    assert "error" in other.request("tasks/cancel", {"taskId": "t"})
    assert not stand_in.seen("tasks/cancel")
