"""A harness's file as it was read, and the places in it that hold servers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

from paddock_agent.harnesses.common.fields import Fields

Table = Mapping[str, Any]


@dataclass(frozen=True)
class Scope:
    """The entries to which `keys` lead. `settings` are any that it has besides the file's."""

    keys: tuple[str, ...]
    entries: Table
    settings: Table = field(default_factory=dict)


@dataclass(frozen=True)
class ConfigFile:
    """A file, with the project and the environment for which a harness would read it."""

    path: Path
    data: Table
    project: Path
    environ: Mapping[str, str]

    def scopes_at(self, key: str) -> list[Scope]:
        """The scope under a top-level key, if there is one."""
        entries = Fields(self.data).take(dict, key)
        return [] if entries is None else [Scope((key,), entries)]


def is_entry(value: object) -> bool:
    return isinstance(value, dict) and any(
        isinstance(value.get(key), str | list) for key in ("command", "url")
    )


def holds_entries(value: object) -> TypeGuard[Table]:
    """Tells a table of servers from a server that has the table's name."""
    return isinstance(value, dict) and not is_entry(value)
