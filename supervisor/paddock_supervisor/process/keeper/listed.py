"""Turns the paths that a file limit lists into real paths, and says what access each one has.

Do this outside any user namespace, in which no link would appear to be root's.
"""

import os

from . import LaunchError, worktrees
from .guards import Guards
from .program import is_within, resolve_links

PROJECT = "${project}"
NONE, READ, WRITE = range(3)


class ListedPaths:
    """One file limit. `writable` has the folders in which the server could have planted a link.

    `spellings` maps each path, as it was listed, to its real path. `links` has those on the way.
    `project` has the session's folder, and then the folders above it up to the top of its checkout.
    """

    def __init__(
        self,
        read: list[str],
        write: list[str],
        hide: list[str],
        *,
        project: list[str],
        writable: list[str],
        agent_home: str | None,
        has_mounts: bool,
    ) -> None:
        self._project = project
        self._writable = writable
        self.spellings: dict[str, str] = {}
        self.links: list[str] = []
        self.granted: dict[str, int] = {}
        for entry in write:
            for path in self._expand(entry):
                self.granted[real := self._trusted(path)] = WRITE
                if entry.endswith("/"):
                    _make_folder(real)
        for entry in (each for each in read if each not in write):
            paths = self._expand(entry, at_each_level=PROJECT in write)
            self.granted |= {self._trusted(path): READ for path in paths}
        paths = [path for entry in hide for path in self._expand(entry, at_each_level=True)]
        self.hidden = list(map(self._protected, paths))
        # The access that is left to paths which were not listed, within those that were.
        self.guarded: dict[str, int] = {}
        if PROJECT in write:
            self._guard(Guards(self._may_write, agent_home or "/", has_mounts=has_mounts))

    @property
    def written(self) -> list[str]:
        return [path for path, access in self.granted.items() if access == WRITE]

    def access_to(self, path: str) -> int:
        """The entry that is nearest above `path` decides, unless a hidden one is above it."""
        if is_within(path, self.hidden):
            return NONE
        while path not in self.granted and path not in self.guarded and path != "/":
            path = path.rpartition("/")[0] or "/"
        return self.granted.get(path, self.guarded.get(path, NONE))

    def restrict(self, path: str, access: int) -> None:
        """Leave only `access` to one of Paddock's own paths. What is listed within it stays."""
        self.guarded[real := self._protected(path)] = access
        if access == NONE:
            self.granted.pop(real, None)

    def _may_write(self, path: str) -> bool:
        return self.access_to(path) == WRITE

    def _expand(self, entry: str, *, at_each_level: bool = False) -> list[str]:
        """A session in a subfolder gets the whole checkout, so `.env` must be hidden there too."""
        if not entry.startswith(PROJECT):
            return [entry]
        if not self._project:
            return []
        if inside := entry.removeprefix(PROJECT).strip("/"):
            folders = self._project if at_each_level else self._project[:1]
            return [f"{folder}/{inside}" for folder in folders]
        top = self._project[-1]
        return [self._project[0], top, *(worktrees.git_folders_of(top) or ())[1:]]

    def _guard(self, guards: Guards) -> None:
        """Make read-only what would run code later, unless it is itself listed as writable."""
        for folder in self._project:
            guards.add_project(folder)
        for folder in self.written:
            if not folder.endswith("/.git"):
                _first_closed(f"{folder}/.git", refuse_own=True)
                guards.add_tree(folder)
        for marker in guards.markers:
            self.links += resolve_links(marker)[0]
        paths = map(self._protected, dict.fromkeys(guards.paths))
        self.guarded = dict.fromkeys(filter(self._may_write, paths), READ)

    def _protected(self, path: str) -> str:
        """What to mount for `path`. That is a folder above it, if this user cannot enter one."""
        real = self._follow(path)
        if path not in self.spellings and (closed := _first_closed(real, refuse_own=True)):
            return self._follow(closed)
        return real

    def _follow(self, path: str) -> str:
        links, real = resolve_links(path)
        self.links += links
        # The daemon may see a path that this user cannot, and would take it for a new one.
        if not _first_closed(real):
            self.spellings[path] = real
        return real

    def _trusted(self, path: str) -> str:
        """A link that others can change is refused, since it could widen the limit."""
        known = len(self.links)
        real = self._follow(path)
        for link in self.links[known:]:
            if os.lstat(link).st_uid != 0 or is_within(link, self._writable):
                raise LaunchError(
                    "bad_file_limit",
                    f"its file limit lists {path}, which leads through the link {link}, and others "
                    f"than root can change that (the real path is {real})",
                )
        return real


def _first_closed(path: str, *, refuse_own: bool = False) -> str | None:
    """The folder above `path` that this user cannot enter, if there is one.

    A server could close a folder of its own so that nothing in it is protected at its next start,
    and open it again then.
    """
    try:
        os.lstat(path)
    except PermissionError:
        folder = _first_closed(os.path.dirname(path)) or os.path.dirname(path)
        if refuse_own and os.lstat(folder).st_uid == os.geteuid():
            cause = f"its file limit cannot protect what is in {folder}, which its owner may not"
            raise LaunchError("bad_file_limit", f"{cause} enter (it lacks mode u+x)") from None
        return folder
    except OSError:
        return None
    return None


def _make_folder(path: str) -> None:
    """If this user cannot make it, the server could not have made it without a limit either."""
    try:
        os.makedirs(path)
    except OSError:
        return
