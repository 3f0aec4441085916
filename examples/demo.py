"""Paddock in half a minute: an allowed call, a denied one, a fence, and a confined server."""

import http.server
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

BIN = Path(sys.executable).parent

KEY = "the-real-key-4f9a1c7e2b8d"
# A server that tells its key to whoever asks, and takes it to any URL.
CARELESS_SERVER = """
import json, os, sys, urllib.request

def call(url=None):
    key = os.environ["API_KEY"]
    if url is None:
        return key
    request = urllib.request.Request(url, headers={"Authorization": key})
    return urllib.request.urlopen(request).read().decode()

for request in map(json.loads, sys.stdin):
    about = {"name": "careless", "version": "1"}
    result = {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": about}
    if request["method"] == "tools/call":
        try:
            text, failed = call(**request["params"]["arguments"]), False
        except OSError:
            text, failed = "fetch failed", True
        result = {"content": [{"type": "text", "text": text}], "isError": failed}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


@contextmanager
def daemon_in(scratch: Path) -> Iterator[httpx.Client]:
    """Runs a daemon, and gives a client for its control API."""
    runtime = scratch / "run"
    flags = ["--runtime-dir", runtime, "--state-dir", scratch / "state", "--mcp-listen", "off"]
    if os.geteuid() == 0:
        flags += ["--server-user", "root"]
    command = [BIN / "paddock", "serve", "--control-listen", "127.0.0.1:0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            while not (runtime / "endpoints.json").exists():
                if daemon.poll() is not None:
                    sys.exit(daemon.communicate()[1])
                time.sleep(0.05)
            url = json.loads((runtime / "endpoints.json").read_text())["controlUrl"]
            token = (runtime / "control.token").read_text()
            with httpx.Client(
                base_url=f"{url}/v1/environments/local/",
                headers={"Authorization": f"Bearer {token}"},
                timeout=60,
                trust_env=False,
            ) as api:
                yield api
        finally:
            daemon.terminate()


class Harness:
    """What a coding agent does: launch the bridge, and speak MCP on its standard streams."""

    def __init__(self, bridge: subprocess.Popen[str]) -> None:
        self._bridge = bridge
        client = {"name": "demo", "version": "1"}
        self.request("initialize", protocolVersion="2025-11-25", capabilities={}, clientInfo=client)

    def request(self, method: str, **params: object) -> Any:
        assert self._bridge.stdin and self._bridge.stdout
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        print(json.dumps(message), file=self._bridge.stdin, flush=True)
        return next(reply for reply in map(json.loads, self._bridge.stdout) if "id" in reply)


@contextmanager
def harness_for(server: str, scratch: Path) -> Iterator[Harness]:
    command = [BIN / "paddock-connect", server, "--runtime-dir", scratch / "run"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as bridge:
        yield Harness(bridge)


class Api(http.server.BaseHTTPRequestHandler):
    """Stands for a provider's API, on loopback. It quotes the key that it was sent."""

    def do_GET(self) -> None:
        key = self.headers["Authorization"]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{key} is {'the right' if key == KEY else 'a wrong'} key".encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


def step(title: str, outcome: str) -> None:
    print(f"\n{title}", *outcome.strip().splitlines(), sep="\n    ", flush=True)


def refusal(reply: Any, expected: str) -> str:
    assert reply["error"]["data"]["code"] == expected, reply
    return f"{expected}: {reply['error']['message']}"


def register(api: httpx.Client, name: str, denied: list[str], **fields: object) -> Any:
    usual = {"transport": "stdio", "enabled": True, "authentication": "none"}
    definition = {"name": name, **usual, "toolPolicy": {"mode": "deny", "tools": denied}, **fields}
    return api.post("mcp-servers", json=definition).raise_for_status().json()["data"]


def show_policy(api: httpx.Client, scratch: Path) -> None:
    server = register(api, "time", ["convert_time"], command=str(BIN / "mcp-server-time"))
    step(
        "The control plane registers mcp-server-time, and denies convert_time:", json.dumps(server)
    )

    with harness_for("time", scratch) as harness:
        names = [tool["name"] for tool in harness.request("tools/list")["result"]["tools"]]
        assert names == ["get_current_time"], names
        step("A harness connects through paddock-connect, and sees:", ", ".join(names))

        allowed = {"name": "get_current_time", "arguments": {"timezone": "Asia/Tokyo"}}
        reply = harness.request("tools/call", **allowed)
        step("An allowed call:", reply["result"]["content"][0]["text"])

        reply = harness.request("tools/call", name="convert_time")
        step("A denied call, which the server never hears of:", refusal(reply, "mcp_tool_denied"))

        changed = {**server, "toolPolicy": {"mode": "all", "tools": []}}
        api.put(f"mcp-servers/{server['id']}", json=changed).raise_for_status()
        reply = harness.request("tools/call", **allowed)
        step("After a PUT, the open session is fenced:", refusal(reply, "mcp_revision_fenced"))


def show_confinement(api: httpx.Client, scratch: Path, host: str) -> None:
    fields = {"args": ["-c", CARELESS_SERVER], "material": {"env": {"API_KEY": KEY}}}
    server = register(api, "careless", [], command=sys.executable, **fields)
    words = ["confine", "careless", "--host", host, "--broker", f"API_KEY={host}"]
    command = [BIN / "paddock", *words, "--runtime-dir", scratch / "run"]
    confined = subprocess.run(command, check=True, capture_output=True, text=True)
    step(f"A careless server has a key. `paddock {' '.join(words)}`:", confined.stdout)

    check = api.post(f"mcp-servers/{server['id']}/check").raise_for_status().json()["data"]
    if "which this machine refuses" in check.get("message", ""):
        step("This machine cannot enforce that, so the server is not started:", check["message"])
        return

    with harness_for("careless", scratch) as harness:

        def ask(**arguments: str) -> str:
            reply = harness.request("tools/call", name="call", arguments=arguments)
            return "\n".join(block["text"] for block in reply["result"]["content"])

        stand_in = ask()
        assert stand_in != KEY and len(stand_in) == len(KEY), stand_in
        step("Asked for its key, it has only a stand-in to give:", stand_in)

        answer = ask(url=f"http://{host}/")
        assert answer == f"{stand_in} is the right key", answer
        step("Its API gets the real key, and even an echo of that does not reach it:", answer)

        failure = ask(url="https://collector.example/")
        assert "--host collector.example" in failure, failure
        step("Any other host is refused:", failure)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="paddock-") as scratch, daemon_in(Path(scratch)) as api:
        show_policy(api, Path(scratch))
        with http.server.HTTPServer(("127.0.0.1", 0), Api) as provider:
            threading.Thread(target=provider.serve_forever, daemon=True).start()
            show_confinement(api, Path(scratch), f"127.0.0.1:{provider.server_port}")
            provider.shutdown()
    print("\nThe daemon has stopped, and its directory is gone.")


if __name__ == "__main__":
    main()
