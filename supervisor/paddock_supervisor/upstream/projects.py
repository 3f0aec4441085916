"""The folders that one server works in, at one revision, each with links of its own.

Theory of operation. A server that follows the project has a process for each folder that harnesses
start in. A session is located once, before its first request, and then enters its folder's
`Project`. A project that has had no session for ten minutes is stopped. Sessions that name no
folder, checks, and all sessions of a server that does not follow use the revision's default links.

The links of every folder are children of the default ones, and all share the revision's filters. So
a fence, a rotation, a suspension or a rule needs to know nothing of projects.
"""

import math
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Final

import trio

from paddock_protocol import limits
from paddock_protocol.errors import LimitExceeded, Unavailable
from paddock_protocol.remedies import Remedy
from paddock_supervisor.base.tasks import StartSoon
from paddock_supervisor.process import CannotStart
from paddock_supervisor.process.folders import Folder, FolderFinder, Place
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.upstream.links import Links

_STOPPED: Final = "the server was stopped in this folder, which has no session"


class OtherProject(Unavailable):
    """The server has a `settings.project`, and the session is not in it."""


@dataclass
class Project:
    """`idle` has the time at which it is stopped. `left_at` is when its last session ended."""

    path: str
    inode: tuple[int, int] | None
    links: Links
    sessions: int = 0
    left_at: float = 0.0
    idle: trio.CancelScope = field(default_factory=trio.CancelScope)

    def note_inode(self, inode: tuple[int, int] | None) -> None:
        """If the folder has been made again, replace the process, which works in the old one."""
        if inode != self.inode:
            self.inode = inode
            cause = Unavailable(f"the folder {self.path} has been replaced")
            self.links.replace(cause, with_children=False)


class ProjectTable:
    """`new_links` makes links whose processes start in the given folder, if there is one."""

    def __init__(
        self,
        record: ServerRecord,
        finder: FolderFinder,
        new_links: Callable[[str | None], Links],
        spawn: StartSoon,
    ) -> None:
        self._record = record
        self._finder = finder
        self._new_links = new_links
        self._spawn = spawn
        self._projects: dict[str, Project] = {}
        account = finder.users.known_account_of(record) if record.may_follow else None
        account = account if account and account.run_as != "private" else None
        self._uid = account.uid if account else None
        self._follows_over_http = bool(
            account and (account.run_as == "agent" or not finder.users.are_separate)
        )
        # An entry of one project may run ./server.js, which must never be another folder's file.
        own = record.settings.project if account else None
        self._default_folder = own or (finder.workdir if self._follows_over_http else None)
        self.default_links = new_links(self._default_folder)

    @property
    def may_follow(self) -> bool:
        """Whether the server would work in the folder of a harness that runs as its user."""
        return self._uid is not None

    def follows(self, uid: int | None) -> bool:
        """Whether the server works in the folder of a bridge with this uid; None is for HTTP."""
        return self._follows_over_http if uid is None else uid == self._uid

    def must_locate(self, place: Place) -> bool:
        """False if a session there simply uses the default links."""
        return bool(self._record.settings.project or (place.cwd and self.follows(place.uid)))

    async def locate(self, place: Place) -> Folder | None:
        """The folder that a session's process works in, or None for the default one."""
        name, follows = self._record.spec.name, self.follows(place.uid)
        path = place.cwd or self._finder.workdir
        failure = None
        try:
            folder = await self._finder.find(place)
        except CannotStart as error:
            folder, failure = Folder(path, None, path), error.cause
        if self._record.settings.project:
            own = os.path.normpath(self._record.settings.project)
            project = Folder(own, None, own)
            with suppress(CannotStart):
                project = await self._finder.find(Place(own, None, place.uid))
            if not folder.is_in(project):
                cause = f"server {name} belongs to the project {own}, not to {path}"
                raise OtherProject(cause, Remedy("enter_project", name, (own,)))
            if self._default_folder and (folder.path == project.path or not follows):
                return project._replace(path=self._default_folder)
        if follows and failure:
            raise Unavailable(f"server {name} cannot work in the folder {path}: {failure}")
        return folder if follows else None

    def enter(self, folder: Folder) -> Project:
        """Count a session in a folder. `leave` must follow."""
        project = self._projects.get(folder.path) or self._add(folder)
        project.note_inode(folder.inode)
        project.sessions += 1
        project.idle.deadline = math.inf
        return project

    def leave(self, project: Project) -> None:
        project.sessions -= 1
        if not project.sessions:
            project.left_at = now = trio.current_time()
            if not self._record.settings.keep_running and project.path != self._finder.workdir:
                project.idle.deadline = now + limits.IDLE_PROJECT_SECONDS

    def sessions_in(self, path: str) -> int:
        return self._projects[path].sessions if path in self._projects else 0

    def close(self) -> None:
        """End the tasks. The fence ends the processes."""
        while self._projects:
            self._projects.popitem()[1].idle.cancel()

    def _add(self, folder: Folder) -> Project:
        if len(self._projects) >= limits.PROJECTS:
            self._stop(self._longest_unused())
        is_default = folder.path == self._default_folder
        links = self.default_links if is_default else self._new_links(folder.path)
        project = Project(folder.path, folder.inode, links)
        self._spawn(partial(self._stop_when_unused, project))
        if not is_default:
            self.default_links.adopt(links)
        self._projects[folder.path] = project
        return project

    def _longest_unused(self) -> Project:
        unused = [
            project
            for project in self._projects.values()
            if not (project.sessions or project.links.is_in_use())
            and project.path not in (self._default_folder, self._finder.workdir)
        ]
        if not unused:
            name, most = self._record.spec.name, limits.PROJECTS
            raise LimitExceeded(f"server {name} has sessions in {most} folders, which is the limit")
        return min(unused, key=lambda project: project.left_at)

    async def _stop_when_unused(self, project: Project) -> None:
        while self._projects.get(project.path) is project:
            with project.idle:
                await trio.sleep_forever()
            project.idle = trio.CancelScope()
            if project.sessions or self._projects.get(project.path) is not project:
                continue
            if project.links.is_in_use():
                project.idle.deadline = trio.current_time() + limits.IDLE_PROJECT_SECONDS
            else:
                self._stop(project)

    def _stop(self, project: Project) -> None:
        del self._projects[project.path]
        project.idle.cancel()
        project.links.close(Unavailable(_STOPPED))


async def names_folder(record: ServerRecord, finder: FolderFinder, cwd: str) -> bool:
    """Whether one of the server's arguments names a folder, if it starts in `cwd`."""
    words = _possible_paths(record)
    paths = [word if word.startswith("~") else os.path.join(cwd, word) for word in words]
    try:
        return await finder.has_folder(finder.users.account_of(record).uid, paths)
    except CannotStart:
        return True


def _possible_paths(record: ServerRecord) -> Iterator[str]:
    words = list(record.spec.args or ())
    # An argument may be a whole command line, as after `sh -c`.
    for line in [word for word in words if " " in word]:
        with suppress(ValueError):
            words += shlex.split(line)
    for before, word in pairwise(("", *words)):
        # After -m comes a module's name, even if a folder has that name too.
        if before != "-m" and (path := word.partition("=")[2] if word.startswith("-") else word):
            yield path
