"""Tells the errors with a null id that answer a notification from those that answer a call.

Theory of operation. No notification is to be answered, but some servers answer one that they do not
know, and the error then has a null id. So has the error of a server that lost a call's id. Neither
the time nor the code tells them apart, so the server is put to the test: it gets the notification
once more. If it answers again, each such notification explains one error. Every other error is
some call's.

A request goes before and after the repeat, since only its reply shows that the server has read that
far. A server that does one thing at a time gives none while it works on a healthy call, and so is
not judged until then. A server that sends no null id is never tested.
"""

from collections import Counter, deque
from collections.abc import Callable
from typing import Final

import trio
from msgspec import Struct

from paddock_protocol import eras, jsonrpc
from paddock_protocol.jsonrpc import Reply
from paddock_supervisor.upstream.calls import Call

_UNKNOWN: Final = "notifications/paddock/probe"
# These mean nothing new the second time. Any other might, so an unknown one stands in for it,
# and silence at that proves nothing.
_REPEATS: Final = {
    eras.CANCELLED: jsonrpc.encode_notification(eras.CANCELLED, {"requestId": "paddock-probe"}),
    **{
        method: jsonrpc.encode_notification(method)
        for method in ("notifications/initialized", "notifications/roots/list_changed", _UNKNOWN)
    },
}
# A server with several threads need not answer in order.
_SETTLE_SECONDS: Final = 0.5
_LATEST_ANSWER_SECONDS: Final = 5
_MOST_ERRORS: Final = 256
_LONGEST_COMPLAINT: Final = 16 * 1024

# It is told whether the error is surely for a call.
Blame = Callable[[bool], None]


class _Error(Struct, eq=False):
    reply: Reply
    blame: Blame | None


class NullIdErrors:
    """`repeat` sends a notification, and `probe` a request that costs the server little."""

    def __init__(
        self, repeat: Callable[[bytes, str], object], probe: Callable[[], Call | None]
    ) -> None:
        self._repeat = repeat
        self._probe = probe
        self._notices = Counter[str]()
        self._errors: deque[_Error] = deque(maxlen=_MOST_ERRORS)
        self._first_id_after_notices = 0
        self._answered_by = 0.0
        self._news = trio.Event()

    def note_notice(self, method: str, next_id: int) -> None:
        self._notices[method if method in _REPEATS else _UNKNOWN] += 1
        self._first_id_after_notices = next_id
        self._answered_by = trio.current_time() + _LATEST_ANSWER_SECONDS

    def note_last_reply(self, call_id: int) -> None:
        """No call is left. Notifications from well before this one have had any answer by now."""
        came_after = self._notices and call_id >= self._first_id_after_notices
        if came_after and trio.current_time() >= self._answered_by:
            self._notices.clear()
            self._errors.clear()

    def add(self, reply: Reply, blame: Blame | None) -> None:
        """`blame` is called if no notification explains the error. None if no call could."""
        if (self._notices or self._errors) and len(reply.error) <= _LONGEST_COMPLAINT:
            self._errors.append(_Error(reply, blame))
            self._news.set()
        elif blame:
            blame(True)

    async def run(self) -> None:
        while True:
            while not any(error.blame for error in self._errors):
                self._news = trio.Event()
                await self._news.wait()
            await trio.sleep(_SETTLE_SECONDS)
            if self._errors:
                await self._inquire()

    async def _inquire(self) -> None:
        await self._catch_up()
        errors, notices = list(self._errors), self._notices.copy()
        untested = 0
        for method, count in notices.items():
            earlier = list(self._errors)
            self._repeat(_REPEATS[method], method)
            await self._catch_up()
            if echoes := [error for error in self._errors if error not in earlier]:
                explained = _like(echoes[0].reply, errors)[:count]
                errors = [error for error in errors if error not in explained]
                self._forget([echoes[0], *explained])
                # The answers to the others may be on their way.
                self._notices -= Counter({method: len(explained)})
            else:
                self._notices -= Counter({method: count})
                untested += count if method == _UNKNOWN else 0
        self._forget(errors)
        for index, error in enumerate(errors):
            if error.blame:
                error.blame(index >= untested)

    async def _catch_up(self) -> None:
        """Wait for the reply to a request, or for an error, which may be that reply."""
        self._news = trio.Event()
        if call := self._probe():
            call.on_change = self._news.set
            await self._news.wait()
            call.cancel()
        await trio.sleep(_SETTLE_SECONDS)

    def _forget(self, errors: list[_Error]) -> None:
        kept = [error for error in self._errors if error not in errors]
        self._errors = deque(kept, _MOST_ERRORS)


def _like(echo: Reply, errors: list[_Error]) -> list[_Error]:
    """Those with the same code, and first those that have the most words in common."""
    alike = [error for error in errors if error.reply.error_code == echo.error_code]
    words = set(echo.error_message.split())
    return sorted(alike, key=lambda error: -len(words & set(error.reply.error_message.split())))
