"""References such as `${NAME}`, and the values that fill them in."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final, NamedTuple

from paddock_agent.harnesses.formats.files import ConfigError


class Unset(ConfigError):
    def __init__(self, name: str) -> None:
        super().__init__(f"the variable {name} is not set; export it and import again")
        self.name = name


class Reference(NamedTuple):
    """One form of reference. Patterns are joined into one, so their groups have no names."""

    pattern: str
    resolve: Callable[[re.Match[str], "Variables"], str]

    def match(self, text: str) -> re.Match[str] | None:
        return re.fullmatch(self.pattern, text, re.ASCII)


@dataclass(frozen=True)
class Variables:
    """The forms of reference that count in one file, and what they draw on."""

    references: Sequence[Reference]
    environ: Mapping[str, str]
    predefined: Mapping[str, str]
    folder: Path

    def value(self, name: str) -> str:
        if name not in self.environ:
            raise Unset(name)
        return self.environ[name]

    def substitute(self, text: str, replace: Callable[[str], str]) -> str:
        """In one pass, so that a value is never taken for a reference."""
        return any_of(self.references).sub(lambda found: replace(found[0]), text)

    def resolve(self, written: str) -> str:
        for reference in self.references:
            if found := reference.match(written):
                return reference.resolve(found, self)
        return written

    def is_reference(self, written: str) -> bool:
        return any(reference.match(written) for reference in self.references)

    def is_public(self, written: str) -> bool:
        found = BRACED.match(written)
        return found is not None and found[1] in (*self.predefined, "HOME")


def any_of(references: Iterable[Reference]) -> re.Pattern[str]:
    return re.compile("|".join(dict.fromkeys(each.pattern for each in references)), re.ASCII)


def expand_home(path: str) -> Path:
    return Path.home() / path[2:] if path == "~" or path.startswith("~/") else Path(path)


def _braced(found: re.Match[str], variables: Variables) -> str:
    name, default = found.groups()
    if default is not None and not variables.environ.get(name):
        return default
    return variables.predefined.get(name) or variables.value(name)


# `${NAME}`, `${env:NAME}` and `${NAME:-default}`, which several harnesses share.
BRACED: Final = Reference(r"\$\{(?:env:)?([A-Za-z_]\w*|/)(?::-([^}]*))?\}", _braced)
