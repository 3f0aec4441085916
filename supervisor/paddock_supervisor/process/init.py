"""Lets the daemon be started as process 1."""

import os
import signal
import sys

from .server import keeper_command


def leave_process_one(ready_file: str) -> bool:
    """If this is process 1, fork and execute keeper/init.py. Return True in the child.

    Process 1 inherits every orphan of the sandbox, the agent's too. The daemon could not tell those
    from what a killed keeper leaves behind, and would end them. The init removes `ready_file` if
    the daemon is killed, and keeps its command and its variables to start it again.
    """
    if os.getpid() != 1:
        return False
    # The kernel drops a signal for which process 1 has no handler, unless it is blocked.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if daemon := os.fork():
        again = sys.executable, *sys.orig_argv[1:]
        command = keeper_command("init", str(daemon), ready_file, *again)
        os.execv(command[0], command)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return True


def report_ready_to_init() -> None:
    """From now on, the init that `leave_process_one` made replaces a daemon that fails."""
    os.kill(1, signal.SIGUSR1)
