"""What is counted about each server, and its Prometheus text.

The only labels are a server's name and Paddock's own codes, so no caller can add a series. The
Environment's id is the label of one info metric, to which a query can join any other.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Final

from paddock_protocol import __version__
from paddock_supervisor.observe.events import AuditTrail

_BUCKETS: Final = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, 300.0)


class ServerMetrics:
    def __init__(self) -> None:
        self.calls = defaultdict[str, int](int)
        self.verdicts = defaultdict[str, int](int)
        self.approvals = defaultdict[str, int](int)
        self.denials = 0
        self.calls_held = 0
        self.restarts = 0
        self.sessions = 0
        self.calls_in_flight = 0
        self._durations = [0] * (len(_BUCKETS) + 1)
        self._seconds = 0.0

    def count_call(self, outcome: str, seconds: float) -> None:
        self.calls[outcome] += 1
        self._durations[bisect_left(_BUCKETS, seconds)] += 1
        self._seconds += seconds

    def duration_samples(self, label: str) -> Iterator[str]:
        for bound, count in zip((*_BUCKETS, "+Inf"), accumulate(self._durations), strict=True):
            yield f'_bucket{{{label},le="{bound}"}} {count}'
        yield f"_sum{{{label}}} {self._seconds}"
        yield f"_count{{{label}}} {sum(self._durations)}"


def render(
    servers: Mapping[str, ServerMetrics],
    memory_bytes: Mapping[str, int],
    trail: AuditTrail,
    buffered_bytes: int,
    tasks: int,
    descriptors: int,
) -> str:
    # No server's name or Environment's id has a character that a label would need escaped.
    info = [f'{{environment="{trail.environment_id}",version="{__version__}"}} 1']
    labelled = [(f'server="{name}"', metrics) for name, metrics in servers.items()]

    def each(attribute: str) -> list[str]:
        return [f"{{{label}}} {getattr(metrics, attribute)}" for label, metrics in labelled]

    def per_key(attribute: str, key: str, always_shown: str) -> list[str]:
        return [
            f'{{{label},{key}="{value}"}} {count}'
            for label, metrics in labelled
            for value, count in ({always_shown: 0} | getattr(metrics, attribute)).items()
        ]

    calls = per_key("calls", "outcome", "ok")
    verdicts = per_key("verdicts", "verdict", "allowed")
    approvals = per_key("approvals", "event", "requested")
    memory = [f'{{server="{name}"}} {size}' for name, size in memory_bytes.items()]
    durations = [line for label, metrics in labelled for line in metrics.duration_samples(label)]
    families = (
        ("info", "gauge", "The Environment that this daemon serves, and its version.", info),
        ("calls_total", "counter", "Tool calls that were not denied.", calls),
        ("denials_total", "counter", "Tool calls refused as denied or invalid.", each("denials")),
        ("verdicts_total", "counter", "Tool calls sent, or denied for a reason.", verdicts),
        ("approvals_total", "counter", "Calls put to an operator, and their ends.", approvals),
        ("calls_held", "gauge", "Calls that wait for a decision.", each("calls_held")),
        ("server_memory_bytes", "gauge", "The PSS of a server's processes.", memory),
        ("events_unwritten", "gauge", "Events that wait for the disk.", [f" {trail.unwritten}"]),
        ("events_lost_total", "counter", "Events that could not be written.", [f" {trail.lost}"]),
        ("call_duration_seconds", "histogram", "How long tool calls took.", durations),
        ("restarts_total", "counter", "Starts after a failure or a restart.", each("restarts")),
        ("sessions", "gauge", "Open sessions.", each("sessions")),
        ("calls_in_flight", "gauge", "Requests being answered.", each("calls_in_flight")),
        ("servers", "gauge", "Configured servers.", [f" {len(servers)}"]),
        ("buffered_bytes", "gauge", "Bytes of messages in transit.", [f" {buffered_bytes}"]),
        ("tasks", "gauge", "The daemon's tasks. Growth at rest is a leak.", [f" {tasks}"]),
        ("descriptors", "gauge", "The daemon's open file descriptors.", [f" {descriptors}"]),
    )
    return "".join(
        f"# HELP paddock_{name} {summary}\n# TYPE paddock_{name} {kind}\n"
        + "".join(f"paddock_{name}{sample}\n" for sample in samples)
        for name, kind, summary, samples in families
    )
