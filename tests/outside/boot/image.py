"""A Debian disk image with Paddock installed the way that docs/images.md describes."""

import os
import shutil
import subprocess
import sys

from tests.support.node import CACHE, node_path
from tests.support.paths import CHECKOUT

PACKAGES = "systemd-sysv,udev,linux-image-cloud-amd64,python3,nodejs,procps"
NPM = "npm@10.9.2"
UV = "uv==0.9.5"
NPX_SERVER = "@modelcontextprotocol/server-filesystem@2025.8.21"
UVX_SERVER = "mcp-server-time"

CONSOLE_UNIT = """\
[Unit]
After=paddock.service

[Service]
ExecStart=/usr/bin/python3 /opt/console.py

[Install]
WantedBy=multi-user.target
"""
SET_UP = """
systemd-sysusers
useradd --create-home --groups paddock-harness agent
useradd --create-home --groups paddock-operator operator-user
usermod --append --groups agent paddock-server
install -d -o agent -g agent -m 2775 /workspace
echo PADDOCK_WORKDIR=/workspace >> /etc/paddock/paddock.env
# An emulated processor is slow.
echo PADDOCK_CONNECT_TIMEOUT=600 >> /etc/paddock/paddock.env
echo DefaultTimeoutStartSec=600 >> /etc/systemd/system.conf
systemctl enable paddock.service test-console.service
systemctl mask getty.target systemd-udev-trigger.service timers.target
install -d -o paddock-server -g paddock-server -m 700 /var/lib/paddock-server
mv /opt/npm-cache /var/lib/paddock-server/.npm
chown -R paddock-server: /var/lib/paddock-server
"""


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def cached(name, fill):
    done = CACHE / name
    if not done.exists():
        partial = CACHE / f"{name}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        fill(partial)
        partial.rename(done)
    return done


def bootstrap(root):
    run("debootstrap", "--variant=minbase", f"--include={PACKAGES}", "bookworm", root)


def fetch_launchers(root):
    """npx with a published server in its cache, and uvx with the wheels of another."""
    env = os.environ | {"PATH": node_path()}
    local = root / "usr/local"
    run("npm", "install", "--global", "--prefix", local, NPM, env=env)
    cache = root / "opt/npm-cache"
    npx = [local / "bin/npx", "--cache", cache, "--yes", "--package", NPX_SERVER, "--call", "true"]
    run(*npx, env=env, cwd=root)

    pip = [sys.executable, "-m", "pip", "--quiet"]
    run(*pip, "install", "--ignore-installed", "--prefix", local, UV)
    wheels = ["--dest", root / "opt/wheels", "--python-version=3.11", "--only-binary=:all:"]
    run(*pip, "download", *wheels, "-c", CHECKOUT / "constraints.txt", UVX_SERVER)


def build(directory):
    """Returns the disk, the kernel and the initial RAM disk."""
    root, disk = directory / "root", directory / "disk.ext4"
    for layer in cached("debian", bootstrap), cached("launchers", fetch_launchers):
        run("cp", "--archive", f"{layer}/.", root)
    run("make", "-sC", CHECKOUT, "install", f"DESTDIR={root}")
    for script in "boot/console", "boot/converse", "servers/family", "servers/scripted":
        shutil.copy(CHECKOUT / f"tests/{script}.py", root / "opt")
    (root / "etc/systemd/system/test-console.service").write_text(CONSOLE_UNIT)
    run("chroot", root, "sh", "-ec", SET_UP)
    run("mke2fs", "-q", "-t", "ext4", "-d", root, disk, "3G")
    return disk, (root / "vmlinuz").resolve(), (root / "initrd.img").resolve()
