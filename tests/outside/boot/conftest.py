import json
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.outside.boot import image
from tests.support.harness import text_of

TOOLS = ("debootstrap", "qemu-system-x86_64", "mke2fs", "npm")
KERNEL_ARGUMENTS = "root=/dev/vda rw console=ttyS0 mitigations=off"


class Guest:
    """The other end of console.py."""

    def __init__(self, qemu):
        self.qemu = qemu
        self.await_boot()

    def await_boot(self):
        assert self.qemu.stdout.readline().endswith('"booted"\n')

    def attempt(self, command, user=None):
        if user:
            command = f"runuser -u {user} -- sh -c {shlex.quote(command)}"
        print(json.dumps(command), file=self.qemu.stdin, flush=True)
        return json.loads(self.qemu.stdout.readline())

    def run(self, command, user=None):
        status, output, errors = self.attempt(command, user)
        assert status == 0, output + errors + self.attempt("journalctl -n30 -u paddock")[1]
        return output.strip()

    def paddock(self, arguments):
        return json.loads(self.run(f"paddock --json {arguments}", "operator-user"))

    def service(self, name):
        return self.run(f"systemctl show --value --property {name} paddock.service")

    def converse(self, server, *steps, under=""):
        """The agent's session: a step is a tool and its arguments, a message or a command."""
        script = []
        for number, step in enumerate(steps):
            if isinstance(step, str | dict):
                script.append(step)
            else:
                params = {"name": step[0], "arguments": step[1]}
                script.append({"id": number, "method": "tools/call", "params": params})
        command = ["python3", "/opt/converse.py", server, json.dumps(script), "/workspace"]
        return json.loads(self.run(f"{under} {shlex.join(command)}"))

    def reply(self, server, tool, **arguments):
        return self.converse(server, (tool, arguments))[0]

    def call(self, server, tool, **arguments):
        """The text of a tool that succeeds."""
        reply = self.reply(server, tool, **arguments)
        assert "result" in reply and not reply["result"].get("isError"), reply
        return text_of(reply)


@pytest.fixture(scope="session")
def guest():
    """A booted image with no network device. Software emulation works on every x86-64 host."""
    if os.geteuid() != 0 or not all(map(shutil.which, TOOLS)):
        pytest.fail(f"building the image takes root, and {', '.join(TOOLS)}", pytrace=False)
    with tempfile.TemporaryDirectory(prefix="paddock-boot-") as directory:
        disk, kernel, initrd = image.build(Path(directory))
        command = [
            *("qemu-system-x86_64", "-nodefaults", "-nic", "none", "-display", "none"),
            *("-m", "2G", "-smp", "2"),
            *("-kernel", kernel, "-initrd", initrd, "-append", KERNEL_ARGUMENTS),
            *("-drive", f"file={disk},format=raw,if=virtio,cache=unsafe"),
            *("-serial", f"file:{image.CACHE}/boot.log", "-serial", "stdio"),
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, **pipes, text=True, errors="replace") as qemu:
            try:
                yield Guest(qemu)
            finally:
                qemu.kill()
