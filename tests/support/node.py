"""Node and npm packages, installed on demand under .cache/ in the checkout."""

import contextlib
import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from tests.support.paths import CHECKOUT

CACHE = CHECKOUT / ".cache"
OLDEST_NODE = 22


@contextlib.contextmanager
def _installing(name):
    """One process at a time. Yields the directory, and whether it still has to be filled."""
    CACHE.mkdir(exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        done = CACHE / name / ".installed"
        if not done.exists():
            shutil.rmtree(done.parent, ignore_errors=True)
        yield done.parent, not done.exists()
        done.touch()


@functools.cache
def node_bin():
    """The directory of a recent enough `node`: from PATH, else from conda-forge."""
    if (node := shutil.which("node")) and shutil.which("npm"):
        version = subprocess.check_output([node, "-p", "process.versions.node"], text=True)
        if int(version.split(".")[0]) >= OLDEST_NODE:
            return Path(node).parent
    with _installing("node") as (prefix, needed):
        if needed:
            if not shutil.which("micromamba"):
                raise RuntimeError(f"put Node {OLDEST_NODE} or later, or micromamba, on PATH")
            create = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge"]
            subprocess.run([*create, f"nodejs>={OLDEST_NODE}"], check=True)
    return prefix / "bin"


def node_path():
    """A PATH on which that Node comes first."""
    return f"{node_bin()}{os.pathsep}{os.environ['PATH']}"


def npm_install(*packages):
    """Install `name@version` packages together. Returns their `node_modules`."""
    env = os.environ | {"PATH": node_path()}
    name = "npm-" + hashlib.sha256(" ".join(packages).encode()).hexdigest()[:12]
    with _installing(name) as (prefix, needed):
        if needed:
            prefix.mkdir()
            quiet = ["--no-audit", "--no-fund", "--loglevel=error"]
            subprocess.run(
                ["npm", "install", "--prefix", prefix, *quiet, *packages], env=env, check=True
            )
    return prefix / "node_modules"
