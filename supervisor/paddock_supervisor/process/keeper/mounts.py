"""Arranges a server's mount namespace, for what Landlock cannot do.

Landlock can only add access, so a read-only or hidden path inside a writable one is a mount. So are
the server's own /tmp, /dev/shm and /dev/pts. The server cannot undo any of it: it has no capability
in this namespace, and Landlock forbids it to mount or unmount in any other.
"""

import ctypes
import errno
import os
import stat
import struct

from . import NO_MOUNTS, LaunchError, kernel
from .program import is_within

TERMINALS = "/dev/pts"

_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_CLONE, _EMPTY_PATH, _RECURSIVE = 1, 0x1000, 0x8000
_BETWEEN_DESCRIPTORS = 0x44
# These have the same values as flags of `mount` and as attributes of `mount_setattr`.
_READ_ONLY, _NO_SUID, _NO_DEVICES = 1, 2, 4


def open_exactly(path: str, flags: int = 0) -> int:
    """Open a real path for reference only. A link that has appeared on the way is an error."""
    descriptor = os.open(path, os.O_PATH | flags)
    if os.readlink(f"/proc/self/fd/{descriptor}") != path:
        os.close(descriptor)
        raise OSError(errno.ESTALE, "it was replaced while the server started", path)
    return descriptor


class Mounts:
    """Collects mounts, and makes them all in `apply`. Parents must be given before their children.

    What is to be shown is copied at once, while nothing covers it yet. `private` are the folders
    that get a new tmpfs, of at most `size_mib`.
    """

    def __init__(self, private: list[str], size_mib: int | None) -> None:
        self._private = private
        self._options = "mode=1777" + (f",size={size_mib}m" if size_mib else "")
        self._trees: dict[str, int] = {}
        self._screens: dict[str, str] = {}
        self._pins = 0
        # This is scratch space, which the server's own terminals will cover.
        try:
            _mount("tmpfs", TERMINALS, "")
        except OSError as error:
            cause = f"this machine refuses mounts ({error.strerror})"
            raise LaunchError(NO_MOUNTS, cause) from None
        os.mkdir(f"{TERMINALS}/empty", 0)

    def show(self, path: str, source: int, *, writable: bool) -> None:
        self._trees[path] = _copy(source, 0 if writable else _READ_ONLY)

    def hide(self, path: str, source: int) -> None:
        """Opening it fails with EACCES. Programs that look for an optional file see no file."""
        cover = open_exactly(f"{TERMINALS}/empty" if _is_folder(source) else "/dev/null")
        self._trees[path] = _copy(cover, _READ_ONLY | _NO_DEVICES)
        os.close(cover)

    def screen(self, path: str, source: int) -> None:
        """Like `hide`, but a folder appears empty, except for what is shown within it."""
        if not _is_folder(source):
            self.hide(path, source)
            return
        self._screens[path] = place = f"{TERMINALS}/screen-{len(self._screens)}"
        os.mkdir(place, 0o555)
        self._trees[path] = _copy(cover := open_exactly(place), _READ_ONLY)
        os.close(cover)

    def pin(self, path: str) -> None:
        """Keep the server from renaming or removing a folder, a file or a link.

        Linux refuses both for whatever is a mount point anywhere in the namespace. A mount in the
        server's view would also stop files from moving in and out of the folder, so this one is on
        a copy in the scratch space. That copy also keeps the inode's number from being reused.
        """
        source = open_exactly(path, os.O_NOFOLLOW)
        self._pins += 1
        _make_mount_point(place := f"{TERMINALS}/{self._pins}", source)
        lower, upper = _copy(source), _copy(source)
        _attach(lower, place)
        kernel.syscall(_MOVE_MOUNT, upper, b"", lower, b"", _BETWEEN_DESCRIPTORS)
        for descriptor in source, lower, upper:
            os.close(descriptor)

    def apply(self, links: dict[str, str], passages: list[str]) -> None:
        """`links`, and `passages` as empty folders, are made again within the private folders."""
        # The folders on the way to what is shown can be passed through, but not listed.
        umask = os.umask(0o666)
        for folder, place in self._screens.items():
            self._make_way(folder, place, links, passages)
        _mount("devpts", TERMINALS, "newinstance,ptmxmode=0666,mode=0600", _NO_SUID)
        for folder in self._private:
            _mount("tmpfs", folder, self._options)
            _seal_subfolders(folder, self._make_way(folder, folder, links, passages))
        os.umask(umask)
        for path, tree in self._trees.items():
            _attach(tree, path)
            os.close(tree)

    def _make_way(
        self, folder: str, place: str, links: dict[str, str], passages: list[str]
    ) -> list[str]:
        """Fill `place`, which will be seen as `folder`. Returns the paths to be mounted in it."""
        shown: list[str] = []
        for path in dict.fromkeys((*self._trees, *links, *passages)):
            if path == folder or not is_within(path, [folder]) or is_within(path, shown):
                continue
            made = place + path.removeprefix(folder)
            os.makedirs(os.path.dirname(made), exist_ok=True)
            if path in self._trees:
                _make_mount_point(made, self._trees[path])
                shown.append(path)
            elif path in links:
                os.symlink(links[path], made)
            else:
                os.makedirs(made, exist_ok=True)
        return shown


def _seal_subfolders(folder: str, shown: list[str]) -> None:
    """A file that is written beside a listed one would seem saved, and be lost at the next stop."""
    for entry in os.scandir(folder):
        if entry.is_dir(follow_symlinks=False) and entry.path not in shown:
            source = open_exactly(entry.path)
            _attach(tree := _copy(source, _READ_ONLY), entry.path)
            os.close(source)
            os.close(tree)


def _is_folder(descriptor: int) -> bool:
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


def _make_mount_point(path: str, source: int) -> None:
    if _is_folder(source):
        os.mkdir(path)
    else:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))


def _mount(kind: str, path: str, options: str, flags: int = _NO_SUID | _NO_DEVICES) -> None:
    name = kind.encode()
    where = os.fsencode(path)
    kernel.check(kernel.libc.mount(name, where, name, ctypes.c_ulong(flags), options.encode()))


def _copy(source: int, attributes: int = 0) -> int:
    """A bind mount of `source` and of the mounts beneath it, which is not attached anywhere yet."""
    flags = _EMPTY_PATH | _RECURSIVE
    tree = kernel.syscall(_OPEN_TREE, source, b"", flags | _CLONE | os.O_CLOEXEC)
    if attributes:
        change = struct.pack("=QQQQ", attributes, 0, 0, 0)
        kernel.syscall(_MOUNT_SETATTR, tree, b"", flags, change, len(change))
    return tree


def _attach(tree: int, path: str) -> None:
    target = open_exactly(path)
    kernel.syscall(_MOVE_MOUNT, tree, b"", target, b"", _BETWEEN_DESCRIPTORS)
    os.close(target)
