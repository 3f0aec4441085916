"""Accepts connections while there are seats, and keeps the failure of one from any other."""

import logging
import resource
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Final, NamedTuple, TypeAlias

import trio

from paddock_agent.gateway.seats import Seat, Seats

Handler: TypeAlias = Callable[[trio.SocketStream, Seat], Awaitable[None]]

_MOST_OF_HARNESSES: Final = 8192
_MOST_OF_CONTROL: Final = 1024
_REFUSING_SECONDS: Final = 0.02

_log: Final = logging.getLogger("paddock")


class Door(NamedTuple):
    """`refusal` is what a connection is sent when there is no seat for it."""

    sockets: Sequence[socket.socket]
    seats: Seats
    handler: Handler
    refusal: bytes


def share_descriptors() -> tuple[Seats, Seats]:
    """The seats of harnesses, and of the control API. What is left is for servers and files.

    A control request takes three descriptors, so together they get 13 of every 16 at the most.
    """
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return Seats(min(limit * 5 // 8, _MOST_OF_HARNESSES)), Seats(min(limit // 16, _MOST_OF_CONTROL))


async def accept(door: Door, connections: trio.Nursery) -> None:
    """Until cancelled. That closes the listeners, and leaves the `connections` as they are."""
    refusing = trio.CapacityLimiter(8)

    async def contained(stream: trio.SocketStream) -> None:
        if (seat := door.seats.take()) is None:
            await _refuse(stream, door.refusal, refusing)
            return
        try:
            with seat.scope:
                await door.handler(stream, seat)
        except Exception as error:
            # Only the kind: the text of a parser's error can quote a request, token and all.
            _log.warning("a connection ended with %s", _kind(error))
        finally:
            seat.leave()

    listeners = [trio.SocketListener(trio.socket.from_stdlib_socket(each)) for each in door.sockets]
    await trio.serve_listeners(contained, listeners, handler_nursery=connections)


async def _refuse(stream: trio.SocketStream, refusal: bytes, few: trio.CapacityLimiter) -> None:
    with trio.move_on_after(_REFUSING_SECONDS), suppress(trio.BrokenResourceError, trio.WouldBlock):
        await stream.send_all(refusal)
        # Closing before its first words could cost the peer the refusal, but only few may wait.
        few.acquire_nowait()
        try:
            await stream.receive_some()
        finally:
            few.release()


def _kind(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return type(error).__name__
