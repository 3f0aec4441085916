"""`calls` and `cancel`."""

from collections.abc import Sequence

import click

from paddock_agent.cli.support import output, wording
from paddock_agent.cli.support.callers import caller_in_words
from paddock_agent.cli.support.invocation import Invocation, command
from paddock_protocol import shapes
from paddock_protocol.operations import LIST_CALLS


@command("calls", LIST_CALLS.summary, examples=["paddock calls"])
def calls(cli: Invocation) -> None:
    in_flight, now = cli.client.list_calls(), shapes.now()
    if cli.as_json:
        output.say_json(in_flight)
    elif not in_flight:
        output.note("No tool call is in flight.")
    else:
        rows = [
            (
                *(call.id, call.server, call.tool, wording.state(call.state)),
                *(wording.span(now - call.since), caller_in_words(call.caller)),
            )
            for call in in_flight
        ]
        output.table(["ID", "SERVER", "TOOL", "STATE", "FOR", "CALLER"], rows)


@command("cancel", examples=["paddock cancel call_3f9a1c0b7e42"])
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
def cancel(cli: Invocation, ids: Sequence[str]) -> None:
    """Cancel calls at their servers, and fail them.

    `paddock calls` shows their ids. A server may have done the work already.
    """
    for each in ids:
        cli.client.cancel_call(each)
        cli.report({"cancelled": each}, f"Cancelled {each}.")
