"""The one log level that a legacy server has for all harnesses on a link."""

from collections.abc import Collection
from typing import Protocol

from paddock_protocol import eras
from paddock_supervisor.upstream.connection import Connection
from paddock_supervisor.upstream.subscriptions import Listener


class Member(Listener, Protocol):
    """A listener that has joined a link."""

    @property
    def log_level(self) -> str | None:
        """The level that it needs of a legacy server; None if it takes no log messages."""


class LogLevel:
    def __init__(self, members: Collection[Member]) -> None:
        self._members = members
        self._asked: str | None = None
        self._in_force: str | None = None

    def want(self, level: str | None) -> None:
        """It is put in force at the next start."""
        self._asked = level or self._asked

    async def set(self, connection: Connection, level: str | None) -> None:
        """Have the server send what the most curious member wants, and `level` too."""
        self.want(level)
        peer = connection.peer
        if not self._asked or not peer or peer.era != "legacy":
            return
        wanted = [level, *(member.log_level for member in self._members)]
        # A modern request in flight may be counting on the level that it had put in force.
        if connection.callers():
            wanted.append(self._in_force)
        lowest = min(filter(None, wanted), key=eras.LOG_LEVELS.index, default=self._asked)
        if lowest != self._in_force and "logging" in peer.capabilities:
            self._in_force = lowest
            await connection.request("logging/setLevel", level=lowest)

    async def restore(self, connection: Connection) -> None:
        """For a fresh session with the server."""
        self._in_force = None
        await self.set(connection, None)
