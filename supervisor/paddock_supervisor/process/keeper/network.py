"""Cuts a server off from the network, except for a few listeners that the daemon serves.

A new network namespace has nothing but a loopback of its own. A socket stays in the namespace in
which it was made, so a listener that is bound here and handed to the daemon is the one way out,
and no process outside can connect to it.
"""

# The `socket` module would take several milliseconds more to import, at every start.
import _socket
import fcntl
import os
import struct

from . import LAUNCH_FD, LISTENER, NO_NETWORK_LIMIT, LaunchError

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def enter(addresses: list[tuple[str, int]]) -> None:
    """Call this in the new namespace, before capabilities are dropped."""
    needs = "a loopback interface in its network namespace"
    try:
        _raise_loopback()
        for host, port in addresses:
            needs = f"a listener on port {port} of {host} in its network namespace"
            _hand_over_listener(host, port)
    except OSError as error:
        cause = f"a network limit needs {needs}, which this machine refuses ({error.strerror})"
        raise LaunchError(NO_NETWORK_LIMIT, cause, "lift_limit", "network") from None


def _raise_loopback() -> None:
    handle = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    handle.close()


def _hand_over_listener(host: str, port: int) -> None:
    listener = _socket.socket(_socket.AF_INET6 if ":" in host else _socket.AF_INET)
    listener.bind((host, port))
    listener.listen(_socket.SOMAXCONN)
    daemon = _socket.socket(fileno=os.dup(LAUNCH_FD))
    passed = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", listener.fileno()))
    daemon.sendmsg([LISTENER], [passed])
    daemon.close()
    listener.close()
