"""No credential of an entry ends up where it can be read."""

import json

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from paddock_protocol import references
from tests.support.harness_files import URL


def test_each_variable_is_plain_or_write_only_and_the_notes_say_which(read):
    env = {"NODE_ENV": "production", "MY_TOKEN": "t", "WHATEVER": "x1", "DB_HOST": "${TOKEN}.local"}
    found = read({"command": "x", "env": env})
    assert found.server.settings.env == {"NODE_ENV": "production"}
    assert list(found.server.material.env) == ["MY_TOKEN", "WHATEVER", "DB_HOST"]
    assert found.notes[:2] == [
        "plain variables: NODE_ENV",
        "secrets: MY_TOKEN, WHATEVER, DB_HOST",
    ]


@pytest.mark.parametrize(
    "args",
    [
        ["postgresql://app:${TOKEN}@db/x"],
        ["postgresql://app:s3cret@db/x"],
        ["--api-key", "s3cret"],
        ["${TOKEN}"],
        ["--header", "Authorization: Bearer ${TOKEN}"],
        ["{file:./2.txt}"],
    ],
)
def test_a_credential_in_an_argument_becomes_a_reference(read, tmp_path, args):
    (tmp_path / "2.txt").write_text("s3cret\n")
    found = read({"command": "x", "args": args, "env": {"TOKEN": "another"}})
    stored, values = found.server.args, found.server.material.env
    assert "s3cret" not in json.dumps([stored, found.notes])
    launched = [
        arg.replace("${TOKEN}", "s3cret").replace("{file:./2.txt}", "s3cret") for arg in args
    ]
    assert [references.filled_argument(arg, values) for arg in stored] == launched
    assert (values["TOKEN"], len(references.names_in(*stored))) == ("another", 1)


@pytest.mark.parametrize("rest", ["?api_key=s3cret", "?k=${TOKEN}&a=1", "/${TOKEN}/sse"])
def test_a_credential_in_a_url_becomes_a_reference(read, rest):
    found = read({"url": URL + rest, "headers": {"K": "v"}}).server
    assert "s3cret" not in found.url
    filled = references.filled_url(found.url, found.material.env)
    assert filled == URL + rest.replace("${TOKEN}", "s3cret")
    assert found.material.headers == {"K": "v"}


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), max_examples=50)
@given(st.text("abX9-_:@=/ ", max_size=8), st.text("ab-=: ", max_size=6))
def test_a_secret_variable_is_concealed_wherever_it_is_filled_in(read, tail, before):
    value = f"zq7{tail}"
    entry = {"command": "x", "args": [before + "${MY_TOKEN}"], "env": {"DB_HOST": "${MY_TOKEN}"}}
    found = read(entry, environ={"MY_TOKEN": value})
    (argument,) = found.server.args
    assert b"zq7" not in msgspec.json.encode([argument, found.server.settings, found.notes])
    assert references.filled_argument(argument, found.server.material.env) == before + value
