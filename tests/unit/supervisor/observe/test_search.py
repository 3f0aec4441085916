"""A search of the trail gives what filtering all of its events would give."""

import random
from datetime import timedelta
from fnmatch import fnmatchcase

import msgspec
import pytest

from paddock_protocol.callers import Caller
from paddock_protocol.shapes import now
from paddock_protocol.status import Event, EventQuery
from paddock_supervisor.base.redaction import Redactor
from paddock_supervisor.observe.event_reading import read_events
from paddock_supervisor.observe.events import AuditTrail, TrailOptions

BEGAN = now()
NAMES = ["git", "git2", "a", 'say "a"', "日本", "line\nfeed", "12"]
PIDS = [1, 12, 123]


@pytest.fixture
def trail(scratch, nursery):
    trail = AuditTrail(Redactor(), TrailOptions(512 * 1024))
    trail.open(scratch / "audit", "local")
    nursery.start_soon(trail.run)
    return trail


def add_calls(trail, chance, count):
    for _ in range(count):
        seq, (server, tool, folder) = trail.last_seq + 1, chance.choices(NAMES, k=3)
        # The clock is sometimes set far ahead, and then back again.
        time = BEGAN + timedelta(seconds=seq + 5000 * (chance.random() < 0.005))
        caller = Caller("session", parent_pid=chance.choice(PIDS), project=f"/{folder}")
        trail.add_call(Event(seq, time, "tool.called", server=server, tool=tool, caller=caller))


async def found(trail, **query):
    return [event async for page in read_events(trail, EventQuery(**query)) for event in page]


def a_filter(chance):
    name, pid = chance.choice(NAMES), chance.choice(PIDS)
    since = BEGAN + timedelta(seconds=chance.randrange(2000))
    spelled = msgspec.json.encode(name)[1:-1]
    filters = [
        ("server", name, lambda event: event.server == name),
        ("tool", f"*{name}", lambda event: fnmatchcase(event.tool, f"*{name}")),
        ("project", f"/{name}/", lambda event: event.caller.project == f"/{name}"),
        ("parent_pid", pid, lambda event: event.caller.parent_pid == pid),
        ("since", since, lambda event: event.time >= since),
        ("mentions", name, lambda event: spelled in msgspec.json.encode(event)),
    ]
    return chance.choice(filters)


async def test_any_filters_find_the_same_events_while_the_trail_grows(trail):
    chance, matches = random.Random(1), 0
    for _ in range(8):
        add_calls(trail, chance, 150)
        everything = await found(trail)
        for _ in range(15):
            filters = {each[0]: each for each in [a_filter(chance) for _ in range(2)]}.values()
            expected = [event for event in everything if all(test(event) for *_, test in filters)]
            assert await found(trail, **{key: value for key, value, _ in filters}) == expected
            matches += len(expected)
    assert matches > 1000


async def test_a_segment_that_is_damaged_after_a_search_is_checked_again(trail, scratch):
    add_calls(trail, random.Random(1), 600)
    before = await found(trail, server="git")
    segment, victim = min(scratch.rglob("calls-*.jsonl")), before[2]
    segment.write_bytes(segment.read_bytes().replace(b'"seq":%d,' % victim.seq, b'"seq":99999,'))
    assert await found(trail, server="git") == [event for event in before if event != victim]
    assert await found(trail, type="audit.damaged")
