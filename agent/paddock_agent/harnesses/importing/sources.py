"""Finding the server entries in a harness's file, whichever harness it belongs to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddock_agent.harnesses.common.config_file import ConfigFile, Scope, Table, is_entry
from paddock_agent.harnesses.common.restrictions import Restrictions
from paddock_agent.harnesses.common.variables import Reference, Variables
from paddock_agent.harnesses.formats.documents import read_document
from paddock_agent.harnesses.formats.files import ConfigError
from paddock_agent.harnesses.interface import USUAL_SERVERS_KEY
from paddock_agent.harnesses.table import DIALECTS


@dataclass(frozen=True)
class Source:
    """A file's entries by name, and what it takes to read them. `notes` concern the whole file."""

    entries: dict[str, Any]
    project: Path
    variables: Variables
    restrictions: Sequence[Restrictions]
    notes: list[str]


def read_source(path: Path, environ: Mapping[str, str], project: Path | None = None) -> Source:
    document = read_document(path)
    located = path.absolute()
    project = project.absolute() if project else _project_of(located, environ)
    file = ConfigFile(located, document.data, project, environ)
    notes = [f"`{key}` is given twice; the last one counts" for key in document.repeated_keys]
    try:
        notes += [note for dialect in DIALECTS for note in dialect.omissions(file)]
        scopes = _scopes(file)
        settings = [file.data, *(scope.settings for scope in scopes), *_settings_beside(file)]
        restrictions = [dialect.restrictions(settings) for dialect in DIALECTS]
    except ConfigError as error:
        raise ConfigError(f"cannot import {path}: {error}") from None
    unread = [place for dialect in DIALECTS for place in dialect.unread_rules(file)]
    notes += [f"not carried over: the rules in {place}" for place in unread]
    entries = {name: entry for scope in scopes for name, entry in scope.entries.items()}
    return Source(entries, project, _variables(file, entries), restrictions, notes)


def _project_of(path: Path, environ: Mapping[str, str]) -> Path:
    """The folder that a project's own file belongs to. A user's file serves the current one."""
    if any(path.parent.name in dialect.project_folders for dialect in DIALECTS):
        holder = path.parent.parent
    elif any(path.name in dialect.project_files for dialect in DIALECTS):
        holder = path.parent
    else:
        return Path.cwd()
    user_folders = [folder for dialect in DIALECTS for folder in dialect.user_folders(environ)]
    return Path.cwd() if holder in (Path.home(), *user_folders) else holder


def _scopes(file: ConfigFile) -> list[Scope]:
    """Of two entries with one name, that of the later scope counts."""
    if "version" in file.data and isinstance(file.data.get("servers"), list):
        raise ConfigError("it is Paddock's own export; use `paddock apply`")
    found = {scope.keys: scope for dialect in DIALECTS for scope in dialect.scopes(file)}
    # A nested scope outranks the top of the file, and there the usual key outranks the others.
    ranked = sorted(found, key=lambda keys: (len(keys), keys == (USUAL_SERVERS_KEY,)))
    scopes = [found[keys] for keys in ranked]
    if file.data and all(map(is_entry, file.data.values())):
        scopes.append(Scope((), file.data))
    if not scopes:
        known = [USUAL_SERVERS_KEY, *(dialect.servers_key for dialect in DIALECTS)]
        *first, last = (f"`{key}`" for key in dict.fromkeys(known))
        raise ConfigError(f"it has no {', '.join(first)} or {last}")
    return scopes


def _settings_beside(file: ConfigFile) -> list[Table]:
    """A path is one harness's. If two claim it, the later in the table has it."""
    claims = (dialect.settings_beside(file) for dialect in reversed(DIALECTS))
    return next(filter(None, claims), [])


def _variables(file: ConfigFile, entries: Table) -> Variables:
    references: list[Reference] = []
    predefined: dict[str, str] = {}
    for dialect in DIALECTS:
        if dialect.fills_references(file, entries):
            references += dialect.references
            predefined |= dialect.predefined_variables(file.project)
    return Variables(references, file.environ, predefined, file.path.parent)
