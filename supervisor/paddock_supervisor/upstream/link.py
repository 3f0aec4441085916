"""A lasting way to a server: one connection after another, each started at need.

Theory of operation. A link outlives its connections, and so holds what the harnesses asked of the
server: who listens, at which log level, and to which resources. Each fresh session with the server
is brought up to that before a request goes out. When a connection ends, the next request starts
another, once the last one's processes are gone and the pause after a failure has passed.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Final, Protocol

import trio

from paddock_protocol import eras, rawjson
from paddock_protocol.errors import Refusal
from paddock_protocol.jsonrpc import DONE, Reply
from paddock_protocol.rawjson import Members
from paddock_supervisor.base.tasks import Job
from paddock_supervisor.upstream.calls import Question
from paddock_supervisor.upstream.connection import Connection
from paddock_supervisor.upstream.destination import Destination, Greeting
from paddock_supervisor.upstream.handshake import EraRefused
from paddock_supervisor.upstream.states import State, StateMachine
from paddock_supervisor.upstream.subscriptions import Listener, Subscriptions

_BACKOFF_SECONDS: Final = (0.0, 0.1, 0.25, 0.5, 1.0, 2.0, 5.0)
_WORTH_WAITING_SECONDS: Final = 1.0
_HEALTHY_SECONDS: Final = 10.0


class Member(Listener, Protocol):
    """A listener that has joined a link."""

    @property
    def log_level(self) -> str | None:
        """The level that it needs of a legacy server; None if it takes no log messages."""


class Link:
    """`launch` runs a connection when a job has returned, and raises if the revision is fenced."""

    def __init__(
        self,
        destination: Destination,
        greeting: Greeting,
        launch: Callable[[Connection, Job], None],
        ask_owner: Callable[[Question], None] | None = None,
    ) -> None:
        self._destination = destination
        self._monitor = destination.monitor
        self._greeting = greeting
        self._launch = launch
        self._ask_owner = ask_owner
        self._connection: Connection | None = None
        self._previous: StateMachine | None = None
        self._failures = 0
        self._not_before = 0.0
        self._start_failure: Refusal | None = None
        self._asked_log_level: str | None = None
        self._log_level_in_force: str | None = None
        self.members: set[Member] = set()
        self.subscriptions = Subscriptions()

    async def connect(self) -> Connection:
        if self._connection is None:
            wait = self._not_before - trio.current_time()
            if self._start_failure and wait > _WORTH_WAITING_SECONDS:
                raise self._start_failure.anew()
        connection = self._connection or self._start()
        if connection.state is not State.READY:
            await connection.wait_until_ready()
        return connection

    def connect_at_once(self) -> Connection | None:
        connection = self._connection
        return connection if connection and connection.takes_at_once else None

    def close(self, failure: Refusal) -> None:
        if self._connection:
            self._connection.close(failure)

    def reset_backoff(self) -> None:
        """Let the next start come at once, because an operator asks for it."""
        self._not_before = 0.0

    def notify(self, method: str, params: Members) -> None:
        """Pass on a harness's notification, which is no reason to start the server."""
        if self._connection:
            self._connection.notify(method, params)

    async def unsubscribe(self, uri: str, listener: Listener) -> Reply:
        if (call := self.subscriptions.remove(uri, listener)) and self._connection:
            return await self._connection.with_timeout("resources/unsubscribe", call.result)
        return DONE

    async def set_log_level(self, connection: Connection, level: str | None) -> None:
        """Have a legacy server send what the most curious member wants, and `level` too."""
        self._asked_log_level = level or self._asked_log_level
        peer = connection.peer
        if not self._asked_log_level or not peer or peer.era != "legacy":
            return
        wanted = [level, *(member.log_level for member in self.members)]
        # A modern request in flight may be counting on the level that it had put in force.
        if connection.callers():
            wanted.append(self._log_level_in_force)
        lowest = min(filter(None, wanted), key=eras.LOG_LEVELS.index, default=self._asked_log_level)
        if lowest != self._log_level_in_force and "logging" in peer.capabilities:
            self._log_level_in_force = lowest
            await connection.request("logging/setLevel", level=lowest)

    async def prepare(self, connection: Connection) -> None:
        self._log_level_in_force = None
        with suppress(Refusal):
            await self.set_log_level(connection, None)
        await self.subscriptions.restore(connection)
        self._monitor.clear_failure()

    def broadcast(self, method: str, params: Members) -> None:
        listeners: set[Listener] = set(self.members)
        if method == eras.RESOURCE_UPDATED:
            listeners = self.subscriptions.listeners_of(rawjson.get_text(params, "uri") or "")
        # A modern harness is no member: it gets log messages only as part of a request.
        is_log = method == eras.LOG_MESSAGE
        callers = self._connection.callers() if is_log and self._connection else []
        screened = self._destination.screen(method, params) if listeners or callers else None
        if screened is None:
            return
        for caller in {caller.session: caller for caller in callers}.values():
            caller.hear_log(screened)
        for listener in listeners:
            listener.hear(method, screened)

    def take_question(self, question: Question) -> bool:
        if self._ask_owner:
            self._ask_owner(question)
        return self._ask_owner is not None

    def connection_closed(self, connection: Connection) -> None:
        crashed = self._retire(connection)
        # A subscriber makes no request that would bring the server back.
        if crashed and self.subscriptions and not self._destination.obstacle():
            with suppress(Refusal):
                self._start()

    def _start(self) -> Connection:
        connection = Connection(self._destination, self._greeting, self)
        previous = self._previous

        async def turn() -> None:
            if previous:
                await previous.wait_until_gone()
            await trio.sleep_until(self._not_before)

        self._launch(connection, turn)
        self._monitor.metrics.restarts += previous is not None
        self._connection = connection
        return connection

    def _retire(self, connection: Connection) -> bool:
        """Let go of a closed connection. True if it was a process that had worked, and crashed."""
        assert connection.ending is not None
        failure, wanted = connection.ending
        self._connection = None
        is_process = self._destination.traits.runs_process
        was_ready = connection.ready_since is not None
        if is_process or was_ready:
            self._previous = connection.states
        if wanted:
            self._failures, self._not_before, self._start_failure = 0, 0.0, None
        elif is_process:
            self._back_off(connection.ready_since, failure)
        elif not isinstance(failure, EraRefused):
            self._monitor.note_failure(failure)
        return is_process and was_ready and not wanted

    def _back_off(self, ready_since: float | None, failure: Refusal) -> None:
        now = trio.current_time()
        if ready_since is not None and now - ready_since > _HEALTHY_SECONDS:
            self._failures = 0
        self._not_before = now + _BACKOFF_SECONDS[min(self._failures, len(_BACKOFF_SECONDS) - 1)]
        self._failures += 1
        if self._failures > 2:
            failure = type(failure)(f"crash loop ({self._failures} in a row): {failure.message}")
        self._start_failure = failure if ready_since is None else None
        self._monitor.note_failure(failure)
        self._monitor.report("server.failed", failure.message)
