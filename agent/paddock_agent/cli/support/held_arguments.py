"""The arguments of a held call, for the one who decides on it."""

import json
from collections.abc import Iterator, Mapping

from paddock_agent.cli.support.output import Cell, Styled


def argument_lines(arguments: Mapping[str, object]) -> Iterator[list[Cell]]:
    for name, value in arguments.items():
        label = Styled(f"  {name if name.isidentifier() else json.dumps(name)}:", "bold")
        if isinstance(value, str) and "\n" in value:
            # The bar keeps a line of the text from passing for another argument.
            yield [label, "".join(f"\n    | {line}" for line in value.split("\n"))]
        else:
            yield [label, " ", json.dumps(value, ensure_ascii=False)]
