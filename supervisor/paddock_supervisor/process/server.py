"""The daemon's side of one server's processes: their pipes, their keeper, and their end."""

import contextlib
import fcntl
import marshal
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import trio
from trio.lowlevel import FdStream

from .failure import CannotStart
from .file_limits import BoundPaths
from .keeper import TERM_SECONDS, Inodes, LaunchError, take_inodes, tree
from .network import NetworkAccess

_EOF_SECONDS = 1.5
_KILL_SECONDS = 1
_ORPHAN_SECONDS = 0.5

_RUN_MODULE = (
    "import sys; _, path, name, *args = sys.argv; sys.path.append(path); "
    "__import__('keeper.' + name, fromlist=['main']).main(*args)"
)
# The one variable that an interpreter may need in order to start.
KEEPER_VARIABLES = {name: os.environ[name] for name in os.environ.keys() & {"LD_LIBRARY_PATH"}}


def keeper_command(module: str, *args: str) -> list[str]:
    """The command that runs `main` of a module in keeper/, in a bare interpreter."""
    return [sys.executable, "-I", "-S", "-c", _RUN_MODULE, os.path.dirname(__file__), module, *args]


class ServerProcess:
    """A server, its keeper, and all that the server started. `Launcher.running` makes one."""

    pid: int
    bound_paths: BoundPaths | None = None

    def __init__(self, descriptors: contextlib.ExitStack, pipe_bytes: int | None) -> None:
        """Start the keeper. Our ends of its pipes stay open as long as `descriptors`."""
        with contextlib.ExitStack() as theirs:

            def pipe(*, we_write: bool = False, size: int | None = None) -> tuple[FdStream, int]:
                reader, writer = os.pipe()
                our_end, their_end = (writer, reader) if we_write else (reader, writer)
                theirs.callback(os.close, their_end)
                stream = FdStream(our_end)
                descriptors.callback(stream.close)
                # Lets a server of another user open /dev/stderr. Others have no path to the pipe.
                os.fchmod(their_end, 0o666)
                if size:
                    with contextlib.suppress(OSError):
                        fcntl.fcntl(our_end, fcntl.F_SETPIPE_SZ, size)
                return stream, their_end

            self.stdin, stdin = pipe(we_write=True, size=pipe_bytes)
            self.stdout, stdout = pipe(size=pipe_bytes)
            self.stderr, stderr = pipe()
            self._status, status = pipe()
            ours, launch = socket.socketpair()
            theirs.enter_context(launch)
            self._launch = descriptors.enter_context(trio.socket.from_stdlib_socket(ours))

            # The keeper gets SIGTERM when the thread that started it ends. So start it in the main
            # thread: trio's open_process would use a worker thread, which ends when it is idle.
            self._keeper = subprocess.Popen(
                keeper_command("adopt", str(launch.fileno()), str(status)),
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=(launch.fileno(), status),
                env=KEEPER_VARIABLES,
                cwd="/",
                start_new_session=True,
            )
        self.keeper = tree.Process(self._keeper.pid)
        self._ending = "was stopped"
        self._given_ending: str | None = None
        self._exited = trio.Event()
        self._stopping = trio.Event()
        self._gone = trio.Event()

    async def wait_for_exit(self) -> str:
        """Wait until the server's own process has ended, and return a phrase that says how."""
        await self._exited.wait()
        return self._given_ending or self._ending

    def set_ending(self, ending: str) -> None:
        """Give the reason for a kill, which `wait_for_exit` returns in place of the signal."""
        self._given_ending = ending

    async def is_gone_within(self, seconds: float) -> bool:
        with trio.move_on_after(seconds):
            await self._gone.wait()
        return self._gone.is_set()

    async def stop(self) -> None:
        """Close stdin, then TERM, then KILL. Returns when the whole tree is gone."""
        self.stdin.close()
        self._launch.close()
        self._stopping.set()
        with trio.CancelScope(shield=True):
            await self._gone.wait()

    def terminate(self) -> None:
        """SIGTERM the whole tree now, where a stop would first wait for the server to exit."""
        self._keeper.terminate()

    def kill(self) -> None:
        """SIGKILL the whole tree, before any of it can act again."""
        # The keeper gets no signal, which could come before it has reported the server's exit.
        tree.kill(self.keeper.descendants())

    def usage(self) -> tuple[int, float]:
        """The PSS bytes and CPU seconds of the keeper and its descendants. This blocks."""
        with contextlib.suppress(OSError):
            keeper = tree.Process(self.keeper.pid)
            if keeper.started == self.keeper.started:
                members = [keeper, *keeper.descendants()]
                memory = sum(member.memory_bytes(pss=True) for member in members)
                return memory, sum(member.cpu_seconds for member in members)
        return 0, 0.0

    async def launch(self, arguments: dict[str, Any], network: NetworkAccess | None) -> Inodes:
        """Have the keeper's child execute the command, with `arguments` for keeper/launch.py.

        Returns what its file limit is bound to, or raises the `LaunchError` that it reports.
        """
        with contextlib.suppress(ConnectionError):
            if greeting := await self._launch.recv(64):
                self.pid = int(greeting)
                stream = trio.SocketStream(self._launch)
                with contextlib.suppress(trio.BrokenResourceError):
                    await stream.send_all(marshal.dumps(arguments))
                    await stream.send_eof()
                    if network:
                        await network.receive_listeners(self._launch)
                    inodes, failure = take_inodes(b"".join([chunk async for chunk in stream]))
                    if failure:
                        raise LaunchError.decode(failure)
                    self._launch.close()
                    return inodes
        await self.stop()
        stderr = (await self.stderr.receive_some()).decode(errors="replace").strip()
        raise CannotStart(f"cannot launch the command: its process {self._ending}. {stderr}")

    async def watch(self, kill_orphans: Callable[[], Awaitable[None]]) -> None:
        """Wait for the keeper to exit. If it fails or is killed, `kill_orphans` does its work."""
        with trio.CancelScope(shield=True):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._escalate)
                async for report in self._status:
                    self._ending = _describe(int(report.split()[0]))
                    self._exited.set()
                nursery.cancel_scope.cancel()
            # The pipe closes as the keeper exits, so this wait is a matter of microseconds.
            if code := self._keeper.wait():
                if not self._exited.is_set():
                    status = code if code > 0 else 128 - code
                    self._ending = f"was killed, because its keeper {_describe(status)}"
                with trio.move_on_after(_ORPHAN_SECONDS):
                    await kill_orphans()
            self._exited.set()
            self._gone.set()
        if code:
            # The wait above is short, so that a process in uninterruptible sleep cannot hold up a
            # stop. This one lasts until that process is gone too.
            await kill_orphans()

    async def _escalate(self) -> None:
        await self._stopping.wait()
        with trio.move_on_after(_EOF_SECONDS):
            await self._exited.wait()
        self._keeper.terminate()
        await trio.sleep(TERM_SECONDS + _KILL_SECONDS)
        tree.kill(self.keeper.descendants())
        self._keeper.kill()


def _describe(status: int) -> str:
    """A shell reports death by signal N as status 128 + N."""
    try:
        return f"was killed by {signal.Signals(status - 128).name}"
    except ValueError:
        return f"exited with status {status}"
