"""`confine`, and how its options change a server's limits."""

import functools
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Final

import click
import msgspec

from paddock_agent.cli.support import output
from paddock_agent.cli.support.changing import change_options, change_server, show_consequences
from paddock_agent.cli.support.completers import server_argument
from paddock_agent.cli.support.invocation import Invocation, command
from paddock_agent.frontend import wording
from paddock_agent.frontend.draft import patch_between
from paddock_protocol.config import MergePatch, ServerConfig
from paddock_protocol.confinement import (
    PROJECT,
    Confinement,
    FileLimits,
    HostPattern,
    NetworkLimits,
    is_allowed,
)
from paddock_protocol.package_commands import request_of

_PARTS: Final = ("files", "network", "broker", "memory", "processes")

_SIZE: Final = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?(?:([MG])(?:i?B)?)?", re.IGNORECASE)
_NPM: Final = ("registry.npmjs.org",)
_PYPI: Final = ("pypi.org", "files.pythonhosted.org")
_REGISTRIES: Final = {"npx": _NPM, "pnpx": _NPM, "bunx": _NPM, "uvx": _PYPI, "pipx": _PYPI}
_LONG_FORMS: Final = {("npm", "exec"): "npx", ("pnpm", "dlx"): "npx", ("uv", "tool"): "uvx"}

_list_option: Final = functools.partial(click.option, multiple=True)


def _host(entry: str) -> str:
    HostPattern.parse(entry)
    return entry


def _key(text: str) -> tuple[str, list[str]]:
    name, _, hosts = text.partition("=")
    if not (name and hosts):
        raise ValueError("give NAME=HOST")
    return name, [_host(host.strip()) for host in hosts.split(",")]


def _stand_in(text: str) -> tuple[str, str]:
    name, _, stand_in = text.partition("=")
    if not (name and stand_in):
        raise ValueError("give NAME=TEXT")
    return name, stand_in


def _path(text: str) -> str:
    if not text:
        raise ValueError(f"the path is empty (for a shell, write '{PROJECT}' in single quotes)")
    if text.startswith(PROJECT):
        return os.path.normpath(text)
    return os.path.abspath(os.path.expanduser(text))


def _mebibytes(size: str) -> int:
    if not (parts := _SIZE.fullmatch(size)) or not float(parts[1]):
        raise ValueError("give a size such as 512M or 2G")
    return math.ceil(float(parts[1]) * (1024 if parts[2] in ("G", "g") else 1))


@command(
    "confine",
    examples=[
        "paddock confine github --host api.github.com --broker GITHUB_TOKEN=api.github.com",
        "paddock confine git --write /workspace --no-network --memory 512M",
        "paddock confine files --write '${project}' --hide '${project}/.env'",
        "paddock confine postgres --host 127.0.0.1:5432",
        "paddock confine git --lift network",
    ],
)
@server_argument
@_list_option("--read", type=_path, metavar="PATH", help="Limit its files; it may only read this.")
@_list_option("--write", type=_path, metavar="PATH", help="Limit its files; it may write this.")
@_list_option("--hide", type=_path, metavar="PATH", help="Close this, inside a listed path.")
@click.option("--no-files", "own_files", is_flag=True, help="Leave it only its own files.")
@_list_option(
    "--host",
    "hosts",
    type=_host,
    metavar="HOST[:PORT]",
    help="Limit its network; it may reach this. *.DOMAIN is every name below, and * any "
    "public host.",
)
@click.option("--no-network", is_flag=True, help="Leave it no network.")
@_list_option(
    "--broker",
    type=_key,
    metavar="NAME=HOST,...",
    help="Give it a stand-in for this secret variable. Only these hosts get the value.",
)
@_list_option(
    "--stand-in",
    "stand_ins",
    type=_stand_in,
    metavar="NAME=TEXT",
    help="Choose the stand-in of a brokered key, for a server that rejects the usual one.",
)
@click.option(
    "--memory",
    "memory_mib",
    type=_mebibytes,
    metavar="SIZE",
    help="Kill it above this much memory, such as 512M.",
)
@click.option(
    "--processes", type=click.IntRange(1), metavar="N", help="Kill it above this many processes."
)
@_list_option("--drop", metavar="ENTRY", help="Remove a path, host or key from its limits.")
@_list_option("--lift", type=click.Choice([*_PARTS, "all"]), help="Remove this limit.")
@change_options
def confine(cli: Invocation, server: str, **flags: Any) -> None:
    """Limit a stdio server's files, hosts, keys, memory and processes.

    What is given is added to its limits; with no option, they are shown. A change of its hosts
    alone takes effect at once. Any other restarts the server, and open sessions are fenced.
    """
    options = LimitOptions(**flags)
    if options.no_network and (options.hosts or options.broker):
        raise click.UsageError("--no-network goes with neither --host nor --broker.")

    def patch_for(current: ServerConfig) -> MergePatch:
        before, after = current.confinement, options.apply_to(current.confinement)
        return {"confinement": patch_between(*map(msgspec.to_builtins, (before, after)))}

    changed = change_server(cli, server, patch_for) if options else None
    config = changed.after if changed else cli.config(server)
    if cli.as_json:
        output.say_json(cli.client.get_confinement(config.id))
        return
    verb = f"is {changed.adverb}" if changed else "is"
    output.say(f"{config.name} {verb} {'confined:' if config.confinement else 'unconfined.'}")
    if config.confinement:
        output.fields(wording.limit_fields(config.confinement))
    if not changed:
        # A dry run of an empty patch reports what keeps the server from starting.
        show_consequences(cli.client.preview_patch(config.id, {}).consequences)
    if warning := registry_advice(config):
        output.warn(warning)
    for path in filter(_is_absent, [*options.read, *options.write, *options.hide]):
        output.warn(f"{path} does not exist")
    if config.confinement and changed and changed.differs:
        output.note(f"`paddock check {config.name}` shows whether it starts with these limits.")


@dataclass(frozen=True)
class LimitOptions:
    """--lift and --drop are applied first, and then the other options add to what remains."""

    read: Sequence[str]
    write: Sequence[str]
    hide: Sequence[str]
    own_files: bool
    hosts: Sequence[str]
    no_network: bool
    broker: Sequence[tuple[str, list[str]]]
    stand_ins: Sequence[tuple[str, str]]
    memory_mib: int | None
    processes: int | None
    drop: Sequence[str]
    lift: Sequence[str]

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def apply_to(self, before: Confinement) -> Confinement:
        for entry in self.drop:
            is_listed = any(_refers_to(entry, each) for each in _entries(before))
            if not (is_listed or entry in (before.broker or {})):
                raise click.UsageError(f"{entry!r} is not among its paths, hosts or keys.")
        lifted = set(_PARTS if "all" in self.lift else self.lift)
        files = None if "files" in lifted else before.files
        if files or self.read or self.write or self.own_files:
            files = self._with_paths(files if files and not self.own_files else FileLimits())
        elif self.hide:
            raise click.UsageError("--hide needs a file limit. Give --read or --write too.")

        network = None if "network" in lifted else before.network
        if network or self.hosts or self.no_network:
            listed = network.allow if network and not self.no_network else []
            allowed = self._merge(listed, self.hosts)
            # --broker implies --host, even for a host that the key was already brokered for.
            for _, hosts in self.broker:
                allowed += [host for host in dict.fromkeys(hosts) if not is_allowed(host, allowed)]
            network = NetworkLimits(allowed)

        keys = {} if "broker" in lifted else before.broker or {}
        broker = {name: self._merge(keys[name], []) for name in keys if name not in self.drop}
        for name, hosts in self.broker:
            broker[name] = self._merge(broker.get(name, []), hosts)
        for name in (name for name in broker if not broker[name]):
            raise click.UsageError(
                f"That leaves no host for {name}. Name another, or give --drop {name} too, "
                "which hands the server the real value."
            )

        chosen = {name: text for name, text in (before.stand_ins or {}).items() if name in broker}
        return Confinement(
            files=files,
            network=network,
            broker=broker or None,
            stand_ins=chosen | dict(self.stand_ins) or None,
            memory_mib=self.memory_mib or (None if "memory" in lifted else before.memory_mib),
            processes=self.processes or (None if "processes" in lifted else before.processes),
        )

    def _with_paths(self, files: FileLimits) -> FileLimits:
        """A path that is already listed moves to the part that it is given for now."""
        given = (self.read, self.write, self.hide)
        moved = {path for paths in given for path in paths}
        parts = []
        for old, new in zip((files.read, files.write, files.hide), given, strict=True):
            kept = [each for each in old if each in new or each not in moved]
            parts.append(self._merge(kept, new))
        return FileLimits(*parts)

    def _merge(self, old: Sequence[str], new: Sequence[str]) -> list[str]:
        kept = (each for each in old if not any(_refers_to(text, each) for text in self.drop))
        return list(dict.fromkeys([*kept, *new]))


def registry_advice(server: ServerConfig) -> str | None:
    """A warning, if the command is a package runner that may not reach its registry."""
    network, arguments = server.confinement.network, server.args or []
    is_locked = request_of(server.command, arguments, server.settings.install)
    if not network or is_locked or "--offline" in arguments:
        return None
    program = PurePath(server.command or "").name
    program = _LONG_FORMS.get((program, "".join(arguments[:1])), program)
    blocked = [host for host in _REGISTRIES.get(program, ()) if not is_allowed(host, network.allow)]
    if not blocked:
        return None
    flags = " ".join(f"--host {host}" for host in blocked)
    return (
        f"{program} asks its registry at each start. Allow that with "
        f"`paddock confine {server.name} {flags}` (or your mirror's host), "
        "or install the package and run it directly"
    )


def _entries(limits: Confinement) -> Iterator[str]:
    if limits.files:
        yield from (*limits.files.read, *limits.files.write, *limits.files.hide)
    if limits.network:
        yield from limits.network.allow
    for hosts in (limits.broker or {}).values():
        yield from hosts


def _refers_to(text: str, entry: str) -> bool:
    """Whether `text` names this path or host. A bare word is never taken for a relative path."""
    if entry.startswith(("/", PROJECT)):
        is_path = "/" in text or text in (".", "..", "~", PROJECT)
        return is_path and _path(text) == os.path.normpath(entry)
    with suppress(ValueError):
        return HostPattern.parse(text) == HostPattern.parse(entry)
    return False


def _is_absent(path: str) -> bool:
    """Unlike `not os.path.exists`, this is false where the operator merely has no access."""
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError) and not path.startswith(PROJECT)
    return False
