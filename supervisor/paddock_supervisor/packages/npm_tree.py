"""Translates between npm's lock file and a `PackageLock`, and inspects what npm has unpacked.

A `PackageLock` says where each release lies, and not what depends on what. npm wants to know that
too, so the lock file that it is given makes each package a dependency of the one that it lies in.
The real dependencies are then read from the unpacked packages, before any of their code runs.
"""

import os
import platform
import re
from pathlib import Path
from typing import Any, Final, NamedTuple

import msgspec

from paddock_protocol import shapes
from paddock_protocol.package_commands import PackageRequest
from paddock_protocol.packages import LockedPackage, PackageLock
from paddock_supervisor.packages.manager import CannotLock
from paddock_supervisor.process import CannotStart

_KINDS: Final = ("peerDependencies", "dependencies", "optionalDependencies")
_SCRIPTS: Final = frozenset({"preinstall", "install", "postinstall"})
_CPUS: Final = {"x86_64": "x64", "aarch64": "arm64", "armv7l": "arm", "ppc64le": "ppc64"}


class Tree(NamedTuple):
    """A package is given by its place, such as `node_modules/a/node_modules/b`."""

    unused: list[str]
    required_scripts: list[str]
    optional_scripts: list[str]
    # The programs for the server's PATH, each with its file.
    programs: dict[str, str]
    default_program: str | None


def is_range(wanted: str) -> bool:
    """False for a tag, such as `next`."""
    return bool(re.match(r"v?[0-9]|[\^~<>=]", wanted))


def read_lock_file(text: str, request: PackageRequest) -> PackageLock:
    packages = []
    entries = msgspec.json.decode(text)["packages"]
    for place, entry in entries.items():
        # A bundled package is part of another's archive.
        if not place or any(map(entry.get, ("inBundle", "dev", "extraneous"))):
            continue
        *under, installed_as = place.removeprefix("node_modules/").split("/node_modules/")
        bundled = entry.get("bundleDependencies", ())
        specs = [spec for name, spec in _dependencies(entry).items() if name not in bundled]
        if "integrity" not in entry or any(re.match(r"(?!npm:).*[:/]", spec) for spec in specs):
            cause = f"{installed_as} or a dependency of it is not a registry's package with a hash"
            raise CannotLock("dependency_not_from_registry", cause)
        name = entry.get("name", installed_as)
        fields = {key: _as_list(entry[key]) for key in ("os", "cpu", "libc") if key in entry}
        packages.append(
            {
                "name": name,
                "version": entry["version"],
                "hashes": entry["integrity"].split(),
                "alias": None if name == installed_as else installed_as,
                "under": under,
                "optional": entry.get("optional", False),
                **fields,
            }
        )
    version = entries[f"node_modules/{request.name}"]["version"]
    lock = {"ecosystem": "npm", "name": request.name, "version": version, "packages": packages}
    return shapes.convert(lock | {"request": request.digest}, PackageLock)


def write_lock_file(lock: PackageLock, request: PackageRequest) -> tuple[bytes, bytes]:
    """package.json and package-lock.json, with the packages that this machine can use.

    None is marked as optional, or npm would pass over a failed download or a wrong hash.
    """
    entries: dict[str, dict[str, Any]] = {"": {"dependencies": {}}}
    for package in sorted(lock.packages, key=lambda each: len(each.under)):
        parent = entries.get(_place(*package.under))
        if parent is None or not _suits_this_machine(package):
            continue
        alias, version = package.alias, package.version
        spec = f"npm:{package.name}@{version}" if alias else version
        parent["dependencies"][alias or package.name] = spec
        entries[_place_of(package)] = {
            "name": package.name,
            "version": version,
            "integrity": " ".join(package.hashes),
            "dependencies": {},
        }
    # This makes npm refuse a lock whose version is outside the command's range.
    ranges = {each.name: each.range for each in request.requirements if is_range(each.range)}
    entries[""]["dependencies"] |= ranges
    lock_file = {"lockfileVersion": 3, "requires": True, "packages": entries}
    return msgspec.json.encode(entries[""]), msgspec.json.encode(lock_file)


def inspect(files: Path, lock: PackageLock, request: PackageRequest) -> Tree:
    """Follow the real dependencies, since an applied lock could hold any other package too."""
    locked = {_place_of(package): package for package in lock.packages}
    manifests: dict[str, dict[str, Any]] = {}
    pending = [("", each.name, "") for each in request.requirements]
    while pending:
        dependent, name, spec = pending.pop()
        if (place := _look_up(files, dependent, name)) is None:
            continue
        alias = re.match(r"npm:(@?[^@]+)", spec)
        # Only a dependent may put one package under another's name.
        is_genuine = place not in locked or locked[place].name == (alias[1] if alias else name)
        if is_genuine and place not in manifests:
            manifests[place] = manifest = _read_manifest(files / place)
            pending += [(place, *each) for each in _dependencies(manifest).items()]
    for place, manifest in manifests.items():
        _require_dependencies(files, place, manifest, manifests, locked)
    with_scripts = [place for place in manifests if _has_scripts(files / place, manifests[place])]
    optional = {place for place, package in locked.items() if package.optional}
    programs: dict[str, str] = {}
    at_top = (p.removeprefix("node_modules/") for p in manifests if "/node_modules/" not in p)
    # Where two packages have a program of one name, the one that the command names comes last.
    for package in (*at_top, *(each.name for each in reversed(request.requirements))):
        own = _programs(package, manifests.get(_place(package), {}))
        programs |= {name: f"{_place(package)}/{file}" for name, file in own.items()}
    # As npx chooses: the package's only program, or else the one that has the package's name.
    default = next(iter(own)) if len(set(own.values())) == 1 else request.name.rpartition("/")[2]
    return Tree(
        [place for place in locked if place not in manifests],
        [place for place in with_scripts if place not in optional],
        [place for place in with_scripts if place in optional],
        programs,
        default if default in own else None,
    )


def _require_dependencies(
    files: Path,
    place: str,
    manifest: dict[str, Any],
    manifests: dict[str, Any],
    locked: dict[str, LockedPackage],
) -> None:
    if place not in locked or locked[place].optional:
        return
    for name in _table(manifest, "dependencies").keys() - _table(manifest, "optionalDependencies"):
        if _look_up(files, place, name) not in manifests:
            raise CannotStart(f"its lock lacks {name}, which {locked[place].name} depends on")


def _look_up(files: Path, dependent: str, name: str) -> str | None:
    """The place from which Node would load `name` for the package at `dependent`."""
    while ".." not in name.split("/"):
        place = f"{dependent}/node_modules/{name}".lstrip("/")
        if os.path.isfile(files / place / "package.json"):
            return place
        if not dependent:
            break
        dependent = dependent.rpartition("/node_modules/")[0]
    return None


def _read_manifest(folder: Path) -> dict[str, Any]:
    text = (folder / "package.json").read_text("utf-8-sig", errors="replace")
    return msgspec.json.decode(text, type=dict[str, Any])


def _table(manifest: dict[str, Any], key: str) -> dict[str, str]:
    table = manifest.get(key)
    return {k: v for k, v in table.items() if isinstance(v, str)} if isinstance(table, dict) else {}


def _dependencies(manifest: dict[str, Any]) -> dict[str, str]:
    return {name: spec for kind in _KINDS for name, spec in _table(manifest, kind).items()}


def _has_scripts(folder: Path, manifest: dict[str, Any]) -> bool:
    return bool(_SCRIPTS & _table(manifest, "scripts").keys()) or (folder / "binding.gyp").exists()


def _programs(name: str, manifest: dict[str, Any]) -> dict[str, str]:
    """Like npm, this keeps each name and each file from leading out of its folder."""
    single = manifest.get("bin")
    table = {name: single} if isinstance(single, str) else _table(manifest, "bin")
    cleaned = {os.path.basename(k): os.path.normpath(f"/{v}").lstrip("/") for k, v in table.items()}
    return {program: file for program, file in cleaned.items() if program.strip(".") and file}


def _suits_this_machine(package: LockedPackage) -> bool:
    def admits(listed: tuple[str, ...], ours: str) -> bool:
        named = [each for each in listed if each[0] != "!"]
        return f"!{ours}" not in listed and (not named or ours in named or named == ["any"])

    cpu = _CPUS.get(platform.machine(), platform.machine())
    libc = "glibc" if "CS_GNU_LIBC_VERSION" in os.confstr_names else "musl"
    suits = admits(package.os, "linux") and admits(package.cpu, cpu) and admits(package.libc, libc)
    return suits or not package.optional


def _place(*names: str) -> str:
    return "/".join(f"node_modules/{name}" for name in names)


def _place_of(package: LockedPackage) -> str:
    return _place(*package.under, package.alias or package.name)


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value
