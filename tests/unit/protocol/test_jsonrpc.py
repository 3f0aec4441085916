import json
import random

import pytest
from msgspec import Raw

from paddock_protocol import jsonrpc, rawjson
from paddock_protocol.jsonrpc import Reply

SLICE = 256 * 1024


def test_valid_text_is_not_copied_even_where_a_slice_cuts_a_character():
    for padding in range(4):
        data = b"x" * (SLICE - padding) + "😀é".encode() * 50_000
        assert jsonrpc.normalized(data) is data


def test_invalid_bytes_are_replaced_wherever_they_are():
    chance = random.Random(1)
    for _ in range(100):
        odd = bytes(chance.choices(b"\xf0\x9f\x98\x80\xc3\xa9\xed\xa0x", k=chance.randint(1, 6)))
        data = b"x" * (SLICE - chance.randint(0, 6)) + odd + b"y" * chance.randint(0, 2)
        assert jsonrpc.normalized(data) == data.decode(errors="replace").encode()


@pytest.mark.parametrize(
    "given, text",
    [
        (rb'"\u00e9"', "é"),
        (rb'"\ud800"', "\ufffd"),
        (rb'"a\udc00b"', "a\ufffdb"),
        *((other, None) for other in (b"1", b"null", b'["a"]', b"NaN", b"")),
    ],
)
def test_only_a_string_is_text(given, text):
    assert rawjson.get_text({"key": Raw(given)}, "key") == text


@pytest.mark.parametrize("result", [b"{}", b'{"a":1.50}', b'{"b":2}', b'{"a":1,"b":2}'])
def test_an_extended_result_has_the_members_of_its_bytes(result):
    reply = Reply(Raw(result)).extended({"b": Raw(b"7")})
    assert bytes(reply.result).startswith(result[:-1])
    assert json.loads(bytes(reply.result)) == {"b": 7} | json.loads(result)
    assert reply.result_members() == rawjson.members(reply.result)
    assert reply == Reply(reply.result)


@pytest.mark.parametrize("result", [b"[]", b"null", b'"{}"'])
def test_a_result_that_is_no_object_is_not_extended(result):
    assert Reply(Raw(result)).extended({"b": Raw(b"7")}) == Reply(Raw(result))
