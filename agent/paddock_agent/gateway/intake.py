"""Reads a harness's message or batch of messages, and queues the answers."""

from collections.abc import Callable

from msgspec import Raw

from paddock_protocol import eras, jsonrpc, limits
from paddock_protocol.errors import INVALID_REQUEST, RpcError
from paddock_protocol.jsonrpc import Malformed, Message, Reply, Request
from paddock_supervisor.base.budget import Share, no_room, too_large
from paddock_supervisor.base.buffers import Outbox
from paddock_supervisor.downstream.session import Session
from paddock_supervisor.pipeline.exchange import Channel, Exchange


def read(data: bytes) -> Message | list[Raw]:
    """Parse a message, or split a batch into its items. Raises `Malformed`."""
    data = jsonrpc.normalized(data)
    parts = jsonrpc.batch_items(data)
    # Without the copies, the whole batch would stay in memory until its last request had ended.
    return jsonrpc.parse(data) if parts is None else [part.copy() for part in parts]


def post(outbox: Outbox, request_id: Raw, reply: Reply | None) -> None:
    """Queue a request's answer, or a refusal in its place if there is no room for it."""
    if reply is not None and not outbox.offer(jsonrpc.encode_response(request_id, reply)):
        outbox.queue_refusal(_no_room_for_reply(request_id))


class Batch:
    """Submits the messages of a batch. `on_done` is called once, when all its requests have ended.

    `on_done` must not block. It runs in the task that ends the last request, perhaps before this
    constructor has returned. The list of `parts` is emptied, so each request is freed when it ends.
    """

    def __init__(
        self,
        session: Session,
        parts: list[Raw],
        channel: Channel,
        on_done: Callable[["Batch"], None],
    ) -> None:
        self._on_done = on_done
        self._share = Share(session.budget)
        # By the identity of their ids, because two requests may have equal ones.
        self._exchanges: dict[int, Exchange] = {}
        # The constructor counts as one, so that `on_done` waits until all parts are submitted.
        self._unfinished = 1
        self._problem = _batch_error(parts, session.client.version)
        # Each id is also kept beside its answer, for a refusal in case the outbox has no room.
        self.answers: list[tuple[Raw, bytes]] = []
        self.needs_answer = False
        if self._problem:
            self._refuse(session, jsonrpc.NULL_ID, self._problem)
        else:
            for part in parts:
                self._submit(session, part, channel)
        parts.clear()
        self._finish_one()

    def cancel(self) -> None:
        for exchange in list(self._exchanges.values()):
            exchange.cancel()

    def post(self, outbox: Outbox) -> None:
        """Queue the answers, or refusals in their place if there is no room for them."""
        answers, self.answers = self.answers, []
        if answers and not outbox.offer(self._join([answer for _, answer in answers])):
            outbox.queue_refusal(self._join([_no_room_for_reply(each) for each, _ in answers]))

    def _join(self, answers: list[bytes]) -> bytes:
        if self._problem:
            return answers[0]
        pieces = [piece for answer in answers for piece in (b",", answer)]
        return b"".join([b"[", *pieces[1:], b"]"])

    def _submit(self, session: Session, part: Raw, channel: Channel) -> None:
        try:
            message = jsonrpc.parse(part)
        except Malformed as error:
            self._refuse(session, error.id, error)
            return
        if not isinstance(message, Request):
            session.accept(message)
            return
        self._unfinished += 1
        self.needs_answer = True
        if not (exchange := session.submit(message, channel, None, self._take_answer)).finished:
            self._exchanges[id(message.id)] = exchange

    def _refuse(self, session: Session, request_id: Raw, error: RpcError) -> None:
        session.record_refusal(None, error)
        self.needs_answer = True
        self._keep_refusal(request_id, error)

    def _take_answer(self, request_id: Raw, reply: Reply | None) -> None:
        self._exchanges.pop(id(request_id), None)
        if reply is not None:
            self._keep_reply(request_id, reply)
        self._finish_one()

    def _keep_reply(self, request_id: Raw, reply: Reply) -> None:
        """Count a reply that waits for the rest of the batch, or refuse it if it has no room."""
        size = len(request_id) + len(reply.result) + len(reply.error)
        if self._share.size + size > limits.MESSAGE_BYTES:
            self._keep_refusal(request_id, too_large("the answer to the batch"))
        elif not self._share.take(len(request_id) + size):
            self._keep_refusal(request_id, no_room("the server's reply"))
        else:
            self.answers.append((request_id, jsonrpc.encode_response(request_id, reply)))

    def _keep_refusal(self, request_id: Raw, error: RpcError) -> None:
        answer = jsonrpc.encode_error(request_id, error)
        self._share.keep(len(request_id) + len(answer))
        self.answers.append((request_id, answer))

    def _finish_one(self) -> None:
        self._unfinished -= 1
        if not self._unfinished:
            self._share.release(self._share.size)
            self._on_done(self)


def _no_room_for_reply(request_id: Raw) -> bytes:
    return jsonrpc.encode_error(request_id, no_room("the server's reply"))


def _batch_error(batch: list[Raw], version: str) -> RpcError | None:
    if version not in eras.BATCHING_VERSIONS:
        return RpcError(INVALID_REQUEST, f"protocol revision {version} has no batches")
    return None if batch else RpcError(INVALID_REQUEST, "the batch is empty")
