"""The interface through which `egress/` gives a confined process its access to the network."""

import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

import trio

from paddock_protocol.errors import Refusal

from .keeper import LISTENER


@dataclass(frozen=True)
class NetworkAccess:
    """What one process is given, so that it reaches the network through the daemon."""

    variables: Mapping[str, str]
    """All of its variables, with stand-ins for brokered values."""
    readable: Sequence[str]
    """The files that the variables name, which it must be able to read despite a file limit."""
    listen_on: list[tuple[str, str, int]] | None
    """The sockets to make in its network namespace, as keeper/network.py takes them.

    None if it gets no namespace.
    """
    serve: Callable[[socket.socket], None]

    async def receive_listeners(self, launch: trio.socket.SocketType) -> None:
        """Serve the listeners that keeper/network.py sends. An error is left unread."""
        while self.listen_on and await launch.recv(1, socket.MSG_PEEK) == LISTENER:
            _, passed, _, _ = await launch.recvmsg(1, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
            for _, _, data in passed:
                for descriptor in memoryview(data).cast("i"):
                    self.serve(socket.socket(fileno=descriptor))


class Network(Protocol):
    def explain(self, failure: Refusal) -> Refusal:
        """Add to a failure the connections that the process was refused."""

    def update_hosts(self) -> bool:
        """Apply a new `network.allow`. Returns False if the process must restart to have all."""

    def open(
        self, variables: Mapping[str, str], own_uid: int | None
    ) -> AbstractAsyncContextManager[NetworkAccess]:
        """Serve one process during the block. May raise `CannotStart`.

        `own_uid` is its uid, if no other server and no agent has the same.
        """
