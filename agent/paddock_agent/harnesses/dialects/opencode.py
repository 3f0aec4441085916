"""opencode. A command is one list, and the rules for tools are patterns, laid over each other."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Final

from paddock_agent.harnesses.common.config_file import ConfigFile, Scope, Table, holds_entries
from paddock_agent.harnesses.common.entry import Entry
from paddock_agent.harnesses.common.fields import Fields
from paddock_agent.harnesses.common.restrictions import Restrictions, Rule, label, policy_from
from paddock_agent.harnesses.common.variables import Reference, Variables, expand_home
from paddock_agent.harnesses.formats.files import BOM, read_text
from paddock_agent.harnesses.interface import (
    NO_LIMIT_SECONDS,
    USUAL_SERVERS_KEY,
    Harness,
    Spellings,
)
from paddock_protocol.servers import ToolPolicy

_FILES: Final = ("opencode.json", "opencode.jsonc")


def _file_text(found: re.Match[str], variables: Variables) -> str:
    return read_text(variables.folder / expand_home(found[1])).removeprefix(BOM).strip()


class Opencode(Harness):
    name = "opencode"
    title = "opencode"
    moved_by = "XDG_CONFIG_HOME"
    servers_key = "mcp"
    project_files = _FILES
    spellings = Spellings(stdio_types=("local",), remote_types=("remote",), env=("environment",))
    references = (
        Reference(r"\{env:([^}]+)\}", lambda found, variables: variables.value(found[1])),
        Reference(r"\{file:([^}]+)\}", _file_text),
    )

    def user_folders(self, environ: Mapping[str, str]) -> list[Path]:
        return [Path.home() / ".config/opencode"]

    def user_files(self, environ: Mapping[str, str]) -> list[Path]:
        return [folder / name for folder in self.user_folders(environ) for name in _FILES]

    def scopes(self, file: ConfigFile) -> list[Scope]:
        scopes = super().scopes(file) if self._is_own(file.data) else []
        # With a table of servers inside it, `mcp` is a section of an editor's settings.
        return [scope for scope in scopes if not holds_entries(scope.entries.get("servers"))]

    def restrictions(self, settings: Sequence[Table]) -> Restrictions:
        own = filter(self._is_own, settings)
        return _Restrictions([rule for each in own for rule in _rules(Fields(each))])

    def omissions(self, file: ConfigFile) -> list[str]:
        if self.servers_key in file.data and file.data.get("agent"):
            return ["not carried over: what `agent` says of each agent's tools"]
        return []

    def command(self, entry: Entry, args: Sequence[str]) -> list[str] | None:
        if isinstance(entry.fields.peek("command"), list):
            return entry.fields.words("command") or [""]
        return None

    def launch_fields(self, argv: list[str]) -> dict[str, Any]:
        return {"type": "local", "command": argv}

    def time_limits(self) -> dict[str, int]:
        return {"timeout": NO_LIMIT_SECONDS * 1000}

    def _is_own(self, settings: Table) -> bool:
        """Beside `mcpServers`, `mcp` holds another harness's settings."""
        return self.servers_key in settings and USUAL_SERVERS_KEY not in settings


class _Restrictions(Restrictions):
    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules

    def policy_of(self, server: str, notes: list[str]) -> ToolPolicy:
        return policy_from(self._rules, f"{label(server)}_", notes)


def _rules(fields: Fields) -> Iterator[Rule]:
    """`permission` is laid over `tools`. A tool that needs asking is still one that is offered."""
    actions = {
        name: "allow" if on else "deny" for name, on in (fields.take(dict, "tools") or {}).items()
    }
    permission = fields.peek("permission")
    actions |= (
        {"*": permission} if isinstance(permission, str) else fields.take(dict, "permission") or {}
    )
    for pattern, action in actions.items():
        if verdict := action.get("*") if isinstance(action, dict) else action:
            yield Rule(pattern, verdict != "deny")
