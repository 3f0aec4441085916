"""One request of a harness, from its arrival to its answer.

Theory of operation. An exchange has no task of its own. It moves by steps, each of which is run by
whatever made it possible: the face that read the request, the end of a wait (see `waiting.py`), or
the task that reads the server's output. Between steps it costs nothing.

Every end is a call of `finish`: a reply, an exception in a step, a cancellation, a fence. The first
one counts, and takes effect at once, whatever the exchange was waiting for. `finish` never raises,
so the failure of one request goes no further than its own answer.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Final, Protocol, TypeAlias

from msgspec import Raw, Struct, field

from paddock_protocol import eras, jsonrpc, rawjson
from paddock_protocol.callers import Caller
from paddock_protocol.eras import McpClient
from paddock_protocol.errors import INTERNAL_ERROR, LimitExceeded, RpcError
from paddock_protocol.jsonrpc import Reply, Request
from paddock_protocol.rawjson import Members
from paddock_supervisor.base.tasks import do_nothing
from paddock_supervisor.pipeline.call_record import CallRecord
from paddock_supervisor.pipeline.waiting import SendQueue, Wait
from paddock_supervisor.upstream.calls import Recipient
from paddock_supervisor.upstream.projects import Project

Step: TypeAlias = Callable[["Exchange"], Wait | None]
# Takes a request's id and its answer, which is None if the request was cancelled.
Deliver: TypeAlias = Callable[[Raw, Reply | None], None]

INTERNAL_FAILURE: Final = Reply.failure(
    RpcError(INTERNAL_ERROR, "the daemon's log has the details")
)

_PROGRESS_STEP: Final = 2**-30
_LONGEST_NUMBER: Final = 32


class Channel(Protocol):
    """Carries messages to the harness. Both methods return False if there is no room."""

    def offer(self, data: bytes) -> bool: ...

    def offer_expendable(self, data: bytes) -> bool: ...


class CallingSession(Recipient, Protocol):
    """The session, as the pipeline sees it."""

    @property
    def caller(self) -> Caller: ...

    @property
    def project(self) -> Project | None:
        """Where its process works, if that follows the session's project."""

    @property
    def wants_text(self) -> bool:
        """Whether its harness ignores `structuredContent`."""


class Filters(Protocol):
    """The `Chain`, as an exchange sees it."""

    def admit(self, exchange: "Exchange", serve: Step) -> None:
        """Within a step: run the filters' `admit`, and then `serve` if they all let it pass."""

    def rewrite_message(self, exchange: "Exchange", method: str, params: Members) -> Members: ...

    def conclude(self, exchange: "Exchange", ending: Reply | Exception | None) -> Reply | None: ...

    def log_if_unexpected(self, error: Exception) -> None: ...


class Progress(Struct, gc=False):
    """Keeps the progress of a call rising, as MCP requires, where the daemon would make it fall.

    `may_restart` is set when the daemon reports progress of its own, or makes the server count from
    the beginning again. Until then, a server's numbers are passed on even if they fall.
    """

    may_restart: bool = False
    _last: float = -math.inf

    def keep_rising(self, params: Members) -> Members:
        is_short = len(params.get("progress", b"")) <= _LONGEST_NUMBER
        progress = rawjson.get(params, "progress") if is_short else None
        if not isinstance(progress, int | float):
            return params
        if progress > self._last or not self.may_restart:
            self._last = progress
            return params
        self._last = max(self._last + _PROGRESS_STEP, math.nextafter(self._last, math.inf))
        return {**params, "progress": rawjson.raw(self._last)}


class Exchange(Struct, eq=False):
    """`headers` are those of a modern HTTP request, with their names in lower case.

    At the end, `on_abort` is called unless the harness gets the server's reply, and `on_finish` is
    called in any case. Then the answer is delivered. `own_answer` is true if it is the daemon's
    and not the server's.

    A check of the file limit's paths that began after `current_as_of` need not be repeated for this
    request, so requests that arrive together share one. It is the time of arrival, and after any
    wait it is infinite, which forces a new check.
    """

    request: Request
    session: CallingSession
    client: McpClient
    channel: Channel
    headers: Mapping[str, str] | None
    chain: Filters
    queue: SendQueue
    record: CallRecord
    _deliver: Deliver | None
    current_as_of: float = math.inf
    number: int = field(default_factory=itertools.count().__next__)
    progress: Progress = field(default_factory=Progress)
    waits_for: Wait | None = None
    finished: bool = False
    own_answer: bool = False
    on_abort: Callable[[], None] = do_nothing
    on_finish: Callable[[], None] = do_nothing
    _next_step: Step | None = None

    @property
    def tool(self) -> str | None:
        """The name of the tool, once `admit` has begun. None for any request but a tool call."""
        return self.record.tool

    @property
    def progress_token(self) -> Raw | None:
        token = eras.meta_of(self.request.params).get("progressToken")
        return token and token.copy()

    def step(self, step: Step) -> None:
        """Run a step, and again after each `Wait` that it returns. An exception is the answer."""
        if not self.finished:
            try:
                if wait := step(self):
                    self.step_after(wait, step)
            except Exception as error:
                self.finish(error)

    def step_after(self, wait: Wait, step: Step) -> None:
        """Run `step` when `wait` is over. This replaces any wait that is under way."""
        if not self.finished:
            if self.waits_for:
                self.waits_for.remove(self)
            self.waits_for, self._next_step, self.current_as_of = wait, step, math.inf
            self.queue.begin_wait(self, wait)

    def resume(self, error: Exception | None = None) -> None:
        step, self.waits_for, self._next_step = self._next_step, None, None
        if error:
            self.finish(error)
        elif step:
            self.step(step)

    def cancel(self) -> None:
        self.finish(None)

    def finish(self, ending: Reply | Exception | None) -> None:
        if (deliver := self._deliver) is None:
            if isinstance(ending, Exception):
                self.chain.log_if_unexpected(ending)
            return
        self.finished = True
        # Each callback refers to this exchange, and such a cycle would keep the payload in memory.
        if self.waits_for:
            self.waits_for.remove(self)
            self.waits_for = self._next_step = None
        abort, release = self.on_abort, self.on_finish
        self.on_abort = self.on_finish = do_nothing
        self.record.exchange = self._deliver = None
        if not isinstance(ending, Reply):
            # First, because it may show that the request has never reached the server.
            self._run_safely(abort)
            abort = do_nothing
        reply: Reply | None = INTERNAL_FAILURE
        try:
            release()
            self.queue.leave(self)
            reply = self.chain.conclude(self, ending)
            if self.own_answer:
                abort()
        except Exception as error:
            self.chain.log_if_unexpected(error)
        try:
            deliver(self.request.id, reply)
        except Exception as error:
            self.chain.log_if_unexpected(error)

    def rewrite_message(self, method: str, params: Members) -> Members:
        return self.chain.rewrite_message(self, method, params)

    def notify(self, method: str, params: Members) -> None:
        """Take a notification of the server through the filters, and on to the harness."""
        self.step(lambda _: self.send_notification(method, self.rewrite_message(method, params)))

    def send_notification(self, method: str, params: Members) -> None:
        """Send a notification that has passed the filters."""
        if self.finished:
            return
        if method == eras.PROGRESS:
            params = self.progress.keep_rising(params)
        elif eras.META_SUBSCRIPTION in (meta := eras.meta_of(params)):
            # The server names a stream by the daemon's id for the request, and not the harness's.
            meta[eras.META_SUBSCRIPTION] = self.request.id
            params = {**params, "_meta": rawjson.raw(meta)}
        if self.request.method != eras.EVENT_STREAM:
            notify_harness(self.channel, self.client, method, params)
        elif not self.channel.offer(jsonrpc.encode_notification(method, params)):
            # A dropped event would go unnoticed. After an error, the harness resumes at its cursor.
            raise LimitExceeded("the harness does not read its stream of events")

    def _run_safely(self, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            self.chain.log_if_unexpected(error)


def notify_harness(channel: Channel, client: McpClient, method: str, params: Members) -> None:
    """Send a notification, unless it is a log message below the harness's level."""
    if method == eras.LOG_MESSAGE and not client.wants_log(params):
        return
    if params.get("_meta") == rawjson.EMPTY_OBJECT:
        params = {key: value for key, value in params.items() if key != "_meta"}
    channel.offer_expendable(jsonrpc.encode_notification(method, params))
