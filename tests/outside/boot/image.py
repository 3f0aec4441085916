"""A Debian disk image with Paddock installed the way that docs/images.md describes."""

import hashlib
import os
import re
import shutil
import subprocess
import sys

import trustme

from tests.support import prepared
from tests.support.node import CACHE, node_path
from tests.support.paths import CHECKOUT
from tests.support.registry import publish
from tests.support.warm import EVERYTHING, FILESYSTEM, UV

PACKAGES = "systemd-sysv,udev,linux-image-cloud-amd64,python3,nodejs,procps,git,ca-certificates"
NPM = "npm@10.9.2"
MEMORY = "@modelcontextprotocol/server-memory@2026.8.31"
GIT = "mcp-server-git"
TEMPLATE = "/var/lib/paddock-template"
SITE = "http://127.0.0.1:8080"
GUEST_SCRIPTS = (
    *("outside/boot/console", "outside/boot/converse", "outside/boot/website"),
    *("servers/family", "servers/scripted", "servers/prying"),
)

UNIT = """\
[Unit]
After=paddock.service

[Service]
ExecStart=/usr/bin/python3 /opt/{}.py

[Install]
WantedBy=multi-user.target
"""
BEFORE_THE_RECIPE = "useradd --create-home agent"
AFTER_THE_RECIPE = f"""
useradd --create-home --groups paddock-operator operator-user
cat >> /etc/paddock/paddock.env <<END
PADDOCK_HOME_TEMPLATE={TEMPLATE}
npm_config_offline=true
UV_INDEX_URL={SITE}/simple
UV_FIND_LINKS=/opt/packages
SSL_CERT_FILE=/opt/authority.pem
END
chmod -R go=u-w {TEMPLATE} /opt
mv -T /opt/npm-cache /home/agent/.npm
chown -R agent: /home/agent

# An emulated processor is slow.
echo PADDOCK_CONNECT_TIMEOUT=900 >> /etc/paddock/paddock.env
echo DefaultTimeoutStartSec=600 >> /etc/systemd/system.conf
systemctl enable test-console.service test-website.service
systemctl mask getty.target systemd-udev-trigger.service timers.target
"""


# The build reaches the registries as this machine does. These mounts end with the build.
IN_THE_IMAGE = """
for place in /etc/hosts /etc/resolv.conf /etc/ssl/certs /dev /proc; do
    mount --rbind $place "$1$place"
done
PATH=/usr/local/bin:/usr/sbin:/usr/bin exec chroot "$1" sh -ec "$2"
"""


def recipe(heading):
    """As the manual gives it, less `make install`, which is run from outside."""
    section = (CHECKOUT / "docs/images.md").read_text().split(f"\n## {heading}")[1]
    return re.search(r"(?s)```sh\n(.*?)```", section)[1].removeprefix("make install\n")


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def cached(fill, *inputs):
    done = CACHE / f"{fill.__name__}-{hashlib.sha256(str(inputs).encode()).hexdigest()[:8]}"
    if not done.exists():
        partial = done.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        fill(partial)
        partial.rename(done)
    return done


def debian(root):
    run("debootstrap", "--variant=minbase", f"--include={PACKAGES}", "bookworm", root)


def launchers(root):
    """npx with published servers in its caches, and uvx with the wheels of another."""
    env = os.environ | {"PATH": node_path()}
    local = root / "usr/local"
    run("npm", "install", "--global", "--prefix", local, NPM, env=env)
    agents, template = root / "opt/npm-cache", root / TEMPLATE.lstrip("/") / ".npm"
    for cache, package in (agents, FILESYSTEM), (agents, MEMORY), (template, EVERYTHING):
        npx = [local / "bin/npx", "--cache", cache, "--yes", "--package", package]
        run(*npx, "--call", "true", env=env, cwd=root)

    pip = [sys.executable, "-m", "pip", "--quiet"]
    run(*pip, "install", "--ignore-installed", "--prefix", local, UV)
    wheels = ["--dest", root / "opt/packages", "--python-version=3.11", "--only-binary=:all:"]
    run(*pip, "download", *wheels, "-c", CHECKOUT / "constraints.txt", GIT)


def layers():
    return cached(debian, PACKAGES), cached(launchers, NPM, UV, EVERYTHING, FILESYSTEM, MEMORY, GIT)


def build(directory):
    """Returns the disk, the kernel and the initial RAM disk."""
    root, disk = directory / "root", directory / "disk.ext4"
    for layer in layers():
        run("cp", "--archive", f"{layer}/.", root)
    run("make", "-sC", CHECKOUT, "install", f"DESTDIR={root}")
    for script in GUEST_SCRIPTS:
        shutil.copy(CHECKOUT / f"tests/{script}.py", root / "opt")
    for name in "console", "website":
        (root / f"etc/systemd/system/test-{name}.service").write_text(UNIT.format(name))
    publish(root / "opt/registry", SITE, "/opt/scripted.py")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(root / "opt/authority.pem")
    certificate = authority.issue_cert("localhost")
    certificate.private_key_and_cert_chain_pem.write_to_path(root / "opt/website.pem")
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
    (root / "opt/servers.json").write_text(prepared.export("/workspace"))
    recipes = recipe("With systemd"), "cd /opt", recipe("Prepare the servers")
    script = "\n".join([BEFORE_THE_RECIPE, *recipes, AFTER_THE_RECIPE])
    run("unshare", "--mount", "sh", "-ec", IN_THE_IMAGE, "sh", root, script)
    run("mke2fs", "-q", "-t", "ext4", "-d", root, disk, "3G")
    return disk, (root / "vmlinuz").resolve(), (root / "initrd.img").resolve()
