"""Bindings for Landlock, with which a process limits its own and its children's file access."""

import errno
import os
import stat
import struct

from . import kernel

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = 1
_PATH_BENEATH = 1

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER = 1, 2, 4, 8
_MOVE, _TRUNCATE, _DEVICE_IOCTL = 1 << 13, 1 << 14, 1 << 15
# A version of Landlock's interface, and how many rights it has.
_RIGHTS_BY_VERSION = ((9, 17), (5, 16), (3, 15), (2, 14))
# Abstract Unix sockets, and signals, which can open the debugger of an unconfined Node process.
_ALL_SCOPES = 1 | 2

READ = _EXECUTE | _READ_FILE | _READ_FOLDER
OVERWRITE = _WRITE_FILE | _TRUNCATE
WRITE = (1 << 16) - 1
CONNECT = 1 << 16
_OF_FILES = _EXECUTE | _READ_FILE | OVERWRITE | _DEVICE_IOCTL | CONNECT


def why_unavailable() -> str | None:
    """Why this machine cannot limit files, if it cannot."""
    try:
        if _version() >= 2:
            return None
        # Under the first version no file can move between folders, which breaks uv and npm.
        cause = "this kernel has only its first version"
    except OSError as error:
        cause = {
            errno.ENOSYS: "this kernel lacks it, or a seccomp filter hides it",
            errno.EOPNOTSUPP: "it is not among the security modules that this kernel booted with",
        }.get(error.errno or 0, f"this machine refuses it ({error.strerror})")
    return f"Landlock of Linux 5.19 or later, and {cause}"


def closes_sockets() -> bool:
    """Whether this machine can close other programs' Unix sockets and leave a server its own."""
    return not why_unavailable() and _version() >= 9


def close_sockets() -> None:
    """Close other programs' Unix sockets, and limit nothing else."""
    # Every ruleset forbids moving files between folders, except where a rule allows it.
    rules = Ruleset(CONNECT | _MOVE, scopes=0)
    root = os.open("/", os.O_PATH)
    rules.allow(root, _MOVE)
    os.close(root)
    rules.enforce()


class Ruleset:
    """Denies the `handled` rights that this kernel knows, except where they are allowed.

    Unix sockets that the process or its children make are always open to them.
    """

    def __init__(self, handled: int = WRITE | CONNECT, scopes: int = _ALL_SCOPES) -> None:
        version = _version()
        known = next(bits for first, bits in _RIGHTS_BY_VERSION if version >= first)
        self._handled = handled & (1 << known) - 1
        attributes = struct.pack("=QQQ", self._handled, 0, scopes if version >= 6 else 0)
        self._handle = kernel.syscall(_CREATE_RULESET, attributes, len(attributes), 0)

    def allow(self, descriptor: int, rights: int) -> None:
        """Allow a file, or all beneath a folder. The rule goes with the inode, not with a path."""
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            rights &= _OF_FILES
        rule = struct.pack("=Qi", rights & self._handled, descriptor)
        kernel.syscall(_ADD_RULE, self._handle, _PATH_BENEATH, rule, 0)

    def enforce(self) -> None:
        kernel.syscall(_RESTRICT_SELF, self._handle, 0)
        os.close(self._handle)


def _version() -> int:
    return kernel.syscall(_CREATE_RULESET, 0, 0, _ASK_VERSION)
