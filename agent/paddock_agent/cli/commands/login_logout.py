"""`login` and `logout`."""

from paddock_agent.cli.support import output
from paddock_agent.cli.support.completers import server_argument
from paddock_agent.cli.support.invocation import Invocation, command, confirm, yes_option
from paddock_agent.cli.support.redirect import Redirect
from paddock_protocol.operations import REMOVE_CREDENTIALS


@command("login", examples=["paddock login tracker"])
@server_argument
def login(cli: Invocation, server: str) -> None:
    """Authorize a remote server with OAuth.

    Open the address that it prints in any browser. If that browser cannot reach this machine, it
    ends at a page that fails to load: paste that page's address here. The daemon keeps the tokens.
    """
    found = cli.server(server)
    with output.spinner(f"Finding the provider of {found.name}"):
        start = cli.client.start_authorization(found.id)
    redirect = Redirect(start)
    with redirect.listen():
        if redirect.obstacle:
            output.warn(redirect.obstacle)
        output.say(
            f"Open this address in a browser:\n\n{start.authorization_url}\n", err=cli.as_json
        )
        when = "If it ends at a page that fails to load," if redirect.listening else "Then"
        output.say(f"{when} paste the address of its last page here.", err=True)
        answer = redirect.wait()
    with output.spinner("Getting the tokens"):
        authorized = cli.client.complete_authorization(found.id, **answer)
    cli.report(authorized, f"Logged in to {found.name}.")


@command("logout", REMOVE_CREDENTIALS.summary, examples=["paddock logout tracker"])
@server_argument
@yes_option
def logout(cli: Invocation, server: str, yes: bool) -> None:
    """Variables, headers and a client secret go too. The provider is not told."""
    found = cli.server(server)
    uses_oauth = found.authentication == "oauth"
    if found.credential_configured and not uses_oauth:
        confirm(f"drops the stored variables and headers of {found.name}", yes)
    advice = " To withdraw consent, revoke it at the provider too." if uses_oauth else ""
    cleared = cli.client.remove_credentials(found.id)
    cli.report(cleared, f"Forgot the credentials of {found.name}.{advice}")
