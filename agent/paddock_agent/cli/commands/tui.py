"""`tui`."""

import asyncio
import sys

from paddock_agent.cli.support.invocation import Failure, Invocation, command
from paddock_agent.tui.app import run


@command("tui", examples=["paddock tui"])
def tui(cli: Invocation) -> int:
    """Watch and manage everything on one live screen.

    It shows the servers, their tools, rules and logs, and the calls that wait for your decision.
    The keys are named at the bottom of the screen, and ? explains the words.
    """
    if cli.as_json or not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise Failure(
            "cannot draw: it needs a terminal; for a program, use `paddock status --json`"
        )
    return asyncio.run(run(cli.runtime_dir))
