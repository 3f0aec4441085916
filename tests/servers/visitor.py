"""A stdio MCP server that goes where it is told, to show what confinement lets through.

With a URL as its argument, it fetches that before it serves, or with `listing` when it lists.
"""

import ctypes
import errno
import json
import os
import socket
import subprocess
import sys
import urllib.request


def fetch(url, headers=None):
    """$NAME in the URL and the headers is that variable. It raises if the status is no success."""
    filled = {name: os.path.expandvars(value) for name, value in (headers or {}).items()}
    request = urllib.request.Request(os.path.expandvars(url), headers=filled)
    with urllib.request.urlopen(request, timeout=20) as reply:
        return reply.read().decode()


def send(address, family="AF_INET", kind="SOCK_STREAM", paired=False):
    """Without the proxy. Gives the error's name, or else the first that comes back."""
    family, kind = getattr(socket, family), getattr(socket, kind)
    try:
        end = socket.socketpair(family, kind)[0] if paired else socket.socket(family, kind)
        with end:
            end.settimeout(20)
            end.connect(address if isinstance(address, str) else tuple(address))
            end.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return end.recv(12).decode()
    except OSError as error:
        return errno.errorcode[error.errno]


def ring():
    """The error of io_uring_setup."""
    ctypes.CDLL(None, use_errno=True).syscall(425, 1, ctypes.create_string_buffer(120))
    return errno.errorcode.get(ctypes.get_errno())


def shell(script):
    """In a session of its own."""
    done = subprocess.run(["sh", "-c", script], capture_output=True, start_new_session=True)
    return (done.stdout + done.stderr).decode()


def whoami():
    interfaces = [name for _, name in socket.if_nameindex()]
    return {"pid": os.getpid(), "uid": os.getuid(), "env": dict(os.environ), "links": interfaces}


TOOLS = {tool.__name__: tool for tool in (fetch, send, ring, shell, whoami)}


def result_of(method, params):
    match method:
        case "initialize":
            about = {"name": "visitor", "version": "1"}
            abilities = {"tools": {}}
            return {"protocolVersion": "2025-11-25", "capabilities": abilities, "serverInfo": about}
        case "tools/list":
            if sys.argv[1:2] == ["listing"]:
                fetch(sys.argv[2])
            return {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]}
        case "tools/call":
            try:
                text, failed = json.dumps(TOOLS[params["name"]](**params["arguments"])), False
            except OSError as error:
                text, failed = f"cannot fetch: {error}", True
            return {"content": [{"type": "text", "text": text}], "isError": failed}
    raise LookupError("method not found")


def main():
    if len(sys.argv) > 1 and sys.argv[1].startswith("http"):
        fetch(sys.argv[1])
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            try:
                outcome = {"result": result_of(request["method"], request.get("params"))}
            except (LookupError, OSError) as error:
                code = -32603 if isinstance(error, OSError) else -32601
                outcome = {"error": {"code": code, "message": str(error)}}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}), flush=True)


main()
