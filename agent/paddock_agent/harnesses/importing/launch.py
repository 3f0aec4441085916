"""Where a command starts, so that its relative paths mean what they meant to the harness.

A harness starts every server in the project. But `npx`, `python -m` and the like prefer code in
the current folder, and the agent writes the project. So a server that has credentials starts in a
HOME of its own, with its paths made absolute. One without follows the project. Where the daemon
cannot let it, it starts in this project if it needs to.
"""

import os
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path, PurePath
from typing import Final, NamedTuple

_EXPLICIT: Final = re.compile(r"\.\.?(/.*)?", re.DOTALL)
_PLAUSIBLE: Final = re.compile(r"(?![/~-])[^:@$\n\x00]+")
_SCRIPT: Final = re.compile(r"\S*/\S+\.([cm]?[jt]s|py|sh|rb|php|jar|dll)")
_PROJECT_VARIABLE: Final = re.compile(
    r"(--?[\w-]+=)?\$?\{?(?:env:)?(?:PWD|workspaceFolder|CLAUDE_PROJECT_DIR)(?::-\.)?\}?(/[^:$]*)?"
)
_OPTION: Final = re.compile(r"--?[\w-]+=")
# With `run` and the like, these look for the project's manifest in the current folder.
_PROJECT_TOOLS: Final = frozenset(
    {"npm", "pnpm", "yarn", "bun", "deno", "uv", "poetry", "pipenv", "cargo", "dotnet", "bundle"}
)
_PROJECT_VERBS: Final = frozenset({"run", "start", "task", "exec"})
_FOLDER_OPTIONS: Final = ("--directory", "--project", "--prefix", "--cwd", "--dir", "--manifest")


class ProcessSpec(NamedTuple):
    argv: list[str]
    env: dict[str, str]
    cwd: str | None


def resolve_paths(
    start: ProcessSpec, project: Path, has_material: bool, notes: list[str]
) -> ProcessSpec:
    """Return the command with a `cwd`, or with absolute paths so that it needs none."""
    if start.cwd:
        if has_material:
            notes.append(
                f"it starts in {start.cwd}, as `cwd` says: anyone who can write there can plant "
                "code, such as a package in node_modules, that runs with its secrets"
            )
        return start
    env = {name: _absolute(value, project) for name, value in start.env.items()}
    absolute = ProcessSpec(with_absolute_paths(start.argv, project), env, None)
    if not has_material:
        if not needs_the_folder(start, project):
            return start
        notes.append(f"it has a relative path, so it starts in {project}")
        return start._replace(cwd=str(project))
    if absolute != start:
        notes.append(
            f"its relative paths now start with {project}; anyone who can change a program "
            "there gets its secrets"
        )
    notes += [
        f"it starts in a HOME of its own, so `{word}` finds nothing of {project}; "
        "if it should, write the whole path"
        for word in _may_need_the_folder(absolute.argv, project)
    ]
    return absolute


def needs_the_folder(start: ProcessSpec, project: Path) -> bool:
    """Whether the command, or one of its variables, has a path that is relative to the project."""
    return (
        with_absolute_paths(start.argv, project) != start.argv
        or any(_absolute(value, project) != value for value in start.env.values())
        or bool(_may_need_the_folder(start.argv, project))
    )


def with_relative_project(
    written: Sequence[str], filled: Sequence[str], project: Path
) -> list[str]:
    """Put `.` where a variable stood for the project, which is another folder in each worktree."""
    argv = list(filled)
    for at, word in enumerate(written):
        if found := _PROJECT_VARIABLE.fullmatch(word):
            option, rest = found.groups("")
            if argv[at] == f"{option}{project}{rest}":
                argv[at] = f"{option}.{rest}"
    return argv


def with_absolute_paths(argv: Sequence[str], project: Path) -> list[str]:
    command, *args = argv
    # A command without a slash is looked up on PATH, never in the folder.
    is_path = "/" in command and not command.startswith("~")
    return [
        str(project / command) if is_path else command,
        *(_absolute(word, project) for word in args),
    ]


def _may_need_the_folder(argv: Sequence[str], project: Path) -> list[str]:
    """The arguments that may or may not name something in the project, such as `build`."""
    command, *args = argv
    words = [word for word in args if _PLAUSIBLE.fullmatch(word) and _exists(project, word)]
    for option, module in pairwise(args):
        top = module.partition(".")[0]
        if option == "-m" and top and (_exists(project, top) or _exists(project, f"{top}.py")):
            words.append(module)
    if PurePath(command).name in _PROJECT_TOOLS and not any(
        word.startswith(_FOLDER_OPTIONS) for word in args
    ):
        words += [f"{command} {word}" for word in args if word in _PROJECT_VERBS][:1]
    return list(dict.fromkeys(words))


def _absolute(word: str, project: Path) -> str:
    option = found[0] if (found := _OPTION.match(word)) else ""
    value = word.removeprefix(option)
    return option + str(project / value) if _is_relative_path(value, project) else word


def _is_relative_path(word: str, project: Path) -> bool:
    """A bare word does not count, even if the project has such a folder: it may be a package."""
    if _EXPLICIT.fullmatch(word):
        return True
    if not _PLAUSIBLE.fullmatch(word):
        return False
    if "/" in word:
        return bool(_SCRIPT.fullmatch(word)) or _exists(project, word)
    return "." in word and os.path.isfile(project / word)


def _exists(project: Path, word: str) -> bool:
    return os.path.exists(project / word)
