"""`dial-stdio`. It starts for each connection of a control plane, so it loads no client."""

import os
import select
import socket
import threading
from contextlib import suppress
from typing import Final

import click

from paddock_agent import runtime

_CHUNK_BYTES: Final = 256 * 1024

_EXAMPLES: Final = """\b
Examples:
  ssh sandbox paddock dial-stdio
  docker exec -i sandbox paddock dial-stdio
"""


@click.command("dial-stdio", epilog=_EXAMPLES)
@click.option("--json", is_flag=True, expose_value=False, help="No effect: the API speaks JSON.")
@click.option(
    "--runtime-dir",
    type=click.Path(readable=False),
    metavar="DIR",
    help=f"The daemon's runtime directory.  [env: {runtime.RUNTIME_DIR_VARIABLE}]",
)
def dial_stdio(runtime_dir: str | None) -> None:
    """Join standard input and output to the control API.

    This lets a control plane speak HTTP through an exec channel, with no open port. Each request
    needs a token, as ever. The exit status is 69 if the daemon cannot be reached.
    """
    try:
        connection = runtime.connect(runtime.find_dir(runtime_dir), runtime.CONTROL_SOCKET)
    except runtime.DaemonUnreachable as error:
        click.echo(f"Error: {error}", err=True)
        raise SystemExit(os.EX_UNAVAILABLE) from None

    def send_requests() -> None:
        _copy(0, connection.fileno())
        with suppress(OSError):
            connection.shutdown(socket.SHUT_WR)

    threading.Thread(target=send_requests, daemon=True).start()
    _copy(connection.fileno(), 1)
    # Without waiting for the thread, which may be blocked on standard input.
    os._exit(0)


def _copy(source: int, target: int) -> None:
    """Copy until either side closes. A caller may have left its streams non-blocking."""
    with suppress(OSError):
        while select.select([source], [], []) and (data := os.read(source, _CHUNK_BYTES)):
            while data:
                select.select([], [target], [])
                data = data[os.write(target, data) :]
