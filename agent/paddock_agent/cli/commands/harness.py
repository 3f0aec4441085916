"""`paddock harness`: write Paddock's entries into a harness's configuration."""

import os
from pathlib import Path
from typing import Final

import click

from paddock_agent import runtime
from paddock_agent.cli.support import output
from paddock_agent.cli.support.invocation import Failure, Invocation, command
from paddock_agent.client import listings
from paddock_agent.frontend.text import Styled, one_line
from paddock_agent.harnesses.common.launchers import bridge_command, tool_set_command
from paddock_agent.harnesses.common.setup import HarnessPlace
from paddock_agent.harnesses.formats import files
from paddock_agent.harnesses.registering.moving import Move, reference_in
from paddock_agent.harnesses.table import HARNESSES
from paddock_agent.toolsets import SET_ACCESS

_STYLES: Final = {"unchanged": "dim", "removed": "yellow", "conflict": "red", "outside": "yellow"}


@command(
    "harness",
    examples=[
        "paddock harness claude",
        "paddock harness codex --set runtime --only-sets --print",
        "paddock import gemini && paddock harness gemini --replace",
    ],
)
@click.argument("name", type=click.Choice(sorted(HARNESSES)))
@click.option(
    "--set",
    "tool_sets",
    type=click.Choice(list(SET_ACCESS)),
    multiple=True,
    help="Also register this set of Paddock's own tools. May be repeated.",
)
@click.option(
    "--only-sets", is_flag=True, help="Leave the servers out: --set runtime reaches them all."
)
@click.option(
    "--follow/--no-follow",
    default=None,
    help="Let open sessions move to a server's new revision.  [default: as at the last run]",
)
@click.option("--replace", is_flag=True, help="Retire the harness's own entries for these servers.")
@click.option("--remove", is_flag=True, help="Take all of Paddock's entries out. Needs no daemon.")
@click.option("-y", "--yes", is_flag=True, help="Retire even what may be the only copy of a key.")
@click.option("--print", "only_print", is_flag=True, help="Show the file as it would be.")
@click.option(
    "--file",
    type=click.Path(readable=False, path_type=Path),
    metavar="FILE",
    help="Register in this file, and not in the user's usual one.",
)
@click.option(
    "--project",
    type=click.Path(readable=False, path_type=Path),
    metavar="DIR",
    help="Where the harness is started.  [default: the current directory]",
)
def harness(
    cli: Invocation,
    name: str,
    tool_sets: tuple[str, ...],
    only_sets: bool,
    follow: bool | None,
    replace: bool,
    remove: bool,
    only_print: bool,
    file: Path | None,
    project: Path | None,
) -> int:
    """Register the enabled servers with a harness.

    Run it as the harness's user, and again after adding or removing a server. It removes those of
    its own entries that are no longer wanted, and keeps all else in the file. If the harness can
    still reach a server without Paddock, it says where, and the exit status is 1.

    An entry is Paddock's if it is called NAME and runs `paddock-connect NAME --runtime-dir DIR`. A
    tool set is registered as paddock-SET, until a run without its --set. These are the files, and
    the variables that move them:

    \b
    claude    ~/.claude.json                               CLAUDE_CONFIG_DIR
    codex     ~/.codex/config.toml                         CODEX_HOME
    gemini    ~/.gemini/settings.json                      GEMINI_CLI_HOME
    opencode  ~/.config/opencode/opencode.json, or .jsonc  XDG_CONFIG_HOME

    --json prints {file, changed, entries, changedFiles, retired, outside, problems}, and text with
    --print. `entries` maps each name to added, updated, unchanged, replaced, removed or conflict.
    `retired` lists {entry, file, server}, and `outside` lists {entry, file} for servers that
    Paddock does not have.
    """
    if only_sets and not tool_sets:
        raise click.UsageError("--only-sets needs a set, such as --set runtime.")
    if remove and (replace or tool_sets):
        raise click.UsageError("--remove goes with neither --replace nor --set.")
    target = HARNESSES[name]
    _require_access(cli.runtime_dir, tool_sets)
    servers = [] if remove else listings.list_destinations(cli.runtime_dir)
    bridges = [
        bridge_command(server.name, cli.runtime_dir, text=target.needs_text)
        for server in servers
        if server.enabled and not only_sets
    ]
    sets = [tool_set_command(each, cli.runtime_dir) for each in dict.fromkeys(tool_sets)]
    place = HarnessPlace(Path.home(), (project or Path.cwd()).resolve(), os.environ)
    mcp_url = None if remove else _mcp_url(cli.runtime_dir)
    try:
        with files.acting_as_owner(place.home):
            move = Move(target, place, file, replace, may_lose_keys=cli.yes)
            for server, argv in bridges:
                if move.follows(server) if follow is None else follow:
                    argv.append("--follow")
            if remove:
                move.remove_entries()
            else:
                move.run(bridges + sets, servers, cli.runtime_dir, mcp_url)
            if not only_print:
                files.replace_texts({each.path: each.text for each in move.changed})
    except files.ConfigError as error:
        raise Failure(str(error)) from None
    for message in move.notes + move.problems:
        output.warn(one_line(message))
    if cli.as_json:
        preview = {"text": move.target.document.text} if only_print else {}
        output.say_json(_as_json(move) | preview)
    elif only_print:
        output.say(move.target.document.text.removeprefix(files.BOM).rstrip())
        for other in move.changed:
            if other is not move.target.document:
                output.note(one_line(f"It would also change {other.path}."))
    else:
        _say(move, target.title, remove)
    return 1 if move.problems else 0


def _require_access(runtime_dir: str, tool_sets: tuple[str, ...]) -> None:
    if reference := reference_in(runtime_dir):
        raise Failure(
            f"cannot register {runtime_dir}: a harness may take {reference} for a "
            "variable; give a link to the directory as --runtime-dir"
        )
    if any(SET_ACCESS[name] == "control" for name in tool_sets):
        runtime.connect(runtime_dir, runtime.CONTROL_SOCKET).close()
        runtime.read_file(runtime_dir, runtime.CONTROL_TOKEN)


def _mcp_url(runtime_dir: str) -> str | None:
    """Return None in a sandbox that was given only the socket, and not `endpoints.json`."""
    try:
        return runtime.read_endpoints(runtime_dir).get("mcpUrl")
    except runtime.DaemonUnreachable:
        return None


def _as_json(move: Move) -> dict[str, object]:
    return {
        "file": str(move.target.path),
        "changed": bool(move.changed),
        "entries": move.outcomes,
        "changedFiles": [str(each.path) for each in move.changed],
        "retired": [
            {"entry": each.name, "file": str(each.file.path), "server": each.server}
            for each in move.retired
        ],
        "outside": [{"entry": each.name, "file": str(each.file.path)} for each in move.outside],
        "problems": move.problems,
    }


def _say(move: Move, title: str, remove: bool) -> None:
    rows = [
        *((outcome, name) for name, outcome in move.outcomes.items()),
        *(("retired", each.where) for each in move.retired),
        *(("outside", f"{each.where}, which is not imported") for each in move.outside),
    ]
    for word, what in rows:
        output.say(Styled(word.ljust(11), _STYLES.get(word, "green")), one_line(what))
    if move.changed:
        paths = one_line(", ".join(str(each.path) for each in move.changed))
        output.say(f"Wrote {paths}. Restart {title} to use it.")
        if remove:
            output.say(f"To have {title} run a server itself, add it as `paddock show` prints it.")
    elif remove:
        output.say(f"{move.target.path} has none of Paddock's entries.")
    elif move.outcomes:
        output.say(f"{move.target.path} is unchanged. Restart {title} if it lacks these servers.")
    else:
        output.say("No server is enabled. Add one with `paddock add`, and run this again.")
