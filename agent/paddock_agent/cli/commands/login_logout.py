"""`login` and `logout`."""

from paddock_agent.cli.support import output
from paddock_agent.cli.support.completers import server_argument
from paddock_agent.cli.support.invocation import Failure, Invocation, command, confirm, yes_option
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
        output.say(
            f"Open this address in a browser:\n\n{start.authorization_url}\n", err=cli.as_json
        )
        when = "If it ends at a page that fails to load," if redirect.listening else "Then"
        output.say(f"{when} paste the address of its last page here.", err=True)
        answer = redirect.wait()
    if "error" in answer:
        reason = _reason(answer, start.authorization_url)
        raise Failure(f"cannot log in: {reason}; run `paddock login {found.name}` again")
    with output.spinner("Getting the tokens"):
        authorized = cli.client.complete_authorization(
            found.id, state=start.state, code=answer["code"], iss=answer.get("iss", "")
        )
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


def _reason(answer: dict[str, str], authorization_url: str) -> str:
    """An error in another issuer's name may be a lure, and is not to be shown (RFC 9207)."""
    if answer.get("iss", authorization_url).split("/")[:3] != authorization_url.split("/")[:3]:
        return "the redirect carries an error from another issuer"
    detail = answer.get("error_description")
    return f"the provider answered {answer['error']}" + (f" ({detail})" if detail else "")
