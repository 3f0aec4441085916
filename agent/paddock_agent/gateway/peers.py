"""What the kernel knows of the other end of a connection."""

import socket
import struct
from typing import Final

import trio

_CREDENTIALS: Final = struct.Struct("iII")


def credentials_of(stream: trio.SocketStream) -> tuple[int, int | None]:
    """The uid and pid behind a Unix socket. No pid, if this pid namespace cannot see it."""
    packed = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(packed)
    return uid, pid or None


def address_of(stream: trio.SocketStream) -> str:
    """The IP address behind a TCP socket. Empty if the peer has gone."""
    try:
        return str(stream.socket.getpeername()[0])
    except OSError:
        return ""
