"""The `paddock-mcp` program."""

import contextlib
import os
import signal
from collections.abc import Sequence
from typing import Any, Final

import click
import trio

from paddock_agent import runtime
from paddock_agent.client import AsyncClient
from paddock_agent.toolsets import SET_ACCESS
from paddock_agent.toolsets.control import MANAGEMENT, OBSERVABILITY
from paddock_agent.toolsets.runtime_set import RUNTIME, Runtime
from paddock_agent.toolsets.server import ToolServer
from paddock_agent.toolsets.tool import ToolSpec
from paddock_protocol import __version__
from paddock_protocol.framing import LineSplitter

SETS: Final[dict[str, Sequence[ToolSpec[Any]]]] = {
    "management": MANAGEMENT,
    "runtime": RUNTIME,
    "observability": OBSERVABILITY,
}

_CHUNK_BYTES: Final = 1 << 20
_DRAIN_SECONDS: Final = 5


@click.command("paddock-mcp", context_settings={"help_option_names": ["-h", "--help"]})
@click.option("--set", "name", type=click.Choice(list(SETS)), required=True, help="Which tools.")
@click.option("--text", is_flag=True, help="Repeat each result in a text block.")
@click.option(
    "--runtime-dir",
    metavar="DIR",
    help=f"The daemon's runtime directory.  [env: {runtime.RUNTIME_DIR_VARIABLE}]",
)
@click.version_option(__version__, message="%(prog)s %(version)s")
def main(name: str, text: bool, runtime_dir: str | None) -> None:
    """Offer a set of Paddock's own operations as an MCP server on standard input and output.

    A harness launches this; `paddock harness NAME --set SET` registers it.
    """
    # The daemon cancels the calls of a client that is gone, so there is nothing to clean up.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    trio.run(_serve, name, text, runtime_dir)


async def _serve(name: str, text: bool, runtime_dir: str | None) -> None:
    writing = trio.StrictFIFOLock()

    async def send(line: bytes) -> None:
        async with writing:
            try:
                await trio.to_thread.run_sync(_write, line, abandon_on_cancel=True)
            except BrokenPipeError:
                background.cancel_scope.cancel()

    async with contextlib.AsyncExitStack() as resources, trio.open_nursery() as background:
        context: object
        if SET_ACCESS[name] == "harness":
            context = Runtime(runtime_dir, background)
        else:
            client = AsyncClient(runtime_dir, timeout=None, retry_seconds=0)
            context = await resources.enter_async_context(client)
        async with trio.open_nursery() as calls:
            server = ToolServer(name, SETS[name], context, text=text, send=send, nursery=calls)
            lines = LineSplitter()
            while chunk := await trio.to_thread.run_sync(
                os.read, 0, _CHUNK_BYTES, abandon_on_cancel=True
            ):
                for line in lines.feed(chunk):
                    await server.handle_line(line)
            # Requests that were piped in still get their answers, if those come soon.
            calls.cancel_scope.deadline = trio.current_time() + _DRAIN_SECONDS
        background.cancel_scope.cancel()


def _write(line: bytes) -> None:
    rest = memoryview(line + b"\n")
    while rest:
        rest = rest[os.write(1, rest) :]
