"""Recognizes a command that only asks another program to run the server, as `docker run` does.

A limit binds a process and its descendants. The server behind such a command is neither.
"""

import re
from collections.abc import Sequence
from posixpath import basename
from typing import Final

_ENGINES: Final = re.compile(
    r"(docker|podman)(-compose|-mcp|-remote)?|nerdctl|finch|ctr|crictl|kubectl|oc|lxc|incus|"
    r"systemd-run|machinectl|flatpak-spawn|ssh"
)
_RUNS_ITS_ARGUMENTS: Final = re.compile(r"env|exec|sudo|doas|nice|nohup|setsid|stdbuf|timeout")
_SHELLS: Final = re.compile(r"(ba|da|z)?sh")
# An option, an assignment or a duration, which come between such a program and what it runs.
_BEFORE_A_PROGRAM: Final = re.compile(r"-.*|\w+=.*|[0-9.]+[smhd]?", re.DOTALL)


def engine_of(command: str | None, args: Sequence[str] | None) -> str | None:
    """The engine's name, also if it is behind `sudo`, `env` or a shell's `-c`."""
    words = [command or "", *(args or ())]
    for index, word in enumerate(words):
        if index and _BEFORE_A_PROGRAM.fullmatch(word):
            continue
        if _ENGINES.fullmatch(name := basename(word)):
            return name
        if _SHELLS.fullmatch(name):
            return _engine_in_script(words[index + 1 :])
        if not (_RUNS_ITS_ARGUMENTS.fullmatch(name) or (index and words[index - 1] == "-u")):
            break
    return None


def _engine_in_script(args: Sequence[str]) -> str | None:
    """The server is what a script runs last. Earlier commands may only prepare for it."""
    script = next((word for word in args if not word.startswith("-")), "")
    last = re.split(r"&&|[;|\n]", script.replace("\\\n", " ").strip("; \n"))[-1]
    return engine_of("env", [word.strip("'\"") for word in last.split()]) if last else None
