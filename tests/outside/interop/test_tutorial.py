"""docs/tutorial.md, command by command, from an installed package and with the real Claude Code.

It runs as a user who is not root, with loopback alone, no inherited variable and a scratch HOME.
"""

import json
import os
import re
import subprocess
import tempfile

import pytest

from tests.support.node import node_bin, npm_install
from tests.support.paths import CHECKOUT
from tests.support.real_harnesses import HARNESSES

pytestmark = pytest.mark.timeout(600)

PAGE = (CHECKOUT / "docs/tutorial.md").read_text()
NEXT = "--- next command ---\n"
AS_A_USER = 'ip link set lo up; exec unshare --user --map-user=1000 --map-group=1000 bash -c "$0"'


def steps():
    """Each command, and a pattern of its output in which `...` stands for any text."""
    for block in re.findall(r"(?s)```console\n(.*?)```", PAGE):
        for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", block):
            yield command, ".*".join(map(re.escape, re.split(r"\s*\.\.\.\s*", shown.strip())))


def test_the_tutorial_does_what_it_shows(scratch):
    (install,) = re.findall(r"(?s)```sh\n(.*?)```", PAGE)
    # pip keeps the settings that it finds through the real HOME.
    install = install.replace("~", str(scratch))
    pinned = os.environ | {"PIP_CONSTRAINT": str(CHECKOUT / "constraints.txt")}
    subprocess.run(["bash", "-ec", install], cwd=CHECKOUT, env=pinned, check=True)

    claude = npm_install(HARNESSES["claude"].package) / ".bin"
    trusted = {"projects": {str(scratch / "project"): {"hasTrustDialogAccepted": True}}}
    (scratch / ".claude.json").write_text(json.dumps(trusted))
    commands, patterns = zip(*steps(), strict=True)
    script = "exec 2>&1\n" + "".join(f"{each}\nprintf -- '{NEXT}'\n" for each in commands)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as runtime:
        ran = subprocess.run(
            [
                *("unshare", "--net", "--pid", "--mount-proc", "--kill-child"),
                *(["--map-root-user"] if os.geteuid() else []),
                *("sh", "-c", AS_A_USER, script + "wait"),
            ],
            env={
                "HOME": str(scratch),
                "PATH": f"{claude}:{node_bin()}:/usr/bin:/bin:/usr/sbin",
                "XDG_RUNTIME_DIR": runtime,
                "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            },
            cwd=scratch,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=240,
        )
    *printed, _ = ran.stdout.split(NEXT)
    for command, pattern, output in zip(commands, patterns, printed, strict=True):
        assert re.fullmatch(pattern, output.strip(), re.DOTALL), f"{command}\n{ran.stdout}"
