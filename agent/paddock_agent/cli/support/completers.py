"""Completion of server names, tool names and argument names, for `paddock shell` and for shells."""

import contextlib
import re
from collections.abc import Iterable
from typing import Any, Final

import click

from paddock_agent.client import Client, PaddockError, listings
from paddock_agent.frontend.input_schemas import properties

_TIMEOUT_SECONDS: Final = 10
# A shell puts a completion on the command line unquoted, and servers choose these words.
_PLAIN_WORD: Final = re.compile(r"[\w.:/@-]+=?")


def server_names(ctx: click.Context, _: click.Parameter, typed: str) -> list[str]:
    with contextlib.suppress(PaddockError), _client(ctx) as client:
        return _offered((server.name for server in client.list_servers()), typed)
    # Without control access, offer the servers that a harness sees.
    with contextlib.suppress(PaddockError, TimeoutError):
        servers = listings.list_servers(ctx.params["runtime_dir"], _TIMEOUT_SECONDS)
        return _offered((server.name for server in servers), typed)
    return []


def allowed_tool_names(ctx: click.Context, _: click.Parameter, typed: str) -> list[str]:
    return _offered((tool["name"] for tool in _allowed_tools(ctx)), typed)


def all_tool_names(ctx: click.Context, _: click.Parameter, typed: str) -> list[str]:
    with contextlib.suppress(PaddockError), _client(ctx) as client:
        listing = client.list_tools(ctx.params["server"])
        return _offered((tool.name for tool in listing.tools), typed)
    return []


def argument_names(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    given = {re.split(":?=", word)[0] for word in ctx.params[param.name or ""] or ()}
    for tool in _allowed_tools(ctx):
        if tool["name"] == ctx.params["tool"]:
            names = properties(tool.get("inputSchema"))
            return _offered((f"{name}=" for name in names if name not in given), typed)
    return []


def lease_ids(ctx: click.Context, _: click.Parameter, typed: str) -> list[str]:
    with contextlib.suppress(PaddockError), _client(ctx) as client:
        holders = client.get_status(usage=False).lock.holders
        return _offered((holder.id for holder in holders), typed)
    return []


server_argument: Final = click.argument("server", shell_complete=server_names)


def _client(ctx: click.Context) -> Client:
    return Client(ctx.params["runtime_dir"], timeout=_TIMEOUT_SECONDS, retry_seconds=0)


def _allowed_tools(ctx: click.Context) -> list[Any]:
    with contextlib.suppress(PaddockError, TimeoutError):
        runtime_dir, server = ctx.params["runtime_dir"], ctx.params["server"]
        return listings.list_tools(runtime_dir, server, _TIMEOUT_SECONDS)
    return []


def _offered(words: Iterable[str], typed: str) -> list[str]:
    return [word for word in words if word.startswith(typed) and _PLAIN_WORD.fullmatch(word)]
