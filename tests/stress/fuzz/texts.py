"""Targets that take a configuration file or a header."""

import re

from paddock_agent.harnesses.formats import jsonc
from paddock_supervisor.oauth.challenge import Challenge
from tests.stress.fuzz.oracle import REFUSED, is_shallow, same, standard, target, texts
from tests.support.harness_files import is_subsequence


def _load(text):
    try:
        return jsonc.loads(text)
    except (ValueError, RecursionError):
        return REFUSED


def _comments(text):
    found = re.findall(r'"(?:[^"\\]|\\.)*"|(//[^\r\n]*|/\*.*?\*/)', text, re.DOTALL)
    return [comment.rstrip() for comment in found if comment]


@target(
    "jsonc",
    b'mcp\xffa\xff// c\r\n{\r\n\t"mcp": {"a": [1,], /* d */ "b": "//", // e\r\n},}',
    b'x\xffy\xff{"a":1 /* } */ // f\xc2\xa0\n}',
    b'x\xffy\xff{\n  "x": {\n    // g\n    "z": 1,\n    "y": {}\n  }\n}\n',
    b'x\xffy\xff{"x": {"y": {}, "y": /* h */ {}}}',
)
def an_edit_changes_its_member_alone(data):
    parent, key, text = texts(data, 3)
    document, plain = _load(text), standard(text.encode())
    if not is_shallow(data):
        return
    assert plain is REFUSED or same(document, plain)
    if not isinstance(document, dict) or not isinstance(document.get(parent, {}), dict):
        return
    members = document.setdefault(parent, {})
    is_new = key not in members
    members[key] = {"args": [key, "/*"]}
    edited = jsonc.put(text, (parent, key), members[key])
    assert same(jsonc.loads(edited), document)
    removed = jsonc.remove(edited, (parent, key))
    del members[key]
    assert same(jsonc.loads(removed), document)
    if is_new:
        assert _comments(removed) == _comments(edited) == _comments(text)
    else:
        # A comment within the member, as between its key and its value, goes with it.
        assert is_subsequence(_comments(removed), _comments(edited))


def _quoted(text):
    return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


@target(
    "challenge",
    b'Basic realm="a", Bearer error=invalid_token, scope="b c"\xffhttps://h/"m"\xffread write',
)
def a_challenge_is_read_as_it_was_written(data):
    header, url, scope = texts(data, 3)
    assert Challenge.parse(header) == Challenge() or "bearer" in header.lower()
    written = (
        f"Basic scope={_quoted(header)}, Bearer realm={_quoted(header)},"
        f"resource_metadata={_quoted(url)} , SCOPE = {_quoted(scope)}, Other error=x"
    )
    assert Challenge.parse(written) == Challenge(url or None, tuple(scope.split()))
