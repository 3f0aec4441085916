"""What a stand-in keeps of its key, and which keys cannot be brokered."""

import json
import random
import re
import string

import pytest

from paddock_protocol.stand_ins import (
    keys_in,
    stand_in_for,
    stand_ins_for,
    visible_part,
    why_not_brokerable,
    with_stand_ins,
)

KEY = "ntn_Zr7uQ2mXp9Lw4vTbZr7uQ2mXp9Lw4vTb"
OTHER = "kT9x2LmQ7vB4nR8sW1zYkT9x"


def given(value, chosen=None):
    return with_stand_ins("KEY", value, stand_ins_for("S1", "KEY", value, chosen))


@pytest.mark.parametrize(
    ("key", "shape"),
    [
        ("ghp_" + "Z" * 36, "ghp_[0-9a-f]{36}"),
        ("pk.eyJ1IjoiWloifQ.ZZZZZZ", r"pk\.eyJ[0-9a-f]{11}\.[0-9a-f]{6}"),
        ("279a2e9d-83b3-c416-7e2d-f721593e42a0:fx", r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-\w{12}:fx"),
        ("xoxb-1234-5678-ZZZZ", "xoxb(-[0-9a-f]{4}){3}"),
        ("correct-horse-battery", "[0-9a-f]{7}-[0-9a-f]{5}-[0-9a-f]{7}"),
        ("Bearer ZZZZZZZZZZ", "Bearer [0-9a-f]{10}"),
        ("ZZ+Z/ZZZZZ==", "[0-9a-f]{10}=="),
        ("pin", "[0-9a-f]{8}"),
        ("-.-", r"-\.-[0-9a-f]{8}"),
    ],
)
def test_a_stand_in_keeps_the_shape_of_its_key(key, shape):
    assert re.fullmatch(shape, given(key))
    assert given(key) != key


@pytest.mark.parametrize("seed", range(20))
def test_keys_of_one_shape_get_one_stand_in(seed):
    chance = random.Random(seed)
    lengths = [chance.randrange(5, 30) for _ in range(3)]
    letters = string.ascii_letters + string.digits + '+/é "'
    one, other = (
        "tvly-" + ".".join("".join(chance.choices(letters, k=n)) for n in lengths) for _ in "ab"
    )
    assert given(one) == given(other) != stand_in_for("S1", "OTHER", one)
    assert len(given(one)) == len(one)


def test_in_json_only_the_credentials_are_replaced():
    def document(key, other):
        headers = {"Authorization": f"Bearer {key}", "Notion-Version": "2022-06-28"}
        return json.dumps({**headers, "more": [{"url": f"https://a.test/?key={other}"}], "n": 1.0})

    value = document(KEY, OTHER)
    assert keys_in("KEY", value) == {"KEY": KEY, "KEY[1]": OTHER}
    assert given(value) == document(*stand_ins_for("S1", "KEY", value).values())


def test_a_key_that_json_spells_with_escapes_is_replaced():
    value = r'{"token" : "ab\/cd\u0041efgh"}'
    assert keys_in("KEY", value) == {"KEY": "ab/cdAefgh"}
    assert re.fullmatch('{"token" : "[0-9a-f]{10}"}', given(value))


def test_json_that_spells_no_valid_text_is_one_key():
    value = r'{"token": "abcdefgh\ud800"}'
    assert keys_in("KEY", value) == {"KEY": value}


def test_a_web_address_keeps_its_host():
    assert re.fullmatch("https://a.test/hook/[0-9a-f]{24}", given(f"https://a.test/hook/{OTHER}"))


@pytest.mark.parametrize("chosen", ["CHOSEN-TEXT", '{"token": "CHOSEN-TEXT"}'])
def test_a_chosen_stand_in_takes_the_place_of_the_credential(chosen):
    assert given(json.dumps({"token": KEY}), chosen) == '{"token": "CHOSEN-TEXT"}'


def test_a_rotation_is_visible_only_if_it_changes_more_than_the_key():
    assert visible_part("KEY", KEY) == visible_part("KEY", OTHER) != visible_part("KEY", "a:fx")
    old, rotated, moved = (
        visible_part("KEY", json.dumps({"token": key, "region": region}))
        for key, region in ((KEY, "eu"), (OTHER, "eu"), (KEY, "us"))
    )
    assert old == rotated != moved


@pytest.mark.parametrize(
    "variable",
    [
        ("AWS_SECRET_ACCESS_KEY", None),
        ("AWS_SESSION_TOKEN", KEY),
        ("SLACK_SIGNING_SECRET", KEY),
        ("ACCOUNT", json.dumps({"private_key": "-----BEGIN PRIVATE KEY-----\nAAAA"})),
        ("PGPASSWORD", KEY),
        ("MYSQL_ROOT_PASSWORD", KEY),
        ("DATABASE_URI", "postgresql://app:word@db.test/app"),
        ("DSN", "app:word@tcp(db.test)/app"),
        ("PW", KEY, ["db.test:5432"]),
        ("PW", KEY, ["db.test:6543"], ["postgres://app:${secret:PW}@db.test:6543/app"]),
        ("OPTIONS", '{"region": "eu"}'),
        ("OPTIONS", json.dumps({"token": KEY, "password": 12345678})),
    ],
)
def test_a_key_that_is_never_sent_over_http_cannot_be_brokered(variable):
    assert why_not_brokerable(*variable)


@pytest.mark.parametrize(
    "variable",
    [
        ("GITLAB_PRIVATE_TOKEN", KEY, ["gitlab.test"]),
        ("ES_PASSWORD", "word", ["search.test:9200"]),
        ("HEADERS", json.dumps({"Authorization": f"Bearer {KEY}", "max_tokens": 5})),
        ("PW", KEY, ["a.test"], ["https://me:${secret:PW}@a.test", "redis://me:word@db.test"]),
    ],
)
def test_other_keys_can_be_brokered(variable):
    assert why_not_brokerable(*variable) is None
