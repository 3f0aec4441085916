"""Limits a server to the files that were listed, the system's, its program's and its own.

Landlock grants the access, with one layer for each limit, so that the server has only what all of
them allow. Where there is a mount namespace, mounts take access away inside what was granted.
"""

import errno
import os
import stat

from . import TEMPORARY, Inodes, LaunchError, furnishing, git, landlock, mounts, program, worktrees
from .listed import NONE, PROJECT, READ, WRITE, ListedPaths
from .program import is_within, resolve_links

_SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/nix/store", "/sys"),
    # Often a link into /run.
    "/etc/resolv.conf",
    # Landlock itself closes the memory, variables, descriptors and root of every other process.
    "/proc",
)
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
# With the new /dev/pts and a session of its own, these lead only to the server's own terminals.
_TERMINALS = (mounts.TERMINALS, "/dev/ptmx", "/dev/tty")
_PRIVATE = ("/tmp", "/dev/shm")
# A socket's path has at most 107 bytes, of which Chromium needs 45 beneath TMPDIR.
_LONGEST_TMPDIR = 60


class FileLimit:
    """Make this as the server's user, in its working directory, and before any namespace.

    Then call `bind` in the new namespaces, and `enforce` when the capabilities are dropped.
    `provided` paths are readable if they exist, and so are the programs in `tool_folders`, which
    a server may run. `as_agent` is whether it has the agent's uid. `closed` and `read_only` are
    Paddock's own paths, which a folder that is listed above them does not open.
    """

    def __init__(
        self,
        argv: list[str],
        search_path: str,
        cwd: str,
        *,
        limits: list[dict[str, list[str]]],
        has_mounts: bool,
        home: str,
        workspace: str,
        provided: list[str],
        tool_folders: list[str] | None = None,
        project: str = "/",
        agent_home: str | None = None,
        as_agent: bool = False,
        memory_mib: int | None = None,
        under_baseline: bool = False,
        closed: tuple[str, ...] = (),
        read_only: tuple[str, ...] = (),
    ) -> None:
        if missing := landlock.why_unavailable():
            cause = f"a file limit needs {missing}"
            raise LaunchError("no_file_limit", cause, "lift_limit", "files")
        self.has_mounts = has_mounts
        self._memory_mib = memory_mib
        self._agent_home = agent_home
        self._home = os.path.realpath(home)
        self._temporary = f"{home}/{TEMPORARY}"
        self._absolute = [p for each in limits for p in each["read"] + each["write"] if p[0] == "/"]
        self._identity = None
        self._inodes: dict[str, tuple[int, int]] = {}
        self._rulesets = [landlock.Ruleset() for _ in limits]
        with _AsLaunchError():
            self._links, self._cwd = resolve_links(cwd)
            writable = self._list(limits, project, workspace if under_baseline else None)
            if agent_home and as_agent:
                self._identity = git.GitIdentity(agent_home, f"{home}/{furnishing.FOLDER}")
                provided = [*provided, *self._identity.ignored]
            unlisted = os.path.realpath(workspace)
            left_out = [unlisted, *map(os.path.realpath, () if has_mounts else closed)]
            system = [part for each in _SYSTEM for part in _without(each, left_out)]
            left_out.append(os.path.realpath(agent_home or "/"))
            provided = [*provided, *program.tools_in(tool_folders or [], left_out)]
            self._links += resolve_links(home)[0]
            self._provided: list[str] = []
            for place in (*system, *provided, *program.files_of(argv, search_path, writable)):
                links, real = resolve_links(place)
                # A link that the server can change must not decide what it reads at its next start.
                if not any(is_within(link, writable) for link in links):
                    self._provided.append(real)
                    self._links += links
            self._restrict(closed, NONE)
            self._restrict(read_only, READ)
            self._links += [link for layer in self._layers for link in layer.links]

    def shorten(self, temporary: str) -> str:
        """A name for the folder TMPDIR that leaves room for the path of a socket within it.

        It is a link in the shared /tmp as well as in the server's own, so that the agent finds a
        file that the server names. The link stays, for the next start.
        """
        if len(os.fsencode(temporary)) <= _LONGEST_TMPDIR or temporary != self._temporary:
            return temporary
        # Unlike that of a string, the hash of a number is the same in every process.
        link = f"/tmp/paddock-tmp-{hash(int.from_bytes(os.fsencode(temporary))):x}"
        try:
            if not os.path.islink(link):
                os.symlink(temporary, link)
            if os.lstat(link).st_uid != os.geteuid() or os.readlink(link) != temporary:
                return temporary
        except OSError:
            return temporary
        self._links.append(link)
        return link

    def bind(self) -> None:
        """Bind the limit to the files that are at its paths now."""
        with _AsLaunchError():
            listed = (real for layer in self._layers for real in layer.spellings.values())
            opened = {}
            for path in sorted({*listed, *self._provided, self._home}):
                if os.path.exists(path):
                    opened[path] = descriptor = mounts.open_exactly(path)
                    found = os.fstat(descriptor)
                    self._inodes[path] = found.st_dev, found.st_ino
                    self._grant(path, descriptor, is_socket=stat.S_ISSOCK(found.st_mode))
            own = [*_DEVICES, *(self._mount(opened) if self.has_mounts else ())]
            for descriptor in opened.values():
                os.close(descriptor)
            for path in filter(os.path.exists, own):
                self._grant_to_all(path, landlock.WRITE)
            # A browser's own sandbox writes /proc/self/uid_map. Root could write /proc/sys too.
            if os.geteuid() != 0:
                self._grant_to_all("/proc", landlock.OVERWRITE)

    def enforce(self) -> Inodes:
        """Returns the paths whose creation or replacement would put the limit out of date."""
        with _AsLaunchError():
            for rules in self._rulesets:
                rules.enforce()
            if self._agent_home:
                listed = [path for path in self._absolute if self._access(os.path.realpath(path))]
                homes = self._home, self._agent_home
                furnishing.furnish(*homes, listed, self._project, self._identity)
        return {
            path: self._inodes.get(real)
            for layer in self._layers
            for path, real in layer.spellings.items()
            if (self.has_mounts or real in layer.granted)
            and not self._access(real) == self._access(os.path.dirname(real)) == WRITE
        }

    def _list(
        self, limits: list[dict[str, list[str]]], folder: str, workspace: str | None
    ) -> list[str]:
        """Resolve the listed paths. Returns the folders that the server may be able to write.

        A baseline judges `folder` by its path, so it must not follow a link in its `workspace`.
        """
        write = [path for each in limits for path in each["write"]]
        writable = [self._home, *(os.path.realpath(path) for path in write if path[0] == "/")]
        links, real = resolve_links(folder)
        if workspace and any(is_within(link, [os.path.realpath(workspace)]) for link in links):
            cause = f"{PROJECT} would be {real}, through a link, which the baseline does not allow"
            raise LaunchError("bad_file_limit", cause)
        home = os.path.realpath(self._agent_home or "/")
        project = worktrees.up_to_checkout(real)
        # Git needs the whole checkout. But that must not open a HOME, or get around a baseline.
        above_workspace = workspace and os.path.dirname(os.path.realpath(workspace))
        if is_within(home, project) or (above_workspace and is_within(above_workspace, project)):
            project = [] if is_within(home, [real]) else [real]
        if project and any(path.startswith(PROJECT) for path in write):
            if any(is_within(link, writable) for link in links):
                cause = f"{PROJECT} would be {real}, through a link that the server can change"
                raise LaunchError("bad_file_limit", cause)
            writable.append(project[-1])
        self._project = project[-1] if project and PROJECT in write else None
        self._layers = [
            ListedPaths(
                **each,
                project=project,
                writable=writable,
                agent_home=self._agent_home,
                has_mounts=self.has_mounts,
            )
            for each in limits
        ]
        for layer in self._layers:
            layer.granted[self._home] = WRITE
        return writable

    def _restrict(self, own_paths: tuple[str, ...], most: int) -> None:
        """Leave at `most` this access to some of Paddock's own paths."""
        for path in own_paths:
            real = os.path.realpath(path)
            if most == NONE:
                self._provided = [each for each in self._provided if each != real]
            is_provided = self.has_mounts and is_within(real, self._provided)
            if max(self._access(real), READ if is_provided else NONE) <= most:
                continue
            if not self.has_mounts:
                raise LaunchError(
                    "bad_file_limit",
                    f"its file limit includes {path}, which is Paddock's own, and this machine "
                    "refuses the mount that would protect it",
                )
            for layer in self._layers:
                layer.restrict(path, most)

    def _access(self, path: str) -> int:
        return min(layer.access_to(path) for layer in self._layers)

    def _grants_writing(self, path: str) -> bool:
        """Whether Landlock, left to itself, would let the server write there."""
        return all(is_within(path, layer.written) for layer in self._layers)

    def _grant(self, path: str, descriptor: int, *, is_socket: bool) -> None:
        for layer, rules in zip(self._layers, self._rulesets, strict=True):
            if layer.granted.get(path) == WRITE:
                rules.allow(descriptor, landlock.WRITE | landlock.CONNECT * is_socket)
            elif path in layer.granted or path in self._provided:
                rules.allow(descriptor, landlock.READ)

    def _grant_to_all(self, path: str, rights: int) -> None:
        descriptor = os.open(path, os.O_PATH)
        for rules in self._rulesets:
            rules.allow(descriptor, rights)
        os.close(descriptor)

    def _mount(self, opened: dict[str, int]) -> list[str]:
        """Make the mounts, and return the paths that are now the server's own."""
        shared = [path for each in self._layers for path in each.granted if self._access(path)]
        private = map(os.path.realpath, filter(os.path.isdir, _PRIVATE))
        own = [folder for folder in private if folder not in shared]
        hidden = [path for layer in self._layers for path in layer.hidden]
        arranged = mounts.Mounts(own, self._memory_mib)
        # The access that each mount leaves. A private folder shows nothing until it is mounted.
        left = {"/": WRITE} | dict.fromkeys(own, NONE)
        pins = set(self._links)
        for path, source in opened.items():
            parent = os.path.dirname(path)
            if path in left or is_within(parent, hidden):
                continue
            above = next((left[each] for each in _ancestry(parent) if each in left), WRITE)
            access = max(self._access(path), READ if path in self._provided else NONE)
            if path in hidden:
                if above != NONE:
                    arranged.hide(path, source)
                    pins.add(path)
            elif access == NONE < above and self._layers[0].guarded.get(path) == NONE:
                arranged.screen(path, source)
                left[path] = NONE
                pins.add(path)
            elif access > above or (access == READ < above and self._grants_writing(path)):
                arranged.show(path, source, writable=access == WRITE)
                left[path] = access
                pins.add(path)
        # A mount moves along with its parent, which would let a new parent take the place.
        for path in {step for each in pins for step in _ancestry(each)}:
            if path in hidden or self._grants_writing(os.path.dirname(path)):
                arranged.pin(path)
        # What the server made at a missing path in a private folder would be lost when it stops.
        missing = [path for path in shared if path not in opened and self._access(path) == WRITE]
        for path in (path for path in missing if os.path.dirname(path) in own):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        links = {link: os.readlink(link) for link in self._links}
        arranged.apply(links, [self._cwd, *map(os.path.dirname, missing)])
        # The working directory still refers to what the mounts have covered.
        os.chdir(self._cwd)
        return [*own, *_TERMINALS]


class _AsLaunchError:
    """Reports an OSError in the block. The `contextlib` module would take too long to import."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):
            about = f"{error.filename}: " if error.filename else ""
            cause = f"cannot apply its file limit: {about}{error.strerror}"
            raise LaunchError("bad_file_limit", cause) from None


def _ancestry(path: str) -> list[str]:
    """The path and the folders above it, except for the root."""
    return [path, *_ancestry(path.rpartition("/")[0])] if path.strip("/") else []


def _without(folder: str, excluded: list[str]) -> list[str]:
    """Paths that cover `folder` except for `excluded`, such as a workspace in /usr/src/app."""
    if not any(each.startswith(f"{folder}/") for each in excluded):
        return [folder]
    entries = (each.path for each in os.scandir(folder) if not each.is_symlink())
    return [part for each in entries if each not in excluded for part in _without(each, excluded)]
