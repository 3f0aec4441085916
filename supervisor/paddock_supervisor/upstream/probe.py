"""Tells a server that has stopped answering from one that is busy."""

from collections.abc import Callable

import trio

from paddock_protocol.errors import LimitExceeded, Refusal, Unavailable
from paddock_supervisor.upstream.calls import Call
from paddock_supervisor.upstream.usage import Usage


class Unresponsive(Unavailable):
    """The server is there, but answers nothing."""


async def answers(send_probe: Callable[[], Call], usage: Usage, seconds: float) -> bool:
    """False once it has been silent for `seconds`, with no call to keep it busy."""
    while True:
        # A server that does one thing at a time is rightly silent while it works on a call.
        was_busy = usage.has_calls()
        with trio.move_on_after(seconds):
            try:
                await send_probe().result()
            except LimitExceeded:
                await trio.sleep_forever()  # It does not even read.
            except Refusal:
                pass  # The transport has failed in a way of its own, which has been noted.
            return True
        if not was_busy and not usage.has_calls():
            return False
        await usage.wait_for_calls()
