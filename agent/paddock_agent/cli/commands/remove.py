"""`remove`."""

from paddock_agent.cli.support.completers import server_argument
from paddock_agent.cli.support.invocation import Invocation, command, confirm, yes_option
from paddock_protocol.operations import DELETE_SERVER


@command("remove", DELETE_SERVER.summary, examples=["paddock remove git", "paddock remove -y git"])
@server_argument
@yes_option
def remove(cli: Invocation, server: str, yes: bool) -> None:
    """Asks first if credentials are stored."""
    found = cli.server(server)
    if found.credential_configured:
        confirm(f"drops the stored credentials of {found.name}", yes)
    cli.client.delete_server(found.id)
    cli.report(None, f"Removed {found.name}.")
