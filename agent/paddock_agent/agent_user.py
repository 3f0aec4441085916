"""What the agent's user can do to a file, judged by owners, modes and access control lists."""

import os
import pwd
import stat
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Final, Self

_READ: Final = 0o4
_WRITE: Final = 0o2
_ENTER: Final = 0o1
# The tags of a named user's and a named group's entries in a POSIX ACL.
_ACL_USER: Final = 0x02
_ACL_GROUP: Final = 0x08


@dataclass(frozen=True)
class Agent:
    name: str
    uid: int
    groups: frozenset[int]
    home: str

    @classmethod
    def from_name(cls, name: str) -> Self:
        entry = pwd.getpwnam(name)
        groups = frozenset(os.getgrouplist(name, entry.pw_gid))
        return cls(name, entry.pw_uid, groups, entry.pw_dir)

    def can_read(self, path: Path) -> bool:
        return self._can_reach(path.resolve()) and self._may(path, _READ)

    def writable_part(self, path: Path) -> Path | None:
        """The file, or a folder above it, by writing to which the agent can change the file."""
        for place in dict.fromkeys((path.resolve(), *path.resolve().parents, *path.parents)):
            if self._can_reach(place) and self._may(place, _WRITE):
                # In a sticky folder, only the owner can replace a file.
                found = place.stat()
                if place == path or not found.st_mode & stat.S_ISVTX or found.st_uid == self.uid:
                    return place
        return None

    def _can_reach(self, path: Path) -> bool:
        return all(self._may(folder, _ENTER) for folder in path.parents)

    def _may(self, path: Path, right: int) -> bool:
        try:
            found = path.stat()
        except OSError:
            return False
        # An owner can give itself any right.
        if self.uid in (0, found.st_uid):
            return True
        # With an ACL, the group's bits are the most that a named entry can give.
        if found.st_mode >> 3 & self._rights_by_acl(path) & right:
            return True
        return bool(found.st_mode >> (3 if found.st_gid in self.groups else 0) & right)

    def _rights_by_acl(self, path: Path) -> int:
        try:
            entries = struct.iter_unpack("<HHI", os.getxattr(path, "system.posix_acl_access")[4:])
        except OSError:
            return 0
        own = {(_ACL_USER, self.uid), *((_ACL_GROUP, gid) for gid in self.groups)}
        granted = 0
        for tag, rights, number in entries:
            if (tag, number) in own:
                granted |= rights
        return granted
