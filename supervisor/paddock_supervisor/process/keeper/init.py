"""Process 1 above the daemon: reaps every orphan, passes signals on, and replaces a failed daemon.

It starts with all signals blocked. When it exits, the kernel kills whatever is left, the agent too.
So it exits only if the daemon was asked to stop, or has never been ready, as with a wrong flag. The
first daemon sends SIGUSR1 when it is ready.
"""

import contextlib
import os
import signal
import sys

from . import kernel

_RESTART_SECONDS = 1
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}


def main(daemon_pid: str, ready_file: str, *command: str) -> None:
    # It keeps the daemon's capabilities, descriptors and variables.
    kernel.prctl(kernel.PR_SET_DUMPABLE, 0)
    daemon = int(daemon_pid)
    while True:
        code, is_stopping = _wait_for(daemon)
        if code < 0:
            with contextlib.suppress(OSError):
                os.unlink(ready_file)
        # SIGUSR1 is never taken, so it stays pending from the first time that it is sent.
        if code == 0 or is_stopping or signal.SIGUSR1 not in signal.sigpending():
            sys.exit(code if code >= 0 else 128 - code)
        _warn(f"the daemon ended with status {code}, and is started again")
        daemon = _start_again(command)


def _wait_for(daemon: int) -> tuple[int, bool]:
    """Return the daemon's exit code, and whether a signal had asked it to stop."""
    is_stopping = False
    while True:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == daemon:
                return os.waitstatus_to_exitcode(ended[1]), is_stopping
        number = signal.sigwait({signal.SIGCHLD, signal.SIGHUP, *_STOP_SIGNALS})
        if number != signal.SIGCHLD:
            is_stopping |= number in _STOP_SIGNALS
            os.kill(daemon, number)


def _start_again(command: tuple[str, ...]) -> int:
    while not signal.sigtimedwait(_STOP_SIGNALS, _RESTART_SECONDS):
        try:
            return os.posix_spawn(command[0], command, os.environ, setsigmask=())
        except OSError as error:
            _warn(f"the daemon cannot be started: {error.strerror}")
    sys.exit(0)


def _warn(message: str) -> None:
    """Write a line in the form of the daemon's log."""
    with contextlib.suppress(OSError):
        os.write(2, f'{{"level":"warning","message":"{message}"}}\n'.encode())
