"""Moves the process into new namespaces, as an unprivileged user.

The user namespace is only what allows that. The server keeps its uid, and the capabilities that it
gains there are dropped before its command runs. No other uid is mapped, so the files of all other
users, root included, appear to belong to uid 65534.
"""

import os

from . import kernel

MOUNT, NETWORK = 0x20000, 0x40000000
_USER = 0x10000000


def enter(kinds: int) -> None:
    """Enter a new user namespace, and the `kinds` of others that belong to it."""
    uid, gid = os.geteuid(), os.getegid()
    kernel.check(kernel.libc.unshare(_USER | kinds))
    # The files in /proc of a process that is not dumpable belong to root.
    kernel.prctl(kernel.PR_SET_DUMPABLE, 1)
    maps = {"setgroups": "deny", "uid_map": f"{uid} {uid} 1", "gid_map": f"{gid} {gid} 1"}
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "wb", buffering=0) as file:
            file.write(text.encode())
    kernel.prctl(kernel.PR_SET_DUMPABLE, 0)
