"""A stdio server that tells where it works. Each start is noted in the file `$DIARY`.

Its tools are `where`, `roots` and those that a file `tools` in its folder names. With `--modern` it
speaks 2026-07-28. Otherwise it asks for its roots as it starts, and after each change of them.
"""

import json
import os
import sys

MODERN = "--modern" in sys.argv
CAPABILITIES = "io.modelcontextprotocol/clientCapabilities"
state = {"declared": False, "roots": None, "call": None}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def report(**more):
    known = {"cwd": os.getcwd(), "pid": os.getpid(), "key": os.environ.get("API_KEY")}
    known |= {"declared": state["declared"], "roots": state["roots"], "files": os.listdir()}
    return {"content": [{"type": "text", "text": json.dumps(known | more)}]}


def modern_call(params):
    state["declared"] = "roots" in params["_meta"][CAPABILITIES]
    wanted = {"r": {"method": "roots/list"}} if params["name"] == "roots" else {}
    if params["arguments"].get("elicit"):
        form = {"message": "?", "requestedSchema": {"type": "object", "properties": {}}}
        wanted["e"] = {"method": "elicitation/create", "params": form}
    answers = params.get("inputResponses", {})
    if wanted.keys() - answers.keys():
        return {"resultType": "input_required", "inputRequests": wanted, "requestState": "s"}
    return {"resultType": "complete", **report(**answers.get("r", {}))}


def answer(method, params):
    match method:
        case "initialize" if not MODERN:
            state["declared"] = "roots" in params["capabilities"]
            greeting = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}
            return greeting | {"serverInfo": {"name": "resident", "version": "1"}}
        case "server/discover" if MODERN:
            return {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
        case "tools/list":
            names = ["where", "roots"]
            if os.path.exists("tools"):
                with open("tools") as file:
                    names += file.read().split()
            return {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names]}
        case "tools/call" if params["name"] == "git":
            command = f"git -C {params['arguments']['repository']} status 2>&1"
            return {
                "content": [{"type": "text", "text": os.popen(command).read()}],
                "isError": True,
            }
        case "tools/call":
            return modern_call(params) if MODERN else report()
        case "ping":
            return {}
    return None


with open(os.environ.get("DIARY", os.devnull), "a") as diary:
    print(os.getcwd(), file=diary)
for line in sys.stdin:
    message = json.loads(line)
    method, params = message.get("method"), message.get("params", {})
    if method is None:
        state["roots"] = message.get("result", {}).get("roots")
        if message["id"] == "in-call":
            send(id=state["call"], result=report())
    elif "id" not in message:
        if state["declared"] and method.endswith(("/initialized", "roots/list_changed")):
            send(id="at-start", method="roots/list")
    elif params.get("name") == "roots" and not MODERN:
        state["call"] = message["id"]
        send(id="in-call", method="roots/list")
    elif (result := answer(method, params)) is None:
        send(id=message["id"], error={"code": -32601, "message": "no such method"})
    else:
        send(id=message["id"], result=result)
