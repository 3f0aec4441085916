"""An event as people read it."""

from paddock_agent.cli.support import output, wording
from paddock_agent.cli.support.callers import author_in_words, caller_in_words
from paddock_agent.cli.support.output import Cell, Styled
from paddock_protocol import rawjson
from paddock_protocol.changes import Change
from paddock_protocol.status import Event


def event_details(event: Event) -> list[Cell]:
    """All but its time and its type, each part after two spaces."""
    details: list[Cell | None] = [
        Styled(output.one_line(event.server), "cyan") if event.server else None,
        f"revision {event.revision}" if event.revision and not event.tool else None,
        event.tool and output.one_line(event.tool),
        wording.state(event.outcome) if event.outcome else None,
        None if event.duration_ms is None else f"{event.duration_ms:.0f} ms",
        None if event.arguments is None else _json(event.arguments),
        Styled(f"{event.missed} missing", "yellow") if event.missed else None,
        event.message and output.one_line(event.message),
        None if event.type == "server.created" else "; ".join(map(_change, event.changes or ())),
        event.call_id,
        Styled(f"from {caller_in_words(event.caller)}", "dim") if event.caller else None,
        Styled(f"in {', '.join(event.runs)}", "dim") if event.runs else None,
        Styled(f"by {author_in_words(event.by)}", "dim") if event.by else None,
    ]
    return [part for detail in details if detail for part in ("  ", detail)]


def _change(change: Change) -> str:
    before, after = (
        _json(each) if each not in (None, []) else "" for each in (change.before, change.after)
    )
    if before and after:
        return f"{change.field}: {before} to {after}"
    return change.field + (f": {after} added" if after else f": {before} removed" if before else "")


def _json(value: object) -> str:
    return rawjson.encode(value).decode()
