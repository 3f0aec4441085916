"""What confinement costs: at a start, for a brokered request, and where nothing is confined.

Needs root, since the daemon and its servers run as the users that an image has.
"""

import statistics
import time
from pathlib import Path

import psutil

from benchmarks import confined_start, usage
from tests.support.confined import answer, confined_sandbox
from tests.support.mock_api import MockApi

STARTS = 5
REQUESTS = 300
IDLE_SECONDS = 2
SECRETS = {"TOKEN": "the-key-of-the-benchmark-0123456789"}

# The visitor runs this. It prints the median milliseconds of a request on one connection.
CLIENT = """/usr/bin/python3 - <<'END'
import http.client, os, statistics, time
proxy = os.environ.get("HTTPS_PROXY", "").removeprefix("http://")
connection = http.client.HTTPSConnection(proxy or "{host}")
if proxy:
    connection.set_tunnel("{host}")
times = []
for _ in range({count}):
    began = time.perf_counter()
    connection.request("GET", "/", headers={{"Authorization": "Bearer " + os.environ["TOKEN"]}})
    assert connection.getresponse().read() == b"hello"
    times.append(1000 * (time.perf_counter() - began))
print(statistics.median(times))
END"""


def measure(rounds):
    """For each row its figure without confinement, with it, and the most that it may add."""
    with confined_sandbox() as confined, MockApi(confined.authority) as api:
        daemon, hosts = confined.daemon, [api.host()]
        free = confined.add({}, SECRETS)
        daemon.check(free)
        before = _at_rest(daemon)
        limits = {
            "files": {"read": [str(confined.sandbox.servers)]},
            "network": {"allow": hosts},
            "broker": {"TOKEN": hosts},
            "memoryMiB": 512,
        }
        held = confined.add(limits, SECRETS)
        harnesses = [confined.harness(each) for each in (free, held)]
        script = CLIENT.format(host=api.host(), count=REQUESTS)
        requests = [
            [float(answer(harness, "shell", script=script)) for harness in harnesses]
            for _ in range(rounds)
        ]
        assert {seen.headers["authorization"] for seen in api.seen} == {
            f"Bearer {SECRETS['TOKEN']}"
        }
        after = _at_rest(daemon)
    starts = confined_start.measure(rounds * STARTS)
    plain, *_, limited = starts.values()
    rows = {
        "A start, to the tool list, ms": (plain.ms, limited.ms, 30),
        "Processes of a server, with its keeper": (plain.processes, limited.processes, 0),
        "A kept-alive HTTPS request, ms": (*_medians(requests), 2),
    }
    return rows | {name: (before[name], after[name], None) for name in before}


def table(rows):
    lines = [
        "| Confinement | Nothing confined | Files, network, broker and memory | Target |",
        "|---|--:|--:|---|",
    ]
    for name, (free, held, bound) in rows.items():
        verdict = ""
        if bound is not None:
            verdict = f"at most {bound} more: {'met' if held - free <= bound else 'missed'}"
        lines.append(f"| {name} | {free:.3g} | {held:.3g} | {verdict} |")
    return "\n".join(lines)


def _at_rest(daemon):
    own = psutil.Process(daemon.process.pid)
    # What the last request set off is not idling.
    time.sleep(IDLE_SECONDS)
    spent = usage.cpu_seconds(daemon.process)
    time.sleep(IDLE_SECONDS)
    idle = 100 * (usage.cpu_seconds(daemon.process) - spent) / IDLE_SECONDS
    loaded = "cryptography" in Path(f"/proc/{own.pid}/maps").read_text()
    return {
        "The daemon's private memory, MiB": own.memory_full_info().uss / 2**20,
        "Idle CPU, %": idle,
        "Has loaded `cryptography` (1 is yes)": int(loaded),
    }


def _medians(pairs):
    return map(statistics.median, zip(*pairs, strict=True))
