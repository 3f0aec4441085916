"""Turns the paths that a file limit lists into real paths, and says what access each one has.

Do this outside any user namespace, in which no link would appear to be root's.
"""

import os

from . import LaunchError, git, worktrees
from .program import is_within, resolve_links

PROJECT = "${project}"
NONE, READ, WRITE = range(3)

# Harnesses start the servers and run the hooks that these name. Husky's are git's hooks.
_RUN_LATER = (
    *(".mcp.json", ".claude", ".codex", ".gemini", ".cursor", ".vscode", ".opencode"),
    *("opencode.json", "opencode.jsonc", ".husky"),
)


class ListedPaths:
    """One file limit. `writable` has the folders in which the server could have planted a link.

    `spellings` maps each path, as it was listed, to its real path. `links` has those on the way.
    """

    def __init__(
        self,
        read: list[str],
        write: list[str],
        hide: list[str],
        *,
        project: str | None,
        writable: list[str],
        agent_home: str | None,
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
            self.granted |= {self._trusted(path): READ for path in self._expand(entry)}
        self.hidden = [self._follow(path) for entry in hide for path in self._expand(entry)]
        self.guarded: list[str] = []
        if PROJECT in write:
            for folder in self.written:
                self._guard(folder, agent_home or "/")

    @property
    def written(self) -> list[str]:
        return [path for path, access in self.granted.items() if access == WRITE]

    def access_to(self, path: str) -> int:
        """The entry that is nearest above `path` decides, unless a hidden one is above it."""
        if is_within(path, self.hidden):
            return NONE
        while path not in self.granted and path not in self.guarded and path != "/":
            path = os.path.dirname(path)
        return self.granted.get(path, READ if path in self.guarded else NONE)

    def _expand(self, entry: str) -> list[str]:
        if not entry.startswith(PROJECT):
            return [entry]
        if not self._project:
            return []
        if inside := entry.removeprefix(PROJECT).strip("/"):
            return [f"{self._project}/{inside}"]
        return [self._project, *(worktrees.git_folders_of(self._project) or ())[1:]]

    def _guard(self, folder: str, agent_home: str) -> None:
        """Make read-only what would run code later, unless it is itself listed as writable."""
        marker = f"{folder}/.git"
        paths = [f"{folder}/{name}" for name in _RUN_LATER]
        if os.path.isdir(marker):
            git_folder = os.path.realpath(marker)
        else:
            git_folder = (worktrees.git_folders_of(folder) or ("", ""))[1]
            paths.append(marker)
        if os.path.isfile(f"{git_folder}/HEAD") and self.access_to(git_folder) == WRITE:
            # Only what exists can be mounted. Git takes no notice of an empty folder of hooks.
            _make_folder(f"{git_folder}/hooks")
            self.links += resolve_links(marker)[0]
            paths += git.code_in(git_folder, folder, agent_home)
        if folder != self._project:
            # Each missing path is looked for before every call.
            paths = list(filter(os.path.lexists, paths))
        self.guarded += [real for real in map(self._follow, paths) if self.access_to(real) == WRITE]

    def _follow(self, path: str) -> str:
        links, real = resolve_links(path)
        self.links += links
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


def _make_folder(path: str) -> None:
    """If this user cannot make it, the server could not have made it without a limit either."""
    try:
        os.makedirs(path)
    except OSError:
        return
