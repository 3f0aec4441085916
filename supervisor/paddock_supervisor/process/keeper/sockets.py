"""Closes the sockets that lead out of a network namespace.

A Unix socket is found by its path, and a vsock leads to the hypervisor. Where Landlock can close
the Unix sockets of other programs, the server's own keep working. Elsewhere it can make none.
"""

# The `socket` module would take several milliseconds more to import, at every start.
import _socket
import ctypes
import errno
import os
import struct

from . import NO_NETWORK_LIMIT, LaunchError, kernel, landlock

_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 22, 2

# The audit architecture, and the numbers of `socket` and `socketpair`.
_MACHINES = {
    "x86_64": (0xC000003E, 41, 53),
    "aarch64": (0xC00000B7, 198, 199),
    "riscv64": (0xC00000F3, 198, 199),
}
_IO_URING_SETUP = 425
_X32_CALLS = 0x40000000


def close_others() -> None:
    """Call this after the last mount, since Landlock forbids mounting."""
    needs = "Landlock"
    try:
        if own_unix_sockets := landlock.closes_sockets():
            landlock.close_sockets()
        needs = "a seccomp filter"
        _install_filter(own_unix_sockets)
    except OSError as error:
        cause = (
            f"a network limit needs {needs}, to close Unix sockets, which this machine refuses "
            f"({error.strerror})"
        )
        raise LaunchError(NO_NETWORK_LIMIT, cause, "lift_limit", "network") from None


def _install_filter(unix: bool) -> None:
    machine = os.uname().machine
    if machine not in _MACHINES:
        raise OSError(errno.ENOSYS, f"Paddock has no filter for {machine}")
    program = _filter(*_MACHINES[machine], unix)
    code = ctypes.create_string_buffer(b"".join(program))
    description = struct.pack("HP", len(program), ctypes.addressof(code))
    mode = ctypes.c_ulong(_SECCOMP_MODE_FILTER)
    kernel.check(kernel.libc.prctl(_PR_SET_SECCOMP, mode, description))


def _filter(architecture: int, socket_call: int, socketpair_call: int, unix: bool) -> list[bytes]:
    """Classic BPF over `struct seccomp_data`. A jump counts the instructions that it skips."""

    def step(code: int, value: int, if_so: int = 0, if_not: int = 0) -> bytes:
        return struct.pack("HBBI", code, if_so, if_not, value)

    load, mask, equals, at_least, verdict = 0x20, 0x54, 0x15, 0x35, 0x06
    allow = step(verdict, 0x7FFF0000)
    refuse = step(verdict, 0x50000 | errno.EACCES)
    absent = step(verdict, 0x50000 | errno.ENOSYS)

    def only(*values: int) -> list[bytes]:
        return [*(s for value in values for s in (step(equals, value, 0, 1), allow)), refuse]

    def when(number: int, steps: list[bytes]) -> list[bytes]:
        return [step(equals, number, 0, len(steps)), *steps]

    usual = (_socket.AF_INET, _socket.AF_INET6, _socket.AF_NETLINK)
    families = [step(load, 16), *only(*usual, *([_socket.AF_UNIX] if unix else []))]
    # Programs talk to their children over socket pairs. Datagram pairs are refused, because such a
    # socket can still send to any path.
    pairs = [step(load, 24), step(mask, 0xF), *only(_socket.SOCK_STREAM, _socket.SOCK_SEQPACKET)]
    return [
        # Under the other calling conventions of the machine, the calls have other numbers.
        *(step(load, 4), step(equals, architecture, 1, 0), absent),
        *(step(load, 0), step(at_least, _X32_CALLS, 0, 1), absent),
        # io_uring can make sockets without calling `socket`. Programs fall back if it is absent.
        *when(_IO_URING_SETUP, [absent]),
        *when(socket_call, families),
        *when(socketpair_call, families if unix else pairs),
        allow,
    ]
