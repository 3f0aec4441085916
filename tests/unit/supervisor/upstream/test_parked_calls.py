from types import SimpleNamespace

import pytest
import trio.testing

from paddock_protocol import jsonrpc, rawjson
from paddock_protocol.errors import LimitExceeded
from paddock_protocol.jsonrpc import Reply
from paddock_protocol.limits import MIB
from paddock_supervisor.base.budget import Budget
from paddock_supervisor.observe.metrics import ServerMetrics
from paddock_supervisor.pipeline.parking import Parking
from paddock_supervisor.pipeline.quota import CallCount, Quota
from paddock_supervisor.upstream.calls import Call, Question


def exchange(**params):
    request = jsonrpc.parse(jsonrpc.encode_request(1, "tools/call", {"name": "t", **params}))
    record = SimpleNamespace()
    return SimpleNamespace(request=request, session=None, record=record, progress_token=None)


@pytest.mark.parametrize("ending", ["resumed", "abandoned"])
async def test_replies_that_wait_for_an_absent_harness_count_against_the_budget(nursery, ending):
    budget = Budget()
    parking = Parking(Quota(CallCount(), budget, ServerMetrics()), nursery.start_soon)
    reply = Reply.of({"x": "x" * 32 * MIB})
    calls, states = [Call(n, "tools/call", None, None, None, lambda _: None) for n in range(10)], []
    for call in calls:
        asked = parking.park(exchange(), call, [Question("roots/list", {}, lambda _: None)])
        states.append(rawjson.load(asked.result)["requestState"])
        await trio.testing.wait_all_tasks_blocked()
        call.settle(reply)

    kept = [call for call in calls if call.outcome is reply]
    assert 0 < len(kept) <= 8
    assert all(isinstance(call.outcome, LimitExceeded) for call in calls[len(kept) :])
    assert budget.used >= len(kept) * 32 * MIB

    if ending == "resumed":
        assert [parking.resume(exchange(requestState=state)) for state in states] == calls
    else:
        parking.abandon()
    await trio.testing.wait_all_tasks_blocked()
    assert budget.used == 0
