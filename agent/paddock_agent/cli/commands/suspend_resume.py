"""`suspend` and `resume`."""

from paddock_agent.cli.support.completers import server_argument
from paddock_agent.cli.support.invocation import Invocation, command
from paddock_protocol.operations import RESUME_SERVER, SUSPEND_SERVER


@command("suspend", SUSPEND_SERVER.summary, examples=["paddock suspend git"])
@server_argument
def suspend(cli: Invocation, server: str) -> None:
    """Its calls fail until `paddock resume`. No session is fenced."""
    status = cli.client.suspend_server(cli.server(server).id)
    cli.report(status, f"Suspended {status.name}. `paddock resume {status.name}` lets it back.")


@command("resume", RESUME_SERVER.summary, examples=["paddock resume git"])
@server_argument
def resume(cli: Invocation, server: str) -> None:
    status = cli.client.resume_server(cli.server(server).id)
    cli.report(status, f"Resumed {status.name}; it is {status.state}.")
