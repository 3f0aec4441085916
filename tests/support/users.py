"""A daemon among real users, set up as the systemd unit and the image recipe do it.

The accounts exist in a mount namespace of the daemon's own, so the machine's stay as they are.
"""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.daemon import SERVERS, Daemon, data
from tests.support.harness import text_of

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")

# An interpreter that is in nobody's home.
PYTHON = "/usr/bin/python3"
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"


class User(NamedTuple):
    name: str
    uid: int


DAEMON = User("paddock", 41001)
SERVER = User("paddock-server", 41002)
AGENT = User("agent", 41003)
HARNESS_GID, OPERATOR_GID = 41004, 41005
FIRST_UID = 60706

# The last is not the unit's. It lets the daemon read a checkout or a Python in root's home.
CAPABILITIES = "+setuid,+setgid,+kill,+dac_read_search"


def whoami(harness):
    return json.loads(text_of(harness.call("whoami")))


def process_status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def run_as(uid, script, **options):
    """A shell script, run with the usual umask by a user who has no group but their own."""
    command = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", "sh", "-ec", script]
    options = {"env": {"PATH": SYSTEM_PATH}, "cwd": "/", **options}
    return subprocess.run(command, capture_output=True, text=True, umask=0o022, **options)


class Sandbox:
    """`mounts` maps a place in the daemon's view to what is shown there."""

    def __init__(self, root, mounts=None):
        self.root = root
        self.workspace, self.homes = root / "workspace", root / "homes"
        self.agent_home, self.server_home = root / "agent", root / "server"
        self.servers = root / "servers"
        root.chmod(0o755)
        shutil.copytree(SERVERS, self.servers)
        subprocess.run(["chmod", "-R", "a+rX", self.servers], check=True)
        for folder, owner, mode in (
            (self.workspace, AGENT, 0o2775),
            (self.agent_home, AGENT, 0o700),
            (self.server_home, SERVER, 0o700),
            (self.homes, DAEMON, 0o711),
            (root / "daemon", DAEMON, 0o755),
        ):
            folder.mkdir()
            os.chown(folder, owner.uid, owner.uid)
            folder.chmod(mode)
        self._mounts = {**self._write_accounts(), **(mounts or {})}

    def daemon(self, *flags, env=None, launcher=()):
        """Not yet started. `launcher` runs as root, before the daemon's user is taken."""
        mounts = [
            shlex.join(["mount", "--bind", str(source), place])
            for place, source in self._mounts.items()
        ]
        return Daemon(
            self.root / "daemon",
            *("--server-user", SERVER.name, "--agent-user", AGENT.name),
            *("--harness-group", HARNESS_GID, "--operator-group", OPERATOR_GID),
            *("--workdir", self.workspace, "--server-homes", self.homes, *flags),
            env={"PATH": SYSTEM_PATH, **(env or {})},
            launcher=[
                *("unshare", "--mount", "sh", "-ec"),
                *("; ".join([*mounts, "umask 002", 'exec "$@"']), "sh", *launcher),
                *("setpriv", f"--reuid={DAEMON.uid}", f"--regid={DAEMON.uid}", "--init-groups"),
                *(f"--inh-caps={CAPABILITIES}", f"--ambient-caps={CAPABILITIES}"),
            ],
        )

    def server(self, name, *args, key=None):
        """The fields that define one of tests/servers. With a key, it gets a uid of its own."""
        material = {"material": {"env": {"API_KEY": key}}} if key else {}
        script = str(self.servers / f"{name}.py")
        return {"command": PYTHON, "args": ["-S", script, *args], **material}

    def as_agent(self, script):
        env = {"PATH": SYSTEM_PATH, "HOME": str(self.agent_home)}
        done = run_as(AGENT.uid, script, cwd=self.workspace, env=env)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def _write_accounts(self):
        homes = {DAEMON: self.root / "daemon", SERVER: self.server_home, AGENT: self.agent_home}
        users = [f"{name}:x:{uid}:{uid}::{home}:/bin/sh" for (name, uid), home in homes.items()]
        groups = [
            *(f"{user.name}:x:{user.uid}:" for user in (DAEMON, SERVER)),
            f"{AGENT.name}:x:{AGENT.uid}:{SERVER.name}",
            f"paddock-harness:x:{HARNESS_GID}:{DAEMON.name},{AGENT.name}",
            # No image should have the agent in this one. Its servers must not get it even so.
            f"paddock-operator:x:{OPERATOR_GID}:{DAEMON.name},{AGENT.name}",
        ]
        files = {"passwd": ["root:x:0:0::/root:/bin/sh", *users], "group": ["root:x:0:", *groups]}
        for name, lines in files.items():
            (self.root / name).write_text("\n".join(lines) + "\n")
            (self.root / name).chmod(0o644)
        return {f"/etc/{name}": self.root / name for name in files}


@contextlib.contextmanager
def open_sandbox(mounts=None, parent=None):
    with tempfile.TemporaryDirectory(prefix="paddock-", dir=parent) as root:
        yield Sandbox(Path(root), mounts)


def confine(daemon, server, **limits):
    body = {"revision": daemon.get(server)["revision"], **limits}
    return data(daemon.api.put(f"mcp-servers/{server['id']}/confinement", json=body))


def pry(harness, code):
    """What tests/servers/prying.py makes of this code."""
    return text_of(harness.call("run", {"code": f"import os, subprocess\n{code}"}))
