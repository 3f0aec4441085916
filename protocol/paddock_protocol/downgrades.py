"""Tools and results, restated for a harness whose revision allows less than the server's.

Such a harness rejects a whole listing for one schema that it does not expect, and a whole result
for one block. What needs no change keeps its bytes.
"""

from typing import Final

from msgspec import Raw

from paddock_protocol import eras, rawjson
from paddock_protocol.rawjson import Members

# The first revision with each kind of block that not all of them have. Revisions sort as text.
_BLOCK_SINCE: Final = {"audio": "2025-03-26", "resource_link": "2025-06-18"}
_BOOLEAN_SCHEMAS: Final = {b"true": Raw(b"{}"), b"false": Raw(b'{"not":{}}')}


def lacks_blocks(version: str) -> bool:
    return version < _BLOCK_SINCE["resource_link"]


def legacy_tool(source: Raw) -> Raw:
    """A modern tool. A legacy schema describes an object, and each property by an object."""
    tool = rawjson.members(source)
    restated = dict(tool)
    for key in tool.keys() & {"inputSchema", "outputSchema"}:
        schema = rawjson.members_or_none(tool[key])
        if key == "outputSchema" and rawjson.get_text(schema, "type") != "object":
            del restated[key]
        elif (legacy := _legacy_schema(schema)) != schema:
            restated[key] = rawjson.raw(legacy)
    return source if restated == tool else rawjson.raw(restated)


def legacy_result(method: str, result: Raw, version: str) -> Raw:
    """The result of a request, as a harness of that legacy `version` can take it."""
    fields = rawjson.members_or_none(result) if method in ("tools/call", "prompts/get") else {}
    restated = dict(fields)
    if "structuredContent" in fields and memoryview(fields["structuredContent"])[0] != ord("{"):
        value = fields["structuredContent"]
        # Wrapped, not left out: Gemini CLI would fill it in from the text, and then reject it.
        restated["structuredContent"] = rawjson.raw({"result": value})
        blocks = eras.array_in(fields, "content")
        # A server is to give the value as text too, but it may have given only a summary.
        if not any(_is_text_of(value, block) for block in blocks[:8]):
            restated["content"] = rawjson.raw([*blocks, _text(bytes(value).decode())])
    if lacks_blocks(version):
        for key, restate in (("content", _block_for), ("messages", _message_for)):
            given = eras.array_in(restated, key)
            if (older := [restate(version, each) for each in given]) != given:
                restated[key] = rawjson.raw(older)
    return result if restated == fields else rawjson.raw(restated)


def _legacy_schema(schema: Members) -> Members:
    legacy = dict(schema)
    if rawjson.get_text(schema, "type") != "object":
        legacy["type"] = rawjson.raw("object")
    given = rawjson.members_or_none(schema.get("properties"))
    properties = {name: _BOOLEAN_SCHEMAS.get(bytes(each), each) for name, each in given.items()}
    if properties != given:
        legacy["properties"] = rawjson.raw(properties)
    return legacy


def _is_text_of(value: Raw, block: Raw) -> bool:
    """Whether the two are the same but for white space."""
    text = rawjson.get_text(rawjson.members_or_none(block), "text") or ""
    return text.encode().translate(None, b" \t\r\n") == bytes(value).translate(None, b" \t")


def _message_for(version: str, source: Raw) -> Raw:
    message = rawjson.members_or_none(source)
    if (block := message.get("content")) and (older := _block_for(version, block)) is not block:
        return rawjson.raw({**message, "content": older})
    return source


def _block_for(version: str, source: Raw) -> Raw:
    block = rawjson.members_or_none(source)
    kind = rawjson.get_text(block, "type") or ""
    if version >= _BLOCK_SINCE.get(kind, ""):
        return source
    if kind == "resource_link":
        return _text(bytes(source).decode())
    sound = {"uri": "audio:inline", "mimeType": block.get("mimeType"), "blob": block.get("data")}
    return rawjson.raw({"type": "resource", "resource": sound})


def _text(text: str) -> Raw:
    return rawjson.raw({"type": "text", "text": text})
