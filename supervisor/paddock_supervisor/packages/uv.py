"""Drives uv, which resolves a request and installs it into a virtual environment."""

import os
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Final

from paddock_protocol import shapes
from paddock_protocol.inherited import without_url_credentials
from paddock_protocol.package_commands import PackageRequest, normalize_pypi_name
from paddock_protocol.packages import PackageLock
from paddock_supervisor.packages.manager import CannotLock, NoRelease, Resolved
from paddock_supervisor.packages.registries import (
    UV_CONFIG,
    UV_REGISTRY,
    daemons_netrc,
    daemons_uv_config,
)
from paddock_supervisor.packages.staging import Staging
from paddock_supervisor.packages.store import Installed
from paddock_supervisor.process.helpers import HelperFailed

_PASSED: Final = re.compile(
    rf"{UV_REGISTRY.pattern}|UV_(NATIVE_TLS|SYSTEM_CERTS|INSECURE_HOST|HTTP_\w+|"
    r"PYTHON_(DOWNLOADS|INSTALL_MIRROR|PREFERENCE))"
)
_NETRC: Final = ".netrc"
# No server could write bytecode into the store. It is not tied to the times of files, which an
# image's layers may change. A file that does not compile is no reason to refuse a package.
_COMPILE: Final = (
    "{ find venv/lib -name '*.py' -print0 | xargs -0 -n 200 -P 4 venv/bin/python -I -S "
    "-m compileall -qq --invalidation-mode unchecked-hash || true; }"
)
_ASK_PYTHON: Final = (
    "import os, sys; print('%d.%d' % sys.version_info[:2], os.path.realpath(sys.executable))"
)


class Uv:
    def __init__(self, program: str, staging: Staging, request: PackageRequest) -> None:
        self._program = program
        self._staging = staging
        self._request = request
        self._wanted = [each.name + each.extras + each.range for each in request.requirements]
        settings = {name: value for name, value in os.environ.items() if _PASSED.fullmatch(name)}
        config = daemons_uv_config()
        texts = [config, *settings.values()]
        logins = daemons_netrc("\n".join(texts))
        self._home_files = {UV_CONFIG: config, _NETRC: logins}
        has_login = (
            bool(logins)
            or any(name.endswith("_PASSWORD") for name in settings)
            or any(without_url_credentials(text) != text for text in texts)
        )
        # uv builds a source distribution with its own environment, which would show the login.
        self._flags = ["--python", "venv"] + (["--no-build"] if has_login else [])
        # A Python that uv downloads has to reach the store too.
        self._variables = settings | {"UV_PYTHON_INSTALL_DIR": f"{staging.files}/python"}
        self._python = self._interpreter = ""

    async def resolve(self, version: str | None, before: datetime | None) -> Resolved:
        if not self._python:
            await self._make_environment(self._request.python)
        wanted = self._wanted + ([f"{self._request.name}=={version}"] if version else [])
        flags = ["--generate-hashes", "--no-header", "--no-annotate", *self._flags]
        flags += [f"--exclude-newer={before:%Y-%m-%dT%H:%M:%SZ}"] if before else []
        try:
            return Resolved(self._read(await self._uv("pip", "compile", "-", *flags, stdin=wanted)))
        except HelperFailed as failure:
            if "URL dependencies" in failure.output:
                cause = "one of its dependencies is given by a URL"
                raise CannotLock("dependency_not_from_registry", cause) from None
            if "No solution found" not in failure.output:
                raise
            # Like uvx, look for a newer Python if the package needs one.
            needed = re.search(r"satisfy\s+Python\s*>=\s*3\.([0-9]+)", failure.output)
            if self._request.python or not needed or int(needed[1]) <= int(self._python[2:]):
                raise NoRelease(failure.cause) from None
        await self._staging.run("rm", "-rf", "venv")
        await self._make_environment(f">=3.{needed[1]}")
        return await self.resolve(version, before)

    async def install(self, lock: PackageLock) -> Callable[[Path, Path], Installed]:
        if not self._python:
            await self._make_environment(self._request.python or lock.python)
        lines = (
            " --hash=".join((f"{each.name}=={each.version}", *each.hashes))
            for each in lock.packages
        )
        await self._staging.write("lock.txt", "\n".join(lines).encode())
        # As constraints, the lock's entries are installed only if the request depends on them.
        versions = {each.name: each.version for each in lock.packages}
        requirements = self._request.requirements
        await self._uv(
            *("pip", "install", "-r", "-", "-c", "../lock.txt", "--require-hashes", *self._flags),
            stdin=[f"{name}{extras}=={versions[name]}" for name, _, extras in requirements],
        )
        # From here on, Python could run a package's .pth file, so no login may be within reach.
        await self._staging.shell(f"rm -rf .cache {UV_CONFIG} {_NETRC} && cd files && {_COMPILE}")
        if any(each.range for each in requirements):
            # With no index, this succeeds only if what is installed is within the command's range.
            check = ("pip", "install", "--dry-run", "--no-index", "--python=venv", *self._wanted)
            await self._staging.run(self._program, *check)
        return partial(self._finish, self._interpreter)

    def _finish(self, interpreter: str, draft: Path, final: Path) -> Installed:
        files, config = str(self._staging.files), draft / "venv/pyvenv.cfg"
        staged = os.path.realpath(files)
        text = config.read_text().replace(files, staged).replace(staged, str(final))
        config.unlink()
        config.write_text(text)
        config.chmod(0o444)
        is_outside = not interpreter.startswith(f"{staged}/")
        # The copy has no link that leads out of it. This one was read before any package ran.
        for name in ("python", "python3", f"python{self._python}") if is_outside else ():
            (draft / "venv/bin" / name).unlink(missing_ok=True)
            (draft / "venv/bin" / name).symlink_to(interpreter)
        programs = os.listdir(draft / "venv/bin")
        named = (each for each in programs if normalize_pypi_name(each) == self._request.name)
        return Installed("venv/bin", min(named, default=None), interpreter if is_outside else None)

    async def _make_environment(self, python: str | None) -> None:
        for path, text in self._home_files.items():
            if text:
                await self._staging.write(path, text.encode())
        flags = [f"--python={python}"] if python else []
        await self._uv("venv", "--relocatable", "--no-project", "venv", *flags)
        answer = await self._staging.run("venv/bin/python", "-I", "-c", _ASK_PYTHON)
        self._python, self._interpreter = answer.strip().split(" ", 1)

    def _read(self, compiled: str) -> PackageLock:
        packages = []
        for line in filter(None, compiled.replace("\\\n", " ").splitlines()):
            name, _, version = line.split()[0].partition("==")
            if name[0] not in "#-":
                hashes = re.findall(r"--hash=(sha256:\w+)", line)
                packages.append(
                    {"name": name.partition("[")[0], "version": version, "hashes": hashes}
                )
        request = self._request
        lock = {
            "ecosystem": "pypi",
            "name": request.name,
            "version": next(each["version"] for each in packages if each["name"] == request.name),
            "request": request.digest,
            "packages": packages,
            "python": self._python,
        }
        return shapes.convert(lock, PackageLock)

    async def _uv(self, *args: str, stdin: Sequence[str] = ()) -> str:
        lines = "\n".join(stdin).encode()
        return await self._staging.run(self._program, *args, variables=self._variables, stdin=lines)
