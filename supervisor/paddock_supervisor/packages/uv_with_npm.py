"""Installs a Python package that would run `npm install` in its own folder at first use.

Its preset names the npm packages, so that they are locked with the rest. They are installed at the
top of the entry, where Node finds them from any folder within it.
"""

from collections.abc import Callable
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from paddock_protocol.package_commands import PackageRequest, request_of
from paddock_protocol.packages import PackageLock
from paddock_supervisor.packages.manager import Resolved
from paddock_supervisor.packages.npm import Npm
from paddock_supervisor.packages.staging import Staging
from paddock_supervisor.packages.store import Installed
from paddock_supervisor.packages.uv import Uv


class UvWithNpm:
    """`folders` maps each such folder, under site-packages, to the packages that it wants."""

    def __init__(self, uv: Uv, npm: str, staging: Staging, folders: dict[str, list[str]]) -> None:
        self._uv = uv
        self._folders = folders
        options = [f"--package={spec}" for specs in folders.values() for spec in specs]
        request = request_of("npx", [*options, "node"])
        assert isinstance(request, PackageRequest)
        self._npm = Npm(npm, staging, request)

    async def resolve(self, version: str | None, before: datetime | None) -> Resolved:
        lock, note = await self._uv.resolve(version, before)
        npm_lock, _ = await self._npm.resolve(None, before)
        return Resolved(replace(lock, npm_packages=npm_lock.packages), note)

    async def install(self, lock: PackageLock) -> Callable[[Path, Path], Installed]:
        finish_python = await self._uv.install(lock)
        # A lock that was made on a machine without npm has none of these.
        if not lock.npm_packages:
            return finish_python
        await self._npm.install(replace(lock, packages=lock.npm_packages))

        def finish(draft: Path, final: Path) -> Installed:
            # The package installs nothing once it sees this folder.
            for folder in self._folders:
                for found in draft.glob(f"venv/lib/*/site-packages/{folder}"):
                    (found / "node_modules").mkdir(exist_ok=True)
            return finish_python(draft, final)

        return finish
