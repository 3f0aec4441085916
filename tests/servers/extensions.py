"""A stdio server with the skills and events extensions. Its argument is the era that it speaks."""

import json
import os
import sys

META = "io.modelcontextprotocol/"
CAPABILITIES = {
    "tools": {},
    "resources": {},
    "events": {"listChanged": True},
    "extensions": {META + "skills": {"directoryRead": True}, "example/two-sided": {}},
}
SKILL = {"uri": "skill://tidy/SKILL.md", "frontmatter": {"name": "tidy"}, "resources": "dynamic"}
ANSWERS = {
    "tools/list": {"tools": [{"name": name, "inputSchema": {}} for name in ("emit", "log")]},
    "skills/list": {"skills": [SKILL]},
    "skills/get": {"skill": SKILL},
    "resources/directory/read": {"resources": []},
    "events/list": {"events": []},
    "events/subscribe": {"id": "hook"},
    "ping": {},
}
is_modern = sys.argv[1] == "modern"
if is_modern:
    ANSWERS["server/discover"] = {"supportedVersions": ["2026-07-28"], "capabilities": CAPABILITIES}
else:
    about = {"protocolVersion": "2025-11-25", "serverInfo": {"name": "extensions", "version": "1"}}
    ANSWERS["initialize"] = {"capabilities": CAPABILITIES, **about}
streams = {}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def send_on(stream, kind, **params):
    params["_meta"] = {META + "subscriptionId": stream}
    send(method=f"notifications/events/{kind}", params=params)


def call(tool):
    if tool == "log":
        send(method="notifications/message", params={"level": "error", "data": "for the caller"})
    for stream, name in streams.items() if tool == "emit" else ():
        send_on(stream, "event", name=name, data={"key": os.environ.get("API_KEY")})
    return {"content": [{"type": "text", "text": json.dumps(sorted(streams.values()))}]}


for message in map(json.loads, sys.stdin):
    method, params = message["method"], message.get("params", {})
    if method == "notifications/cancelled":
        streams.pop(params["requestId"], None)
    elif method == "events/stream":
        streams[message["id"]] = params["name"]
        send_on(message["id"], "active")
    elif method in ANSWERS or method == "tools/call":
        result = call(params["name"]) if method == "tools/call" else ANSWERS[method]
        modern = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
        send(id=message["id"], result=result | (modern if is_modern else {}))
    elif "id" in message:
        send(id=message["id"], error={"code": -32601, "message": "method not found"})
