"""Drives npm. The download and the install scripts are separate runs, and only one has a login."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Final

import msgspec
import trio

from paddock_protocol.inherited import without_url_credentials
from paddock_protocol.package_commands import PackageRequest
from paddock_protocol.packages import PackageLock
from paddock_supervisor.packages import npm_tree
from paddock_supervisor.packages.manager import NoRelease, Resolved, node_build
from paddock_supervisor.packages.registries import (
    NPM_LOGIN,
    NPM_PREFIX,
    NPM_REGISTRY,
    daemons_npm_settings,
)
from paddock_supervisor.packages.staging import Staging
from paddock_supervisor.packages.store import Installed
from paddock_supervisor.process.helpers import HelperFailed

_PASSED: Final = re.compile(
    rf"{NPM_REGISTRY.pattern}|(//.*:)?(ca|cert|key)(file)?|strict-ssl|(https-|no)?proxy|fetch-.+|"
    r"legacy-peer-deps|ignore-scripts|nodedir|disturl|python|.+[-_](mirror|host)"
)
# With npm's own pauses between attempts, a dead registry would take over a minute to report.
_DEFAULTS: Final = {
    "fetch-retry-mintimeout": "250",
    "fetch-retry-maxtimeout": "2000",
    "fetch-timeout": "60000",
}
_FLAGS: Final = ("--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error")
# These scripts would download a browser into the installer's HOME, which the server never sees.
_DOWNLOADS: Final = {"PUPPETEER_CACHE_DIR": "puppeteer", "PLAYWRIGHT_BROWSERS_PATH": "playwright"}


class Npm:
    def __init__(self, program: str, staging: Staging, request: PackageRequest) -> None:
        self._program = program
        self._staging = staging
        self._request = request
        settings = daemons_npm_settings()
        self._logins = {key: value for key, value in settings.items() if NPM_LOGIN.fullmatch(key)}
        self._settings = _DEFAULTS | {k: v for k, v in settings.items() if _PASSED.fullmatch(k)}

    async def resolve(self, version: str | None, before: datetime | None) -> Resolved:
        first, *others = self._request.requirements
        if version and npm_tree.is_range(first.range):
            await self._require_in_range(version)
        wanted = [first._replace(range=version or first.range), *others]
        # Unlike `latest`, a bare name skips releases that are deprecated or need a newer Node.
        manifest = {"dependencies": {each.name: each.range or "*" for each in wanted}}
        await self._staging.write("files/package.json", msgspec.json.encode(manifest))
        flags = ["--package-lock-only", "--ignore-scripts", "--lockfile-version=3"]
        flags += [f"--before={before}"] if before else []
        try:
            await self._download("install", *flags)
        except HelperFailed as failure:
            if re.search(r"\b(ETARGET|ENOVERSIONS)\b", failure.output):
                raise NoRelease(failure.cause) from None
            raise
        text = await self._staging.shell("cat files/package-lock.json; rm files/package-lock.json")
        lock = npm_tree.read_lock_file(text, self._request)
        return Resolved(lock, await self._note_on_age(lock, before) if before else None)

    async def install(self, lock: PackageLock) -> Callable[[Path, Path], Installed]:
        staging = self._staging
        manifest, lock_file = npm_tree.write_lock_file(lock, self._request)
        await staging.write("files/package.json", manifest)
        await staging.write("files/package-lock.json", lock_file)
        await self._download("ci", "--ignore-scripts", "--prefer-offline")
        await staging.show_files()
        tree = await trio.to_thread.run_sync(npm_tree.inspect, staging.files, lock, self._request)
        # npm's cache and logs may hold a login. Its summary of the tree lacks the scripts.
        leftovers = ["node_modules/.package-lock.json", "package-lock.json", "../.npm"]
        await staging.shell(
            "cd files && xargs -0 rm -rf --", stdin="\0".join([*leftovers, *tree.unused]).encode()
        )
        node = None
        if tree.required_scripts or tree.optional_scripts:
            staging.progress("running install scripts")
            await self._run_scripts(tree)
            node = node_build(staging.search_path)
        return partial(self._finish, tree, node)

    async def _run_scripts(self, tree: npm_tree.Tree) -> None:
        # This links the programs of all packages, which a script may need.
        await self._rebuild("--ignore-scripts")
        if tree.required_scripts:
            await self._rebuild(*(f"./{place}" for place in tree.required_scripts))
        for place in tree.optional_scripts:
            try:
                await self._rebuild(f"./{place}")
            except HelperFailed:
                # npm, too, goes on without an optional package that cannot be built.
                await self._staging.run("rm", "-rf", place)

    def _finish(self, tree: npm_tree.Tree, node: str | None, draft: Path, final: Path) -> Installed:
        (folder := draft / "node_modules/.bin").mkdir(exist_ok=True)
        for name, place in tree.programs.items():
            if (draft / place).is_file():
                (draft / place).chmod(0o555)
                (folder / name).unlink(missing_ok=True)
                (folder / name).symlink_to(os.path.relpath(draft / place, folder))
        is_native = node and any(draft.rglob("*.node"))
        return Installed(
            "node_modules/.bin",
            tree.default_program,
            node_build=node if is_native else None,
            folders={name: place for name, place in _DOWNLOADS.items() if (draft / place).is_dir()},
        )

    async def _require_in_range(self, version: str) -> None:
        name, wanted, _ = self._request.requirements[0]
        found = await self._view(f"{name}@{wanted}", "version")
        if version not in (found if isinstance(found, list) else [found]):
            raise NoRelease(f"{version} is no release within the command's range, {wanted}")

    async def _note_on_age(self, lock: PackageLock, before: datetime) -> str | None:
        """npm's --before says nothing if the registry gives no dates."""
        facts = await self._view(f"{lock.name}@{lock.version}", "name", "time", "dist-tags")
        facts = facts[0] if isinstance(facts, list) and facts else facts
        times = facts.get("time", {}) if isinstance(facts, dict) else {}
        if lock.version not in times:
            return "the registry gives no dates, so the newest releases were taken"
        with suppress(KeyError, ValueError, TypeError):
            latest = facts["dist-tags"]["latest"]
            is_wanted = self._request.requirements[0].range in ("", "latest")
            if is_wanted and datetime.fromisoformat(times[latest]) > before:
                return f"{latest} is younger than --min-release-age"
        return None

    async def _view(self, spec: str, *fields: str) -> Any:
        output = await self._download("view", "--json", "--prefer-offline", spec, *fields)
        return msgspec.json.decode(output.strip() or "null")

    async def _download(self, *args: str) -> str:
        settings = self._settings | self._logins
        return await self._npm(args, {NPM_PREFIX + key: value for key, value in settings.items()})

    async def _rebuild(self, *args: str) -> None:
        variables = {name: f"{self._staging.files}/{place}" for name, place in _DOWNLOADS.items()}
        variables |= {
            k: v for k, v in os.environ.items() if re.match("PUPPETEER_SKIP|PLAYWRIGHT_SKIP", k)
        }
        for key, value in self._settings.items():
            if not re.fullmatch(r"(//.*:)?(cert|key)(file)?", key):
                variables[NPM_PREFIX + key] = without_url_credentials(value)
        await self._npm(("rebuild", *args), variables)

    async def _npm(self, args: tuple[str, ...], variables: dict[str, str]) -> str:
        return await self._staging.run(self._program, *args, *_FLAGS, variables=variables)
