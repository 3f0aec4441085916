"""Checks that a path lies under one of a rule's folders, and matches nothing in its `except`.

Servers read a path in two ways. The kernel follows a link and then goes up for `..`; Node and Go
take out each `..` first. A path must lie under the folders by both readings. `os.path.realpath`
is not used, since it silently skips a folder that it has no permission to enter.
"""

import errno
import glob
import os
import re
import stat
import unicodedata
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Final, NamedTuple

import trio

from paddock_supervisor.pipeline.rules.arguments import (
    CHECK_SECONDS,
    ArgumentViolation,
    CannotCheck,
    PathsToCheck,
)
from paddock_supervisor.pipeline.rules.cached_lookup import is_surely_without_links
from paddock_supervisor.pipeline.rules.path_globs import compile_globs
from paddock_supervisor.pipeline.waiting import Wait

_BATCH_SECONDS: Final = 0.5
_THREADS: Final = 4
_MOST_LINKS: Final = 40
_REMEMBERED: Final = 256
_MOST_AT_ONCE: Final = 16
# A path that every server reads in the same way: it has no empty name, `.` or `..`, and nothing
# that `_readings` would tidy or refuse. Nor does it lead through /proc.
_PLAIN_PATH: Final = re.compile(r"(?!/proc\b)(?:/\.?[\w@+-][\w@+. -]*+)++(?<! )", re.ASCII)
_LITERAL_START: Final = re.compile(r"(?:/[^/*?\[]+(?=/|\Z))+")


def surely_pass(checks: list[PathsToCheck]) -> bool:
    """Whether the paths pass as they are written, and have no links. This never blocks."""
    for check in checks:
        if len(check.paths) > _MOST_AT_ONCE:
            return False
        roots, pattern, others = _as_written(check.folders, check.excepted)
        for path in check.paths:
            if not (_PLAIN_PATH.fullmatch(path) and (inner := f"{path}/").startswith(roots)):
                return False
            if (pattern and pattern.match(inner)) or not is_surely_without_links(path):
                return False
        if others and not all(map(is_surely_without_links, others)):
            return False
    return True


@lru_cache(maxsize=_REMEMBERED)
def _as_written(
    folders: tuple[str, ...], globs: tuple[str, ...]
) -> tuple[tuple[str, ...], re.Pattern[str] | None, list[str]]:
    """Returns the folders as prefixes, the globs' pattern, and the rule's own paths to look up.

    Those are the paths that globs begin with, and the folders, since `PathResolver` refuses a call
    if it cannot resolve any one of them. A single folder is looked up as a part of the call's path.
    """
    others = [start[0] for start in map(_LITERAL_START.match, globs) if start]
    roots = tuple(f"{folder.rstrip('/')}/" for folder in folders)
    if len(folders) > 1:
        others += folders
        if not all(_PLAIN_PATH.fullmatch(root[:-1]) for root in roots):
            roots = ()  # No path begins with one of these, so each is left to `PathResolver`.
    return roots, compile_globs(globs) if globs else None, others


class PathChecks:
    """Runs the checks of one server in threads, so a filesystem that hangs delays only its calls.

    A thread for each call would cost more than the call itself, so one thread takes the paths of
    all calls that wait. A batch can only let a call pass. A call that it does not pass, or does
    not reach in time, is then checked alone. So a path that hangs delays the other calls of its
    batch for a moment, but never has them refused.
    """

    def __init__(self) -> None:
        self._waiting: list[tuple[list[PathsToCheck], Callable[[], None]]] = []
        self._next_batch = Wait(self._run_batch)
        self._turn = trio.Lock()
        self._batch_thread = trio.CapacityLimiter(1)
        self._threads = trio.CapacityLimiter(_THREADS)

    def check_in_batch(self, paths: list[PathsToCheck], on_inside: Callable[[], None]) -> Wait:
        """Calls `on_inside` before the wait ends, if all of the paths are inside."""
        self._waiting.append((paths, on_inside))
        return self._next_batch

    async def check_alone(self, paths: list[PathsToCheck]) -> list[ArgumentViolation]:
        """Raises `CannotCheck` or `trio.TooSlowError`."""
        with trio.fail_after(CHECK_SECONDS):
            return await trio.to_thread.run_sync(
                PathResolver().violations_in, paths, abandon_on_cancel=True, limiter=self._threads
            )

    async def _run_batch(self) -> None:
        async with self._turn:
            batch, self._waiting, self._next_batch = self._waiting, [], Wait(self._run_batch)
            inside: list[Callable[[], None]] = []

            def resolve() -> None:
                resolver = PathResolver()
                for paths, on_inside in batch:
                    with suppress(CannotCheck):
                        if not (timeout.cancelled_caught or resolver.violations_in(paths)):
                            inside.append(on_inside)

            if self._batch_thread.available_tokens:  # If not, an earlier batch still hangs.
                # Whatever fails here fails again, and is reported, when its call is checked alone.
                with trio.move_on_after(_BATCH_SECONDS) as timeout, suppress(Exception):
                    await trio.to_thread.run_sync(
                        resolve, abandon_on_cancel=True, limiter=self._batch_thread
                    )
            for on_inside in list(inside):
                on_inside()


class _Resolved(NamedTuple):
    """`place` has no links or `..`, and is "" for the root.

    `aliases` are the other names that the path had on the way there, one for each link.
    """

    place: str
    aliases: tuple[str, ...]


class PathResolver:
    """Blocks. It caches what it finds, so it must not be used for calls that arrive later."""

    def __init__(self) -> None:
        self._links: dict[tuple[str, str], bool] = {}
        self._folders: dict[str, _Resolved] = {}
        self._roots: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._patterns: dict[tuple[str, ...], re.Pattern[str]] = {}

    def violations_in(self, checks: Iterable[PathsToCheck]) -> list[ArgumentViolation]:
        """Raises `CannotCheck`."""
        violations = []
        for check in checks:
            try:
                if problem := self._problem_in(check):
                    violations.append(
                        ArgumentViolation(check.rule, f"argument `{check.name}` {problem}")
                    )
            except (OSError, ValueError) as error:
                why = error.strerror if isinstance(error, OSError) else error
                raise CannotCheck(
                    f"argument `{check.name}` cannot be judged by rule {check.rule}: {why}"
                ) from None
        return violations

    def _problem_in(self, check: PathsToCheck) -> str | None:
        roots = self._roots.get(check.folders) or self._resolve_roots(check.folders)
        pattern = self._pattern_of(check.excepted) if check.excepted else None
        is_outside = is_excepted = False
        # No shortcut: one path that cannot be judged refuses the call, whatever the others are.
        for path in check.paths:
            if _PLAIN_PATH.fullmatch(path):
                folder, _, name = path.rpartition("/")
                place, aliases = self._folders.get(folder) or self._resolve_folder(folder)
                # This is the usual case, in which the path is its own resolution.
                if not aliases and not _is_link(place, name):
                    is_outside |= not (path := f"{path}/").startswith(roots)
                    is_excepted |= bool(pattern and pattern.match(path))
                    continue
            for reading in _readings(path):
                if not reading.startswith("/"):
                    is_outside = True
                    continue
                place, aliases = self._resolve(reading)
                is_outside |= not f"{place}/".startswith(roots)
                if pattern:
                    names = map(_for_globs, (reading, *aliases, place))
                    is_excepted |= any(map(pattern.match, names))
        if is_outside:
            return f"must be an absolute path under {' or '.join(check.folders):.1000}"
        if is_excepted:
            return f"must not be, or lie under, {' or '.join(check.excepted):.1000}"
        return None

    def _resolve_roots(self, folders: tuple[str, ...]) -> tuple[str, ...]:
        roots = tuple(f"{self._resolve(folder, is_root=True).place}/" for folder in folders)
        return self._roots.setdefault(folders, roots)

    def _resolve_folder(self, folder: str) -> _Resolved:
        return self._folders.setdefault(folder, self._resolve(folder))

    def _pattern_of(self, globs: tuple[str, ...]) -> re.Pattern[str]:
        """A glob that begins with a path through a link also counts where that link leads."""
        if globs not in self._patterns:
            further = []
            for start in filter(None, map(_LITERAL_START.match, globs)):
                with suppress(OSError, ValueError):  # Then no path can be resolved through it.
                    place = glob.escape(self._resolve(start[0]).place)
                    further.append(place + start.string[start.end() :] or "/")
            self._patterns[globs] = compile_globs(tuple(dict.fromkeys((*globs, *further))))
        return self._patterns[globs]

    def _resolve(self, path: str, *, is_root: bool = False) -> _Resolved:
        """Names that do not exist are kept."""
        done, ahead, aliases = "", path.split("/")[::-1], []
        while ahead:
            name = ahead.pop()
            if name == "..":
                done = done.rpartition("/")[0]
            elif name not in ("", "."):
                place = f"{done}/{name}"
                if not self._is_link(done, name):
                    done = place
                    continue
                aliases.append("/".join([place, *ahead[::-1]]))
                if len(aliases) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                if is_root and _is_untrusted_link(place):
                    raise ValueError(f"the rule's folder is behind {place}, another user's link")
                target = os.readlink(place)
                done = "" if target.startswith("/") else done
                ahead += target.split("/")[::-1]
        return _Resolved(done, tuple(aliases))

    def _is_link(self, folder: str, name: str) -> bool:
        if (is_link := self._links.get((folder, name))) is None:
            is_link = _is_link(folder, name)
            if len(self._links) < _REMEMBERED:
                self._links[folder, name] = is_link
        return is_link


def _for_globs(path: str) -> str:
    names = (name for name in path.split("/") if name not in ("", "."))
    return unicodedata.normalize("NFC", "/".join(["", *names, ""]))


def _readings(path: str) -> set[str]:
    if "\0" in path or path != path.encode(errors="replace").decode():
        raise ValueError("it has a character that no file's name can have")
    # Some servers also trim a path, take quotes off it, or take a backslash for a slash.
    tidied = path.rstrip().rstrip("\"'\ufeff").rstrip().replace("\\", "/")
    readings = {path, tidied}
    return readings | set(map(os.path.normpath, readings)) if ".." in path else readings


def _is_link(folder: str, name: str) -> bool:
    if not folder and name == "proc":
        raise ValueError("it leads through /proc, which differs for each process")
    try:
        return stat.S_ISLNK(os.lstat(f"{folder}/{name}").st_mode)
    except FileNotFoundError:
        if not name.isascii() and os.path.isdir(f"{folder}/"):
            _refuse_unicode_variant(f"{folder}/", name)
        return False


def _refuse_unicode_variant(folder: str, name: str) -> None:
    """A server may take a missing name for one that differs only in how its accents are encoded."""
    composed = unicodedata.normalize("NFC", name)
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink() and unicodedata.normalize("NFC", entry.name) == composed:
                raise ValueError("a link has the same name in another Unicode form")


def _is_untrusted_link(link: str) -> bool:
    """A user who can replace a rule's folder with a link could point the rule anywhere."""
    trusted, parent = (0, os.geteuid()), os.stat(os.path.dirname(link))
    if parent.st_uid not in trusted or os.lstat(link).st_uid not in trusted:
        return True
    return bool(parent.st_mode & 0o022 and not parent.st_mode & stat.S_ISVTX)
