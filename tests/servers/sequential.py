"""A stdio server that takes one call at a time, ignores cancellations, and notes each beginning.

Usage: sequential.py JOURNAL [greedy] [stubborn]. A greedy one reads all its input at once into a
queue of its own. A stubborn one ignores SIGTERM, and keeps its answers to itself.
"""

import json
import queue
import signal
import sys
import threading
import time

journal, *traits = sys.argv[1:]


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def lines():
    if "greedy" not in traits:
        return open(0, "rb", buffering=0)
    read = queue.Queue()
    threading.Thread(target=lambda: [*map(read.put, sys.stdin), read.put(None)]).start()
    return iter(read.get, None)


if "stubborn" in traits:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
for line in lines():
    request = json.loads(line)
    if request.get("method") == "initialize":
        send(id=request["id"], result={"protocolVersion": "2025-11-25", "capabilities": {}})
    elif request.get("method") == "tools/call":
        arguments = request["params"]["arguments"]
        with open(journal, "a") as file:
            print(arguments["n"], file=file)
        time.sleep(arguments["seconds"])
        if "asks" in arguments:
            send(method="notifications/message", params={"level": "error", "data": "private"})
            send(id="q", method="elicitation/create", params={"message": "private"})
        elif "stubborn" not in traits:
            send(id=request["id"], result={"content": []})
    elif request.get("id") == "q":
        with open(journal, "a") as file:
            print("refused" if "error" in request else "answered", file=file)
