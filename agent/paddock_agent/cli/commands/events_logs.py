"""`events` and `logs`."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, Final, TypeVar

import click

from paddock_agent.cli.support import output, wording
from paddock_agent.cli.support.completers import server_argument
from paddock_agent.cli.support.invocation import Failure, Invocation, command
from paddock_agent.cli.support.output import Cell, Styled
from paddock_protocol.operations import GET_EVENTS, GET_LOGS
from paddock_protocol.status import Event, LogLine

Entry = TypeVar("Entry", Event, LogLine)

_TYPE_WIDTH: Final = 16


def _feed_options(function: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option(
            "--after", type=click.IntRange(0), default=0, metavar="SEQ", help="Skip up to this seq."
        ),
        click.option("-n", "--limit", type=click.IntRange(1), metavar="N", help="The newest N."),
        click.option("-f", "--follow", is_flag=True, help="Go on; with --json, as JSON Lines."),
    ):
        function = option(function)
    return function


@command(
    "events", GET_EVENTS.summary, examples=["paddock events -n 20", "paddock events -f --json"]
)
@_feed_options
def events(cli: Invocation, follow: bool, **window: Any) -> None:
    if follow:
        _follow(cli, cli.client.follow_events(**window), _event)
    else:
        _show(cli, cli.client.get_events(**window), _event, "No events.")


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
    cli: Invocation, entries: list[Entry], words: Callable[[Entry], list[Cell]], empty: str
) -> None:
    if cli.as_json:
        output.say_json(entries)
    elif not entries:
        output.note(empty)
    else:
        for entry in entries:
            output.say(*words(entry))


def _follow(
    cli: Invocation,
    feed: AbstractContextManager[Iterable[Entry]],
    words: Callable[[Entry], list[Cell]],
) -> None:
    with feed as entries:
        for entry in entries:
            if cli.as_json:
                output.say_json(entry, indent=0)
            else:
                output.say(*words(entry))
    raise Failure("cannot follow further: the daemon ended the stream; see `paddock status`")


def _event(event: Event) -> list[Cell]:
    details: list[Cell | None] = [
        Styled(output.one_line(event.server), "cyan") if event.server else None,
        f"revision {event.revision}" if event.revision and not event.tool else None,
        event.tool and output.one_line(event.tool),
        wording.state(event.outcome) if event.outcome else None,
        None if event.duration_ms is None else f"{event.duration_ms:.0f} ms",
        event.message and output.one_line(event.message),
        Styled(f"{event.missed} events are gone", "yellow") if event.missed else None,
    ]
    spaced = [part for detail in details if detail for part in ("  ", detail)]
    kind = Styled(event.type.ljust(_TYPE_WIDTH), "bold")
    return [Styled(f"{wording.moment(event.time)}  ", "dim"), kind, *spaced]


def _log_line(line: LogLine) -> list[Cell]:
    source = "" if line.stream == "stderr" else f"[{line.stream}] "
    stamp = f"{wording.moment(line.time)}  "
    text = line.text.replace("\n", "\n" + " " * len(stamp))
    return [Styled(stamp, "dim"), Styled(source, "cyan"), text]
