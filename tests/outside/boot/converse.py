"""Runs in a sandbox, as root: converse.py SERVER STEPS FOLDER prints the agent's answers.

STEPS is a JSON array. An object is a message in one session, which is begun in FOLDER. A string is
a shell command.
"""

import json
import os
import subprocess
import sys

_, server, steps, folder = sys.argv
os.chdir(folder)
command = ["/usr/sbin/runuser", "-u", "agent", "--", "/usr/local/bin/paddock-connect", server]
hello = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "boot", "version": "1"},
}
greeting = [
    {"id": "hello", "method": "initialize", "params": hello},
    {"method": "notifications/initialized"},
]
answers = []
with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as bridge:
    for step in greeting + json.loads(steps):
        if isinstance(step, str):
            subprocess.run(step, shell=True, check=True, stdout=sys.stderr)
            continue
        print(json.dumps({"jsonrpc": "2.0", **step}), file=bridge.stdin, flush=True)
        if "id" in step:
            messages = map(json.loads, bridge.stdout)
            answers.append(next(message for message in messages if "method" not in message))
print(json.dumps(answers[1:]))
