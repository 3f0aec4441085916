"""A modern stdio server, one of whose tools answers with an array and no text."""

import json
import sys

OUTPUTS = {
    "rows": ({"type": "array", "items": {"type": "string"}}, ["first-row", "second-row"]),
    "record": ({"type": "object", "properties": {"any": True}}, {"any": "one-record"}),
}
TOOLS = [
    {"name": name, "description": name, "inputSchema": {"type": "object"}, "outputSchema": schema}
    for name, (schema, _) in OUTPUTS.items()
]


def answer(method, params):
    match method:
        case "server/discover":
            result = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
        case "tools/list":
            result = {"tools": TOOLS, "ttlMs": 60_000, "cacheScope": "public"}
        case "tools/call":
            result = {"content": [], "structuredContent": OUTPUTS[params["name"]][1]}
        case _:
            return {"error": {"code": -32601, "message": "method not found"}}
    return {"result": {"resultType": "complete", **result}}


for request in map(json.loads, sys.stdin):
    if "id" in request:
        reply = answer(request["method"], request.get("params"))
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
