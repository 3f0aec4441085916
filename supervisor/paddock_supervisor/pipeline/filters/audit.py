"""Counts each tool call, and leaves an event of it; also of a message that may have been one."""

from typing import Final

from paddock_protocol.errors import ToolChanged, ToolDenied
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.pipeline.filter import Filter
from paddock_supervisor.pipeline.summary import INVALID, Summary
from paddock_supervisor.state.records import ServerRecord

_DENIALS: Final = frozenset({ToolDenied.reason, ToolChanged.reason, INVALID})


class Audit(Filter):
    def __init__(self, record: ServerRecord, monitor: Monitor) -> None:
        self._record = record
        self._monitor = monitor
        self._metrics = monitor.metrics

    def ended(self, summary: Summary) -> None:
        outcome, seconds = summary.outcome, summary.seconds
        if summary.method is None:
            event_type = "message.refused"
        elif summary.tool is None:
            return
        elif outcome in _DENIALS and not summary.sent:
            event_type = "tool.denied"
            self._metrics.denials += 1
        else:
            event_type = "tool.called"
            self._metrics.count_call(outcome, seconds)
        self._monitor.report_call(event_type, self._record, summary.tool, outcome, seconds)
