"""The Linux system calls that the standard library lacks."""

import ctypes
import os
import signal

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

# CAP_SYS_ADMIN and CAP_SETFCAP, which root needs to make a user namespace and keep its uid there.
FOR_NAMESPACES = 1 << 21 | 1 << 31

_CAPABILITY_VERSION_3 = 0x20080522
_MFD_CLOEXEC = 1

libc = ctypes.CDLL(None, use_errno=True)


def prctl(option: int, value: int) -> None:
    check(libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def syscall(*arguments: int | bytes) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    return check(libc.syscall(*words))


def drop_capabilities(keep: int = 0) -> None:
    """Drop all but the mask `keep`. Under no_new_privs, not even root regains any by exec."""
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    this_process = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    held = (ctypes.c_uint32 * 6)()
    check(libc.capget(this_process, held))
    check(libc.capset(this_process, (ctypes.c_uint32 * 6)(held[0] & keep, held[1] & keep)))


def memory_file() -> int:
    """Like `os.memfd_create`, which a Python built for an old libc, such as conda's, lacks."""
    return check(libc.memfd_create(b"paddock", _MFD_CLOEXEC))


def reset_signals() -> None:
    """Ignored and blocked signals survive exec, so they could be inherited from the daemon."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def check(result: int) -> int:
    """The result of a call to `libc`, or else its error as an OSError."""
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
