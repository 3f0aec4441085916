"""`events` and `logs`."""

import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, suppress
from datetime import datetime, timedelta
from typing import Any, Final, TypeVar

import click

from paddock_agent.cli.support import output
from paddock_agent.cli.support.completers import server_argument, server_names
from paddock_agent.cli.support.invocation import Failure, Invocation, command
from paddock_agent.cli.support.options import option_group, parse_seconds
from paddock_agent.frontend import wording
from paddock_agent.frontend.text import Cell, Styled
from paddock_protocol import shapes
from paddock_protocol.operations import GET_EVENTS, GET_LOGS
from paddock_protocol.status import Event, LogLine

Entry = TypeVar("Entry", Event, LogLine)

_TYPE_WIDTH: Final = 16

_feed_options: Final = option_group(
    click.option("-f", "--follow", is_flag=True, help="Wait for more; with --json, as JSON Lines."),
    click.option("-n", "--limit", type=click.IntRange(1), metavar="N", help="The newest N."),
    click.option(
        "--after", type=click.IntRange(0), default=0, metavar="SEQ", help="Skip up to this seq."
    ),
)


def _parse_time(_: click.Context, __: click.Parameter, text: str | None) -> datetime | None:
    if text is None:
        return None
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text).astimezone()
    ago = timedelta(seconds=min(parse_seconds(text, "--since"), time.time()))
    return shapes.now() - ago


@command(
    "events",
    GET_EVENTS.summary,
    examples=[
        "paddock events -n 20",
        "paddock events --tool move_file --mentions report.pdf",
        "paddock events --server github --type 'tool.*' --since 2h",
        "paddock events --project .",
        "paddock events -f --json",
    ],
)
@click.option("--server", metavar="SERVER", shell_complete=server_names, help="Only this one's.")
@click.option("--type", metavar="GLOB", help="Only these types, such as tool.denied.")
@click.option("--tool", metavar="GLOB", help="Only calls of these tools.")
@click.option("--run", metavar="ID", help="Only calls during this Run.")
@click.option(
    "--project",
    metavar="DIR",
    type=click.Path(resolve_path=True, readable=False),
    help="Only calls of the sessions in this folder.",
)
@click.option(
    "--parent-pid", type=click.IntRange(1), metavar="PID", help="Only calls of this harness."
)
@click.option("--mentions", metavar="TEXT", help="Only those with this text, as in an argument.")
@click.option(
    "--since", metavar="TIME", callback=_parse_time, help="Such as 10m, or an ISO 8601 time."
)
@click.option("--oldest", is_flag=True, help="Take the oldest after --after, not the newest.")
@_feed_options
def events(cli: Invocation, follow: bool, oldest: bool, **query: Any) -> None:
    """A call's event has its arguments if a rule with --record matched it."""
    query["order"] = "oldest" if oldest else "newest"
    if follow:
        _follow(cli, cli.client.follow_events(**query), _event)
    else:
        _show(cli, cli.client.get_events(**query), _event, "No events.")


@command("logs", GET_LOGS.summary, examples=["paddock logs git", "paddock logs git -f -n 10"])
@server_argument
@_feed_options
def logs(cli: Invocation, server: str, follow: bool, **window: Any) -> None:
    """Paddock's own remarks on the server, such as its exits, are marked [paddock]."""
    found = cli.server(server)
    if follow:
        _follow(cli, cli.client.follow_logs(found.id, **window), _log_line)
    else:
        empty = f"No log lines. `paddock check {found.name}` starts the server."
        _show(cli, cli.client.get_logs(found.id, **window), _log_line, empty)


def _show(
    cli: Invocation, entries: list[Entry], describe: Callable[[Entry], list[Cell]], empty: str
) -> None:
    if cli.as_json:
        output.say_json(entries)
    elif not entries:
        output.note(empty)
    else:
        for entry in entries:
            output.say(*describe(entry))


def _follow(
    cli: Invocation,
    feed: AbstractContextManager[Iterable[Entry]],
    describe: Callable[[Entry], list[Cell]],
) -> None:
    with feed as entries:
        for entry in entries:
            if cli.as_json:
                output.say_json(entry, indent=0)
            else:
                output.say(*describe(entry))
    raise Failure("cannot follow further: the daemon ended the stream; see `paddock status`")


def _event(event: Event) -> list[Cell]:
    kind = Styled(event.type.ljust(_TYPE_WIDTH), "bold")
    return [
        Styled(f"{wording.timestamp(event.time)}  ", "dim"),
        kind,
        *wording.event_details(event),
    ]


def _log_line(line: LogLine) -> list[Cell]:
    source = "" if line.stream == "stderr" else f"[{line.stream}] "
    stamp = f"{wording.timestamp(line.time)}  "
    text = line.text.replace("\n", "\n" + " " * len(stamp))
    return [Styled(stamp, "dim"), Styled(source, "cyan"), text]
