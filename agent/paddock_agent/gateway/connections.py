"""Limits the number of open connections, and identifies their peers.

Each connection has a slot, in one of three states:

    anonymous   it has not yet sent a greeting or a valid token
    busy        it is being served
    idle        it was served, and waits for its next request

When all slots are taken, a new connection replaces the one that has been idle longest, since an
anonymous one has probably just connected. But if more than an eighth of the slots are anonymous,
or none is idle, it replaces the oldest anonymous one. So in a flood of silent connections they soon
replace only each other, and a busy connection is never closed to make room.
"""

import math
import socket
import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import Final

import trio

from paddock_agent.gateway.timers import Timers
from paddock_supervisor.process.keeper import tree

GREETING_SECONDS: Final = 30
IDLE_SECONDS: Final = 120

_MAX_ANONYMOUS: Final = 2048
_CREDENTIALS: Final = struct.Struct("iII")


class ConnectionLimiter:
    """Hands out slots. A task must run `idle.run`, which closes connections that idle too long."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.stopping = False
        self.slots: set[Slot] = set()
        self.anonymous: OrderedDict[Slot, None] = OrderedDict()
        self.idle = Timers(IDLE_SECONDS)

    def admit(self) -> "Slot | None":
        """A slot for a new connection, or None if all are busy."""
        if len(self.slots) >= self.capacity or len(self.anonymous) >= _MAX_ANONYMOUS:
            few_are_anonymous = len(self.anonymous) <= self.capacity // 8
            if not (few_are_anonymous and self.idle.fire_oldest()):
                if not self.anonymous:
                    return None
                next(iter(self.anonymous)).close()
        return Slot(self)

    def stop(self) -> None:
        """From now on, each connection is closed as soon as it has sent the answers it owes."""
        self.stopping = True
        for slot in list(self.slots):
            if not slot.owes_answer:
                slot.close()
            elif slot.on_stop:
                slot.on_stop()


class Slot:
    """One connection's place in a limiter. The connection is served inside `scope`.

    `on_stop` is called if the daemon begins to stop while the connection is busy.
    """

    on_stop: Callable[[], None] | None = None

    def __init__(self, limiter: ConnectionLimiter) -> None:
        self.limiter = limiter
        self.scope = trio.CancelScope(deadline=trio.current_time() + GREETING_SECONDS)
        self.owes_answer = False
        self.closed = False
        limiter.slots.add(self)
        limiter.anonymous[self] = None

    def mark_busy(self) -> None:
        """Call this when the peer has sent its greeting or a valid token."""
        if self in self.limiter.anonymous:
            del self.limiter.anonymous[self]
            self.scope.deadline = math.inf
        self.limiter.idle.clear(self.close)
        self.owes_answer = True

    def mark_unauthenticated(self) -> None:
        """A request without a token gets time for its answer, but can still lose its slot."""
        if self in self.limiter.anonymous:
            self.scope.deadline = trio.current_time() + IDLE_SECONDS
        else:
            self.mark_idle()
        self.owes_answer = True

    def mark_endless(self) -> None:
        """Mark a stream that never ends by itself, so that a stopping daemon does not wait."""
        self.owes_answer = False
        if self.limiter.stopping:
            self.close()

    def mark_idle(self) -> None:
        self.owes_answer = False
        if self.limiter.stopping:
            self.close()
        elif self in self.limiter.anonymous:
            self.scope.deadline = trio.current_time() + GREETING_SECONDS
        elif not self.closed:
            self.limiter.idle.set(self.close)

    def close(self) -> None:
        self.closed = True
        self.limiter.slots.discard(self)
        self.limiter.anonymous.pop(self, None)
        self.limiter.idle.clear(self.close)
        self.scope.cancel()


def credentials_of(stream: trio.SocketStream) -> tuple[int, int | None]:
    """The uid and pid of a Unix socket's peer. The pid is None if it is in another namespace."""
    packed = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(packed)
    return uid, pid or None


def parent_of(pid: int | None) -> int | None:
    """None if the process has gone or is hidden, or if its parent is in another namespace."""
    return next((each.parent or None for each in tree.find([pid] if pid else [])), None)


def address_of(stream: trio.SocketStream) -> str:
    """The IP address of a TCP socket's peer. Empty if the peer has gone."""
    try:
        return str(stream.socket.getpeername()[0])
    except OSError:
        return ""
