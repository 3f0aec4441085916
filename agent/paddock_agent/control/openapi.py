"""The OpenAPI document, derived from the operation catalog."""

import re
from collections import defaultdict
from collections.abc import Mapping
from http import HTTPStatus
from typing import Annotated, Any, Final, get_args

from msgspec import Meta

from paddock_protocol import __version__
from paddock_protocol.config import MergePatch, ServerConfig
from paddock_protocol.errors import STATUS_OF_CODE
from paddock_protocol.event_types import EVENT_TYPES
from paddock_protocol.operations import (
    CATALOG,
    IDEMPOTENCY_HEADER,
    IDEMPOTENCY_KEY_PATTERN,
    Access,
    Operation,
)
from paddock_protocol.remedies import Remedy
from paddock_protocol.schemas import Schema, patch_schema_of, schema_of, schemas_with_components
from paddock_protocol.shapes import ErrorEnvelope, Shape
from paddock_protocol.status import LockHolder

_JSON: Final = "application/json"
_COMPONENTS: Final = "#/components/schemas/"
_NOT_FOUND: Final = {
    "environmentId": "environment_not_found",
    "serverId": "mcp_server_not_found",
    "leaseId": "lease_not_found",
    "approvalId": "approval_not_found",
    "callId": "call_not_found",
    "tokenId": "token_not_found",
}
_REQUEST_ID: Final = {"X-Request-Id": {"required": True, "schema": {"type": "string"}}}
_IDEMPOTENCY_KEY: Final[dict[str, Any]] = {
    "name": IDEMPOTENCY_HEADER,
    "in": "header",
    "description": "For an hour, the same key and request get the first reply",
    "schema": {"type": "string", "pattern": f"^{IDEMPOTENCY_KEY_PATTERN}$"},
}


class ErrorDetails(Shape, frozen=True):
    """What an error says as data. Which fields it has depends on its code."""

    field: Annotated[str | None, Meta(description="The path of the value that is refused")] = None
    server: str | None = None
    cause: Annotated[str | None, Meta(description="The message without its remedy")] = None
    remedy: Remedy | None = None
    holders: list[LockHolder] | None = None
    current_revision: int | None = None
    current_version: int | None = None
    current_etag: str | None = None
    in_force: Annotated[bool, Meta(description="The change holds, but is not stored yet")] = False
    role: Access | None = None
    required_role: Access | None = None


def document() -> dict[str, Any]:
    replies = [shape for operation in CATALOG for shape in _reply_shapes(operation)]
    entries = [entry for operation in CATALOG for entry in _streamed_shapes(operation)]
    bodies = [operation.body for operation in CATALOG if operation.body]
    shapes = [ErrorEnvelope, ErrorDetails, *replies, *entries, *bodies]
    listed, components = schemas_with_components(shapes, _COMPONENTS)
    schemas = dict(zip(shapes, listed, strict=True))
    schemas[MergePatch] = _for_generators(patch_schema_of(ServerConfig))
    _name_codes_and_types(components)
    paths: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for operation in CATALOG:
        paths[operation.path][operation.method.lower()] = _describe(operation, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Paddock control API", "version": __version__},
        "security": [{"controlToken": []}],
        "paths": paths,
        "components": {
            "schemas": {name: _for_generators(each) for name, each in components.items()},
            "securitySchemes": {"controlToken": {"type": "http", "scheme": "bearer"}},
        },
    }


def _name_codes_and_types(components: dict[str, Schema]) -> None:
    """In Python these are plain strings and dicts, so that a client can read a newer daemon."""
    later = "Later releases may add more."
    components["ErrorCode"] = {"description": later, "type": "string", "enum": [*STATUS_OF_CODE]}
    components["EventType"] = {"description": later, "type": "string", "enum": [*EVENT_TYPES]}
    components["ErrorBody"]["properties"] |= {
        "code": {"$ref": _COMPONENTS + "ErrorCode"},
        "details": {"$ref": _COMPONENTS + "ErrorDetails"},
    }
    components["Event"]["properties"]["type"] = {"$ref": _COMPONENTS + "EventType"}


def _for_generators(schema: Schema) -> Schema:
    """An equivalent schema, from which generators of code make usable types.

    openapi-typescript makes a field with a `default` required, even in a request. It also takes an
    object that says nothing about its members for one that can have none.
    """
    schema = {"x-default" if key == "default" else key: value for key, value in schema.items()}
    if "properties" in schema:
        schema["properties"] = {k: _for_generators(v) for k, v in schema["properties"].items()}
    elif schema.get("type") == "object":
        schema.setdefault("additionalProperties", True)
    for key in "items", "additionalProperties":
        if isinstance(schema.get(key), dict):
            schema[key] = _for_generators(schema[key])
    if "anyOf" in schema:
        schema["anyOf"] = list(map(_for_generators, schema["anyOf"]))
    return schema


def _reply_shapes(operation: Operation[Any]) -> list[Any]:
    return list(dict.fromkeys([operation.reply, operation.dry_run_reply or operation.reply]))


def _streamed_shapes(operation: Operation[Any]) -> tuple[Any, ...]:
    """The shape of the entries, for an operation that can stream them."""
    return get_args(operation.reply) if hasattr(operation.query, "follow") else ()


def _describe(operation: Operation[Any], schemas: Mapping[Any, Schema]) -> dict[str, Any]:
    in_path = re.findall(r"\{(\w+)\}", operation.path)
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
        for name in in_path
    ]
    if operation.query:
        for name, schema in schema_of(operation.query)["properties"].items():
            parameters.append({"name": name, "in": "query", "schema": schema})
    if operation.method != "GET":
        parameters.append(_IDEMPOTENCY_KEY)
    described = {
        "operationId": operation.name,
        "summary": operation.summary,
        "x-role": operation.access,
        "parameters": parameters,
        "responses": {
            str(operation.status): _success(operation, schemas),
            **_failures(operation, in_path, schemas[ErrorEnvelope]),
        },
    }
    if operation.body:
        is_patch = operation.body is MergePatch
        media_types = [_JSON, "application/merge-patch+json"] if is_patch else [_JSON]
        described["requestBody"] = {
            "required": bool(schema_of(operation.body).get("required")),
            "content": {each: {"schema": schemas[operation.body]} for each in media_types},
        }
    if operation.access == "open":
        described["security"] = []
    return described


def _success(operation: Operation[Any], schemas: Mapping[Any, Schema]) -> dict[str, Any]:
    response = {"description": HTTPStatus(operation.status).phrase, "headers": _REQUEST_ID}
    if operation.status == HTTPStatus.NO_CONTENT:
        return response
    if operation.document:
        media_type = operation.document.partition(";")[0]
        text = {} if media_type == _JSON else {"schema": {"type": "string"}}
        return {**response, "content": {media_type: text}}
    replies = [schemas[shape] for shape in _reply_shapes(operation)]
    properties = {"data": {"anyOf": replies} if replies[1:] else replies[0]}
    content = {
        _JSON: {"schema": {"type": "object", "properties": properties, "required": ["data"]}}
    }
    for entry in _streamed_shapes(operation):
        response["description"] = "With `follow`, a stream of entries, one a line"
        content["application/jsonl"] = {"schema": schemas[entry]}
    return {**response, "content": content}


def _failures(operation: Operation[Any], in_path: list[str], envelope: Schema) -> dict[str, Any]:
    codes = {"invalid_request", "request_too_large", "internal_error", *operation.errors}
    codes.update(_NOT_FOUND[name] for name in in_path)
    if operation.access != "open":
        codes.add("unauthorized")
    if operation.access not in ("open", "read"):
        codes.add("forbidden")
    if operation.method != "GET":
        codes.add("idempotency_key_reused")
    # The baseline judges every change of a server, and whatever would reach one that breaks it.
    if operation.method != "GET" and "/mcp-" in operation.path:
        codes.add("baseline_violation")
    by_status: defaultdict[int, list[str]] = defaultdict(list)
    for code, status in STATUS_OF_CODE.items():
        if code in codes:
            by_status[status].append(f"`{code}`")
    return {
        str(status): {
            "description": ", ".join(named),
            "headers": _REQUEST_ID,
            "content": {_JSON: {"schema": envelope}},
        }
        for status, named in by_status.items()
    }
