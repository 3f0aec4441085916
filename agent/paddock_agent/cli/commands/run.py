"""`run`: a command inside a Run."""

import contextlib
import os
import signal
from collections.abc import Iterator, Sequence
from typing import Final

import click

from paddock_agent import runtime
from paddock_agent.cli.support import output
from paddock_agent.cli.support.invocation import Invocation, command
from paddock_agent.client import PaddockError

_FROM_KEYBOARD: Final = {signal.SIGINT, signal.SIGQUIT}
_PASSED_ON: Final = {*_FROM_KEYBOARD, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED: Final = {*_PASSED_ON, signal.SIGCHLD}
_IGNORED_BY_PYTHON: Final = {signal.SIGPIPE, signal.SIGXFSZ}
_SI_KERNEL: Final = 0x80


@command(
    "run",
    examples=["paddock run -- claude", "paddock run --ttl 600 -- codex exec 'fix the tests'"],
    context_settings={"allow_interspersed_args": False},
)
@click.argument("argv", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option(
    "--ttl",
    type=click.IntRange(1, 86_400),
    default=60,
    metavar="SECONDS",
    help="How long the lock lasts if this process is killed.  [default: 60]",
)
@click.option("--label", metavar="TEXT", help="What `paddock status` shows beside the Run.")
@click.option("--fresh", is_flag=True, help="Clear the marks first, unless another Run is held.")
def run(cli: Invocation, argv: Sequence[str], ttl: int, label: str | None, fresh: bool) -> int:
    """Hold a Run for as long as a command lives.

    Meanwhile no change of configuration can fence its sessions. The command gets PADDOCK_RUN_ID and
    PADDOCK_RUNTIME_DIR, and the signals sent to this process; its exit status is passed on.
    --json prints the Run first.

    Those signals are INT, QUIT, TERM, HUP, USR1 and USR2. As in a shell, the status is 128 plus the
    signal that ended the command, or 127 or 126 if it cannot start. If the Run's lease is lost, the
    command goes on, with a warning.
    """
    if not argv[0]:
        raise click.UsageError("The command is empty.")
    # Ctrl-C is blocked from here on, so check first that the daemon is not hung.
    cli.client.get_health()
    status = None
    try:
        with (
            _signals_blocked(),
            cli.client.hold_run(ttl, on_lost=_lost, label=label, fresh=fresh) as held,
        ):
            if fresh and cli.client.list_marks():
                output.warn(
                    "some marks stay, for another Run or a running call: see `paddock marks`"
                )
            if cli.as_json:
                output.say_json(held, indent=0)
            added = {"PADDOCK_RUN_ID": held.id, runtime.RUNTIME_DIR_VARIABLE: cli.runtime_dir}
            status = _supervise(argv, os.environ | added)
    except PaddockError as error:
        if status is None:
            raise
        if error.code != "lease_not_found":
            output.warn(f"cannot release the Run, which ends within {ttl} s: {error.cause}")
    assert status is not None
    return status


def _lost(error: PaddockError) -> None:
    output.warn(f"the Run has ended early, and the command goes on unprotected: {error.cause}")


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """Threads inherit the mask, so it is set before the one that renews the lease starts."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    try:
        yield
    finally:
        while signal.sigtimedwait(_AWAITED, 0):
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _supervise(argv: Sequence[str], env: dict[str, str]) -> int:
    """Run the command and forward signals to it. Return its exit status as a shell would."""
    try:
        pid = os.posix_spawnp(argv[0], [*argv], env, setsigmask=(), setsigdef=_IGNORED_BY_PYTHON)
    except OSError as error:
        output.error(f"cannot run {argv[0]}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126
    while True:
        ended, wait_status = os.waitpid(pid, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(wait_status)
            return code if code >= 0 else 128 - code
        received = signal.sigtimedwait(_AWAITED, 1)
        if received is None or received.si_signo not in _PASSED_ON:
            continue
        # The terminal sends these to the command as well, and a second Ctrl-C often means "quit".
        if not (received.si_signo in _FROM_KEYBOARD and received.si_code == _SI_KERNEL):
            os.kill(pid, received.si_signo)
