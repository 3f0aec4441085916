"""A developer's machine in a closed network: real users, a browser, a database, and mock APIs."""

import base64
import contextlib
import json
import os
import shutil
import ssl
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

from tests.outside.popular.mocks import SITES
from tests.outside.popular.registries import Registries
from tests.support.daemon import BIN
from tests.support.harness import LEGACY, BridgeHarness
from tests.support.internet import ADDRESS, Internet, loopback_only
from tests.support.node import node_bin
from tests.support.postgres import postgres
from tests.support.proxy import ForwardProxy
from tests.support.users import AGENT, DAEMON, SYSTEM_PATH, Sandbox

NPM = [
    "@modelcontextprotocol/server-filesystem@2026.8.31",
    "@modelcontextprotocol/server-github@2025.4.8",
    "@modelcontextprotocol/server-gitlab@2025.4.25",
    "@modelcontextprotocol/server-memory@2026.8.31",
    "@modelcontextprotocol/server-postgres@0.6.2",
    "@modelcontextprotocol/server-slack@2025.4.25",
    "@notionhq/notion-mcp-server@2.5.2",
    "@playwright/mcp@0.0.88",
    "@upstash/context7-mcp@4.7.1",
    "deepl-mcp-server@0.1.3-beta.0",
    # The fetch server's HTML reader needs these.
    "@mozilla/readability@0.6.0",
    "jsdom@26.1.0",
    "minimist@1.2.8",
    # test_locked_servers.py may run after `network` has closed the way to the registries.
    "@modelcontextprotocol/server-everything@2026.8.31",
    "mcp-memory-libsql@0.0.17",
]
PYPI = [
    "awslabs.aws-api-mcp-server==1.5.6",
    "mcp-server-fetch==2026.10.24",
    "mcp-server-git==2026.10.19",
    "mcp-server-time==2026.10.19",
]
PATH = f"/opt/bin:/opt/node/bin:{SYSTEM_PATH}"
BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
# These programs bring their own roots, so on any machine with a private CA they are told of it.
TRUST = dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"), BUNDLE)
# The capability only lets it read a checkout or a Python that is in root's home.
AS_AGENT = [
    *("/usr/bin/setpriv", f"--reuid={AGENT.uid}", f"--regid={AGENT.uid}", "--init-groups"),
    *(f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")),
]


class Machine:
    """The daemon is an unprivileged user, and commands are typed by the agent, in its project."""

    def __init__(self, root, authority, programs, names):
        self.sandbox = Sandbox(root, _mounts(root / "system", authority, programs, names))
        self.home, self.project = self.sandbox.agent_home, self.sandbox.workspace / "app"
        self.daemon = None
        # The unit and the image recipe make this folder beside the homes.
        (root / "paddock-packages").mkdir(0o755, exist_ok=True)
        os.chown(root / "paddock-packages", DAEMON.uid, DAEMON.uid)

    def as_agent(self, *command):
        return [
            *("/usr/bin/nsenter", "--mount", f"--target={self.daemon.process.pid}"),
            *(*AS_AGENT, "/usr/bin/env", "-i", f"--chdir={self.project}", f"HOME={self.home}"),
            *(f"PATH={PATH}:{BIN}", f"PADDOCK_RUNTIME_DIR={self.daemon.runtime_dir}", *command),
        ]

    def paddock(self, *args, status=0):
        command = self.as_agent(BIN / "paddock", *args)
        done = subprocess.run(command, input="", capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def connect(self, name):
        """Start the entry that Claude Code's file has for this server."""
        entry = json.loads((self.home / ".claude.json").read_text())["mcpServers"][name]
        command = self.as_agent(entry["command"], *entry["args"])
        harness = BridgeHarness(SimpleNamespace(bridge_command=lambda _: command), name, LEGACY)
        harness.greet()
        return harness


def _mounts(folder, authority, programs, names):
    """The machine trusts the mocks' CA alone, and only its hosts file resolves names."""
    pem = authority.cert_pem.bytes().decode()
    policy = {"CACertificates": [base64.b64encode(ssl.PEM_cert_to_DER_cert(pem)).decode()]}
    files = {
        "hosts": f"127.0.0.1 localhost db\n{ADDRESS} mocks {' '.join(names)}\n",
        "certs/ca-certificates.crt": pem,
        "chromium/policies/managed/mocks.json": json.dumps(policy),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    for name in ("bin", "node", "google/chrome"):
        (folder / "opt" / name).mkdir(parents=True)
    # Playwright's server looks for Google Chrome, and Debian's Chromium stands in for that.
    (folder / "opt/google/chrome/chrome").symlink_to(shutil.which("chromium"))
    subprocess.run(["chmod", "-R", "go=u-w", folder], check=True)
    return {
        "/etc/hosts": folder / "hosts",
        "/etc/ssl/certs": folder / "certs",
        "/etc/chromium": folder / "chromium",
        "/opt": folder / "opt",
        "/opt/bin": programs,
        "/opt/node": node_bin().parent,
    }


@contextlib.contextmanager
def _in_memory(folder):
    """On a disk, syncing and deleting the packages' files takes longer than the tests."""
    found = folder.stat()
    options = f"mode={found.st_mode & 0o777:o},uid={found.st_uid},gid={found.st_gid}"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(scope="session")
def network():
    """Everything is downloaded first. From then on, the tests' thread has loopback alone."""
    registries, authority = Registries(NPM, PYPI), trustme.CA()
    with (
        loopback_only(),
        Internet(authority, SITES | registries.sites) as internet,
        ForwardProxy() as proxy,
        postgres() as database_port,
    ):
        yield SimpleNamespace(
            authority=authority,
            programs=registries.programs,
            internet=internet,
            proxy=proxy,
            database_port=database_port,
        )


@pytest.fixture(
    scope="session",
    params=[pytest.param(way, marks=pytest.mark.xdist_group(way)) for way in ("direct", "proxied")],
)
def machine(request, network):
    """Behind the sandbox's own proxy, no name of a service resolves.

    Installs take most of the time, so all tests of one machine share it, and run in one worker.
    """
    is_direct = request.param == "direct"
    proxy = {"https_proxy": network.proxy.origin, "no_proxy": "localhost,127.0.0.1,db"}
    env = {"PATH": PATH, **TRUST, **({} if is_direct else proxy)}
    with tempfile.TemporaryDirectory(prefix="paddock-") as root:
        names = network.internet.sites if is_direct else ()
        machine = Machine(Path(root), network.authority, network.programs, names)
        # The daemon inherits none of this process's variables.
        empty = ["env", "-i", *(f"{name}={value}" for name, value in env.items())]
        with (
            _in_memory(machine.sandbox.homes),
            _in_memory(Path(root, "paddock-packages")),
            machine.sandbox.daemon(launcher=empty) as machine.daemon,
        ):
            yield machine
