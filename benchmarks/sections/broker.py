"""What a network limit and a brokered key cost a request, and the daemon."""

import statistics
import time
from pathlib import Path

import psutil

from benchmarks import report, usage
from tests.support.confined import answer, confined_sandbox
from tests.support.mock_api import MockApi

REQUESTS = 300
IDLE_SECONDS = 2
SECRETS = {"TOKEN": "the-key-of-the-benchmark-0123456789"}

# The visitor runs this. It prints the median milliseconds of a request on one connection.
CLIENT = """/usr/bin/python3 - <<'END'
import http.client, os, statistics, time
connection = http.client.HTTPSConnection("{host}")
times = []
for _ in range({count}):
    began = time.perf_counter()
    connection.request("GET", "/", headers={{"Authorization": "Bearer " + os.environ["TOKEN"]}})
    assert connection.getresponse().read() == b"hello"
    times.append(1000 * (time.perf_counter() - began))
print(statistics.median(times))
END"""


def measure(options):
    with confined_sandbox() as confined, MockApi(confined.authority) as api:
        hosts, script = [api.host()], CLIENT.format(host=api.host(), count=REQUESTS)
        free = confined.harness(confined.add({}, SECRETS))
        answer(free, "whoami")
        before = _at_rest(confined.daemon)
        network = {"network": {"allow": hosts}}
        limited = confined.harness(confined.add(network, SECRETS))
        held = confined.harness(confined.add(network | {"broker": {"TOKEN": hosts}}, SECRETS))
        rounds = [
            [float(answer(harness, "shell", script=script)) for harness in (free, limited, held)]
            for _ in range(options.rounds)
        ]
        keys = {seen.headers["authorization"] for seen in api.seen}
        assert keys == {f"Bearer {SECRETS['TOKEN']}"}
        after = _at_rest(confined.daemon)
    direct, carried, brokered = medians = list(map(statistics.median, zip(*rounds, strict=True)))
    rows = [["A kept-alive HTTPS request, ms", *(f"{each:.2f}" for each in medians)]]
    rows += [[name, before[name], "", after[name]] for name in before]
    yield report.table(["", "Nothing confined", "With `network`", "And with `broker`"], rows)
    yield report.Target(
        "Milliseconds that a network limit adds to a request", carried - direct, 0.3
    )
    yield report.Target("Milliseconds that the broker adds to a request", brokered - direct, 1)


def _at_rest(daemon):
    own = psutil.Process(daemon.process.pid)
    # What the last request set off is not idling.
    time.sleep(IDLE_SECONDS)
    spent = usage.cpu_seconds(daemon.process)
    time.sleep(IDLE_SECONDS)
    idle = 100 * (usage.cpu_seconds(daemon.process) - spent) / IDLE_SECONDS
    is_loaded = "cryptography" in Path(f"/proc/{own.pid}/maps").read_text()
    return {
        "The daemon's private memory, MiB": f"{own.memory_full_info().uss / 2**20:.1f}",
        "Idle CPU, %": f"{idle:.2f}",
        "`cryptography` is loaded": "yes" if is_loaded else "no",
    }
