"""Arguments, rates and excerpts; and held calls on the virtual clock."""

import json
import threading
import time
from types import SimpleNamespace

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw
from msgspec.structs import replace

from paddock_protocol import eras, jsonrpc, shapes
from paddock_protocol.callers import Caller
from paddock_protocol.calls import Decision
from paddock_protocol.errors import Unavailable
from paddock_protocol.rules import Rule
from paddock_protocol.servers import ServerSpec, ToolPolicy
from paddock_supervisor.base.redaction import Redactor
from paddock_supervisor.observe.events import AuditTrail
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.pipeline.call_record import CallRecord
from paddock_supervisor.pipeline.calls import CallTable
from paddock_supervisor.pipeline.chain import Chain
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.filter import Attempt
from paddock_supervisor.pipeline.filters.rules import Rules
from paddock_supervisor.pipeline.rules import paths
from paddock_supervisor.pipeline.rules.arguments import CHECK_SECONDS, ArgumentChecker, CannotCheck
from paddock_supervisor.pipeline.rules.excerpts import excerpt
from paddock_supervisor.pipeline.waiting import SendQueue
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.state.stored import StoredServer
from tests.support.properties import seeded
from tests.support.waiting import PATIENCE

SECRET = "s3cret-0123456789"
CAUTIOUS = {
    "properties": {
        "force": {"const": False},
        "count": {"maximum": 5},
        "steps": {"items": {"properties": {"dry_run": {"const": True}}}},
    }
}


@pytest.fixture(autouse=True)
def nothing_is_cached(monkeypatch):
    """Every path then goes to a thread, whatever the kernel has seen."""
    monkeypatch.setattr(paths, "is_surely_without_links", lambda path: False)


class Bench:
    """The rules of one server. `sent` are the exchanges that passed their last look."""

    def __init__(self, nursery, *rules, transport="stdio"):
        policy = ToolPolicy("all", [])
        spec = ServerSpec(
            name="s", transport=transport, enabled=True, authentication="none", tool_policy=policy
        )
        self.stored = stored = StoredServer(ServerRecord.new(spec), None)
        self.set_rules(*rules)
        redactor = Redactor()
        monitor = Monitor(stored, AuditTrail(redactor), redactor)
        self.spawn = nursery.start_soon
        self.calls = CallTable(monitor, self.spawn, lambda: None)
        filters = [self.calls, Rules(stored, self.calls, redactor)]
        self.chain = Chain("s", filters, self.spawn)
        self.sent, self.answers, self.told = [], [], []

    def set_rules(self, *rules):
        old, rules = self.stored.record, shapes.convert(rules, tuple[Rule, ...])
        self.stored.record = replace(old, rules=rules, rules_version=old.rules_version + 1)

    def call(self, tool, method="tools/call", **params):
        message = {"id": 1, "method": method, "params": {"name": tool, **params}}
        request = jsonrpc.parse(json.dumps(message).encode())
        session = SimpleNamespace(caller=Caller("session"), stateless=False)
        queue, record = SendQueue(self.spawn), CallRecord(method)
        exchange = Exchange(
            request, session, eras.SHARED_CLIENT, self, None, self.chain, queue, record, self.take
        )
        exchange.step(lambda exchange: self.chain.admit(exchange, self.send))
        return exchange

    def send(self, exchange):
        return self.chain.before_send(exchange, Attempt(None, None)) or self.sent.append(exchange)

    def take(self, request_id, reply):
        if reply:
            self.answers.append((trio.current_time(), json.loads(bytes(reply.error))["message"]))

    def offer_expendable(self, data):
        self.told.append((trio.current_time(), json.loads(data)["params"]["progress"]))


async def test_a_held_call_reports_rising_progress_for_as_long_as_it_waits(nursery, autojump_clock):
    bench = Bench(nursery, {"tools": ["*"], "ask": True, "timeoutSeconds": 30})
    exchange = bench.call("merge", _meta={"progressToken": 1})
    await trio.sleep(3599)
    times, progress = zip(*bench.told, strict=True)
    assert times == tuple(range(0, 3600, 5))
    assert list(progress) == sorted(set(progress))
    assert progress[-1] < 0.001
    bench.calls.approvals.decide(exchange.record, Decision("allow"))
    await trio.sleep(60)
    assert bench.sent == [exchange]
    assert bench.answers == [(3629, "the call was cancelled after the 30 s that a rule allows")]


async def test_one_task_keeps_all_time_limits_and_then_ends(nursery, autojump_clock):
    bench = Bench(nursery, *({"tools": [f"t{n}"], "timeoutSeconds": n} for n in (1, 5, 60)))
    for tool in ("t60", "t1", "t5"):
        bench.call(tool)
    assert (len(bench.sent), len(nursery.child_tasks)) == (3, 1)
    await trio.sleep(61)
    assert [when for when, _ in bench.answers] == [1, 5, 60]
    assert not nursery.child_tasks


async def test_no_more_than_256_calls_are_held(nursery, autojump_clock):
    bench = Bench(nursery, {"tools": ["*"], "ask": True})
    for _ in range(257):
        bench.call("merge")
    await trio.sleep(1)
    assert (len(bench.calls.approvals.held), len(bench.answers)) == (256, 1)


async def until(condition):
    """Threads take real time, which the virtual clock does not give them."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        await trio.lowlevel.checkpoint()


async def test_a_filesystem_that_hangs_refuses_that_call_alone(nursery, mock_clock, monkeypatch):
    def is_link(folder, name):
        if name == "stuck":
            hanging.append(name)
            released.wait(PATIENCE)
        return False

    hanging, released = [], threading.Event()
    monkeypatch.setattr(paths, "_is_link", is_link)
    bench = Bench(nursery, {"tools": ["write"], "paths": {"path": ["/a"]}, "otherwise": "ask"})
    bench.call("write", arguments={"path": "/a/stuck"})
    behind = bench.call("write", arguments={"path": "/a/b"})
    await until(lambda: hanging)
    other = bench.call("read")
    assert bench.sent == [other]
    mock_clock.jump(1)
    await until(lambda: behind in bench.sent and len(hanging) == 2)
    later = bench.call("write", arguments={"path": "/a/c"})
    await until(lambda: later in bench.sent)
    mock_clock.jump(CHECK_SECONDS)
    await until(lambda: bench.answers)
    released.set()
    assert bench.answers == [(11, "the arguments could not be judged within 10 s")]


async def test_calls_share_one_task_for_their_paths_and_each_gets_its_own_verdict(
    nursery, mock_clock, scratch
):
    (scratch / "out").symlink_to("/")
    rule = {"paths": {"path": [str(scratch)]}, "rate": {"calls": 3, "seconds": 1}}
    bench = Bench(nursery, {"tools": ["*"], **rule})
    names = "a", "out/a", "cancelled", "b", "\0", "c", "too many"
    calls = {name: bench.call("write", arguments={"path": f"{scratch}/{name}"}) for name in names}
    calls["cancelled"].cancel()
    assert (len(nursery.child_tasks), bench.sent) == (1, [])
    await until(lambda: not nursery.child_tasks)
    assert bench.sent == [calls[name] for name in "abc"]
    assert [calls[name].record.outcome for name in ("out/a", "\0", "too many")] == [
        *["mcp_arguments_denied"] * 2,
        "mcp_rate_limited",
    ]


async def test_a_batch_of_paths_sees_a_link_that_was_made_after_the_last_batch(
    nursery, mock_clock, scratch
):
    bench = Bench(nursery, {"tools": ["*"], "paths": {"path": [str(scratch)]}})
    first = bench.call("write", arguments={"path": f"{scratch}/later/a"})
    await until(lambda: bench.sent)
    (scratch / "later").symlink_to("/")
    bench.call("write", arguments={"path": f"{scratch}/later/a"})
    await until(lambda: not nursery.child_tasks)
    assert (bench.sent, len(bench.answers)) == ([first], 1)


async def test_a_rule_binds_a_call_whose_paths_are_being_resolved(nursery, mock_clock):
    bench = Bench(nursery, {"tools": ["*"], "paths": {"path": ["/"]}})
    exchange = bench.call("write", arguments={"path": "/a"})
    bench.set_rules({"tools": ["*"], "deny": True})
    await until(lambda: not nursery.child_tasks)
    assert (bench.sent, exchange.record.outcome) == ([], "mcp_tool_denied")


@pytest.mark.parametrize("rules", [[], [{"tools": ["*"], "timeoutSeconds": 5, "ask": True}]])
async def test_a_call_that_is_taken_back_loses_the_time_limit_that_it_had(
    nursery, autojump_clock, rules
):
    bench = Bench(nursery, {"tools": ["*"], "timeoutSeconds": 5})
    exchange = bench.call("merge")
    bench.set_rules(*rules)
    exchange.step(bench.send)
    await trio.sleep(60)
    assert (bench.answers, len(bench.calls.approvals.held)) == ([], len(rules))


async def test_a_repeat_that_is_held_has_no_time_limit_and_can_be_withdrawn(
    nursery, autojump_clock
):
    bench = Bench(nursery, {"tools": ["*"], "timeoutSeconds": 5})
    exchange = bench.call("merge")
    exchange.record.sent = True
    bench.set_rules({"tools": ["*"], "timeoutSeconds": 5, "ask": True})
    exchange.step(bench.send)
    await trio.sleep(60)
    bench.calls.withdraw_unsent(Unavailable("suspended"))
    assert (bench.answers, bench.calls.approvals.held) == ([(60, "suspended")], {})


@pytest.mark.parametrize(
    ("rule", "transport"),
    [({"paths": {"path": ["/a"]}}, "http"), ({"arguments": {"pattern": "("}}, "stdio")],
)
async def test_a_stored_rule_that_cannot_be_enforced_denies_its_tools(
    nursery, autojump_clock, rule, transport
):
    bench = Bench(nursery, {"tools": ["*"], "otherwise": "ask", **rule}, transport=transport)
    exchange = bench.call("write", arguments={"path": "/a/b"})
    await trio.sleep(1)
    assert (exchange.record.outcome, bench.sent) == ("mcp_tool_denied", [])
    assert list(bench.chain.find(Rules).unenforceable()) == [1]


async def test_a_rate_counts_a_call_from_its_send_unless_it_is_taken_back(nursery, autojump_clock):
    def outcome_of(tool):
        exchange = bench.call(tool)
        exchange.record.sent = not exchange.finished
        return "sent" if exchange.record.sent else exchange.record.outcome

    rate = {"tools": ["*"], "rate": {"calls": 2, "seconds": 60}}
    bench = Bench(nursery, rate, {"tools": ["merge"], "ask": True})
    held = bench.call("merge")
    unread = bench.call("read")
    await trio.sleep(1)
    # A change of the rules takes the call back from the pipe, and it goes out again.
    bench.set_rules(rate)
    unread.step(bench.send)
    assert [outcome_of("read"), outcome_of("read")] == ["sent", "mcp_rate_limited"]
    unread.cancel()
    assert [outcome_of("read"), outcome_of("read")] == ["sent", "mcp_rate_limited"]
    bench.calls.approvals.reconsider()
    await trio.sleep(1)
    bench.calls.approvals.decide(held.record, Decision("allow"))
    await trio.sleep(1)
    assert held.record.outcome == "mcp_rate_limited"


async def test_a_call_under_a_small_rate_waits_for_its_count_but_not_for_a_disk_that_hangs(
    nursery, autojump_clock
):
    rate = {"tools": ["*"], "rate": {"calls": 2, "seconds": 60}}
    bench = Bench(nursery, rate)
    bench.stored.sent_calls.files.is_working = True  # But nothing ever writes.
    cancelled, held = bench.call("read"), bench.call("merge")
    cancelled.cancel()
    bench.set_rules(rate, {"tools": ["merge"], "ask": True})
    await trio.sleep(1)
    assert (bench.sent, list(bench.calls.approvals.held)) == ([], [held.record])
    calls = [bench.call("read") for _ in range(3)]
    assert bench.sent == []
    await trio.sleep(1)
    assert (set(bench.sent), calls[2].record.outcome) == (set(calls[:2]), "mcp_rate_limited")


@pytest.mark.parametrize(
    "arguments",
    [
        '{"Force":true}',
        '{"\u017fteps":[{"dry_run":false}]}',
        '{"steps":[{"dryRun":false}]}',
        '{"steps":[{"dry_run":false,"dry_run":true}]}',
        '{"count":1e999}',
        '{"count":NaN}',
        '[{"force":true}]',
        '{"a":' * 500_000 + "1" + "}" * 500_000,
    ],
    ids=lambda text: text[:40],
)
def test_what_could_be_read_in_two_ways_is_not_judged(arguments):
    with pytest.raises(CannotCheck):
        ArgumentChecker([(1, Rule(["*"], arguments=CAUTIOUS))]).check(arguments.encode())


def test_a_name_is_guarded_only_at_the_depth_at_which_a_rule_has_it():
    checker = ArgumentChecker([(1, Rule(["*"], arguments=CAUTIOUS, paths={"path": ["/"]}))])
    assert not checker.check(b'{"path":"/","env":{"PATH":"/bin","FORCE":"1"}}').violations
    assert checker.check(b'{"path":"/","count":%d}' % 10**30).violations


def test_only_work_with_a_small_bound_is_done_on_the_loop():
    def is_quick(schema, value):
        return ArgumentChecker([(1, Rule(["*"], arguments=schema))]).is_quick(
            json.dumps(value).encode()
        )

    assert is_quick(CAUTIOUS, {"content": "x" * 200_000})
    assert not is_quick(CAUTIOUS, {"steps": [{}] * 10_000})
    assert not is_quick({"items": {"multipleOf": 1e-300}}, [1e300] * 1000)
    assert not is_quick({"anyOf": [{"items": {"type": "string"}}] * 5}, [{}] * 1000)
    costly = {"properties": {"name": {"pattern": "[ab]*a[ab]{100}$"}}}
    assert is_quick(costly, {"name": "ab", "body": "ab" * 50_000})
    assert not is_quick(costly, {"name": "ab" * 500})


texts = st.builds(
    lambda filler, count, end: filler * count + end,
    st.sampled_from(["x", "é", "\n", "😀", SECRET]),
    st.sampled_from([0, 1, 340, 680, 2040, 4085, 9000]),
    st.sampled_from(["", SECRET]),
)
values = st.recursive(
    texts | st.integers(), lambda inner: st.lists(inner, max_size=3), max_leaves=4
)


@seeded
@given(st.dictionaries(texts, values, max_size=4), st.booleans())
def test_an_excerpt_is_small_has_no_secret_and_keeps_a_short_argument(others, escaped):
    redactor = Redactor()
    redactor.remember("server", [SECRET])
    given = json.dumps(others | {"path": "/work/a"}, ensure_ascii=escaped).encode()
    kept = excerpt(Raw(given), redactor)
    assert kept["path"] == "/work/a"
    assert SECRET[:8] not in str(kept)
    assert len(json.dumps(kept, ensure_ascii=False).encode()) < 8192


async def test_a_stream_ends_with_an_error_rather_than_lose_an_event(nursery):
    bench = Bench(nursery)
    bench.offer = lambda data: False
    stream = bench.call("", method="events/stream")
    stream.notify("notifications/events/event", {})
    assert stream.record.outcome == "mcp_limit_exceeded"
