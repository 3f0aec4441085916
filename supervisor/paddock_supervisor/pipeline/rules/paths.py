"""Whether a path lies under one of some folders. All of this blocks.

Servers read a path in two ways. The kernel follows a link and then goes up for `..`; Node and Go
take out each `..` first. A path must lie under the folders by both readings. `os.path.realpath`
will not do for either, since it leaves alone what it may not look at.
"""

import errno
import os
import stat
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Final

from paddock_supervisor.pipeline.rules.arguments import Breach, CannotJudge, PathsToCheck

_MOST_LINKS: Final = 40
_REMEMBERED: Final = 256


class Lookups:
    """It remembers what it has seen, so it serves only calls that came before its first look."""

    def __init__(self) -> None:
        self._is_link = lru_cache(maxsize=_REMEMBERED)(_is_link)
        self._roots: dict[str, str] = {}

    def breaches_in(self, checks: Iterable[PathsToCheck]) -> list[Breach]:
        """Raises `CannotJudge`."""
        breaches = []
        for check in checks:
            try:
                if not self._all_inside(check.paths, check.folders):
                    under = f"an absolute path under {' or '.join(check.folders):.1000}"
                    breaches.append(Breach(check.rule, f"argument `{check.name}` must be {under}"))
            except (OSError, ValueError) as error:
                why = error.strerror if isinstance(error, OSError) else error
                raise CannotJudge(
                    f"argument `{check.name}` cannot be judged by rule {check.rule}: {why}"
                ) from None
        return breaches

    def _all_inside(self, paths: list[str], folders: list[str]) -> bool:
        roots = tuple(map(self._root, folders))
        # No shortcut: one path that cannot be judged refuses the call, whatever the others are.
        inside = [
            reading.startswith("/") and (self._resolved(reading) + "/").startswith(roots)
            for path in paths
            for reading in _readings(path)
        ]
        return all(inside)

    def _root(self, folder: str) -> str:
        if folder not in self._roots:
            self._roots[folder] = self._resolved(folder, is_root=True) + "/"
        return self._roots[folder]

    def _resolved(self, path: str, *, is_root: bool = False) -> str:
        """With no link or `..` left, and "" for the root. What is missing is taken as it is."""
        done, ahead, links = "", path.split("/")[::-1], 0
        while ahead:
            name = ahead.pop()
            if name == "..":
                done = done.rpartition("/")[0]
            elif name not in ("", "."):
                place = f"{done}/{name}"
                if place == "/proc":
                    raise ValueError("it leads through /proc, which differs for each process")
                if not self._is_link(done, name):
                    done = place
                    continue
                if (links := links + 1) > _MOST_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                if is_root and _could_be_planted(place):
                    raise ValueError(
                        f"the rule's folder leads through {place}, a link of another user"
                    )
                target = os.readlink(place)
                done = "" if target.startswith("/") else done
                ahead += target.split("/")[::-1]
        return done


def _readings(path: str) -> set[str]:
    if "\0" in path or path != path.encode(errors="replace").decode():
        raise ValueError("it has a character that no file's name can have")
    # Some servers also trim a path, take quotes off it, or take a backslash for a slash.
    tidied = path.rstrip().rstrip("\"'\ufeff").rstrip().replace("\\", "/")
    return {path, os.path.normpath(path), tidied, os.path.normpath(tidied)}


def _is_link(folder: str, name: str) -> bool:
    try:
        return stat.S_ISLNK(os.lstat(f"{folder}/{name}").st_mode)
    except FileNotFoundError:
        if not name.isascii() and os.path.isdir(f"{folder}/"):
            _refuse_twin(f"{folder}/", name)
        return False


def _refuse_twin(folder: str, name: str) -> None:
    """A server may take a missing name for one that differs only in how its accents are encoded."""
    composed = unicodedata.normalize("NFC", name)
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink() and unicodedata.normalize("NFC", entry.name) == composed:
                raise ValueError("a link has the same name in another Unicode form")


def _could_be_planted(link: str) -> bool:
    """Whoever can put a link in the place of a rule's folder could move the rule anywhere."""
    trusted, parent = (0, os.geteuid()), os.stat(os.path.dirname(link))
    if parent.st_uid not in trusted or os.lstat(link).st_uid not in trusted:
        return True
    return bool(parent.st_mode & 0o022 and not parent.st_mode & stat.S_ISVTX)
