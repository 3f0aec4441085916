"""The stdio server behind every subject. It does as little as it can, so the relay is what shows.

Its one optional argument is how many further tools to list, or a JSON file that has them.
"""

import json
import os
import sys


def tool(name, argument, kind):
    schema = {"type": "object", "properties": {argument: {"type": kind}}, "required": [argument]}
    return {"name": name, "description": f"Answers according to {argument}.", "inputSchema": schema}


TOOLS = [tool("echo", "text", "string"), tool("letters", "count", "integer")]
TOOLS[0]["annotations"] = {"readOnlyHint": True}
FURTHER = sys.argv[1] if sys.argv[1:] else "0"
if FURTHER.isdigit():
    TOOLS += [tool(f"filler_{n}", "text", "string") for n in range(int(FURTHER))]
else:
    with open(FURTHER, "rb") as listed:
        TOOLS += json.load(listed)


def answer(method, params):
    if method == "tools/call":
        arguments = params["arguments"]
        if params["name"] == "file":
            # It is not listed, so that the measured listings stay as they are.
            with open(arguments["path"]) as file:
                text = file.read()
        else:
            text = arguments["text"] if params["name"] == "echo" else "x" * arguments["count"]
        return {"result": {"content": [{"type": "text", "text": text}]}}
    if method == "tools/list":
        return {"result": {"tools": TOOLS}}
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "echo", "version": "1"}}
        return {"result": {"protocolVersion": params["protocolVersion"], **about}}
    if method == "ping":
        return {"result": {}}
    return {"error": {"code": -32601, "message": "method not found"}}


unfinished = b""
while chunk := os.read(0, 65536):
    *lines, unfinished = (unfinished + chunk).split(b"\n")
    for message in map(json.loads, lines):
        if "id" in message and "method" in message:
            reply = answer(message["method"], message.get("params"))
            sys.stdout.write(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}) + "\n")
    sys.stdout.flush()
