"""An error with a null id ends the call that it answers, and no other."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import SERVERS
from tests.support.shared_daemon import Tenant, shared_daemon
from tests.support.waiting import eventually

UNKNOWN = ["", "initialized", "cancelled", "*"]
BEFORE = ["nothing", "a check", "a cancellation"]


@pytest.fixture(scope="module")
def daemon():
    with shared_daemon() as daemon:
        yield daemon


def first_call(daemon, code, manner, unknown, before, tool):
    with Tenant(daemon) as paddock:
        args = ["-S", str(SERVERS / "null_ids.py"), str(code), manner, *unknown.split()]
        server = paddock.add(command=sys.executable, args=args)
        if before == "a check":
            daemon.check(server)
        harness = paddock.harness(server)
        if before == "a cancellation":
            harness.call("work", {"seconds": 0})
            cancelled = harness.send_call("work", {"seconds": 1})
            eventually(lambda: daemon.status(server)["callsInFlight"] or harness.inbox)
            harness.cancel(cancelled)
        elif before == "a notification":
            harness.call("work", {"seconds": 0})
            harness.notify("notifications/custom")
        return harness.call(tool, {"seconds": 7})


@pytest.mark.parametrize(("code", "manner"), [(-32603, "sequential"), (-32601, "threaded")])
def test_a_lost_call_fails_and_a_slow_one_survives(daemon, code, manner):
    situations = [*itertools.product(UNKNOWN, BEFORE), ("*", "a notification")]
    cases = [(*situation, tool) for situation in situations for tool in ("lose", "work")]
    # All at once, since each is mostly waiting.
    with ThreadPoolExecutor(len(cases)) as pool:
        calls = {case: pool.submit(first_call, daemon, code, manner, *case) for case in cases}
    errors = {case: call.exception() or call.result().get("error") for case, call in calls.items()}
    lost = {"code": code, "message": "lost"}
    assert errors == {case: lost if "lose" in case else None for case in cases}


def test_the_first_call_through_the_bridge_fails_with_its_error(daemon):
    daemon.add_scripted()
    line = '{"jsonrpc":"2.0","id":null,"error":{"code":-32603,"message":"boom"}}\n'
    response = daemon.harness().call("raw", {"line": line})
    assert response["error"] == {"code": -32603, "message": "boom"}
