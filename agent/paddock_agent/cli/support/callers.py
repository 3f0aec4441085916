"""Who made a call or a change, in words."""

from paddock_agent.cli.support import output
from paddock_protocol.callers import Caller
from paddock_protocol.changes import Author


def caller_in_words(caller: Caller) -> str:
    parts = [caller.client and output.one_line(caller.client), *_process(caller)]
    return ", ".join(filter(None, [*parts, f"session {caller.session}"]))


def author_in_words(author: Author) -> str:
    return ", ".join(_process(author)) or author.address or author.via


def _process(who: Caller | Author) -> list[str]:
    return [
        f"{key} {number}" for key in ("pid", "uid") if (number := getattr(who, key)) is not None
    ]
