"""`release`."""

import click

from paddock_agent.cli.support.completers import lease_ids
from paddock_agent.cli.support.invocation import Invocation, command


@command("release", examples=["paddock status", "paddock release LEASE"])
@click.argument("lease", shell_complete=lease_ids)
def release(cli: Invocation, lease: str) -> None:
    """End a Run's or a rollback's lease that its holder left behind.

    No call is cut. `paddock status` lists the leases.
    """
    kinds = {holder.id: holder.kind for holder in cli.client.get_status().lock.holders}
    end = cli.client.end_rollback if kinds.get(lease) == "rollback" else cli.client.end_run
    end(lease)
    cli.report(None, f"Released {lease}.")
