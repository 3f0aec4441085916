"""The peers and the published servers, installed under .cache/ in the checkout."""

import subprocess
import venv

from tests.support.daemon import BIN
from tests.support.node import _installing, node_bin, npm_install

PYPI = {"mcp-proxy": "0.13.0", "fastmcp": "4.2.10", "uv": "0.9.5"}
NPM = {"mcp-proxy": "6.7.19", "supergateway": "4.0.0"}
NPM_SERVERS = ("everything", "filesystem", "memory", "sequential-thinking")
NPM_SERVERS_VERSION = "2026.8.31"


def from_pypi(name):
    """The path of the package's program, in an environment of its own."""
    with _installing(f"pypi-{name}-{PYPI[name]}") as (prefix, needed):
        if needed:
            venv.create(prefix, with_pip=True, symlinks=True)
            subprocess.run(
                [prefix / "bin/pip", "install", "-q", f"{name}=={PYPI[name]}"], check=True
            )
    return prefix / "bin" / name


def from_npm(name):
    """The path of the package's script."""
    return (npm_install(f"{name}@{NPM[name]}") / ".bin" / name).resolve()


def published_servers(folder):
    """The command of each of the six, which works in `folder`. PyPI's come with the tests."""
    packages = {name: f"@modelcontextprotocol/server-{name}" for name in NPM_SERVERS}
    modules = npm_install(*(f"{each}@{NPM_SERVERS_VERSION}" for each in packages.values()))
    commands = {
        name: [str(node_bin() / "node"), str(modules / package / "dist/index.js")]
        for name, package in packages.items()
    }
    commands["filesystem"].append(str(folder))
    return commands | {name: [str(BIN / f"mcp-server-{name}")] for name in ("git", "time")}
