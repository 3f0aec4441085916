"""Mocks of npm's registry and of PyPI, which offer fixed releases of the published servers.

The packages are downloaded once, and none of their code runs until it is in a closed network.
"""

import base64
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from urllib.parse import unquote

from packaging.utils import canonicalize_name

from tests.support.node import _installing, node_path
from tests.support.users import PYTHON
from tests.support.warm import UV


class Registries:
    """`sites` is for an `Internet`, and `programs` is a folder with uv and uvx."""

    def __init__(self, npm_packages, pypi_packages):
        self._releases, self._tarballs, self._wheels = {}, {}, {}
        with ThreadPoolExecutor(4) as pool:
            wheels = pool.map(_downloaded, pypi_packages, repeat(_from_pypi))
            trees = pool.map(_downloaded, npm_packages, repeat(_from_npm))
            self.programs = _downloaded(UV, _install_program) / "bin"
        for folder in trees:
            self._offer_tree(folder)
        for folder in wheels:
            self._wheels |= {wheel.name: wheel for wheel in folder.glob("*.whl")}
        self.sites = {"registry.npmjs.org": self._npm, "pypi.org": self._pypi}

    def _offer_tree(self, folder):
        for place, entry in json.loads((folder / "package-lock.json").read_text())[
            "packages"
        ].items():
            if "integrity" not in entry:
                continue
            name = entry.get("name") or place.rpartition("node_modules/")[2]
            path = f"/{name}/-/{name.rpartition('/')[2]}-{entry['version']}.tgz"
            dist = {"tarball": f"https://registry.npmjs.org{path}", "integrity": entry["integrity"]}
            release = {k: v for k, v in entry.items() if k not in ("resolved", "optional", "peer")}
            self._releases.setdefault(name, {})[entry["version"]] = release | {
                "name": name,
                "dist": dist,
            }
            # npm's cache keeps each tarball under its hash.
            kind, _, encoded = entry["integrity"].partition("-")
            digest = base64.b64decode(encoded).hex()
            cached = Path("cache/_cacache/content-v2", kind, digest[:2], digest[2:4], digest[4:])
            self._tarballs[path] = folder / cached

    def _npm(self, request):
        path = unquote(request.path)
        if path in self._tarballs:
            return "application/octet-stream", self._tarballs[path].read_bytes()
        if not (versions := self._releases.get(path[1:])):
            return 404
        return {"name": path[1:], "dist-tags": {"latest": list(versions)[-1]}, "versions": versions}

    def _pypi(self, request):
        _, kind, name, *_ = request.path.split("/")
        if kind == "files":
            return "application/octet-stream", self._wheels[unquote(name)].read_bytes()
        files = [
            {
                "filename": wheel.name,
                "url": f"/files/{wheel.name}",
                "hashes": {"sha256": hashlib.sha256(wheel.read_bytes()).hexdigest()},
                "upload-time": "2020-01-01T00:00:00Z",
            }
            for wheel in self._wheels.values()
            if canonicalize_name(wheel.name.partition("-")[0]) == name
        ]
        page = {"meta": {"api-version": "1.1"}, "name": name, "files": files}
        return ("application/vnd.pypi.simple.v1+json", json.dumps(page).encode()) if files else 404


def _downloaded(package, download):
    name = "download-" + hashlib.sha256(package.encode()).hexdigest()[:12]
    with _installing(name) as (folder, needed):
        if needed:
            folder.mkdir()
            download(package, folder)
    return folder


def _from_npm(package, folder):
    options = ["--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"]
    command = ["npm", "install", "--prefix", folder, "--cache", folder / "cache", *options, package]
    subprocess.run(command, env=os.environ | {"PATH": node_path()}, check=True)
    subprocess.run(["rm", "-r", folder / "node_modules"], check=True)


def _from_pypi(package, folder):
    """The wheels are those for the Python that every user can run."""
    pip = [sys.executable, "-m", "pip", "--python", PYTHON]
    subprocess.run(
        [*pip, "download", "-q", "--only-binary=:all:", "-d", folder, package], check=True
    )


def _install_program(package, folder):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-compile"]
    subprocess.run([*pip, "--target", folder, package], check=True)
