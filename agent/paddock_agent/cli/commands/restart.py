"""`restart`."""

from paddock_agent.cli.support import output
from paddock_agent.cli.support.completers import server_argument
from paddock_agent.cli.support.invocation import Failure, Invocation, command
from paddock_protocol.operations import RESTART_SERVER


@command("restart", RESTART_SERVER.summary, examples=["paddock restart git"])
@server_argument
def restart(cli: Invocation, server: str) -> None:
    found = cli.server(server)
    with output.spinner(f"Restarting {found.name}"):
        status = cli.client.restart_server(found.id)
    if status.state in ("failed", "authentication-required"):
        cause = status.last_error or status.state
        raise Failure(f"cannot restart {found.name}: {cause}; see `paddock logs {found.name}`")
    if status.state in ("suspended", "disabled", "paused"):
        raise Failure(f"cannot restart {found.name}: it is {status.state}; see `paddock status`")
    cli.report(status, f"Restarted {found.name}; it is {status.state}.")
