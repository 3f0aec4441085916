"""Making a harness's entries match the daemon's servers."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from paddock_agent.harnesses.common.launchers import Launcher, registered_dir
from paddock_agent.harnesses.common.variables import any_of
from paddock_agent.harnesses.formats.documents import Document
from paddock_agent.harnesses.formats.files import ConfigError
from paddock_agent.harnesses.interface import Harness
from paddock_agent.harnesses.table import DIALECTS

Outcome = Literal["added", "updated", "unchanged", "replaced", "removed", "conflict"]


def usual_file(harness: Harness, environ: Mapping[str, str]) -> Path:
    """The first of the user's files that exists, else the one to create."""
    paths = harness.user_files(environ)
    return next(filter(os.path.exists, paths), paths[0])


def reference_in(text: str) -> str | None:
    """The first part of `text` that some harness would fill in, if an entry held it."""
    found = any_of(each for dialect in DIALECTS for each in dialect.references).search(text)
    return found[0] if found else None


def register(
    document: Document,
    harness: Harness,
    launchers: Sequence[Launcher],
    runtime_dir: str,
    *,
    replace: bool = False,
) -> dict[str, Outcome]:
    """Edit `document`, and tell what became of each entry that was wanted or had gone stale."""
    key = harness.servers_key
    present = document.data.get(key, {})
    if not isinstance(present, dict):
        raise ConfigError(f"cannot register servers: `{key}` is no object; correct the file")
    outcomes: dict[str, Outcome] = {}
    for name, argv in launchers:
        if name in outcomes:
            raise ConfigError(f"cannot register the tool set as `{name}`: a server has that name")
        path, fields = (key, name), harness.launch_fields(argv)
        if registered_dir(name, present.get(name)):
            outcomes[name] = _update(document, path, present[name], fields, harness)
        elif name in present and not replace:
            outcomes[name] = "conflict"
        else:
            if name in present:
                document.remove(path)
            document.put(path, {**fields, **harness.time_limits()})
            outcomes[name] = "replaced" if name in present else "added"
    for name, entry in present.items():
        if name not in outcomes and registered_dir(name, entry) == runtime_dir:
            document.remove((key, name))
            outcomes[name] = "removed"
    return outcomes


def _update(
    document: Document,
    path: Sequence[str],
    entry: dict[str, Any],
    fields: dict[str, Any],
    harness: Harness,
) -> Outcome:
    """Field by field, to keep what the user or the harness has added to the entry."""
    wanted = {**harness.time_limits(), **entry, **fields}
    changes = {key: value for key, value in wanted.items() if entry.get(key) != value}
    for key, value in changes.items():
        document.put((*path, key), value)
    return "updated" if changes else "unchanged"
