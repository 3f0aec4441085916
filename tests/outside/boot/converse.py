"""Runs in the guest: converse.py SERVER MESSAGE... prints the answer to the last request."""

import json
import subprocess
import sys

_, server, *messages = sys.argv
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
with subprocess.Popen(["/usr/local/bin/paddock-connect", server], **pipes, text=True) as bridge:
    for message in messages:
        print(message, file=bridge.stdin, flush=True)
        if "id" in json.loads(message):
            answer = next(line for line in bridge.stdout if "method" not in json.loads(line))
print(answer)
