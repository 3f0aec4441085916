import json
import random

import pytest

from paddock_protocol import jsonrpc, limits, rawjson, scanning
from paddock_protocol.errors import LimitExceeded
from paddock_protocol.jsonrpc import Malformed
from paddock_protocol.rawjson import BadJson

WORDS = [
    *("NaN", "-Infinity", "Infinity", "1", "-", "0.5e3", "true", " ", "\t", "\\", '"', ":"),
    *(",", ",", "[", "]", "{", "}", '"NaN"', '"a":', '"\\ud83d"', '"\\\\ud"', '"\\uD83D\\ude00"'),
]


def test_the_parts_are_those_that_the_standard_library_finds():
    chance, accepted = random.Random(3), 0
    for _ in range(30_000):
        brackets = chance.choice(["[]", "{}"])
        inside = "".join(chance.choices(WORDS, k=chance.randint(0, 4)))
        inside = chance.choice(['"a":', '"\\ud83d" : ', ""]) + inside if "{" in brackets else inside
        text = brackets[0] + inside + brackets[1]
        if chance.random() < 0.3:
            text, brackets = f"[NaN, {text} ,{text}] ", "[]"
        try:
            expected = json.loads(text, object_pairs_hook=lambda pairs: [*sum(pairs, ())])
        except ValueError:
            with pytest.raises(BadJson):
                list(scanning.parts(text.encode(), brackets.encode()))
            continue
        accepted += 1
        parts = [bytes(part).decode() for part in scanning.parts(text.encode(), brackets.encode())]
        assert all(part == part.strip() and part in text for part in parts)
        found = [json.loads(part, object_pairs_hook=lambda p: [*sum(p, ())]) for part in parts]
        assert json.dumps(found) == json.dumps(expected), text
    assert accepted > 3000


@pytest.mark.parametrize("shift", range(4))
def test_punctuation_in_strings_is_no_value(shift):
    text = json.dumps(["x" * shift + ',\\"[' * 200_000, "\\" * 200_000, [1, 2]]).encode()
    assert not scanning.has_more_values(text, 5)
    assert scanning.has_more_values(text, 4)


def wide(count):
    return b"{%b}" % b",".join(b'"%d":0' % number for number in range(count))


def test_too_wide_a_level_is_refused_and_never_taken_for_empty():
    assert len(rawjson.members(wide(limits.OBJECT_MEMBERS))) == limits.OBJECT_MEMBERS
    with pytest.raises(LimitExceeded):
        rawjson.members_or_none(rawjson.Raw(wide(limits.OBJECT_MEMBERS + 1)))
    many = {"a": rawjson.raw([0] * (limits.VALUES_READ + 1))}
    with pytest.raises(LimitExceeded):
        rawjson.get(many, "a")
    assert rawjson.get_text(many, "a") is None
    assert len(rawjson.get(many, "a", rawjson.ANY_NUMBER)) > limits.VALUES_READ


@pytest.mark.parametrize("params", [b"%b", b'{"_meta":%b}'])
def test_a_request_that_is_too_wide_is_refused_under_its_id(params):
    with pytest.raises(Malformed) as caught:
        jsonrpc.parse(b'{"id":7,"method":"m","params":%b}' % params % wide(20_000))
    assert (bytes(caught.value.id), caught.value.data) == (b"7", {"code": "mcp_limit_exceeded"})


def test_what_is_only_passed_on_may_be_as_wide_as_it_likes():
    request = jsonrpc.parse(b'{"id":7,"method":"m","params":{"arguments":%b}}' % wide(20_000))
    assert bytes(request.params["arguments"]) == wide(20_000)


def test_normalizing_cuts_no_character():
    for shift in range(4):
        data = b"x" * shift + "\U0001f600".encode() * 200_000
        assert jsonrpc.normalized(b"\xef\xbb\xbf" + data + b"\xf0") == data + "\ufffd".encode()


def test_a_value_that_only_begins_like_a_remembered_one_is_scanned_anew():
    filler = b"0," * 200_000
    honest, disguised = (
        b'[%bNaN,"aaaaaaaaaaaaaaaa"]' % filler,
        b'[%bNaN],"name":"x","b":[1]' % filler,
    )
    assert len(honest) == len(disguised)
    for arguments, name in [(honest, b'"a"'), (disguised, b'"x"'), (honest, b'"a"')]:
        line = b'{"id":1,"method":"m","params":{"name":"a","arguments":%b}}' % arguments
        assert bytes(jsonrpc.parse(line).params["name"]) == name


@pytest.mark.parametrize("word", [b"-Infinity", b"NaN", b'"\\ud800"'])
def test_an_irregular_word_is_found_across_the_end_of_a_slice(word):
    for spaces in range(256 * 1024 - 12, 256 * 1024 + 2):
        assert [*map(bytes, rawjson.items(b"[%b%b]" % (b" " * spaces, word)))] == [word]


@pytest.mark.parametrize(
    ("shape", "unit", "mib", "answered_as"),
    [
        (b'{"id":7,"method":"%b"}', b"a", 4, b"7"),
        (b'{"id":"%b","method":"m"}', b"a", 4, b"null"),
        (b'{"id":7,"method":"m","params":{"name":"%b"}}', b"a", 4, b"7"),
        (b'{"id":7,"method":"m","params":{"%b":1}}', b"a", 4, b"7"),
        (b'{"result":"%b","id":7}', b"\xff", 23, b"7"),
        (b'["%b"]', b"\xff", 23, b"null"),
    ],
)
def test_what_would_swell_as_text_is_refused(shape, unit, mib, answered_as):
    line = jsonrpc.normalized(shape % (unit * mib * limits.MIB))
    assert len(line) < limits.MESSAGE_BYTES + limits.MIB
    with pytest.raises(Malformed) as caught:
        jsonrpc.batch_items(line) or jsonrpc.parse(line)
    assert (bytes(caught.value.id), caught.value.code) == (answered_as, LimitExceeded.number)
