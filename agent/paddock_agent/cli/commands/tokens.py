"""`tokens`."""

from datetime import timedelta
from typing import get_args

import click

from paddock_agent.cli.support import output
from paddock_agent.cli.support.invocation import Failure, Invocation, command
from paddock_agent.cli.support.options import parse_seconds
from paddock_agent.frontend import wording
from paddock_protocol.shapes import now
from paddock_protocol.tokens import Role


@command(
    "tokens",
    examples=[
        "paddock tokens",
        "paddock tokens add prometheus > prometheus.token",
        "paddock tokens add alice --role approve --expires 8h",
        "paddock tokens remove alice",
    ],
)
@click.argument(
    "action", type=click.Choice(["list", "add", "remove"]), default="list", metavar="[add|remove]"
)
@click.argument("name", required=False)
@click.option(
    "--role",
    type=click.Choice(get_args(Role)),
    help="With add: read, the default, may look; approve may also decide and cancel calls.",
)
@click.option("--expires", metavar="TIME", help="With add: how long it lasts, such as 8h or 30d.")
def tokens(
    cli: Invocation, action: str, name: str | None, role: Role | None, expires: str | None
) -> None:
    """Give others limited access to the control API.

    \b
    add NAME     issue a token, and print it this once
    remove NAME  delete the token with this name or id, and end its open streams
    """
    if (role or expires) and action != "add":
        raise click.UsageError("--role and --expires go with `add`.")
    if (name is None) != (action == "list"):
        raise click.UsageError("`add` and `remove` take a name, and `list` takes none.")
    if name is None:
        _list(cli)
    elif action == "add":
        _add(cli, name, role or "read", expires)
    else:
        _remove(cli, name)


def _list(cli: Invocation) -> None:
    found = cli.client.list_tokens()
    if cli.as_json or not found:
        cli.report(found, "There are no limited tokens. `paddock tokens add NAME` issues one.")
        return
    ends = (
        f"in {wording.duration(t.expires_at - now())}" if t.expires_at else "never" for t in found
    )
    rows = [(t.id, t.role, end, t.name) for t, end in zip(found, ends, strict=True)]
    output.table(["ID", "ROLE", "EXPIRES", "NAME"], rows)


def _add(cli: Invocation, name: str, role: Role, expires: str | None) -> None:
    try:
        end = now() + timedelta(seconds=parse_seconds(expires, "--expires")) if expires else None
    except OverflowError:
        raise click.UsageError("--expires is too far off; leave it out.") from None
    issued = cli.client.create_token(name, role, end)
    cli.report(issued, issued.token)
    if not cli.as_json:
        output.note(f"Issued {issued.id} with the role {role}. It cannot be shown again.")


def _remove(cli: Invocation, name: str) -> None:
    ids = [token.id for token in cli.client.list_tokens() if name in (token.id, token.name)]
    if len(ids) != 1:
        problem = (
            "several tokens have that name, so give an id" if ids else "there is no such token"
        )
        raise Failure(f"cannot remove {name}: {problem}; see `paddock tokens`")
    cli.client.delete_token(ids[0])
    cli.report(None, f"Removed {name}.")
