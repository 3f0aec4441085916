"""Targets that take a JSON message."""

import json
import math
from contextlib import suppress

from paddock_agent.connect.ledger import Ledger
from paddock_protocol import headers, jsonrpc, policy, rawjson, scanning
from paddock_protocol.errors import PARSE_ERROR, RpcError
from paddock_protocol.jsonrpc import Malformed, Reply, Request, Response
from paddock_protocol.rawjson import BadJson
from tests.stress.fuzz.oracle import (
    REFUSED,
    fields,
    is_shallow,
    same,
    standard,
    target,
    without_surrogates,
)

CALL = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"a","arguments":{"b":[1]}}}'
FAILURE = {"code": 1, "message": "the daemon is gone"}
MESSAGES = (
    CALL,
    b'{"id":"a\\u00e9","result":{"x":"\\ud83d","y":NaN,"z":-1.5e300}}',
    b'{"id":null,"error":{"code":-1,"message":"\xc3\xa9"}}',
    b'\xef\xbb\xbf{"method":"notifications/cancelled",\r\n"params":{"requestId":1}}',
    b'[{"id":1.5,"method":"ping"}, true, -Infinity, 123456789012345678901234567890]',
)


def _as_documented(value):
    """What `rawjson.load` promises to make of a value."""
    match value:
        case str():
            return without_surrogates(value)
        case float():
            return value if math.isfinite(value) else None
        case list():
            return list(map(_as_documented, value))
        case dict():
            return {without_surrogates(key): _as_documented(each) for key, each in value.items()}
    return value


def _read(reader, data):
    try:
        return reader(data)
    except BadJson:
        return REFUSED


@target("rawjson", *MESSAGES)
def rawjson_agrees_with_the_standard_library(data):
    readers = (rawjson.load, rawjson.members, rawjson.items)
    value, members, items = (_read(reader, data) for reader in readers)
    if not is_shallow(data) or data.decode(errors="ignore").encode() != data:
        return
    expected = standard(data)
    assert (value is REFUSED) == (expected is REFUSED)
    assert (members is not REFUSED) == isinstance(expected, dict)
    assert (items is not REFUSED) == isinstance(expected, list)
    if value is not REFUSED:
        assert same(value, _as_documented(expected))
        assert same(standard(rawjson.encode(value)), value)
    if items is not REFUSED:
        assert same(list(map(standard, items)), expected)
    if members is not REFUSED:
        by_key = {without_surrogates(key): each for key, each in expected.items()}
        assert same({key: standard(each) for key, each in members.items()}, by_key)
        reply = jsonrpc.Reply(rawjson.Raw(data.strip())).extended({"id": rawjson.raw(7)})
        extended = standard(reply.result)
        assert same(extended, expected | {"id": expected.get("id", 7)})


def _flat(pairs):
    return [each for pair in pairs for each in pair]


@target("scanning", *MESSAGES, b' { "a" : {"b":[NaN],"c":{}} , "a":"\\\\ud\\"," } ', b"[[],{},1 ]")
def the_scanner_agrees_with_the_standard_library(data):
    """`rawjson` gives it only what is large or irregular, and no input here is large."""
    found = [_read(lambda d, b=b: list(scanning.parts(d, b)), data) for b in (b"{}", b"[]")]
    if not is_shallow(data) or data.decode(errors="ignore").encode() != data:
        return
    expected = standard(data, object_pairs_hook=_flat)
    for kind, parts in zip((dict, list), found, strict=True):
        assert (parts is not REFUSED) == isinstance(standard(data), kind)
        if parts is not REFUSED:
            assert same([standard(each, object_pairs_hook=_flat) for each in parts], expected)
            assert not parts or scanning.has_more_values(data, len(parts) - 1)


@target("jsonrpc", *MESSAGES)
def what_is_relayed_is_what_was_judged(data):
    line = jsonrpc.normalized(data)
    assert len(line.decode().encode().splitlines()) <= 1
    given = standard(line)
    try:
        message = jsonrpc.parse(line)
    except Malformed as error:
        assert standard(jsonrpc.encode_error(error.id, error)) is not REFUSED
        assert error.code != PARSE_ERROR or not isinstance(given, dict) or not is_shallow(line)
        return
    if not is_shallow(line):
        return
    if isinstance(message, Response):
        relayed = standard(jsonrpc.encode_response(message.id, message.reply))
        member = "result" if given.get("error") is None else "error"
        assert same(relayed[member], given[member])
        return
    assert message.method == without_surrogates(given["method"])
    assert isinstance(message, Request) == ("id" in given)
    if isinstance(message, Request):
        assert same(standard(message.id), given["id"])
    with suppress(RpcError):
        judged = policy.called_tool(message.params)
        relayed = jsonrpc.encode_request(1, "tools/call", message.params)
        params = dict(standard(relayed, object_pairs_hook=list))["params"]
        assert [value for key, value in params if key.casefold() == "name"] == [judged]


@target(
    "headers",
    b'{"properties":{"a":{"type":"string","x-mcp-header":"A"},"b":{"properties":'
    b'{"c":{"type":["integer","null"],"x-mcp-header":"C"}}}},"anyOf":[{}],"$defs":{}}'
    b'\xff{"name":" n\\n","arguments":{"a":"=?base64?YQ==?=","b":{"c":1e3}}}\xff=?base64?YQ==?=',
)
def mirrored_headers_are_safe_and_verify(data):
    schema, params, forged = fields(data, 3)
    try:
        mirrored = headers.mirrored_arguments(rawjson.load(schema))
        params = rawjson.members(jsonrpc.normalized(params))
    except ValueError:
        return
    made = headers.for_request("tools/call", params, mirrored)
    for text in (*made, *made.values()):
        assert text.isascii() and text.isprintable() and text == text.strip()
    received = {name.lower(): value for name, value in made.items()}
    headers.verify_standard(received, "tools/call", params)
    headers.verify_arguments(received, params, mirrored)
    received = dict.fromkeys(received, forged.decode("latin-1"))
    with suppress(RpcError):
        headers.verify_arguments(received, params, mirrored)
    with suppress(RpcError):
        headers.verify_standard(received | {"mcp-method": "tools/call"}, "tools/call", params)
        name = rawjson.get_text(params, "name")
        assert name is None or forged.startswith(b"=?base64?") or forged.decode() == name


@target(
    "ledger",
    *MESSAGES,
    b'{"id":"i","method":"initialize","params":{}}',
    b'{"id":4,"method":"tools/call","params":{"name":"caf\xe9 a\rb"}}',
    b'{"id":2,"method":"resources/subscribe","params":{"uri":"a"}}',
    b'{"id":3,"method":"subscriptions/listen","params":{"notifications":{"toolsListChanged":1}}}',
)
def the_bridge_answers_once_what_the_daemon_took_for_a_request(data):
    line = data.replace(b"\n", b" ")
    lost, answered = Ledger(), Ledger()
    lost.note_from_harness(line)
    answered.note_from_harness(line)
    assert all(standard(each) is not REFUSED for each in lost.replay() + lost.list_changes())
    failures = [standard(each)["id"] for each in lost.fail_all(FAILURE)]
    assert not lost.awaits_answers
    try:
        request = jsonrpc.parse(jsonrpc.normalized(line))
    except Malformed:
        return
    if not isinstance(request, Request) or request.method in ("", "notifications/cancelled"):
        return
    assert same(failures, [standard(request.id)]), "a daemon's death would leave it unanswered"
    assert answered.note_from_daemon(jsonrpc.encode_response(request.id, Reply.of({})))
    assert answered.fail_all(FAILURE) == [], "it would be answered twice"
    for replayed in answered.replay():
        echo = jsonrpc.encode_response(rawjson.raw(json.loads(replayed)["id"]), Reply.of({}))
        assert not answered.note_from_daemon(echo)
