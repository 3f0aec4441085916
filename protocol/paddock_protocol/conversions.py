"""A message of one era, restated for the other. What needs no change keeps its bytes."""

from collections.abc import Callable, Collection
from typing import Final

from msgspec import Raw

from paddock_protocol import downgrades, eras, rawjson
from paddock_protocol.eras import Era, McpClient, Peer
from paddock_protocol.errors import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    RESOURCE_NOT_FOUND,
    URL_ELICITATION_REQUIRED,
    LimitExceeded,
)
from paddock_protocol.jsonrpc import Reply, Request
from paddock_protocol.rawjson import Members

MOST_QUESTIONS: Final = 1024

_EMPTY_CURSOR: Final = "paddock:empty"
_COMPLETE: Final = {"resultType": eras.COMPLETE}
UNCACHED: Final = {**_COMPLETE, "ttlMs": rawjson.raw(0), "cacheScope": rawjson.raw("private")}
_CACHEABLE: Final = eras.LIST_METHODS | eras.SKILL_METHODS | {"resources/read"}
_MODERN_META: Final = frozenset(
    {eras.META_VERSION, eras.META_CAPABILITIES, eras.META_CLIENT_INFO, eras.META_LOG_LEVEL}
)


def capabilities_for(era: Era, capabilities: Members, declared_in: Era) -> Members:
    """Tasks and extensions work differently in each era, so they do not cross."""
    if era == declared_in:
        return dict(capabilities)
    return {key: value for key, value in capabilities.items() if key not in ("tasks", "extensions")}


def legacy_meta(meta: Members) -> dict[str, object]:
    """The `_meta` of a request to a legacy server."""
    if meta.keys() <= _MODERN_META:
        return {}
    return {key: value for key, value in meta.items() if key not in _MODERN_META}


def modern_meta(meta: Members, client: McpClient, *, roots: bool) -> dict[str, object]:
    """The `_meta` of a request to a modern server."""
    restated = legacy_meta(meta)
    capabilities = capabilities_for("modern", client.capabilities, client.era)
    if not roots:
        capabilities.pop("roots", None)
    restated[eras.META_VERSION] = eras.MODERN_VERSION
    restated[eras.META_CAPABILITIES] = capabilities
    restated[eras.META_CLIENT_INFO] = client.info
    # A legacy harness expects log messages without asking for them.
    if client.log_level or client.era == "legacy":
        restated[eras.META_LOG_LEVEL] = client.log_level or eras.DEFAULT_LOG_LEVEL
    return restated


def reply_for(request: Request, reply: Reply, client: McpClient, is_translated: bool) -> Reply:
    """A server's reply as `client` can take it. `is_translated` if their eras differ."""
    if client.era == "legacy":
        return _legacy_reply(request, reply, client, is_translated)
    return _modern_reply(request, reply, client) if is_translated else reply


def _modern_reply(request: Request, reply: Reply, client: McpClient) -> Reply:
    """A legacy server's reply, with what a modern harness requires."""
    if reply.error:
        code = reply.error_code
        if code == URL_ELICITATION_REQUIRED and (visits := _visits(request, reply, client)):
            return Reply.of({"resultType": "input_required", "inputRequests": visits})
        if code not in (RESOURCE_NOT_FOUND, URL_ELICITATION_REQUIRED):
            return reply
        code = INVALID_PARAMS if code == RESOURCE_NOT_FOUND else INTERNAL_ERROR
        return Reply(error=rawjson.raw({**rawjson.members(reply.error), "code": code}))
    cacheable = request.method in _CACHEABLE
    if cacheable and (page := _with_empty_cursor(request, reply)):
        reply = Reply.of({key: value for key, value in page.items() if key != "nextCursor"})
    return reply.extended(UNCACHED if cacheable else _COMPLETE)


def _legacy_reply(request: Request, reply: Reply, client: McpClient, is_translated: bool) -> Reply:
    """A reply with nothing in it that a legacy harness's revision forbids."""
    if reply.error or not (is_translated or downgrades.lacks_blocks(client.version)):
        return reply
    if request.method not in eras.LIST_METHODS:
        return Reply(downgrades.legacy_result(request.method, reply.result, client.version))
    if is_translated and (page := _with_empty_cursor(request, reply)):
        return Reply.of({**page, "nextCursor": _EMPTY_CURSOR})
    return reply


def modern_params(params: Members) -> Members:
    """Put back the empty cursor that `_legacy_reply` has replaced."""
    if rawjson.get_text(params, "cursor") == _EMPTY_CURSOR:
        return {**params, "cursor": rawjson.raw("")}
    return params


def introduction(
    peer: Peer, client: McpClient, changing_lists: Collection[str], *, shared: bool
) -> Reply:
    """The answer to `initialize` or `server/discover`.

    `changing_lists` are those whose changes the daemon announces, whatever the server does.
    """
    capabilities = capabilities_for(client.era, peer.capabilities, peer.era)
    if shared and peer.era == "legacy":
        # Most extensions need both sides, and this server knows only the daemon's capabilities.
        capabilities.pop("extensions", None)
    if "extensions" not in capabilities:
        declared = rawjson.members_or_none(peer.capabilities.get("extensions"))
        if kept := {key: declared[key] for key in eras.ONE_SIDED_EXTENSIONS if key in declared}:
            capabilities["extensions"] = rawjson.raw(kept)
    for kind in capabilities.keys() & changing_lists:
        details = rawjson.members_or_none(capabilities[kind])
        capabilities[kind] = rawjson.raw({**details, "listChanged": True})
    result: dict[str, object] = {**peer.other_fields, "capabilities": capabilities}
    if client.era == "legacy":
        return Reply.of({**result, "protocolVersion": client.version, "serverInfo": peer.info})
    meta = {**eras.meta_of(peer.other_fields), eras.META_SERVER_INFO: peer.info}
    return Reply.of({**result, **UNCACHED, "supportedVersions": eras.VERSIONS, "_meta": meta})


def with_text_block(result: Raw) -> Raw:
    """A tool's result, made readable for a harness that ignores `structuredContent`."""
    fields = rawjson.members_or_none(result)
    if "structuredContent" not in fields or rawjson.get(fields, "content"):
        return result
    block = {"type": "text", "text": bytes(fields["structuredContent"]).decode()}
    return rawjson.raw({**fields, "content": [block]})


def with_questions_rewritten(result: Raw, rewrite: Callable[[str, Members], Members]) -> Raw:
    """An `input_required` result, each of whose requests has been given to `rewrite`."""
    fields = rawjson.members(result)
    requests = rawjson.members_or_none(fields.get("inputRequests"))
    if len(requests) > MOST_QUESTIONS:
        raise too_many_questions()
    changed: dict[str, object] = {}
    for key, source in requests.items():
        request = rawjson.members_or_none(source)
        params = rawjson.members_or_none(request.get("params"))
        rewritten = rewrite(rawjson.get_text(request, "method") or "", params)
        if rewritten != params:
            changed[key] = {**request, "params": rewritten}
    return rawjson.raw({**fields, "inputRequests": {**requests, **changed}}) if changed else result


def too_many_questions() -> LimitExceeded:
    return LimitExceeded(f"the server asks more than {MOST_QUESTIONS} questions at once")


def demanded_visits(reply: Reply) -> list[Members]:
    """The URL elicitations in a legacy server's error -32042."""
    details = rawjson.members_or_none(rawjson.members(reply.error).get("data"))
    demanded = eras.array_in(details, "elicitations")[:MOST_QUESTIONS]
    return [rawjson.members_or_none(each) for each in demanded]


def _with_empty_cursor(request: Request, reply: Reply) -> Members | None:
    """The page if its `nextCursor` is "", which ends a legacy list and continues a modern one."""
    is_paged = request.method in eras.LIST_METHODS and request.method != "tools/list"
    page = rawjson.members_or_none(reply.result) if is_paged else {}
    return page if rawjson.get_text(page, "nextCursor") == "" else None


def _visits(request: Request, reply: Reply, client: McpClient) -> dict[str, object]:
    """The URLs that a legacy server wants visited first; none in the repeat after a visit."""
    can_visit = client.can_answer("elicitation/create", {"mode": rawjson.raw("url")})
    askable = request.method in eras.SUBJECT_OF and "inputResponses" not in request.params
    if not (can_visit and askable):
        return {}
    return {
        f"url-{index}": {"method": "elicitation/create", "params": params}
        for index, params in enumerate(demanded_visits(reply))
    }
