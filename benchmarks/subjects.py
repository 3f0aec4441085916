"""How each subject is started in front of the echo server, in its fastest configuration."""

import os
import secrets
import shlex
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks import install, usage
from benchmarks.clients import (
    PATIENCE_SECONDS,
    BadAnswer,
    HttpClient,
    LineClient,
    ModernHttpClient,
    ModernLineClient,
)
from benchmarks.usage import ECHO
from tests.support.daemon import Daemon, data, deny
from tests.support.node import node_bin
from tests.support.users import confine

LOOPBACK = "127.0.0.1"
LOOPBACK_ONLY = Path(__file__).parents[1] / "tests/support/loopback_only.cjs"


class Subject(ExitStack):
    """Making one prepares it. `start` launches it, and returns a client that has yet to greet."""

    line_client = LineClient
    http_client = HttpClient
    has_failed = False

    def __init__(self, home):
        super().__init__()
        self.home = home
        self.processes = []
        with socket.create_server((LOOPBACK, 0)) as probe:
            self.port = probe.getsockname()[1]

    def settle(self):
        """What comes between the first call and the measurement at rest."""

    def launch(self, command, env=None):
        # An open standard input, because supergateway ends when it closes.
        with open(self.home / "stderr", "a") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                cwd=self.home,
                env={"PATH": os.defpath, "HOME": str(self.home), **(env or {})},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        self.processes.append(self.enter_context(process))
        self.callback(_kill_family, process)
        return process

    def over_stdio(self, command, env=None):
        process = self.launch(command, env)
        return self.line_client(process.stdout, process.stdin)

    def over_http(self, path="/mcp", token=None):
        self.wait_until(self._listens)
        return self.enter_context(closing(self.http_client(self.port, path, token)))

    def wait_until(self, is_ready):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not is_ready():
            if time.monotonic() > deadline or self.processes[0].poll() is not None:
                raise BadAnswer(f"it did not start: {(self.home / 'stderr').read_text()}")
            time.sleep(0.002)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0


class Direct(Subject):
    def start(self):
        return self.over_stdio(ECHO)


class Paddock(Subject):
    """Has a policy, a credential to mask, a token, and its audit trail and metrics."""

    def __init__(self, home, further_tools=0, flags=()):
        super().__init__(home)
        self.daemon = Daemon(home, "--mcp-listen", f"{LOOPBACK}:{self.port}", *flags)
        with self.daemon:
            self.add("echo", further_tools)
        self.token = self.daemon.token("harness")

    def add(self, name, further_tools=0):
        return self.daemon.add(
            name,
            command=ECHO[0],
            args=[*ECHO[1:], str(further_tools)],
            toolPolicy=deny("forbidden"),
            material={"env": {"TOKEN": secrets.token_urlsafe(30)}},
        )

    def start(self):
        self.launch(self.daemon.command)
        return self.client("echo")

    def client(self, server):
        return self.over_http(f"/mcp/{server}", self.token)

    def bridge(self, server):
        self._wait_for_endpoints()
        return self.over_stdio(self.daemon.bridge_command(server))

    def settle(self):
        """A daemon in service has had a control request, and has loaded what that needs."""
        self._wait_for_endpoints()
        self.daemon.reconnect()
        self.callback(self.daemon.api.close)
        data(self.daemon.api.get("mcp-servers"))

    def _wait_for_endpoints(self):
        self.wait_until((self.daemon.runtime_dir / "endpoints.json").exists)


class PaddockBridge(Paddock):
    client = Paddock.bridge


class PaddockAcrossEras(PaddockBridge):
    """A 2026-07-28 harness calls the echo server, which speaks 2025-11-25."""

    line_client = ModernLineClient


class PaddockHttpAcrossEras(Paddock):
    http_client = ModernHttpClient


class PaddockConfined(PaddockAcrossEras):
    """The server has the file limit that `paddock add` gives a package, and works in a checkout."""

    def __init__(self, home):
        subprocess.run(["git", "init", "-q", home / "project"], check=True)
        super().__init__(home, flags=("--workdir", home / "project"))

    def add(self, name, further_tools=0):
        files = {"read": [sys.prefix, sys.base_prefix, ECHO[-1]], "write": ["${project}"]}
        confine(self.daemon, super().add(name, further_tools), files=files)


class Peer(Subject):
    def __init__(self, command_for, home, env=None):
        super().__init__(home)
        self._command, self._env = command_for(self.port), env

    def start(self):
        self.launch(self._command, self._env)
        return self.over_http()


def _pypi_proxy(port):
    flags = ["--host", LOOPBACK, "--port", port, "--log-level", "ERROR"]
    return [install.from_pypi("mcp-proxy"), *flags, "--", *ECHO]


def _fastmcp(port):
    python = install.from_pypi("fastmcp").with_name("python")
    return [python, Path(__file__).with_name("fastmcp_proxy.py"), port, *ECHO]


def _npm_proxy(port):
    flags = ["--host", LOOPBACK, "--port", port, "--server", "stream"]
    flags += ["--no-eventStore", "--no-modern"]
    return [node_bin() / "node", install.from_npm("mcp-proxy"), *flags, "--", *ECHO]


def _supergateway(port):
    # It has no flag for the address to listen on.
    node = [node_bin() / "node", "--require", LOOPBACK_ONLY, install.from_npm("supergateway")]
    flags = ["--outputTransport", "streamableHttp", "--stateful", "--logLevel", "none"]
    return [*node, *flags, "--port", port, "--stdio", f"exec {shlex.join(ECHO)}"]


def _kill_family(process):
    with suppress(psutil.NoSuchProcess):
        for member in usage.family(process):
            with suppress(psutil.NoSuchProcess):
                member.kill()


_QUIET_FASTMCP = {
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "FASTMCP_TELEMETRY_MODE": "off",
    "FASTMCP_LOG_ENABLED": "false",
}
PEERS = {
    "pypi-mcp-proxy": partial(Peer, _pypi_proxy),
    "fastmcp": partial(Peer, _fastmcp, env=_QUIET_FASTMCP),
    "npm-mcp-proxy": partial(Peer, _npm_proxy),
    "supergateway": partial(Peer, _supergateway),
}
SUBJECTS = {
    "direct": Direct,
    "bridge": PaddockBridge,
    "eras": PaddockAcrossEras,
    "confined": PaddockConfined,
    "http": Paddock,
    "http-eras": PaddockHttpAcrossEras,
    **PEERS,
}
TITLES = {
    "direct": "direct stdio",
    "bridge": "Paddock, bridge",
    "eras": "Paddock, across eras",
    "confined": "Paddock, eras, file limit",
    "http": "Paddock, HTTP",
    "http-eras": "Paddock, HTTP, eras",
    "pypi-mcp-proxy": f"PyPI mcp-proxy {install.PYPI['mcp-proxy']}",
    "fastmcp": f"fastmcp {install.PYPI['fastmcp']}",
    "npm-mcp-proxy": f"npm mcp-proxy {install.NPM['mcp-proxy']}",
    "supergateway": f"supergateway {install.NPM['supergateway']}",
}
