"""Answers a query of the audit trail. The files are read in a thread, a segment at a time.

Without a filter, each `seq` in the range of a reply is accounted for: by its event, or by a mark of
type `missed`. With one there are no such marks, since nobody knows what the missing events were.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import islice, takewhile
from operator import attrgetter
from typing import Final

import msgspec
import trio
from msgspec.structs import replace

from paddock_protocol.shapes import now
from paddock_protocol.status import Event, EventQuery
from paddock_supervisor.observe.event_store import EventStore
from paddock_supervisor.observe.events import AuditTrail

_USUAL_REPLY: Final = 5000
_LARGEST_REPLY: Final = 20_000
_BEYOND_REPLY: Final = "they do not fit in this reply; order=oldest pages through all that are kept"

_seq: Final = attrgetter("seq")


async def read_events(trail: AuditTrail, query: EventQuery) -> list[Event]:
    await trail.settle()
    return await trio.to_thread.run_sync(_page, trail.store, query, trail.settled_seq)


class EventFollower:
    """A reader's place in the trail. One that resumes or falls behind is served from the files."""

    def __init__(self, trail: AuditTrail, query: EventQuery) -> None:
        self._trail = trail
        self._store = trail.store
        # A place beyond the end is from a trail that is gone, so all of this one is news.
        self._query = replace(query, after=0) if query.after > trail.last_seq else query
        if query.after and not query.limit:
            self._go_on_from(self._query.after)
        self._has_begun = False

    async def next_entries(self) -> list[Event] | None:
        """None after a fork."""
        trail = self._trail
        if not self._has_begun:
            self._has_begun = True
            await trail.settle()
        while trail.store is self._store:
            query, last = self._query, trail.settled_seq
            if last <= query.after:
                self._go_on_from(query.after)
                await trail.wait_for_news()
                continue
            events = await trio.to_thread.run_sync(_page, self._store, query, last)
            is_cut = query.order == "oldest" and len(events) >= _count(query)
            self._go_on_from(events[-1].seq if is_cut else last)
            if events:
                return events
        return None

    def _go_on_from(self, seq: int) -> None:
        self._query = replace(self._query, after=seq, order="oldest", limit=None)


def _count(query: EventQuery) -> int:
    return min(query.limit or _USUAL_REPLY, _LARGEST_REPLY)


def _page(store: EventStore, query: EventQuery, last: int) -> list[Event]:
    after, count, tests = query.after, _count(query), _tests(query)
    backward = query.order == "newest"
    shares = [share for share in store.shares if share.last_seq > after]
    streams = [_up_to(last, share.read(after, newest_first=backward), backward) for share in shares]
    if backward and not tests and not query.limit:
        return _newest_of_each(streams, after, last)
    events: Iterable[Event] = heapq.merge(*streams, key=_seq, reverse=backward)
    if not tests or query.type == "missed":
        events = _with_marks(events, after, last, backward)
    for test in tests:
        events = filter(test, events)
    return sorted(islice(events, count), key=_seq)


def _up_to(last: int, events: Iterator[Event], backward: bool) -> Iterator[Event]:
    return (filter if backward else takewhile)(lambda event: event.seq <= last, events)


def _newest_of_each(streams: list[Iterator[Event]], after: int, last: int) -> list[Event]:
    """So that calls do not push the changes out of a reply, either."""
    parts = [list(islice(stream, _USUAL_REPLY)) for stream in streams]
    left_out = [event.seq for stream in streams for event in islice(stream, 1)]
    events = _with_marks(sorted((e for part in parts for e in part), key=_seq), after, last, False)
    return [
        replace(event, message=_BEYOND_REPLY)
        if event.missed
        and not event.message
        and event.seq - event.missed < max(left_out, default=0)
        else event
        for event in events
    ]


def _with_marks(events: Iterable[Event], after: int, last: int, backward: bool) -> Iterator[Event]:
    start, end = (last + 1, after) if backward else (after, last + 1)
    time = now()
    for event in events:
        if missed := abs(event.seq - start) - 1:
            yield Event(max(event.seq, start) - 1, event.time, "missed", missed=missed)
        yield event
        start, time = event.seq, event.time
    if after < last and (missed := abs(end - start) - 1):
        yield Event(max(end, start) - 1, time, "missed", missed=missed)


def _tests(query: EventQuery) -> list[Callable[[Event], object]]:
    tests: list[Callable[[Event], object]] = []
    if server := query.server:
        tests.append(lambda event: server in (event.server, event.server_id))
    if since := query.since:
        tests.append(lambda event: event.time >= since)
    if run := query.run:
        tests.append(lambda event: run in (event.runs or ()))
    if kind := query.type:
        tests.append(lambda event: fnmatchcase(event.type, kind))
    if tool := query.tool:
        tests.append(lambda e: e.tool is not None and (e.tool == tool or fnmatchcase(e.tool, tool)))
    if query.mentions:
        spelled = msgspec.json.encode(query.mentions)[1:-1]
        tests.append(lambda event: spelled in msgspec.json.encode(event))
    return tests
