"""Waits, and the order of a session's requests, on the virtual clock. The test plays the relay."""

import random
from functools import partial
from types import SimpleNamespace

import trio
from hypothesis import given
from hypothesis import strategies as st
from trio.testing import MockClock, wait_all_tasks_blocked

from paddock_protocol import eras, jsonrpc
from paddock_protocol.errors import LimitExceeded
from paddock_supervisor.pipeline.call_record import CallRecord
from paddock_supervisor.pipeline.chain import Chain
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Filter
from paddock_supervisor.pipeline.waiting import TURN, SendQueue, Wait
from tests.support.properties import seeded


class Bench(Filter):
    """One session, and the one filter of its server. `pipe` has the calls that were sent."""

    def __init__(self, nursery):
        self.chain = Chain("s", [self], nursery.start_soon)
        self.queue = SendQueue(nursery.start_soon)
        self.waits = {}
        self.pipe = []
        self.answers = []

    def submit(self, admit=(), connect=(), before_send=()):
        """Each of the three has the waits of that step."""
        request = jsonrpc.parse(jsonrpc.encode_request(1, "tools/call", {"name": "t"}))
        session, client = SimpleNamespace(caller=None), eras.SHARED_CLIENT
        exchange = Exchange(
            request,
            session,
            client,
            None,
            None,
            self.chain,
            self.queue,
            CallRecord(request.method),
            self.take,
        )
        self.waits[exchange] = [list(admit), list(connect), list(before_send)]
        self.chain.admit(exchange, self.send)
        return exchange

    def take(self, request_id, reply):
        self.answers.append(reply)

    def next_wait(self, exchange, step):
        waits = self.waits[exchange][step]
        return waits.pop(0) if waits else None

    def admit(self, exchange):
        return self.next_wait(exchange, 0)

    def before_send(self, exchange, attempt):
        return self.next_wait(exchange, 2)

    def send(self, exchange):
        if wait := self.next_wait(exchange, 1):
            return wait
        if not self.queue.has_turn(exchange):
            return TURN
        if wait := self.chain.before_send(exchange, None):
            return wait
        self.pipe.append(exchange)
        self.queue.leave(exchange)
        return None

    def take_back(self, count, shuffle):
        taken = self.pipe[-count:]
        del self.pipe[-count:]
        shuffle(taken)
        for exchange in taken:
            exchange.step_after(TURN, self.send)


def sleep(seconds, **options):
    return Wait(partial(trio.sleep, seconds), **options)


waits = st.lists(st.integers(0, 3), max_size=2)
events = st.one_of(
    st.tuples(st.just("call"), st.tuples(waits, waits, waits)),
    st.tuples(st.just("call"), st.just(([], [], []))),
    st.tuples(st.sampled_from(["approval", "cancel", "take back", "sleep"]), st.integers(1, 4)),
)


@seeded
@given(st.lists(events, max_size=25), st.integers(0, 1000))
def test_whatever_they_wait_for_calls_are_sent_once_and_in_order(script, seed):
    async def scenario():
        async with trio.open_nursery() as nursery:
            bench = Bench(nursery)
            # Calls that wait equally long share a wait, as those of one batch of paths do.
            shared = [sleep(seconds) for seconds in range(4)]
            for kind, value in script:
                if kind == "call":
                    calls.append(bench.submit(*([shared[n] for n in step] for step in value)))
                elif kind == "approval":
                    held.append(bench.submit(admit=[sleep(value, keeps_place=False)]))
                elif kind == "cancel" and calls:
                    chance.choice(calls).cancel()
                elif kind == "take back":
                    bench.take_back(value, chance.shuffle)
                else:
                    await trio.sleep(value - 1)
        return [exchange for exchange in bench.pipe if not exchange.finished]

    calls, held, chance = [], [], random.Random(seed)
    sent = trio.run(scenario, clock=MockClock(autojump_threshold=0))
    assert [each for each in sent if each in calls] == [each for each in calls if not each.finished]
    assert sorted(map(id, (each for each in sent if each in held))) == sorted(map(id, held))


async def test_a_wait_that_gives_up_its_place_holds_back_no_later_call(nursery, autojump_clock):
    bench = Bench(nursery)
    held = bench.submit(admit=[sleep(1), sleep(60, keeps_place=False)])
    later = bench.submit()
    await trio.sleep(2)
    assert bench.pipe == [later]
    await trio.sleep(60)
    assert bench.pipe == [later, held]


async def test_calls_share_one_task_for_a_wait_and_need_none_for_their_turn(nursery):
    async def work():
        runs.append(None)
        await released.wait()

    runs, released, bench = [], trio.Event(), Bench(nursery)
    wait = Wait(work)
    calls = [bench.submit(admit=[wait] * (n % 2 == 0)) for n in range(100)]
    calls.pop(0).cancel()
    calls.pop(0).cancel()
    await wait_all_tasks_blocked()
    assert (len(nursery.child_tasks), len(runs), bench.pipe) == (1, 1, [])
    released.set()
    await wait_all_tasks_blocked()
    assert bench.pipe == calls


async def test_a_shared_wait_is_cancelled_with_its_last_call(nursery):
    bench, wait = Bench(nursery), Wait(trio.sleep_forever)
    for exchange in [bench.submit(admit=[wait]) for _ in range(2)]:
        await wait_all_tasks_blocked()
        assert nursery.child_tasks
        exchange.cancel()
    await wait_all_tasks_blocked()
    assert not nursery.child_tasks


async def test_what_a_wait_raises_answers_its_calls_and_lets_the_next_one_go(nursery):
    async def refuse():
        raise LimitExceeded("no")

    bench, wait = Bench(nursery), Wait(refuse)
    *_, later = bench.submit(admit=[wait]), bench.submit(connect=[wait]), bench.submit()
    await wait_all_tasks_blocked()
    assert ([each.error_code for each in bench.answers], bench.pipe) == ([1004, 1004], [later])
