"""`upgrade`: newer releases for a locked server."""

import click

from paddock_agent.cli.support import output
from paddock_agent.cli.support.completers import server_names
from paddock_agent.cli.support.installing import showing_steps
from paddock_agent.cli.support.invocation import Invocation, command
from paddock_agent.client import PaddockError
from paddock_agent.frontend import wording
from paddock_agent.frontend.text import Styled, one_line
from paddock_agent.frontend.upgrades import summary
from paddock_protocol.packages import Upgrade
from paddock_protocol.servers import Server


@command(
    "upgrade",
    examples=[
        "paddock upgrade --dry-run",
        "paddock upgrade git",
        "paddock upgrade git --to 2026.8.18",
        "paddock upgrade git --undo",
    ],
)
@click.argument("server", required=False, shell_complete=server_names)
@click.option("--to", "version", metavar="VERSION", help="This release, rather than the newest.")
@click.option("--undo", is_flag=True, help="Return to what it had before its last upgrade.")
@click.option("--dry-run", is_flag=True, help="Only show which packages would change.")
def upgrade(cli: Invocation, server: str | None, version: str | None, undo: bool) -> int:
    """Give a locked server, or each one, the newest releases that its command allows.

    It keeps its credentials, and stays as it is if the new releases do not start.
    """
    if (version or undo) and not server:
        raise click.UsageError("--to and --undo need a SERVER.")
    if version and undo:
        raise click.UsageError("Give either --to or --undo.")
    if server:
        result = _upgrade(cli, cli.server(server), version, undo=undo)
        if cli.as_json:
            output.say_json(result)
        return 0
    locked = [each.id for each in cli.client.get_status(usage=False).servers if each.package]
    results = {}
    for found in map(cli.server, locked):
        try:
            results[found.name] = _upgrade(cli, found)
        except PaddockError as error:
            if not error.code.startswith("package_"):
                raise
            output.error(error.explain("operator"))
    if cli.as_json:
        output.say_json(results)
    elif not locked:
        output.note("No server is locked. One that uses npx or uvx is locked at its first check.")
    return int(len(results) < len(locked))


def _upgrade(
    cli: Invocation, server: Server, version: str | None = None, *, undo: bool = False
) -> Upgrade:
    with showing_steps(cli, server, f"Upgrading {server.name}"):
        result = cli.client.upgrade_package(server.id, version, undo=undo, dry_run=cli.dry_run)
    if cli.as_json:
        return result
    output.say(summary(server.name, result, dry_run=cli.dry_run))
    if result.note:
        output.note(wording.sentence(result.note))
    if result.packages:
        rows = (
            [c.name, c.before or wording.NOTHING, c.after or wording.NOTHING]
            for c in result.packages
        )
        output.table(["PACKAGE", "FROM", "TO"], rows)
    for tool in result.tools:
        output.say("Tool ", Styled(one_line(tool.name), "bold"), ": ", wording.state(tool.change))
    if result.awaits_approval:
        output.say(
            f"New and changed tools are held back until `paddock pins {server.name} --approve`."
        )
    if result.packages and result.before and not (cli.dry_run or undo):
        output.note(f"`paddock upgrade {server.name} --undo` goes back.")
    return result
