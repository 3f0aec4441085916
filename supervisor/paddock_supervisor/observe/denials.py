"""What a server's proxy has refused lately, so that a failure can name it and its remedy."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Final, NamedTuple, Protocol

from paddock_protocol.errors import Refusal
from paddock_protocol.remedies import Remedy, explain, with_remark

_REMEMBERED: Final = 16
_NAMED: Final = 5
_EVENTS_PER_WINDOW: Final = 20
_WINDOW_SECONDS: Final = 60


class _Report(Protocol):
    def __call__(self, event_type: str, cause: str, *, remedy: Remedy | None) -> None: ...


class _FailedConnection(NamedTuple):
    time: float
    entry: str | None


class NetworkCause(NamedTuple):
    """Why a confined server may have failed."""

    cause: str
    remedy: Remedy


class Denials:
    """Records the proxy's refusals, without flooding the audit trail or the server's log.

    Each reason is reported once a minute, up to a limit. `report` records an event, and `note` adds
    to the server's log.
    """

    def __init__(
        self,
        server_name: Callable[[], str],
        report: _Report,
        note: Callable[[str], None],
    ) -> None:
        self._server_name = server_name
        self._report = report
        self._note = note
        self._failures: dict[str, _FailedConnection] = {}
        self._announced: set[str] = set()
        self._window_ends = 0.0
        self._collectors: set[Callable[[], None]] = set()

    @contextlib.contextmanager
    def collecting(self, collect: Callable[[], None]) -> Iterator[None]:
        """Call `collect` before each failure is explained, to record the kernel's own refusals.

        The server learns of those at once, so its answer could otherwise overtake their record.
        """
        self._collectors.add(collect)
        try:
            yield
        finally:
            self._collectors.remove(collect)

    def deny(self, reason: str, entry: str | None) -> str:
        """Record a refusal, and return the message for the server. `entry` is the host to list."""
        self._remember(reason, entry)
        remedy = Remedy("allow_hosts", self._server_name(), (entry,)) if entry else None
        self._announce(reason, remedy, is_event=True)
        return explain(reason, remedy, "operator")

    def fail(self, reason: str) -> str:
        """Record a connection that was allowed, but failed."""
        self._remember(reason, None)
        self._announce(reason, None, is_event=False)
        return reason

    def report_other_user(self, reason: str) -> None:
        self._announce(reason, None, is_event=True)

    def cause_of(self, failure: bytes, moment: float) -> NetworkCause | None:
        """What has gone wrong at the proxy since `moment`, a reading of `time.perf_counter()`.

        The proxy sees every refusal, so the server's own words in `failure` are not needed.
        """
        for collect in self._collectors:
            collect()
        recent = [pair for pair in self._failures.items() if pair[1].time >= moment][-_NAMED:]
        if not recent:
            return None
        reasons = "; ".join(reason for reason, _ in recent)
        name = self._server_name()
        entries = tuple(dict.fromkeys(each.entry for _, each in recent if each.entry))
        remedy = Remedy("allow_hosts" if entries else "read_logs", name, entries)
        return NetworkCause(f"Paddock confines server {name}: {reasons}", remedy)

    def explain(self, failure: Refusal, moment: float) -> Refusal:
        """Add the proxy's refusals to a failure, unless it has a remedy and so a known cause."""
        found = None if failure.remedy else self.cause_of(b"", moment)
        if not found:
            return failure
        return type(failure)(with_remark(failure.cause, found.cause), found.remedy)

    def _remember(self, reason: str, entry: str | None) -> None:
        self._failures.pop(reason, None)
        self._failures[reason] = _FailedConnection(time.perf_counter(), entry)
        if len(self._failures) > _REMEMBERED:
            del self._failures[next(iter(self._failures))]

    def _announce(self, reason: str, remedy: Remedy | None, *, is_event: bool) -> None:
        if (now := time.perf_counter()) >= self._window_ends:
            self._announced.clear()
            self._window_ends = now + _WINDOW_SECONDS
        if reason in self._announced or len(self._announced) > _EVENTS_PER_WINDOW:
            return
        self._announced.add(reason)
        if len(self._announced) > _EVENTS_PER_WINDOW:
            reason, is_event = f"{reason} (no more are reported in this minute)", True
        self._note(explain(reason, remedy, "operator"))
        if is_event:
            self._report("egress.denied", reason, remedy=remedy)
