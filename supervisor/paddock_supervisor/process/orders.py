"""What the daemon tells keeper/launch.py about where a command works and what it may touch."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from paddock_protocol.confinement import FileLimits
from paddock_supervisor.state.records import ServerRecord

from .account import Account
from .variables import CERTIFICATES


def place(record: ServerRecord, account: Account, workdir: str) -> dict[str, Any]:
    """The working directory, and the words that would have meant a file in the workspace.

    npx, Python, uv and git all take code or settings from the working directory, so a server with
    a key does not start where the agent writes.
    """
    if record.settings.cwd or account.run_as != "private":
        return {"cwd": os.path.join(workdir, record.settings.cwd or "").rstrip("/") or "/"}
    words = _relative_paths(record.spec.command or "", record.spec.args or ())
    return {"cwd": account.home, "relative": {word: os.path.join(workdir, word) for word in words}}


def file_limits(
    limits: FileLimits, account: Account, variables: Mapping[str, str], readable: Sequence[str]
) -> dict[str, Any]:
    """The arguments for `confine` of keeper/files.py."""
    named = [variables.get(name, "") for name in (*CERTIFICATES, "UV_FIND_LINKS", "PIP_FIND_LINKS")]
    return {
        "read": limits.read,
        "write": limits.write,
        "home": account.home,
        "provided": [*readable, *filter(os.path.isabs, named)],
    }


def _relative_paths(command: str, args: Sequence[str]) -> Iterator[str]:
    words = [command] if "/" in command else []
    for before, word in pairwise((command, *args)):
        # After -m comes a module, and a folder of its name is just what must not be used.
        if before != "-m":
            words.append(word.partition("=")[2] if word.startswith("-") else word)
    return (word for word in words if word and not os.path.isabs(word))
