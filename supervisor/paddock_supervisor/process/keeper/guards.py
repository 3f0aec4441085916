"""Finds the paths in a folder that would run code later, outside the server's limit.

They are made read-only by mounts, and only what exists can be mounted. So a missing path gets an
empty placeholder, where neither git nor a harness takes notice of one. Placeholders stay, since
removing one would also take its mount from every other server that works in the folder.

A missing `.mcp.json` or `opencode.json` has no such placeholder. A file shows in `git status`, and
excluding it would hide the real one that the user writes later. A folder or a socket does not show,
but Claude Code and opencode both fail on it. Nor can a file that appears be moved aside, as a
`commondir` is: the agent makes these files too, and only root can learn which process created one.
"""

import os

from . import HARNESS_FOLDERS, git, worktrees

# The `typing` module would take milliseconds to import, at every start.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# Harnesses start the servers and run the hooks that these name. Husky's are git's hooks.
_RUN_LATER = (*HARNESS_FOLDERS, ".mcp.json", "opencode.json", "opencode.jsonc", ".husky")
# These bound the time that a start takes in a large project.
_MOST_ENTRIES = 1000
_MOST_REPOSITORIES = 64


class Guards:
    """Collects `paths`, of which some may be missing. It changes only what `may_write` allows."""

    def __init__(
        self, may_write: "Callable[[str], bool]", agent_home: str, *, has_mounts: bool
    ) -> None:
        self._may_write = may_write
        self._agent_home = agent_home
        self._has_mounts = has_mounts
        self._git_folders: set[str] = set()
        shared = ["/etc/gitconfig", *git.global_files(agent_home)]
        self._global_files = git.with_includes(shared, agent_home)
        self.paths: list[str] = []
        # The links among these must stay as they are, though what they lead to is writable.
        self.markers: list[str] = []

    def add_project(self, folder: str) -> None:
        """A folder that harnesses start in. Its missing paths are looked for before every call."""
        # An empty folder shows in no `git status`. Another user's would be closed to the harness.
        # A project that is still empty must stay so, or `git clone` and its like refuse it.
        if _entries_of(folder, 1) and os.stat(folder).st_uid == os.geteuid():
            for name in filter(self._is_installed, HARNESS_FOLDERS):
                self._make(f"{folder}/{name}")
        self.paths += [f"{folder}/{name}" for name in _RUN_LATER]
        if not os.path.isdir(f"{folder}/.git"):
            self.paths.append(f"{folder}/.git")

    def add_tree(self, top: str) -> None:
        """What exists in `top`, and in the repositories beneath it."""
        for folder in top, *(_checkouts_beneath(top) if self._has_mounts else ()):
            self._add_checkout(folder)

    def _add_checkout(self, folder: str) -> None:
        self.paths += filter(os.path.lexists, (f"{folder}/{name}" for name in _RUN_LATER))
        if os.path.isdir(marker := f"{folder}/.git"):
            self.markers.append(marker)
            self._add_repository(os.path.realpath(marker), folder)
        elif os.path.lexists(marker):
            self.paths.append(marker)
            if found := worktrees.git_folders_of(folder):
                self._add_repository(found[1], folder)
                self._add_repository(found[0], folder)

    def _add_repository(self, git_folder: str, checkout: str | None) -> None:
        """Only the git folder of a submodule or of a worktree comes without a `checkout`."""
        # HEAD is not required, since a server could put it aside until after its next start.
        if git_folder in self._git_folders or not self._may_write(git_folder):
            return
        self._git_folders.add(git_folder)
        settings = git.entries(f"{git_folder}/config")
        self._make(f"{git_folder}/config.worktree", is_file=True)
        # A missing `commondir` has no harmless placeholder, so the daemon watches for it.
        self.paths += [f"{git_folder}/config.worktree", f"{git_folder}/commondir"]
        if git_folder.rpartition("/")[0].endswith("/worktrees") and not settings:
            # A worktree has the hooks and the configuration of its repository.
            return
        for value in (value for _, key, value in settings if key == "core.worktree"):
            checkout = os.path.realpath(self._path(value, git_folder))
            self._add_checkout(checkout)
        self._add_hooks(f"{git_folder}/hooks")
        own = [f"{git_folder}/config", f"{git_folder}/config.worktree"]
        files = git.with_includes(own, self._agent_home)
        self.paths += files
        for entries in *files.values(), *self._global_files.values():
            for value in (value for _, key, value in entries if key == "core.hookspath"):
                self._add_hooks(self._path(value, checkout or git_folder))
        for inner in _git_folders_in(git_folder):
            self._add_repository(inner, None)

    def _add_hooks(self, folder: str) -> None:
        self._make(folder)
        # A hook is often a link to one of the project's scripts.
        self.paths += [folder, *(each.path for each in _entries_of(folder) if each.is_symlink())]

    def _path(self, value: str, start: str) -> str:
        return git.path_in(value, start, self._agent_home)

    def _is_installed(self, name: str) -> bool:
        """Whether the agent has the harness that reads a project's folder of this name."""
        places = f"{self._agent_home}/{name}", f"{self._agent_home}/.config/{name[1:]}"
        return any(map(os.path.isdir, places))

    def _make(self, path: str, *, is_file: bool = False) -> None:
        """Make an empty placeholder, unless the path exists."""
        if not self._has_mounts or os.path.lexists(path):
            return
        if not self._may_write(path := os.path.realpath(path)):
            return
        try:
            if is_file:
                os.mknod(path, 0o666)
            else:
                os.makedirs(path)
        except OSError:
            # Another process was first, or else the server cannot make the path either.
            return


def _checkouts_beneath(top: str) -> list[str]:
    """The nearest ones first. Hidden folders and installed packages are not searched."""
    folders, found, left = [top], [], _MOST_ENTRIES
    for folder in folders:
        if folder != top and os.access(f"{folder}/.git", os.F_OK):
            found.append(folder)
        entries = _entries_of(folder, left) if left else []
        left -= len(entries)
        folders += sorted(
            each.path
            for each in entries
            if each.is_dir(follow_symlinks=False)
            and not each.name.startswith((".", "node_modules"))
        )
    return found[:_MOST_REPOSITORIES]


def _git_folders_in(git_folder: str) -> list[str]:
    """Those of its submodules, whose names may have slashes, and those of its worktrees."""
    folders, found = [f"{git_folder}/modules", f"{git_folder}/worktrees"], []
    for folder in folders:
        if any(os.path.isfile(f"{folder}/{name}") for name in ("HEAD", "config", "commondir")):
            found.append(folder)
        elif len(folders) < _MOST_ENTRIES:
            folders += [e.path for e in _entries_of(folder) if e.is_dir(follow_symlinks=False)]
    return found[:_MOST_REPOSITORIES]


def _entries_of(folder: str, most: int = _MOST_ENTRIES) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for _, entry in zip(range(most), entries, strict=False)]
    except OSError:
        return []
