"""`mcp.sock`: one line of greeting each way, and then MCP lines."""

import socket
from functools import partial
from typing import Final

import msgspec
import trio

from paddock_agent.gateway.connections import Slot, credentials_of, parent_of
from paddock_agent.gateway.intake import Batch, post, read
from paddock_agent.runtime import HELLO_VERSION
from paddock_protocol import jsonrpc
from paddock_protocol.destinations import destination_of
from paddock_protocol.errors import INVALID_REQUEST, Refusal, RpcError
from paddock_protocol.hello import Hello, ListedServer, ServerDestination, Welcome
from paddock_protocol.jsonrpc import Malformed, Reply, Request
from paddock_supervisor.base.buffers import Outbox
from paddock_supervisor.base.descriptors import DescriptorStream
from paddock_supervisor.base.lines import read_lines
from paddock_supervisor.downstream.session import Session, SessionOptions
from paddock_supervisor.environment.environment import Environment

_GREETING_BYTES: Final = 65_536
_DRAIN_SECONDS: Final = 5


async def serve_socket(environment: Environment, stream: trio.SocketStream, slot: Slot) -> None:
    budget = environment.budget
    outbox, lines = Outbox(budget, slot.close), DescriptorStream(stream.socket)

    async with trio.open_nursery() as nursery:

        async def write() -> None:
            await outbox.write_lines(lines)
            nursery.cancel_scope.cancel()

        peer = _Peer(environment, lines, outbox, slot, *credentials_of(stream))
        nursery.start_soon(write)
        # The bridge can then send no more, and what it has sent is still read and answered.
        slot.on_stop = lambda: stream.socket.shutdown(socket.SHUT_RD)
        try:
            with peer.reading:
                await read_lines(lines, budget, peer, outbox.wait_for_refusals)
        finally:
            peer.close()
        nursery.cancel_scope.relative_deadline = _DRAIN_SECONDS
        await outbox.wait_until_empty()
        nursery.cancel_scope.cancel()


class _Peer:
    """Handles the lines of one connection: first its greeting, then its session's messages."""

    def __init__(
        self,
        environment: Environment,
        stream: DescriptorStream,
        outbox: Outbox,
        slot: Slot,
        uid: int,
        pid: int | None,
    ) -> None:
        self._stream = stream
        self._slot = slot
        self._uid = uid
        self._pid = pid
        self._environment = environment
        self._outbox = outbox
        self._post = partial(post, outbox)
        self._session: Session | None = None
        self._refused_head: bytes | None = None
        self._has_stopped = False
        self.reading = trio.CancelScope()

    def receive(self, data: bytes) -> None:
        if self._has_stopped or not data or data.isspace():
            return
        if self._session is None:
            self._greet(data)
            return
        try:
            given = read(data)
        except Malformed as error:
            self._refuse(error.id, error)
            return
        if isinstance(given, Request):
            is_listen = given.method == "subscriptions/listen"
            deliver = self._post_unless_stopping if is_listen else self._post
            self._session.submit(given, self._outbox, None, deliver, self._stream.received_at)
        elif isinstance(given, list):
            Batch(self._session, given, self._outbox, lambda batch: batch.post(self._outbox))
        else:
            self._session.accept(given)

    def receive_dropped(self, head: bytes, tail: bytes, failure: Refusal) -> None:
        request_id = jsonrpc.salvage_id(head, tail)
        answered, self._refused_head = head == self._refused_head, None
        if not answered and (tail or request_id is not jsonrpc.NULL_ID):
            self._refuse(request_id, failure)
            self._refused_head = None if tail else head

    def close(self) -> None:
        if self._session:
            self._session.close()

    def _stop_reading(self) -> None:
        self._has_stopped = True
        self.reading.cancel()

    def _post_unless_stopping(self, request_id: msgspec.Raw, reply: Reply | None) -> None:
        """A bridge renews a subscription with the next daemon, provided it is still unanswered."""
        if not self._slot.limiter.stopping:
            self._post(request_id, reply)

    def _refuse(self, request_id: msgspec.Raw, error: RpcError) -> None:
        if self._session:
            self._session.record_refusal(None, error)
        if not (self._session and self._session.questions.fail(request_id, error)):
            self._outbox.queue_refusal(jsonrpc.encode_error(request_id, error))

    def _greet(self, line: bytes) -> None:
        try:
            if len(line) > _GREETING_BYTES:
                raise msgspec.DecodeError(f"it is longer than {_GREETING_BYTES} bytes")
            welcome = self._welcome(msgspec.json.decode(line, type=Hello))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            welcome = Welcome(error=RpcError(INVALID_REQUEST, f"bad greeting: {error}").as_json())
        except RpcError as error:
            welcome = Welcome(error=error.as_json())
        self._outbox.queue_refusal(msgspec.json.encode(welcome))
        if self._session:
            self._slot.mark_busy()
        else:
            self._stop_reading()

    def _welcome(self, hello: Hello) -> Welcome:
        if hello.version != HELLO_VERSION:
            raise RpcError(
                INVALID_REQUEST, f"this daemon takes greetings of version {HELLO_VERSION}"
            )
        if hello.server is None and hello.destinations:
            return Welcome(
                destinations=[
                    ServerDestination(
                        record.spec.name,
                        record.spec.enabled,
                        destination_of(record.spec),
                        held=(*record.credential_names().stored, *(record.settings.env or ())),
                        missing=tuple(record.missing.flat()),
                        logged_in=record.oauth.grant is not None,
                        project=record.settings.project or None,
                        lost_at_reboot=self._environment.lost_at_reboot(record),
                    )
                    for record in self._environment.registry.records()
                ]
            )
        if hello.server is None:
            enabled = (r for r in self._environment.registry.records() if r.spec.enabled)
            return Welcome(servers=[ListedServer(r.id, r.spec.name, r.revision) for r in enabled])
        options = SessionOptions(
            hello.revision,
            hello.follow,
            hello.text,
            uid=self._uid,
            pid=self._pid,
            parent_pid=parent_of(self._pid),
            cwd=hello.cwd,
            inode=hello.inode,
        )
        try:
            self._session = self._environment.sessions.open(hello.server, options)
        except RpcError as error:
            # The bridge will refuse its requests by itself, so the trail sees only this one event.
            self._environment.sessions.record_refusal(hello.server, None, error)
            raise
        self._session.open_outlet(self._outbox)
        self._session.on_close.append(self._stop_reading)
        record = self._session.revision.record
        return Welcome(record.id, record.spec.name, record.revision)
