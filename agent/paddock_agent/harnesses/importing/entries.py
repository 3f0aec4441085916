"""One entry of a harness's file, as a definition.

The reader knows the usual spelling of each field, and takes every other from the dialects.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Final

import msgspec

from paddock_agent.harnesses.common.entry import Entry
from paddock_agent.harnesses.common.fields import Fields
from paddock_agent.harnesses.common.restrictions import denials, policy_from, strictest
from paddock_agent.harnesses.common.variables import expand_home
from paddock_agent.harnesses.formats.files import ConfigError
from paddock_agent.harnesses.importing.sources import Source
from paddock_agent.harnesses.interface import Spellings
from paddock_agent.harnesses.table import DIALECTS
from paddock_protocol import shapes, validation
from paddock_protocol.errors import ControlError
from paddock_protocol.servers import Definition, Settings, ToolPolicy

_ALIASES: Final = Spellings._make(
    tuple(key for dialect in DIALECTS for key in getattr(dialect.spellings, field))
    for field in Spellings._fields
)
URL_KEYS: Final = (*_ALIASES.http_url, "url", *_ALIASES.url)

# None leaves it to the URL: the harness would try Streamable HTTP, and then SSE.
_TRANSPORTS: Final = {
    **dict.fromkeys(("stdio", *_ALIASES.stdio_types), "stdio"),
    **dict.fromkeys(("http", "streamablehttp"), "http"),
    "sse": "sse",
    **dict.fromkeys(_ALIASES.remote_types, None),
}
_SSE_PATH: Final = re.compile(r"[^?#]*/sse/?([?#]|$)")


@dataclass(frozen=True)
class Candidate:
    """`notes` tell the user where it differs from the entry."""

    definition: Definition
    settings: Settings
    notes: list[str]


def read_entry(source: Source, given_name: str, name: str) -> Candidate:
    entry = source.entries[given_name]
    if not isinstance(entry, dict):
        raise ConfigError("it is no object")
    try:
        return _Reader(source, Fields(entry)).read(given_name, name)
    except ControlError as error:
        raise ConfigError(error.message) from None
    except UnicodeEncodeError:
        raise ConfigError("it holds text that is not valid Unicode") from None


class _Reader:
    def __init__(self, source: Source, fields: Fields) -> None:
        self._restrictions = source.restrictions
        self._project = source.project
        self._fields = fields
        self._entry = Entry(fields, source.variables)
        self._settings: dict[str, str] = {}

    def read(self, given_name: str, name: str) -> Candidate:
        fields = self._fields
        transport = self._transport()
        switched_on = [
            fields.take(bool, "enabled") is not False,
            not fields.take(bool, "disabled"),
            *(each.enables(given_name) for each in self._restrictions),
        ]
        body = {
            "name": name,
            "enabled": all(switched_on),
            "toolPolicy": strictest(list(self._policies(given_name))),
            **(self._stdio() if transport == "stdio" else self._remote(transport)),
        }
        # A file's JSON can spell a lone surrogate, which no request could carry.
        msgspec.json.encode((body, self._settings))
        definition = shapes.convert(body, Definition)
        settings = shapes.convert(self._settings, Settings)
        validation.validate_spec(definition)
        validation.validate_settings(settings)
        if definition.material:
            validation.validate_material(definition, definition.material)
        return Candidate(definition, settings, self._entry.report())

    def _transport(self) -> str | None:
        fields = self._fields
        has_command, has_url = fields.peek("command"), any(map(fields.peek, URL_KEYS))
        if not has_command and not has_url:
            raise ConfigError("it has neither a `command` nor a `url`")
        if kind := fields.take(str, "type", *_ALIASES.type):
            spelling = re.sub("[-_]", "", kind.lower())
            if spelling not in _TRANSPORTS:
                raise ConfigError(f"Paddock has no transport `{kind}`; use stdio, http or sse")
            return _TRANSPORTS[spelling]
        if has_command and has_url:
            raise ConfigError("it has both a `command` and a `url`; remove one, or give a `type`")
        if has_command:
            return "stdio"
        return "http" if any(map(fields.peek, _ALIASES.http_url)) else None

    def _policies(self, server: str) -> Iterator[ToolPolicy]:
        """The entry's own lists, and then the rules outside it."""
        entry = self._entry
        for key in _ALIASES.allowed_tools:
            if (names := self._fields.words(key)) is not None:
                # `name(anything)` stands for `name`.
                yield ToolPolicy("allow", [name.partition("(")[0] for name in names])
        for dialect in DIALECTS:
            if (names := dialect.allowed_tools(entry)) is not None:
                yield ToolPolicy("allow", names)
        for key in _ALIASES.denied_tools:
            yield policy_from(denials(self._fields.words(key) or ()), "", entry.notes)
        for restrictions in self._restrictions:
            yield restrictions.policy_of(server, entry.notes)

    def _stdio(self) -> dict[str, Any]:
        entry = self._entry
        env = _merged(dialect.env(entry) for dialect in DIALECTS)
        env |= self._secrets(*_ALIASES.env, "env")
        command, *args = [entry.public(word, own=env) for word in self._argv()]
        if cwd := self._fields.take(str, "cwd"):
            self._settings["cwd"] = str(self._project / expand_home(entry.public(cwd)))
        elif any(word == "." or word.startswith(("./", "../")) for word in (command, *args)):
            self._settings["cwd"] = str(self._project)
            entry.notes.append(f"it has a relative path, so it starts in {self._project}")
        return {
            "transport": "stdio",
            "authentication": "none",
            "command": command,
            "args": args or None,
            "material": {"env": env} if env else None,
        }

    def _argv(self) -> list[str]:
        args = self._fields.words("args") or []
        for dialect in DIALECTS:
            if words := dialect.command(self._entry, args):
                return [*words, *args]
        return [(self._fields.take(str, "command") or "").strip(), *args]

    def _remote(self, transport: str | None) -> dict[str, Any]:
        notes = self._entry.notes
        url = self._entry.public(self._fields.take(str, *URL_KEYS) or "").strip()
        body = {"transport": transport or ("sse" if _SSE_PATH.match(url) else "http"), "url": url}
        headers = self._headers()
        oauth = self._oauth()
        if oauth and "authorization" not in map(str.lower, headers):
            if headers:
                notes.append(f"not carried over beside OAuth: headers {', '.join(headers)}")
            return body | oauth
        if oauth:
            notes.append("not carried over beside an Authorization header: OAuth")
        if headers:
            return body | {"authentication": "headers", "material": {"headers": headers}}
        return body | {"authentication": "none"}

    def _headers(self) -> dict[str, str]:
        headers = self._secrets(*_ALIASES.headers, "headers")
        headers |= _merged(dialect.headers(self._entry) for dialect in DIALECTS)
        return {name: value.strip() for name, value in headers.items()}

    def _oauth(self) -> dict[str, Any] | None:
        fields, fill = self._fields, self._entry.secret
        key = next((key for key in _ALIASES.oauth if isinstance(fields.peek(key), dict)), "oauth")
        if isinstance(fields.peek(key), bool):
            return {"authentication": "oauth"} if fields.take(bool, key) else None
        scopes = [scope for alias in _ALIASES.scopes for scope in fields.words(alias) or ()]
        if fields.peek(key) is None and not scopes:
            return None
        client = fields.part(key)
        if client.take(bool, "enabled") is False:
            return None
        if isinstance(client.peek("scopes"), list):
            scopes = client.words("scopes") or []
        elif spaced := client.take(str, "scope", "scopes"):
            scopes = spaced.split()
        client_id = client.take(str, "clientId", *_ALIASES.client_id)
        secret = client.take(str, "clientSecret", *_ALIASES.client_secret)
        return {
            "authentication": "oauth",
            "oauth": {"clientId": fill(client_id or "") or None, "scopes": scopes or None},
            "material": {"clientSecret": fill(secret)} if secret else None,
        }

    def _secrets(self, *keys: str) -> dict[str, str]:
        """Merged first, so that an unset variable in a value that is overridden does no harm."""
        given = _merged(map(self._fields.table, keys))
        return {name: self._entry.secret(value) for name, value in given.items()}


def _merged(tables: Iterable[dict[str, str]]) -> dict[str, str]:
    return {name: value for table in tables for name, value in table.items()}
