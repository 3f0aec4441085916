"""Runs a command on a machine that lacks something: seccomp.py FEATURE[,FEATURE] COMMAND..."""

import ctypes
import errno
import os
import struct
import sys

UNSHARE = {"x86_64": 272, "aarch64": 97}[os.uname().machine]
MOUNT = {"x86_64": 165, "aarch64": 40}[os.uname().machine]
# As gVisor answers the first, Docker the second, and a unit that filters system calls the third.
CALLS = {
    "landlock": ([444, 445, 446], errno.ENOSYS),
    "namespaces": ([UNSHARE], errno.EPERM),
    "mounts": ([MOUNT], errno.EPERM),
}

PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, MODE_FILTER = 22, 38, 2
LOAD, EQUALS, RETURN = 0x20, 0x15, 0x06
ALLOW, FAIL = 0x7FFF0000, 0x50000


def without(*features):
    """A `launcher` for a daemon."""
    return [sys.executable, "-IS", __file__, ",".join(features)]


def install(features):
    steps = [(LOAD, 0, 0, 0)]
    for numbers, code in map(CALLS.get, features):
        for number in numbers:
            steps += [(EQUALS, 0, 1, number), (RETURN, 0, 0, FAIL | code)]
    steps.append((RETURN, 0, 0, ALLOW))
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    described = struct.pack("HP", len(steps), ctypes.addressof(program))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(PR_SET_SECCOMP, ctypes.c_ulong(MODE_FILTER), described) == 0


if __name__ == "__main__":
    install(sys.argv[1].split(","))
    os.execvp(sys.argv[2], sys.argv[2:])
