"""A proxy in front of a daemon's `control.sock` that loses requests and replies."""

import contextlib
import re
import socket
import socketserver
import tempfile
import threading
from pathlib import Path

from tests.support.daemon import BIN

FAULTS = ("lose the request", "leave at once", "lose the reply", "lose half of the reply")


def dial_stdio(runtime_dir):
    return [BIN / "paddock", "dial-stdio", "--runtime-dir", runtime_dir]


def read_message(stream):
    """One HTTP message, or nothing at the end of the stream."""
    head = b""
    while (line := stream.readline()) and not (head := head + line).endswith(b"\r\n\r\n"):
        pass
    if b"transfer-encoding: chunked" in head.lower():
        while (line := stream.readline()) and not (head := head + line).endswith(b"\r\n0\r\n\r\n"):
            pass
        return head
    length = re.search(rb"(?i)content-length: (\d+)", head)
    return head + stream.read(int(length[1]) if length else 0)


class LossyProxy(socketserver.ThreadingUnixStreamServer):
    """`choose` is given each request's first line, and returns one of `FAULTS` or None.

    `command` reaches the daemon through `dial-stdio` and this proxy. `on_lost_reply` is called
    once the daemon has given a reply that will be lost.
    """

    def __init__(self, daemon, choose, on_lost_reply=lambda: None):
        directory = Path(tempfile.mkdtemp(dir=daemon.home))
        super().__init__(str(directory / "control.sock"), None)
        self.command = dial_stdio(directory)
        self.faults = []
        self._target = str(daemon.runtime_dir / "control.sock")
        self._choose = choose
        self._on_lost_reply = on_lost_reply
        threading.Thread(target=self.serve_forever, args=[0.05]).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, client, _):
        with contextlib.suppress(OSError), client.makefile("rb") as requests:
            while (request := read_message(requests)) and self._pass_on(request, client):
                pass

    def _pass_on(self, request, client):
        first_line = request.partition(b"\r\n")[0].decode()
        if fault := self._choose(first_line):
            self.faults.append((first_line, fault))
        if fault == "lose the request":
            return False
        with socket.socket(socket.AF_UNIX) as daemon, daemon.makefile("rb") as replies:
            daemon.connect(self._target)
            daemon.sendall(request)
            if fault == "leave at once":
                return False
            reply = read_message(replies)
        if fault:
            self._on_lost_reply()
        if fault != "lose the reply":
            client.sendall(reply[: len(reply) // 2] if fault else reply)
        return not fault
