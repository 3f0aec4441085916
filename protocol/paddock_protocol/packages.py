"""A server's locked packages, and the shapes of the routes that show and upgrade them.

A lock can arrive in an applied document, and its fields end up in a package manager's files. So
each has a pattern that leaves no room for a URL, a path or a flag.
"""

from typing import Annotated, Final, Literal

from msgspec import Meta

from paddock_protocol.pins import PinChange
from paddock_protocol.shapes import ClosedShape, Shape

Ecosystem = Literal["npm", "pypi"]

NPM_NAME: Final = r"(?:@[A-Za-z0-9_~-][A-Za-z0-9_.~-]*/)?[A-Za-z0-9_][A-Za-z0-9_.~-]*"
PYPI_NAME: Final = r"[A-Za-z0-9][A-Za-z0-9_.-]*"


def _whole(pattern: str, max_length: int = 214) -> Meta:
    # Python's `$` alone would let a trailing newline through.
    return Meta(pattern=rf"^(?:{pattern})$(?!\n)", max_length=max_length)


_Name = Annotated[str, _whole(NPM_NAME)]
_Hash = Annotated[str, _whole(r"sha256:[0-9a-f]{64}|sha(?:1|256|384|512)-[A-Za-z0-9+/]+={0,2}")]
_Platforms = Annotated[tuple[Annotated[str, _whole(r"!?[a-z0-9_-]+")], ...], Meta(max_length=32)]
Version = Annotated[str, _whole(r"[0-9][A-Za-z0-9.+!-]*", 128)]


class LockedPackage(ClosedShape, frozen=True, gc=False):
    """One release in a lock. Only npm's have the fields after `hashes`."""

    name: _Name
    version: Version
    hashes: Annotated[tuple[_Hash, ...], Meta(min_length=1, max_length=1024)]
    alias: Annotated[_Name | None, Meta(description="The name that it is installed under")] = None
    under: Annotated[
        tuple[_Name, ...], Meta(max_length=32, description="The packages that it is nested in")
    ] = ()
    optional: bool = False
    os: _Platforms = ()
    cpu: _Platforms = ()
    libc: _Platforms = ()


class PackageLock(ClosedShape, frozen=True):
    """The exact releases that a server's command stands for, with all of their dependencies."""

    ecosystem: Ecosystem
    name: _Name
    version: Version
    request: Annotated[
        Annotated[str, _whole("[0-9a-f]{16}")],
        Meta(
            description="A digest of what the command asks for. With another, the lock is dropped"
        ),
    ]
    packages: Annotated[tuple[LockedPackage, ...], Meta(min_length=1, max_length=5000)]
    npm_packages: Annotated[
        tuple[LockedPackage, ...],
        Meta(max_length=5000, description="What a Python package would install with npm itself"),
    ] = ()
    python: Annotated[str, _whole(r"3\.[0-9]{1,2}")] | None = None


class Package(Shape, frozen=True):
    """The package of a locked server. `installed` is whether this daemon's store has its files."""

    ecosystem: Ecosystem
    name: str
    version: str
    installed: bool


class NotLocked(Shape, frozen=True):
    """Why an `npx` or `uvx` command runs as it is written.

    `launcher`: its `install` setting asks for that. `own_registry`: its variables, HOME or project
    name another registry. `own_copy`: the package is in its project, or installed globally.
    `not_from_registry`, `dependency_not_from_registry`, `unsupported_lock`: it or a dependency is a
    URL, a path or an alias, or has no hash. `unknown_flag`, `windows_command`: the launcher has a
    flag that Paddock does not know, or is behind `cmd /c`. `offline`: the daemon has
    `npm_config_offline` or `UV_OFFLINE`. `no_package_manager`: the installer cannot run npm or uv,
    as with the shims of Volta, asdf and mise. `no_store`: the folder for packages cannot be made.
    """

    code: Annotated[str, Meta(description="Later releases may add codes")]
    cause: str


class UpgradeRequest(ClosedShape, frozen=True):
    version: Annotated[Version | None, Meta(description="By default, the newest in range")] = None
    undo: Annotated[bool, Meta(description="Return to the lock before the last upgrade")] = False
    dry_run: Annotated[bool, Meta(description="Only resolve, and change nothing")] = False


class VersionChange(Shape, frozen=True):
    """`before` is absent for a package that is new, and `after` for one that is gone.

    They are equal if the registry now has other files under the same version.
    """

    name: str
    before: str | None = None
    after: str | None = None


class Upgrade(Shape, frozen=True, kw_only=True):
    """What an upgrade changed. A dry run gives the packages that would change, and no tools."""

    name: str
    before: str | None = None
    after: str
    packages: list[VersionChange]
    tools: list[PinChange]
    revision: int
    awaits_approval: Annotated[bool, Meta(description="Changed tools are held by pins")] = False
    note: str | None = None
