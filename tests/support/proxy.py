"""A forward proxy that reaches 127.0.0.1 alone, whatever host it is asked for."""

import contextlib
import select
import socket
import socketserver
from urllib.parse import urlsplit

from tests.support.standin import LoopbackServer


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            head = b""
            while b"\r\n\r\n" not in head and (chunk := self.request.recv(65536)):
                head += chunk
            if head:
                self.server.heads.append(head.decode())
                self.relay(head)

    def relay(self, head):
        verb, target, _ = head.decode().split(" ", 2)
        if self.server.refusal:
            self.request.sendall(b"HTTP/1.1 %s\r\nContent-Length: 0\r\n\r\n" % self.server.refusal)
            return
        address = urlsplit(f"//{target}" if verb == "CONNECT" else target)
        prefix = f" http://{address.netloc}/".encode()
        with socket.create_connection(("127.0.0.1", address.port or 80)) as upstream:
            if verb == "CONNECT":
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                upstream.sendall(head.replace(prefix, b" /"))
            other_end = {self.request: upstream, upstream: self.request}
            while True:
                source = select.select(list(other_end), [], [])[0][0]
                if not (data := source.recv(65536)):
                    return
                other_end[source].sendall(data.replace(prefix, b" /"))


class ForwardProxy(LoopbackServer):
    """`heads` has the first request of each connection. `refusal` is a status to answer with."""

    def __init__(self):
        super().__init__(_Relay)
        self.heads = []
        self.refusal = None
