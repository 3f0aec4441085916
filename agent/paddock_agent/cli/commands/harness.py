"""`harness`."""

import os
from pathlib import Path
from typing import Final

import click
import trio

from paddock_agent import runtime
from paddock_agent.cli.support import output
from paddock_agent.cli.support.invocation import Failure, Invocation, command
from paddock_agent.cli.support.output import Styled
from paddock_agent.client import gateway
from paddock_agent.harnesses.common.launchers import Launcher, Launchers
from paddock_agent.harnesses.formats import files
from paddock_agent.harnesses.interface import Harness
from paddock_agent.harnesses.registering import Outcome, reference_in, register, usual_file
from paddock_agent.harnesses.table import HARNESSES
from paddock_agent.toolsets import SET_ACCESS

_STYLES: Final = {"unchanged": "dim", "removed": "yellow", "conflict": "red"}


@command(
    "harness",
    examples=[
        "paddock harness claude",
        "paddock harness codex --set runtime --print",
        "paddock import ~/.gemini/settings.json && paddock harness gemini --replace",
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
@click.option("--follow", is_flag=True, help="Let open sessions move to a server's new revision.")
@click.option("--replace", is_flag=True, help="Overwrite other entries that bear a server's name.")
@click.option("--print", "only_print", is_flag=True, help="Show the file as it would be.")
@click.option(
    "--file",
    type=click.Path(readable=False, path_type=Path),
    metavar="FILE",
    help="Edit this file, and not the harness's usual one under $HOME.",
)
def harness(
    cli: Invocation,
    name: str,
    tool_sets: tuple[str, ...],
    follow: bool,
    replace: bool,
    only_print: bool,
    file: Path | None,
) -> int:
    """Register the enabled servers with a harness.

    Run it as the harness's user, and again after adding or removing a server. It removes those of
    its own entries that are no longer wanted, and keeps all else in the file.
    """
    target = HARNESSES[name]
    launchers = _launchers(Launchers(cli.runtime_dir, target.needs_text, follow), tool_sets)
    path = file or _default_file(target)
    try:
        with files.acting_as_owner(Path.home()):
            before = files.read_text(path, missing_ok=True)
            document = target.syntax(path, before)
            outcomes = register(document, target, launchers, cli.runtime_dir, replace=replace)
            changed = document.text != before
            if changed and not only_print:
                files.replace_text(path, document.text)
    except files.ConfigError as error:
        raise Failure(str(error)) from None
    conflicts = [entry for entry, outcome in outcomes.items() if outcome == "conflict"]
    for entry in conflicts:
        output.warn(
            f"cannot register `{entry}`: {path} has another entry of that name; "
            "remove it, or give --replace"
        )
    if cli.as_json:
        shown = {"text": document.text} if only_print else {}
        output.say_json({"file": str(path), "changed": changed, "entries": outcomes, **shown})
    elif only_print:
        output.say(document.text.removeprefix(files.BOM).rstrip())
    else:
        _say(outcomes, path, target, changed)
    return 1 if conflicts else 0


def _launchers(launchers: Launchers, tool_sets: tuple[str, ...]) -> list[Launcher]:
    if reference := reference_in(launchers.runtime_dir):
        raise Failure(
            f"cannot register {launchers.runtime_dir}: a harness may take {reference} for a "
            "variable; give a link to the directory as --runtime-dir"
        )
    servers = trio.run(gateway.list_servers, launchers.runtime_dir)
    if any(SET_ACCESS[name] == "control" for name in tool_sets):
        runtime.connect(launchers.runtime_dir, runtime.CONTROL_SOCKET).close()
        runtime.read_file(launchers.runtime_dir, runtime.CONTROL_TOKEN)
    return [
        *(launchers.of_server(server.name) for server in servers),
        *map(launchers.of_set, dict.fromkeys(tool_sets)),
    ]


def _default_file(target: Harness) -> Path:
    path = usual_file(target, os.environ)
    elsewhere = os.environ.get(target.moved_by)
    if elsewhere and Path(elsewhere) not in path.parents:
        output.warn(f"{target.moved_by} is set, so {target.title} may not read {path}; see --file")
    return path


def _say(outcomes: dict[str, Outcome], path: Path, target: Harness, changed: bool) -> None:
    for entry, outcome in outcomes.items():
        output.say(Styled(outcome.ljust(11), _STYLES.get(outcome, "green")), output.one_line(entry))
    if changed:
        output.say(f"Wrote {path}. Restart {target.title} to use it.")
    elif outcomes:
        output.say(f"{path} is unchanged. Restart {target.title} if it lacks these servers.")
    else:
        output.say("No server is enabled. Add one with `paddock add`, and run this again.")
