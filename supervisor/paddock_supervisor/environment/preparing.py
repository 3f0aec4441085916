"""Does at an image's build what a sandbox would otherwise do at its first start."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Final, Literal

import trio
from msgspec.structs import replace

from paddock_protocol.config import Configuration, ConfiguredServer
from paddock_protocol.eras import SHARED_CLIENT
from paddock_protocol.errors import Refusal, Unavailable
from paddock_protocol.packages import Package
from paddock_protocol.remedies import Remedy
from paddock_protocol.servers import MaterialNames
from paddock_protocol.shapes import Shape
from paddock_supervisor.environment.environment import Environment
from paddock_supervisor.environment.inspection import Inspection
from paddock_supervisor.environment.server import ManagedServer
from paddock_supervisor.process import CannotStart
from paddock_supervisor.process.folders import Folder
from paddock_supervisor.state import material as materials
from paddock_supervisor.upstream.connection import Connection
from paddock_supervisor.upstream.link import Link

_POLL_SECONDS: Final = 0.1

_Outcome = Literal["listed", "not-listed", "failed"]
# It is given a server's name, and what is being done for it.
Progress = Callable[[str, str], None]


class PreparedServer(Shape, frozen=True):
    """`cause` says why a server has failed, or why its first harness will have to start it."""

    name: str
    outcome: _Outcome
    package: Package | None = None
    tools: int | None = None
    cause: str | None = None
    remedy: Remedy | None = None


async def prepare(
    environment: Environment, configuration: Configuration, progress: Progress
) -> list[PreparedServer]:
    """Apply the configuration, install its packages, and have its servers' lists remembered."""
    entries = list(map(_without_secrets, configuration.servers))
    await environment.editor.apply(replace(configuration, servers=entries), dry_run=False)
    results: dict[str, PreparedServer] = {}
    # With more at once, a start could outlast --connect-timeout on a small machine.
    turns = trio.Semaphore(max(2, os.cpu_count() or 1))

    async def prepare_one(name: str) -> None:
        server = environment.registry.get(name)
        async with turns:
            result = await _install(server, progress) or await _list(environment, server, progress)
        results[name] = replace(result, package=server.package.describe())

    async with trio.open_nursery() as nursery:
        for entry in entries:
            nursery.start_soon(prepare_one, entry.name)
    return [results[entry.name] for entry in entries]


def _without_secrets(entry: ConfiguredServer) -> ConfiguredServer:
    """A server that was given a secret here could leave it in its HOME, and so in the image."""
    if not entry.material:
        return entry
    names = materials.union(entry.material.names, entry.material_names or MaterialNames())
    return replace(entry, material=None, material_names=names)


async def _install(server: ManagedServer, progress: Progress) -> PreparedServer | None:
    """Returns None unless it fails."""
    name = server.record.spec.name

    async def report_steps() -> None:
        reported = None
        while True:
            if (step := server.package.step) and step != reported:
                progress(name, reported := step)
            await trio.sleep(_POLL_SECONDS)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(report_steps)
        try:
            await server.package.ensure_installed(server.record)
        except CannotStart as error:
            return PreparedServer(name, "failed", cause=error.cause, remedy=error.remedy)
        finally:
            nursery.cancel_scope.cancel()
    return None


async def _list(
    environment: Environment, server: ManagedServer, progress: Progress
) -> PreparedServer:
    name, revision = server.record.spec.name, server.revision
    if not revision.traits.runs_process:
        return PreparedServer(name, "not-listed", cause="a remote server is always asked")
    if names := ", ".join(server.record.material_names.flat()):
        return PreparedServer(name, "not-listed", cause=f"it starts only with {names}")
    if refusal := server.why_unavailable():
        return PreparedServer(name, "not-listed", cause=refusal.cause)
    progress(name, "listing its tools")
    if server.record.lock and revision.projects.may_follow and not server.record.settings.project:
        await _list_in_another_folder(server)
    # A first start may create a file that the arguments name, which makes its lists out of date.
    for is_first in True, False:
        listing = await Inspection(server).list_tools()
        await _stop(server)
        if is_first and revision.listing_store.varies:
            # Its lists depend on the folder, which must not cut short those of `--workdir`.
            revision.listing_store.reset()
            continue
        if listing.status != "connected":
            # An image is often built with fewer privileges than its sandboxes will have.
            is_excused = server.record.confinement and await environment.launcher.cannot_enforce()
            outcome: _Outcome = "not-listed" if is_excused else "failed"
            cause = listing.cause or listing.message
            return PreparedServer(name, outcome, cause=cause, remedy=listing.remedy)
        if known := await revision.links.cached(SHARED_CLIENT, None):
            if known.peer.era == "modern" or server.record.settings.isolation == "session":
                return PreparedServer(name, "not-listed", cause="its lists depend on the harness")
            return PreparedServer(name, "listed", tools=len(listing.tools))
    return PreparedServer(name, "not-listed", cause="its lists cannot be remembered")


async def _list_in_another_folder(server: ManagedServer) -> None:
    """Once two folders have given the same lists, those answer a harness in any folder.

    A sandbox's project is often cloned into a new folder. A failure here only costs that answer.
    """

    async def wait_for_lists(link: Link, connection: Connection) -> None:
        await link.cache.wait_until_refreshed()

    projects = server.revision.projects
    with tempfile.TemporaryDirectory(prefix="paddock-project-") as name:
        os.chmod(name, 0o755)
        path = os.path.realpath(name)
        project = projects.enter(Folder(path, None, path))
        with suppress(Refusal):
            await project.links.use(SHARED_CLIENT, None, wait_for_lists)
        projects.leave(project)
        await _stop(server)


async def _stop(server: ManagedServer) -> None:
    for closing in server.interrupt(Unavailable("it has been listed")):
        await closing.wait_until_gone()
