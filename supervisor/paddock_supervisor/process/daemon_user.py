"""Lets root take the place of a daemon that runs as a user of its own, as under systemd."""

import ctypes
import os
import pwd
from typing import Final

from .account import CAPABILITIES_TO_SWITCH
from .keeper import kernel

_CAPABILITY_VERSION_3: Final = 0x20080522
_PR_SET_KEEPCAPS: Final = 8
_PR_CAP_AMBIENT: Final = 47
_PR_CAP_AMBIENT_RAISE: Final = 2


def become_daemon_user(user: pwd.struct_passwd) -> None:
    """Keep only the capabilities that start and stop servers. No thread may have been started."""
    kernel.prctl(_PR_SET_KEEPCAPS, 1)
    os.initgroups(user.pw_name, user.pw_gid)
    os.setresgid(user.pw_gid, user.pw_gid, user.pw_gid)
    os.setresuid(user.pw_uid, user.pw_uid, user.pw_uid)
    kept = sum(1 << number for number in CAPABILITIES_TO_SWITCH.values())
    this_process = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    # The effective, permitted and inheritable sets, and then their upper halves.
    kernel.check(kernel.libc.capset(this_process, (ctypes.c_uint32 * 6)(kept, kept, kept)))
    for number in CAPABILITIES_TO_SWITCH.values():
        arguments = map(ctypes.c_ulong, (_PR_CAP_AMBIENT_RAISE, number, 0, 0))
        kernel.check(kernel.libc.prctl(_PR_CAP_AMBIENT, *arguments))
    os.environ.update(HOME=user.pw_dir, USER=user.pw_name, LOGNAME=user.pw_name)
    os.chdir("/")
