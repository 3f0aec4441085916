"""The files that a harness reads when it starts in one folder, and the servers in them."""

import contextlib
import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, Literal, NamedTuple, TypeGuard

from paddock_agent.harnesses.formats.documents import Document, JsonDocument, TomlDocument
from paddock_agent.harnesses.formats.files import ConfigError, read_text

Table = Mapping[str, Any]

# The YAML fields that cannot deny a tool. A skill's `allowed-tools` only saves a prompt.
_HARMLESS_FIELD: Final = re.compile(
    r"^(name|description|when_to_use|argument-hint|allowed-tools):.*\n([ \t-].*\n|\s*\n)*",
    re.MULTILINE,
)


@dataclass(frozen=True)
class HarnessPlace:
    """Where a harness is started, which decides the files that it reads."""

    home: Path
    folder: Path
    environ: Mapping[str, str]

    def path_from(self, variable: str, usual: Path) -> Path:
        """Return the path in `variable`, or `usual` if that is unset or empty."""
        value = self.environ.get(variable)
        return Path(value).absolute() if value else usual

    @property
    def checkout(self) -> Path | None:
        """The top of the git working tree that the folder is in."""
        folders = (self.folder, *self.folder.parents)
        return next((each for each in folders if os.path.exists(each / ".git")), None)

    @property
    def repository(self) -> Path | None:
        """Like `checkout`, but a linked worktree leads to the checkout that it was made from."""
        top = self.checkout
        if top and os.path.isfile(top / ".git"):
            own = top / read_text(top / ".git").removeprefix("gitdir:").strip()
            if os.path.isfile(own / "commondir"):
                common = (own / read_text(own / "commondir").strip()).resolve()
                return common.parent if common.name == ".git" else common
        return top

    def folders_from(self, top: Path | None) -> list[Path]:
        """List the folders from `top`, or from the root, down to this one."""
        folders = [*reversed(self.folder.parents), self.folder]
        return folders[folders.index(top) :] if top else folders


class Layer(NamedTuple):
    """A file that a harness reads if it exists. Paddock edits only the user's by default."""

    path: Path
    owner: Literal["user", "project", "administrator"]
    holds_servers: bool = True
    # True if the harness reads it only sometimes, as it does a profile.
    optional: bool = False

    def exists(self) -> bool:
        return os.path.isfile(self.path)

    def read(self) -> "ConfigFile":
        syntax = TomlDocument if self.path.suffix == ".toml" else JsonDocument
        return ConfigFile(self, syntax.read(self.path))

    def data_if_readable(self) -> Table:
        """Read the file to find further layers. If it is broken, `read` reports that later."""
        with contextlib.suppress(ConfigError):
            return self.read().data if self.exists() else {}
        return {}


class ConfigFile(NamedTuple):
    layer: Layer
    document: Document

    @property
    def path(self) -> Path:
        return self.layer.path

    @property
    def data(self) -> Table:
        return self.document.data


@dataclass(frozen=True)
class HarnessSetup:
    """All of a harness's files in one place. Each of `files` overrides those before it."""

    place: HarnessPlace
    files: list[ConfigFile]

    @property
    def settings(self) -> list[Table]:
        return [file.data for file in self.files]


class Scope(NamedTuple):
    """A table of entries, at `keys` in its file. `elsewhere` is set if it is another project's."""

    keys: tuple[str, ...]
    entries: Table
    elsewhere: Path | None = None


def scopes_at(data: Table, *keys: str) -> list[Scope]:
    entries = value_at(data, *keys)
    return [Scope(keys, entries)] if holds_entries(entries) else []


def value_at(data: Any, *keys: str | int) -> Any:
    """Follow the keys and indexes into `data`. Return None if one is missing."""
    for key in keys:
        data = data.get(key) if isinstance(data, Mapping) else dict(members(data)).get(key)
    return data


def members(value: object) -> Iterator[tuple[Any, Any]]:
    """The items of a table by key, or of a list by index. Any other value has none."""
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list):
        yield from enumerate(value)


def is_entry(value: object) -> bool:
    return isinstance(value, dict) and any(
        isinstance(value.get(key), str | list) for key in ("command", "url")
    )


def holds_entries(value: object) -> TypeGuard[Table]:
    """True for a table of servers, and false for a server that is itself called, say, `servers`."""
    return isinstance(value, dict) and not is_entry(value)


def deep_merged(tables: Iterable[Table]) -> dict[str, Any]:
    """Tables are merged at every depth. Any other value replaces the one before it."""
    result: dict[str, Any] = {}
    for table in tables:
        for key, value in table.items():
            both = isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = deep_merged([result[key], value]) if both else value
    return result


def files_in(folders: Iterable[Path], pattern: str) -> list[Path]:
    """List the matching files of each folder. A folder that cannot be read is skipped."""
    return [
        folder / name
        for folder in dict.fromkeys(folders)
        for name in sorted(glob.glob(pattern, root_dir=folder, recursive=True))
    ]


def front_matters(paths: Iterable[Path]) -> dict[str, str]:
    """Return the fields of each Markdown file's front matter that may hold rules, by its path."""
    found = {}
    for path in filter(os.path.isfile, paths):
        with contextlib.suppress(ConfigError):
            if block := re.match(r"\W*?---(.*?)^---", read_text(path), re.DOTALL | re.MULTILINE):
                found[str(path)] = _HARMLESS_FIELD.sub("", block[1])
    return found


def known_projects(table: object) -> list[Path]:
    """The folders in a harness's table of projects, which has a member for each."""
    return [path for key, _ in members(table) if (path := Path(str(key))).is_absolute()]


def distinct_layers(layers: Iterable[Layer]) -> list[Layer]:
    """Keep the first layer for each file. In HOME, the user's files look like a project's too."""
    found: dict[str, Layer] = {}
    for layer in layers:
        found.setdefault(os.path.realpath(layer.path), layer)
    return list(found.values())
