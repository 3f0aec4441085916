import json
import signal
import sys

import click
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddock_agent.cli.support import arguments
from paddock_protocol import rawjson
from tests.support.daemon import allow, data, deny
from tests.support.terminal import Terminal, running
from tests.support.waiting import eventually

SCHEMA = {
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "ratio": {"type": "number"},
        "flag": {"type": "boolean"},
        "maybe": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
        "names": {"type": ["array", "null"], "items": {"type": "string"}},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}},
        "version": {"enum": ["1", "2"]},
        "options": {"type": "object"},
        "loop": {"$ref": "#/properties/loop"},
    },
    "$defs": {"size": {"type": "integer"}},
}


@pytest.mark.parametrize(
    ("words", "sent"),
    [
        (["text=007"], '{"text":"007"}'),
        (["text=true", "flag=true"], '{"text":"true","flag":true}'),
        (["text=a=b:=c"], '{"text":"a=b:=c"}'),
        (["text="], '{"text":""}'),
        (["count=18446744073709551617"], '{"count":18446744073709551617}'),
        (["ratio=1.10"], '{"ratio":1.10}'),
        (["maybe=null"], '{"maybe":null}'),
        (["names=1"], '{"names":["1"]}'),
        (["names=a", "names=b"], '{"names":["a","b"]}'),
        (['names=["a"]'], '{"names":["a"]}'),
        (["sizes=1", "sizes=2"], '{"sizes":[1,2]}'),
        (["version=1"], '{"version":"1"}'),
        (['options={"a":1}'], '{"options":{"a":1}}'),
        (["loop=1", "unlisted=word"], '{"loop":1,"unlisted":"word"}'),
        (["text:=null"], '{"text":null}'),
        (['{"count": 1, "text": "x"}', "count=2"], '{"count":2,"text":"x"}'),
    ],
)
def test_values_take_the_schemas_types(words, sent):
    assert rawjson.encode(arguments.parse(words, SCHEMA)).decode() == sent


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["count=1.5"], "'count' takes integer"),
        (["ratio=NaN"], "'ratio' takes number"),
        (["flag=yes"], "true or false"),
        (["sizes=1", "sizes=big"], "not 'big'"),
        (["names=[a]"], "takes array"),
        (["text=a", "text=b"], "given twice"),
        (["text"], "not key=value"),
        (["text:=word"], "takes JSON"),
        (["{broken"], "not a JSON object"),
        (["text=caf\udce9"], "not UTF-8"),
    ],
)
def test_a_value_that_does_not_fit_is_bad_usage(words, cause):
    with pytest.raises(click.UsageError, match=cause):
        arguments.parse(words, SCHEMA)


keywords = st.sampled_from(["type", "items", "anyOf", "$ref", "enum", "const", "properties", "a"])
leaves = st.sampled_from([None, True, 1, 0.5, "array", "string", "integer", "#", "#/properties/a"])
schemas = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(keywords, inner))


@settings(derandomize=True, deadline=None)
@given(schemas, st.lists(st.text() | st.sampled_from(["1", "[1]", "1e999"]), min_size=1))
def test_whatever_the_schema_the_outcome_is_json_or_a_usage_error(schema, values):
    try:
        parsed = arguments.parse([f"a={value}" for value in values], {"properties": {"a": schema}})
    except click.UsageError as error:
        assert "'a'" in error.message
    else:
        assert list(json.loads(rawjson.encode(parsed))) == ["a"]


def test_a_published_server(daemon, paddock):
    paddock("add", "time", "--", sys.executable, "-m", "mcp_server_time")
    answer = daemon.cli("call", "time", "get_current_time", "timezone=Asia/Tokyo")
    assert json.loads(answer.stdout)["datetime"].endswith("+09:00")
    assert "timezone  string  yes" in paddock("tools", "time", "get_current_time").stdout
    misspelled = paddock("call", "time", "get_current_time", "timezon=UTC", status=1)
    assert "did you mean `timezone`?" in misspelled.stderr


def test_arguments_reach_the_server_typed_also_from_a_pretty_file(daemon, paddock, offer, scratch):
    offer({"name": "echo", "inputSchema": {"properties": {"text": {"type": "string"}}}})
    (scratch / "input").write_text('{\r\n "delay": 0,\r\n "text": "x"\r\n}', encoding="utf-8-sig")
    assert (
        paddock("call", "scripted", "echo", "--input", scratch / "input", "text=1").stdout == "1\n"
    )
    [call] = daemon.received(method="tools/call")
    assert call["params"]["arguments"] == {"delay": 0, "text": "1"}


def test_a_denied_call_never_reaches_the_server(daemon, paddock):
    daemon.add_scripted(toolPolicy=deny("danger"))
    refusal = paddock("call", "scripted", "danger", "--json", status=1)
    assert json.loads(refusal.stderr)["error"]["code"] == "mcp_tool_denied"
    assert daemon.received(method="tools/call") == []


def test_tools_and_call_work_during_a_run(daemon, paddock):
    daemon.add_scripted("scripted", "--page-size", "2", toolPolicy=allow("echo", "ask"))
    data(daemon.api.post("runs"), 201)
    listed = json.loads(paddock("tools", "scripted", "--json").stdout)
    assert [tool["name"] for tool in listed] == ["echo", "ask"]
    assert "\ndanger    denied " in paddock("tools", "scripted", "--all").stdout
    assert paddock("call", "scripted", "echo", "text=hi").stdout == "hi\n"


@pytest.mark.parametrize(
    ("result", "status", "shown"),
    [
        ({"content": [{"type": "text", "text": "no"}], "isError": True}, 1, "no\n"),
        ({"content": [], "structuredContent": {"a": 1}}, 0, '{\n  "a": 1\n}\n'),
        (
            {"content": [{"type": "image", "data": "AA==", "mimeType": "image/png"}]},
            0,
            "[image/png",
        ),
        ({"content": [{"type": "resource", "resource": {"uri": "a:b", "text": "t"}}]}, 0, "t\n"),
        ({"content": [7]}, 0, "[unknown content"),
    ],
)
def test_results(daemon, paddock, result, status, shown):
    daemon.add_scripted()
    words = ("call", "scripted", "result", f"value:={json.dumps(result)}")
    assert paddock(*words, status=status).stdout.startswith(shown)
    assert json.loads(paddock(*words, "--json", status=status).stdout) == result


def test_json_gives_the_result_as_the_server_spelled_it(daemon, paddock):
    daemon.add_scripted()
    result = r'{"content":[],"n":1.10,"big":18446744073709551617,"odd":NaN,"half":"\ud83d"}'
    line = f'{{"jsonrpc":"2.0","id":$ID,"result":{result}}}\n'
    assert paddock("call", "scripted", "raw", f"line={line}", "--json").stdout == result + "\n"


def test_a_servers_own_error(daemon, paddock):
    daemon.add_scripted()
    error = 'error:={"code": -32000, "message": "quota spent"}'
    assert "quota spent" in paddock("call", "scripted", "fail", error, status=1).stderr


def test_a_call_that_waits_for_approval_shows_why_and_no_amount(daemon, paddock):
    daemon.add_scripted()
    paddock("rules", "scripted", "add", "echo", "--ask")
    with running(daemon, "call", "scripted", "echo", "text=hi") as call:
        shown = call.stderr.readline()
        (held,) = json.loads(paddock("approvals", "--json").stdout)
        paddock("approve", held["id"])
        assert call.stdout.read() == "hi\n"
    assert held["id"] in shown and shown.split()[1].isalpha()


def test_progress_goes_to_standard_error(daemon, paddock):
    daemon.add_scripted()
    result = paddock("call", "scripted", "progress", "steps=2")
    assert (result.stdout, result.stderr) == ("finished\n", "progress: 1/2\nprogress: 2/2\n")


def test_a_slow_start_shows_a_spinner(daemon, scratch):
    daemon.add_scripted("slow", "--wait-for", str(scratch / "go"))
    with Terminal(daemon, "check", "slow") as terminal:
        terminal.expect("a first start can take a while")
        (scratch / "go").touch()
        assert terminal.finish() == 0


def test_ctrl_c_cancels_the_call_at_the_server(daemon):
    daemon.add_scripted()
    with running(daemon, "call", "scripted", "hang") as process:
        [call] = eventually(lambda: daemon.received(method="tools/call"))
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert process.stderr.read().strip() == "Interrupted."
    [notice] = eventually(lambda: daemon.received(method="notifications/cancelled"))
    assert notice["params"]["requestId"] == call["id"]
