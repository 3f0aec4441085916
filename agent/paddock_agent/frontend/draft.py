"""Turns an operator's input into JSON Merge Patches of a server's configuration.

Only the form of the input is checked here. The daemon decides whether the result is valid, and its
dry run says what follows from it.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Final, Literal

import msgspec
from msgspec.structs import replace

from paddock_agent.frontend.errors import UsageError
from paddock_agent.frontend.exposure import exposure, ps_shows_others
from paddock_protocol import references
from paddock_protocol.config import Consequence, MergePatch, ServerConfig
from paddock_protocol.destinations import usual_transport
from paddock_protocol.servers import (
    CLIENT_SECRET,
    NAME_PATTERN,
    Material,
    MaterialNames,
    ToolPolicy,
)
from paddock_protocol.shapes import InvalidField

Verdict = Literal["allow", "deny"]

_URL: Final = re.compile(r"[a-z]+://", re.IGNORECASE)
_NEW_SERVER: Final = {
    "enabled": True,
    "authentication": "none",
    "toolPolicy": {"mode": "all", "tools": []},
}


def is_url(word: str) -> bool:
    return bool(_URL.match(word))


def group_pairs(words: Sequence[str], complaint: str) -> dict[str, list[str]]:
    """The values of NAME=VALUE words, by name. Any other word is refused with `complaint`."""
    grouped: dict[str, list[str]] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not (name and equals):
            raise UsageError(complaint)
        grouped.setdefault(name, []).append(value)
    return grouped


def earlier_calls_from(words: Sequence[str]) -> list[dict[str, Any]]:
    """A rule's `after`, from SERVER:TOOLS words. Commas separate the tools."""
    tools: dict[str, list[str]] = {}
    for word in words:
        server, _, globs = word.partition(":")
        if not (server and all(globs.split(","))):
            raise UsageError(f"An earlier call is SERVER:TOOLS, as in 'fetch:*', not {word!r}.")
        tools.setdefault(server, []).extend(globs.split(","))
    return [{"server": server, "tools": list(dict.fromkeys(tools[server]))} for server in tools]


def patch_between(before: Mapping[str, Any], after: Mapping[str, Any]) -> MergePatch:
    """The patch that turns one JSON object into the other."""
    patch: MergePatch = dict.fromkeys(key for key in before if key not in after)
    for key, value in after.items():
        if value != (old := before.get(key)):
            both_objects = isinstance(old, dict) and isinstance(value, dict)
            patch[key] = patch_between(before[key], value) if both_objects else value
    return patch


def policy_patch(policy: ToolPolicy, verdict: Verdict, tools: Sequence[str]) -> MergePatch:
    """The patch that gives `tools` this verdict, and leaves that of every other tool."""
    if policy.mode == verdict:
        return exact_policy_patch(verdict, [*policy.tools, *tools])
    if policy.mode == "all":
        return {} if verdict == "allow" else exact_policy_patch(verdict, tools)
    return exact_policy_patch(policy.mode, [name for name in policy.tools if name not in tools])


def exact_policy_patch(mode: str, tools: Sequence[str]) -> MergePatch:
    return {"toolPolicy": {"mode": mode, "tools": list(dict.fromkeys(tools))}}


def material_from(names: MaterialNames, values: Mapping[str, str]) -> Material:
    """Sort new values for a server's secrets into headers, variables and the client secret."""
    return Material(
        headers={name: values[name] for name in names.headers if name in values} or None,
        env={name: values[name] for name in names.env if name in values} or None,
        client_secret=values.get(CLIENT_SECRET) if names.client_secret else None,
    )


@dataclass(frozen=True)
class Draft:
    """The input of the CLI's `add` and `edit`, and of the TUI's form. None leaves a field as it is.

    `target` is a URL, or a command with its arguments. `settings` is a patch of the settings.
    """

    name: str | None = None
    target: Sequence[str] = ()
    transport: str | None = None
    authentication: str | None = None
    client_id: str | None = None
    scopes: Sequence[str] | None = None
    material: Material = field(default_factory=Material)
    settings: MergePatch = field(default_factory=dict)

    def new_server(self) -> dict[str, Any]:
        """The whole entry of a server to add."""
        return _NEW_SERVER | _without_nulls(self.patch(None))

    def patch(self, current: ServerConfig | None) -> MergePatch:
        if self.name is not None and not re.fullmatch(NAME_PATTERN, self.name):
            # The daemon would refuse it too, but by quoting the regular expression.
            raise InvalidField("name", "must be a-z, and then up to 47 of a-z, 0-9, _ and -")
        oauth: MergePatch = {}
        if self.client_id is not None:
            oauth["clientId"] = self.client_id or None
        if self.scopes is not None:
            oauth["scopes"] = list(self.scopes) or None
        given = {
            "name": self.name,
            "authentication": self.authentication,
            "oauth": oauth or None,
            "material": self._material_patch(current) or None,
            "settings": self.settings or None,
        }
        return self._target_patch(current) | {k: v for k, v in given.items() if v is not None}

    def exposure(self, server: str) -> list[Consequence]:
        """The warning that `ps` shows the secrets among the command's arguments, if it applies.

        A reference that the operator wrote is deliberate, so only a bare credential needs consent.
        """
        target, found = self._extracted
        names = references.names_in(*target[1:])
        if self._is_remote or not (names and ps_shows_others()):
            return []
        message = exposure(server, names)
        return [Consequence("secret_exposed", message, server, confirm=bool(found))]

    @property
    def has_secrets(self) -> bool:
        return bool(self.material or references.names_in(*self._extracted[0]))

    @property
    def _is_remote(self) -> bool:
        return bool(self.target) and is_url(self.target[0])

    @cached_property
    def _extracted(self) -> tuple[list[str], dict[str, str]]:
        """The target with a reference in the place of each credential, and the credentials."""
        if not self.target:
            return [], {}
        first, *rest = self.target
        # Its patterns take long to compile, and most commands that use this module only read.
        from paddock_protocol.extraction import Extraction

        extraction = Extraction(self.material.env)
        if self._is_remote:
            return [extraction.from_url(first), *rest], extraction.env
        return [first, *extraction.from_arguments(rest)], extraction.env

    def _target_patch(self, current: ServerConfig | None) -> MergePatch:
        target, _ = self._extracted
        if self._is_remote:
            url, *rest = target
            if rest:
                raise UsageError("A URL takes no arguments. For headers, see --header.")
            transport = current.transport if current and url == current.url else None
            return {"transport": self.transport or transport or usual_transport(url), "url": url}
        if self.transport and (target or not (current and current.url)):
            raise UsageError("--transport is for a URL, such as https://HOST/mcp.")
        if not target:
            return {"transport": self.transport} if self.transport else {}
        program, *args = target
        # The daemon starts the command in another folder, where a relative path finds nothing.
        # A path that the server already has is relative to its own folder, and so is left alone.
        own_folder = current and program == current.command and current.settings.cwd
        if "/" in program and not self.settings.get("cwd", own_folder):
            program = os.path.join(os.getcwd(), program.removeprefix("./"))
        return {"transport": "stdio", "command": program, "args": args or None}

    def _material_patch(self, current: ServerConfig | None) -> MergePatch:
        """The given secrets replace all the stored ones, so the patch has a null for the rest."""
        env = (self.material.env or {}) | self._extracted[1]
        given: MergePatch = msgspec.to_builtins(replace(self.material, env=env or None))
        if not (given and current and (names := current.material_names)):
            return given
        for part, stored in (("env", names.env), ("headers", names.headers)):
            if stored:
                given[part] = dict.fromkeys(stored) | given.get(part, {})
        return {"clientSecret": None} | given if names.client_secret else given


def _without_nulls(patch: MergePatch) -> MergePatch:
    """Apply the patch to an empty document."""
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in patch.items()
        if value is not None
    }
