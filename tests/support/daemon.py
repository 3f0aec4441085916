"""A real daemon in a scratch directory, driven from outside."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx

from paddock_protocol.event_types import EVENT_TYPES
from tests.support.harness import LEGACY, BridgeHarness, HttpHarness
from tests.support.waiting import eventually

BIN = Path(sys.executable).parent
SERVERS = Path(__file__).parents[1] / "servers"
PATCHED_DAEMON = Path(__file__).with_name("patched_daemon.py")
ALL_TOOLS = {"mode": "all", "tools": []}


def allow(*tools):
    return {"mode": "allow", "tools": list(tools)}


def deny(*tools):
    return {"mode": "deny", "tools": list(tools)}


def definition(name, **fields):
    defaults = {"enabled": True, "authentication": "none", "toolPolicy": ALL_TOOLS}
    return {"name": name, "transport": "http" if "url" in fields else "stdio", **defaults, **fields}


def data(response, status=200):
    assert response.status_code == status, response.text
    return response.json()["data"]


def error(response, status, code):
    assert response.status_code == status, response.text
    assert response.json()["error"]["code"] == code, response.text
    return response.json()["error"]


class Daemon:
    """`api` is a client whose relative paths start at the Environment: `api.get("status")`.

    `patches` are those of patched_daemon.py. The class has those that the whole run asks for.
    """

    patches = ()
    expects_traceback = False

    def __init__(self, home, *flags, env=None, launcher=(), patches=()):
        self.patches = [*self.patches, *patches]
        self.home = Path(home)
        self.home.mkdir(exist_ok=True)
        self.runtime_dir = self.home / "run"
        self.state_dir = self.home / "state"
        self.flags = [str(flag) for flag in flags]
        self.env = env or {}
        self.launcher = list(launcher)
        self.process = None
        self._first_seq = 0
        self._resources = contextlib.ExitStack()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._resources.close()
        if self.process.poll() is None:
            assert self.stop() == 0, self.log
        # With its state outside the root filesystem, a daemon leaves its tokens in /dev/shm.
        if (token := self.runtime_dir / "control.token").is_symlink():
            shutil.rmtree(token.resolve().parent, ignore_errors=True)
        assert self.expects_traceback or "Traceback" not in self.log, self.log
        unlisted = set(re.findall(r'"event": "(.*?)"', self.log)).difference(EVENT_TYPES)
        assert not unlisted, f"add {unlisted} to paddock_protocol/event_types.py"

    @contextlib.contextmanager
    def borrowed(self):
        """For one test of many: `events` gives only its own, and all that it added is removed."""
        newest = data(self.api.get("events", params={"limit": 1}))
        self._first_seq = newest[-1]["seq"] if newest else 0
        logged = len(self.log)
        lasting, self._resources = self._resources, contextlib.ExitStack()
        try:
            yield self
        finally:
            self._resources.close()
            self._resources = lasting
            self.api.event_hooks = {}
            for holder in self.status()["lock"]["holders"]:
                self.api.delete(f"{holder['kind']}s/{holder['id']}")
            for token in data(self.api.get("tokens")):
                self.api.delete(f"tokens/{token['id']}")
            # Unlike an empty configuration, a deletion waits until the processes are gone.
            for server in data(self.api.get("mcp-servers")):
                assert self.api.delete(f"mcp-servers/{server['id']}").is_success
            assert self.api.delete("marks").is_success
            for record in self.home.glob("*.record"):
                record.unlink()
        assert "Traceback" not in self.log[logged:], self.log[logged:]

    @property
    def command(self):
        patched = [sys.executable, "-P", str(PATCHED_DAEMON), ",".join(self.patches)]
        return [
            *self.launcher,
            *(patched if self.patches else [str(BIN / "paddock")]),
            *("serve", "--mcp-listen", "127.0.0.1:0"),
            *("--runtime-dir", str(self.runtime_dir), "--state-dir", str(self.state_dir)),
            *(("--server-user", "root") if os.geteuid() == 0 else ()),
            *("--server-homes", str(self.home / "homes"), *self.flags),
        ]

    @property
    def log(self):
        return (self.home / "daemon.log").read_text()

    @property
    def endpoints(self):
        return json.loads((self.runtime_dir / "endpoints.json").read_text())

    def token(self, kind):
        return (self.runtime_dir / f"{kind}.token").read_text().strip()

    def start(self):
        ready = self.runtime_dir / "endpoints.json"
        ready.unlink(missing_ok=True)
        with open(self.home / "daemon.log", "a") as log:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stderr=log, env=os.environ | self.env
            )
        eventually(lambda: ready.exists() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.reconnect()

    def reconnect(self):
        """Take up the current environment id and token."""
        self.api = self._resources.enter_context(
            httpx.Client(
                transport=httpx.HTTPTransport(uds=str(self.runtime_dir / "control.sock")),
                base_url=f"http://paddock/v1/environments/{self.endpoints['environmentId']}/",
                headers={"Authorization": f"Bearer {self.token('control')}"},
                timeout=60,
                trust_env=False,
            )
        )

    def refusal_to_start(self):
        """What a daemon that must not start says."""
        attempt = subprocess.run(
            self.command, capture_output=True, text=True, timeout=30, env=os.environ | self.env
        )
        assert attempt.returncode != 0
        assert "Traceback" not in attempt.stderr, attempt.stderr
        return attempt.stderr

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(10)
        finally:
            self.kill()

    def reboot(self):
        """Start again as after a boot, when only the root filesystem is left."""
        self.stop()
        shutil.rmtree(self.state_dir)
        shutil.rmtree(self.runtime_dir)
        self.start()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def add(self, name, **fields):
        return data(self.api.post("mcp-servers", json=definition(name, **fields)), 201)

    def add_scripted(self, name="scripted", *flags, **fields):
        """Add tests/servers/scripted.py. `received(name)` tells what reached it."""
        args = [str(SERVERS / "scripted.py"), "--record", str(self.home / f"{name}.record")]
        return self.add(name, command=sys.executable, args=["-S", *args, *flags], **fields)

    def received(self, name="scripted", method=None):
        record = self.home / f"{name}.record"
        lines = record.read_bytes().split(b"\n")[:-1] if record.exists() else []
        messages = [json.loads(line) for line in lines]
        return [message for message in messages if method in (None, message.get("method"))]

    def get(self, server, part=""):
        return data(self.api.get(f"mcp-servers/{server['id']}{part and '/' + part}"))

    def put(self, server, **changes):
        return data(self.api.put(f"mcp-servers/{server['id']}", json=self.get(server) | changes))

    def put_settings(self, server, **settings):
        body = {"revision": self.get(server)["revision"], **settings}
        return data(self.api.put(f"mcp-servers/{server['id']}/settings", json=body))

    def rotate(self, server, **material):
        return self.api.put(f"mcp-servers/{server['id']}/credentials", json={"material": material})

    def check(self, server):
        return data(self.api.post(f"mcp-servers/{server['id']}/check"))

    def status(self, server=None):
        status = data(self.api.get("status"))
        if server is None:
            return status
        return next(entry for entry in status["servers"] if entry["id"] == server["id"])

    def events(self, event_type=None):
        events = [each for each in data(self.api.get("events")) if each["seq"] > self._first_seq]
        return [event for event in events if event_type in (None, event["type"])]

    def metrics(self):
        return self.api.get("http://paddock/metrics").text

    def harness(self, server="scripted", face="bridge", version=LEGACY, *, greet=True, **options):
        """A raw MCP client. `options`: capabilities, revision, follow, text."""
        kind = {"bridge": BridgeHarness, "http": HttpHarness}[face]
        harness = kind(self, server, version, **options)
        self._resources.callback(harness.close)
        if greet:
            harness.greet()
        return harness

    def bridge_command(self, server, *flags):
        return [str(BIN / "paddock-connect"), server, f"--runtime-dir={self.runtime_dir}", *flags]

    def cli(self, *args, env=None, **options):
        return subprocess.run(
            [BIN / "paddock", *map(str, args)],
            env=os.environ | {"PADDOCK_RUNTIME_DIR": str(self.runtime_dir)} | (env or {}),
            **{"capture_output": True, "text": True, "timeout": 120, "input": "", **options},
        )
