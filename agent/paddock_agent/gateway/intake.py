"""What both faces do with a harness's bytes: one message, or a batch of them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Final

from msgspec import Raw

from paddock_protocol import eras, jsonrpc
from paddock_protocol.errors import INVALID_REQUEST, LimitExceeded, RpcError
from paddock_protocol.jsonrpc import Malformed, Message, Reply, Request
from paddock_supervisor.base.buffers import Outbox, no_room
from paddock_supervisor.downstream.session import Session
from paddock_supervisor.pipeline.exchange import Channel, Exchange

_LARGEST_BATCH: Final = 1024


def read(data: bytes) -> Message | list[Raw]:
    """Raises `Malformed`."""
    data = jsonrpc.normalized(data)
    parts = jsonrpc.batch_items(data)
    return jsonrpc.parse(data) if parts is None else parts


class Submission:
    """The requests of one line or body. `on_done` is called once, when each has ended.

    That may be before this has been made, and is inside whatever ended the last: it must not block.
    """

    __slots__ = ("_batch", "_exchanges", "_on_done", "_open", "answers")

    def __init__(
        self,
        session: Session,
        given: Message | list[Raw],
        channel: Channel,
        on_done: Callable[["Submission"], None],
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._exchanges: list[Exchange] = []
        self._on_done = on_done
        self._batch = False
        self._open = 1
        self.answers: list[tuple[Raw, Reply]] = []
        if not isinstance(given, list):
            self._submit(session, given, channel, headers)
        elif problem := _objection(given, session.client.version):
            self._refuse(session, jsonrpc.NULL_ID, problem)
        else:
            self._batch = True
            for part in given:
                try:
                    self._submit(session, jsonrpc.parse(part), channel, headers)
                except Malformed as error:
                    self._refuse(session, error.id, error)
        self._close_one()

    @property
    def needs_answer(self) -> bool:
        return bool(self._exchanges or self.answers)

    def cancel(self) -> None:
        for exchange in self._exchanges:
            exchange.cancel()

    def post(self, outbox: Outbox) -> None:
        """Queue the answers; or refusals in their place, if there is no room for them."""
        if self.answers and not outbox.offer(self._encoded()):
            refusal = Reply.failure(no_room("the server's reply"))
            self.answers = [(request_id, refusal) for request_id, _ in self.answers]
            outbox.insist(self._encoded())

    def _encoded(self) -> bytes:
        if not self._batch:
            return jsonrpc.encode_response(*self.answers[0])
        return b"[%b]" % b",".join(jsonrpc.encode_response(*answer) for answer in self.answers)

    def _submit(
        self,
        session: Session,
        message: Message,
        channel: Channel,
        headers: Mapping[str, str] | None,
    ) -> None:
        if isinstance(message, Request):
            self._open += 1
            deliver = partial(self._take_answer, message.id)
            self._exchanges.append(session.submit(message, channel, headers, deliver))
        else:
            session.accept(message)

    def _refuse(self, session: Session, request_id: Raw, error: RpcError) -> None:
        session.turn_away(None, error)
        self.answers.append((request_id, Reply.failure(error)))

    def _take_answer(self, request_id: Raw, reply: Reply | None) -> None:
        if reply is not None:
            self.answers.append((request_id, reply))
        self._close_one()

    def _close_one(self) -> None:
        self._open -= 1
        if not self._open:
            self._on_done(self)


def _objection(batch: list[Raw], version: str) -> RpcError | None:
    if version not in eras.BATCHING_VERSIONS:
        return RpcError(INVALID_REQUEST, f"protocol revision {version} has no batches")
    if len(batch) > _LARGEST_BATCH:
        return LimitExceeded(f"a batch may hold {_LARGEST_BATCH} messages")
    return None if batch else RpcError(INVALID_REQUEST, "the batch is empty")
