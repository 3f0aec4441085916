"""A stdio server whose errors have a null id. It ignores `ping`.

Usage: null_ids.py CODE sequential|threaded [NOTIFICATION...|*]. It answers those notifications
with an error, a little late, and a call of `lose` with an error of the same code.
"""

import json
import sys
import threading
import time

code, manner, *unknown = sys.argv[1:]
GREETING = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}


def send(**message):
    sys.stdout.write(json.dumps({"jsonrpc": "2.0", **message}) + "\n")
    sys.stdout.flush()


def serve(message):
    method, params = message["method"], message.get("params", {})
    if method == "initialize":
        send(id=message["id"], result=GREETING)
    elif method == "tools/list":
        send(id=message["id"], result={"tools": []})
    elif "id" not in message and {"*", method.removeprefix("notifications/")} & {*unknown}:
        time.sleep(0.1)
        send(id=None, error={"code": int(code), "message": f"unknown: {method}"})
    elif method == "tools/call" and params["name"] == "lose":
        send(id=None, error={"code": int(code), "message": "lost"})
    elif method == "tools/call":
        time.sleep(params["arguments"]["seconds"])
        send(id=message["id"], result={"content": []})


for message in map(json.loads, sys.stdin):
    if manner == "threaded":
        threading.Thread(target=serve, args=[message], daemon=True).start()
    else:
        serve(message)
