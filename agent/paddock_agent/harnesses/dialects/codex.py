"""Codex. Its file is TOML, and its entries name variables in fields of their own.

It fills no reference in: `${NAME}` reaches the server as it is written.
"""

import contextlib
import re
from pathlib import Path
from typing import ClassVar, Final

from paddock_agent.harnesses.common import renaming
from paddock_agent.harnesses.common.entry import ServerEntry
from paddock_agent.harnesses.common.restrictions import Restrictions, ServerFacts, sanitized
from paddock_agent.harnesses.common.setup import (
    HarnessPlace,
    HarnessSetup,
    Layer,
    Table,
    files_in,
    known_projects,
    value_at,
)
from paddock_agent.harnesses.formats.documents import Document, TomlDocument
from paddock_agent.harnesses.interface import NO_LIMIT_SECONDS, FieldNames, GrantStore, Harness

_FOLDER: Final = ".codex"
_FILE: Final = "config.toml"
_REQUIREMENTS: Final = "requirements.toml"
_SYSTEM: Final = Path("/etc/codex")


class Codex(Harness):
    name = "codex"
    title = "Codex"
    syntax = TomlDocument
    servers_key = "mcp_servers"
    project_folders = (_FOLDER,)
    merges_entries = True
    field_names = FieldNames(
        headers=("http_headers",),
        scopes=("scopes",),
        client_id=("client_id",),
        client_secret=("client_secret",),
        allowed_tools=("enabled_tools",),
        denied_tools=("disabled_tools",),
    )
    rule_fields = (
        *("enabled", "enabled_tools", "disabled_tools", "default_tools_approval_mode", "tools"),
        *("required", "supports_parallel_tool_calls", "omit_tools_from", "startup_readiness"),
        "tool_input_schema_max_bytes",
    )
    # The start limit exceeds the daemon's own, so that Codex is told why a start failed.
    time_limits: ClassVar = {"startup_timeout_sec": 60, "tool_timeout_sec": NO_LIMIT_SECONDS}

    def user_file(self, place: HarnessPlace) -> Path:
        return _folder(place) / _FILE

    def layers(self, place: HarnessPlace) -> list[Layer]:
        projects = [each / _FOLDER for each in place.folders_from(place.checkout or place.folder)]
        profiles = files_in([_folder(place)], f"*.{_FILE}")
        # Codex ignores the servers in an agent's file, but the file may hold a copy of a key.
        agents = files_in([_folder(place)], "agents/**/*.toml")
        return [
            Layer(_SYSTEM / _FILE, "administrator"),
            Layer(self.user_file(place), "user"),
            *(Layer(path, "user", optional=True) for path in profiles),
            *(Layer(path, "user", holds_servers=False, optional=True) for path in agents),
            Layer(_folder(place) / "hooks.json", "user", holds_servers=False),
            *(Layer(folder / _FILE, "project") for folder in projects),
            *(Layer(folder / "hooks.json", "project", holds_servers=False) for folder in projects),
            Layer(_SYSTEM / f"managed_{_FILE}", "administrator"),
            Layer(_SYSTEM / _REQUIREMENTS, "administrator", holds_servers=False),
        ]

    def restrictions(self, setup: HarnessSetup) -> Restrictions:
        files = (file for file in setup.files if file.path == _SYSTEM / _REQUIREMENTS)
        return _CodexRestrictions(next((file.data.get(self.servers_key) for file in files), None))

    def login_field(self, entry: Table) -> str | None:
        if entry.get("http_headers_helper"):
            return "http_headers_helper"
        return "auth" if entry.get("auth") in ("chatgpt", "ema_auth") else None

    def env(self, entry: ServerEntry) -> dict[str, str]:
        """Each of `env_vars` is a name or a table with one."""
        items = entry.fields.take(list, "env_vars") or ()
        names = [str(item.get("name") if isinstance(item, dict) else item) for item in items]
        return {
            name: value for name in names if (value := entry.optional_variable(name)) is not None
        }

    def headers(self, entry: ServerEntry) -> dict[str, str]:
        named = entry.fields.table("env_http_headers").items()
        values = {header: entry.optional_variable(variable) or "" for header, variable in named}
        headers = {header: value for header, value in values.items() if value.strip()}
        if holder := entry.fields.take(str, "bearer_token_env_var"):
            headers["Authorization"] = f"Bearer {entry.variable(holder)}"
        elif token := entry.fields.take(str, "bearer_token"):
            headers["Authorization"] = f"Bearer {entry.fill_secret(token)}"
        return headers

    @staticmethod
    def tool_prefix(server: str) -> str:
        return f"mcp__{sanitized(server).replace('-', '_')}__"

    def copy_rules(self, document: Document, old: str, new: str) -> None:
        renaming.extend_matchers(document, self.tool_prefix(old), self.tool_prefix(new))

    def other_projects_settings(self, place: HarnessPlace) -> list[Layer]:
        data = Layer(self.user_file(place), "user").data_if_readable()
        folders = [project / _FOLDER for project in known_projects(data.get("projects"))]
        return [Layer(each / name, "project") for each in folders for name in (_FILE, "hooks.json")]

    def grant_store(self, place: HarnessPlace) -> GrantStore:
        return GrantStore(
            _folder(place) / ".credentials.json",
            token="access_token",
            server_of=lambda _, grant: value_at(grant, "server_name"),
        )


class _CodexRestrictions(Restrictions):
    """If an administrator lists servers, Codex starts only those, and only as they are listed."""

    def __init__(self, listed: object) -> None:
        self._listed = listed

    def enables(self, server: ServerFacts) -> bool:
        if self._listed is None:
            return True
        match value_at(self._listed, server.name, "identity"):
            case {"url": matcher} if server.url:
                return _matches(matcher, server.url)
            case {"command": str(program)} if server.argv:
                return program == server.argv[0]
            case {"command": {"executable": program, "args": [*args]}}:
                matchers = [program, *args]
                same_length = len(matchers) == len(server.argv)
                return same_length and all(map(_matches, matchers, server.argv))
        return False


def _matches(matcher: object, text: str) -> bool:
    match matcher:
        case str(value) | {"match": "exact", "value": str(value)}:
            return text == value
        case {"match": "prefix", "value": str(value)}:
            return text.startswith(value)
        case {"match": "regex", "expression": str(expression)}:
            with contextlib.suppress(re.error):
                return re.fullmatch(expression, text) is not None
    return False


def _folder(place: HarnessPlace) -> Path:
    return place.path_from("CODEX_HOME", place.home / _FOLDER)
