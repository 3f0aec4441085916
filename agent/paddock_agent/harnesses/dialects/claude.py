"""Claude Code. It has servers for the user and for each project, and rules in other files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

from paddock_agent.harnesses.common.config_file import ConfigFile, Scope, Table
from paddock_agent.harnesses.common.fields import Fields
from paddock_agent.harnesses.common.restrictions import (
    Restrictions,
    Rule,
    is_among,
    label,
    policy_from,
)
from paddock_agent.harnesses.common.variables import BRACED
from paddock_agent.harnesses.formats.documents import read_optional_json
from paddock_agent.harnesses.interface import NO_LIMIT_SECONDS, Harness
from paddock_protocol.servers import ToolPolicy

_USER_FILE: Final = ".claude.json"
_SETTINGS_FILES: Final = (".claude/settings.json", ".claude/settings.local.json")


class ClaudeCode(Harness):
    name = "claude"
    title = "Claude Code"
    moved_by = "CLAUDE_CONFIG_DIR"
    project_files = (".mcp.json",)
    references = (BRACED,)

    def user_files(self, environ: Mapping[str, str]) -> list[Path]:
        return [Path.home() / _USER_FILE]

    def scopes(self, file: ConfigFile) -> list[Scope]:
        scopes = super().scopes(file)
        if "projects" in file.data:
            projects = _projects(file.data, file.project)
            keys = ("projects", projects.directory, self.servers_key)
            scopes.append(Scope(keys, _entries_in(projects.here), projects.here))
        return scopes

    def settings_beside(self, file: ConfigFile) -> list[Table]:
        if file.path.name not in (_USER_FILE, *self.project_files):
            return []
        folders = dict.fromkeys((Path.home(), file.path.parent, file.project))
        paths = [folder / name for folder in folders for name in _SETTINGS_FILES]
        settings: list[Table] = [*map(read_optional_json, paths)]
        for path in self.user_files(file.environ):
            settings.append(_projects(read_optional_json(path), file.project).here)
        return settings

    def restrictions(self, settings: Sequence[Table]) -> Restrictions:
        return _Restrictions(settings)

    def omissions(self, file: ConfigFile) -> list[str]:
        return [
            f"not imported: {', '.join(entries)} of another project; give --project {directory}"
            for directory, entries in _projects(file.data, file.project).elsewhere.items()
        ]

    def launch_fields(self, argv: list[str]) -> dict[str, Any]:
        return {"type": "stdio", "command": argv[0], "args": argv[1:]}

    def time_limits(self) -> dict[str, int]:
        return {"timeout": NO_LIMIT_SECONDS * 1000}


class _Restrictions(Restrictions):
    def __init__(self, settings: Sequence[Table]) -> None:
        self._rules: list[Rule] = []
        self._disabled: list[str] = []
        for fields in map(Fields, settings):
            for pattern in fields.part("permissions").words("deny") or ():
                if pattern.startswith("mcp__") or pattern == "*":
                    whole_server = pattern.count("__") == 1 and not pattern.endswith("*")
                    self._rules.append(Rule(pattern + "__*" * whole_server, allows=False))
            for key in ("disabledMcpServers", "disabledMcpjsonServers"):
                self._disabled += fields.words(key) or ()

    def enables(self, server: str) -> bool:
        return not is_among(server, self._disabled)

    def policy_of(self, server: str, notes: list[str]) -> ToolPolicy:
        return policy_from(self._rules, f"mcp__{label(server)}__", notes)


class _Projects(NamedTuple):
    """One project's key and settings, and the servers that each other project has."""

    directory: str
    here: Table
    elsewhere: dict[str, Table]


def _projects(data: Table, project: Path) -> _Projects:
    key, here, elsewhere = str(project), {}, {}
    for directory, settings in (Fields(data).take(dict, "projects") or {}).items():
        if not isinstance(settings, dict):
            continue
        if Path(directory) == project:
            key, here = directory, settings
        elif entries := _entries_in(settings):
            elsewhere[directory] = entries
    return _Projects(key, here, elsewhere)


def _entries_in(project_settings: Table) -> Table:
    return Fields(project_settings).take(dict, ClaudeCode.servers_key) or {}
