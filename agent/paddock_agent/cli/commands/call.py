"""`call`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

import click
from msgspec import Raw

from paddock_agent.cli.support import arguments, output
from paddock_agent.cli.support.completers import allowed_tool_names, argument_names, server_argument
from paddock_agent.cli.support.invocation import Invocation, command
from paddock_agent.client.blocking_gateway import open_session
from paddock_agent.frontend import input_schemas
from paddock_agent.frontend.wording import did_you_mean
from paddock_protocol import rawjson


@command(
    "call",
    examples=[
        "paddock call time get_current_time timezone=Asia/Tokyo",
        "paddock call git git_add repo_path=/workspace files=a.py files=b.py",
        """paddock call git git_log '{"repo_path": "/workspace", "max_count": 3}'""",
        "paddock call git git_log --input arguments.json --json",
    ],
)
@server_argument
@click.argument("tool", shell_complete=allowed_tool_names)
@click.argument("words", nargs=-1, metavar="[KEY=VALUE]...", shell_complete=argument_names)
@click.option(
    "--input", "file", type=click.File("rb"), help="A JSON object of arguments; - for stdin."
)
def call(
    cli: Invocation, server: str, tool: str, words: Sequence[str], file: BinaryIO | None
) -> int:
    """Call a tool as a harness would, through the policy.

    KEY=VALUE takes the type that the tool's schema gives; repeat a KEY for an array. KEY:=JSON and
    a whole JSON object are sent as they are. There is no time limit, and Ctrl-C cancels the call.
    --json prints the result exactly.

    A VALUE is a string if the schema allows one. If the schema gives no type, it is JSON if it
    parses. KEY=VALUE overrides the members of a whole object. Progress goes to standard error. A
    tool that needs sampling or elicitation has to be tried from a harness.
    """
    base = arguments.json_object(file.read(), "--input") if file else {}
    with (
        output.spinner(f"Calling {tool}") as show,
        open_session(cli.runtime_dir, server) as session,
    ):
        schemas = {each["name"]: each.get("inputSchema") for each in session.list_tools()}
        given = base | arguments.parse(words, schemas.get(tool))
        if not cli.as_json:
            _warn_of_misspelling(tool, given, schemas)
        on_progress = functools.partial(_progress, show, tool)
        result = session.request("tools/call", {"name": tool, "arguments": given}, on_progress)
    fields = rawjson.members_or_none(result)
    failed = rawjson.get(fields, "isError") is True
    if cli.as_json:
        output.say_json(result, indent=0)
        return int(failed)
    blocks = rawjson.get(fields, "content", rawjson.ANY_NUMBER)
    for block in blocks if isinstance(blocks, list) else []:
        output.say(_block_text(block))
    if not blocks and "structuredContent" in fields:
        output.say_json(rawjson.get(fields, "structuredContent", rawjson.ANY_NUMBER))
    if failed:
        output.error(f"the tool failed; `paddock tools {server} {tool}` describes it")
    return int(failed)


def _warn_of_misspelling(tool: str, given: dict[str, Raw], schemas: dict[str, Any]) -> None:
    """This only warns, since a server may accept tools and arguments that it does not list."""
    if tool not in schemas and (question := did_you_mean(tool, schemas)):
        output.warn(f"`{tool}` is not among the allowed tools; {question}")
    if declared := input_schemas.properties(schemas.get(tool)):
        for key in sorted(given.keys() - declared.keys()):
            advice = did_you_mean(key, declared) or f"it has {', '.join(declared)}"
            output.warn(f"{tool} lists no argument `{key}`; {advice}")


def _progress(show: Callable[[str], None], tool: str, progress: dict[str, Any]) -> None:
    amount = "/".join(
        f"{round(value, 3):g}" if isinstance(value, float) else str(value)
        for value in (progress.get("progress"), progress.get("total"))
        if value is not None
    )
    message = progress.get("message") or ""
    # While a call waits for approval, the daemon reports amounts that are all but zero.
    show(f"{tool}: {message}" if message and amount == "0" else f"{tool}: {amount} {message}")


def _block_text(block: object) -> str:
    match block:
        case {"text": str(text)} | {"resource": {"text": str(text)}}:
            return text.removesuffix("\n")
        case {"type": "resource_link", "uri": uri}:
            return f"[link: {uri}]"
        case {"mimeType": kind} | {"resource": {"mimeType": kind}} | {"type": kind}:
            return f"[{kind}; --json gives the data]"
    return "[unknown content; --json gives it]"
