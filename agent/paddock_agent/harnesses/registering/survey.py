"""Which of a harness's own entries are servers that Paddock now serves.

Theory of operation. With harness access alone, a server is known by its name and by a digest of its
command or URL. Its variables and headers are not, and two entries that differ only in those may be
two databases. Retiring an entry destroys its credentials, so it takes a sure match:

- the very name under which the server is to be registered, since only one entry can have it;
- the name that an import gives the entry, unless its command or URL is known to be another;
- the same command or URL, if the entry has nothing else that could tell the two apart.

An entry that matches only in part is kept and reported. So is a sure match whose credentials
Paddock does not hold, which `safekeeping` decides.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, NamedTuple

from paddock_agent.harnesses.common.launchers import registered_dir, runs_paddock
from paddock_agent.harnesses.common.projects import is_offered_in
from paddock_agent.harnesses.common.setup import (
    ConfigFile,
    HarnessSetup,
    Scope,
)
from paddock_agent.harnesses.importing.entries import (
    Secrets,
    destinations_of,
    facts_of,
    is_switched_on,
    secrets_of,
)
from paddock_agent.harnesses.importing.sources import (
    Source,
    effective_entry,
    scopes_of,
    variables_of,
)
from paddock_agent.harnesses.importing.steps import assign_names, points_at_paddock, stem_of
from paddock_agent.harnesses.interface import Harness
from paddock_agent.harnesses.table import DIALECTS, HARNESSES, URL_KEYS
from paddock_protocol.hello import ServerDestination

# Any other field may set an entry apart from another with the same command or URL, as a login does.
_PLAIN_FIELDS: Final = frozenset(
    {"type", "command", "args", *URL_KEYS}
    | {key for dialect in DIALECTS for key in dialect.rule_fields}
    | {key for harness in HARNESSES.values() for key in harness.time_limits}
)


class DaemonServers(NamedTuple):
    """The daemon's servers, the names that get an entry, and the address of its HTTP face."""

    servers: Sequence[ServerDestination] = ()
    registering: Collection[str] = ()
    mcp_url: str | None = None


@dataclass(frozen=True, eq=False)
class ForeignEntry:
    """An entry that Paddock did not write. It matches `server`; `doubt` says why that is unsure."""

    file: ConfigFile
    scope: Scope
    name: str
    # As the harness reads it: merged with the entries of the same name in other files.
    entry: Any
    # False if it already goes through Paddock, as by its HTTP address.
    is_direct: bool
    # The digest of each form that its command or URL can take. Empty if that is unreadable.
    digests: Collection[str] = ()
    secrets: Secrets | None = None
    server: str | None = None
    doubt: str | None = None

    @property
    def keys(self) -> tuple[str, ...]:
        return (*self.scope.keys, self.name)

    @property
    def written(self) -> dict[str, Any]:
        entry = self.scope.entries[self.name]
        return entry if isinstance(entry, dict) else {}

    @property
    def counts_here(self) -> bool:
        return not self.scope.elsewhere and not self.file.layer.optional

    @property
    def where(self) -> str:
        project = f" for {self.scope.keys[1]}" if len(self.scope.keys) > 2 else ""
        return f"`{self.name}` in {self.file.path}{project}"

    @property
    def has_destination(self) -> bool:
        return isinstance(self.entry, dict) and any(map(self.entry.get, ("command", *URL_KEYS)))

    @property
    def distinguishing_fields(self) -> dict[str, Any]:
        fields = self.entry if isinstance(self.entry, dict) else {}
        values = fields | {"secrets": self.secrets}
        return {key: value for key, value in values.items() if value and key not in _PLAIN_FIELDS}


def direct_entries(harness: Harness, setup: HarnessSetup) -> list[ForeignEntry]:
    """The enabled entries that the harness starts without Paddock."""
    restrictions = harness.restrictions(setup)
    return [
        found
        for found in survey(harness, setup, DaemonServers())
        if found.counts_here and found.has_destination and not only_has_rules(harness, found)
        if is_switched_on(found.entry)
        if restrictions.enables(
            facts_of(found.name, found.entry, found.file.layer.owner == "project")
        )
    ]


def only_has_rules(harness: Harness, found: ForeignEntry) -> bool:
    """Whether the entry only adds rules to one in another file, and names no server itself."""
    rules = {*harness.rule_fields, *harness.time_limits}
    return harness.merges_entries and bool(found.written) and found.written.keys() <= rules


def survey(harness: Harness, setup: HarnessSetup, served: DaemonServers) -> list[ForeignEntry]:
    found = [_check_project(each, setup, served) for each in _entries(harness, setup, served)]
    registered = {
        name
        for _, scope in scopes_of(harness, setup)
        for name, entry in scope.entries.items()
        if registered_dir(name, entry)
    }
    return [_check_against_others(each, found, registered) for each in found]


def _entries(
    harness: Harness, setup: HarnessSetup, served: DaemonServers
) -> Iterator[ForeignEntry]:
    names = {server.name for server in served.servers}
    scopes = list(scopes_of(harness, setup))
    for file, scope in scopes:
        project = scope.elsewhere or setup.place.folder
        beside = [other for owner, other in scopes if owner is file and not other.elsewhere]
        imported_as = assign_names(
            {n for each in (scope, *beside) for n, e in each.entries.items() if not runs_paddock(e)}
        )
        there = HarnessSetup(replace(setup.place, folder=project), setup.files)
        variables = variables_of([harness], there, file)
        for name, written in scope.entries.items():
            if registered_dir(name, written):
                continue
            entry = effective_entry(harness, setup, file, name, written)
            found = ForeignEntry(
                file, scope, name, entry, not points_at_paddock(written, served.mcp_url)
            )
            if found.is_direct:
                # A project's file may have been imported from where it is, above the folder.
                above = setup.place.folders_from(None)
                folders = (project, *(each for each in above if each in file.path.parents[:2]))
                sources = [Source({name: entry}, each, variables, [], []) for each in folders]
                digests = {digest for each in sources for digest in destinations_of(each, name)}
                readings = (secrets_of(each, name) for each in reversed(sources))
                secrets = next((each for each in readings if each is not None), None)
                found = replace(found, digests=digests, secrets=secrets)
            if name in served.registering and found.counts_here:
                yield replace(found, server=name)
            elif found.is_direct:
                alike = [each.name for each in served.servers if each.digest in found.digests]
                named = imported_as[name] if imported_as[name] in names else None
                yield _match_server(found, named, alike if found.digests else None)


def _match_server(found: ForeignEntry, named: str | None, alike: list[str] | None) -> ForeignEntry:
    """`named` is the server named as an import would name it; `alike` share its destination."""
    if named and (alike is None or named in alike):
        return replace(found, server=named)
    numbered = re.compile(rf"{re.escape(stem_of(found.name))}(-\d+)?")
    renamed = next(filter(numbered.fullmatch, alike or ()), None)
    if renamed and found.name != stem_of(found.name):
        return replace(found, server=renamed)
    if alike:
        doubt = "it has the same command or URL, but may have other credentials"
        return replace(found, server=alike[0], doubt=doubt if found.distinguishing_fields else None)
    if named:
        return replace(found, server=named, doubt="it has that name, but another command or URL")
    return found


def _check_project(found: ForeignEntry, setup: HarnessSetup, served: DaemonServers) -> ForeignEntry:
    """Add a doubt if the entry is read in a project where its server is not offered."""
    project = next((each.project for each in served.servers if each.name == found.server), None)
    is_local = len(found.scope.keys) > 2 or found.file.layer.owner == "project"
    folder = (found.scope.elsewhere or setup.place.folder) if is_local else None
    if found.doubt or is_offered_in(folder, project):
        return found
    return replace(found, doubt=f"Paddock offers that server only in {project}")


def _check_against_others(
    found: ForeignEntry, everything: list[ForeignEntry], registered: set[str]
) -> ForeignEntry:
    """Add a doubt if another entry matches the same server, and may have other credentials."""
    if found.doubt or not found.server or not found.distinguishing_fields:
        return found
    matches = [each for each in everything if each.server == found.server and not each.doubt]
    here = [each for each in matches if each.counts_here]
    if found.counts_here:
        same_owner = (each for each in here if each.file.layer.owner == found.file.layer.owner)
        if found.secrets and any(
            each.secrets and each.secrets != found.secrets for each in same_owner
        ):
            doubt = "another entry for it has other credentials, and Paddock has only one set"
            return replace(found, doubt=doubt)
        return found
    # On a later run the imported entry is gone, so there is nothing to compare this one with.
    imported = here or (matches if found.server not in registered else [])
    if imported and all(
        each.distinguishing_fields == found.distinguishing_fields for each in imported
    ):
        return found
    advice = f" (if not, give --project {found.scope.elsewhere})" if found.scope.elsewhere else ""
    return replace(found, doubt=f"it may have other credentials{advice}")
