"""The links that a session may use: those of its revision and its folder, shared or its own."""

from contextlib import suppress
from typing import TypeVar

from paddock_protocol.eras import McpClient
from paddock_protocol.errors import Fenced, Unavailable
from paddock_supervisor.process.folders import Place
from paddock_supervisor.revision import Revision
from paddock_supervisor.upstream.connection import Connection
from paddock_supervisor.upstream.link import Link
from paddock_supervisor.upstream.links import CachedServer, Links, Owner, Work
from paddock_supervisor.upstream.projects import OtherProject, Project

T = TypeVar("T")


class Route:
    """`session` is None for a stateless session, which never has a connection of its own.

    `links` may be used only once `is_located`. `outside` is set instead, if the server belongs to
    another project than the session's.
    """

    __slots__ = (
        *("_place", "_session", "is_located", "links"),
        *("outside", "owner", "project", "revision"),
    )

    def __init__(self, revision: Revision, session: Owner | None, place: Place) -> None:
        self._session = session
        self._place: Place | None = place
        self.move_to(revision)

    def move_to(self, revision: Revision) -> None:
        """The last revision has been fenced, so nothing of it needs to be released."""
        self.revision = revision
        self.owner = self._session if revision.record.settings.isolation == "session" else None
        self.links: Links = revision.links
        self.outside: OtherProject | None = None
        self.is_located = self._place is not None and not revision.projects.must_locate(self._place)
        self.project: Project | None = None

    async def locate(self) -> None:
        """Find the session's folder and its links. After a failure, the next call tries again."""
        while not self.is_located:
            if self.outside:
                raise self.outside.copy()
            if self._place is None:
                raise Unavailable("the session has ended")
            revision = self.revision
            try:
                folder = await revision.projects.locate(self._place)
            except OtherProject as refusal:
                self.outside = refusal.copy() if revision is self.revision else self.outside
                continue
            if revision is self.revision and self._place and not self.is_located:
                if folder:
                    self.project = revision.projects.enter(folder)
                    self.links = self.project.links
                self.is_located = True

    async def try_to_locate(self) -> None:
        with suppress(OtherProject):
            await self.locate()

    def connect_at_once(self, as_of: float) -> tuple[Link, Connection] | None:
        return self.links.connect_at_once(self.owner, as_of)

    def asleep(self, client: McpClient) -> Link | None:
        return self.links.asleep(client, self.owner) if self.is_located else None

    async def cached(self, client: McpClient) -> CachedServer | None:
        await self.locate()
        return await self.links.cached(client, self.owner)

    async def use(self, client: McpClient, work: Work[T]) -> T:
        await self.locate()
        return await self.links.use(client, self.owner, work)

    async def use_following(self, client: McpClient, work: Work[T]) -> T:
        """Like `use`, but repeats `work` if the session moves to a new revision meanwhile."""
        while True:
            revision = self.revision
            try:
                return await self.use(client, work)
            except Fenced:
                if self.revision is revision:
                    raise

    def release(self) -> None:
        """End the session's own connections, if it has any."""
        if self._session:
            self.links.release(self._session)

    def close(self) -> None:
        self.release()
        if self.project:
            self.revision.projects.leave(self.project)
        self._place = self.project = None
