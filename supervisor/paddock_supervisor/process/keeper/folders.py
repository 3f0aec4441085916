"""Looks at folders as a given user, whose rights may be more or fewer than the daemon's."""

import marshal
import os
import sys

from . import kernel, worktrees


def describe(path: str) -> tuple[str, tuple[int, int], str] | str:
    """A folder's real path, device and inode, and path in its main checkout; or else the error."""
    try:
        # The dot makes this fail for a file, and for a folder that this user cannot enter.
        found = os.stat(os.path.join(path, "."))
    except FileNotFoundError:
        return "it does not exist"
    except OSError as error:
        return str(error.strerror)
    real = os.path.realpath(path)
    return real, (found.st_dev, found.st_ino), worktrees.in_main_checkout(real)


def has_folder(*paths: str) -> bool:
    return any(os.path.isdir(os.path.expanduser(path)) for path in paths)


def main() -> None:
    """Become the user that stdin names, call one of the functions above, and print its result."""
    (uid, gid, groups), function, arguments = marshal.load(sys.stdin.buffer)
    os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)
    kernel.prctl(kernel.PR_SET_DUMPABLE, 0)
    kernel.drop_capabilities()
    marshal.dump(globals()[function](*arguments), sys.stdout.buffer)
