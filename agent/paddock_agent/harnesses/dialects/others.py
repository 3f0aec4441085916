"""The harnesses whose files Paddock imports but does not write."""

import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from paddock_agent.harnesses.common.entry import ServerEntry
from paddock_agent.harnesses.common.setup import HarnessPlace, Scope, Table, is_entry, scopes_at
from paddock_agent.harnesses.common.variables import IN_EDITORS, WITHOUT_DOLLAR
from paddock_agent.harnesses.formats.files import ConfigError
from paddock_agent.harnesses.interface import Dialect, FieldNames
from paddock_protocol.servers import ToolPolicy

# A path may have spaces in it, so only a bare program with more after it counts.
_COMMAND_LINE: Final = re.compile(r"[\w.-]+ +\S")


class VsCode(Dialect):
    """Its servers are in `mcp.json`, or in the `mcp` section of its settings."""

    servers_key = "servers"
    project_folders = (".vscode",)
    references = IN_EDITORS
    has_editor_variables = True

    def recognizes(self, path: Path, data: Table) -> bool:
        return bool(self._scopes(data))

    def scopes(self, data: Table, place: HarnessPlace) -> list[Scope]:
        return self._scopes(data)

    def _scopes(self, data: Table) -> list[Scope]:
        return scopes_at(data, self.servers_key) + scopes_at(data, "mcp", self.servers_key)


class Cursor(Dialect):
    """Cursor accepts a whole command line as `command`."""

    project_folders = (".cursor",)
    field_names = FieldNames(
        oauth=("auth",), client_id=("CLIENT_ID",), client_secret=("CLIENT_SECRET",)
    )
    references = IN_EDITORS
    has_editor_variables = True

    def recognizes(self, path: Path, data: Table) -> bool:
        return False

    def command(self, entry: ServerEntry, args: Sequence[str]) -> list[str] | None:
        line = entry.fields.peek("command")
        if args or not isinstance(line, str) or not _COMMAND_LINE.match(line.strip()):
            return None
        entry.fields.take(str, "command")
        entry.notes.append("`command` was split into words")
        try:
            return shlex.split(line.strip())
        except ValueError:
            raise ConfigError("`command` has an open quote; put its arguments in `args`") from None


class Others(Dialect):
    """Any harness that uses `mcpServers`, and differs only in a field or two of an entry.

    Which of them a file belongs to is not known, so each unmistakable form of reference counts.
    """

    field_names = FieldNames(
        type=("transport", "transportType"),
        url=("serverUrl",),
        allowed_tools=("enabledTools", "allowedTools"),
        denied_tools=("disabledTools",),
    )
    references = (*IN_EDITORS, *WITHOUT_DOLLAR)
    has_editor_variables = True

    def recognizes(self, path: Path, data: Table) -> bool:
        return super().recognizes(path, data) or _is_bare(data)

    def scopes(self, data: Table, place: HarnessPlace) -> list[Scope]:
        return [Scope((), data)] if _is_bare(data) else super().scopes(data, place)

    def tool_policy(self, entry: ServerEntry) -> ToolPolicy | None:
        """A list of names is an allow list. Objects only describe tools, but may deny theirs."""
        items = entry.fields.take_if(list, "tools")
        if items is None:
            return None
        names = [item for item in items if isinstance(item, str) and item]
        objects = [item for item in items if isinstance(item, dict) and item.get("name")]
        denied = [str(item["name"]) for item in objects if _is_denied(item)]
        if len(names) < len(items):
            entry.notes.append(
                "not carried over: the objects in `tools`, unless one denies its tool"
            )
        if "*" in names or (objects and not names):
            return ToolPolicy("deny", denied)
        listed = [*names, *(str(item["name"]) for item in objects)]
        return ToolPolicy("allow", [name for name in listed if name not in denied])


def _is_denied(tool: Table) -> bool:
    is_off = tool.get("enabled") is False or tool.get("disabled") is True
    return is_off or tool.get("permission_policy") == "always_deny"


def _is_bare(data: Table) -> bool:
    """Entries with nothing around them, as a README often shows them."""
    return bool(data) and all(map(is_entry, data.values()))
