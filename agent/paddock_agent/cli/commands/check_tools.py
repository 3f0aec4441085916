"""`check` and `tools`."""

from typing import Any

import click
import msgspec

from paddock_agent.cli.support import output
from paddock_agent.cli.support.completers import allowed_tool_names, server_argument
from paddock_agent.cli.support.installing import check_when_installed, showing_steps
from paddock_agent.cli.support.invocation import Failure, Invocation, command
from paddock_agent.client import PaddockError, listings
from paddock_agent.client.errors import UNREACHABLE
from paddock_agent.frontend import input_schemas, wording
from paddock_agent.frontend.text import Cell, Styled, one_line
from paddock_agent.frontend.wording import did_you_mean
from paddock_protocol.operations import CHECK_SERVER
from paddock_protocol.rules import effect_of
from paddock_protocol.servers import ToolListing

Tool = dict[str, Any]


@command("check", CHECK_SERVER.summary, examples=["paddock check git"])
@server_argument
def check(cli: Invocation, server: str) -> int:
    """If that fails, it says why and exits with 1. It works on a disabled server too."""
    found = cli.server(server)
    with showing_steps(cli, found, _waiting_for(found.name)):
        result = check_when_installed(cli, found)
    connected = result.status == "connected"
    if cli.as_json:
        output.say_json(result)
    elif connected:
        allowed = wording.count(len(result.tools), "tool")
        output.say(f"{found.name}: ", wording.state(result.status), f", {allowed} allowed")
        if result.message:
            output.say(Styled("Warning: ", "yellow"), result.message)
        _table(msgspec.to_builtins(result.tools))
    else:
        output.say(f"{found.name}: ", wording.state(result.status))
        status = cli.status_of(found.id)
        output.say(wording.check_message(result, status))
        if not wording.has_remedy(result, status):
            output.say(f"Next: {_next_step(found.name)}")
    return int(not connected)


@command(
    "tools", examples=["paddock tools git", "paddock tools git --all", "paddock tools git git_log"]
)
@server_argument
@click.argument("tool", required=False, shell_complete=allowed_tool_names)
@click.option("-a", "--all", "every", is_flag=True, help="Denied tools too; needs control access.")
def tools(cli: Invocation, server: str, tool: str | None, every: bool) -> None:
    """List the tools that a harness sees, or describe one."""
    with output.spinner(_waiting_for(server)):
        listing = _all_tools(cli, server) if every else None
        listed = msgspec.to_builtins(listing.tools) if listing else _allowed_tools(cli, server)
    by_name = {each["name"]: each for each in listed}
    if tool and tool not in by_name:
        scope = "" if every else "allowed "
        advice = did_you_mean(tool, by_name) or f"see `paddock tools {server} --all`"
        raise Failure(
            f"cannot describe `{tool}`: it is not among the {scope}tools of {server}; {advice}"
        )
    if cli.as_json:
        output.say_json(by_name[tool] if tool else listing or listed)
    elif tool:
        _describe(by_name[tool])
    else:
        _table(listed, *(["verdict"] if every else []), "effect")
        if not listed:
            others = "--all shows those that are denied, or offered only in another project"
            output.note("No tools." if every else f"No tools are allowed here; {others}.")
        if listing and listing.message:
            output.warn(wording.message_of(listing))


def _waiting_for(server: str) -> str:
    return f"Asking {server} (a first start can take a while)"


def _next_step(server: str) -> str:
    """The advice for a failure that has no remedy."""
    return f"`paddock logs {server}` may say more; `paddock edit {server}` changes the definition"


def _all_tools(cli: Invocation, server: str) -> ToolListing:
    found = cli.server(server)
    listing = cli.client.list_tools(found.id)
    if listing.status != "connected":
        why = wording.message_of(listing, _next_step(found.name))
        raise Failure(f"cannot list the tools of {found.name}: {why}")
    return listing


def _allowed_tools(cli: Invocation, server: str) -> list[Tool]:
    """List the tools as a harness would. Without harness access, use the control API."""
    try:
        listed = listings.list_tools(cli.runtime_dir, server)
        return [tool if cli.as_json else tool | {"effect": effect_of(tool)} for tool in listed]
    except PaddockError as as_harness:
        if as_harness.code != UNREACHABLE:
            raise
        try:
            listing = _all_tools(cli, server)
        except PaddockError as as_operator:
            raise (as_harness if as_operator.code == UNREACHABLE else as_operator) from None
    return [msgspec.to_builtins(tool) for tool in listing.tools if tool.allowed]


def _table(listed: list[Tool], *columns: str) -> None:
    def row(tool: Tool) -> list[Cell]:
        states = [wording.state(tool.get(column, "-")) for column in columns]
        return [tool["name"], *states, str(tool.get("description") or "")]

    if listed:
        output.table(["TOOL", *map(str.upper, columns), "DESCRIPTION"], map(row, listed))


def _describe(tool: Tool) -> None:
    output.say(Styled(one_line(tool["name"]), "bold"))
    if description := tool.get("description"):
        output.say(str(description).strip())
    schema = tool.get("inputSchema")
    required = schema.get("required") if isinstance(schema, dict) else None
    rows = [
        [
            name,
            " or ".join(input_schemas.types_of(declared, schema)) or "any",
            "yes" if isinstance(required, list) and name in required else "no",
            _remarks(declared),
        ]
        for name, declared in input_schemas.properties(schema).items()
    ]
    if rows:
        output.say()
        output.table(["ARGUMENT", "TYPE", "REQUIRED", "DESCRIPTION"], rows, wrap=True)


def _remarks(declared: object) -> str:
    if not isinstance(declared, dict):
        return ""
    values = [
        f"[{label}: {msgspec.json.encode(declared[key]).decode()}]"
        for key, label in (("enum", "one of"), ("default", "default"))
        if declared.get(key) is not None
    ]
    return " ".join([str(declared.get("description") or ""), *values])
