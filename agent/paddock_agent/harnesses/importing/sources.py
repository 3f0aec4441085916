"""Finds a file's harness, the server entries in the file, and the harness's rules for them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from paddock_agent.harnesses.common.launchers import runs_paddock
from paddock_agent.harnesses.common.restrictions import Restrictions
from paddock_agent.harnesses.common.setup import (
    ConfigFile,
    HarnessPlace,
    HarnessSetup,
    Layer,
    Scope,
    deep_merged,
    distinct_layers,
)
from paddock_agent.harnesses.common.variables import Variables, editor_variables
from paddock_agent.harnesses.formats.documents import read_document
from paddock_agent.harnesses.formats.files import ConfigError, same_file
from paddock_agent.harnesses.interface import USUAL_SERVERS_KEY, Dialect, Harness
from paddock_agent.harnesses.table import DIALECTS


@dataclass(frozen=True)
class Source:
    """Entries by name, and what it takes to read them. `notes` concern the whole file."""

    entries: dict[str, Any]
    project: Path
    variables: Variables
    restrictions: Sequence[Restrictions]
    notes: list[str]
    # Whether the file is a project's.
    shared: bool = False
    # The entries for which the harness has an OAuth token.
    logins: Collection[str] = ()
    # The fields that `paddock harness --replace` moves into Paddock's entry.
    rule_fields: Collection[str] = ()
    # The user's entries and rules as the harness reads them outside any project.
    user_wide: "Source | None" = None
    # For each entry that only one project has, that project.
    scopes: Mapping[str, Path] = field(default_factory=dict)
    # Whether no harness finds the file by itself, so that it is not known where it is meant for.
    is_foreign: bool = False
    # The entries that replace one of the user's. They serve every project, but start in this one.
    overrides: Collection[str] = ()
    # Whether the daemon runs servers as the harness's user, so that they can follow its folder.
    can_follow: bool = True

    def lets_follow(self, name: str) -> bool:
        return self.can_follow and name not in self.overrides


def read_source(path: Path, environ: Mapping[str, str], project: Path | None = None) -> Source:
    document = read_document(path)
    path, data = path.absolute(), document.data
    if "version" in data and isinstance(data.get("servers"), list):
        raise ConfigError(f"cannot import {path}: it is Paddock's own export; use `paddock apply`")
    place = HarnessPlace(Path.home(), project.resolve() if project else Path.cwd(), environ)
    users = [dialect for dialect in DIALECTS if _is_user_file(path, dialect, place)]
    if not project and not users:
        place = HarnessPlace(place.home, _holder_of(path, place) or place.folder, environ)

    owners = users or [dialect for dialect in DIALECTS if dialect.is_at(path)]
    layers = [
        each for one in owners for each in (*one.layers(place), *one.layers_beside(path, place))
    ]
    if not any(owner.scopes(data, place) for owner in owners):
        owners += [dialect for dialect in DIALECTS if dialect.recognizes(path, data)]
    if not any(owner.scopes(data, place) for owner in owners) and "projects" not in data:
        known = [USUAL_SERVERS_KEY, *(dialect.servers_key for dialect in DIALECTS)]
        *first, last = (f"`{key}`" for key in dict.fromkeys(known))
        raise ConfigError(f"cannot import {path}: it has no {', '.join(first)} or {last}")

    layers = distinct_layers([*layers, Layer(path, "project")])
    file = ConfigFile(next(each for each in layers if same_file(each.path, path)), document)
    files = [
        file if layer is file.layer else layer.read()
        for layer in layers
        if layer is file.layer or (layer.exists() and not layer.optional)
    ]
    return _source_with_user_wide(owners, HarnessSetup(place, files), [file])


def read_users_source(
    harness: Harness, environ: Mapping[str, str], project: Path | None = None
) -> Source:
    """The servers in all of the user's own files, wherever the harness looks for those."""
    place = HarnessPlace(Path.home(), project.resolve() if project else Path.cwd(), environ)
    layers = [each for each in distinct_layers(harness.layers(place)) if each.exists()]
    files = [layer.read() for layer in layers if not layer.optional]
    own = [file for file in files if file.layer.owner == "user" and file.layer.holds_servers]
    if not own:
        raise ConfigError(f"cannot read {harness.user_file(place)}: there is no such file")
    return _source_with_user_wide([harness], HarnessSetup(place, files), own)


def effective_entry(
    dialect: Dialect, setup: HarnessSetup, file: ConfigFile, name: str, entry: Any
) -> Any:
    """An entry as the harness sees it: merged with those of the same name in other files.

    Files of another owner only add rules: the agent can write a project, and must not choose
    the command that gets the user's credentials.
    """
    if not isinstance(entry, dict):
        return entry
    if not dialect.merges_entries:
        return dialect.with_stored_secrets(name, entry, setup.place)
    namesakes = [
        (other, scope.entries[name])
        for other, scope in scopes_of(dialect, setup)
        if (other is file or not other.layer.optional)
        and isinstance(scope.entries.get(name), dict)
        and not runs_paddock(scope.entries[name])
    ]
    if runs_paddock(entry) or not any(each is entry for _, each in namesakes):
        return entry
    whole = deep_merged(each for _, each in namesakes)
    same_owner = deep_merged(
        each for other, each in namesakes if other.layer.owner == file.layer.owner
    )
    return same_owner | {key: whole[key] for key in dialect.rule_fields if key in whole}


def scopes_of(dialect: Dialect, setup: HarnessSetup) -> Iterator[tuple[ConfigFile, Scope]]:
    for file in setup.files:
        if file.layer.holds_servers:
            yield from ((file, scope) for scope in dialect.scopes(file.data, setup.place))


def variables_of(owners: Sequence[Dialect], setup: HarnessSetup, file: ConfigFile) -> Variables:
    return Variables(
        [reference for owner in owners for reference in owner.references],
        deep_merged(owner.environment(setup) for owner in owners),
        editor_variables(setup.place) if any(each.has_editor_variables for each in owners) else {},
        file.path.parent,
    )


def _source_with_user_wide(
    owners: Sequence[Dialect], setup: HarnessSetup, chosen: list[ConfigFile]
) -> Source:
    source = _source(owners, setup, chosen)
    if source.shared:
        return source
    root = replace(setup.place, folder=Path("/"))
    paths = {layer.path for owner in owners for layer in owner.layers(root)}
    files = [file for file in setup.files if file.path in paths or file in chosen]
    return replace(source, user_wide=_source(owners, HarnessSetup(root, files), chosen))


def _source(owners: Sequence[Dialect], setup: HarnessSetup, chosen: list[ConfigFile]) -> Source:
    notes = [
        f"`{key}` is given twice; the last one counts"
        for file in chosen
        for key in file.document.repeated_keys
    ]
    found = {
        (file.path, scope.keys): (owner, file, scope)
        for owner in reversed(owners)
        for file, scope in scopes_of(owner, setup)
    }
    entries: dict[str, Any] = {}
    scopes: dict[str, Path] = {}
    everywhere: set[str] = set()
    left_out: list[tuple[Scope, str]] = []
    for owner, file, scope in sorted(found.values(), key=lambda each: _rank(each[2])):
        home = _project_with(file, scope, setup.place)
        if not home and file.layer.owner != "project" and not scope.elsewhere:
            everywhere.update(name for name, e in scope.entries.items() if not runs_paddock(e))
        if scope.elsewhere:
            left_out.append((scope, f"another project; give --project {scope.elsewhere}"))
        elif file not in chosen:
            left_out.append((scope, f"{file.path}; import that file too"))
        else:
            for name, written in scope.entries.items():
                entry = effective_entry(owner, setup, file, name, written)
                if entries.get(name, entry) != entry and not runs_paddock(entries[name]):
                    notes.append(f"`{name}` has two entries; the one that the harness uses counts")
                entries[name] = entry
                scopes |= {name: home} if home else {}
    for scope, where in left_out:
        names = [name for name, entry in scope.entries.items() if not runs_paddock(entry)]
        if names := [name for name in names if scope.elsewhere or name not in entries]:
            notes.append(f"not imported: {', '.join(names)} of {where}")
    try:
        notes += [note for owner in owners for note in owner.omissions(setup)]
        restrictions = [owner.restrictions(setup) for owner in owners]
    except ConfigError as error:
        raise ConfigError(f"cannot import {chosen[0].path}: in its settings, {error}") from None
    variables = variables_of(owners, setup, chosen[0])
    shared = chosen[0].layer.owner == "project"
    logins = {name for owner in owners for name in owner.logins(setup.place)}
    rule_fields = [key for owner in owners for key in owner.rule_fields]
    project = setup.place.folder
    return replace(
        Source(entries, project, variables, restrictions, notes, shared, logins, rule_fields),
        scopes={name: home for name, home in scopes.items() if name not in everywhere},
        is_foreign=shared and not _holder_of(chosen[0].path, setup.place),
        overrides=everywhere.intersection(scopes),
    )


def _project_with(file: ConfigFile, scope: Scope, place: HarnessPlace) -> Path | None:
    """The one project in which the harness reads these entries, if there is one."""
    if len(scope.keys) > 2:
        return Path(scope.keys[1])
    if file.layer.owner == "project" and (holder := _holder_of(file.path, place)):
        return holder if place.folder.is_relative_to(holder) else place.folder
    return None


def _rank(scope: Scope) -> tuple[bool, bool]:
    """A project's own entries override the rest; then `mcpServers` overrides other keys."""
    return len(scope.keys) > 2, scope.keys == (USUAL_SERVERS_KEY,)


def _is_user_file(path: Path, dialect: Dialect, place: HarnessPlace) -> bool:
    layers = (each for each in dialect.layers(place) if each.owner != "project")
    return any(layer.holds_servers and same_file(layer.path, path) for layer in layers)


def _holder_of(path: Path, place: HarnessPlace) -> Path | None:
    """The folder that a project's own file belongs to. None for any other file."""
    if any(path.parent.name in dialect.project_folders for dialect in DIALECTS):
        holder = path.parent.parent
    elif any(path.name in dialect.project_files for dialect in DIALECTS):
        holder = path.parent
    else:
        return None
    return None if same_file(holder, place.home) else holder.resolve()
