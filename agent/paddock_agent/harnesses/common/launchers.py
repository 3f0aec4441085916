"""The commands through which a harness reaches Paddock, and how to recognize them in a file."""

from pathlib import PurePath
from typing import Final, NamedTuple

from paddock_agent import runtime

BRIDGE: Final = "paddock-connect"
TOOL_SETS: Final = "paddock-mcp"


class LaunchCommand(NamedTuple):
    """The name of an entry in a harness's file, and the command that it runs."""

    name: str
    argv: list[str]


def bridge_command(server: str, runtime_dir: str, *, text: bool) -> LaunchCommand:
    """All that it needs is in its arguments, since Codex passes on almost no environment."""
    argv = [runtime.program_path(BRIDGE), server, "--runtime-dir", runtime_dir]
    return LaunchCommand(server, argv + ["--text"] * text)


def tool_set_command(tool_set: str, runtime_dir: str) -> LaunchCommand:
    """It always has `--text`: Claude Code and opencode show the model only a failure's text."""
    argv = [runtime.program_path(TOOL_SETS), "--set", tool_set, "--runtime-dir", runtime_dir]
    return LaunchCommand(_set_entry(tool_set), [*argv, "--text"])


def argv_of(entry: object) -> list[str]:
    """The command of an entry in any harness's spelling; empty if it has none."""
    match entry:
        case {"command": [*words]}:
            return [str(word) for word in words]
        case {"command": str(command), "args": [*words]}:
            return [command, *map(str, words)]
        case {"command": str(command)}:
            return [command]
    return []


def runs_paddock(entry: object) -> bool:
    return any(PurePath(word).name in (BRIDGE, TOOL_SETS) for word in argv_of(entry))


def registered_dir(name: str, entry: object) -> str | None:
    """The runtime directory of an entry that has the form of ours; None for any other entry."""
    match argv_of(entry):
        case [program, "--set", tool_set, "--runtime-dir", directory, *_]:
            ours = PurePath(program).name == TOOL_SETS and name == _set_entry(tool_set)
        case [program, server, "--runtime-dir", directory, *_]:
            ours = PurePath(program).name == BRIDGE and name == server
        case _:
            return None
    return directory if ours else None


def _set_entry(tool_set: str) -> str:
    return f"paddock-{tool_set}"
