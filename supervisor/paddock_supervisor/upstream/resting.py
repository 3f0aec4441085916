"""When a process that nobody needs is stopped."""

import math
from collections.abc import Callable
from typing import Final

import trio

from paddock_protocol.servers import Settings
from paddock_supervisor.upstream.connection import Connection

LISTINGS_ONLY_SECONDS: Final = 60.0


def idle_seconds(settings: Settings, connection: Connection) -> float:
    """A process that has served more than listings may hold state, so it stays unless told."""
    if settings.keep_running:
        return math.inf
    seconds = settings.idle_stop_seconds or math.inf
    return seconds if connection.has_served else min(seconds, LISTINGS_ONLY_SECONDS)


async def wait_until_idle(
    connection: Connection, allowed: Callable[[], float], is_listened_to: Callable[[], bool]
) -> bool:
    """False if it never will be. On True, nothing has been awaited since it was seen to be.

    So a caller that closes it at once takes no request along: each has this process or the next.
    """
    while (seconds := allowed()) < math.inf:
        with trio.move_on_after(seconds) as quiet:
            await connection.wait_for_request()
        is_due = quiet.cancelled_caught and allowed() <= seconds
        if is_due and not connection.is_in_use() and not is_listened_to():
            return True
        await connection.wait_until_unused()
    return False
