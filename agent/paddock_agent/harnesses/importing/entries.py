"""One entry of a harness's file, as a server's configuration.

The reader knows the usual name of each field, and takes every other from the dialects.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Final, NamedTuple

import msgspec

from paddock_agent.harnesses.common.entry import NO_VALUE, Fields, ServerEntry
from paddock_agent.harnesses.common.launchers import argv_of
from paddock_agent.harnesses.common.restrictions import (
    AllowedTools,
    ServerFacts,
    allowed_tools_from,
    denials,
    strictest,
)
from paddock_agent.harnesses.common.setup import Table
from paddock_agent.harnesses.common.variables import expand_home, read_env_file
from paddock_agent.harnesses.formats.files import ConfigError, NotImportable
from paddock_agent.harnesses.importing import extraction, launch, mcp_remote
from paddock_agent.harnesses.importing.sources import Source
from paddock_agent.harnesses.table import DIALECTS, FIELD_NAMES, URL_KEYS
from paddock_protocol import shapes, validation
from paddock_protocol.config import ConfiguredServer
from paddock_protocol.destinations import digest, usual_transport
from paddock_protocol.errors import ControlError
from paddock_protocol.servers import CLIENT_SECRET, Material, MaterialNames, ToolPolicy

_GLOBS_IN_A_RULE: Final = 64

# None leaves it to the URL: the harness would try Streamable HTTP, and then SSE.
_TRANSPORTS: Final = {
    **dict.fromkeys(("stdio", *FIELD_NAMES.stdio_types), "stdio"),
    **dict.fromkeys(("http", "streamablehttp"), "http"),
    "sse": "sse",
    **dict.fromkeys(FIELD_NAMES.remote_types, None),
}


class Candidate(NamedTuple):
    """A server that an entry would become. `notes` tell the user where the two differ."""

    server: ConfiguredServer
    notes: list[str]


class Secrets(NamedTuple):
    """An entry's credentials by name: in fields of their own, and in its arguments or URL."""

    apart: dict[str, str]
    inline: dict[str, str]

    def __repr__(self) -> str:
        return "Secrets(...)"

    def __bool__(self) -> bool:
        return bool(self.apart or self.inline)


def read_entry(source: Source, given_name: str, name: str) -> Candidate:
    """Read one entry. The harness ignores faults in a disabled one, so they fail no import."""
    reader, entry = _EntryReader(source, given_name), source.entries[given_name]
    try:
        return reader.read(name)
    except ConfigError:
        facts = facts_of(given_name, entry, source.shared)
        if is_switched_on(entry) and all(each.enables(facts) for each in source.restrictions):
            raise
    try:
        return _EntryReader(source, given_name, switched_off=True).read(name)
    except ConfigError as error:
        raise NotImportable(f"it is disabled, and {error}") from None


def is_switched_on(entry: Table) -> bool:
    return entry.get("enabled") is not False and entry.get("disabled") is not True


def facts_of(name: str, entry: Table, shared: bool) -> ServerFacts:
    """Describe the entry as it is written, with no reference filled in."""
    url = next((str(entry[key]) for key in URL_KEYS if entry.get(key)), None)
    return ServerFacts(name, shared, argv_of(entry), url)


def destinations_of(source: Source, given_name: str) -> set[str]:
    """The digest of each form in which a server may hold the entry's command or URL.

    There is none if that cannot be read, as when it needs a variable that is not set.
    """
    digests: set[str] = set()
    # An earlier release imported mcp-remote as a command.
    for as_written in (False, True):
        with contextlib.suppress(ConfigError):
            reader = _EntryReader(source, given_name, as_written=as_written)
            digests.update(map(digest, reader.destinations()))
    return digests


def secrets_of(source: Source, given_name: str) -> Secrets | None:
    """Return None if the entry cannot be read. An unset variable counts as an empty one."""
    lenient = replace(source, variables=replace(source.variables, unset_is_empty=True))
    with contextlib.suppress(ConfigError):
        return _EntryReader(lenient, given_name).secrets()
    return None


def _deny_rules(globs: tuple[str, ...]) -> list[Table]:
    starts = range(0, len(globs), _GLOBS_IN_A_RULE)
    return [{"tools": globs[at : at + _GLOBS_IN_A_RULE], "deny": True} for at in starts]


class _EntryReader:
    def __init__(
        self,
        source: Source,
        given_name: str,
        *,
        switched_off: bool = False,
        as_written: bool = False,
    ) -> None:
        entry = source.entries[given_name]
        if not isinstance(entry, dict):
            raise NotImportable("it is not an object")
        self._given_name = given_name
        self._switched_off = switched_off
        self._login_field = extraction.login_field(entry)
        self._source = source
        self._project = source.project
        self._scope = source.scopes.get(given_name)
        self._written = entry
        self._remote_entry, notes = mcp_remote.convert(entry, source.variables)
        self._fields = Fields(entry if as_written else self._remote_entry or entry)
        self._entry = ServerEntry(self._fields, source.variables, keeps_unset=switched_off)
        self._entry.notes += notes

    def read(self, name: str) -> Candidate:
        try:
            return self._read(name)
        except ControlError as error:
            raise ConfigError(error.cause) from None
        except UnicodeEncodeError:
            raise ConfigError("it holds text that is not valid Unicode") from None

    def _read(self, name: str) -> Candidate:
        facts, transport = ServerFacts(self._given_name, self._source.shared), self._transport()
        if transport == "stdio":
            words, env = self._argv(), self._env()
            if not self._switched_off:
                facts = facts._replace(argv=self._as_launched(words, env))
            body = self._stdio(words, env)
        else:
            written = self._url()
            if not self._switched_off:
                facts = facts._replace(url=self._entry.fill_public(written))
            body = self._remote(transport, written)
            if self._remote_entry:
                # The harness's rules know it by its command.
                facts = facts_of(self._given_name, self._written, self._source.shared)
        if self._scope:
            body["settings"]["project"] = str(self._scope)
            self._entry.notes.append(f"it is offered only in {self._scope} and its git worktrees")
        enabled, (policy, denied_globs) = self._access_everywhere(facts)
        body |= {"name": name, "enabled": enabled, "toolPolicy": policy}
        body |= {"rules": _deny_rules(denied_globs)}
        # A file's JSON can spell a lone surrogate, which no request could carry.
        msgspec.json.encode(body)
        server = _without_unknown_values(shapes.convert(body, ConfiguredServer))
        validation.validate_entry(server)
        self._entry.notes += extraction.extraction_notes(self._entry, server)
        return Candidate(server, self._entry.report(self._source.rule_fields))

    def destinations(self) -> Iterator[list[str]]:
        if self._transport() != "stdio":
            written = self._url()
            yield [self._entry.fill_public(written)]
            yield [extraction.extract_from_url(self._entry, written)[0]]
            return
        words = self._argv()
        try:
            env = self._env()
        except ConfigError:
            env = {}
        concealed, _ = extraction.extract_from_command(self._entry, words, env)
        relative = launch.with_relative_project(words, concealed, self._project)
        for argv in (self._as_launched(words, env), concealed, relative):
            yield from (argv, launch.with_absolute_paths(argv, self._project))

    def secrets(self) -> Secrets:
        entry = self._entry
        if self._transport() == "stdio":
            words, env = self._argv(), self._env()
            _, inline = extraction.extract_from_command(entry, words, env)
            apart = {k: v for k, v in env.items() if not extraction.is_plain(entry, k, v)}
        else:
            _, inline = extraction.extract_from_url(entry, self._url())
            material = (extraction.oauth_of(entry) or {}).get("material") or {}
            apart = extraction.headers_of(entry)
            apart[CLIENT_SECRET] = material.get("clientSecret", "")
        return Secrets({name: value for name, value in apart.items() if value}, inline)

    def _transport(self) -> str | None:
        fields = self._fields
        has_command, has_url = fields.peek("command"), any(map(fields.peek, URL_KEYS))
        if fields.peek("type") in FIELD_NAMES.foreign_types:
            raise NotImportable(f"Paddock has no transport `{fields.peek('type')}`")
        if not has_command and not has_url:
            raise ConfigError("it has neither a `command` nor a `url`")
        if kind := fields.take(str, "type") or fields.take_if(str, *FIELD_NAMES.type):
            spelling = re.sub("[-_]", "", kind.lower())
            if spelling not in _TRANSPORTS:
                raise ConfigError(f"Paddock has no transport `{kind}`; use stdio, http or sse")
            return _TRANSPORTS[spelling]
        if has_command and has_url:
            raise ConfigError("it has both a `command` and a `url`; remove one, or give a `type`")
        if has_command:
            return "stdio"
        return "http" if any(map(fields.peek, FIELD_NAMES.http_url)) else None

    def _access_everywhere(self, facts: ServerFacts) -> tuple[bool, AllowedTools]:
        """One server serves every project, so the user is told what this project has changed.

        A project may enable a server, which is how a harness offers one to that project alone. It
        cannot lift the denial of a tool.
        """
        enabled, here = self._access(facts)
        user_wide, project, notes = self._source.user_wide, self._project, self._entry.notes
        if not user_wide or not isinstance(user_wide.entries.get(facts.name), dict):
            return enabled, here
        outside = _EntryReader(user_wide, facts.name, switched_off=self._switched_off)
        enabled_outside, everywhere = outside._access(facts)
        tools = strictest([everywhere, here])
        if enabled != enabled_outside:
            notes.append(f"it is {'enabled' if enabled else 'disabled'} only because of {project}")
        if tools != everywhere:
            notes.append(f"the tools that {project} denies are now denied in every project")
        if strictest([here, everywhere]) != here:
            notes.append(f"the tools that only {project} allows stay denied")
        return enabled, tools

    def _access(self, facts: ServerFacts) -> tuple[bool, AllowedTools]:
        """Return whether the harness would start the server, and which tools it would allow."""
        fields, notes, restrictions = self._fields, self._entry.notes, self._source.restrictions
        enabled = fields.take(bool, "enabled") is not False
        enabled &= not fields.take(bool, "disabled") and not self._switched_off
        enabled &= all(each.enables(facts) for each in restrictions)
        limits = []
        for key in FIELD_NAMES.allowed_tools:
            if (names := fields.words(key)) is not None:
                # `name(anything)` stands for `name`, and an empty name matches no tool.
                names = [name.partition("(")[0] for name in names if name]
                limits.append(AllowedTools(ToolPolicy("allow", names)))
        for dialect in DIALECTS:
            if policy := dialect.tool_policy(self._entry):
                limits.append(AllowedTools(policy))
        for key in FIELD_NAMES.denied_tools:
            rules = denials(fields.words(key) or ())
            limits.append(allowed_tools_from(rules, "", notes, alphabet=None))
        limits += (each.allowed_tools_of(facts.name, notes) for each in restrictions)
        return enabled, strictest(limits)

    def _stdio(self, words: list[str], env: dict[str, str]) -> dict[str, Any]:
        entry = self._entry
        argv, in_arguments = extraction.extract_from_command(entry, words, env)
        plain = {name for name in env if extraction.is_plain(entry, name, env[name])}
        plain -= in_arguments.keys()
        has_material = bool(in_arguments or env.keys() - plain)
        written = self._fields.take(str, "cwd")
        cwd = written and str(self._project / expand_home(entry.fill_public(written)))
        start = launch.ProcessSpec(argv, env, cwd)
        is_in_project = not written or (cwd == str(self._project) and written[0] not in "/~")
        if is_in_project and not has_material and self._source.lets_follow(self._given_name):
            argv, cwd = launch.with_relative_project(words, argv, self._project), None
            if self._source.is_foreign and launch.needs_the_folder(start, self._project):
                self._scope = self._scope or self._project
        else:
            argv, env, cwd = launch.resolve_paths(start, self._project, has_material, entry.notes)
        if readable := {name: value for name, value in env.items() if name in plain}:
            entry.notes.append(f"plain variables: {', '.join(readable)}")
        hidden = {name: env[name] for name in env if name not in plain} | in_arguments
        if hidden:
            entry.notes.append(f"secrets: {', '.join(hidden)}")
        return {
            "transport": "stdio",
            "authentication": "none",
            "command": argv[0],
            "args": argv[1:] or None,
            "settings": {key: value for key, value in (("cwd", cwd), ("env", readable)) if value},
            "material": {"env": hidden} if hidden else None,
        }

    def _env(self) -> dict[str, str]:
        entry, env = self._entry, {}
        if env_file := self._fields.take(str, "envFile"):
            env = read_env_file(self._project / expand_home(entry.fill_public(env_file)))
        for dialect in DIALECTS:
            env |= dialect.env(entry)
        return env | self._entry.fill_secret_table(*FIELD_NAMES.env, "env")

    def _as_launched(self, words: list[str], env: dict[str, str]) -> list[str]:
        return [self._entry.fill_public(word, own=env) for word in words]

    def _argv(self) -> list[str]:
        args = self._fields.words("args") or []
        for dialect in DIALECTS:
            if words := dialect.command(self._entry, args):
                return [*words, *args]
        return [(self._fields.take(str, "command") or "").strip(), *args]

    def _url(self) -> str:
        return (self._fields.take(str, *URL_KEYS) or "").strip()

    def _remote(self, transport: str | None, written: str) -> dict[str, Any]:
        url, in_url = extraction.extract_from_url(self._entry, written)
        body = extraction.authentication_of(self._entry, self._given_name in self._source.logins)
        if self._login_field:
            self._entry.notes.append(f"it needs credentials in place of `{self._login_field}`")
        if in_url:
            body["material"] = {**(body.get("material") or {}), "env": in_url}
        return body | {"transport": transport or usual_transport(url), "url": url, "settings": {}}


def _without_unknown_values(server: ConfiguredServer) -> ConfiguredServer:
    """A value that needs an unset variable is only named, so that the daemon has it as missing."""
    given = server.material or Material()

    def known(values: Mapping[str, str] | None) -> dict[str, str] | None:
        return {k: v for k, v in (values or {}).items() if NO_VALUE not in v} or None

    secret = None if NO_VALUE in (given.client_secret or "") else given.client_secret
    material = Material(headers=known(given.headers), env=known(given.env), client_secret=secret)
    names = MaterialNames(
        headers=tuple(given.headers or ()),
        env=tuple(given.env or ()),
        client_secret=bool(given.client_secret),
    )
    return msgspec.structs.replace(
        server, material=None if material == Material() else material, material_names=names
    )
