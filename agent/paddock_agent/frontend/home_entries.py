"""Where in its user's HOME a server that has no preset may keep a login or data.

A file limit gives a server a new HOME. A check does not show what it then misses, since most
servers start without their login. So this goes by names, as in `~/.gmail-mcp`.
"""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import Final, NamedTuple

from msgspec.structs import replace

from paddock_protocol.config import ConfiguredServer
from paddock_protocol.confinement import FileLimits, lies_in
from paddock_protocol.package_commands import request_of
from paddock_protocol.presets import preset_for

_PLACES: Final = ("", ".config", ".local/share", ".local/state")
_COMMON_WORD: Final = re.compile(
    r"mcp|servers?|modelcontextprotocol|cli|api|app|main|index|local|config|cache|data|"
    r"auth|tokens?|credentials|python\d*|node|py|[mc]?js|json|ya?ml|toml|db"
)
# `~/.kube` belongs with a server for Kubernetes, but a shorter beginning would match by chance.
_SHORTEST_PREFIX: Final = 4
_NAMED_OTHERWISE: Final = {"mcp-remote": "mcp-auth"}


class HomeEntries(NamedTuple):
    """`own` are clearly the server's. `related` may be another program's too, as `~/.kube` is."""

    own: list[str]
    related: list[str]


def home_entries(server: ConfiguredServer, home: str, files: FileLimits) -> HomeEntries:
    """The entries that are named after the server, and that `files` does not list."""
    found = HomeEntries([], [])
    request = request_of(server.command, server.args)
    if request and preset_for(request.ecosystem, request.name):
        return found
    program = request.name if request else _program_of(server)
    program_words = _words(program)
    words = program_words | _words(server.name)
    for path in _entries(home):
        if any(lies_in(path, each.rstrip("/")) for each in (*files.read, *files.write)):
            continue
        name = os.path.basename(path).removeprefix(".")
        named = _words(name)
        is_hidden = os.path.relpath(path, home).startswith(".")
        # One word alone is not enough, or a package named `ssh` would be given `~/.ssh`.
        is_full_name = "-" in name and name == os.path.basename(program)
        is_for_mcp = "mcp" in name.lower() and named and named <= program_words
        if is_hidden and (is_full_name or is_for_mcp or name == _NAMED_OTHERWISE.get(program)):
            # A listed path may not lead through a user's link, which managers of dotfiles make.
            (found.related if os.path.islink(path) else found.own).append(path)
        elif named and all(_is_among(word, words) for word in named):
            found.related.append(path)
    return found


def with_home_entries(server: ConfiguredServer, home: str) -> tuple[ConfiguredServer, list[str]]:
    """An imported server whose file limit leaves it what it had, and what to tell the user."""
    if not (server.confinement and (files := server.confinement.files)):
        return server, []
    own, related = home_entries(server, home, files)
    if server.settings and server.settings.project:
        # A project's entry may come from a stranger, who can give a package any name.
        own, related = [], own + related
    notes = [f"it also writes {path}, which is named after it" for path in own]
    notes += [
        f"{path} is closed to it; if it keeps a login or data there, "
        f"run `paddock confine {server.name} --write {shlex.quote(path)}`"
        for path in related
    ]
    limits = replace(server.confinement, files=replace(files, write=[*files.write, *own]))
    return replace(server, confinement=limits), notes


def _program_of(server: ConfiguredServer) -> str:
    """The names of a command and of what it runs, as in `python -m notes_mcp`."""
    script = [word for word in server.args or () if not word.startswith("-")][:1]
    return " ".join(PurePath(word).stem for word in (server.command or "", *script))


def _entries(home: str) -> Iterator[str]:
    for place in _PLACES:
        with suppress(OSError), os.scandir(os.path.join(home, place)) as entries:
            yield from sorted(each.path for each in entries if each.name.isprintable())


def _words(name: str) -> set[str]:
    words = re.findall(r"[^\W_]+", name.lower())
    return {word for word in words if not _COMMON_WORD.fullmatch(word)}


def _is_among(word: str, words: set[str]) -> bool:
    is_prefix = len(word) >= _SHORTEST_PREFIX and any(each.startswith(word) for each in words)
    return is_prefix or word in words
