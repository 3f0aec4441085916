"""opencode. A command is one list, and the rules for tools are patterns; the last match wins."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Final

from paddock_agent.harnesses.common import renaming
from paddock_agent.harnesses.common.entry import ServerEntry
from paddock_agent.harnesses.common.restrictions import (
    AllowedTools,
    Restrictions,
    ToolRule,
    allowed_tools_from,
    sanitized,
)
from paddock_agent.harnesses.common.setup import (
    HarnessPlace,
    HarnessSetup,
    Layer,
    Scope,
    Table,
    deep_merged,
    files_in,
    front_matters,
    members,
    scopes_at,
    value_at,
)
from paddock_agent.harnesses.common.variables import WITHOUT_DOLLAR
from paddock_agent.harnesses.formats import jsonc
from paddock_agent.harnesses.formats.documents import Document
from paddock_agent.harnesses.formats.files import ConfigError
from paddock_agent.harnesses.interface import (
    USUAL_SERVERS_KEY,
    FieldNames,
    GrantStore,
    Harness,
)

_FILES: Final = ("opencode.json", "opencode.jsonc")
_FOLDER: Final = ".opencode"
_TYPES: Final = ("local", "remote")
_AGENT_SECTIONS: Final = ("agent", "agents", "mode")
# Variables that hold JSON: a whole configuration, or the one section that is named here.
_RULE_VARIABLES: Final = {"OPENCODE_CONFIG_CONTENT": None, "OPENCODE_PERMISSION": "permission"}


class Opencode(Harness):
    name = "opencode"
    title = "opencode"
    servers_key = "mcp"
    project_files = _FILES
    project_folders = (_FOLDER,)
    merges_entries = True
    field_names = FieldNames(stdio_types=_TYPES[:1], remote_types=_TYPES[1:], env=("environment",))
    references = WITHOUT_DOLLAR
    rule_fields = ("enabled", "disabled")

    def user_file(self, place: HarnessPlace) -> Path:
        paths = [_folder(place) / name for name in _FILES]
        return next(filter(os.path.exists, paths), paths[0])

    def layers(self, place: HarnessPlace) -> list[Layer]:
        usual, projects = self.user_file(place), place.folders_from(place.checkout)
        own_folders = _own_folders(place)
        dotted = [each / _FOLDER for each in reversed(projects) if each != place.home]
        return [
            *(Layer(usual.with_name(name), "user") for name in ("config.json", *_FILES)),
            Layer(place.path_from("OPENCODE_CONFIG", usual), "user"),
            *(Layer(folder / name, "project") for folder in projects + dotted for name in _FILES),
            *(Layer(folder / name, "user") for folder in own_folders for name in _FILES),
            *(Layer(Path("/etc/opencode", name), "administrator") for name in _FILES),
        ]

    def layers_beside(self, path: Path, place: HarnessPlace) -> list[Layer]:
        return [Layer(path.with_name(name), "user") for name in _FILES]

    def recognizes(self, path: Path, data: Table) -> bool:
        """Beside `mcpServers`, or around an editor's servers, `mcp` is another harness's."""
        if USUAL_SERVERS_KEY in data or not scopes_at(data, "mcp"):
            return False
        nested = [scope.entries for scope in scopes_at(data, "mcp", "servers")]
        return not nested or any(value_at(e, "type") in _TYPES for e in nested[0].values())

    def scopes(self, data: Table, place: HarnessPlace) -> list[Scope]:
        """Version 2 has the servers one level down, beside a `timeout` for them all."""
        scopes = scopes_at(data, "mcp", "servers")
        settings = ["servers"] * len(scopes)
        settings += ["timeout"] * bool(scopes_at(data, "mcp", "timeout"))
        for top in scopes_at(data, "mcp"):
            entries = {name: entry for name, entry in top.entries.items() if name not in settings}
            scopes.append(Scope(top.keys, entries))
        return scopes

    def restrictions(self, setup: HarnessSetup) -> Restrictions:
        return _OpencodeRestrictions(setup)

    def omissions(self, setup: HarnessSetup) -> list[str]:
        if any(settings.get(key) for settings in setup.settings for key in _AGENT_SECTIONS):
            return ["not carried over: what `agent` says of each agent's tools"]
        return []

    def command(self, entry: ServerEntry, args: Sequence[str]) -> list[str] | None:
        if isinstance(entry.fields.peek("command"), list):
            return entry.fields.words("command") or [""]
        return None

    def launch_fields(self, argv: list[str]) -> dict[str, Any]:
        return {"type": "local", "command": argv}

    @staticmethod
    def tool_prefix(server: str) -> str:
        return f"{sanitized(server)}_"

    def copy_rules(self, document: Document, old: str, new: str) -> None:
        data = document.data
        rename = renaming.by_prefix(self.tool_prefix(old), self.tool_prefix(new))
        rename_action = renaming.in_field("action", rename)
        agents = [(key, name) for key in _AGENT_SECTIONS for name, _ in members(data.get(key))]
        for holder in [(), *agents]:
            renaming.copy_in_table(document, (*holder, "tools"), rename)
            renaming.copy_in_table(document, (*holder, "permission"), rename)
            renaming.copy_in_list(document, (*holder, "permissions"), rename_action)

    def grant_store(self, place: HarnessPlace) -> GrantStore:
        data = place.path_from("XDG_DATA_HOME", place.home / ".local/share")
        return GrantStore(data / "opencode/mcp-auth.json", token="tokens")

    def uneditable_rules(self, place: HarnessPlace) -> dict[str, str]:
        projects = (each / _FOLDER for each in place.folders_from(place.checkout))
        folders = [_folder(place), *_own_folders(place), *projects]
        paths = [*files_in(folders, "agent*/**/*.md"), *files_in(folders, "mode*/*.md")]
        variables = {f"${name}": place.environ.get(name, "") for name in _RULE_VARIABLES}
        return front_matters(paths) | variables


class _OpencodeRestrictions(Restrictions):
    def __init__(self, setup: HarnessSetup) -> None:
        self._rules = list(_rules([*setup.settings, *_in_variables(setup.place)]))

    def allowed_tools_of(self, server: str, notes: list[str]) -> AllowedTools:
        return allowed_tools_from(self._rules, Opencode.tool_prefix(server), notes)


def _rules(files: Sequence[Table]) -> Iterator[ToolRule]:
    """`permission` overrides `tools`. A tool that needs approval counts as allowed."""

    def section(key: str) -> dict[str, Any]:
        values = ({"*": v} if isinstance(v := file.get(key), str) else v for file in files)
        return deep_merged(value for value in values if isinstance(value, dict))

    actions = {name: "allow" if on else "deny" for name, on in section("tools").items()}
    for pattern, action in (actions | section("permission")).items():
        if verdict := action.get("*") if isinstance(action, dict) else action:
            yield ToolRule(pattern, verdict != "deny")
    # Version 2 lists its rules.
    for _, rule in (each for file in files for each in members(file.get("permissions"))):
        match rule:
            case {"action": str(pattern), "effect": effect} if rule.get("resource", "*") == "*":
                yield ToolRule(pattern, effect != "deny")


def _in_variables(place: HarnessPlace) -> Iterator[Table]:
    """The settings that the environment adds, which override those of the user's files."""
    for name, key in _RULE_VARIABLES.items():
        try:
            value = jsonc.loads(place.environ.get(name) or "{}")
        except ValueError:
            raise ConfigError(f"the variable {name} is not JSON") from None
        settings = {key: value} if key else value
        if isinstance(settings, dict):
            yield settings


def _own_folders(place: HarnessPlace) -> list[Path]:
    return [place.home / _FOLDER, place.path_from("OPENCODE_CONFIG_DIR", _folder(place))]


def _folder(place: HarnessPlace) -> Path:
    return place.path_from("XDG_CONFIG_HOME", place.home / ".config") / "opencode"
