import json

import pytest


@pytest.fixture
def under_baseline(start_daemon, scratch):
    """Starts a daemon that has this baseline, a mirror, and `scratch/work` as its workspace."""

    def start(baseline, **options):
        (scratch / "work").mkdir()
        (scratch / "baseline.json").write_text(json.dumps(baseline))
        flags = "--workdir", scratch / "work", "--mirror", scratch / "servers.json"
        return start_daemon("--baseline", scratch / "baseline.json", *flags, **options)

    return start
