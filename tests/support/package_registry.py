"""A registry for npm and an index for uv on loopback, with releases and faults made to order.

    with PackageRegistry() as registry:
        registry.publish("npx", "notes", "1.0.0", needs={"helper": "1"})
        daemon = start_daemon(env=registry.env)
        daemon.add("notes", command="npx", args=["-y", "notes"])

Each package is an MCP server. Its tool `versions` gives its own version and those of the packages
that it needs. Its tool `run` evaluates `code`, which is JavaScript or Python.
"""

import base64
import hashlib
import io
import json
import shutil
import sys
import tarfile
import threading
import zipfile
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

from tests.support.harness import text_of

LAUNCHERS = ("npx", "uvx")
UV_BIN = Path(sys.executable).parent

_NODE_SERVER = """#!/usr/bin/env node
const facts = %s;
if (facts.start) eval(facts.start);
const versions = Object.fromEntries([[facts.name, facts.version],
  ...facts.needs.map(name => [name, require(name + "/package.json").version])]);
function answer({method, params}) {
  if (method == "initialize") return {protocolVersion: "2025-06-18", capabilities: {tools: {}},
    serverInfo: {name: facts.name, version: facts.version}};
  if (method == "tools/list") return {tools: facts.tools};
  if (method != "tools/call") return null;
  try {
    const value = params.name == "run" ? eval(params.arguments.code) : versions;
    return {content: [{type: "text", text: JSON.stringify(value ?? null)}]};
  } catch (error) { return {content: [{type: "text", text: error.message}], isError: true}; }
}
require("readline").createInterface({input: process.stdin}).on("line", line => {
  const request = JSON.parse(line), result = answer(request);
  const body = result ? {result} : {error: {code: -32601, message: "no such method"}};
  if ("id" in request) console.log(JSON.stringify({jsonrpc: "2.0", id: request.id, ...body}));
});
"""

_PYTHON_SERVER = """
import json, os, sys
facts = %r
def answer(method, params):
    if method == "initialize":
        info = {"name": facts["name"], "version": facts["version"]}
        return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}
    if method == "tools/list":
        return {"tools": facts["tools"]}
    if method == "tools/call":
        needed = {n: __import__(n.replace("-", "_")).facts["version"] for n in facts["needs"]}
        try:
            code = params.get("arguments", {}).get("code")
            value = eval(code) if code else {facts["name"]: facts["version"], **needed}
            return {"content": [{"type": "text", "text": json.dumps(value)}]}
        except Exception as error:
            return {"content": [{"type": "text", "text": str(error)}], "isError": True}
def main():
    exec(facts["start"])
    for request in map(json.loads, sys.stdin):
        result = answer(request.get("method"), request.get("params"))
        body = {"result": result} if result else {"error": {"code": -32601, "message": "none"}}
        if "id" in request:
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)
"""

_BUILD_SYSTEM = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
_BUILD_BACKEND = """
def build_wheel(folder, *_, **__):
    name, wheel = %r, %r
    with open(f"{folder}/{name}", "wb") as file:
        file.write(wheel)
    return name
"""


def versions(harness):
    return json.loads(text_of(harness.call("versions")))


def evaluate(harness, code):
    return json.loads(text_of(harness.call("run", {"code": code})))


def entries(daemon):
    """All that is in a test daemon's store."""
    return sorted(daemon.home.glob("paddock-packages/*"))


class PackageRegistry:
    """`requests` has the paths that were asked for. With a `token`, it demands that as the login.

    While `flowing` is cleared, a download waits, and sets `stalled`.
    """

    def __init__(self, token=None):
        self.flowing, self.stalled = threading.Event(), threading.Event()
        self._token = token
        self.reset()
        handler = type("Handler", (BaseHTTPRequestHandler,), {"log_message": lambda *_: None})
        handler.do_GET = handler.do_HEAD = lambda request: self._answer(request)  # noqa: PLW0108
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        self._server.handle_error = lambda *_: None
        self.address = f"127.0.0.1:{self._server.server_port}"
        self.url = f"http://{self.address}"

    def reset(self):
        """Forget every release, request and fault."""
        self.requests, self.files = [], {}
        self._originals, self._releases = {}, {}
        self.has_dates, self.is_down = True, False
        self.flowing.set()
        self.stalled.clear()

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.flowing.set()
        self._server.shutdown()
        self._server.server_close()

    @property
    def env(self):
        """The variables that send a daemon here. Its servers use the system's own Python."""
        node = Path(shutil.which("node")).parent
        variables = {
            "PATH": f"/usr/bin:/bin:{node}:{UV_BIN}",
            "npm_config_registry": self.url,
            "UV_DEFAULT_INDEX": f"{self.url}/simple",
            "UV_PYTHON_DOWNLOADS": "never",
            "UV_HTTP_RETRIES": "0",
            "npm_config_fetch_retries": "0",
        }
        if self._token:
            variables[f"npm_config_//{self.address}/:_authToken"] = self._token
            variables["UV_DEFAULT_INDEX"] = f"http://user:{self._token}@{self.address}/simple"
        return variables

    def publish(
        self, launcher, name, version, *, needs=None, days_old=30, tools=(), start="", **more
    ):
        """`needs` maps a package to its major version. `start` is code that runs first.

        For npm, `more` goes into package.json, except for `files`, which maps a name to its text.
        For PyPI, it may have `requires_python` and `as_source`.
        Returns the archive's key in `files`.
        """
        needs = needs or {}
        listed = [
            {"name": n, "inputSchema": {"type": "object"}} for n in ("versions", "run", *tools)
        ]
        facts = {
            "name": name,
            "version": version,
            "needs": list(needs),
            "tools": listed,
            "start": start,
        }
        build = _npm_release if launcher == "npx" else _pypi_release
        path, archive, release = build(facts, needs, **more)
        self.files[path] = archive
        self._originals.setdefault(path, (archive, release, launcher, name, version))
        time = (datetime.now(UTC) - timedelta(days=days_old)).strftime("%Y-%m-%dT%H:%M:%S.000Z")
        self._releases.setdefault((launcher, name), {})[version] = path, release, time
        return path

    def restore(self, path):
        """Undo a second `publish` of one release."""
        self.files[path], release, launcher, name, version = self._originals[path]
        releases = self._releases[launcher, name]
        releases[version] = path, release, releases[version][2]

    def hash_of(self, launcher, name):
        """That of the last release, as a lock writes it."""
        _, release, _ = list(self._releases[launcher, name].values())[-1]
        if launcher == "npx":
            return release["dist"]["integrity"]
        return f"sha256:{release['hashes']['sha256']}"

    def _answer(self, request):
        path = unquote(request.path)
        self.requests.append(path)
        if self.is_down:
            return request.connection.close()
        login = request.headers.get("Authorization", "")
        basic = base64.b64encode(f"user:{self._token}".encode()).decode()
        kind, body = "application/json", None
        if path in self.files:
            if not self.flowing.is_set():
                self.stalled.set()
            self.flowing.wait()
            kind, body = "application/octet-stream", self.files[path]
        elif releases := self._releases.get(("uvx", path.removeprefix("/simple/")[:-1])):
            kind, body = "application/vnd.pypi.simple.v1+json", self._project(releases)
        elif releases := self._releases.get(("npx", path[1:])):
            body = self._packument(path[1:], releases)
        is_refused = self._token and login not in (f"Bearer {self._token}", f"Basic {basic}")
        status, body = (401, b"{}") if is_refused else (200, body) if body else (404, b"{}")
        request.send_response(status)
        request.send_header("Content-Type", kind)
        request.send_header("Content-Length", str(len(body)))
        request.end_headers()
        return request.wfile.write(body if request.command == "GET" else b"")

    def _packument(self, name, releases):
        document = {"name": name, "dist-tags": {"latest": list(releases)[-1]}, "versions": {}}
        for version, (path, manifest, time) in releases.items():
            dist = {"tarball": self.url + path, **manifest["dist"]}
            document["versions"][version] = manifest | {"dist": dist}
            if self.has_dates:
                document.setdefault("time", {})[version] = time
        return json.dumps(document).encode()

    def _project(self, releases):
        files = [
            {"url": self.url + path, **file, **({"upload-time": time} if self.has_dates else {})}
            for path, file, time in releases.values()
        ]
        return json.dumps({"meta": {"api-version": "1.1"}, "files": files}).encode()


def _npm_release(facts, needs, files=None, **more):
    name, version = facts["name"], facts["version"]
    manifest = {"name": name, "version": version, "bin": {name.rpartition("/")[2]: "server.js"}}
    manifest |= {"dependencies": needs, **more}
    files = {
        "package.json": json.dumps(manifest),
        "server.js": _NODE_SERVER % json.dumps(facts),
        **(files or {}),
    }
    archive = _tar("package", files)
    digest = base64.b64encode(hashlib.sha512(archive).digest()).decode()
    release = manifest | {"dist": {"integrity": f"sha512-{digest}"}}
    return f"/{name}/-/{version}.tgz", archive, release


def _pypi_release(facts, needs, requires_python=">=3", as_source=False, **_):
    name, version = facts["name"], facts["version"]
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"]
    metadata += [f"Requires-Python: {requires_python}"]
    metadata += [f"Requires-Dist: {other}=={major}.*" for other, major in needs.items()]
    files = {
        f"{module}.py": _PYTHON_SERVER % facts,
        f"{info}/METADATA": "\n".join(metadata) + "\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {module}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    filename = f"{module}-{version}-py3-none-any.whl"
    archive = buffer.getvalue()
    if as_source:
        source = {
            "PKG-INFO": files[f"{info}/METADATA"],
            "pyproject.toml": _BUILD_SYSTEM,
            "backend.py": _BUILD_BACKEND % (filename, archive),
        }
        filename, archive = f"{module}-{version}.tar.gz", _tar(f"{module}-{version}", source)
    hashes = {"sha256": hashlib.sha256(archive).hexdigest()}
    release = {"filename": filename, "hashes": hashes, "requires-python": requires_python}
    return f"/files/{filename}", archive, release


def _tar(folder, files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for path, text in files.items():
            member = tarfile.TarInfo(f"{folder}/{path}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()
