"""Shows the steps of a package's install while a command waits for the daemon."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Final

from paddock_agent.cli.support import output
from paddock_agent.cli.support.invocation import Invocation
from paddock_agent.client import PaddockError
from paddock_protocol.servers import Check, Server

_POLL_SECONDS: Final = 0.25


@contextlib.contextmanager
def showing_steps(cli: Invocation, server: Server, text: str) -> Iterator[None]:
    """Show a spinner with `text` during the block, and each step that the server's status gives."""
    ended = threading.Event()

    def watch() -> None:
        shown = None
        with contextlib.suppress(PaddockError):
            while not ended.wait(_POLL_SECONDS):
                if (step := _step_of(cli, server)) and step != shown:
                    show(f"{server.name}: {step}")
                shown = step

    with output.spinner(text) as show:
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()


def check_when_installed(cli: Invocation, server: Server) -> Check:
    """A check waits for an install only for a limited time, and the install then goes on."""
    while True:
        check = cli.client.check_server(server.id)
        if check.status == "connected" or not _step_of(cli, server):
            return check


def _step_of(cli: Invocation, server: Server) -> str | None:
    status = cli.status_of(server.id)
    return status.installing if status else None
