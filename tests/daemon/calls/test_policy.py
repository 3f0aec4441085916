"""Each verdict is taken from what the server received."""

import json

import pytest

from tests.support.daemon import ALL_TOOLS, allow, deny
from tests.support.harness import LEGACY, META, MODERN, refusal_of, text_of

CALL = '{"jsonrpc":"2.0","id":900,"method":"tools/call","params":%s}'
DENIED = CALL % '{"name":"danger"}'

DISGUISES = [
    DENIED,
    CALL % '{"name":"echo","name":"danger"}',
    CALL % '{"name":"danger","name":"echo"}',
    CALL % r'{"name":"echo","n\u0061me":"danger"}',
    CALL % r'{"name":"d\u0061nger"}',
    CALL % r'{"name":"danger\u0000"}',
    CALL % '{"name":"echo","Name":"danger"}',
    CALL % '{"NAME":"danger"}',
    CALL % '{"name":"echo","na_me":"danger"}',
    CALL % r'{"name":"echo","name\u0000x":"danger"}',
    CALL % '{"name":["danger"]}',
    CALL % '["danger",{}]',
    CALL % '{"name":"echo","x":NaN,"name":"danger"}',
    CALL % r'{"name":"danger","x":"\ud83d","name":"echo"}',
    CALL % '{"name":"danger","task":{"ttl":1000}}',
    CALL % '{"name":"danger"},"params":{"name":"echo"}',
    CALL % '{"name":"echo"},"Params":{"name":"danger"}',
    DENIED.replace("tools/call", "Tools/Call"),
    DENIED.replace("tools/call", "tools/call "),
    DENIED.replace("tools/call", "tool\u017f/call"),
    DENIED.replace("tools/call", r"tools\/call"),
    DENIED.replace('"method"', '"method":"ping","method"'),
    DENIED.replace('"method"', '"method":"ping","Method"'),
    DENIED.replace('"id":900,', ""),
    DENIED.replace("900", "null"),
    DENIED.replace('"method"', '"result":{},"Method"'),
    f"[{DENIED}]",
    f"[[{DENIED}]]",
    "[" + DENIED.replace('"id":900,', "") + "]",
    CALL % '{"name":"echo"}' + DENIED,
]


def calls_at_server(daemon, harness):
    """The lines about tools that arrived, once all that was sent before has been dealt with."""
    assert text_of(harness.call("echo", {"text": "last"})) == "last"
    lines = (daemon.home / "scripted.record").read_bytes().splitlines()
    others = (b"last", b"initialize", b'/list","params":{}}', b'"ping","params":{}}')
    return [line for line in lines if not any(word in line for word in others)]


@pytest.mark.parametrize("version", ["2025-03-26", LEGACY])
@pytest.mark.parametrize("policy", [deny("danger"), allow("echo")])
def test_no_disguise_gets_a_denied_call_through(daemon, face, version, policy):
    daemon.add_scripted(toolPolicy=policy)
    harness = daemon.harness(face=face, version=version)
    for number, disguise in enumerate(DISGUISES):
        exchange = harness.write_bytes(disguise.replace("900", str(900 + number)).encode())
        if face == "http":
            exchange.join()

    arrived = calls_at_server(daemon, harness)

    assert len(arrived) == 4
    for line in arrived:
        assert b'"name":"echo"' in line
        assert b"nger" not in line


@pytest.mark.parametrize("line_break", ["\n", "\r", "\r\n"])
def test_a_call_inside_a_pretty_printed_body_stays_an_argument(daemon, line_break):
    daemon.add_scripted(toolPolicy=deny("danger"))
    harness = daemon.harness(face="http")
    arguments = f'{{"text":{line_break}{DENIED}{line_break}}}'
    harness.write_bytes((CALL % f'{{"name":"echo","arguments":{arguments}}}').encode()).join()

    (line,) = calls_at_server(daemon, harness)

    assert json.loads(line)["params"] == {"name": "echo", "arguments": {"text": json.loads(DENIED)}}


@pytest.mark.parametrize("version", [LEGACY, MODERN])
def test_headers_do_not_speak_for_the_body(daemon, version):
    daemon.add_scripted(toolPolicy=deny("danger"))
    harness = daemon.harness(face="http", version=version)
    meta = f',"_meta":{{"{META}protocolVersion":"{MODERN}","{META}clientCapabilities":{{}}}}'
    body = (CALL % f'{{"name":"danger"{meta if version == MODERN else ""}}}').encode()
    truthful = {"MCP-Protocol-Version": version, "Mcp-Method": "tools/call", "Mcp-Name": "danger"}
    for headers, status, code in [
        ({"Mcp-Name": "echo"}, 400, -32020),
        ({"Mcp-Method": "ping"}, 400, -32020),
        ({"Content-Type": "Application/JSON; charset=utf-16"}, 200, -32602),
        ({"Mcp-Name": "=?base64?ZGFuZ2Vy?="}, 200, -32602),
    ]:
        harness.write_bytes(body, truthful | headers, 900).join()
        assert (harness.statuses[900], harness.response(900)["error"]["code"]) == (status, code)
    assert calls_at_server(daemon, harness) == []


@pytest.mark.parametrize(
    ("policy", "echo_is_allowed"),
    [
        (ALL_TOOLS | {"tools": ["danger"]}, True),
        (allow(), False),
        (allow("Echo"), False),
        (deny("Echo", "echo "), True),
        (deny("echo"), False),
    ],
)
def test_listing_calling_and_checking_agree(daemon, policy, echo_is_allowed):
    server = daemon.add_scripted("scripted", "--page-size=2", toolPolicy=policy)
    harness = daemon.harness()
    listed = harness.tool_names()
    assert ("echo" in listed) is echo_is_allowed
    assert ("result" in harness.call("echo")) is echo_is_allowed
    assert [tool["name"] for tool in daemon.check(server)["tools"]] == listed
    verdicts = daemon.get(server, "tools")["tools"]
    assert [tool["name"] for tool in verdicts if tool["allowed"]] == listed
    assert len(verdicts) == 13


def test_a_denial_has_its_codes_and_starts_no_process(daemon):
    server = daemon.add_scripted(toolPolicy=deny("danger"))
    response = daemon.harness(greet=False).call("danger")
    assert (response["error"]["code"], refusal_of(response)) == (-32602, "mcp_tool_denied")
    assert daemon.status(server)["state"] == "idle"


def test_an_allowed_name_goes_through_though_it_is_not_listed(daemon):
    server = daemon.add_scripted(toolPolicy=allow("hidden", "echo"))
    assert daemon.harness().call("hidden")["error"]["message"] == "unknown tool"
    assert daemon.check(server)["message"].endswith("match no tool: hidden")


@pytest.mark.parametrize("last_cursor", ["", "4"])
def test_a_listing_ends_at_an_empty_or_repeated_cursor(daemon, last_cursor):
    daemon.add_scripted("scripted", "--page-size=4", f"--last-cursor={last_cursor}")
    result = daemon.harness().request("tools/list")["result"]
    assert len(result["tools"]) == 13
    assert "nextCursor" not in result
