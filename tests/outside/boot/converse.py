"""Runs in the guest, as root: converse.py SERVER STEPS prints the answers that the agent gets.

STEPS is a JSON array. An object is a message in the one session, and a string a shell command.
"""

import json
import subprocess
import sys

_, server, steps = sys.argv
command = ["runuser", "-u", "agent", "--", "/usr/local/bin/paddock-connect", server]
answers = []
with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as bridge:
    for step in json.loads(steps):
        if isinstance(step, str):
            subprocess.run(step, shell=True, check=True, stdout=sys.stderr)
            continue
        print(json.dumps({"jsonrpc": "2.0", **step}), file=bridge.stdin, flush=True)
        if "id" in step:
            messages = map(json.loads, bridge.stdout)
            answers.append(next(message for message in messages if "method" not in message))
print(json.dumps(answers))
