import json

import pytest
from msgspec import Raw

from paddock_protocol import downgrades, rawjson

LINK = {"type": "resource_link", "uri": "file:///a", "name": "a"}
AUDIO = {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}


def restated(result, version="2025-11-25", method="tools/call"):
    return rawjson.load(downgrades.legacy_result(method, rawjson.raw(result), version))


@pytest.mark.parametrize(
    "schema", [{"type": "array"}, {"type": ["object", "null"]}, {"anyOf": []}, {}, True, None]
)
def test_an_output_schema_that_is_not_of_an_object_is_left_out(schema):
    tool = rawjson.raw({"name": "t", "outputSchema": schema})
    assert rawjson.load(downgrades.legacy_tool(tool)) == {"name": "t"}


def test_an_input_schema_describes_an_object_by_objects():
    tool = rawjson.raw({"inputSchema": {"properties": {"a": True, "b": False}}})
    assert rawjson.load(downgrades.legacy_tool(tool))["inputSchema"] == {
        "type": "object",
        "properties": {"a": {}, "b": {"not": {}}},
    }


def test_what_is_allowed_keeps_its_bytes():
    tool = Raw(b'{ "outputSchema": {"type" : "object", "properties": {"n": {"const": 1.0}}} }')
    result = Raw(b'{ "content": [ {"type": "text"} ], "structuredContent": {"n": 1e2} }')
    assert downgrades.legacy_tool(tool) is tool
    assert downgrades.legacy_result("tools/call", result, "2024-11-05") is result


@pytest.mark.parametrize("value", [[1, 2], "words", 0, False, None])
@pytest.mark.parametrize("given", ["nothing", "a summary", "the same"])
def test_structured_content_that_is_no_object_is_wrapped_and_given_once_as_text(value, given):
    texts = {"nothing": [], "a summary": ["done"], "the same": [json.dumps(value, indent=1)]}[given]
    blocks = [{"type": "text", "text": text} for text in texts]
    result = restated({"content": blocks, "structuredContent": value})
    assert result["structuredContent"] == {"result": value}
    assert json.loads(result["content"][-1]["text"]) == value
    assert len(result["content"]) == 1 + (given == "a summary")


@pytest.mark.parametrize(
    ("version", "kinds"),
    [
        ("2025-06-18", ["resource_link", "audio"]),
        ("2025-03-26", ["text", "audio"]),
        ("2024-11-05", ["text", "resource"]),
    ],
)
def test_a_block_becomes_one_that_the_revision_has(version, kinds):
    blocks = restated({"content": [LINK, AUDIO]}, version)["content"]
    assert [block["type"] for block in blocks] == kinds
    assert "file:///a" in str(blocks[0])
    assert "AAAA" in str(blocks[1])
    prompt = {"messages": [{"role": "user", "content": block} for block in (LINK, AUDIO)]}
    messages = restated(prompt, version, "prompts/get")["messages"]
    assert [message["content"] for message in messages] == blocks
