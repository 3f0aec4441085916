"""`paddock import`: add the servers of a harness's own configuration."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Final

import click
from msgspec import structs

from paddock_agent import runtime
from paddock_agent.cli.support import output
from paddock_agent.cli.support.invocation import Failure, Invocation, command, yes_option
from paddock_agent.cli.support.options import unconfined_option
from paddock_agent.frontend import exposure
from paddock_agent.frontend.default_limit import with_default_limit
from paddock_agent.frontend.home_entries import with_home_entries
from paddock_agent.frontend.text import Styled, one_line
from paddock_agent.frontend.wording import consequence_in_words
from paddock_agent.harnesses.formats.files import ConfigError
from paddock_agent.harnesses.importing.sources import read_source, read_users_source
from paddock_agent.harnesses.importing.steps import ImportStep, plan
from paddock_agent.harnesses.table import HARNESSES
from paddock_protocol import references
from paddock_protocol.config import ConfiguredServer, Consequence
from paddock_protocol.remedies import Remedy
from paddock_protocol.status import Status

_STYLES: Final = {"new": "green", "present": "dim", "skipped": "dim", "invalid": "red"}


@command(
    "import",
    examples=[
        "paddock import claude",
        "paddock import .vscode/mcp.json --dry-run",
        "GITHUB_TOKEN=... paddock import ~/.codex/config.toml --skip-invalid",
    ],
)
@click.argument("file", type=click.Path(readable=False))
@click.option("--skip-invalid", is_flag=True, help="Go on without the entries that are unusable.")
@click.option("--dry-run", is_flag=True, help="Only show what would be imported.")
@click.option(
    "--project",
    type=click.Path(readable=False, path_type=Path),
    metavar="DIR",
    help="The project whose servers to take, and where relative paths start.",
)
@unconfined_option
@yes_option
def import_(
    cli: Invocation, file: str, skip_invalid: bool, project: Path | None, unconfined: bool
) -> None:
    """Add the servers of a harness's own configuration.

    FILE is from Claude, Codex, Cursor, Gemini CLI, opencode or VS Code. The name claude, codex,
    gemini or opencode stands for the user's files of that harness. Credentials are stored
    write-only, tool lists become the policy, and references are filled as the harness fills them.
    A server that is already there is left as it is.

    \b
    new      the server is created
    present  a server of that name has the same command or URL
    skipped  the entry is Paddock's own, is no server, or has a transport such as ws
    invalid  the entry is unusable, or a different server has its name

    FILE is UTF-8, and may have a BOM, CRLF, comments and trailing commas. An unset variable makes
    an enabled entry invalid; a disabled one is imported without that value. VS Code's
    ${input:api-key} is filled from the variable API_KEY. An Authorization header takes the place of
    OAuth. An exception to a denied pattern of tools stays denied.

    --json prints {servers: [{entry, name, outcome, notes}], notes}.
    """
    try:
        if file in HARNESSES and not os.path.isfile(file):
            source = read_users_source(HARNESSES[file], os.environ, project)
        else:
            source = read_source(Path(file), os.environ, project)
    except ConfigError as error:
        raise Failure(str(error)) from None
    existing = cli.client.list_servers()
    mcp_url = runtime.read_endpoints(cli.runtime_dir).get("mcpUrl")
    status = cli.client.get_status(usage=False)
    source = replace(source, can_follow=bool(status.agent_user or not status.servers_apart))
    steps = plan(source, existing, mcp_url, cli.client.get_config)
    unusable = [f"`{step.entry}`: {step.notes[0]}" for step in steps if step.outcome == "invalid"]
    if unusable and not skip_invalid:
        raise Failure(
            f"cannot import {'. Cannot import '.join(unusable)}. "
            "Nothing was imported; --skip-invalid imports the rest"
        )
    if not unconfined:
        steps = [_with_limit(step, status) for step in steps]
    servers = [step.server for step in steps if step.server]
    consequences = _preview(cli, servers) if servers else []
    notes = source.notes + [consequence_in_words(each) for each in _joined(consequences)]
    if servers and not cli.dry_run:
        cli.confirm(*(consequence_in_words(each) for each in consequences if each.confirm))
        cli.client.add_servers(servers)
    if cli.as_json:
        output.say_json({"servers": list(map(_as_json, steps)), "notes": notes})
        return
    for step in steps:
        _say(step)
    for note in notes:
        output.warn(one_line(note))
    verb = "Would import" if cli.dry_run else "Imported"
    advice = " Next, run `paddock secure`." if servers and not cli.dry_run else ""
    output.say(f"{verb} {len(servers)} of {len(steps)}.{advice}")


def _with_limit(step: ImportStep, status: Status) -> ImportStep:
    if not step.server:
        return step
    server, notes = with_default_limit(step.server, status)
    server, kept = with_home_entries(server, os.path.expanduser(f"~{status.agent_user or ''}"))
    return replace(step, server=server, notes=step.notes + notes + kept)


def _preview(cli: Invocation, servers: list[ConfiguredServer]) -> list[Consequence]:
    """Ask the daemon what the import would do. It raises what the import itself would raise."""
    consequences = cli.client.add_servers(servers, dry_run=True).consequences or []
    for server in servers:
        if (names := references.names_in(*server.args or ())) and exposure.ps_shows_others():
            message = exposure.exposure(server.name, names)
            consequences.append(Consequence("secret_exposed", message, server.name, confirm=True))
    return consequences


def _joined(consequences: list[Consequence]) -> list[Consequence]:
    """What holds alike for several servers is said once, with all of their names."""
    alike: dict[tuple[str, str, Remedy | None], list[Consequence]] = {}
    for each in consequences:
        before, _, after = each.message.partition(each.server)
        alike.setdefault((before, after, each.remedy), []).append(each)
    return [
        structs.replace(group[0], message=before + ", ".join(each.server for each in group) + after)
        for (before, after, _), group in alike.items()
    ]


def _as_json(step: ImportStep) -> dict[str, object]:
    return {"entry": step.entry, "name": step.name, "outcome": step.outcome, "notes": step.notes}


def _say(step: ImportStep) -> None:
    named = step.outcome in ("new", "present")
    output.say(
        Styled(step.outcome.ljust(9), _STYLES[step.outcome]),
        step.name if named else one_line(step.entry),
        f" ({_outline(step.server)})" if step.server else "",
    )
    renamed = [f'renamed from "{step.entry}"'] if named and step.name != step.entry else []
    for note in renamed + step.notes:
        output.say(" " * 11, one_line(note))


def _outline(server: ConfiguredServer) -> str:
    policy = server.tool_policy
    # The globs for other spellings only repeat what is shown.
    globs = [glob for rule in server.rules or () for glob in rule.tools if "[" not in glob]
    tools = one_line(", ".join(policy.tools)) or "no tool"
    parts = [
        server.transport,
        not server.enabled and "disabled",
        server.authentication == "oauth" and "needs `paddock login`",
        policy.mode != "all" and f"{'allows' if policy.mode == 'allow' else 'denies'} {tools}",
        globs and f"a rule denies {one_line(', '.join(globs))}",
    ]
    return "; ".join(part for part in parts if isinstance(part, str))
