"""Gemini CLI. Its servers and most of its rules share one file, `settings.json`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Final

from paddock_agent.harnesses.common.config_file import ConfigFile, Table
from paddock_agent.harnesses.common.fields import Fields
from paddock_agent.harnesses.common.restrictions import (
    Restrictions,
    denials,
    is_among,
    label,
    policy_from,
)
from paddock_agent.harnesses.common.variables import BRACED, Reference
from paddock_agent.harnesses.formats.documents import read_optional_json
from paddock_agent.harnesses.interface import NO_LIMIT_SECONDS, Harness, Spellings
from paddock_protocol.servers import ToolPolicy

_FOLDER: Final = ".gemini"
_FILE: Final = "settings.json"
_TELLTALE_FIELDS: Final = frozenset({"httpUrl", "includeTools", "excludeTools", "trust"})
_BARE: Final = Reference(r"\$([A-Za-z_]\w*)", lambda found, variables: variables.value(found[1]))


class GeminiCli(Harness):
    name = "gemini"
    title = "Gemini CLI"
    moved_by = "GEMINI_CLI_HOME"
    needs_text = True
    project_folders = (_FOLDER,)
    spellings = Spellings(
        http_url=("httpUrl",), allowed_tools=("includeTools",), denied_tools=("excludeTools",)
    )
    references = (BRACED, _BARE)

    def user_files(self, environ: Mapping[str, str]) -> list[Path]:
        return [_user_folder() / _FILE]

    def settings_beside(self, file: ConfigFile) -> list[Table]:
        if file.path.parent.name != _FOLDER:
            return []
        switches = read_optional_json(_user_folder() / "mcp-server-enablement.json")
        off = [name for name, switch in switches.items() if switch == {"enabled": False}]
        return [{"excludeMCPServers": off}]

    def unread_rules(self, file: ConfigFile) -> list[Path]:
        policies = file.path.parent / "policies"
        return [policies] if file.path.parent.name == _FOLDER and policies.is_dir() else []

    def restrictions(self, settings: Sequence[Table]) -> Restrictions:
        return _Restrictions(settings)

    def fills_references(self, file: ConfigFile, entries: Table) -> bool:
        """To any other harness `$NAME` is text, which may well be part of a password."""
        return (file.path.name == _FILE and self.servers_key in file.data) or any(
            isinstance(entry, dict) and _TELLTALE_FIELDS & entry.keys()
            for entry in entries.values()
        )

    def launch_fields(self, argv: list[str]) -> dict[str, Any]:
        return {"command": argv[0], "args": argv[1:]}

    def time_limits(self) -> dict[str, int]:
        return {"timeout": NO_LIMIT_SECONDS * 1000}


class _Restrictions(Restrictions):
    def __init__(self, settings: Sequence[Table]) -> None:
        self._excluded_tools: list[str] = []
        self._excluded: list[str] = []
        self._allowed: list[str] | None = None
        for each in settings:
            fields = Fields(each)
            self._excluded += fields.words("excludeMCPServers") or ()
            self._excluded_tools += fields.words("excludeTools") or ()
            self._allow_only(fields.words("allowMCPServers"))
            # In a file without these servers, `tools` and `mcp` are another harness's.
            if GeminiCli.servers_key in each:
                self._excluded_tools += fields.part("tools").words("exclude") or ()
                mcp = fields.part("mcp")
                self._excluded += mcp.words("excluded") or ()
                self._allow_only(mcp.words("allowed"))

    def enables(self, server: str) -> bool:
        allowed = self._allowed is None or is_among(server, self._allowed)
        return allowed and not is_among(server, self._excluded)

    def policy_of(self, server: str, notes: list[str]) -> ToolPolicy:
        """A tool is excluded by its own name as well as by its full one."""
        prefix = f"mcp_{label(server)}_"
        names = [name for name in self._excluded_tools if "(" not in name]
        full_names = [name if name.startswith("mcp_") else prefix + name for name in names]
        return policy_from(denials(full_names), prefix, notes)

    def _allow_only(self, servers: list[str] | None) -> None:
        if servers is not None:
            self._allowed = servers


def _user_folder() -> Path:
    return Path.home() / _FOLDER
