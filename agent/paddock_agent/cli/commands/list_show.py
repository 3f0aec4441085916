"""`list` and `show`."""

from collections.abc import Iterator

import click

from paddock_agent.cli.support import output
from paddock_agent.cli.support.completers import server_argument
from paddock_agent.cli.support.invocation import Invocation, command
from paddock_agent.frontend import protection, wording
from paddock_agent.frontend.text import Cell, Styled
from paddock_agent.frontend.upgrades import package_state
from paddock_protocol.config import ServerConfig
from paddock_protocol.operations import GET_SERVER, LIST_SERVERS
from paddock_protocol.servers import CredentialNames, Server
from paddock_protocol.settings import SETTINGS


@command("list", LIST_SERVERS.summary, examples=["paddock list", "paddock list --json"])
def list_(cli: Invocation) -> None:
    servers = cli.client.list_servers()
    if cli.as_json:
        output.say_json(servers)
    elif servers:
        headings = ["NAME", "TRANSPORT", "ENABLED", "POLICY", "LAST CHECK", "PROTECTION", "TARGET"]
        statuses = cli.client.get_status(usage=False).servers
        cells = {each.id: protection.summary(each) for each in statuses}
        output.table(headings, (_row(each, cells.get(each.id, "")) for each in servers))
    else:
        output.note(wording.NO_SERVERS)


@command("show", GET_SERVER.summary, examples=["paddock show git", "paddock show git --config"])
@server_argument
@click.option("--config", "whole", is_flag=True, help="Print its whole configuration, as JSON.")
def show(cli: Invocation, server: str, whole: bool) -> None:
    """Its settings, limits, rules and last check are shown too. Secrets never are."""
    if whole or cli.as_json:
        output.say_json(cli.config(server) if whole else cli.server(server))
        return
    found = cli.server(server)
    config = cli.client.get_config(found.id)
    status = cli.status_of(found.id)
    package = status and package_state(status)
    rules = (
        f"{number}. {wording.rule_summary(rule)}" for number, rule in enumerate(config.rules, 1)
    )
    output.fields(
        [
            *_definition(found, cli.client.get_credentials(found.id)),
            *([("Package", package)] if package else []),
            *_settings(config),
            *wording.limit_fields(config.confinement),
            *(("" if index else "Rules", rule) for index, rule in enumerate(rules)),
            *_last_check(cli, found),
        ]
    )


def _row(server: Server, protected: Cell) -> list[Cell]:
    policy = server.tool_policy
    return [
        server.name,
        server.transport,
        "yes" if server.enabled else Styled("no", "yellow"),
        "all" if policy.mode == "all" else f"{policy.mode} {len(policy.tools)}",
        wording.state(server.last_check.status) if server.last_check else wording.NOTHING,
        protected,
        wording.target(server),
    ]


def _definition(server: Server, names: CredentialNames) -> list[tuple[str, Cell]]:
    oauth = server.oauth
    pairs: dict[str, Cell | None] = {
        "Name": server.name,
        "Id": server.id,
        "Revision": str(server.revision),
        "Enabled": "yes" if server.enabled else "no",
        "Transport": server.transport,
        "URL" if server.url else "Command": wording.target(server),
        "Authentication": server.authentication,
        "OAuth client": oauth.client_id if oauth else None,
        "OAuth scopes": " ".join(oauth.scopes or []) if oauth else None,
        "Credentials": "stored" if server.credential_configured else "none",
        "Secrets": ", ".join(names.stored),
        "Missing": Styled(", ".join(names.missing), "red") if names.missing else None,
        "Policy": wording.policy(server.tool_policy),
    }
    return [(label, value) for label, value in pairs.items() if value]


def _settings(config: ServerConfig) -> Iterator[tuple[str, Cell]]:
    """The settings that apply to this kind of server or have been set. Defaults are dimmed."""
    for setting in SETTINGS:
        value = setting.value_in(config.settings)
        text = wording.setting_value(setting, value)
        if setting.kind == "number" and value and setting.metavar:
            text += f" {setting.metavar.lower()}"
        is_set = value != setting.default
        if text and (is_set or config.command or not setting.stdio_only):
            yield setting.label, text if is_set else Styled(text, "dim")


def _last_check(cli: Invocation, server: Server) -> list[tuple[str, Cell]]:
    check = server.last_check
    if not check:
        return [("Last check", f"none at this revision; run `paddock check {server.name}`")]
    tools = f", {wording.count(len(check.tools), 'tool')}" if check.status == "connected" else ""
    summary = f"{check.status}{tools} ({wording.timestamp(check.checked_at)})"
    message = check.message and wording.check_message(check, cli.status_of(server.id))
    return [("Last check", "\n".join(filter(None, [summary, message])))]
