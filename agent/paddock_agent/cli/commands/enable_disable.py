"""`enable` and `disable`."""

from msgspec.structs import replace

from paddock_agent.cli.support.completers import server_argument
from paddock_agent.cli.support.invocation import Invocation, command
from paddock_agent.cli.support.revising import revise


@command("enable", examples=["paddock enable git"])
@server_argument
def enable(cli: Invocation, server: str) -> None:
    """Offer a server to harnesses."""
    _switch(cli, server, enabled=True)


@command("disable", examples=["paddock disable git"])
@server_argument
def disable(cli: Invocation, server: str) -> None:
    """Withdraw a server, and keep its definition and credentials.

    Its open sessions are fenced. During a Run, use `paddock suspend`.
    """
    _switch(cli, server, enabled=False)


def _switch(cli: Invocation, server: str, *, enabled: bool) -> None:
    before = cli.server(server)
    after = revise(cli, before, lambda current: replace(current, enabled=enabled))
    when = "already" if after is before else "now"
    cli.report(after, f"{after.name} is {when} {'enabled' if enabled else 'disabled'}.")
