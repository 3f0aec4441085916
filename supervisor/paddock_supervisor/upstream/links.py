"""All links to one server at one revision, and the choice among them.

Sessions share one link, unless a session is the `Owner` of its own. A server that serves the eras
apart has a link for each, and a harness gets the one of its own era if the server speaks that.

If an owner gives up on a slow start, closing its link would waste the start, and the same would
happen at each retry. Such a link has served nobody, so it is kept as a spare for the next owner
that has the same `HandshakeOptions`.

A server that follows the project has one `Links` for each folder. The default one has the others as
its `children`, and passes on to them whatever concerns the whole server.
"""

from collections.abc import Awaitable, Callable
from typing import Final, NamedTuple, Protocol, TypeAlias, TypeVar

import trio

from paddock_protocol import eras, rawjson
from paddock_protocol.eras import Era, McpClient, Peer
from paddock_protocol.errors import Refusal, Unavailable
from paddock_protocol.jsonrpc import Reply, Request
from paddock_supervisor.base.tasks import Job, StartSoon
from paddock_supervisor.transports.base import SessionExpired
from paddock_supervisor.upstream.calls import Question, Recipient
from paddock_supervisor.upstream.connection import Connection
from paddock_supervisor.upstream.context import ServerContext
from paddock_supervisor.upstream.handshake import EraRefused, HandshakeOptions
from paddock_supervisor.upstream.link import Link, Superseded
from paddock_supervisor.upstream.states import StateMachine
from paddock_supervisor.upstream.tasks import task_id_of

T = TypeVar("T")

Work: TypeAlias = Callable[[Link, Connection], Awaitable[T]]

_OTHER: Final[dict[Era, Era]] = {"legacy": "modern", "modern": "legacy"}
# The eras that a link can be for. None is for a server that has one link for both.
_ERAS: Final = (None, "legacy", "modern")
_SPARES: Final = 4


class Owner(Protocol):
    """A session, or a check, that has a connection of its own."""

    def ask(self, question: Question) -> None:
        """Deliver a question that came outside any call."""


class CachedServer(NamedTuple):
    """A link whose process is not running, and the handshake of the last process that did."""

    link: Link
    peer: Peer


class Links:
    """No connection opens before `predecessor_gone`. `spawn` raises once there is a fence."""

    def __init__(
        self, server: ServerContext, spawn: StartSoon, predecessor_gone: trio.Event | None
    ) -> None:
        self._server = server
        self._spawn = spawn
        self._predecessor_gone = predecessor_gone
        self._links: dict[tuple[Owner | None, Era | None], Link] = {}
        self._spares: list[Link] = []
        self._era_spoken_to: dict[Era, Era] = {"legacy": "legacy", "modern": "modern"}
        self._connections: set[Connection] = set()
        self._is_closed = False
        self.children: set[Links] = set()

    @property
    def connections(self) -> set[Connection]:
        """Those that are not gone yet, in every folder."""
        return self._connections.union(*(child._connections for child in self.children))

    def is_in_use(self) -> bool:
        """Whether a request or a task is under way in this folder."""
        return any(connection.usage.is_in_use() for connection in self._connections)

    async def use(
        self,
        client: McpClient,
        owner: Owner | None,
        work: Work[T],
        *,
        even_if_disabled: bool = False,
    ) -> T:
        """Run `work` on the client's connection. It is run once more if the session had expired."""
        try:
            return await _while_holding(work, *await self._connect(client, owner, even_if_disabled))
        except SessionExpired:
            return await _while_holding(work, *await self._connect(client, owner, even_if_disabled))

    def find_task(
        self, owner: Owner | None, session: Recipient, request: Request
    ) -> tuple[Link, Connection] | Reply | None:
        """Route a `tasks/...` request, if its task is with a connection that has been replaced.

        Returns the kept answer, or else that connection. Returns None for any other task.
        """
        for link in self._links_of(owner):
            if found := link.drain_of(session, task_id_of(request.params)):
                drain, task = found
                return drain.answer(task, request.method) or (link, drain.connection)
        return None

    def with_kept_tasks(
        self, owner: Owner | None, session: Recipient, request: Request, reply: Reply
    ) -> Reply:
        """Add the tasks of replaced connections to the first page of a `tasks/list`."""
        if request.method != "tasks/list" or "cursor" in request.params or reply.error:
            return reply
        drains = (drain for link in self._links_of(owner) for drain in link.drains)
        kept = [state for drain in drains for state in drain.states_of(session)]
        page = rawjson.members_or_none(reply.result)
        return Reply.of({**page, "tasks": kept + eras.array_in(page, "tasks")}) if kept else reply

    def connect_at_once(self, owner: Owner | None, as_of: float) -> tuple[Link, Connection] | None:
        """The link and connection that `use` would pick, if a request can go out now."""
        link = self._links.get((owner, None))
        if (
            link
            and (connection := link.connect_at_once(as_of))
            and not self._server.why_unavailable()
        ):
            return link, connection
        return None

    def asleep(self, client: McpClient, owner: Owner | None) -> Link | None:
        """The link that `use` would pick, if that would start a process."""
        if not self._server.traits.runs_process or self._server.why_unavailable():
            return None
        link = self._link(client, owner, None)
        return link if link.is_asleep else None

    async def cached(self, client: McpClient, owner: Owner | None) -> CachedServer | None:
        """The cached handshake, or None if the server itself must be asked."""
        server = self._server

        def may_answer() -> bool:
            link = self._links.get((owner, None))
            # After a failure, the harness should learn at once whether the server is back.
            is_healthy = not server.why_unavailable() and not server.monitor.failure
            return bool(server.listing_store) and is_healthy and not (link and link.is_ready)

        if not may_answer():
            return None
        await server.listing_store.check_program(server.folder)
        await trio.lowlevel.checkpoint_if_cancelled()
        if not may_answer():
            return None
        link = self._link(client, owner, None)
        peer = link.cache.peer()
        return CachedServer(link, peer) if peer else None

    async def keep_running(self) -> None:
        await self._link(eras.SHARED_CLIENT, None, None).keep_running()

    def reset_backoff(self) -> None:
        for link in self._all_links():
            link.reset_backoff()

    def release(self, owner: Owner) -> None:
        """End the connections that `owner` had to itself."""
        ended = Unavailable("the session has ended")
        for era in _ERAS:
            if (link := self._links.pop((owner, era), None)) is None:
                continue
            if link.is_slow_start and not self._server.why_unavailable():
                link.ask_owner = None
                self._spares.append(link)
            else:
                link.close(ended)
        if len(self._spares) > _SPARES:
            self._spares.pop(0).close(ended)

    def replace(self, cause: Refusal, *, with_children: bool = True) -> list[StateMachine]:
        """Let the calls in flight end, and give all later ones to new connections."""
        replaced = [connection.states for connection in self.connections]
        for link in self._all_links() if with_children else self._own_links():
            link.replace(cause)
        return replaced

    def interrupt(self, cause: Refusal, *, graceful: bool = True) -> list[StateMachine]:
        """Close every connection now. Returns their states, to wait for their end."""
        closing = self.connections
        for link in self._all_links():
            link.stop_drains(cause, graceful=graceful)
        for connection in closing:
            connection.close(cause, graceful=graceful)
        return [connection.states for connection in closing]

    def clear(self) -> None:
        """Free the memory of a revision that is gone, which a fenced session may long refer to."""
        for links in (self, *self.children):
            links._links.clear()
            links._spares.clear()
        self.children.clear()

    def close(self, cause: Refusal) -> None:
        """End this folder's links. Its parent keeps it until the processes are gone."""
        for link in self._own_links():
            link.close(cause)
        self._links.clear()
        self._spares.clear()
        self._is_closed = True

    def adopt(self, child: "Links") -> None:
        self.children = {each for each in self.children if each._connections or not each._is_closed}
        self.children.add(child)

    def _own_links(self) -> list[Link]:
        return [*self._links.values(), *self._spares]

    def _all_links(self) -> list[Link]:
        return [link for links in (self, *self.children) for link in links._own_links()]

    async def _connect(
        self, client: McpClient, owner: Owner | None, even_if_disabled: bool
    ) -> tuple[Link, Connection]:
        server = self._server

        async def connect(era: Era | None) -> tuple[Link, Connection]:
            if refusal := server.why_unavailable(even_if_disabled=even_if_disabled):
                raise refusal.copy()
            # If the session has just closed, nothing would ever release a link made for it now.
            await trio.lowlevel.checkpoint_if_cancelled()
            link = self._link(client, owner, era)
            try:
                connection = await link.connect()
            except Superseded:
                return await connect(era)
            # If it closed during the wait, `work` must not add it to the link's subscribers.
            await trio.lowlevel.checkpoint_if_cancelled()
            return link, connection

        if not server.traits.serves_eras_apart:
            return await connect(None)
        # A server may list other tools in each era, and there is one set of pins.
        asked: Era = "modern" if server.settings.pin_tools else client.era
        first = self._era_spoken_to[asked]
        try:
            return await connect(first)
        except EraRefused as refusal:
            first_refusal = refusal.copy()
        try:
            connected = await connect(_OTHER[first])
        except EraRefused as refusal:
            both = EraRefused.of(first_refusal, refusal)
            failure = Unavailable(both.cause, both.remedy)
            server.monitor.note_failure(failure)
            raise failure from None
        self._era_spoken_to[asked] = _OTHER[first]
        return connected

    def _links_of(self, owner: Owner | None) -> list[Link]:
        return [link for era in _ERAS if (link := self._links.get((owner, era)))]

    def _link(self, client: McpClient, owner: Owner | None, era: Era | None) -> Link:
        if link := self._links.get((owner, era)):
            return link
        # A process that speaks both eras keeps to the one that it gets first, and silence at
        # `server/discover` looks just like a slow start. So `initialize` goes first.
        order: tuple[Era, ...] = (era,) if era else ("legacy", "modern")
        speaks_as = client if owner else eras.SHARED_CLIENT
        handshake = HandshakeOptions(order, speaks_as, private=owner is not None)
        if link := next((spare for spare in self._spares if spare.handshake == handshake), None):
            self._spares.remove(link)
        else:
            link = Link(self._server, handshake, self._launch, self._spawn)
        link.ask_owner = owner.ask if owner else None
        self._links[owner, era] = link
        return link

    def _launch(self, connection: Connection, turn: Job) -> None:
        async def wait_for_turn() -> None:
            if self._predecessor_gone is not None:
                await self._predecessor_gone.wait()
            await turn()

        async def run() -> None:
            try:
                await connection.run(wait_for_turn)
            finally:
                self._connections.remove(connection)

        self._spawn(run)
        self._connections.add(connection)


async def _while_holding(work: Work[T], link: Link, connection: Connection) -> T:
    connection.usage.holders += 1
    try:
        return await work(link, connection)
    finally:
        connection.usage.holders -= 1
