"""Where a command starts."""

import os
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from paddock_supervisor.state.records import ServerRecord

from .account import Account


def place_of(record: ServerRecord, account: Account, workdir: str) -> dict[str, Any]:
    """For keeper/launch.py: the working directory, and words that may mean a file in `workdir`.

    npx, Python, uv and git all take code or settings from the working directory, so a server with
    a key does not start where the agent writes.
    """
    if record.settings.cwd or account.run_as != "private":
        return {"cwd": os.path.join(workdir, record.settings.cwd or "").rstrip("/") or "/"}
    words = _relative_paths(record.spec.command or "", record.spec.args or ())
    return {"cwd": account.home, "relative": {word: os.path.join(workdir, word) for word in words}}


def _relative_paths(command: str, args: Sequence[str]) -> Iterator[str]:
    words = [command] if "/" in command else []
    for before, word in pairwise((command, *args)):
        # After -m comes a module, and a folder of its name is just what must not be used.
        if before != "-m":
            words.append(word.partition("=")[2] if word.startswith("-") else word)
    return (word for word in words if word and not os.path.isabs(word))
