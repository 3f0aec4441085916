"""The globs of a rule's `except`, as regular expressions.

The agent chooses the paths, and a match holds the interpreter's lock. So each wildcard takes the
first place that fits and never gives it up, which keeps the time of a match near the path's length.
"""

import fnmatch
import re
import unicodedata
from functools import lru_cache
from typing import Final

from paddock_protocol.rules import CHARACTER_CLASS

_TOKEN: Final = re.compile(f"{CHARACTER_CLASS.pattern}|.", re.DOTALL)


@lru_cache(maxsize=256)
def compile_globs(globs: tuple[str, ...]) -> re.Pattern[str]:
    """Matches the start of a path that matches a glob, or lies under one that does.

    The path must be absolute, in the form NFC, and end with a slash. Case is ignored, since a
    folder that is mounted from macOS or Windows ignores it too.
    """
    patterns = (_translate(unicodedata.normalize("NFC", glob)) for glob in globs)
    return re.compile("|".join(patterns), re.DOTALL | re.IGNORECASE)


def _translate(glob: str) -> str:
    # These are the runs of names that the `**` separate. A relative glob begins in any folder.
    runs = ["/"] if glob.startswith("/") else ["/", ""]
    for name in filter(None, glob.split("/")):
        if name == "**":
            runs.append("")
        else:
            runs[-1] += _translate_name(name)
    return runs[0] + "".join(f"(?>(?:[^/]*+/)*?{run})" for run in runs[1:])


def _translate_name(name: str) -> str:
    pieces = [""]
    for token in _TOKEN.findall(name):
        if token == "*":
            pieces.append("")
        elif token == "?" or len(token) > 1:
            pieces[-1] += "(?!/)" + fnmatch.translate(token)[:-2]  # Without the end's anchor.
        else:
            pieces[-1] += re.escape(token)
    pieces[-1] += "/"
    return pieces[0] + "".join(f"(?>[^/]*?{piece})" for piece in pieces[1:])
