"""Reads an entry that runs `mcp-remote` as the remote server that it stands for.

That program connects a harness that speaks only stdio to a URL, which Paddock does by itself. An
entry with an option or a variable that Paddock has nothing like stays a command.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any, Final

from paddock_agent.harnesses.common.launchers import argv_of
from paddock_agent.harnesses.common.setup import Table
from paddock_agent.harnesses.common.variables import Variables
from paddock_agent.harnesses.table import FIELD_NAMES

_PROGRAM: Final = re.compile(r"mcp-remote(@[^/:\s]+)?")
_LAUNCHER_WORDS: Final = frozenset(
    {"npx", "bunx", "pnpx", "npm", "pnpm", "yarn", "exec", "dlx", "cmd", "/c"}
    | {"-y", "--yes", "-q", "--quiet", "--", "-p", "--package"}
)
_TRANSPORTS: Final = {
    "http-first": None,
    "http-only": "http",
    "sse-first": "sse",
    "sse-only": "sse",
}
# These concern only the program's own output and its own login page.
_IGNORED: Final = frozenset({"--allow-http", "--debug", "--silent"})
_IGNORED_WITH_VALUE: Final = frozenset({"--host", "--auth-timeout"})
_OWN_REFERENCE: Final = re.compile(r"\$\{([^}]+)\}")
_VARIABLE_KEYS: Final = (*FIELD_NAMES.env, "env")


class _NoEquivalent(Exception):
    """Its argument names the part of the entry that a remote server could not have."""


def convert(entry: Table, variables: Variables) -> tuple[Table | None, list[str]]:
    """The remote server's entry, or None if it stays as it is; and the notes for the user."""
    try:
        remote = _as_remote(entry, variables)
    except _NoEquivalent as part:
        return None, [f"it goes on running mcp-remote, because of its {part}"]
    return remote, ["Paddock connects to it directly, without mcp-remote"] if remote else []


def _as_remote(entry: Table, variables: Variables) -> Table | None:
    argv = argv_of(entry)
    names = [PurePath(word).name for word in argv[:1]] + argv[1:]
    start = next((at for at, name in enumerate(names) if not _is_launch(name)), len(names))
    if not any(map(_PROGRAM.fullmatch, names[:start])):
        return None
    tables = (entry[key] for key in _VARIABLE_KEYS if isinstance(entry.get(key), dict))
    env = {name: str(value) for table in tables for name, value in table.items()}
    remote = _read_arguments(iter(argv[start:]))
    headers = remote.get("headers", {})
    used = {name for value in headers.values() for name in _OWN_REFERENCE.findall(value)}
    if unused := (env.keys() - used) | (entry.keys() & {"envFile"}):
        raise _NoEquivalent(min(unused))
    for name, value in headers.items():
        headers[name] = _with_own_variables(value, env, variables)
    # The program logs in whenever the server asks it to, and so does Paddock with OAuth on.
    if "authorization" not in map(str.lower, headers):
        remote.setdefault("oauth", True)
    gone = ("type", "command", "args", "cwd", *_VARIABLE_KEYS)
    return {key: value for key, value in entry.items() if key not in gone} | remote


def _is_launch(word: str) -> bool:
    return word in _LAUNCHER_WORDS or bool(_PROGRAM.fullmatch(word))


def _read_arguments(words: Iterator[str]) -> dict[str, Any]:
    remote: dict[str, Any] = {}
    for word in words:
        if word == "--header":
            name, colon, value = next(words, "").partition(":")
            if not colon:
                raise _NoEquivalent(word)
            remote.setdefault("headers", {})[name.strip()] = value.strip()
        elif word == "--transport" and (strategy := next(words, "")) in _TRANSPORTS:
            remote["type"] = _TRANSPORTS[strategy]
        elif word == "--static-oauth-client-info":
            remote["oauth"] = _client(word, next(words, ""))
        elif word in _IGNORED_WITH_VALUE:
            next(words, None)
        elif word.startswith("-"):
            if word not in _IGNORED:
                raise _NoEquivalent(word.partition("=")[0])
        elif "url" not in remote:
            remote["url"] = word
        elif not word.isdecimal():  # A number is the port of its login page.
            raise _NoEquivalent("arguments")
    if "url" not in remote:
        raise _NoEquivalent("arguments")
    return remote


def _client(option: str, text: str) -> Table:
    try:
        given = json.loads(text)
        return {"clientId": given["client_id"], "clientSecret": given.get("client_secret")}
    except (ValueError, KeyError, TypeError):
        raise _NoEquivalent(option) from None


def _with_own_variables(header: str, env: Mapping[str, str], variables: Variables) -> str:
    """Fill in what the program itself would. The harness's references are left to the reader."""

    def fill(found: re.Match[str]) -> str:
        if found[1] not in env and variables.substitute(found[0], lambda _: ""):
            raise _NoEquivalent(found[0])
        return env.get(found[1], found[0])

    return _OWN_REFERENCE.sub(fill, header)
