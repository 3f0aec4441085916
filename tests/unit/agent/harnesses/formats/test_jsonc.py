"""Edits to JSON with comments keep all other data, wherever the comments are."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from paddock_agent.harnesses.formats import jsonc
from tests.support.harness_files import is_subsequence

tricky_text = st.text(alphabet='ab/*"\\,]}{:\n\u2028é', max_size=6)

values = st.recursive(
    st.none() | st.booleans() | st.integers() | tricky_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(tricky_text, inner, max_size=3),
    max_leaves=6,
)


@st.composite
def commented_files(draw):
    """A configuration, its text with comments between any two tokens, and those comments."""
    servers = draw(st.dictionaries(tricky_text, values, max_size=3))
    data = {"before": draw(values), "servers": servers, "after": draw(values)}
    comments = []

    def gap():
        form = draw(st.sampled_from(["", " ", "\n  ", "\r\n", '/* {}, "}} */', '// {} ,"\xa0\n']))
        if "{}" in form:
            form = form.format(f"c{len(comments)}.")
            comments.append(form.strip())
        return form

    def written(value, depth):
        if not isinstance(value, dict) or depth == 2:
            return json.dumps(value)
        members = [
            f"{gap()}{json.dumps(key)}: {written(item, depth + 1)}{gap()}"
            for key, item in value.items()
        ]
        trailing_comma = "," if members and draw(st.booleans()) else ""
        return "{" + ",".join(members) + trailing_comma + gap() + "}"

    return data, gap() + written(data, 0) + gap(), comments


@settings(derandomize=True, deadline=None, max_examples=150)
@given(commented_files(), tricky_text, values)
def test_json_edits_keep_all_other_data_and_every_comment(file, name, value):
    data, text, comments = file
    assert jsonc.loads(text) == data

    edited = jsonc.put(text, ["servers", name], value)
    assert jsonc.loads(edited) == data | {"servers": data["servers"] | {name: value}}
    assert name in data["servers"] or is_subsequence(text, edited)

    for gone in data["servers"]:
        edited = jsonc.remove(text, ["servers", gone])
        rest = {key: item for key, item in data["servers"].items() if key != gone}
        assert jsonc.loads(edited) == data | {"servers": rest}
        assert is_subsequence(edited, text)
        assert all(comment in edited for comment in comments)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(commented_files(), values)
def test_an_insertion_keeps_the_order_and_every_other_byte(file, value):
    data, text, _ = file
    for index, name in enumerate(data["servers"]):
        edited = jsonc.insert_before(text, ["servers", name], "twin", value)
        expected = list(data["servers"].items())
        expected.insert(index, ("twin", value))
        assert list(jsonc.loads(edited)["servers"].items()) == expected
        assert is_subsequence(text, edited)
