"""What a server's proxy has refused of late, so that a failure can name it and its cure."""

import re
import shlex
import time
from collections.abc import Callable
from typing import Final, NamedTuple

_OPENING: Final = "Paddock confines server"
# How Node, Python and Go say that they found no network.
_NO_NETWORK: Final = re.compile(
    rb"fetch failed|EAI_AGAIN|ENETUNREACH|failure in name resolution|[Nn]etwork is unreachable"
)
_SEARCHED_BYTES: Final = 4096
_REMEMBERED: Final = 16
_NAMED: Final = 5
_EVENTS_PER_WINDOW: Final = 20
_WINDOW_SECONDS: Final = 60


class _Setback(NamedTuple):
    time: float
    entry: str | None


class Denials:
    """A server that tries again and again must not flood the audit trail, or its own log.

    So each reason is told once in a minute, and only so many of them. `is_limited` tells whether
    the server has a network limit.
    """

    def __init__(
        self,
        server_name: Callable[[], str],
        report: Callable[[str, str], None],
        note: Callable[[str], None],
        is_limited: Callable[[], bool] = lambda: False,
    ) -> None:
        self._server_name = server_name
        self._report = report
        self._note = note
        self._is_limited = is_limited
        self._setbacks: dict[str, _Setback] = {}
        self._told: set[str] = set()
        self._window_ends = 0.0

    def deny(self, reason: str, entry: str | None) -> str:
        """`entry` is the host to list. Returns what to tell the server."""
        self._remember(reason, entry)
        message = reason + self._cure([entry] if entry else [])
        self._tell(message, is_event=True)
        return message

    def fail(self, reason: str) -> str:
        """For a connection that was allowed, and did not come about."""
        self._remember(reason, None)
        self._tell(reason, is_event=False)
        return reason

    def report_stranger(self, reason: str) -> None:
        self._tell(reason, is_event=True)

    def since(self, moment: float) -> str:
        """A sentence on what went wrong from that `time.perf_counter()` on; empty if nothing."""
        recent = [pair for pair in self._setbacks.items() if pair[1].time >= moment][-_NAMED:]
        if not recent:
            return ""
        reasons = "; ".join(reason for reason, _ in recent)
        cure = self._cure([entry for _, (_, entry) in recent if entry])
        return f"{_OPENING} {self._server_name()}: {reasons}{cure}"

    def cause_of(self, failure: bytes, moment: float) -> str:
        """That sentence, or else one for a failure that shows that the proxy was passed by."""
        if refused := self.since(moment):
            return refused
        if not (self._is_limited() and _NO_NETWORK.search(failure, 0, _SEARCHED_BYTES)):
            return ""
        return (
            f"{_OPENING} {self._server_name()}: it reaches its hosts only through HTTPS_PROXY, "
            "and seems not to use that. Node does from 22.21 and 24.5 on"
        )

    def explained(self, failure: str, moment: float) -> str:
        """The message of a failure, with its cause unless it has one."""
        head = failure[:_SEARCHED_BYTES].encode(errors="replace")
        cause = "" if _OPENING in failure else self.cause_of(head, moment)
        return f"{failure}\n{cause}" if cause else failure

    def _cure(self, entries: list[str]) -> str:
        flags = "".join(f" --host {shlex.quote(entry)}" for entry in dict.fromkeys(entries))
        return flags and f"; to allow that, run `paddock confine {self._server_name()}{flags}`"

    def _remember(self, reason: str, entry: str | None) -> None:
        self._setbacks.pop(reason, None)
        self._setbacks[reason] = _Setback(time.perf_counter(), entry)
        if len(self._setbacks) > _REMEMBERED:
            del self._setbacks[next(iter(self._setbacks))]

    def _tell(self, message: str, *, is_event: bool) -> None:
        if (now := time.perf_counter()) >= self._window_ends:
            self._told.clear()
            self._window_ends = now + _WINDOW_SECONDS
        if message in self._told or len(self._told) > _EVENTS_PER_WINDOW:
            return
        self._told.add(message)
        if len(self._told) > _EVENTS_PER_WINDOW:
            message, is_event = f"{message}; no more are reported in this minute", True
        self._note(message)
        if is_event:
            self._report("egress.denied", message)
