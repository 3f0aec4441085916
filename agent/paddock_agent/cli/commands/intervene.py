"""`restart`, `suspend`, `resume` and `release`: actions that change no configuration."""

import click

from paddock_agent.cli.support import output
from paddock_agent.cli.support.completers import lease_ids, server_argument
from paddock_agent.cli.support.invocation import Failure, Invocation, command
from paddock_agent.frontend import wording
from paddock_protocol.operations import RESTART_SERVER, RESUME_SERVER, SUSPEND_SERVER


@command("restart", RESTART_SERVER.summary, examples=["paddock restart git"])
@server_argument
def restart(cli: Invocation, server: str) -> None:
    found = cli.server(server)
    with output.spinner(f"Restarting {found.name}"):
        status = cli.client.restart_server(found.id)
    if status.state in ("failed", "authentication-required"):
        why = wording.message_of(status, f"see `paddock logs {found.name}`")
        raise Failure(f"cannot restart {found.name}: {why}")
    if status.state in ("suspended", "disabled", "paused"):
        raise Failure(f"cannot restart {found.name}: it is {status.state}; see `paddock status`")
    cli.report(status, f"Restarted {found.name}; it is {status.state}.")


@command("suspend", SUSPEND_SERVER.summary, examples=["paddock suspend git"])
@server_argument
def suspend(cli: Invocation, server: str) -> None:
    """Its calls fail until `paddock resume`. No session is fenced."""
    status = cli.client.suspend_server(cli.server(server).id)
    cli.report(status, f"Suspended {status.name}. `paddock resume {status.name}` undoes that.")


@command("resume", RESUME_SERVER.summary, examples=["paddock resume git"])
@server_argument
def resume(cli: Invocation, server: str) -> None:
    status = cli.client.resume_server(cli.server(server).id)
    cli.report(status, f"Resumed {status.name}; it is {status.state}.")


@command("release", examples=["paddock status", "paddock release LEASE"])
@click.argument("lease", shell_complete=lease_ids)
def release(cli: Invocation, lease: str) -> None:
    """End a Run's or a rollback's lease that its holder left behind.

    No call is interrupted. `paddock status` lists the leases.
    """
    kinds = {holder.id: holder.kind for holder in cli.client.get_status(usage=False).lock.holders}
    end = cli.client.end_rollback if kinds.get(lease) == "rollback" else cli.client.end_run
    end(lease)
    cli.report(None, f"Released {lease}.")
