"""Asks the kernel whether a path has no link in it, in a way that never waits for a filesystem.

With `RESOLVE_CACHED`, `openat2` answers from the kernel's cache of names or else fails at once. So
the daemon's loop can call it, and most calls under a rule on paths need no thread.
"""

import ctypes
import errno
import os
import struct
from typing import Final

_OPENAT2: Final = 437
_AT_FDCWD: Final = -100
_RESOLVE_NO_SYMLINKS: Final = 0x04
_RESOLVE_CACHED: Final = 0x20
_HOW: Final = struct.pack(
    "QQQ", os.O_PATH | os.O_CLOEXEC, 0, _RESOLVE_NO_SYMLINKS | _RESOLVE_CACHED
)

# `PyDLL` keeps the interpreter's lock, which takes longer to hand over than this call does.
_syscall: Final = ctypes.PyDLL(None, use_errno=True).syscall
_syscall.argtypes = ctypes.c_long, ctypes.c_long, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t


def is_surely_without_links(path: str) -> bool:
    """Names that do not exist are no links.

    It is also false if a name is not cached, and wherever the call is missing: before Linux 5.12,
    in gVisor, and under the systemd unit, whose `RestrictSUIDSGID` filters it out.
    """
    descriptor: int = _syscall(_OPENAT2, _AT_FDCWD, path.encode(), _HOW, len(_HOW))
    if descriptor < 0:
        return ctypes.get_errno() == errno.ENOENT
    os.close(descriptor)
    return True
