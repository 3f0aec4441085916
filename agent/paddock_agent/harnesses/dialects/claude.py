"""Claude Code. It has servers for the user and for each project, and rules in other files."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

from paddock_agent.harnesses.common import renaming
from paddock_agent.harnesses.common.entry import Fields, words_at
from paddock_agent.harnesses.common.restrictions import (
    AllowedTools,
    Restrictions,
    ServerFacts,
    allowed_tools_from,
    denials,
    sanitized,
)
from paddock_agent.harnesses.common.setup import (
    ConfigFile,
    HarnessPlace,
    HarnessSetup,
    Layer,
    Scope,
    Table,
    deep_merged,
    files_in,
    front_matters,
    known_projects,
    members,
    scopes_at,
    value_at,
)
from paddock_agent.harnesses.common.variables import (
    PLAIN_BRACED,
    Unset,
    Variables,
)
from paddock_agent.harnesses.formats.documents import Document
from paddock_agent.harnesses.formats.files import ConfigError, Keys
from paddock_agent.harnesses.interface import FieldNames, GrantStore, Harness

_MOVED_BY: Final = "CLAUDE_CONFIG_DIR"
_USER_FILE: Final = ".claude.json"
_MANAGED: Final = Path("/etc/claude-code")
_MANAGED_SERVERS: Final = "managed-mcp.json"
_CLIENT_SECRETS: Final = "mcpOAuthClientConfig"
_SWITCHES: Final = ("disabledMcpServers", "disabledMcpjsonServers")
_FILTERS: Final = ("deniedMcpServers", "allowedMcpServers")


class ClaudeCode(Harness):
    name = "claude"
    title = "Claude Code"
    project_files = (".mcp.json",)
    references = (PLAIN_BRACED,)
    has_editor_variables = True  # Editors read `.mcp.json` too.
    rule_fields = ("alwaysLoad",)
    field_names = FieldNames(foreign_types=("ws", "sdk", "sse-ide", "ws-ide", "claudeai-proxy"))

    def user_file(self, place: HarnessPlace) -> Path:
        older = _folder(place) / ".config.json"
        return (
            older if os.path.exists(older) else place.path_from(_MOVED_BY, place.home) / _USER_FILE
        )

    def layers(self, place: HarnessPlace) -> list[Layer]:
        projects = _projects(place)
        managed = files_in([_MANAGED], "managed-settings.json")
        managed += files_in([_MANAGED], "managed-settings.d/*.json")
        # Claude Code's copy of the settings that an organization manages on its server.
        managed += files_in([_folder(place)], "remote-settings.json")
        return [
            Layer(self.user_file(place), "user"),
            *(Layer(each / ".mcp.json", "project") for each in place.folders_from(None)),
            Layer(_folder(place) / "settings.json", "user", holds_servers=False),
            *(layer for project in projects for layer in _settings_of(project)),
            *(Layer(path, "administrator", holds_servers=False) for path in managed),
            Layer(_MANAGED / _MANAGED_SERVERS, "administrator"),
        ]

    def is_at(self, path: Path) -> bool:
        return path.name in (_USER_FILE, *self.project_files)

    def layers_beside(self, path: Path, place: HarnessPlace) -> list[Layer]:
        in_config_dir = Layer(path.with_name("settings.json"), "user", holds_servers=False)
        return _settings_of(path.parent) + [in_config_dir] * (path.name == _USER_FILE)

    def recognizes(self, path: Path, data: Table) -> bool:
        rule_keys = {"permissions", *_SWITCHES, *_FILTERS}
        has_rules = self.servers_key in data and data.keys() & rule_keys
        projects = (settings for _, settings in members(data.get("projects")))
        return bool(has_rules) or any(
            value_at(each, key) for each in projects for key in (self.servers_key, *_SWITCHES)
        )

    def scopes(self, data: Table, place: HarnessPlace) -> list[Scope]:
        scopes, here = super().scopes(data, place), _projects(place)
        for directory, _ in members(data.get("projects")):
            for scope in scopes_at(data, "projects", directory, self.servers_key):
                is_here = Path(directory) in here
                scopes.append(scope if is_here else scope._replace(elsewhere=Path(directory)))
        return scopes

    def with_stored_secrets(self, name: str, entry: Table, place: HarnessPlace) -> Table:
        """`claude mcp add --client-secret` keeps the secret beside the tokens."""
        if not value_at(entry, "oauth", "clientId"):
            return entry
        with contextlib.suppress(ConfigError):
            stored = self.grant_store(place).read().data
            if secret := value_at(stored, _CLIENT_SECRETS, _store_key(name, entry), "clientSecret"):
                return deep_merged([entry, {"oauth": {"clientSecret": secret}}])
        return entry

    def restrictions(self, setup: HarnessSetup) -> Restrictions:
        return _ClaudeRestrictions(setup, self.environment(setup))

    def environment(self, setup: HarnessSetup) -> Mapping[str, str]:
        pairs = (pair for each in setup.settings for pair in members(each.get("env")))
        return {**setup.place.environ, **{str(name): str(value) for name, value in pairs}}

    def login_field(self, entry: Table) -> str | None:
        return "headersHelper" if entry.get("headersHelper") else None

    def launch_fields(self, argv: list[str]) -> dict[str, Any]:
        return {"type": "stdio", **super().launch_fields(argv)}

    @staticmethod
    def tool_prefix(server: str) -> str:
        return f"mcp__{sanitized(server)}__"

    def copy_rules(self, document: Document, old: str, new: str) -> None:
        old_prefix, new_prefix = self.tool_prefix(old), self.tool_prefix(new)
        of_server = renaming.exactly(old, new)
        of_tools = renaming.by_prefix(old_prefix, new_prefix)

        def of_permission(rule: Any) -> Any:
            names_the_server = f"{rule}__" == old_prefix
            return new_prefix.removesuffix("__") if names_the_server else of_tools(rule)

        lists: dict[Keys, renaming.Renamer] = {}
        for verdict in ("allow", "ask", "deny"):
            lists["permissions", verdict] = of_permission
        for key in _FILTERS:
            lists[(key,)] = renaming.in_field("serverName", of_server)
        for directory, _ in members(document.data.get("projects")):
            lists["projects", directory, "allowedTools"] = of_permission
            lists["projects", directory, "disabledMcpServers"] = of_server
        for event, groups in members(document.data.get("hooks")):
            for index, _ in members(groups):
                lists["hooks", event, index, "hooks"] = renaming.in_field("if", of_permission)
        for keys, rename in lists.items():
            renaming.copy_in_list(document, keys, rename)
        renaming.extend_matchers(document, old_prefix, new_prefix)

    def grant_store(self, place: HarnessPlace) -> GrantStore:
        return GrantStore(
            place.path_from("CLAUDE_SECURESTORAGE_CONFIG_DIR", _folder(place))
            / ".credentials.json",
            token="accessToken",
            server_of=lambda key, _: key.rpartition("|")[0],
            sections=(("mcpOAuth",), (_CLIENT_SECRETS,)),
        )

    def other_projects_settings(self, place: HarnessPlace) -> list[Layer]:
        data = Layer(self.user_file(place), "user").data_if_readable()
        projects = known_projects(data.get("projects"))
        return [layer for project in projects for layer in _settings_of(project)]

    def uneditable_rules(self, place: HarnessPlace) -> dict[str, str]:
        folders = [_folder(place), *(project / ".claude" for project in _projects(place))]
        patterns = ("agents/**/*.md", "commands/**/*.md", "skills/*/SKILL.md")
        return front_matters(path for each in patterns for path in files_in(folders, each))

    def backups(self, place: HarnessPlace) -> list[Path]:
        file = self.user_file(place)
        return files_in([file.parent, _folder(place) / "backups"], f"{file.name}.backup*")


class _ClaudeRestrictions(Restrictions):
    def __init__(self, setup: HarnessSetup, environ: Mapping[str, str]) -> None:
        self._variables = Variables([PLAIN_BRACED], environ, {}, setup.place.folder)
        self._patterns: list[str] = []
        self._disabled: list[str] = []
        self._rejected: list[str] = []
        here = _projects(setup.place)
        own = [
            settings
            for data in setup.settings
            for directory, settings in members(data.get("projects"))
            if isinstance(settings, dict) and Path(str(directory)) in here
        ]
        for settings in [*setup.settings, *own]:
            # Claude Code skips a rule for an MCP tool if it has arguments in parentheses.
            denied = words_at(settings, "permissions", "deny") or ()
            self._patterns += (pattern for pattern in denied if "(" not in pattern)
            self._disabled += words_at(settings, "disabledMcpServers") or ()
            self._rejected += words_at(settings, "disabledMcpjsonServers") or ()

        managed = [file for file in setup.files if file.layer.owner == "administrator"]
        only_managed = any(file.data.get("allowManagedMcpServersOnly") for file in managed)
        self._denied = _filters(setup.files, "deniedMcpServers") or []
        self._allowed = _filters(managed if only_managed else setup.files, "allowedMcpServers")
        self._exclusive = [file.data for file in managed if file.path.name == _MANAGED_SERVERS]

    def enables(self, server: ServerFacts) -> bool:
        if server.name in self._disabled or (server.shared and server.name in self._rejected):
            return False
        if any(self._matches(rule, server) for rule in self._denied):
            return False
        if any(not value_at(data, "mcpServers", server.name) for data in self._exclusive):
            return False
        if self._allowed is None:
            return True
        # If the list has commands, a stdio server must match one of those. Likewise for URLs.
        kind = "serverUrl" if server.url else "serverCommand"
        deciding = [rule for rule in self._allowed if kind in rule] or self._allowed
        return any(self._matches(rule, server) for rule in deciding)

    def allowed_tools_of(self, server: str, notes: list[str]) -> AllowedTools:
        prefix = ClaudeCode.tool_prefix(server)
        patterns = (f"{prefix}*" if f"{each}__" == prefix else each for each in self._patterns)
        return allowed_tools_from(denials(patterns), prefix, notes)

    def _matches(self, rule: Table, server: ServerFacts) -> bool:
        match rule:
            case {"serverName": name}:
                return bool(name == server.name)
            case {"serverCommand": [*words]} if server.argv:
                return [self._fill_in(str(word)) for word in words] == list(server.argv)
            case {"serverUrl": str(pattern)} if server.url:
                any_path = "" if "/" in pattern.partition("://")[2] else "([/?].*)?"
                expression = re.escape(self._fill_in(pattern)).replace(r"\*", ".*") + any_path
                urls = (server.url, f"{server.url}/")
                return any(re.fullmatch(expression, url, re.IGNORECASE) for url in urls)
        return False

    def _fill_in(self, text: str) -> str:
        with contextlib.suppress(Unset):
            return self._variables.substitute(text, self._variables.resolve)
        return text


def _filters(files: list[ConfigFile], key: str) -> list[Table] | None:
    lists = [rules for file in files if (rules := Fields(file.data).take(list, key)) is not None]
    return [rule for rules in lists for rule in rules if isinstance(rule, dict)] if lists else None


def _store_key(name: str, entry: Table) -> str:
    """The key in the token file. It has a digest of the URL, so another address gets no secret."""
    where = {key: entry.get(key) for key in ("type", "url")} | {"headers": entry.get("headers", {})}
    text = json.dumps(where, separators=(",", ":"), ensure_ascii=False)
    return f"{name}|{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:16]}"


def _folder(place: HarnessPlace) -> Path:
    return place.path_from(_MOVED_BY, place.home / ".claude")


def _projects(place: HarnessPlace) -> list[Path]:
    """A project's key is its git repository. Earlier versions took the folder itself."""
    return list(dict.fromkeys(filter(None, [place.repository, place.checkout, place.folder])))


def _settings_of(project: Path) -> list[Layer]:
    return [
        Layer(project / ".claude/settings.json", "project", holds_servers=False),
        Layer(project / ".claude/settings.local.json", "user", holds_servers=False),
    ]
