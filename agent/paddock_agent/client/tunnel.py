"""HTTP through the standard streams of a command, such as `ssh HOST paddock dial-stdio`.

Each connection of httpx's pool is one process. Its input and output are one end of a socket pair,
so the other end is read and written like any connection.
"""

import contextlib
import os
import select
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, Final

import anyio
import httpcore
import httpx

# A command is costly to start, so it is kept for as long as the daemon surely keeps its connection.
_POOL: Final[dict[str, Any]] = {
    "max_connections": None,
    "max_keepalive_connections": 4,
    "keepalive_expiry": 60,
}
# `dial-stdio` could not reach the daemon, or a shell could not run `paddock`.
_NOTHING_SENT: Final = (os.EX_UNAVAILABLE, 126, 127)
_EXIT_SECONDS: Final = 1.0
_STDERR_BYTES: Final = 500


class CommandFailed(httpcore.ReadError):
    """The command ended with an error. The message has its status and the end of its stderr."""


class _Command:
    """A running command. The methods block."""

    def __init__(self, argv: Sequence[str]) -> None:
        self.socket, theirs = socket.socketpair()
        self.has_answered = self.left_input_unread = False
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            end = theirs.fileno()
            self._process = subprocess.Popen(argv, stdin=end, stdout=end, stderr=self._stderr)
        except OSError as error:
            self.socket.close()
            self._stderr.close()
            raise httpcore.ConnectError from error
        finally:
            theirs.close()

    def extra_info(self, name: str) -> bool | None:
        """The pool drops an idle connection that is readable, since its command has ended."""
        if name != "is_readable":
            return None
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(0))

    @contextlib.contextmanager
    def until_closed(self, timed_out: type[Exception]) -> Iterator[None]:
        """A broken connection is not raised here: the next read ends, and asks the command why."""
        try:
            yield
        except TimeoutError:
            raise timed_out from None
        except OSError as error:
            self.left_input_unread |= isinstance(error, ConnectionError)

    def raise_if_failed(self) -> None:
        """Call this when its output has ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        if status := self._process.returncode:
            size = os.fstat(self._stderr.fileno()).st_size
            tail = os.pread(self._stderr.fileno(), _STDERR_BYTES, max(0, size - _STDERR_BYTES))
            said = " ".join(tail.decode(errors="replace").split())
            # A request that was not read to its end had no effect. That is how a missing
            # container or a refused login shows.
            never_connected = self.left_input_unread and not self.has_answered
            is_unsent = never_connected or status in _NOTHING_SENT
            kind = httpcore.ConnectError if is_unsent else CommandFailed
            raise kind(f"the command ended with status {status}{said and ': '}{said}")

    def close(self) -> None:
        self.socket.close()
        self._stderr.close()
        self._process.terminate()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class _Stream(httpcore.NetworkStream):
    def __init__(self, argv: Sequence[str]) -> None:
        self._command = _Command(argv)
        self._socket = self._command.socket

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        with self._command.until_closed(httpcore.ReadTimeout):
            self._socket.settimeout(timeout)
            if data := self._socket.recv(max_bytes):
                self._command.has_answered = True
                return data
        self._command.raise_if_failed()
        return b""

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        rest = memoryview(buffer)
        with self._command.until_closed(httpcore.WriteTimeout):
            self._socket.settimeout(timeout)
            while rest:
                rest = rest[self._socket.send(rest) :]

    def close(self) -> None:
        self._command.close()

    def get_extra_info(self, info: str) -> Any:
        return self._command.extra_info(info)


class _AsyncStream(httpcore.AsyncNetworkStream):
    def __init__(self, argv: Sequence[str]) -> None:
        self._command = _Command(argv)
        self._socket = self._command.socket
        self._socket.setblocking(False)

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        with self._command.until_closed(httpcore.ReadTimeout), anyio.fail_after(timeout):
            await anyio.wait_readable(self._socket)
            if data := self._socket.recv(max_bytes):
                self._command.has_answered = True
                return data
        await anyio.to_thread.run_sync(self._command.raise_if_failed)
        return b""

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:
        rest = memoryview(buffer)
        with self._command.until_closed(httpcore.WriteTimeout):
            while rest:
                with anyio.fail_after(timeout):
                    await anyio.wait_writable(self._socket)
                rest = rest[self._socket.send(rest) :]

    async def aclose(self) -> None:
        if self._socket.fileno() >= 0:
            anyio.notify_closing(self._socket)
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self._command.close)

    def get_extra_info(self, info: str) -> Any:
        return self._command.extra_info(info)


class CommandTransport(httpx.HTTPTransport, httpcore.NetworkBackend):
    def __init__(self, argv: Sequence[str]) -> None:
        self._argv = argv
        # httpx's constructor only makes this pool, and has no argument for its backend.
        self._pool = httpcore.ConnectionPool(network_backend=self, **_POOL)

    def connect_tcp(self, *_: Any, **__: Any) -> httpcore.NetworkStream:
        return _Stream(self._argv)


class AsyncCommandTransport(httpx.AsyncHTTPTransport, httpcore.AsyncNetworkBackend):
    def __init__(self, argv: Sequence[str]) -> None:
        self._argv = argv
        self._pool = httpcore.AsyncConnectionPool(network_backend=self, **_POOL)

    async def connect_tcp(self, *_: Any, **__: Any) -> httpcore.AsyncNetworkStream:
        return _AsyncStream(self._argv)
