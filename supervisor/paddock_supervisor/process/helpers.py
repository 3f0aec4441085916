"""Runs a short command of the daemon's own, such as an installer's, as another user."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Final

import trio

from .account import Account
from .failure import CannotStart
from .launcher import Launcher
from .variables import general_variables

_MAX_OUTPUT_BYTES: Final = 32 << 20
_KEPT_ERROR_BYTES: Final = 16 << 10
_SHOWN_CHARACTERS: Final = 1200
_SUCCESS: Final = "exited with status 0"


class HelperFailed(CannotStart):
    """`output` is the end of what the command wrote to stderr. The cause shows a part of it."""

    def __init__(self, program: str, ending: str, output: str) -> None:
        # npm starts each line with the same words, and ends with the place of a log that is gone.
        lines = (line.removeprefix("npm error").strip() for line in output.splitlines())
        shown = "\n".join(line for line in lines if line and "/_logs" not in line)
        if len(shown) > _SHOWN_CHARACTERS:
            shown = f"{shown[: _SHOWN_CHARACTERS // 2]}\n…\n{shown[-_SHOWN_CHARACTERS // 2 :]}"
        super().__init__(f"{program.rpartition('/')[2]} {ending}{': ' * bool(shown)}{shown}")
        self.output = output


async def run_helper(
    launcher: Launcher,
    account: Account,
    argv: Sequence[str],
    variables: Mapping[str, str] = {},
    *,
    cwd: str = "/",
    stdin: bytes = b"",
    readable: Sequence[str] | None = None,
) -> str:
    """Returns its output, once all that it started has ended.

    With `readable`, it gets a file limit that adds only those paths to the system's and its HOME.
    """
    variables = {**general_variables(), "HOME": account.home, **variables}
    output, errors = bytearray(), bytearray()

    async def write() -> None:
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            await process.stdin.send_all(stdin)
        process.stdin.close()

    async def read(stream: trio.abc.ReceiveStream, into: bytearray, limit: int) -> None:
        async for chunk in stream:
            into += chunk
            del into[:-limit]

    async with (
        launcher.running_helper(account, argv, variables, cwd, readable) as process,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(write)
        nursery.start_soon(read, process.stdout, output, _MAX_OUTPUT_BYTES)
        nursery.start_soon(read, process.stderr, errors, _KEPT_ERROR_BYTES)
        ending = await process.wait_for_exit()
        await process.stop()
    if ending != _SUCCESS:
        raise HelperFailed(argv[0], ending, errors.decode(errors="replace"))
    return output.decode(errors="replace")
