"""Which lock a server's document may have. A lock that a request brings is untrusted input."""

from paddock_protocol.config import ConfiguredServer
from paddock_protocol.package_commands import PackageRequest, normalize_pypi_name, request_of
from paddock_protocol.packages import Ecosystem, LockedPackage, PackageLock
from paddock_protocol.shapes import InvalidField


def lock_in_force(document: ConfiguredServer, lock: PackageLock | None) -> PackageLock | None:
    """`lock`, unless it was made for another request than that of the document's command."""
    if lock is None:
        return None
    install = document.settings and document.settings.install
    request = request_of(document.command, document.args, install)
    return lock if request and request.digest == lock.request else None


def validate_lock(lock: PackageLock, request: PackageRequest) -> None:
    """Check that it holds what the command names. The installer checks the dependencies."""
    if (lock.ecosystem, lock.name) != (request.ecosystem, request.name):
        raise InvalidField("lock.name", "is not the package that the command names")
    places: dict[tuple[str, ...], LockedPackage] = {}
    for index, package in enumerate(lock.packages):
        place = (*package.under, package.alias or package.name)
        if places.setdefault(place, package) is not package or not _fits(package, lock.ecosystem):
            raise InvalidField(f"lock.packages[{index}]", f"is not valid for {lock.ecosystem}")
    for index, package in enumerate(lock.npm_packages):
        if lock.ecosystem == "npm" or not _fits(package, "npm"):
            raise InvalidField(f"lock.npmPackages[{index}]", "is not valid here")
    for requirement in request.requirements:
        if (found := places.get((requirement.name,))) is None or found.alias:
            raise InvalidField("lock.packages", f"lacks {requirement.name}")
    if places[lock.name,].version != lock.version:
        raise InvalidField("lock.version", "is not that of its entry in `packages`")


def _fits(package: LockedPackage, ecosystem: Ecosystem) -> bool:
    if ecosystem == "npm":
        # npm would take such a version for the name of a file.
        is_file = package.version.lower().endswith((".tgz", ".tar", ".tar.gz"))
        return not is_file and not any(":" in each for each in package.hashes)
    plain = LockedPackage(normalize_pypi_name(package.name), package.version, package.hashes)
    return package == plain and "/" not in package.name and all(":" in h for h in package.hashes)
