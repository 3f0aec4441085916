"""The arguments of a held call, for the one who decides on it."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Final

from paddock_agent.cli.support.output import Cell, Styled

# Python takes these fillers and variation selectors for printable, though they show as nothing.
_BLANK: Final = re.compile("[\u034f\u115f\u1160\u3164\uffa0\ufe00-\ufe0f\U000e0100-\U000e01ef]")


def argument_lines(arguments: Mapping[str, object]) -> Iterator[list[Cell]]:
    for name, value in arguments.items():
        label = Styled(f"  {_visible(name) if name.isidentifier() else json.dumps(name)}:", "bold")
        if isinstance(value, str) and "\n" in value:
            # The bar keeps a line of the text from passing for another argument.
            yield [label, "".join(f"\n    | {_visible(line)}" for line in value.split("\n"))]
        else:
            yield [label, " ", _visible(json.dumps(value, ensure_ascii=False))]


def _visible(text: str) -> str:
    """Two paths that differ must not look the same."""
    hidden = {each for each in set(text) if not each.isprintable() or _BLANK.match(each)} - {"\t"}
    return text.translate({ord(each): ascii(each)[1:-1] for each in hidden})
