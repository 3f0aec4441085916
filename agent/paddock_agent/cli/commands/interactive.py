"""`shell` and `completion`: for a person at a terminal."""

import shlex
import sys
from collections.abc import Iterator
from typing import Final

import click
from click.shell_completion import get_completion_class

from paddock_agent.cli.support import output, stdin
from paddock_agent.cli.support.invocation import Invocation, command

_BAD_USAGE: Final = 2


@command("shell", examples=["paddock shell", r"printf 'status\nlogs git\n' | paddock shell"])
def shell(cli: Invocation) -> int:
    """Take the same commands at a prompt, with completion and history.

    `help [COMMAND]` explains, and `exit` or Ctrl-D leaves. Piped input is run a line at a time,
    past failures too; the exit status is then that of the last command that failed.

    The history is kept in paddock/history under XDG_STATE_HOME, for you alone, and leaves out lines
    that may hold a secret. Completing a tool's name may start its server.
    """
    root = click.get_current_context().find_root().command
    shared = ["--runtime-dir", cli.runtime_dir, *(["--json"] if cli.as_json else [])]
    interactive = sys.stdin.isatty()
    lines: Iterator[str]
    if interactive:
        # prompt_toolkit is slow to load, and piped input does not need it.
        from paddock_agent.cli.support.prompt import typed_lines

        output.note("Tab completes, `help` lists the commands, Ctrl-D leaves.")
        lines = typed_lines(root, shared)
    else:
        lines = iter(stdin.read_line, None)
    status = 0
    for line in map(str.strip, lines):
        if line in ("exit", "quit"):
            break
        if line and not line.startswith("#"):
            status = _execute(root, shared, line) or status
    return 0 if interactive else status


def _execute(root: click.Command, shared: list[str], line: str) -> int:
    try:
        words = shlex.split(line)
    except ValueError as error:
        output.error(f"cannot read the line: {str(error).lower()}")
        return _BAD_USAGE
    # Error messages suggest whole commands, which people paste here.
    if words[0] == "paddock":
        words = words[1:] or ["help"]
    if words[0] in ("serve", "shell", "dial-stdio"):
        output.error(f"cannot run `{words[0]}` in the shell; leave it with `exit` first")
        return _BAD_USAGE
    if words[0] == "help":
        words = [*words[1:2], "--help"]
    try:
        root.main([*shared, *words], prog_name="paddock")
    except SystemExit as ending:
        return int(ending.code or 0)


@command(
    "completion",
    examples=[
        'eval "$(paddock completion bash)"',
        "paddock completion fish > ~/.config/fish/completions/paddock.fish",
    ],
)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(cli: Invocation, shell: str) -> None:
    """Print the script that sets up tab completion."""
    kind = get_completion_class(shell)
    assert kind
    root = click.get_current_context().find_root().command
    script = kind(root, {}, "paddock", "_PADDOCK_COMPLETE").source()
    cli.report(script, script)
