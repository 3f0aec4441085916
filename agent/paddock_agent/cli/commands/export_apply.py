"""`export` and `apply`."""

from typing import BinaryIO

import click
import msgspec

from paddock_agent.cli.support import output
from paddock_agent.cli.support.credentials import drops_credentials
from paddock_agent.cli.support.invocation import Failure, Invocation, command, confirm, yes_option
from paddock_protocol.errors import ControlError
from paddock_protocol.lifecycle import Configuration, validate_configuration
from paddock_protocol.operations import APPLY_CONFIG, EXPORT_CONFIG
from paddock_protocol.shapes import decode


@command("export", EXPORT_CONFIG.summary, examples=["paddock export > servers.json"])
def export(cli: Invocation) -> None:
    """`paddock apply` takes it back."""
    output.say_json(cli.client.export_config())


@command(
    "apply",
    APPLY_CONFIG.summary,
    examples=["paddock apply servers.json", "paddock apply --yes - < servers.json"],
)
@click.argument("file", type=click.File("rb"))
@yes_option
def apply(cli: Invocation, file: BinaryIO, yes: bool) -> None:
    """Servers that FILE lacks are removed. Asks first if credentials would be dropped."""
    try:
        configuration = decode(file.read(), Configuration)
        validate_configuration(configuration)
    except ControlError as error:
        advice = "it takes what `paddock export` prints, and `paddock import` a harness's file"
        raise Failure(f"cannot apply the file: {error.message}; {advice}") from None
    wanted = {server.name: server for server in configuration.servers}
    losers = [
        server.name
        for server in cli.client.list_servers()
        if server.credential_configured
        and (server.name not in wanted or drops_credentials(server, wanted[server.name]))
    ]
    if losers:
        confirm(f"drops the stored credentials of {', '.join(losers)}", yes)
    applied = cli.client.apply_config(configuration)
    outcomes = msgspec.structs.asdict(applied).items()
    lines = [f"{word.capitalize()}: {', '.join(names)}" for word, names in outcomes if names]
    cli.report(applied, "\n".join(lines) or "There are no servers, before or after.")
