"""A network with loopback alone, in which mocks answer under the names of real services."""

import contextlib
import ctypes
import json
import os
import ssl
import subprocess
from typing import NamedTuple
from urllib.parse import urlsplit

import trustme

from tests.support.standin import KeptAliveHandler, LoopbackServer

# Some programs refuse private addresses, so the mocks have one that counts as public. It belongs
# to the namespace's loopback device, and nothing leaves the namespace.
ADDRESS = "192.31.196.80"

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def loopback_only():
    """Move this thread, and the threads and processes that it starts, to a new network."""
    with open("/proc/thread-self/ns/net") as usual:
        assert _libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            subprocess.run(["ip", "address", "add", ADDRESS, "dev", "lo"], check=True)
            yield
        finally:
            assert _libc.setns(usual.fileno(), _CLONE_NEWNET) == 0


class Request(NamedTuple):
    host: str
    path: str
    headers: dict
    body: bytes
    query: str


class _Handler(KeptAliveHandler):
    def finish(self):
        super().finish()
        self.connection.close()

    def do_GET(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        host = headers["host"].removesuffix(":443")
        url = urlsplit(self.path)
        request = Request(host, url.path, headers, body, url.query)
        self.server.seen.append(request)
        answer = self.server.sites[host](request)
        if isinstance(answer, int):
            status, kind, content = answer, "application/json", b"{}"
        elif isinstance(answer, tuple):
            status, (kind, content) = 200, answer
        else:
            status, kind, content = 200, "application/json", json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_POST = do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Internet(LoopbackServer):
    """HTTPS on port 443 of every address. Use it only inside `loopback_only`.

    `sites` has a function for each host name. It takes a `Request`, and gives a status, or a pair
    of a content type and bytes, or else a value to send as JSON. `authority` is a `trustme.CA`.
    """

    def __init__(self, authority, sites):
        super().__init__(_Handler)
        self.sites, self.seen = sites, []
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        # The chain includes the authority, since Chromium can be told to trust only a key in it.
        certificate = authority.issue_cert(*sites)
        chain = certificate.private_key_and_cert_chain_pem.bytes() + authority.cert_pem.bytes()
        with trustme.Blob(chain).tempfile() as path:
            self._context.load_cert_chain(path)

    def server_bind(self):
        self.socket.bind(("0.0.0.0", 443))
        self.server_port = 443

    def get_request(self):
        connection, address = super().get_request()
        secure = {"server_side": True, "do_handshake_on_connect": False}
        return self._context.wrap_socket(connection, **secure), address
