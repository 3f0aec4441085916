"""`add`, `edit` and `remove`."""

from collections.abc import Sequence
from typing import Any

import click

from paddock_agent.cli.support import output
from paddock_agent.cli.support.changing import change_options, change_server, confirming
from paddock_agent.cli.support.completers import server_argument
from paddock_agent.cli.support.credentials import SOURCES
from paddock_agent.cli.support.invocation import Invocation, command, yes_option
from paddock_agent.cli.support.options import check_tool_names, unconfined_option
from paddock_agent.cli.support.server_options import TargetCommand, draft_from, server_options
from paddock_agent.frontend import wording
from paddock_agent.frontend.default_limit import with_default_limit, with_limit_updated
from paddock_agent.frontend.draft import Verdict, exact_policy_patch
from paddock_agent.frontend.errors import about_one_server
from paddock_agent.frontend.text import one_line
from paddock_protocol import shapes
from paddock_protocol.config import ConfiguredServer, MergePatch, ServerConfig
from paddock_protocol.operations import CREATE_SERVER, DELETE_SERVER


@command(
    "add",
    f"{CREATE_SERVER.summary}\n\nA relative COMMAND is made absolute, unless --cwd is given. A "
    "secret variable overrides a plain one of the same name. --header and --bearer imply --auth "
    "headers; give --auth oauth to send headers along with a login's token. A private key is an "
    f"unencrypted RSA, P-256, P-384, P-521 or Ed25519 key.\n\n{SOURCES}",
    examples=[
        "paddock add git --deny git_reset -- uvx mcp-server-git",
        "paddock add search --env SEARCH_API_KEY -- npx -y search-server",
        "paddock add memory --set MEMORY_FILE_PATH=/workspace/memory.jsonl -- npx -y memory-server",
        "paddock add docs https://docs.example.com/mcp --bearer file:token.txt",
        "paddock add tracker https://tracker.example.com/mcp --auth oauth",
        "paddock add billing https://billing.example.com/mcp --grant client_credentials "
        "--client-id ID --private-key file:key.pem",
    ],
    cls=TargetCommand,
)
@click.argument("name")
@server_options
@click.option("--allow", multiple=True, metavar="TOOL", help="Allow only the named tools.")
@click.option("--deny", multiple=True, metavar="TOOL", help="Allow all but the named tools.")
@click.option("--disabled", is_flag=True, help="Do not offer it to harnesses yet.")
@unconfined_option
@change_options
def add(
    cli: Invocation,
    name: str,
    allow: Sequence[str],
    deny: Sequence[str],
    disabled: bool,
    unconfined: bool,
    **options: Any,
) -> None:
    if not options["target"]:
        raise click.UsageError("Give a URL, or -- and a command.")
    if allow and deny:
        raise click.UsageError("Give --allow or --deny, not both.")
    verdict: Verdict = "allow" if allow else "deny"
    check_tool_names(allow or deny, name, verdict)
    draft = draft_from(name, options, variables=())
    entry = draft.new_server() | {"enabled": not disabled}
    if allow or deny:
        entry |= exact_policy_patch(verdict, allow or deny)
    with about_one_server():
        consequences = cli.client.add_servers([entry], dry_run=True).consequences or []
    new, notes = shapes.convert(entry, ConfiguredServer), list[str]()
    if not unconfined:
        new, notes = with_default_limit(new, cli.client.get_status(usage=False))
    if cli.dry_run:
        _say_notes(cli, notes)
    with confirming(cli, [*consequences, *draft.exposure(name)]):
        cli.client.add_servers([new])
    server = cli.client.get_server(name)
    cli.report(server, f"Added {name} ({server.transport}, {wording.policy(server.tool_policy)}).")
    _say_notes(cli, notes)
    if not cli.as_json:
        overrides = new.settings and new.settings.oauth
        needs_person = not overrides or overrides.grant == "authorization_code"
        step = "login" if server.authentication == "oauth" and needs_person else "check"
        output.note(f"Next: `paddock {step} {name}`")


def _say_notes(cli: Invocation, notes: list[str]) -> None:
    for note in notes:
        (output.note if cli.as_json else output.say)(wording.sentence(one_line(note)))


@command(
    "edit",
    "Change a server's definition, secrets or settings.\n\n"
    "What is not named stays. Secret variables and headers cannot be read back, so giving one "
    f"replaces them all; `paddock rotate` changes one. Open sessions are fenced.\n\n{SOURCES}",
    examples=[
        "paddock edit git -- uvx mcp-server-git --repository /workspace",
        "paddock edit search --set LOG_LEVEL=debug --unset REGION",
        "paddock edit browser --isolation session --pin-tools",
        "paddock edit tracker --oauth-override authorizationParams.audience=tracker",
    ],
    cls=TargetCommand,
)
@server_argument
@click.option("--name", metavar="NAME", help="A new name.")
@server_options
@change_options
def edit(cli: Invocation, server: str, name: str | None, **options: Any) -> None:
    if name is None and all(value in (None, ()) for value in options.values()):
        raise click.UsageError("Say what to change.")
    # A wrong name should fail before the prompt for a secret appears.
    current = cli.config(server)
    draft = draft_from(name, options, current.settings.env or ())
    notes: list[str] = []

    def patch_for(config: ServerConfig) -> MergePatch:
        patch = draft.patch(config)
        if config.confinement.files:
            patch, notes[:] = with_limit_updated(config, patch, cli.client.get_status(usage=False))
        if cli.dry_run:
            _say_notes(cli, notes)
        return patch

    changed = change_server(cli, current.id, patch_for, draft.exposure(current.name))
    after = cli.client.get_server(changed.after.id)
    if after.revision != changed.before.revision:
        outcome = f"is now at revision {after.revision}"
    else:
        outcome = "is changed, and its sessions go on" if changed.differs else "is unchanged"
    cli.report(after, f"{after.name} {outcome}.")
    _say_notes(cli, notes)


@command("remove", DELETE_SERVER.summary, examples=["paddock remove git", "paddock remove -y git"])
@server_argument
@yes_option
def remove(cli: Invocation, server: str) -> None:
    """Asks first if credentials are stored."""
    found = cli.server(server)
    if found.credential_configured:
        cli.confirm(f"this drops the stored credentials of {found.name}")
    cli.client.delete_server(found.id)
    cli.report(None, f"Removed {found.name}.")
