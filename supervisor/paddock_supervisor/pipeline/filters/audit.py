"""Counts each tool call, and leaves an event of it; also of a message that may have been one."""

from typing import Final

from paddock_protocol import errors
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.pipeline.filter import Filter
from paddock_supervisor.pipeline.summary import INVALID, Summary
from paddock_supervisor.state.records import ServerRecord

_DENIALS: Final = frozenset(
    {errors.ToolDenied.reason, errors.ToolChanged.reason, errors.ArgumentsDenied.reason}
    | {errors.RateLimited.reason, errors.CallRejected.reason, INVALID}
)


class Audit(Filter):
    def __init__(self, record: ServerRecord, monitor: Monitor) -> None:
        self._record = record
        self._monitor = monitor
        self._metrics = monitor.metrics

    def ended(self, summary: Summary) -> None:
        outcome, seconds, metrics = summary.outcome, summary.seconds, self._metrics
        if summary.method is None:
            event_type = "message.refused"
        elif summary.tool is None:
            return
        elif summary.sent:
            event_type = "tool.called"
            metrics.verdicts["allowed"] += 1
            metrics.count_call(outcome, seconds)
        elif outcome in _DENIALS:
            event_type = "tool.denied"
            metrics.verdicts[outcome] += 1
            metrics.denials += 1
        else:
            event_type = "tool.unsent"
            metrics.count_call(outcome, seconds)
        self._monitor.report_call(event_type, self._record, summary, seconds)
