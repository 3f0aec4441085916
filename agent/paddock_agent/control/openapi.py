"""The OpenAPI document, derived from the operation catalog."""

import re
from collections import defaultdict
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, Final, get_args

from paddock_protocol import __version__
from paddock_protocol.errors import STATUS_OF_CODE
from paddock_protocol.operations import CATALOG, Operation
from paddock_protocol.schemas import Schema, schema_of, schemas_with_components
from paddock_protocol.shapes import ErrorEnvelope

_JSON: Final = "application/json"
_NOT_FOUND: Final = {
    "environmentId": "environment_not_found",
    "serverId": "mcp_server_not_found",
    "leaseId": "lease_not_found",
    "approvalId": "approval_not_found",
    "callId": "call_not_found",
}
_REQUEST_ID: Final = {"X-Request-Id": {"required": True, "schema": {"type": "string"}}}


def document() -> dict[str, Any]:
    replies = [operation.reply for operation in CATALOG]
    entries = [get_args(operation.reply)[0] for operation in CATALOG if operation.query]
    bodies = [operation.body for operation in CATALOG if operation.body]
    shapes = [ErrorEnvelope, *replies, *entries, *bodies]
    listed, components = schemas_with_components(shapes, "#/components/schemas/")
    schemas = dict(zip(shapes, listed, strict=True))
    paths: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for operation in CATALOG:
        paths[operation.path][operation.method.lower()] = _described(operation, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Paddock control API", "version": __version__},
        "security": [{"controlToken": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"controlToken": {"type": "http", "scheme": "bearer"}},
        },
    }


def _described(operation: Operation[Any], schemas: Mapping[Any, Schema]) -> dict[str, Any]:
    in_path = re.findall(r"\{(\w+)\}", operation.path)
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string", "minLength": 1}}
        for name in in_path
    ]
    if operation.query:
        for name, schema in schema_of(operation.query)["properties"].items():
            parameters.append({"name": name, "in": "query", "schema": schema})
    described = {
        "operationId": operation.name,
        "summary": operation.summary,
        "parameters": parameters,
        "responses": {
            str(operation.status): _success(operation, schemas),
            **_failures(operation, in_path, schemas[ErrorEnvelope]),
        },
    }
    if operation.body:
        described["requestBody"] = {
            "required": bool(schema_of(operation.body)["required"]),
            "content": {_JSON: {"schema": schemas[operation.body]}},
        }
    if operation.access == "open":
        described["security"] = []
    return described


def _success(operation: Operation[Any], schemas: Mapping[Any, Schema]) -> dict[str, Any]:
    response = {"description": HTTPStatus(operation.status).phrase, "headers": _REQUEST_ID}
    if operation.status == HTTPStatus.NO_CONTENT:
        return response
    if operation.document:
        return {**response, "content": {operation.document.partition(";")[0]: {}}}
    properties = {"data": schemas[operation.reply]}
    content = {
        _JSON: {"schema": {"type": "object", "properties": properties, "required": ["data"]}}
    }
    if operation.query:
        response["description"] = "With `follow`, a stream of entries, one a line"
        content["application/jsonl"] = {"schema": schemas[get_args(operation.reply)[0]]}
    return {**response, "content": content}


def _failures(operation: Operation[Any], in_path: list[str], envelope: Schema) -> dict[str, Any]:
    codes = {"invalid_request", "request_too_large", "internal_error", *operation.errors}
    codes.update(_NOT_FOUND[name] for name in in_path)
    if operation.access == "control":
        codes.add("unauthorized")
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
