"""`login`, `logout` and `rotate`: a server's credentials."""

import select
import sys
from typing import Any, Final

import click

from paddock_agent.cli.support import output, stdin
from paddock_agent.cli.support.completers import server_argument
from paddock_agent.cli.support.credentials import (
    SOURCES,
    read_material,
    read_missing,
    secret_options,
)
from paddock_agent.cli.support.invocation import Failure, Invocation, command, yes_option
from paddock_agent.frontend.redirect import Redirect
from paddock_protocol.config import ServerConfig
from paddock_protocol.operations import REMOVE_CREDENTIALS, ROTATE_CREDENTIALS
from paddock_protocol.servers import AuthorizationStart, Material
from paddock_protocol.shapes import now

_POLL_SECONDS: Final = 0.1


@command("login", examples=["paddock login tracker"])
@server_argument
def login(cli: Invocation, server: str) -> None:
    """Authorize a remote server with OAuth.

    Open the address that it prints in any browser. If that browser cannot reach this machine, it
    ends at a page that fails to load: paste that page's address here. The daemon keeps the tokens.

    The client is the server's --client-id, or else the daemon's --oauth-client-metadata-url if the
    provider takes one, or else a client named Paddock that the daemon registers. The scopes are the
    server's --scope, or else those that it names. Scopes that were granted or found missing before
    are added, and so is offline_access if the provider has it.

    Until a login, the server is asked without a token. Its own headers never go to its provider. A
    --client-id belongs to the provider of its first login, and is refused for any other.
    """
    found = cli.server(server)
    with output.spinner(f"Finding the provider of {found.name}"):
        start = cli.client.start_authorization(found.id)
    redirect = Redirect(start)
    with redirect.listen():
        if redirect.listen_error:
            output.warn(redirect.listen_error)
        output.say(
            f"Open this address in a browser:\n\n{start.authorization_url}\n", err=cli.as_json
        )
        when = "If it ends at a page that fails to load," if redirect.listening else "Then"
        output.say(f"{when} paste the address of its last page here.", err=True)
        answer = _await_redirect(redirect, start)
    with output.spinner("Getting the tokens"):
        authorized = cli.client.complete_authorization(found.id, **answer)
    cli.report(authorized, f"Logged in to {found.name}.")


def _await_redirect(redirect: Redirect, start: AuthorizationStart) -> dict[str, str]:
    inputs = [sys.stdin]
    while not (answer := redirect.poll(_POLL_SECONDS)):
        if now() > start.expires_at:
            raise Failure("cannot log in: no redirect came in time; run `paddock login` again")
        if not (inputs or redirect.listening):
            raise Failure("cannot log in: no address was pasted; run `paddock login` again")
        if not select.select(inputs, [], [], 0)[0]:
            continue
        line = stdin.read_line()
        if line is None:
            inputs = []
        elif redirect.matches(line.strip()):
            redirect.take(line.strip())
        elif line.strip():
            output.warn("that is not this login's redirect; paste the whole address")
    return answer


@command("logout", REMOVE_CREDENTIALS.summary, examples=["paddock logout tracker"])
@server_argument
@yes_option
def logout(cli: Invocation, server: str) -> None:
    """Variables, headers and a client secret are removed too.

    The login is not revoked at the provider, since the original of a copied machine has it too.
    """
    found = cli.server(server)
    uses_oauth = found.authentication == "oauth"
    # A login can be repeated, but a variable or a header may be the only copy of its value.
    only_a_login = uses_oauth and not cli.config(found.id).material_names.headers
    if found.credential_configured and not only_a_login:
        cli.confirm(f"this drops the stored variables and headers of {found.name}")
    advice = " To withdraw consent, revoke it at the provider too." if uses_oauth else ""
    cleared = cli.client.remove_credentials(found.id)
    cli.report(cleared, f"Forgot the credentials of {found.name}.{advice}")


@command(
    "rotate",
    f"{ROTATE_CREDENTIALS.summary}\n\n"
    "The other secrets stay. With no option, it takes each value that is missing.\n\n" + SOURCES,
    examples=[
        "paddock rotate search --env SEARCH_API_KEY=file:key.txt",
        "paddock rotate docs --bearer -",
        "paddock rotate memory",
        "paddock rotate github --from-files",
    ],
)
@server_argument
@secret_options
@click.option(
    "--from-files",
    is_flag=True,
    help="Take its files in --secrets-dir, even for a new command or URL.",
)
def rotate(cli: Invocation, server: str, from_files: bool, **options: Any) -> None:
    if from_files and any(options.values()):
        raise click.UsageError("Give --from-files or values, not both.")
    found = cli.config(server)
    material = None if from_files else read_material(options) or _ask_for_missing(cli, found)
    names = cli.client.rotate_credentials(found.id, material, from_files=from_files)
    cli.report(names, f"{found.name} has the new values. Its sessions go on.")
    if names.missing and not cli.as_json:
        output.warn(f"{found.name} still has no value for {', '.join(names.missing)}")


def _ask_for_missing(cli: Invocation, config: ServerConfig) -> Material:
    names = cli.client.get_credentials(config.id)
    if not names.missing:
        stored = ", ".join(names.stored) or "no secrets"
        raise click.UsageError(f"Nothing is missing, so say what to rotate. It has {stored}.")
    return read_missing(config.material_names, names.missing)
