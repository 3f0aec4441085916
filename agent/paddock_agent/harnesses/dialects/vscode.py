"""VS Code. Its servers are in `mcp.json`, or in the `mcp` section of its settings."""

from pathlib import Path

from paddock_agent.harnesses.common.place import Place
from paddock_agent.harnesses.common.setup import Scope, Table, scopes_at
from paddock_agent.harnesses.common.variables import IN_EDITORS, editor_variables
from paddock_agent.harnesses.interface import Dialect


class VsCode(Dialect):
    servers_key = "servers"
    project_folders = (".vscode",)
    references = IN_EDITORS

    def recognizes(self, path: Path, data: Table) -> bool:
        return bool(self._scopes(data))

    def scopes(self, data: Table, place: Place) -> list[Scope]:
        return self._scopes(data)

    def predefined_variables(self, place: Place) -> dict[str, str]:
        return editor_variables(place)

    def _scopes(self, data: Table) -> list[Scope]:
        return scopes_at(data, self.servers_key) + scopes_at(data, "mcp", self.servers_key)
