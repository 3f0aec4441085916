"""When a process that nobody needs is stopped."""

import math
from collections.abc import Callable
from typing import Final

import trio

from paddock_protocol.servers import Settings
from paddock_supervisor.upstream.usage import Usage

LISTINGS_ONLY_SECONDS: Final = 60.0


def idle_seconds(settings: Settings, usage: Usage) -> float:
    """A process that has served more than listings may hold state, so it stays unless told."""
    if settings.keep_running:
        return math.inf
    seconds = settings.idle_stop_seconds or math.inf
    return seconds if usage.has_served else min(seconds, LISTINGS_ONLY_SECONDS)


async def wait_until_idle(
    usage: Usage, allowed: Callable[[], float], is_listened_to: Callable[[], bool]
) -> bool:
    """False if it never will be. On True, nothing has been awaited since it was seen to be.

    So a caller that closes it at once takes no request along: each has this process or the next.
    """
    while allowed() < math.inf:
        # The time counts from the end of a call, even of one that went out before this began.
        await usage.wait_until_unused()
        with trio.move_on_after(seconds := allowed()) as quiet:
            await usage.wait_for_request()
        is_due = quiet.cancelled_caught and allowed() <= seconds
        if is_due and not usage.is_in_use() and not is_listened_to():
            return True
    return False
