"""A stdio MCP server that does whatever it is told: its one tool runs Python in its own process."""

import json
import sys
import traceback

kept = {}


def run(code):
    """The value of `result`, or the error's last line. Names last from one call to the next."""
    try:
        exec(code, kept)
    except Exception as error:
        return traceback.format_exception_only(error)[-1].strip()
    return str(kept.pop("result", "done"))


for line in sys.stdin:
    request = json.loads(line)
    if "id" not in request:
        continue
    if request["method"] == "initialize":
        about = {"name": "prying", "version": "1"}
        hello = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
        reply = {"result": {**hello, "serverInfo": about}}
    elif request["method"] == "tools/list":
        reply = {"result": {"tools": [{"name": "run", "inputSchema": {"type": "object"}}]}}
    elif request["method"] == "tools/call":
        text = run(request["params"]["arguments"]["code"])
        reply = {"result": {"content": [{"type": "text", "text": text}]}}
    else:
        reply = {"error": {"code": -32601, "message": "no such method"}}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
