"""Gemini CLI. Its servers and most of its rules share one file, `settings.json`."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Final

from paddock_agent.harnesses.common.restrictions import Restrictions
from paddock_agent.harnesses.common.setup import (
    HarnessPlace,
    HarnessSetup,
    Layer,
    Table,
    files_in,
    front_matters,
    known_projects,
    members,
    value_at,
)
from paddock_agent.harnesses.common.variables import BARE, PLAIN_BRACED, Variables, read_env_file
from paddock_agent.harnesses.dialects.gemini import rules
from paddock_agent.harnesses.formats.documents import Document, JsonList
from paddock_agent.harnesses.formats.files import ConfigError
from paddock_agent.harnesses.interface import FieldNames, GrantStore, Harness

_FOLDER: Final = ".gemini"
_FILE: Final = "settings.json"
_SYSTEM: Final = Path("/etc/gemini-cli")
_GEMINI_ONLY_FIELDS: Final = frozenset({"httpUrl", "includeTools", "excludeTools", "trust"})


class GeminiCli(Harness):
    name = "gemini"
    title = "Gemini CLI"
    needs_text = True
    project_folders = (_FOLDER,)
    field_names = FieldNames(
        http_url=("httpUrl",), allowed_tools=("includeTools",), denied_tools=("excludeTools",)
    )
    references = (PLAIN_BRACED, BARE)
    rule_fields = ("includeTools", "excludeTools", "trust", "description")
    tool_prefix = staticmethod(rules.tool_prefix)

    def user_file(self, place: HarnessPlace) -> Path:
        return _home(place) / _FOLDER / _FILE

    def layers(self, place: HarnessPlace) -> list[Layer]:
        system = place.path_from("GEMINI_CLI_SYSTEM_SETTINGS_PATH", _SYSTEM / _FILE)
        defaults = system.with_name("system-defaults.json")
        user = Layer(self.user_file(place), "user")
        settings = [
            Layer(place.path_from("GEMINI_CLI_SYSTEM_DEFAULTS_PATH", defaults), "administrator"),
            user,
            Layer(place.folder / _FOLDER / _FILE, "project"),
            Layer(system, "administrator"),
        ]
        central = files_in([_SYSTEM], "policies/*.toml")
        of_extensions = files_in([user.path.parent], "extensions/*/policies/*.toml")
        return [
            *settings,
            Layer(user.path.with_name(rules.SWITCHES), "user", holds_servers=False),
            *(Layer(path, "administrator", holds_servers=False) for path in central),
            *(layer for each in settings for layer in _policy_files(each, place)),
            *(Layer(path, "project", holds_servers=False) for path in of_extensions),
        ]

    def layers_beside(self, path: Path, place: HarnessPlace) -> list[Layer]:
        """These files count as a project's, so that they cannot undo a denial of the user's."""
        policies = (layer.path for layer in _policy_files(Layer(path, "user"), place))
        paths = [path.with_name(rules.SWITCHES), *policies]
        return [Layer(each, "project", holds_servers=False) for each in paths]

    def recognizes(self, path: Path, data: Table) -> bool:
        """A guess is not enough: Gemini CLI fills in `$NAME`, which is plain text to the others."""
        entries = [entry for _, entry in members(data.get(self.servers_key))]
        return bool(entries) and (
            path.name == _FILE
            or rules.has_lists(data)
            or any(key in _GEMINI_ONLY_FIELDS for entry in entries for key, _ in members(entry))
        )

    def restrictions(self, setup: HarnessSetup) -> Restrictions:
        return rules.GeminiRestrictions(setup)

    def omissions(self, setup: HarnessSetup) -> list[str]:
        return [
            f"not carried over: the rules in {file.path} that deny only some calls"
            for file in setup.files
            if rules.denies_only_some_calls(file)
        ]

    def environment(self, setup: HarnessSetup) -> Mapping[str, str]:
        return _environment(setup.place)

    def login_field(self, entry: Table) -> str | None:
        is_usual = entry.get("authProviderType") in (None, "dynamic_discovery")
        return None if is_usual else "authProviderType"

    def copy_rules(self, document: Document, old: str, new: str) -> None:
        rules.copy_rules(document, old, new)

    def grant_store(self, place: HarnessPlace) -> GrantStore:
        path = self.user_file(place).with_name("mcp-oauth-tokens.json")
        return GrantStore(
            path,
            token="token",
            server_of=lambda _, grant: value_at(grant, "serverName"),
            syntax=JsonList,
        )

    def other_projects_settings(self, place: HarnessPlace) -> list[Layer]:
        registry = Layer(self.user_file(place).with_name("projects.json"), "user")
        projects = known_projects(registry.data_if_readable().get("projects"))
        return [Layer(project / _FOLDER / _FILE, "project") for project in projects]

    def uneditable_rules(self, place: HarnessPlace) -> dict[str, str]:
        folders = [_home(place) / _FOLDER, place.folder / _FOLDER]
        return front_matters(files_in(folders, "agents/*.md"))


def _policy_files(settings: Layer, place: HarnessPlace) -> Iterator[Layer]:
    """The policies that a settings file names. `policyPaths` replaces the user's `policies/`."""
    data = settings.data_if_readable()
    variables = Variables(
        GeminiCli.references, _environment(place), {}, place.folder, unset_is_empty=True
    )

    def named_by(key: str) -> Iterator[Path]:
        for _, written in members(data.get(key)):
            filled = variables.substitute(str(written), variables.resolve)
            at_home = re.match(r"(?i)(~|%userprofile%)(/|$)", filled)
            path = _home(place) / filled[at_home.end() :] if at_home else place.folder / filled
            if os.path.isdir(path):
                yield from files_in([path], "*.toml") + files_in([path], ".*.toml")
            elif path.suffix == ".toml":
                yield path

    for path in named_by("adminPolicyPaths"):
        yield Layer(path, "administrator", holds_servers=False)
    for path in named_by("policyPaths"):
        is_own = settings.owner == "user" and _is_private(path, settings.path, place)
        yield Layer(path, "user" if is_own else "project", holds_servers=False)
    if settings.owner == "user" and not data.get("policyPaths"):
        for path in files_in([settings.path.parent], "policies/*.toml"):
            yield Layer(path, "user", holds_servers=False)


def _is_private(policy: Path, settings: Path, place: HarnessPlace) -> bool:
    """Whether the policy has the same owner as the settings, and is not in the project."""
    with contextlib.suppress(OSError, ValueError):
        checkout = place.checkout
        if checkout and policy.is_relative_to(checkout) and not settings.is_relative_to(checkout):
            return False
        return policy.stat().st_uid == settings.stat().st_uid
    return False


def _environment(place: HarnessPlace) -> Mapping[str, str]:
    """Return the environment, with the nearest `.env` file supplying what it lacks."""
    folders = [*reversed(place.folders_from(None)), _home(place)]
    paths = (folder / name for folder in folders for name in (f"{_FOLDER}/.env", ".env"))
    if nearest := next(filter(os.path.isfile, paths), None):
        # Gemini CLI ignores one that it cannot read.
        with contextlib.suppress(ConfigError):
            return {**read_env_file(nearest, strict=False), **place.environ}
    return place.environ


def _home(place: HarnessPlace) -> Path:
    return place.path_from("GEMINI_CLI_HOME", place.home)
