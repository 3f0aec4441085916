"""What an import does with each entry, and under which name. It never changes a server."""

import itertools
import re
import shlex
import unicodedata
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final, Literal
from urllib.parse import urlsplit

from paddock_agent.harnesses.common.launchers import runs_paddock
from paddock_agent.harnesses.common.projects import is_offered_in
from paddock_agent.harnesses.formats.files import ConfigError, NotImportable
from paddock_agent.harnesses.importing.entries import destinations_of, read_entry
from paddock_agent.harnesses.importing.sources import Source
from paddock_agent.harnesses.table import DIALECTS, URL_KEYS
from paddock_protocol.config import ConfiguredServer, ServerConfig
from paddock_protocol.destinations import destination_of
from paddock_protocol.servers import NAME_PATTERN, Server

_LONGEST_NAME: Final = 48
_DEFAULT_MCP_PORT: Final = 7421
_LOCAL_FACE: Final = re.compile(r"(?i)http://(?:localhost|127\.0\.0\.1|\[::1\]):(\d+)/mcp/.")
_RULE_FIELDS: Final = {field for dialect in DIALECTS for field in dialect.rule_fields}

Outcome = Literal["new", "present", "skipped", "invalid"]


@dataclass(frozen=True)
class ImportStep:
    """What becomes of one entry. Only a `new` one has a server."""

    entry: str
    name: str
    outcome: Outcome
    notes: list[str]
    server: ConfiguredServer | None = field(default=None, repr=False)


def plan(
    source: Source,
    existing: Sequence[Server],
    mcp_url: str | None,
    config_of: Callable[[str], ServerConfig],
) -> list[ImportStep]:
    by_name = {server.name: server for server in existing}
    names = assign_names(
        [name for name, entry in source.entries.items() if not runs_paddock(entry)]
    )

    def step_for(given: str, entry: object) -> ImportStep:
        name = names.get(given, given)
        try:
            if points_at_paddock(entry, mcp_url):
                raise NotImportable("it points at Paddock itself")
            if isinstance(entry, dict) and entry and entry.keys() <= _RULE_FIELDS:
                raise NotImportable("it only has rules for another file's entry")
            candidate = read_entry(source, given, name)
            if name not in by_name:
                return ImportStep(given, name, "new", candidate.notes, candidate.server)
            notes = _compare(by_name[name], candidate.server, destinations_of(source, given))
            present = config_of(name)
            _require_offered(present, candidate.server)
            notes += _compare_rules(present, candidate.server)
            return ImportStep(given, name, "present", notes)
        except ConfigError as error:
            outcome: Outcome = "skipped" if isinstance(error, NotImportable) else "invalid"
            return ImportStep(given, name, outcome, [str(error)])

    return [step_for(given, entry) for given, entry in source.entries.items()]


def points_at_paddock(entry: object, mcp_url: str | None) -> bool:
    if not isinstance(entry, dict):
        return False
    ports = (_DEFAULT_MCP_PORT, urlsplit(mcp_url or "").port)
    return runs_paddock(entry) or any(
        (mcp_url and url.startswith(f"{mcp_url}/mcp/"))
        or ((local := _LOCAL_FACE.match(url)) and int(local[1]) in ports)
        for url in (str(entry.get(key)) for key in URL_KEYS)
    )


def _require_offered(present: ServerConfig, wanted: ConfiguredServer) -> None:
    own, needed = present.settings.project or None, wanted.settings and wanted.settings.project
    if not is_offered_in(Path(needed) if needed else None, own):
        raise ConfigError(
            f"the server called `{present.name}` belongs to the project {own}; rename this entry, "
            f"or offer that server everywhere with `paddock edit {present.name} --project ''`"
        )


def _compare_rules(present: ServerConfig, wanted: ConfiguredServer) -> list[str]:
    denied = {glob for rule in present.rules if rule.deny for glob in rule.tools}
    missing = [glob for rule in wanted.rules or () for glob in rule.tools if glob not in denied]
    command = f"paddock rules {wanted.name} add {shlex.join(missing)} --deny"
    return [f"the file denies more than its rules do; `{command}` adds that"] if missing else []


def _compare(server: Server, wanted: ConfiguredServer, destinations: set[str]) -> list[str]:
    """Notes on a server that an earlier import made, and that may have been changed since."""
    same_place = destination_of(server) in {*destinations, destination_of(wanted)}
    if same_place and server.command and wanted.url:
        return ["it still runs mcp-remote; remove it, and import again"]
    if server.transport != wanted.transport or not same_place:
        raise ConfigError(f"another server is called `{server.name}`; rename or remove one of them")
    kept = {
        "its tool policy": server.tool_policy != wanted.tool_policy,
        "whether it is enabled": server.enabled != wanted.enabled,
        "its authentication": server.authentication != wanted.authentication,
    }
    notes = [
        f"{what} differs from the file, and stays" for what, differs in kept.items() if differs
    ]
    if wanted.referenced_names() and not server.referenced_names():
        notes.append("its definition holds a credential in plain text; remove it, and import again")
    elif wanted.material:
        state = (
            "keeps its stored credentials" if server.credential_configured else "has no credentials"
        )
        notes.append(f"it {state}; `paddock edit {server.name}` sets them")
    return notes


def assign_names(given: Collection[str]) -> dict[str, str]:
    """Map each name to a valid one. The result depends only on `given`, so it is repeatable."""
    names = {name: name for name in given if re.fullmatch(NAME_PATTERN, name)}
    taken = set(names)
    for name in sorted(set(given) - taken):
        stem = stem_of(name)
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        choices = (stem[: _LONGEST_NAME - len(suffix)] + suffix for suffix in suffixes)
        names[name] = next(choice for choice in choices if choice not in taken)
        taken.add(names[name])
    return names


def stem_of(name: str) -> str:
    letters = unicodedata.normalize("NFKD", name).casefold()
    unaccented = "".join(letter for letter in letters if not unicodedata.combining(letter))
    stem = "-".join(re.findall(r"[a-z0-9_]+", unaccented))
    return stem if stem[:1].isalpha() else f"server-{stem}".rstrip("-")
