"""Runs in the guest, as root: one shell command for each JSON line on the second serial port."""

import json
import os
import subprocess
import tty

port = os.open("/dev/ttyS1", os.O_RDWR | os.O_NOCTTY)
tty.setraw(port)
with open(port) as requests, open(port, "w", closefd=False) as replies:
    print(json.dumps("booted"), file=replies, flush=True)
    for line in requests:
        done = subprocess.run(json.loads(line), shell=True, capture_output=True, text=True)
        print(json.dumps([done.returncode, done.stdout, done.stderr]), file=replies, flush=True)
