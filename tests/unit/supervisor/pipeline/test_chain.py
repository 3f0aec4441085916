"""An exchange's way through the chain, on the virtual clock. The test plays the relay."""

import gc
import json
import weakref

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from trio.testing import MockClock, wait_all_tasks_blocked

from paddock_protocol import eras, jsonrpc, limits, rawjson
from paddock_protocol.errors import Fenced, LimitExceeded, RpcError
from paddock_protocol.jsonrpc import DONE, Reply
from paddock_supervisor.pipeline.call_record import CallRecord
from paddock_supervisor.pipeline.chain import Chain
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Filter
from paddock_supervisor.pipeline.waiting import SendQueue, Wait
from tests.support.properties import seeded

NEEDS_INPUT = Reply.of({"resultType": "input_required", "requestState": "state"})


def unencodable(message):
    return RpcError(1, message, {"details": object()})


class Session:
    wants_text = False
    caller = None

    def __init__(self, stateless=False):
        self.stateless = stateless


class Witness(Filter):
    """Holds each call for `seconds`, and raises `error` in the step called `fails_in`."""

    def __init__(self, seconds=0, fails_in=None, error=RuntimeError):
        self.seconds, self.fails_in, self.error = seconds, fails_in, error
        self.steps = []
        self.outcomes = []
        self.has_waited = set()

    def admit(self, exchange):
        if exchange in self.has_waited:
            return None
        self.note("admit")
        if not self.seconds:
            return None
        self.has_waited.add(exchange)
        return Wait(self.hold)

    async def hold(self):
        await trio.sleep(self.seconds)
        self.note("held")

    def rewrite_reply(self, exchange, reply):
        self.note("rewrite_reply")
        return reply

    def ended(self, call):
        self.outcomes.append(call.outcome)
        self.note("ended")

    def note(self, step):
        self.steps.append(step)
        if step == self.fails_in:
            raise self.error("no")


class Bench:
    """`served` are the exchanges that the filters have let pass."""

    def __init__(self, nursery, *filters):
        self.nursery = nursery
        self.chain = Chain("s", filters, nursery.start_soon)
        self.session = Session()
        self.queue = SendQueue(nursery.start_soon)
        self.served = []
        self.answers = []

    def submit(self, session=None, client=eras.SHARED_CLIENT, **params):
        message = {"id": 1, "method": "tools/call", "params": {"name": "echo", **params}}
        request = jsonrpc.parse(json.dumps(message).encode())
        session, queue, record = session or self.session, self.queue, CallRecord(request.method)
        exchange = Exchange(
            request, session, client, None, None, self.chain, queue, record, self.take
        )
        exchange.step(lambda exchange: self.chain.admit(exchange, self.served.append))
        return exchange

    def take(self, request_id, reply):
        self.answers.append(reply and (reply.error_code or "result"))


async def test_a_call_that_nothing_holds_needs_no_task(nursery):
    bench = Bench(nursery, witness := Witness())
    exchange = bench.submit()
    assert bench.served == [exchange]
    exchange.finish(DONE)
    assert (witness.steps, bench.answers) == (["admit", "rewrite_reply", "ended"], ["result"])
    assert not nursery.child_tasks


async def test_holds_are_waited_for_in_turn_and_no_filter_runs_twice(nursery, autojump_clock):
    witnesses = [Witness(), Witness(10), Witness(), Witness(5)]
    bench = Bench(nursery, *witnesses)
    bench.submit()
    await trio.sleep(9)
    assert [each.steps for each in witnesses] == [["admit"], ["admit"], [], []]
    await trio.sleep(5)
    assert not bench.served
    await trio.sleep(2)
    assert [each.steps for each in witnesses] == [["admit"], ["admit", "held"]] * 2
    assert len(bench.served) == 1


async def test_a_refusal_skips_later_verdicts_and_all_hear_it(nursery):
    refusing, later = Witness(fails_in="admit", error=LimitExceeded), Witness()
    bench = Bench(nursery, refusing, later)
    bench.submit()
    assert (bench.served, bench.answers) == ([], [1004])
    assert (later.steps, later.outcomes) == (["rewrite_reply", "ended"], ["mcp_limit_exceeded"])


@pytest.mark.parametrize(("ending", "answer"), [(None, None), (Fenced("fenced"), 1001)])
async def test_a_held_call_that_ends_is_answered_at_once_and_never_served(
    nursery, ending, answer, autojump_clock
):
    bench = Bench(nursery, Witness(10), later := Witness())
    exchange = bench.submit()
    await trio.sleep(1)
    exchange.finish(ending)
    assert bench.answers == [answer]
    await wait_all_tasks_blocked()
    assert not nursery.child_tasks
    assert not bench.served
    assert "admit" not in later.steps


async def test_a_call_that_ends_just_as_its_hold_does_is_never_served(nursery):
    released = trio.Event()
    holding, later = Witness(1), Witness()
    holding.hold = released.wait
    bench = Bench(nursery, holding, later)
    exchange = bench.submit()
    await wait_all_tasks_blocked()
    released.set()
    exchange.cancel()
    await wait_all_tasks_blocked()
    assert (bench.served, later.steps) == ([], ["ended"])


async def test_an_abort_that_raises_costs_neither_the_answer_nor_the_event(nursery, caplog):
    bench = Bench(nursery, witness := Witness())
    exchange = bench.submit()
    exchange.on_abort = lambda: 1 / 0
    exchange.finish(Fenced("fenced"))
    assert (bench.answers, witness.outcomes) == ([1001], ["mcp_revision_fenced"])
    assert "ZeroDivisionError" in caplog.text


async def test_a_finished_exchange_needs_no_collector_to_be_freed(nursery):
    bench, session = Bench(nursery, Witness()), Session()
    gc.disable()
    try:
        exchange, freed = bench.submit(session), weakref.ref(session)
        exchange.on_abort = exchange.on_finish = exchange.cancel
        exchange.finish(DONE)
        del exchange, session, bench.served[0]
        assert freed() is None
    finally:
        gc.enable()


async def test_a_refused_reply_still_passes_the_later_filters_and_counts_as_run(nursery):
    refusing = Witness(fails_in="rewrite_reply", error=lambda text: RpcError(7, text))
    bench = Bench(nursery, refusing, later := Witness())
    exchange = bench.submit()
    exchange.record.sent = True
    exchange.finish(DONE)
    assert (bench.answers, later.outcomes) == ([7], ["error"])
    assert "rewrite_reply" in later.steps


async def test_rewrites_are_made_in_order(nursery):
    class Appending(Filter):
        def __init__(self, word):
            self.word = word

        def rewrite_message(self, exchange, method, params):
            return {"data": rawjson.raw([*rawjson.get(params, "data"), self.word])}

    chain = Bench(nursery, Appending("first"), Appending("second")).chain
    screened = chain.screen(eras.LOG_MESSAGE, {"data": rawjson.raw([])})
    assert rawjson.get(screened, "data") == ["first", "second"]


witness_plans = st.tuples(
    st.sampled_from([0, 0, 1, 2]),
    st.sampled_from([None, None, "admit", "held", "rewrite_reply", "ended"]),
    st.sampled_from([RuntimeError, LimitExceeded, unencodable]),
)
endings = st.tuples(st.integers(0, 3), st.sampled_from([None, DONE, Fenced("fenced")]))


@seeded
@given(st.lists(witness_plans, min_size=1, max_size=4), st.lists(endings, min_size=1, max_size=3))
def test_whatever_happens_there_is_one_answer_and_each_step_runs_once(plans, endings):
    async def scenario():
        async with trio.open_nursery() as nursery:
            bench = Bench(nursery, *witnesses)
            exchange = bench.submit()
            for seconds, ending in endings:
                await trio.sleep(seconds)
                exchange.finish(ending)
        return bench

    witnesses = [Witness(*plan) for plan in plans]
    bench = trio.run(scenario, clock=MockClock(autojump_threshold=0))

    assert len(bench.answers) == 1
    for witness in witnesses:
        assert len(set(witness.steps)) == len(witness.steps)
        assert "ended" in witness.steps
        if witness.fails_in in witness.steps:
            assert bench.answers != ["result"]
        if bench.served:
            assert "admit" in witness.steps
            assert witness.fails_in not in {"admit", "held"}.intersection(witness.steps)


async def test_a_repeat_for_input_is_the_same_call(nursery, autojump_clock):
    bench = Bench(nursery, witness := Witness())
    bench.submit(arguments={"n": 1}, _meta={"progressToken": 1}).finish(NEEDS_INPUT)
    await trio.sleep(limits.INPUT_SECONDS - 1)
    bench.submit(requestState="state", arguments={"n": 1}, inputResponses={}).finish(NEEDS_INPUT)
    await trio.sleep(limits.INPUT_SECONDS - 1)
    bench.submit(requestState="state", arguments={"n": 1}).finish(DONE)
    await wait_all_tasks_blocked()
    assert (witness.steps.count("admit"), witness.outcomes) == (1, ["ok"])
    assert bench.answers == ["result"] * 3
    assert not nursery.child_tasks


@pytest.mark.parametrize(
    "difference",
    [
        {"name": "danger"},
        {"arguments": {"n": 2}},
        {"Arguments": {"n": 2}},
        {"requestState": "forged"},
        {"session": Session()},
        {"client": eras.UNINITIALIZED_CLIENT},
        {"session": Session(stateless=True)},
    ],
)
async def test_any_other_request_is_a_new_call(nursery, difference):
    bench = Bench(nursery, witness := Witness())
    bench.submit(arguments={"n": 1}).finish(NEEDS_INPUT)
    bench.submit(**{"arguments": {"n": 1}, "requestState": "state"} | difference)
    assert witness.steps.count("admit") == 2


async def test_one_admission_is_good_for_eight_repeats(nursery):
    bench = Bench(nursery, witness := Witness())
    for _ in range(3 * 9):
        bench.submit(requestState="state").finish(NEEDS_INPUT)
    assert (witness.steps.count("admit"), witness.outcomes) == (3, ["input_required"] * 3)


async def test_each_expected_repeat_comes_once(nursery):
    bench = Bench(nursery, witness := Witness())
    for _ in range(2):
        bench.submit(Session(stateless=True)).finish(NEEDS_INPUT)
    for admitted in (2, 2, 3):
        bench.submit(Session(stateless=True), requestState="state")
        assert witness.steps.count("admit") == admitted


async def test_a_call_whose_repeat_never_comes_ends_as_input_required(nursery, autojump_clock):
    bench, leaving = Bench(nursery, witness := Witness()), Session()
    bench.submit().finish(NEEDS_INPUT)
    bench.submit(leaving).finish(NEEDS_INPUT)
    bench.chain.abandon(leaving)
    await trio.sleep(limits.INPUT_SECONDS - 1)
    assert witness.outcomes == ["input_required"]
    await trio.sleep(2)
    assert witness.outcomes == ["input_required"] * 2
    bench.submit(requestState="state")
    assert witness.steps.count("admit") == 3


async def test_the_oldest_expected_repeat_gives_way_at_the_limit(nursery):
    bench = Bench(nursery, witness := Witness())
    for number in range(1025):
        bench.submit(arguments={"n": number}).finish(NEEDS_INPUT)
    assert witness.outcomes == ["input_required"]
    for number, admitted in [(1, 1025), (0, 1026)]:
        bench.submit(arguments={"n": number}, requestState="state")
        assert witness.steps.count("admit") == admitted
