"""Codex. Its file is TOML, and its entries name variables in fields of their own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddock_agent.harnesses.common.entry import Entry
from paddock_agent.harnesses.formats.documents import TomlDocument
from paddock_agent.harnesses.interface import NO_LIMIT_SECONDS, Harness, Spellings


class Codex(Harness):
    name = "codex"
    title = "Codex"
    moved_by = "CODEX_HOME"
    syntax = TomlDocument
    servers_key = "mcp_servers"
    project_folders = (".codex",)
    spellings = Spellings(
        headers=("http_headers",),
        scopes=("scopes",),
        client_id=("client_id",),
        client_secret=("client_secret",),
        allowed_tools=("enabled_tools",),
        denied_tools=("disabled_tools",),
    )

    def user_files(self, environ: Mapping[str, str]) -> list[Path]:
        return [Path.home() / ".codex/config.toml"]

    def env(self, entry: Entry) -> dict[str, str]:
        """Each of `env_vars` is a name or a table with one, and is passed on if it is set."""
        env = {}
        for item in entry.fields.take(list, "env_vars") or ():
            name = str(item.get("name") if isinstance(item, dict) else item)
            if entry.is_set(name):
                env[name] = entry.variable(name)
            else:
                entry.notes.append(f"the variable {name} is not set, so it is left out")
        return env

    def headers(self, entry: Entry) -> dict[str, str]:
        named = entry.fields.table("env_http_headers")
        headers = {name: entry.variable(variable) for name, variable in named.items()}
        if holder := entry.fields.take(str, "bearer_token_env_var"):
            headers["Authorization"] = f"Bearer {entry.variable(holder)}"
        elif token := entry.fields.take(str, "bearer_token"):
            headers["Authorization"] = f"Bearer {entry.secret(token)}"
        return headers

    def launch_fields(self, argv: list[str]) -> dict[str, Any]:
        return {"command": argv[0], "args": argv[1:]}

    def time_limits(self) -> dict[str, int]:
        # The start limit exceeds the daemon's own, so that Codex hears why a start failed.
        return {"startup_timeout_sec": 60, "tool_timeout_sec": NO_LIMIT_SECONDS}
