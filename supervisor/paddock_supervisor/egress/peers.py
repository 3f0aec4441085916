"""Who is at the other end of a TCP connection on the machine's loopback."""

import socket
import sys
from pathlib import Path
from typing import Final

# A client with an IPv6 socket is listed there, under the mapped address.
_TABLES: Final = {"tcp": "", "tcp6": "::ffff:"}
# The kernel may skip a line while other sockets come and go.
_READINGS: Final = 3


def uid_of_peer(peer: tuple[str, int], ours: tuple[str, int]) -> int | None:
    """The user who made the peer's socket. None if that is closed already. Blocks."""
    for table, prefix in list(_TABLES.items()) * _READINGS:
        wanted = f" {_spelled(prefix, *peer)} {_spelled(prefix, *ours)} "
        try:
            text = Path("/proc/self/net", table).read_text()
        except FileNotFoundError:
            continue
        for rest in text.split(wanted)[1:]:
            _, _, _, _, uid, _, inode = rest.split(maxsplit=7)[:7]
            # What is left of a closed socket has no inode, and is listed as root's.
            if inode != "0":
                return int(uid)
    return None


def _spelled(prefix: str, host: str, port: int) -> str:
    packed = socket.inet_pton(socket.AF_INET6 if prefix else socket.AF_INET, prefix + host)
    words = (int.from_bytes(packed[at : at + 4], sys.byteorder) for at in range(0, len(packed), 4))
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"
