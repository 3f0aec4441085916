"""Recognizes a failure that a server's file limit may have caused, and says how to widen the limit.

Landlock tells an unprivileged daemon nothing about what it denies, so this goes by the server's
own words. The remark states the limit, and does not claim that the limit was at fault.
"""

import os
import re
import stat
from typing import Final

from paddock_protocol.confinement import PROJECT, Confinement, FileLimits, describe, lies_in
from paddock_protocol.errors import Refusal
from paddock_protocol.remedies import Remedy, with_remark

# How C, Node, Go and SQLite say it. A database's "permission denied for table" is something else.
_DENIED: Final = re.compile(r"Permission denied|: permission denied(?! for)|EACCES|unable to open")
_NOT_WRITTEN: Final = re.compile(r"[Rr]ead-only file system|readonly database|resource busy")
_NOT_FOUND: Final = re.compile(r"[Nn]o such file|does not exist|doesn't exist|not found")
_NOT_IMPORTED: Final = re.compile(r"No module named|Cannot find module")
_PATH: Final = re.compile(r"""(?<![\w/:.])/[\w.][^\s'"`:,;()\\]{0,1000}""")
# This is how process/homes.py names the HOME of a server that shares its uid.
_IN_OWN_HOME: Final = re.compile(r".*/[0-9a-f]{16}-[0-9]+/home/(?!\.tmp/)(.+)")
_SEARCHED_BYTES: Final = 4096


class FileDenials:
    def __init__(self, server: str, limits: FileLimits) -> None:
        self._server = server
        self._limits = limits

    def cause_of(self, failure: bytes, moment: float) -> tuple[str, Remedy] | None:
        """The remark for a failed call, if its words are those of a file that was refused."""
        remedy = self._remedy(failure[:_SEARCHED_BYTES].decode(errors="replace"))
        return (self._remark(), remedy) if remedy else None

    def explain(self, failure: Refusal) -> Refusal:
        """Add the limit to the failure of a whole process, if a file may be what it lacked."""
        if failure.remedy:
            return failure
        words = failure.cause[-_SEARCHED_BYTES:]
        remedy = self._remedy(words)
        if not (remedy or _NOT_FOUND.search(words) or _NOT_IMPORTED.search(words)):
            return failure
        return type(failure)(with_remark(failure.cause, self._remark()), remedy)

    def _remedy(self, words: str) -> Remedy | None:
        for line in words.replace("\\n", "\n").splitlines():
            paths = [path.rstrip(".") for path in _PATH.findall(line)]
            if _NOT_WRITTEN.search(line) or _DENIED.search(line):
                named = " ".join(paths) or line
                if hidden := [each for each in self._limits.hide if _mentions(named, each)]:
                    return Remedy("unhide", self._server, (hidden[0],))
            if _NOT_WRITTEN.search(line):
                # The program's name, or the source of a rename, comes before the refused path.
                return Remedy("allow_writing", self._server, ("PATH", *paths)[-1:])
            if _DENIED.search(line):
                for remedy in filter(None, map(self._widening, paths or ["PATH"])):
                    return remedy
            if _NOT_FOUND.search(line):
                for path in filter(None, map(_outside_its_view, paths)):
                    return Remedy("allow_reading", self._server, (path,))
        return None

    def _widening(self, path: str) -> Remedy | None:
        """None if the limit allows the path already, so that its owner and mode are at fault."""
        limits, path = self._limits, os.path.normpath(path)
        listed = [each for each in (*limits.write, *limits.read) if lies_in(path, each)]
        if not listed:
            return Remedy("allow_reading", self._server, (path,))
        if max(listed, key=len) in limits.write or _is_closed_to_others(path):
            return None
        return Remedy("allow_writing", self._server, (path,))

    def _remark(self) -> str:
        listed = describe(Confinement(files=self._limits))["files"]
        if PROJECT in listed:
            listed += f" ({PROJECT} is its working folder or checkout, unless that is a HOME, "
            listed += "and git's hooks and settings and the harnesses' files are read-only in it)"
        return f"Paddock limits the files of server {self._server}, beyond the system's: {listed}"


def _mentions(text: str, entry: str) -> bool:
    """Whether the text has this listed path or one within it. Any folder counts as the project."""
    path = entry.removeprefix(f"{PROJECT}/").rstrip("/")
    return bool(re.search(rf"(?<![\w.-]){re.escape(path)}(?!\.?[\w-])", text))


def _is_closed_to_others(path: str) -> bool:
    try:
        return not os.stat(path).st_mode & (stat.S_IRGRP | stat.S_IROTH)
    except (OSError, ValueError):
        return False


def _outside_its_view(path: str) -> str | None:
    """The file that a server would have found, if it did not have a HOME and a /tmp of its own."""
    if in_home := _IN_OWN_HOME.fullmatch(path):
        return f"~/{in_home[1]}"
    return path if path.startswith("/tmp/") and os.path.lexists(path) else None
