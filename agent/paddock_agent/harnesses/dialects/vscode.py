"""VS Code. Its servers are in `mcp.json`, or in the `mcp` section of its settings."""

import re
from pathlib import Path
from typing import NoReturn

from paddock_agent.harnesses.common.config_file import ConfigFile, Scope, holds_entries
from paddock_agent.harnesses.common.variables import BRACED, Reference, Variables
from paddock_agent.harnesses.formats.files import ConfigError
from paddock_agent.harnesses.interface import USUAL_SERVERS_KEY, Dialect


def _input(found: re.Match[str], variables: Variables) -> str:
    """The editor would ask for `${input:api-key}`; the variable `API_KEY` answers instead."""
    return variables.value(re.sub(r"\W", "_", found[1]).upper())


def _editor_state(found: re.Match[str], variables: Variables) -> NoReturn:
    raise ConfigError(f"only the editor can fill in {found[0]}; write its value")


class VsCode(Dialect):
    servers_key = "servers"
    project_folders = (".vscode",)
    references = (
        BRACED,
        Reference(r"\$\{input:([^}]+)\}", _input),
        Reference(r"\$\{(?:command|config|workspaceFolder):[^}]+\}", _editor_state),
    )

    def scopes(self, file: ConfigFile) -> list[Scope]:
        scopes = super().scopes(file)
        section = file.data.get("mcp")
        # Beside `mcpServers`, `mcp` holds another harness's settings.
        if isinstance(section, dict) and USUAL_SERVERS_KEY not in file.data:
            entries = section.get(self.servers_key)
            if holds_entries(entries):
                scopes.append(Scope(("mcp", self.servers_key), entries))
        return scopes

    def predefined_variables(self, project: Path) -> dict[str, str]:
        return {
            "workspaceFolder": str(project),
            "workspaceRoot": str(project),
            "workspaceFolderBasename": project.name,
            "userHome": str(Path.home()),
            "pathSeparator": "/",
            "/": "/",
        }
