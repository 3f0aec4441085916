"""A link to a server: one connection after another, each started when it is needed.

Theory of operation. A link outlives its connections, and so holds what the harnesses asked of the
server: their subscriptions and their log level. Those are restored in each new session with the
server, before a request goes out. When a connection ends, the next request starts another, once
the last one's processes are gone and the backoff after a failure has passed.

A connection that is replaced, as for new credentials, leaves the link at once, and a `Drain` lets
it finish its work. A process that nobody needs is stopped, and the link is then asleep: its
`ListingCache` answers what it can.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Final

import trio

from paddock_protocol import eras, rawjson
from paddock_protocol.eras import McpClient
from paddock_protocol.errors import Refusal, Unavailable
from paddock_protocol.jsonrpc import DONE, Reply
from paddock_protocol.rawjson import Members
from paddock_supervisor.base.tasks import Job, StartSoon
from paddock_supervisor.state.listing_store import ProgramVersion
from paddock_supervisor.upstream.backoff import Backoff
from paddock_supervisor.upstream.cache import ListingCache
from paddock_supervisor.upstream.calls import Question, Recipient
from paddock_supervisor.upstream.connection import Connection
from paddock_supervisor.upstream.context import ServerContext
from paddock_supervisor.upstream.drain import Drain
from paddock_supervisor.upstream.handshake import EraRefused, HandshakeOptions
from paddock_supervisor.upstream.listing import Listing
from paddock_supervisor.upstream.states import CLOSED, State, StateMachine
from paddock_supervisor.upstream.subscriptions import (
    LogLevel,
    Member,
    Subscriptions,
    UpdateListener,
)
from paddock_supervisor.upstream.tasks import Task
from paddock_supervisor.upstream.usage import LISTINGS_ONLY_SECONDS, Unresponsive

_SLOW_START_SECONDS: Final = 5.0
_LONGEST_BACKGROUND_PAUSE_SECONDS: Final = 60.0


class Superseded(Unavailable):
    """A connection was replaced while it was waited for. Another has taken its place."""


class Link:
    """`launch` runs a connection after the given wait. Both it and `spawn` raise after a fence.

    `ask_owner` takes the questions that come outside any call, if the link is one session's own.
    """

    def __init__(
        self,
        server: ServerContext,
        handshake: HandshakeOptions,
        launch: Callable[[Connection, Job], None],
        spawn: StartSoon,
    ) -> None:
        self._server = server
        self._monitor = server.monitor
        self._launch = launch
        self._spawn = spawn
        self._connection: Connection | None = None
        self.drains: list[Drain] = []
        self._predecessors: tuple[StateMachine, ...] = ()
        self._next_is_restart = False
        self._backoff = Backoff()
        self._started_at = 0.0
        self._program: ProgramVersion | None = None
        self._was_used = False
        self._closed = False
        self._early_questions: list[Question] = []
        self.handshake = handshake
        self.ask_owner: Callable[[Question], None] | None = None
        self.members: set[Member] = set()
        self.log_level = LogLevel(self.members)
        self.subscriptions = Subscriptions()
        self.cache = ListingCache(server, handshake, partial(self._notify_sessions, params={}))

    @property
    def is_asleep(self) -> bool:
        return self._connection is None

    @property
    def is_ready(self) -> bool:
        return self._connection is not None and self._connection.state is State.READY

    @property
    def is_slow_start(self) -> bool:
        """Whether its process was started a while ago, and has not served a request yet."""
        if self._was_used or not self._connection or not self._server.traits.runs_process:
            return False
        long = min(self._server.connect_timeout, _SLOW_START_SECONDS)
        return trio.current_time() >= self._started_at + long

    async def connect(self) -> Connection:
        if path := self._replaced_path():
            self._monitor.log.note(f"restarts, because {path} has been created or replaced")
            self.replace(Unavailable(f"the server was restarted, because {path} was replaced"))
        if self._connection is None:
            self._backoff.fail_fast()
        connection = self._connection or self._start()
        if connection.state is not State.READY:
            # The time that the last process needs to finish its work is not that of a slow start.
            if self.drains and self._server.traits.runs_process:
                await self.drains[-1].connection.states.wait_for(CLOSED)
            await connection.wait_until_ready()
            if connection is not self._connection:
                raise Superseded("the connection has been replaced")
        self._was_used = True
        while self._early_questions and self.ask_owner:
            self.ask_owner(self._early_questions.pop(0))
        return connection

    def connect_at_once(self, as_of: float) -> Connection | None:
        """The connection, if a request can go out now. The first request must use `connect`.

        `as_of` is passed on to `BoundPaths.find_replaced`.
        """
        connection = self._connection
        is_open = self._was_used and connection and connection.takes_at_once
        return connection if is_open and not self._replaced_path(as_of) else None

    def _replaced_path(self, as_of: float = math.inf) -> str | None:
        """A path for which the process's file limit no longer does what it should."""
        process = self._connection and self._connection.process
        paths = process and process.bound_paths
        return paths.find_replaced(as_of) if paths else None

    def close(self, failure: Refusal) -> None:
        """Close all of its connections, and start no other."""
        self._closed = True
        self.stop_drains(failure)
        if self._connection:
            self._connection.close(failure)

    def stop_drains(self, cause: Refusal, *, graceful: bool = True) -> None:
        while self.drains:
            self.drains.pop().stop(cause, graceful=graceful)

    def drain_of(self, session: Recipient, task_id: str | None) -> tuple[Drain, Task] | None:
        """Find a task of a replaced connection, unless the current one has reused its id."""
        newer = self._connection.tasks.find(task_id) if self._connection else None
        if newer and newer.is_open_to(session):
            return None
        found = ((drain, drain.task_of(session, task_id)) for drain in reversed(self.drains))
        return next(((drain, task) for drain, task in found if task), None)

    def replace(self, cause: Refusal) -> None:
        """Give later requests to a new connection. Calls that outlast their time get `cause`."""
        self._backoff.reset()
        if (old := self._connection) is None:
            if self.subscriptions:
                self._start_in_background()
            return
        self._detach(old)
        if old.state is State.READY and (old.usage.has_requests() or old.tasks.unfetched):
            drain = Drain(old, cause, is_process=self._server.traits.runs_process)
            self.drains.append(drain)
            self._spawn(partial(self._run_drain, drain))
        else:
            old.close(cause if old.usage.is_busy() else Superseded(cause.cause))
        self._start_in_background()

    async def keep_running(self) -> None:
        """Keep a process running whenever the server is available, until cancelled."""
        while True:
            if self._connection is None:
                self._start_in_background()
            if connection := self._connection:
                await connection.states.wait_for(CLOSED)
                # With nobody waiting, a server that cannot start is not worth a try every 5 s.
                await trio.sleep(self._backoff.background_pause(_LONGEST_BACKGROUND_PAUSE_SECONDS))
            else:
                await trio.sleep(1)

    def reset_backoff(self) -> None:
        """Let the next start come at once, because an operator asks for it."""
        self._backoff.skip()

    def notify(self, method: str, params: Members) -> None:
        """Pass on a harness's notification, which is no reason to start the server."""
        if self._connection:
            self._connection.notify(method, params)

    async def unsubscribe(self, uri: str, subscriber: UpdateListener) -> Reply:
        if (call := self.subscriptions.remove(uri, subscriber)) and self._connection:
            return await self._connection.with_timeout("resources/unsubscribe", call.result)
        return DONE

    async def prepare(self, connection: Connection) -> None:
        with suppress(Refusal):
            await self.log_level.restore(connection)
        await self.subscriptions.restore(connection)
        self._monitor.clear_failure()

    def connection_ready(self, connection: Connection) -> None:
        if self._program:
            # A disabled server runs only for a check, and is never answered for.
            if not self._server.why_unavailable():
                self.cache.process_ready(connection, self._program)
            connection.spawn(partial(self._stop_when_idle, connection))

    def tools_listed(self, connection: Connection, listing: Listing, client: McpClient) -> None:
        if connection is self._connection:
            self.cache.note_tools(listing, client)

    def broadcast(self, method: str, params: Members) -> None:
        self.cache.note_notification(method)
        self._notify_sessions(method, params)

    def _notify_sessions(self, method: str, params: Members) -> None:
        subscribers: set[UpdateListener] = set(self.members)
        if method == eras.RESOURCE_UPDATED:
            subscribers = self.subscriptions.subscribers_of(rawjson.get_text(params, "uri") or "")
        screened = self._server.screen(method, params) if subscribers else None
        if screened is None:
            return
        for subscriber in subscribers:
            subscriber.notify(method, screened)

    def take_question(self, question: Question) -> bool:
        if self.ask_owner and self._was_used:
            self.ask_owner(question)
        elif self.handshake.private:
            self._early_questions.append(question)
        return self.handshake.private

    def connection_closed(self, connection: Connection) -> None:
        assert connection.ending is not None
        self._early_questions.clear()
        if connection is not self._connection:
            return
        failure, wanted = connection.ending
        self._detach(connection)
        is_process = self._server.traits.runs_process
        if wanted:
            self._backoff.reset()
        elif is_process:
            if not connection.was_ready:
                self._server.listing_store.forget()
            failure = self._backoff.note(failure, connection.ready_since)
            self._monitor.note_failure(failure)
            self._monitor.report("server.failed", failure.cause, remedy=failure.remedy)
        elif not isinstance(failure, EraRefused):
            self._monitor.note_failure(failure)
        # A subscriber makes no request that would bring the server back.
        is_awaited = self.subscriptions and (wanted or (is_process and connection.was_ready))
        if is_awaited or (is_process and isinstance(failure, Unresponsive)):
            self._start_in_background()

    def _start(self) -> Connection:
        connection = Connection(self._server, self.handshake, self)
        predecessors = self._predecessors

        async def turn() -> None:
            for predecessor in predecessors:
                await predecessor.wait_until_gone()
            await self._backoff.wait()
            if self._server.traits.runs_process:
                version = await self._server.listing_store.check_program(self._server.folder)
                if connection is self._connection:
                    self._program = version

        self._launch(connection, turn)
        self._monitor.metrics.restarts += self._next_is_restart
        self._connection, self._started_at = connection, trio.current_time()
        return connection

    async def _run_drain(self, drain: Drain) -> None:
        await drain.run()
        if drain in self.drains:
            self.drains.remove(drain)

    async def _stop_when_idle(self, connection: Connection) -> None:
        def allowed() -> float:
            if self.handshake.private and not self._was_used:
                return LISTINGS_ONLY_SECONDS
            return connection.usage.idle_seconds(self._server.settings)

        def has_listeners() -> bool:
            has_sessions = self.members or self.ask_owner
            return bool(self.subscriptions or (has_sessions and self.cache.needs_process))

        if await connection.usage.wait_until_idle(allowed, has_listeners):
            self._monitor.log.note(f"stopped after {allowed():g} s without a request")
            connection.close(Unavailable("the server was stopped while it was idle"))
            self._next_is_restart = False

    def _start_in_background(self) -> None:
        if not self._closed and not self._server.why_unavailable():
            with suppress(Refusal):
                self._start()

    def _detach(self, connection: Connection) -> None:
        self._connection = self._program = None
        self.cache.process_gone(has_listeners=bool(self.members))
        is_process = self._server.traits.runs_process
        self._next_is_restart |= is_process or connection.was_ready
        # Two processes of one server would compete for its ports and files.
        if is_process or (connection.was_ready and connection.ending):
            living = (each for each in self._predecessors if each.state is not State.GONE)
            self._predecessors = (*living, connection.states)
