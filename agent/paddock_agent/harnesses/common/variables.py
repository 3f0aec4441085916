"""References such as `${NAME}`, and the values that fill them in."""

import io
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final, NamedTuple, NoReturn

from paddock_agent.harnesses.common.setup import HarnessPlace
from paddock_agent.harnesses.formats.files import BOM, ConfigError, read_text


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
    unset_is_empty: bool = False

    def value(self, name: str) -> str:
        if name not in self.environ and not self.unset_is_empty:
            raise Unset(name)
        return self.environ.get(name, "")

    def substitute(self, text: str, replace: Callable[[str], str]) -> str:
        """Replace all references in one pass, so that no value is taken for a reference."""
        return any_of(self.references).sub(lambda found: replace(found[0]), text)

    def resolve(self, written: str) -> str:
        for reference in self.references:
            if found := reference.match(written):
                return reference.resolve(found, self)
        return written

    def is_public(self, written: str) -> bool:
        found = BRACED.match(written)
        return found is not None and found[1] in (*self.predefined, "HOME")


def any_of(references: Iterable[Reference]) -> re.Pattern[str]:
    patterns = dict.fromkeys(each.pattern for each in references)
    return re.compile("|".join(patterns) or "(?!)", re.ASCII)


def expand_home(path: str) -> Path:
    return Path.home() / path[2:] if path == "~" or path.startswith("~/") else Path(path)


def read_env_file(path: Path, *, strict: bool = True) -> dict[str, str]:
    """Read a `.env` file, leaving references as text. If `strict`, a bad line is an error."""
    # This is slow to load, and most set-ups have no such file.
    from dotenv.parser import parse_stream

    text = _referred_text(path)
    variables = {}
    for line in parse_stream(io.StringIO(text, newline=None)):
        if line.error and strict:
            raise ConfigError(f"cannot parse {path}: near line {line.original.line}; correct it")
        if line.key and line.value is not None:
            variables[line.key] = line.value
    return variables


def editor_variables(place: HarnessPlace) -> dict[str, str]:
    return {
        "workspaceFolder": str(place.folder),
        "workspaceRoot": str(place.folder),
        "workspaceFolderBasename": place.folder.name,
        "userHome": str(place.home),
        "pathSeparator": "/",
        "/": "/",
    }


def _referred_text(path: Path) -> str:
    """Only a regular file is read, since a device or a pipe might never end."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise ConfigError(f"cannot read {path}: it is not a regular file")
    return read_text(path).removeprefix(BOM)


def _named(found: re.Match[str], variables: Variables) -> str:
    return variables.value(found[1])


def _braced(found: re.Match[str], variables: Variables) -> str:
    name, default = found.groups()
    if default is not None and not variables.environ.get(name):
        return default
    return variables.predefined.get(name) or variables.value(name)


def _braced_unless_unset(found: re.Match[str], variables: Variables) -> str:
    return variables.value(found[1]) if found[1] in variables.environ else _braced(found, variables)


def _input(found: re.Match[str], variables: Variables) -> str:
    """The editor would ask for `${input:api-key}`; the variable `API_KEY` answers instead."""
    return variables.value(re.sub(r"\W", "_", found[1]).upper())


def _editor_state(found: re.Match[str], variables: Variables) -> NoReturn:
    raise ConfigError(f"only the editor can fill in {found[0]}; write its value")


def _file_text(found: re.Match[str], variables: Variables) -> str:
    return _referred_text(variables.folder / expand_home(found[1])).strip()


# `${NAME}`, `${env:NAME}` and `${NAME:-default}`.
BRACED: Final = Reference(r"\$\{(?:env:)?([A-Za-z_]\w*|/)(?::-([^}]*))?\}", _braced)
# Claude Code and Gemini CLI have no `env:`, and use the default only for an unset variable.
PLAIN_BRACED: Final = Reference(r"\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}", _braced_unless_unset)
BARE: Final = Reference(r"\$([A-Za-z_]\w*)", _named)
IN_EDITORS: Final = (
    BRACED,
    Reference(r"\$\{input:([^}]+)\}", _input),
    Reference(r"\$\{(?:command|config|workspaceFolder):[^}]+\}", _editor_state),
)
WITHOUT_DOLLAR: Final = (
    Reference(r"\{env:([^}]+)\}", _named),
    Reference(r"\{file:([^}]+)\}", _file_text),
)
