import json
import math

from hypothesis import given
from hypothesis import strategies as st

from paddock_protocol import headers, jsonrpc, rawjson
from paddock_protocol.framing import Dropped, LineSplitter
from paddock_protocol.jsonrpc import Malformed, Reply
from tests.support.properties import in_pieces, seeded

any_text = st.text(st.characters() | st.sampled_from('\ud83d"\\\n\u2028{}'))
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | any_text,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(any_text, inner, max_size=4),
    max_leaves=8,
)
objects = st.dictionaries(st.text(), values, max_size=5)
ids = st.integers() | st.text()


@seeded
@given(st.lists(st.binary(max_size=30)), st.lists(st.integers(0, 1000)))
def test_lines_are_the_same_however_they_are_cut(given_lines, cuts):
    lines = [line.replace(b"\n", b"") for line in given_lines]
    splitter, found = LineSplitter(limit=20), []
    for piece in in_pieces(b"".join(line + b"\n" for line in lines), cuts):
        found += splitter.feed(piece)
        assert splitter.buffered <= 20
    assert found == [line if len(line) <= 20 else Dropped(line, line) for line in lines]


@seeded
@given(objects, st.sampled_from([None, 0, 2]))
def test_members_keep_their_bytes(fields, indent):
    members = rawjson.members(json.dumps(fields, indent=indent).encode())
    assert list(members) == list(fields)
    for key, value in fields.items():
        assert bytes(members[key]).split() == json.dumps(value, indent=indent).encode().split()


@seeded
@given(values)
def test_whatever_is_loaded_can_be_encoded(value):
    loaded = rawjson.load(json.dumps(value).encode())
    assert json.loads(rawjson.encode(loaded)) == loaded
    if not isinstance(value, str | list | dict) and (value is None or math.isfinite(value)):
        assert loaded == value


@seeded
@given(ids, st.text(), objects, st.sampled_from(["\n", "\r", "\r\n"]))
def test_a_rebuilt_request_is_one_line_that_means_the_same(request_id, method, params, newline):
    message = {"id": request_id, "method": method, "params": params, "Params": 1}
    body = json.dumps(message, indent=1).replace("\n", newline).encode()
    request = jsonrpc.parse(jsonrpc.normalized(body))
    rebuilt = jsonrpc.encode_request(7, request.method, request.params)
    assert len(rebuilt.splitlines()) == 1
    assert jsonrpc.id_key(request.id) == request_id
    expected = {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}
    assert json.dumps(json.loads(rebuilt)) == json.dumps(expected)


envelope_members = st.lists(
    st.tuples(
        st.sampled_from(["jsonrpc", "id", r"\u0069d", "method", "params", "result", "error", "x"]),
        st.sampled_from(["", "tools/call", 7, {"name": "t", "_meta": {}}]) | values,
    ),
    max_size=3,
)


@seeded
@given(st.sampled_from(["method", "result"]), envelope_members, envelope_members, st.booleans())
def test_reading_in_one_pass_gives_what_reading_by_members_does(kind, before, after, among_logs):
    members = [*before, ("jsonrpc", "2.0"), ("id", 1), (kind, "m"), *after]
    data = "{" + ",".join(f'"{key}":{json.dumps(value)}' for key, value in members) + "}"

    def outcome(parse):
        try:
            return parse(data.encode(), among_logs=among_logs)
        except Malformed as error:
            return error.id, error.as_json()

    assert outcome(jsonrpc.parse) == outcome(jsonrpc.parse_by_members)


@seeded
@given(objects, st.integers(0, 1000), st.binary(max_size=3))
def test_damage_is_reported_and_never_crashes(params, position, damage):
    data = json.dumps({"id": 1, "method": "m", "params": params}).encode()
    position %= len(data)
    data = jsonrpc.normalized(data[:position] + damage + data[position + 1 :])
    try:
        jsonrpc.parse(data)
    except Malformed as error:
        assert json.loads(jsonrpc.encode_response(error.id, Reply.failure(error)))["error"]
    else:
        assert isinstance(json.loads(data), dict)


@seeded
@given(st.integers(1, 10**9), objects, st.permutations(["jsonrpc", "id", "result"]))
def test_an_id_is_salvaged_from_the_envelope_and_not_from_the_payload(request_id, result, order):
    fields = {"jsonrpc": "2.0", "id": request_id, "result": {"id": 0, "x": result, "y": {"id": 0}}}
    data = json.dumps({key: fields[key] for key in order}).encode()
    assert jsonrpc.id_key(jsonrpc.salvage_id(data[:60], data[-60:])) == request_id


@seeded
@given(st.text() | st.sampled_from(["=?base64?AA==?=", " padded "]), st.text() | st.integers())
def test_mirrored_headers_are_safe_and_agree_with_their_body(name, argument):
    params = rawjson.members(json.dumps({"name": name, "arguments": {"a": argument}}).encode())
    mirrored = {"Mcp-Param-A": ("a",)}
    sent = {k.lower(): v for k, v in headers.for_request("tools/call", params, mirrored).items()}
    assert all(v.isascii() and v.isprintable() and v == v.strip() for v in sent.values())
    headers.verify_standard(sent, "tools/call", params)
    headers.verify_arguments(sent, params, mirrored)
