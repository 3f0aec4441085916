"""`rotate`."""

from collections.abc import Sequence

import click

from paddock_agent.cli.support import output
from paddock_agent.cli.support.completers import server_argument
from paddock_agent.cli.support.credentials import SOURCES, read_material, secret_options
from paddock_agent.cli.support.invocation import Invocation, command
from paddock_protocol.operations import ROTATE_CREDENTIALS
from paddock_protocol.servers import CLIENT_SECRET, Material, Server


@command(
    "rotate",
    f"{ROTATE_CREDENTIALS.summary}\n\n"
    "The other secrets stay. With no option, it takes each value that is missing.\n\n" + SOURCES,
    examples=[
        "paddock rotate search --env SEARCH_API_KEY=file:key.txt",
        "paddock rotate docs --bearer -",
        "paddock rotate memory",
    ],
)
@server_argument
@secret_options
def rotate(
    cli: Invocation,
    server: str,
    env: Sequence[str],
    header: Sequence[str],
    bearer: str | None,
    client_secret: str | None,
) -> None:
    found = cli.server(server)
    material = read_material(env, header, bearer, client_secret) or _missing(cli, found)
    names = cli.client.rotate_credentials(found.id, material)
    cli.report(names, f"{found.name} has the new values. Its sessions go on.")
    if names.missing and not cli.as_json:
        output.warn(f"{found.name} still has no value for {', '.join(names.missing)}")


def _missing(cli: Invocation, server: Server) -> Material:
    names = cli.client.get_credentials(server.id)
    variables = names.missing if server.command else server.referenced_names()
    others = [name for name in names.missing if name not in variables]
    material = read_material(
        env=[name for name in names.missing if name in variables],
        header=others if server.authentication == "headers" else [],
        bearer=None,
        client_secret="-" if server.authentication == "oauth" and CLIENT_SECRET in others else None,
    )
    if material is None:
        stored = ", ".join(names.stored) or "no secrets"
        raise click.UsageError(f"Nothing is missing, so say what to rotate. It has {stored}.")
    return material
