"""Watches a daemon from outside: how long its event loop stalls, and what memory it takes."""

import socket
import threading
import time
from pathlib import Path

PAUSE_SECONDS = 0.01


def memory_mib(daemon, field):
    """`field` is VmRSS for now, or VmHWM for the peak."""
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


class StallWatch(threading.Thread):
    """Keeps sending a ping, which the daemon answers itself.

    `seconds` is the longest wait for that. `cpu_seconds` is the most that the loop's thread worked
    during one wait, which a busy machine does not stretch.
    """

    def __init__(self, daemon, server):
        super().__init__(daemon=True)
        self._schedstat = Path(f"/proc/{daemon.process.pid}/schedstat")
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(str(daemon.runtime_dir / "mcp.sock"))
        self._answers = self._socket.makefile("rb")
        assert b'"revision"' in self._ask(b'{"version":1,"server":"%b"}' % server.encode())
        self._ended = threading.Event()
        self.seconds = self.cpu_seconds = 0

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._ended.set()
        self.join()
        self._answers.close()
        self._socket.close()

    def run(self):
        while not self._ended.is_set():
            began, worked = time.monotonic(), self._worked()
            time.sleep(PAUSE_SECONDS)
            assert self._ask(b'{"id":1,"method":"ping"}')
            self.seconds = max(self.seconds, time.monotonic() - began - PAUSE_SECONDS)
            self.cpu_seconds = max(self.cpu_seconds, self._worked() - worked)

    def _ask(self, line):
        self._socket.sendall(line + b"\n")
        return self._answers.readline()

    def _worked(self):
        return int(self._schedstat.read_text().split()[0]) / 1e9
