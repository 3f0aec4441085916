"""Cuts a server off from the network, except for a few sockets that the daemon serves.

A new network namespace has nothing but a loopback of its own. A route makes every address local
there, so whatever the server dials, or asks of a name server, arrives at a socket in the namespace.
A socket stays in the namespace in which it was made, so those that are made here and handed to the
daemon are the one way out, and no process outside can connect to them.
"""

# The `socket` module would take several milliseconds more to import, at every start.
import _socket
import ctypes
import fcntl
import os
import struct

from . import LAUNCH_FD, LISTENER, NO_NETWORK_LIMIT, LaunchError

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_IP_PKTINFO, _IP_FREEBIND, _SO_ATTACH_FILTER = 8, 15, 26

# From rtnetlink(7). The flags are NLM_F_REQUEST, NLM_F_ACK and NLM_F_CREATE.
_RTM_NEWADDR, _RTM_NEWROUTE, _CREATE_FLAGS = 20, 24, 0x405
_IFA_LOCAL, _RTA_OIF = 2, 4
_RT_TABLE_LOCAL, _RTPROT_STATIC, _RT_SCOPE_HOST, _RTN_LOCAL = 255, 4, 254, 2
_LOOPBACK_INDEX = 1

# With AI_ADDRCONFIG, glibc finds no IPv4 address for a name unless the machine has one besides
# 127.0.0.1. RFC 7600 reserves this one for a host that has no other.
_OWN_ADDRESS = bytes((192, 0, 0, 8))

# Classic BPF over an IPv4 packet. It passes a reset that answers the first packet of a connection.
_REFUSALS_ONLY = (
    (0xB1, 0, 0, 0),  # X is the length of the IP header.
    (0x50, 0, 0, 13),  # Load the TCP flags,
    (0x15, 0, 3, 0x14),  # which must be RST and ACK.
    (0x40, 0, 0, 4),  # Load the sequence number,
    (0x15, 0, 1, 0),  # which must be zero.
    (0x06, 0, 0, 128),  # Pass the packet.
    (0x06, 0, 0, 0),  # Drop it.
)


def enter(sockets: list[tuple[str, str, int]]) -> None:
    """Call this in the new namespace, before capabilities are dropped.

    Each socket is given by its kind, address and port. The kinds are `tcp`, `udp` and `refusals`.
    """
    needs = "a loopback interface and routes in its network namespace"
    try:
        _raise_loopback()
        for family in {_socket.AF_INET, *(_family_of(host) for _, host, _ in sockets)}:
            _make_all_addresses_local(family)
        for kind, host, port in sockets:
            needs = f"a socket for {kind} on {host}, port {port}, in its network namespace"
            _hand_over(_MAKERS[kind](host, port))
    except OSError as error:
        cause = f"a network limit needs {needs}, which this machine refuses ({error.strerror})"
        raise LaunchError(NO_NETWORK_LIMIT, cause, "lift_limit", "network") from None


def _raise_loopback() -> None:
    handle = _socket.socket(_socket.AF_INET, _socket.SOCK_DGRAM)
    fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    handle.close()
    address = struct.pack("BBBBI", _socket.AF_INET, 32, 0, 0, _LOOPBACK_INDEX)
    _create(_RTM_NEWADDR, address + struct.pack("HH4s", 8, _IFA_LOCAL, _OWN_ADDRESS))


def _make_all_addresses_local(family: int) -> None:
    """As `ip route add local default dev lo` does."""
    kind = (_RT_TABLE_LOCAL, _RTPROT_STATIC, _RT_SCOPE_HOST, _RTN_LOCAL)
    route = struct.pack("B3x4B4x", family, *kind)
    _create(_RTM_NEWROUTE, route + struct.pack("HHI", 8, _RTA_OIF, _LOOPBACK_INDEX))


def _create(message_type: int, body: bytes) -> None:
    netlink = _socket.socket(_socket.AF_NETLINK, _socket.SOCK_RAW, _socket.NETLINK_ROUTE)
    netlink.send(struct.pack("IHH8x", 16 + len(body), message_type, _CREATE_FLAGS) + body)
    (status,) = struct.unpack_from("i", netlink.recv(1024), 16)
    netlink.close()
    if status:
        raise OSError(-status, os.strerror(-status))


def _family_of(host: str) -> int:
    return _socket.AF_INET6 if ":" in host else _socket.AF_INET


def _bound(kind: int, host: str, port: int) -> _socket.socket:
    made = _socket.socket(_family_of(host), kind)
    if made.family == _socket.AF_INET6:
        made.setsockopt(_socket.IPPROTO_IPV6, _socket.IPV6_V6ONLY, 1)
    made.bind((host, port))
    return made


def _tcp_listener(host: str, port: int) -> _socket.socket:
    listener = _bound(_socket.SOCK_STREAM, host, port)
    listener.listen(_socket.SOMAXCONN)
    return listener


def _udp_socket(host: str, port: int) -> _socket.socket:
    """It tells to which address each packet was sent, and may answer from that address."""
    udp = _bound(_socket.SOCK_DGRAM, host, port)
    udp.setsockopt(_socket.IPPROTO_IP, _IP_FREEBIND, 1)
    if udp.family == _socket.AF_INET6:
        udp.setsockopt(_socket.IPPROTO_IPV6, _socket.IPV6_RECVPKTINFO, 1)
    else:
        udp.setsockopt(_socket.IPPROTO_IP, _IP_PKTINFO, 1)
    return udp


def _refusal_watcher(host: str, port: int) -> _socket.socket:
    raw = _socket.socket(_socket.AF_INET, _socket.SOCK_RAW, _socket.IPPROTO_TCP)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *s) for s in _REFUSALS_ONLY))
    program = struct.pack("HP", len(_REFUSALS_ONLY), ctypes.addressof(code))
    raw.setsockopt(_socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
    return raw


_MAKERS = {"tcp": _tcp_listener, "udp": _udp_socket, "refusals": _refusal_watcher}


def _hand_over(made: _socket.socket) -> None:
    daemon = _socket.socket(fileno=os.dup(LAUNCH_FD))
    passed = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", made.fileno()))
    daemon.sendmsg([LISTENER], [passed])
    daemon.close()
    made.close()
