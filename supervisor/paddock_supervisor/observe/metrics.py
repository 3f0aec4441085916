"""What is counted about each server, and its Prometheus text.

The only labels are a server's name and words of our own, so no caller can add a series.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Final

_BUCKETS: Final = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 60.0, 300.0)


class ServerMetrics:
    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.denials = 0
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
    servers: Mapping[str, ServerMetrics], buffered_bytes: int, tasks: int, descriptors: int
) -> str:
    # A server's name has no character that a label would need escaped.
    labelled = [(f'server="{name}"', metrics) for name, metrics in servers.items()]

    def each(attribute: str) -> list[str]:
        return [f"{{{label}}} {getattr(metrics, attribute)}" for label, metrics in labelled]

    calls = [
        f'{{{label},outcome="{outcome}"}} {count}'
        for label, metrics in labelled
        for outcome, count in ({"ok": 0} | metrics.calls).items()
    ]
    durations = [line for label, metrics in labelled for line in metrics.duration_samples(label)]
    families = (
        ("calls_total", "counter", "Tool calls that were not denied.", calls),
        ("denials_total", "counter", "Tool calls refused as denied or invalid.", each("denials")),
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
