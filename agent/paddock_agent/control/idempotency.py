"""`Idempotency-Key`: a request that is sent again gets its first reply, and has no second effect.

A request with a key runs in a task of its own. If it were cancelled when its client left, as other
requests are, it could take effect and leave no reply for the retry to find.

A key is hashed together with the token that sent it. A reply can hold a token, so nobody may get
the reply to another's request by guessing its key.
"""

import hashlib
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Final, NamedTuple

import msgspec
import trio

from paddock_protocol import limits, shapes
from paddock_protocol.errors import ControlError
from paddock_protocol.operations import IDEMPOTENCY_HEADER, IDEMPOTENCY_KEY_PATTERN
from paddock_supervisor.state.leases import RequestKey

_KEPT_SECONDS: Final = 3600
# What an entry takes besides its body.
_ENTRY_BYTES: Final = 1024


class EncodedReply(NamedTuple):
    status: int
    body: bytes
    request_id: str


@dataclass
class _Entry:
    key: RequestKey
    reply: EncodedReply | None = None
    answered: trio.Event = field(default_factory=trio.Event)


def request_key(header: str, token_digest: str, request: object) -> RequestKey:
    """`request` is decoded already, so the order and spacing of its JSON make no difference."""
    if not re.fullmatch(IDEMPOTENCY_KEY_PATTERN, header):
        raise shapes.InvalidField(IDEMPOTENCY_HEADER, "must be 1 to 255 printable ASCII characters")
    return RequestKey(_digest([token_digest, header]), _digest(request))


def require_same_request(first: RequestKey, again: RequestKey) -> None:
    if first != again:
        cause = f"this {IDEMPOTENCY_HEADER} has been used for another request"
        raise ControlError("idempotency_key_reused", cause)


class ReplyCache:
    """The replies of the last hour. Beyond `limits.KEPT_REPLY_BYTES`, the oldest go early."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self._entries: dict[str, _Entry] = {}
        # The answered entries, oldest first, each with its size and the time at which it goes.
        self._kept: dict[str, tuple[int, float]] = {}
        self._bytes = 0
        self._any_kept = trio.Event()
        nursery.start_soon(self._expire)

    async def once(
        self, key: RequestKey, perform: Callable[[], Awaitable[EncodedReply]]
    ) -> EncodedReply:
        """The reply to the first request that had this key. `perform` must not raise."""
        if (entry := self._entries.get(key.key)) is None:
            entry = self._entries[key.key] = _Entry(key)
            self._nursery.start_soon(self._answer, entry, perform)
        require_same_request(entry.key, key)
        await entry.answered.wait()
        assert entry.reply is not None
        return entry.reply

    def clear(self) -> None:
        """Forget every reply, those that are yet to come included."""
        self._entries, self._kept, self._bytes = {}, {}, 0

    async def _answer(self, entry: _Entry, perform: Callable[[], Awaitable[EncodedReply]]) -> None:
        entry.reply = await perform()
        entry.answered.set()
        if self._entries.get(entry.key.key) is not entry:
            return
        size = _ENTRY_BYTES + len(entry.reply.body)
        while self._kept and self._bytes + size > limits.KEPT_REPLY_BYTES:
            self._drop_oldest()
        self._kept[entry.key.key] = size, trio.current_time() + _KEPT_SECONDS
        self._bytes += size
        self._any_kept.set()

    async def _expire(self) -> None:
        while True:
            if not self._kept:
                self._any_kept = trio.Event()
                await self._any_kept.wait()
            elif (deadline := next(iter(self._kept.values()))[1]) > trio.current_time():
                await trio.sleep_until(deadline)
            else:
                self._drop_oldest()

    def _drop_oldest(self) -> None:
        oldest = next(iter(self._kept))
        self._bytes -= self._kept.pop(oldest)[0]
        del self._entries[oldest]


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:24]
