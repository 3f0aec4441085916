"""The tightest set-up that is known to work for a server, and what that leaves open.

`paddock secure` applies a plan, and `paddock doctor` reports it. A plan only ever adds a limit
where the server has none of that kind, so it cannot loosen one.
"""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, filterfalse
from typing import Final, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from paddock_agent.frontend.default_limit import default_file_limit
from paddock_agent.frontend.home_entries import HomeEntries, home_entries
from paddock_agent.frontend.needed_hosts import (
    NeededHosts,
    Resolver,
    UnknownHosts,
    named_arguments,
    names_an_address,
    needed_hosts,
    why_any_host,
)
from paddock_protocol import references, secret_looks
from paddock_protocol.config import MergePatch, ServerConfig
from paddock_protocol.confinement import (
    Confinement,
    FileLimits,
    NetworkLimits,
    describe,
    is_allowed,
    lies_in,
)
from paddock_protocol.engines import engine_of
from paddock_protocol.package_commands import PackageRequest, read_command, request_of
from paddock_protocol.presets import Preset, presets
from paddock_protocol.rules import Rule
from paddock_protocol.stand_ins import why_not_brokerable
from paddock_protocol.status import ServerStatus, Status

Part = Literal["lock", "files", "network", "broker", "pins", "ask"]

ASK_DESTRUCTIVE: Final = Rule(tools=["*"], when="destructive", ask=True, ask_seconds=600)
# A check would not show this, since it calls no tool.
NEEDS_NETWORK_LIMIT: Final = (
    "without a network limit, the server may send its stand-in past the broker"
)
_NEW_HOME: Final = (
    "It gets a HOME of its own. Files that it keeps in the old one have to be listed."
)
_FROM_URLS: Final = "These are from its URLs. If it needs another host, the failed call names it."
_SECRET_ADDRESS: Final = "it is an address, perhaps a database's, and only HTTP can be brokered"
_FOLLOWS: Final = "It starts in each session's project from now on, and not in the daemon's folder."
_NO_RELATIVE_PATH: Final = re.compile(r"-[\w-]+|(-[\w-]+=)?(/|\w+://).*")
# These launchers fetch packages at any start, and Paddock cannot lock what they run.
_OTHER_LAUNCHER: Final = re.compile(r"bunx|pnpx|bun x|(pnpm|yarn) dlx|(pipx|uv|deno|go) run")
_PATH_WORDS: Final = re.compile(r"path|file|dir|directory|folder|root|config|kubeconfig")


class Measure(NamedTuple):
    """A change that tightens a server. `note` is something that its user should know."""

    part: Part
    summary: str
    patch: MergePatch
    note: str | None = None


class Gap(NamedTuple):
    """Something that stays open. `mend` is the command with which someone who knows closes it."""

    part: Part
    cause: str
    mend: str | None = None


@dataclass(frozen=True)
class SecurityPlan:
    """`status` is the server's own entry in `daemon`. With `lock_failed`, its launcher stays.

    `needs_any_host` is a reason to leave its network open that only a check could show.
    A plan that is only reported needs no `resolve`, and so causes no lookups.
    """

    config: ServerConfig
    status: ServerStatus
    daemon: Status
    resolve: Resolver = lambda _: []
    lock_failed: bool = False
    needs_any_host: str | None = None

    def steps(self, *, ask_destructive: bool = False) -> Iterator[Measure | Gap]:
        """In the order in which the measures have to be applied."""
        config = self.config
        if config.command:
            for step in (self._lock, self._files, self._network, self._broker):
                yield from filterfalse(self._is_closed_by_baseline, step())
        if not config.settings.pin_tools:
            summary = "holds back a new or changed tool until it is approved"
            yield Measure("pins", summary, {"settings": {"pinTools": True}})
        if ask_destructive and ASK_DESTRUCTIVE not in config.rules:
            summary = "holds a call of a destructive tool for approval, for up to 10 minutes"
            rules = msgspec.to_builtins([*config.rules, ASK_DESTRUCTIVE])
            yield Measure("ask", summary, {"rules": rules})

    @cached_property
    def preset(self) -> Preset | None:
        """A preset is about its package's own program, and not about what else may run with it."""
        request = read_command(self.config.command, self.config.args)
        if not isinstance(request, PackageRequest):
            return None
        runs_itself = not request.program or _same_name(request.program, request.name)
        return presets().get(request.keys[0]) if runs_itself else None

    def _is_closed_by_baseline(self, step: Measure | Gap) -> bool:
        """The limits in the status include those of the baseline."""
        is_gap = isinstance(step, Gap) and step.part in ("files", "network")
        return is_gap and bool(getattr(self.status.confinement, step.part, None))

    def _lock(self) -> Iterator[Measure | Gap]:
        request = read_command(self.config.command, self.config.args)
        if isinstance(request, PackageRequest) and self.config.settings.install == "launcher":
            summary = f"installs {request.name} once, and no longer starts its launcher"
            stays = self._is_in_daemons_folder and not self._can_leave_its_folder
            note = f"`paddock edit {self.config.name} --cwd=` also lets it follow the project."
            yield Measure(
                "lock", summary, {"settings": {"install": "locked"}}, note if stays else None
            )
        elif self.status.not_locked:
            yield Gap("lock", self.status.not_locked.cause)
        elif isinstance(request, PackageRequest) and not self.status.package:
            yield Measure("lock", f"installs {request.name}, and records its versions", {})

    def _files(self) -> Iterator[Measure | Gap]:
        if self.config.confinement.files:
            return
        # The limit is for the server as it will be once it is locked.
        locked = replace(self.config, settings=replace(self.config.settings, install="locked"))
        files, closed = default_file_limit(locked, self.daemon)
        gets_new_home = self.status.run_as != "private" and not self.preset
        own, related = self._home_entries(files) if gets_new_home else HomeEntries([], [])
        files = replace(files, write=[*files.write, *own])
        mend = self._confine(_file_options(files, *(closed or related or ["PATH"])))
        secret_paths = [
            name
            for name in self.config.material_names.env
            if _PATH_WORDS.fullmatch(secret_looks.last_word(name))
        ]
        if cause := self._obstacle("files"):
            yield Gap("files", f"the default limit cannot be applied: {cause}")
        elif self._keeps_launcher:
            # With a HOME of its own, a launcher would lose the user's registry settings, and
            # might then fetch a private package's name from the public registry.
            yield Gap("files", "its launcher may need the settings in its user's HOME", mend)
        elif closed:
            yield Gap("files", f"it needs {', '.join(closed)}, which no default opens", mend)
        elif secret_paths:
            yield Gap("files", f"the path in {secret_paths[0]} is kept secret", mend)
        elif related:
            yield Gap("files", f"it may keep a login or data in {', '.join(related)}", mend)
        elif self._can_leave_its_folder:
            limit = _limit("files", Confinement(files=files), _FOLLOWS)
            yield limit._replace(patch=limit.patch | {"settings": {"cwd": None}})
        elif self._starts_above_projects:
            mend = f"paddock edit {self.config.name} --cwd= && paddock secure {self.config.name}"
            yield Gap("files", "it starts in a HOME or above one, so it has no project", mend)
        else:
            yield _limit("files", Confinement(files=files), _NEW_HOME if gets_new_home else None)

    def _home_entries(self, files: FileLimits) -> HomeEntries:
        found = home_entries(self.config, self.status.home or "/nonexistent", files)
        # Only what is in the agent's HOME also appears in a server's new one.
        is_agents = self.status.run_as == "agent" or not self.daemon.servers_apart
        return found if is_agents else HomeEntries([], found.own + found.related)

    @property
    def _is_in_daemons_folder(self) -> bool:
        """The migration of an earlier release's server gives it this `cwd`."""
        setup = self.daemon.setup
        return bool(setup and self.config.settings.cwd == setup.workdir)

    @property
    def _can_leave_its_folder(self) -> bool:
        """A limit would allow it no project but the folder in which someone started the daemon.

        A server with a preset keeps nothing there, unless an argument may be a relative path.
        Among separate users that folder is the workspace, which holds every project.
        """
        config = self.config
        request = request_of(config.command, config.args)
        if not (request and self.preset and self._is_in_daemons_folder):
            return False
        if config.material_names or self.daemon.servers_apart:
            return False
        words = ((config.args or [])[index] for index in request.argument_indexes)
        return all(_NO_RELATIVE_PATH.fullmatch(word) for word in words)

    @property
    def _starts_above_projects(self) -> bool:
        cwd, home = self.config.settings.cwd, self.status.home
        return bool(cwd and home and self.status.run_as != "private" and lies_in(home, cwd))

    def _network(self) -> Iterator[Measure | Gap]:
        if self.config.confinement.network:
            return
        mend = self._confine(self._host_options())
        if cause := self._obstacle("network"):
            yield Gap("network", cause)
        elif self._keeps_launcher:
            yield Gap("network", "its launcher fetches from hosts that cannot be known", mend)
        elif isinstance(self._hosts, str):
            or_none = "" if self._known_hosts else "  # or --no-network"
            yield Gap("network", self._hosts, mend + or_none)
        else:
            note = self.preset.note if self.preset else _FROM_URLS
            yield _limit("network", Confinement(network=NetworkLimits(self._known_hosts)), note)

    @property
    def _known_hosts(self) -> list[str]:
        """The hosts without which a first network limit is sure to break it."""
        needed = [] if isinstance(self._hosts, str) else self._hosts.allow
        brokered = (self.config.confinement.broker or {}).values()
        return list(dict.fromkeys(chain(needed, *brokered)))

    def _host_options(self) -> str:
        """The options of `confine` for a first network limit."""
        hosts = [*self._known_hosts, *(["REGISTRY"] if self._keeps_launcher else []), "HOST"]
        return shlex.join(word for host in hosts for word in ("--host", host))

    def _broker(self) -> Iterator[Measure | Gap]:
        limits, args = self.config.confinement, self.config.args or []
        known, brokered = self._known_keys(), {}
        for name in self.config.material_names.env:
            is_key = secret_looks.names_a_secret(name) or names_an_address(name)
            if name in (limits.broker or {}):
                continue
            if not (is_key or name in known or name in references.names_in(*args)):
                continue
            mend = self._broker_command(name)
            # Only the daemon has the value, and can tell a private key from a token.
            unfit = (self.status.not_brokerable or {}).get(name) or self._broker_obstacle
            if cause := why_not_brokerable(name, None, texts=args) or unfit:
                yield Gap("broker", f"{name}: {cause}")
            elif name not in known and names_an_address(name):
                yield Gap("broker", f"{name}: {_SECRET_ADDRESS}")
            elif name not in known:
                yield Gap("broker", f"{name}: no preset says where and how it is sent", mend)
            elif isinstance(self._hosts, str):
                yield Gap("broker", f"{name}: {self._hosts}", mend)
            elif self._hosts.broker_obstacle:
                yield Gap("broker", f"{name}: {self._hosts.broker_obstacle}", mend)
            elif any(isinstance(step, Gap) for step in self._network()):
                yield Gap("broker", f"{name}: {NEEDS_NETWORK_LIMIT}", mend)
            elif hosts := [h for h in self._hosts.api if _may_reach(limits, h)]:
                brokered[name] = hosts
            else:
                cause = f"its network limit does not allow {', '.join(self._hosts.api)}"
                yield Gap("broker", f"{name}: {cause}", mend)
        if brokered:
            yield _limit("broker", Confinement(broker=brokered))

    @property
    def has_own_uid(self) -> bool:
        return bool(self.daemon.servers_apart) and self.status.run_as == "private"

    @property
    def _broker_obstacle(self) -> str | None:
        """Only a uid of its own or a network limit keeps others from using a server's broker."""
        return _engine_obstacle(self.config) if self.has_own_uid else self._obstacle("network")

    def _broker_command(self, name: str) -> str:
        """It also gives the server a network limit, if it has none and can have one."""
        limits = self.status.confinement or self.config.confinement
        hosts = "" if limits.network or self._obstacle("network") else f"{self._host_options()} "
        return self._confine(f"{hosts}--broker {name}=HOST")

    def _known_keys(self) -> list[str]:
        """The variables that the preset names, and those that fill an option that it names."""
        keys = self.preset.keys if self.preset else []
        values = (value for flag, value in named_arguments(self.config) if flag in keys)
        return [*keys, *references.names_in(*values)]

    @cached_property
    def _hosts(self) -> NeededHosts | str:
        """The hosts, or why they are not known."""
        if self.needs_any_host:
            return self.needs_any_host
        # `secure` pins the tools, so a later report can tell the same without starting the server.
        pins = {} if self.preset else self.config.pins or {}
        if cause := why_any_host({n: pin.definition.get("inputSchema") for n, pin in pins.items()}):
            return cause
        try:
            return needed_hosts(self.config, self.preset, self.resolve)
        except UnknownHosts as unknown:
            return str(unknown)

    @property
    def _keeps_launcher(self) -> bool:
        program = os.path.basename(self.config.command or "")
        forms = (program, *(f"{program} {word}" for word in self.config.args or ()))
        is_lockable = request_of(self.config.command, self.config.args)
        if not is_lockable and any(map(_OTHER_LAUNCHER.fullmatch, forms)):
            return True
        return self.lock_failed or any(isinstance(step, Gap) for step in self._lock())

    def _obstacle(self, part: str) -> str | None:
        return _engine_obstacle(self.config) or (self.daemon.cannot_enforce or {}).get(part)

    def _confine(self, options: str) -> str:
        return f"paddock confine {self.config.name} {options}"


def _engine_obstacle(config: ServerConfig) -> str | None:
    engine = engine_of(config.command, config.args)
    return engine and f"it only asks {engine} to run the server, which no limit reaches"


def _limit(part: Part, limit: Confinement, note: str | None = None) -> Measure:
    return Measure(part, describe(limit)[part], {"confinement": msgspec.to_builtins(limit)}, note)


def _file_options(files: FileLimits, *more_to_write: str) -> str:
    """The options of `confine` for the whole limit, since that command adds no default."""
    paths = {"--read": files.read, "--write": [*files.write, *more_to_write]}
    return shlex.join(word for flag in paths for path in paths[flag] for word in (flag, path))


def _may_reach(limits: Confinement, host: str) -> bool:
    return not limits.network or is_allowed(host, limits.network.allow)


def _same_name(program: str, package: str) -> bool:
    return re.sub(r"[_.]", "-", program) == package.rpartition("/")[2]
