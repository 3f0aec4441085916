"""The folder of installed packages, which every server can read and only the daemon can change.

    ROOT/NAME-VERSION-DIGEST/                one lock's files, which appear whole or not at all
    ROOT/NAME-VERSION-DIGEST/installed.json  an `Installed`
    ROOT/.partial-XXXXXXXX/                  an entry that is being made or removed

Several daemons may share a store. Each holds a shared `flock` on the entries that it needs, and
removes an entry only if it can get the exclusive one.
"""

import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

import msgspec

from paddock_protocol.packages import PackageLock
from paddock_supervisor.process import CannotStart
from paddock_supervisor.process.homes import open_safely
from paddock_supervisor.process.keeper import kernel
from paddock_supervisor.process.keeper.home import remove_tree

_DESCRIPTION: Final = "installed.json"
_PARTIAL: Final = ".partial-"
# An image may hold packages whose locks are applied only later, so those are not removed at once.
_UNCLAIMED_SECONDS: Final = 30 * 86_400


class Installed(msgspec.Struct, frozen=True, omit_defaults=True):
    """How to run an entry. Its paths are relative to the entry, unless they lie outside it."""

    bin: str
    # What runs if the command names no program. None if the package has no obvious one.
    program: str | None
    # The interpreter of a virtual environment, unless it lies in the entry.
    python: str | None = None
    # The Node that native modules were built for, as `manager.node_build` describes it.
    node_build: str | None = None
    # The variables that tell the package where its install script has put a download.
    folders: dict[str, str] = {}


def entry_name(lock: PackageLock, origin: str) -> str:
    """Equal locks get the same name, if the package manager that installs them has one `origin`."""
    digest = hashlib.sha256(msgspec.json.encode([lock, origin])).hexdigest()[:24]
    return f"{lock.name.lstrip('@').replace('/', '-')[:100]}-{lock.version[:40]}-{digest}"


class PackageStore:
    """`add` and `collect` block, and may run in a thread."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._named: set[str] = set()
        self._users: Counter[str] = Counter()
        self._flocks: dict[str, int] = {}

    def find(self, name: str) -> Installed | None:
        try:
            data = (self.root / name / _DESCRIPTION).read_bytes()
            return msgspec.json.decode(data, type=Installed)
        except (OSError, msgspec.DecodeError):
            return None

    def open(self) -> None:
        """Make the folder if it is missing, and refuse one that others could change."""
        open_safely(self.root, "--server-packages")

    def keep_only(self, names: Iterable[str]) -> None:
        """Note which entries the servers' locks name."""
        self._named = set(names)
        for name in self._named:
            self._share(name)

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        """Keep an entry, which need not exist yet, whether or not a lock names it."""
        self._users[name] += 1
        self._share(name)
        try:
            yield
        finally:
            self._share(name)
            self._users -= Counter([name])

    def set_aside_released(self) -> bool:
        """Take out the entries that are no longer needed, and return whether there were any."""
        released = [name for name in self._flocks if not self._is_needed(name)]
        for name in released:
            os.close(self._flocks.pop(name))
            self._set_aside(name)
        return bool(released)

    def set_aside_unclaimed(self) -> None:
        with suppress(OSError):
            for entry in list(os.scandir(self.root)):
                is_old = entry.stat().st_mtime < time.time() - _UNCLAIMED_SECONDS
                if is_old and not self._is_needed(entry.name) and self.find(entry.name):
                    self._set_aside(entry.name)

    def collect(self) -> None:
        """Delete what was set aside, and what a killed daemon had begun to copy."""
        for partial in self.root.glob(f"{_PARTIAL}*"):
            with suppress(OSError):
                # An empty one may be about to be locked by `add`.
                if os.listdir(partial):
                    with _flocked(partial, fcntl.LOCK_EX):
                        remove_tree(str(partial))

    def add(
        self, name: str, source: Path, owner: int, finish: Callable[[Path, Path], Installed]
    ) -> None:
        """Copy the files of uid `owner` into a new entry, which replaces any of that name.

        `finish` is given the copy, which it may still change, and the place that the copy will get.
        """
        partial = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=self.root))
        try:
            with _flocked(partial, fcntl.LOCK_EX) as descriptor:
                draft, final = partial / "files", self.root / name
                links = _copy(str(source), str(draft), owner)
                _make_links(links, str(source), str(draft))
                installed = finish(draft, final)
                (draft / _DESCRIPTION).unlink(missing_ok=True)
                (draft / _DESCRIPTION).write_bytes(msgspec.json.encode(installed))
                (draft / _DESCRIPTION).chmod(0o444)
                for folder, _, _ in os.walk(draft):
                    os.chmod(folder, 0o555)
                # After a power cut, or in a snapshot of the disk, the entry could otherwise have
                # its name and empty files. An fsync of each of its thousands of files takes longer.
                kernel.check(kernel.libc.syncfs(descriptor))
                if final.exists():
                    self._move_away(name)
                # Only a folder that can be written to can be given another parent.
                draft.chmod(0o755)
                draft.rename(final)
                final.chmod(0o555)
                kernel.check(kernel.libc.syncfs(descriptor))
        finally:
            remove_tree(str(partial))

    def _is_needed(self, name: str) -> bool:
        return name in self._named or name in self._users

    def _share(self, name: str) -> None:
        """The entry is opened anew each time, since an install may have replaced its folder."""
        former = self._flocks.get(name)
        with suppress(OSError):
            self._flocks[name] = os.open(self.root / name, os.O_DIRECTORY)
            fcntl.flock(self._flocks[name], fcntl.LOCK_SH | fcntl.LOCK_NB)
        if former is not None and former != self._flocks[name]:
            os.close(former)

    def _set_aside(self, name: str) -> None:
        with suppress(OSError), _flocked(self.root / name, fcntl.LOCK_EX):
            self._move_away(name)

    def _move_away(self, name: str) -> None:
        os.rename(self.root / name, tempfile.mkdtemp(prefix=_PARTIAL, dir=self.root))


@contextmanager
def _flocked(folder: Path, mode: int) -> Iterator[int]:
    descriptor = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        yield descriptor
    finally:
        os.close(descriptor)


def _copy(source: str, target: str, owner: int) -> list[str]:
    """Copy folders and files, and return the relative paths of the links that were passed over.

    The copy shares no inode with the source, so the installer's uid keeps no way to write to it.
    """
    links, pending = [], ["."]
    while pending:
        path = os.path.normpath(pending.pop())
        old, new = os.path.normpath(f"{source}/{path}"), os.path.normpath(f"{target}/{path}")
        found = os.lstat(old)
        # An install script could plant a hard link to a file that only the daemon can read.
        if found.st_uid != owner:
            raise CannotStart(f"its files include {path}, which belongs to another user")
        if stat.S_ISDIR(found.st_mode):
            os.mkdir(new, 0o700)
            pending += (f"{path}/{name}" for name in os.listdir(old))
        elif stat.S_ISLNK(found.st_mode):
            links.append(path)
        elif stat.S_ISREG(found.st_mode):
            shutil.copyfile(old, new)
            # Python's bytecode is valid only for a source file with the same time.
            os.utime(new, ns=(found.st_atime_ns, found.st_mtime_ns))
            os.chmod(new, 0o555 if found.st_mode & stat.S_IXUSR else 0o444)
    return links


def _make_links(links: list[str], source: str, target: str) -> None:
    """A link that leads out of the package is dropped, since a file limit would follow it."""
    source = os.path.realpath(source)
    for path in links:
        real = os.path.realpath(f"{source}/{path}")
        if real.startswith(f"{source}/"):
            relative = os.path.relpath(real, os.path.dirname(f"{source}/{path}"))
            os.symlink(relative, f"{target}/{path}")
