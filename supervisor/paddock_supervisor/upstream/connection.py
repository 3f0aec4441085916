"""One connection to a server: a process or a remote session, from its handshake to its end.

Theory of operation. `run` is the connection's one lasting task, and walks it through the states of
`states.py`. It opens the transport, and keeps a session on it: a handshake, and another each time
that the server forgets the session. Requests need no task of the connection: `start` restates one
for the server's era and hands it to the router.

Every end goes through the router, whether the transport is lost, the handshake fails or the daemon
closes it. The router lets nothing more out, puts the connection into CLOSING, and fails the calls,
all in one step. The link is notified in that step too, so the server's status shows a failure as
soon as a call does. `run` then gives the transport a second to deliver cancellations, and stops it.

A call has no time limit, but a listing has. When that runs out, the server is probed. If it answers
nothing, though no call keeps it busy, the connection is closed.
"""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Final, Protocol, TypeVar

import trio

from paddock_protocol import eras, headers, rawjson
from paddock_protocol.conversions import legacy_meta, modern_meta
from paddock_protocol.eras import Era, McpClient, Peer
from paddock_protocol.errors import HEADER_MISMATCH, UNSUPPORTED_VERSION, Refusal, Unavailable
from paddock_protocol.jsonrpc import Reply
from paddock_protocol.rawjson import Members
from paddock_supervisor.base.tasks import Job
from paddock_supervisor.process import ServerProcess
from paddock_supervisor.transports.base import Rejected, SessionExpired
from paddock_supervisor.upstream.calls import Call, CallListener, Question
from paddock_supervisor.upstream.context import ServerContext
from paddock_supervisor.upstream.handshake import HandshakeOptions, perform_handshake
from paddock_supervisor.upstream.listing import Listing, Pages, ToolList, read_tools
from paddock_supervisor.upstream.roots import Roots
from paddock_supervisor.upstream.router import Router
from paddock_supervisor.upstream.states import CLOSED, Ending, State, StateMachine
from paddock_supervisor.upstream.usage import Unresponsive, Usage

T = TypeVar("T")

# A first `npx` or `uvx` start is a download, which would be lost with each kill.
_PROCESS_START_SECONDS: Final = 600.0
_SHUTDOWN_SECONDS: Final = 1.0
_PROBE_SECONDS: Final = 10.0

_log: Final = logging.getLogger("paddock")


class ConnectionListener(Protocol):
    """The callbacks of a connection, which `Link` implements."""

    async def prepare(self, connection: "Connection") -> None:
        """Restore the subscriptions and the log level, in a new session with the server."""

    def broadcast(self, method: str, params: Members) -> None:
        """Deliver a notification that belongs to no call."""

    def take_question(self, question: Question) -> bool:
        """Deliver a question that belongs to no call. Returns False if no session can take it."""

    def connection_ready(self, connection: "Connection") -> None:
        """Called before any request that has waited goes out."""

    def tools_listed(
        self, connection: "Connection", listing: Listing, client: McpClient
    ) -> None: ...

    def connection_closed(self, connection: "Connection") -> None: ...


class Connection:
    def __init__(
        self, server: ServerContext, handshake: HandshakeOptions, listener: ConnectionListener
    ) -> None:
        self._server = server
        self._traits = server.traits
        self._monitor = server.monitor
        self._handshake = handshake
        self._listener = listener
        self._transport = server.new_transport()
        self._router = Router(self._transport, server, self)
        self.tasks = self._router.tasks
        self.folder = server.folder
        self.roots = Roots(server, handshake, self)
        self.budget = self._transport.budget
        self._first_id_of_session = 0
        self._scope = trio.CancelScope()
        self._nursery: trio.Nursery | None = None
        self._probing = False
        self.states = StateMachine()
        self.usage = Usage(self._router)
        self.ending: Ending | None = None
        self._set_peer(None)
        self.ready_since: float | None = None
        self.tools = ToolList(self._list_tools, self._monitor.log)

    @property
    def state(self) -> State:
        return self.states.state

    @property
    def was_ready(self) -> bool:
        return self.ready_since is not None

    @property
    def process(self) -> ServerProcess | None:
        return self._transport.process

    @property
    def takes_at_once(self) -> bool:
        """Whether a request can go out now, and will not have to be sent again."""
        return self.states.is_ready and self._transport.takes_at_once

    @property
    def is_private(self) -> bool:
        return self._handshake.private

    async def run(self, turn: Job) -> None:
        """Wait for `turn` to return, then open the connection, and run until it is closed."""
        try:
            with self._monitor.secrets.connected(), self._scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._run_guarded, partial(self._open, turn))
                    await self.states.wait_for(CLOSED)
                    if self._nursery:
                        self._nursery.cancel_scope.cancel()
                        with trio.move_on_after(_SHUTDOWN_SECONDS):
                            await self._transport.shut_down()
                    self._scope.cancel()
                    self.states.enter(State.SILENT)
        finally:
            if not self.ending:
                self.close(Unavailable("the daemon is stopping"), graceful=False)
            if self.state is State.CLOSING:
                self.states.enter(State.SILENT)
            self.states.enter(State.GONE)

    def close(self, failure: Refusal, *, graceful: bool = True) -> None:
        """Fail the calls and send no more. Unless `graceful`, the server gets no cancellations."""
        self.ending = self.ending or Ending(failure, wanted=True)
        self._router.close(failure, cancel=graceful)
        if not graceful:
            self._scope.cancel()
            if self.process:
                self.process.kill()

    def recall(self) -> None:
        """Have the sessions' calls that the server has not read yet judged and sent again."""
        self._router.recall()

    def require_open(self) -> None:
        if self.ending:
            raise self.ending.failure.copy()

    async def wait_until_ready(self) -> None:
        timeout = self._server.connect_timeout
        deadline = partial(self._transport.start_deadline, trio.current_time(), timeout)
        while self.state not in (State.READY, *CLOSED) and trio.current_time() < deadline():
            with trio.move_on_at(deadline()):
                await self.states.wait_for((State.READY, *CLOSED))
        self.require_open()
        if self.state is not State.READY:
            failure = self._timeout_error("finish its handshake", timeout)
            self._monitor.note_failure(failure)
            raise failure

    async def wait_for_room(self) -> None:
        await self._transport.wait_for_room()

    def start(
        self,
        method: str,
        params: Members,
        client: McpClient = eras.SHARED_CLIENT,
        caller: CallListener | None = None,
        mirrored: headers.Mirrored | None = None,
    ) -> Call:
        """Send a request, restated for the server's era."""
        if (era := self.era) is None:
            self.require_open()
            raise SessionExpired("the session has expired")
        self.usage.note(method, caller is not None)
        restated: dict[str, object] = {**params}
        token = sent_headers = None
        if "_meta" in params or era == "modern":
            given = eras.meta_of(params)
            meta = self._modern_meta(given, client) if era == "modern" else legacy_meta(given)
            if token := given.get("progressToken"):
                token, meta["progressToken"] = token.copy(), self._router.next_id
            if meta:
                restated["_meta"] = meta
            else:
                del restated["_meta"]
        if self.mirrors_headers:
            mirror = headers.for_request(method, params, mirrored or {})
            sent_headers = {**self._router.headers, **mirror}
        return self._router.start(method, restated, caller, token, sent_headers)

    def notify(self, method: str, params: Members) -> None:
        """Pass on a harness's notification. A modern server takes none."""
        if self.era == "legacy":
            self._router.notify(method, params)

    async def request(self, method: str, **params: object) -> Reply:
        """Send a request of the daemon's own, and wait for its reply within the time limit."""
        members = {key: rawjson.raw(value) for key, value in params.items()}
        return await self.with_timeout(method, self.start(method, members).result)

    async def with_timeout(self, method: str, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work` within the connect timeout, and probe the server if that runs out."""
        timeout = self._server.connect_timeout
        with trio.move_on_after(timeout):
            return await work()
        failure = self._timeout_error(f"answer {method}", timeout)
        if self.state is State.READY:
            self._monitor.note_failure(failure)
            if not self._probing:
                self._probing = True
                self.spawn(self._probe)
        raise failure

    def is_out_of_step(self, reply: Reply) -> bool:
        """Whether an error refuses the protocol version. A header mismatch drops the tool list."""
        code = reply.error_code
        if code == HEADER_MISMATCH:
            self.tools.forget()
        return code == UNSUPPORTED_VERSION and self._traits.has_request_headers

    def expire(self, call: Call) -> None:
        """Repeat the handshake, unless that has happened since `call` went out."""
        if self.state is State.READY and call.id >= self._first_id_of_session:
            self._set_peer(None)
            self.states.enter(State.OPENING)

    def spawn(self, job: Job) -> None:
        """Run a task for as long as the connection is open."""
        if self._nursery and not self.ending:
            self._nursery.start_soon(job)

    def broadcast(self, method: str, params: Members) -> None:
        if method == eras.TOOLS_CHANGED:
            self.tools.forget()
        self._listener.broadcast(method, params)

    def answer_for_folder(self, question: Question) -> bool:
        return self.roots.is_own and self.roots.take(question)

    def take_question(self, question: Question) -> bool:
        return self.roots.take(question) or self._listener.take_question(question)

    def call_failed(self, call: Call, failure: Refusal) -> None:
        # A remote server that failed may have been restarted, with other tools or in another era.
        self.tools.forget()
        is_other_era = isinstance(failure, Rejected) and self.mirrors_headers
        if is_other_era or isinstance(failure, SessionExpired):
            self.expire(call)
        if self.state is State.READY and not call.is_subscription:
            self._monitor.note_failure(failure)

    def router_closed(self, failure: Refusal) -> None:
        self.ending = self.ending or Ending(failure, wanted=False)
        self.tools.forget()
        self.states.enter(State.CLOSING)
        self._listener.connection_closed(self)

    def _modern_meta(self, given: Members, client: McpClient) -> dict[str, object]:
        if declares := self.roots.is_declared:
            client = self.roots.with_capability(client)
        return modern_meta(given, client, roots=declares or self.offers_roots)

    async def _list_tools(self, params: Members, client: McpClient) -> Listing:
        start = partial(self.start, client=client)
        pages = Pages(start, "tools/list", params, self.era or "legacy")
        work = partial(read_tools, pages, self.budget, headers_matter=self.mirrors_headers)
        listing = await self.with_timeout("tools/list", work)
        if "cursor" not in params:
            self._listener.tools_listed(self, listing, client)
        return listing

    async def _probe(self) -> None:
        method = "ping" if self.era == "legacy" else "server/discover"
        seconds = min(self._server.connect_timeout, _PROBE_SECONDS)
        if await self.usage.answers_probe(partial(self.start, method, {}), seconds):
            self._probing = False
            return
        name = self._server.name
        message = f"server {name} has stopped answering, even {method}, and is replaced"
        self._router.close(self._transport.explain(Unresponsive(message)))

    async def _open(self, turn: Job) -> None:
        await turn()
        if self.ending:
            return
        self.states.enter(State.OPENING)
        async with trio.open_nursery() as transport_nursery:
            await transport_nursery.start(self._transport.run, self._router)
            # These tasks end first, while the transport still delivers its cancellations.
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self._router.run)
                await self._run_guarded(self._maintain_session)

    async def _maintain_session(self) -> None:
        timeout = self._server.connect_timeout
        if self._traits.runs_process:
            timeout = max(timeout, _PROCESS_START_SECONDS)
        while True:
            self._first_id_of_session = self._router.next_id
            self.tools.forget()
            with trio.move_on_after(timeout) as limit:
                await self._begin_session()
            if limit.cancelled_caught:
                raise self._timeout_error("finish its handshake", timeout)
            self.ready_since = trio.current_time()
            self.require_open()
            self.states.enter(State.READY)
            self._listener.connection_ready(self)
            await self.states.wait_for((State.OPENING,))

    async def _begin_session(self) -> None:
        self._set_peer(await perform_handshake(self._router, await self.roots.handshake()))
        self._router.announces_cancellation = not self.mirrors_headers
        if self.era == "legacy":
            self._router.notify("notifications/initialized")
            await self._transport.finish_handshake()
            await self.roots.settle()
        await self._listener.prepare(self)

    def _set_peer(self, peer: Peer | None) -> None:
        """`peer` and `era` are None while there is no session with the server."""
        self.peer = peer
        self.era: Era | None = peer and peer.era
        is_modern = self.era == "modern"
        self.mirrors_headers = is_modern and self._traits.has_request_headers
        # A modern request has its own roots, but a shared process is not trusted to drop them.
        shares_process = self._traits.runs_process and self._server.settings.isolation == "shared"
        self.offers_roots = self._handshake.private or (is_modern and not shares_process)

    async def _run_guarded(self, job: Job) -> None:
        """Run a job whose failure ends this connection and nothing else."""
        try:
            await job()
        except* Refusal as failures:
            self._router.close(_first_refusal(failures))
        except* Exception:
            _log.exception("a connection failed", extra={"server": self._server.name})
            self._router.close(Unavailable("the connection failed; the daemon's log has details"))

    def _timeout_error(self, what: str, seconds: float) -> Refusal:
        message = f"timed out: server {self._server.name} did not {what} in {seconds:g} s"
        return self._transport.explain(Unavailable(message))


def _first_refusal(error: BaseException) -> Refusal:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    assert isinstance(error, Refusal)
    # It goes to every call in flight, and those may have run: none must be sent again.
    return Unavailable(error.cause) if isinstance(error, SessionExpired) else error.copy()
