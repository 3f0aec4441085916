"""Finding out a remote server's era, and the rules of the modern one."""

import threading

import pytest

from tests.support.harness import LEGACY, META, MODERN, refusal_of, text_of
from tests.support.standin import acknowledgement, unsupported, words
from tests.support.waiting import PATIENCE, eventually

LEGACY_ANSWERS_TO_DISCOVER = {
    "-32601": lambda e: e.reply(200, e.error(-32601, "Method not found")),
    "-32602": lambda e: e.reply(200, e.error(-32602, "Invalid request parameters")),
    "400, null id": lambda e: e.reply(400, e.error(-32000, "Bad Request", id=None)),
    "400, foreign id": lambda e: e.reply(400, e.error(-32600, "No session", id="server-error")),
    "200, null id": lambda e: e.reply(200, e.error(-32601, "Method not found", id=None)),
    "404": lambda e: e.reply(404, b"Not Found"),
    "500": lambda e: e.reply(500, b"KeyError"),
    "answers anything": lambda e: e.succeed({}),
}


@pytest.mark.parametrize("kind", LEGACY_ANSWERS_TO_DISCOVER)
def test_a_legacy_server_is_known_by_its_answer_to_discover(paddock, stand_in, kind):
    stand_in.handlers["server/discover"] = LEGACY_ANSWERS_TO_DISCOVER[kind]
    assert paddock.check(url=stand_in.url)["status"] == "connected"
    assert [exchange.kind for exchange in stand_in.exchanges[:2]] == [
        "server/discover",
        "initialize",
    ]


@pytest.mark.parametrize("version", ["2024-11-05", "2025-03-26", "2025-06-18"])
@pytest.mark.parametrize("harness_version", [LEGACY, MODERN])
def test_an_older_server_is_spoken_to_in_its_revision(paddock, stand_in, version, harness_version):
    result = stand_in.result
    stand_in.result = lambda e: result(e) | {"protocolVersion": version}
    assert text_of(paddock.connect(harness_version, url=stand_in.url).call("echo")) == "fine"
    (call,) = stand_in.seen("tools/call")
    assert call.headers["MCP-Protocol-Version"] == version
    assert META + "protocolVersion" not in call.message["params"].get("_meta", {})


def test_a_server_that_names_a_legacy_version_is_asked_in_that(paddock, stand_in):
    stand_in.on("server/discover")(lambda e: e.reply(400, unsupported(e, LEGACY)))
    assert paddock.check(url=stand_in.url)["status"] == "connected"


def test_an_unsupported_version_is_retried_once_with_one_that_the_server_names(paddock, modern):
    @modern.on("server/discover")
    def refuse_the_first(exchange):
        if len(modern.seen("server/discover")) == 1:
            exchange.reply(400, unsupported(exchange))
        else:
            exchange.succeed(modern.discovery)

    assert paddock.check(url=modern.url)["status"] == "connected"
    assert len(modern.seen("server/discover")) == 2


def test_a_server_with_no_version_in_common_is_told_apart(paddock, stand_in):
    stand_in.on("*")(lambda exchange: exchange.reply(400, unsupported(exchange, "2031-01-01")))
    check = paddock.check(url=stand_in.url)
    assert check["status"] == "unavailable"
    assert "version" in check["message"]
    assert len(stand_in.exchanges) <= 3


@pytest.mark.parametrize("version", [LEGACY, MODERN])
def test_a_modern_request_has_its_headers_and_no_session(paddock, modern, version):
    harness = paddock.harness(paddock.add(url=modern.url), "bridge", version)
    assert text_of(harness.call("écho")) == "fine"
    (call,) = modern.seen("tools/call")
    assert call.headers["MCP-Protocol-Version"] == MODERN
    assert call.headers["Mcp-Method"] == "tools/call"
    assert call.headers["Mcp-Name"] == "=?base64?w6ljaG8=?="
    assert call.message["params"]["_meta"][META + "protocolVersion"] == MODERN
    assert call.session is None
    assert not modern.seen("GET")


def test_a_modern_call_is_cancelled_by_closing_its_stream(paddock, modern):
    modern.on("tools/call")(lambda exchange: exchange.stream().hold())
    harness = paddock.connect(url=modern.url)
    call = harness.send_call("echo")
    (exchange,) = eventually(lambda: modern.seen("tools/call"))
    harness.cancel(call)
    assert exchange.hung_up.wait(PATIENCE)
    harness.tool_names()
    assert not modern.seen("notifications/cancelled")


def test_a_modern_stream_is_never_resumed(paddock, modern):
    modern.on("tools/call")(lambda exchange: exchange.stream(b"id: 1\ndata:\n\n").end())
    assert refusal_of(paddock.connect(url=modern.url).call("echo")) == "mcp_unavailable"
    assert not modern.seen("GET")


@pytest.mark.parametrize(
    "properties",
    [
        {"a": {"type": "string", "x-mcp-header": ""}},
        {"a": {"type": "string", "x-mcp-header": "Two\r\nLines"}},
        {"a": {"type": "number", "x-mcp-header": "A"}},
        {"a": {"type": "array", "items": {"type": "string", "x-mcp-header": "A"}}},
        {name: {"type": "string", "x-mcp-header": name} for name in ("a", "A")},
    ],
    ids=["empty", "no token", "number", "in an array", "twice"],
)
def test_a_tool_with_an_invalid_header_annotation_is_left_out(paddock, modern, properties):
    modern.tools.append(
        {"name": "odd", "inputSchema": {"type": "object", "properties": properties}}
    )
    assert paddock.connect(url=modern.url).tool_names() == ["echo"]


@pytest.mark.parametrize(
    ("code", "status"), [(-32020, 400), (-32021, 400), (-32022, 400), (-32601, 404), (-32603, 200)]
)
def test_a_relayed_error_keeps_its_status(paddock, modern, code, status):
    modern.on("prompts/list")(lambda exchange: exchange.reply(status, exchange.error(code, "no")))
    harness = paddock.connect(MODERN, url=modern.url)
    response = harness.request("prompts/list")
    assert (response["error"]["code"], harness.statuses[response["id"]]) == (code, status)


def test_listening_is_acknowledged_only_after_the_server_has(paddock, modern):
    released = threading.Event()

    @modern.on("subscriptions/listen")
    def dawdle(exchange):
        exchange.stream()
        if "test://a" in str(exchange.message):
            modern.asked = True
            released.wait(PATIENCE)
        exchange.send(acknowledgement(exchange))
        exchange.hold()

    harness = paddock.connect(MODERN, url=modern.url)
    harness.send("subscriptions/listen", {"notifications": {"resourceSubscriptions": ["test://a"]}})
    eventually(lambda: hasattr(modern, "asked"))
    harness.call("echo")
    assert not harness.inbox
    released.set()
    harness.message("notifications/subscriptions/acknowledged")


def test_a_dual_era_server_may_list_other_tools_in_each_era(paddock, stand_in):
    discovery = {"supportedVersions": [MODERN], "capabilities": {"tools": {}}}
    new_tools = {"tools": [{"name": "new", "inputSchema": {"type": "object"}}]}
    stand_in.on("server/discover")(lambda exchange: exchange.succeed(discovery))
    stand_in.on("tools/list")(lambda e: stand_in.behave(e) if e.session else e.succeed(new_tools))
    server = paddock.add(url=stand_in.url)
    old, new = (paddock.harness(server, version=version) for version in (LEGACY, MODERN))
    assert [h.tool_names() for h in (old, new, old)] == [["echo"], ["new"], ["echo"]]


@pytest.mark.parametrize("last_cursor", ["", "again", None])
def test_a_cursor_may_be_empty_or_repeat(paddock, stand_in, last_cursor):
    @stand_in.on("tools/list")
    def page(exchange):
        cursor = exchange.message.get("params", {}).get("cursor")
        tools = [{"name": "second" if cursor else "first", "inputSchema": {"type": "object"}}]
        exchange.succeed({"tools": tools, "nextCursor": last_cursor if cursor else "again"})

    assert paddock.connect(url=stand_in.url).tool_names() == ["first", "second"]


def test_input_required_with_state_alone_is_repeated_for_a_legacy_harness(paddock, modern):
    @modern.on("tools/call")
    def come_again(exchange):
        if state := exchange.message["params"].get("requestState"):
            exchange.succeed(words(state) | {"resultType": "complete"})
        else:
            exchange.succeed({"resultType": "input_required", "requestState": "later"})

    assert text_of(paddock.connect(url=modern.url).call("echo")) == "later"


@pytest.mark.parametrize("version", [LEGACY, MODERN])
def test_too_many_questions_at_once_fail_the_call(paddock, modern, version):
    questions = {str(n): {"method": "roots/list"} for n in range(1025)}
    result = {"resultType": "input_required", "inputRequests": questions}
    modern.on("tools/call")(lambda exchange: exchange.succeed(result))
    response = paddock.connect(version, url=modern.url).call("echo")
    assert refusal_of(response) == "mcp_limit_exceeded"
