"""Valid server names out of the ones that people give."""

import itertools
import re
import unicodedata
from collections.abc import Collection
from typing import Final

from paddock_protocol.servers import NAME_PATTERN

_LONGEST: Final = 48


def assign_names(given: Collection[str]) -> dict[str, str]:
    """A valid name stays. The result depends on `given` alone, so a second import agrees."""
    names = {name: name for name in given if re.fullmatch(NAME_PATTERN, name)}
    taken = set(names)
    for name in sorted(set(given) - taken):
        stem = stem_of(name)
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        choices = (stem[: _LONGEST - len(suffix)] + suffix for suffix in suffixes)
        names[name] = next(choice for choice in choices if choice not in taken)
        taken.add(names[name])
    return names


def stem_of(name: str) -> str:
    letters = unicodedata.normalize("NFKD", name).casefold()
    unaccented = "".join(letter for letter in letters if not unicodedata.combining(letter))
    stem = "-".join(re.findall(r"[a-z0-9_]+", unaccented))
    return stem if stem[:1].isalpha() else f"server-{stem}".rstrip("-")
