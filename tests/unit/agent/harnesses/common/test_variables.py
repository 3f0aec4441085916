"""References, and what the user is told of them."""

import pytest


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("a${TOKEN}b${env:TOKEN}c{env:TOKEN}", "as3cretbs3cretcs3cret"),
        ("${UNSET:-x} ${EMPTY:-y} ${TOKEN:-z} [${EMPTY}]", "x y s3cret []"),
        ("${input:api-key}", "k3y"),
        ("{file:key.txt}", "from a file"),
        ("${NESTED}", "${TOKEN}"),
        ("pa$TOKEN$$", "pa$TOKEN$$"),
    ],
)
def test_references_are_filled_once(read, tmp_path, written, value):
    (tmp_path / "key.txt").write_text("from a file\r\n")
    assert read({"command": "x", "env": {"V": written}}).definition.material.env == {"V": value}


def test_a_variable_that_lands_outside_the_material_is_reported(read):
    candidate = read({"command": "x", "args": ["${TOKEN}", "K:${OWN}"], "env": {"OWN": "v"}})
    assert candidate.definition.args == ["s3cret", "K:${OWN}"]
    assert candidate.notes == [
        "the value of ${TOKEN} is now in the definition, which is no secret",
        "${OWN} is left for the server to fill in",
    ]
