"""Carries lines between a harness and the daemon, across the daemon's restarts."""

from __future__ import annotations

import _socket
import _thread
import json
import os
import sys
import time

from paddock_agent import runtime
from paddock_agent.connect.ledger import Ledger, error_line
from paddock_protocol import limits
from paddock_protocol.framing import Dropped, LineSplitter

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any, Final

# As in `paddock_protocol.errors`, which loads `typing`.
FENCED: Final = 1001
UNAVAILABLE: Final = {"code": 1002, "data": {"code": "mcp_unavailable"}}
LIMIT_EXCEEDED: Final = {"code": 1004, "data": {"code": "mcp_limit_exceeded"}}

# From 128 KiB on, malloc would map and unmap the buffer of every read.
_CHUNK_BYTES: Final = 120 * 1024
_LARGE_PIPE_BYTES: Final = limits.MIB
_GREETING_SECONDS: Final = 30
_RESTART_SECONDS: Final = 3.0
_POLL_SECONDS: Final = 0.01
_RETRY_SECONDS: Final = 0.1
_IDLE_RETRY_SECONDS: Final = 1.0
_EXIT_SECONDS: Final = 5.0


class Bridge:
    """The main thread reads from the harness. Each connection has a thread that reads from it."""

    def __init__(self, runtime_dir: str | None, hello: dict[str, Any]) -> None:
        self._runtime_dir = runtime_dir
        self._hello = hello
        self._ledger = Ledger()
        self._connection: _socket.socket | None = None
        self._revision: int | None = None
        self._lost_at = float("-inf")
        self._lock = _thread.allocate_lock()
        self._stdout = os.fdopen(1, "wb", closefd=False)
        self._stdout_lock = _thread.allocate_lock()

    def run(self) -> None:
        with self._lock:
            if refusal := self._connect():
                print(f"paddock-connect: {refusal['message']}", file=sys.stderr)
        splitter = LineSplitter()
        while chunk := os.read(0, _CHUNK_BYTES):
            self._forward(splitter.feed(chunk))
        self._forward(splitter.feed(b"\n"))
        # Requests that were piped in still get their answers.
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._ledger.awaits_answers and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        self._stdout_lock.acquire(timeout=_EXIT_SECONDS)

    def _forward(self, given: list[bytes | Dropped]) -> None:
        lines = [line for line in given if isinstance(line, bytes) and line]
        for envelope in (line.envelope() for line in given if isinstance(line, Dropped)):
            message = f"the message is larger than {limits.MESSAGE_BYTES >> 20} MiB"
            line = error_line(
                envelope.get(b"id") or b"null", {**LIMIT_EXCEEDED, "message": message}
            )
            # If the message was an answer, the server waits for it, and so gets the error.
            if envelope.keys() & {b"result", b"error"}:
                lines.append(line)
            else:
                self._write([line])
        while lines:
            lines = self._deliver(lines)

    def _deliver(self, lines: list[bytes]) -> list[bytes]:
        """Send lines, and return those that must go to the next daemon.

        Only a line of which a stopping daemon took no byte is returned, so no call runs twice.
        """
        with self._lock:
            failure = None if self._connection else self._reconnect()
            for line in lines:
                self._ledger.note_from_harness(line)
            if failure:
                self._write(self._ledger.fail_all(failure))
                return []
            connection = self._connection
            assert connection is not None
            unsent = _send(connection, lines)
            self._ledger.forget(unsent)
        # The connection's thread may have yet to pass on the last answers.
        while unsent and self._connection is connection:
            time.sleep(_POLL_SECONDS)
        return unsent

    def _reconnect(self) -> dict[str, Any] | None:
        """Like `_connect`, but keeps trying for a moment if the daemon has only just gone."""
        while (failure := self._connect()) and failure["code"] == UNAVAILABLE["code"]:
            if time.monotonic() > self._lost_at + _RESTART_SECONDS:
                break
            time.sleep(_RETRY_SECONDS)
        return failure

    def _connect(self) -> dict[str, Any] | None:
        """Connect, or return the error with which to answer requests."""
        directory, connection = runtime.find_dir(self._runtime_dir), _socket.socket(_socket.AF_UNIX)
        try:
            connection.connect(f"{directory}/{runtime.MCP_SOCKET}")
        except OSError as error:
            connection.close()
            return _unreachable(runtime.unreachable(directory, runtime.MCP_SOCKET, error))
        inode = runtime.inode_of(self._hello["cwd"])
        try:
            connection.settimeout(_GREETING_SECONDS)
            _send(connection, [json.dumps({**self._hello, "inode": inode}).encode()])
            welcome = json.loads(_greeting(connection))
            connection.settimeout(None)
        except (OSError, ValueError):
            welcome = {"error": _unavailable("the Paddock daemon did not answer")}
        if "error" in welcome:
            connection.close()
            return dict(welcome["error"])
        self._hello["server"] = welcome["id"]
        if not self._hello["follow"]:
            self._hello["revision"] = welcome["revision"]
        if self._revision not in (None, welcome["revision"]):
            self._write(self._ledger.list_changes())
        self._connection, self._revision = connection, welcome["revision"]
        replay = self._ledger.replay()
        _thread.start_new_thread(self._read_from_daemon, (connection,))
        _send(connection, replay)
        return None

    def _read_from_daemon(self, connection: _socket.socket) -> None:
        splitter = LineSplitter(limit=sys.maxsize)
        try:
            while chunk := connection.recv(_CHUNK_BYTES):
                lines = [line for line in splitter.feed(chunk) if isinstance(line, bytes)]
                self._write(filter(self._ledger.note_from_daemon, lines))
        except Exception:
            pass  # Whatever went wrong, the requests must be failed and the connection replaced.
        with self._lock:
            connection.close()
            self._connection, self._lost_at = None, time.monotonic()
            lost = _unavailable("the Paddock daemon stopped during this request")
            self._write(self._ledger.fail_all(lost, connection_lost=True))
        self._reconnect_for_notifications()

    def _reconnect_for_notifications(self) -> None:
        """A harness that only waits for notifications sends nothing that would reconnect."""
        while self._ledger.expects_notifications or self._hello["follow"]:
            recent = time.monotonic() < self._lost_at + _RESTART_SECONDS
            time.sleep(_RETRY_SECONDS if recent else _IDLE_RETRY_SECONDS)
            with self._lock:
                if self._connection or not (failure := self._connect()):
                    return
                if failure["code"] == FENCED:
                    self._write(self._ledger.fail_all(failure))
                    return

    def _write(self, lines: Iterable[bytes]) -> None:
        try:
            with self._stdout_lock:
                for line in lines:
                    if len(line) > _LARGE_PIPE_BYTES:
                        _enlarge_stdout()
                    self._stdout.write(line)
                    self._stdout.write(b"\n")
                self._stdout.flush()
        except OSError:
            os._exit(0)  # The harness has gone.


def _enlarge_stdout() -> None:
    """A large pipe saves a large result most of its switches between the bridge and the harness.

    It is not made in advance, because all of a user's pipes share one allowance.
    """
    import fcntl

    try:  # noqa: SIM105 - `contextlib` would add to every bridge's memory.
        fcntl.fcntl(1, fcntl.F_SETPIPE_SZ, _LARGE_PIPE_BYTES)
    except OSError:
        pass  # It is a socket, or the allowance is used up.


def _unavailable(message: str) -> dict[str, Any]:
    return {**UNAVAILABLE, "message": message}


def _unreachable(error: runtime.DaemonUnreachable) -> dict[str, Any]:
    remedy = {"action": error.action, **({"values": error.values} if error.values else {})}
    failure = _unavailable(str(error))
    return {**failure, "data": {**failure["data"], "cause": error.cause, "remedy": remedy}}


def _send(connection: _socket.socket, lines: list[bytes]) -> list[bytes]:
    """Return the lines of which no byte was sent. The reading thread handles the failure."""
    data, sent = b"\n".join([*lines, b""]), 0
    try:
        while sent < len(data):
            sent += connection.send(memoryview(data)[sent:])
    except OSError:
        return lines[data.count(b"\n", 0, sent - 1) + 1 :] if sent else lines
    return []


def _greeting(connection: _socket.socket) -> bytes:
    """Read one line, and leave what follows for the reading thread."""
    line = b""
    while not line.endswith(b"\n") and (ahead := connection.recv(4096, _socket.MSG_PEEK)):
        line += connection.recv(ahead.find(b"\n") + 1 or len(ahead))
    return line
