"""A stdio server that keeps a diary of its starts. Its one argument is a folder.

`plan.json` there is read at each start, so a test can change the server behind the daemon's back.
"""

import json
import os
import sys
from pathlib import Path

CAPABILITIES = "io.modelcontextprotocol/clientCapabilities"

folder = Path(sys.argv[1])
plan = json.loads((folder / "plan.json").read_text())
tools = plan.get("tools", ["count"])
resources = plan.get("resources", [])
capabilities = plan.get("capabilities", {"tools": {}, "prompts": {}, "logging": {}})
description = plan.get("description", "") + os.environ.get("API_TOKEN", "")
state = {"count": 0, "client": {}, "subscribed": []}


def note(entry):
    with open(folder / "diary", "a") as diary:
        print(entry, file=diary)


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(name, arguments):
    if name == "grow":
        tools.append("grown")
        send(method="notifications/tools/list_changed")
    if name == "write":
        resources.append("written")
        send(method="notifications/resources/list_changed")
    if name == "touch":
        for uri in state["subscribed"]:
            send(method="notifications/resources/updated", params={"uri": uri})
    state["count"] += 1
    return {"content": [{"type": "text", "text": arguments.get("text", str(state["count"]))}]}


def answer(method, params):
    match method:
        case "initialize" if not plan.get("modern"):
            state["client"] = params["capabilities"]
            info = {"name": "sleeper", "version": "1"}
            greeting = {"protocolVersion": "2025-11-25", "serverInfo": info}
            return greeting | {"capabilities": capabilities, "instructions": "Count."}
        case "server/discover":
            return {"supportedVersions": ["2026-07-28"], "capabilities": capabilities}
        case "tools/list":
            client = params.get("_meta", {}).get(CAPABILITIES, state["client"])
            names = tools + (["for_special"] if "special" in client else [])
            schema = {"inputSchema": {"type": "object"}, "description": description}
            return {"tools": [{"name": name, **schema} for name in names]}
        case "prompts/list" if "cursor" in params:
            return {"prompts": [{"name": "second"}]}
        case "prompts/list":
            return {"prompts": [{"name": plan.get("prompt", "first")}], "nextCursor": "2"}
        case "resources/list":
            return {"resources": [{"uri": f"note:{name}", "name": name} for name in resources]}
        case "resources/subscribe":
            state["subscribed"].append(params["uri"])
            return {}
        case "tools/call":
            return call(params["name"], params.get("arguments", {}))
        case "ping" | "logging/setLevel" | "resources/unsubscribe":
            return {}
    return None


note("start")
if plan.get("broken"):
    sys.exit("the database is gone")
for line in sys.stdin:
    request = json.loads(line)
    if "id" in request:
        note(request["method"])
        result = answer(request["method"], request.get("params", {}))
        if request["method"] == plan.get("fails"):
            send(id=request["id"], error={"code": -32603, "message": "not now"})
        elif result is None:
            send(id=request["id"], error={"code": -32601, "message": "no such method"})
        else:
            send(id=request["id"], result=result)
