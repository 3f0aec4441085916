"""The table of metrics in docs/routes.md, from what the daemon serves."""

import re
from types import SimpleNamespace

from paddock_supervisor.observe.metrics import ServerMetrics, render
from tests.manual.markdown import table


def metrics_table():
    trail = SimpleNamespace(environment_id="local", unwritten=0, lost=0)
    text = render({"example": ServerMetrics()}, {"example": 0}, trail, 0, 0, 0)
    families = re.findall(r"# HELP (\w+) (.*)\n# TYPE \w+ (\w+)\n(.*)", text)
    rows = (
        (f"`{name}`", kind, _labels(sample), summary) for name, summary, kind, sample in families
    )
    return table(["Metric", "Type", "Labels", "Meaning"], rows)


def _labels(sample):
    return ", ".join(f"`{label}`" for label in re.findall(r'(\w+)="', sample))
