"""Finds out whether a launcher would take a package from somewhere that the installer would not.

Such a server runs as written. Otherwise a private package's name would be looked up at the
daemon's registry, where anyone may have published another package under it.
"""

import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

import msgspec
import trio

from paddock_protocol.package_commands import PackageRequest
from paddock_protocol.packages import NotLocked
from paddock_protocol.remedies import Remedy
from paddock_supervisor.packages import manager, registries
from paddock_supervisor.packages.manager import CannotLock
from paddock_supervisor.process import Account, CannotStart, Launcher
from paddock_supervisor.process.helpers import run_helper
from paddock_supervisor.state.records import ServerRecord

_MAX_BYTES: Final = 256 * 1024
_SHOW_EACH: Final = (
    f'for f; do [ -e "$f" ] && printf "\\0%s\\0" "$f"; '
    f'[ -f "$f" ] && head -c {_MAX_BYTES} "$f" | tr -d "\\0"; done; true'
)
_NPM_SOURCES: Final = re.compile(
    rf"{registries.NPM_REGISTRY.pattern}|offline|(user|global)config|prefix"
)
_UV_SOURCES: Final = re.compile(
    rf"{registries.UV_REGISTRY.pattern}|UV_(OFFLINE|CONFIG_FILE|TOOL_DIR|CONSTRAINT|OVERRIDE|"
    r"PYTHON|PRERELEASE|EXCLUDE_NEWER)"
)
_UV_TOOLS: Final = ".local/share/uv/tools"
_UV_PRIVATE_SOURCE: Final = re.compile(r"(?<![\w-])(directory|editable|git|url|path|index) =")
_UV_INDEX: Final = re.compile(r"^[^#\n]*(index|find-links|offline)", re.MULTILINE)


def reason_in_variables(record: ServerRecord, request: PackageRequest) -> NotLocked | None:
    own = record.variables()
    if request.ecosystem == "npm":
        settings = registries.npm_settings("", own)
        found = [f"npm_config_{key}" for key in _npm_differences(settings, request)]
    else:
        found = [k for k, v in own.items() if _UV_SOURCES.fullmatch(k) and v != os.environ.get(k)]
    if not found:
        return None
    return NotLocked("own_registry", f"its variable {found[0]} says where its packages come from")


def require_online(request: PackageRequest) -> None:
    """A daemon that is told to stay offline relies on its servers' caches, such as a template's."""
    if cause := registries.why_offline().get(request.ecosystem):
        raise CannotLock("offline", cause)


async def require_no_other_source(
    launcher: Launcher, record: ServerRecord, request: PackageRequest
) -> None:
    """Raises `CannotLock`. Once a server has a lock, only its variables and its project count."""
    if reason := reason_in_variables(record, request):
        raise CannotLock(reason.code, reason.cause)
    account = launcher.users.account_of(record)
    if record.settings.project and record.may_follow and account.run_as != "private":
        # An upgrade and `prepare` come with no folder, and the server will start in this one.
        record = record.in_folder(record.settings.project)
    folder = Path(launcher.folder_of(record, account))
    # What a server puts into a HOME of its own must not free it from its lock.
    is_own_folder = record.lock and account.has_own_home and folder == Path(account.home)
    paths = [] if is_own_folder else list(_project_files(folder, account, request))
    if record.lock:
        # This is on the way of every start, so it runs no process, and sees what the daemon can.
        files = await trio.to_thread.run_sync(_read_each, paths) if paths else {}
    else:
        require_online(request)
        paths += _personal_files(account, request, manager.find_manager(record, request))
        files = await _read_as(launcher, account, paths)
    for path, text in files.items():
        _judge(path, text, record, request)
    if (account.has_own_home or record.settings.project) and not record.lock:
        await _consult_harness_files(launcher, account, record, request)


def launcher_variables(
    launcher: Launcher, record: ServerRecord, request: PackageRequest, refusal: CannotLock
) -> Mapping[str, str]:
    """What keeps the launcher of a server that cannot be locked from asking the wrong registry.

    In a HOME of its own, it has none of the files that name the daemon's. Raises `CannotStart`.
    """
    if refusal.reason.code == "offline" or not launcher.users.account_of(record).has_own_home:
        return refusal.variables
    if request.ecosystem == "npm":
        own = {*registries.npm_settings("", record.variables()), *refusal.own_settings}
        ours = {k: v for k, v in registries.daemons_npm_settings().items() if k not in own}
        variables = registries.registry_variables(ours) | dict(refusal.variables)
        if refusal.reason.code == "own_copy" and "prefix" in ours:
            variables["npm_config_prefix"] = ours["prefix"]
        return variables
    if refusal.reason.code != "own_registry" and _UV_INDEX.search(registries.daemons_uv_config()):
        cause = f"{refusal.reason.cause}, and its launcher cannot read the daemon's uv.toml"
        raise CannotStart(cause, Remedy("name_registry", record.spec.name, ("UV_DEFAULT_INDEX",)))
    return {}


async def _consult_harness_files(
    launcher: Launcher, account: Account, record: ServerRecord, request: PackageRequest
) -> None:
    """Read the settings that a harness would give it, in the agent's HOME and in its project."""
    owner, is_npm = launcher.users.usual_account_of(account), request.ecosystem == "npm"
    paths = [f"{owner.home}/{'.npmrc' if is_npm else registries.UV_CONFIG}"]
    if is_npm and record.settings.project:
        paths.append(f"{record.settings.project}/.npmrc")
    receipt = f"{owner.home}/{_UV_TOOLS}/{request.name}/uv-receipt.toml"
    files = await _read_as(launcher, owner, paths if is_npm else [*paths, receipt])
    if _UV_PRIVATE_SOURCE.search(files.pop(receipt, "")):
        cause = f"{receipt} says that {request.name} is not the package of the daemon's registry"
        raise CannotStart(cause, Remedy("edit_server", record.spec.name, ("command",)))
    text, where = "\n".join(files.values()), " or ".join(files)
    cause = f"{where} names a registry for {request.name} that the daemon does not have"
    if is_npm:
        settings = registries.npm_settings(text, {})
        scoped = (f"{each.name.partition('/')[0]}:registry" for each in request.requirements)
        if {"registry", *scoped}.isdisjoint(_npm_differences(settings, request)):
            return
        # The agent can write that file, so it must not choose the code that gets a server's key.
        if owner.uid == account.uid and not record.material:
            raise CannotLock("own_registry", cause, registries.registry_variables(settings))
    elif not _names_another_index(text):
        return
    variable = "npm_config_registry" if is_npm else "UV_DEFAULT_INDEX"
    raise CannotStart(cause, Remedy("name_registry", record.spec.name, (variable,)))


async def _read_as(launcher: Launcher, account: Account, paths: list[str]) -> dict[str, str]:
    """The text of each path that exists. That of a folder is empty."""
    argv = ["/bin/sh", "-c", _SHOW_EACH, "sh", *paths]
    parts = (await run_helper(launcher, account, argv)).split("\0")
    return dict(zip(parts[1::2], map(registries.clean_text, parts[2::2]), strict=True))


def _names_another_index(config: str) -> bool:
    return bool(_UV_INDEX.search(config)) and config != registries.daemons_uv_config()


def _project_files(folder: Path, account: Account, request: PackageRequest) -> Iterator[str]:
    """uvx takes neither settings nor packages from its folder."""
    if request.ecosystem == "npm":
        for place in folder, *folder.parents:
            yield from (f"{place}/node_modules/{each.name}" for each in request.requirements)
            if _is_bare_name(request):
                yield f"{place}/node_modules/.bin/{request.name}"
            yield f"{place}/package.json"
            if place != Path(account.home):
                yield f"{place}/.npmrc"


def _personal_files(account: Account, request: PackageRequest, program: str) -> list[str]:
    """Both launchers prefer a copy that has been installed for good, which may be a private one."""
    if request.ecosystem == "pypi":
        tool = f"{account.home}/{_UV_TOOLS}/{request.name}"
        return [f"{account.home}/{registries.UV_CONFIG}", tool]
    prefix = registries.daemons_npm_settings().get("prefix") or Path(program).parents[1]
    linked = [f"{prefix}/bin/{request.name}"] if _is_bare_name(request) else []
    return [f"{account.home}/.npmrc", f"{prefix}/lib/node_modules/{request.name}", *linked]


def _is_bare_name(request: PackageRequest) -> bool:
    """npx first takes such a name for that of a program, which any installed package may have."""
    return request.program is None and not request.requirements[0].range


def _judge(path: str, text: str, record: ServerRecord, request: PackageRequest) -> None:
    name, cause = os.path.basename(path), f"{path} says where its packages come from"
    if name == ".npmrc":
        known = (os.environ | record.variables()).items()
        variables = {k: v for k, v in known if not k.lower().startswith(registries.NPM_PREFIX)}
        settings = registries.npm_settings(text, variables)
        if any(_npm_differences(settings, request)):
            raise CannotLock("own_registry", cause, own_settings=settings)
    elif name == "uv.toml":
        if _names_another_index(text):
            raise CannotLock("own_registry", cause)
    elif name != "package.json" or _provides(text, request):
        raise CannotLock("own_copy", f"its launcher would use the copy of the package at {path}")


def _npm_differences(settings: Mapping[str, str], request: PackageRequest) -> Iterator[str]:
    """The keys that would make npm look elsewhere than with the daemon's settings."""
    ours = registries.daemons_npm_settings() if settings else {}
    # On the public registry, only a package with a scope can be private.
    has_scope = request.name.startswith("@")
    for key, written in settings.items():
        value = os.path.expanduser(written) if key == "prefix" else written
        matters = _NPM_SOURCES.fullmatch(key) or (has_scope and registries.NPM_LOGIN.fullmatch(key))
        differs = value not in ("", "false") and value.rstrip("/") != ours.get(key, "").rstrip("/")
        if matters and differs:
            yield key


def _provides(manifest: str, request: PackageRequest) -> bool:
    """Whether the project is the package itself, or has a program of its name."""
    with suppress(msgspec.DecodeError):
        fields = msgspec.json.decode(manifest, type=dict[str, Any])
        programs = fields.get("bin")
        return fields.get("name") == request.name or (
            isinstance(programs, dict) and request.name in programs
        )
    return False


def _read_each(paths: list[str]) -> dict[str, str]:
    files = {}
    for path in paths:
        with suppress(OSError):
            files[path] = "" if not stat.S_ISREG(os.stat(path).st_mode) else _read(path)
    return files


def _read(path: str) -> str:
    # The agent could put a pipe there after the look at its type.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return registries.clean_text((file.read(_MAX_BYTES) or b"").decode(errors="replace"))
