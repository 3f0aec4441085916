"""How a tool's definition has changed, as lines to show."""

import difflib
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from paddock_agent.cli.support import output
from paddock_agent.cli.support.output import Cell, Styled
from paddock_protocol.pins import PinChange

Path = tuple[str, ...]


def difference(change: PinChange) -> list[list[Cell]]:
    return list(_changed_leaves(change)) or [["  in a part that is redacted here"]]


def _changed_leaves(change: PinChange) -> Iterator[list[Cell]]:
    old, new = dict(_leaves(change.old or {})), dict(_leaves(change.new or {}))
    for path in old | new:
        before, after = old.get(path), new.get(path)
        if path and before != after and path != ("name",):
            yield ["  ", Styled(output.one_line(".".join(path)), "cyan")]
            if before is not None:
                yield _marked("-", "red", before, after or before)
            if after is not None:
                yield _marked("+", "green", after, before or after)


def _leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, str]]:
    """Each value as JSON, so that `"1"` differs from `1`, and blank lines hide nothing."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    else:
        yield path, msgspec.json.encode(value).decode()


def _marked(sign: str, colour: str, text: str, other: str) -> list[Cell]:
    """`text`, with the words that `other` lacks standing out."""
    words, others = re.split(r"\b", text), re.split(r"\b", other)
    return [
        Styled(f"    {sign} ", colour),
        *(
            Styled("".join(words[start:end]), colour if tag == "equal" else f"reverse {colour}")
            for tag, start, end, _, _ in difflib.SequenceMatcher(None, words, others).get_opcodes()
        ),
    ]
