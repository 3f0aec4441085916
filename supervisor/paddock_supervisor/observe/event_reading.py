"""Answers a query of the audit trail. The files are read in a thread, a segment at a time.

Without a filter, each `seq` in the range of a reply is accounted for: by its event, or by a mark of
type `missed`. With one there are no such marks, since nobody knows what the missing events were.
"""

import fnmatch
import heapq
import math
import os
import re
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Final

import msgspec
from msgspec.structs import replace

from paddock_protocol.shapes import now
from paddock_protocol.status import Event, EventQuery
from paddock_supervisor.observe.event_files import Partition, seq_of
from paddock_supervisor.observe.event_search import LineSearch
from paddock_supervisor.observe.event_store import EventStore
from paddock_supervisor.observe.events import AuditTrail
from paddock_supervisor.observe.pages import first_page

_USUAL_REPLY: Final = 5000
_LARGEST_REPLY: Final = 20_000
_BEYOND_REPLY: Final = "they do not fit in this reply; order=oldest pages through all that are kept"


def read_events(trail: AuditTrail, query: EventQuery) -> AsyncGenerator[list[Event], None]:
    """Yields pages. With `follow`, they end at a fork or when the daemon stops."""
    resumes = query.follow and query.after and not query.limit
    from_oldest = bool(resumes) or query.order == "oldest"
    if query.follow and query.after > trail.last_seq:
        query = replace(query, after=0)  # That number is from a trail that is gone.
    # The store is chosen at once, so that a fork never shows its events to a reader of the parent.
    return _pages(trail, _TrailPosition(trail.store, query), query.follow, from_oldest)


async def _pages(
    trail: AuditTrail, cursor: "_TrailPosition", follow: bool, from_oldest: bool
) -> AsyncGenerator[list[Event], None]:
    await trail.flush()
    last = trail.readable_seq
    room = cursor.limit if from_oldest and not follow else math.inf
    if not from_oldest and (page := await trail.read(cursor.seek_newest, last)):
        yield page
    while trail.store is cursor.store and room > 0:
        last = trail.readable_seq if follow else last
        if cursor.after < last:
            if page := await trail.read(cursor.next_page, last, min(room, _LARGEST_REPLY)):
                room -= len(page)
                yield page
        elif not follow or (trail.is_stopping and last == trail.last_seq):
            break
        else:
            await trail.wait_for_write()


class _TrailPosition:
    """A reader's place in the files. Its methods block, and look at no event later than `last`."""

    def __init__(self, store: EventStore, query: EventQuery) -> None:
        self.store = store
        self.after = query.after
        self.limit = min(query.limit or _USUAL_REPLY, _LARGEST_REPLY)
        self._query = query
        self._tests = _tests(query)
        # The events of a partition up to this `seq` do not match, or do not fit in the reply.
        self._skipped: dict[Partition, int] = {}

    def seek_newest(self, last: int) -> list[Event]:
        """Moves to the first of the newest matches. If they all fit in a page, returns them."""
        if not self._query.limit and not self._tests:
            # Each partition has its own limit, so that calls do not push the changes out.
            for partition in self.store.partitions if last - self.after > self.limit else ():
                newest = partition.read(self.after, last, backward=True)
                if left_out := next(islice(newest, self.limit, None), None):
                    self._skipped[partition] = left_out.seq
            return []
        newest = islice(self._select(last, backward=True), self.limit)
        page = first_page(newest)
        if oldest := deque(newest, maxlen=1):
            self.after = oldest[0].seq - (oldest[0].missed or 1)
            return []
        self.after = max(self.after, last)
        return page[::-1]

    def next_page(self, last: int, most: int) -> list[Event]:
        events = self._select(last)
        page = first_page(islice(events, most))
        following = next(events, None)
        if following and following.seq == page[-1].seq:
            page.append(following)  # One of the two is damaged, and no later page would have it.
        self.after = page[-1].seq if following else last
        return page

    def _select(self, last: int, *, backward: bool = False) -> Iterator[Event]:
        needs_marks = not self._tests or self._query.type == "missed"
        read = self._read if needs_marks else self._search
        streams = [read(partition, last, backward) for partition in self.store.partitions]
        events: Iterator[Event] = heapq.merge(*streams, key=seq_of, reverse=backward)
        if not needs_marks:
            return events
        events = _with_marks(self.store, events, self.after, last, backward)
        if self._skipped:
            events = _explain_marks(events, max(self._skipped.values()))
        return self._matching(events)

    def _read(
        self, partition: Partition, last: int, backward: bool, search: LineSearch | None = None
    ) -> Iterator[Event]:
        after = max(self.after, self._skipped.get(partition, 0))
        return partition.read(after, last, backward=backward, search=search)

    def _search(self, partition: Partition, last: int, backward: bool) -> Iterator[Event]:
        """Remembers how far it came, so that the next page does not search the same files again."""
        skipped = {} if backward else self._skipped
        search = LineSearch(_texts(self._query), self._query.since)
        for event in self._matching(self._read(partition, last, backward, search)):
            skipped[partition] = event.seq - 1
            yield event
        skipped[partition] = last

    def _matching(self, events: Iterator[Event]) -> Iterator[Event]:
        for test in self._tests:
            events = filter(test, events)
        return events


def _with_marks(
    store: EventStore, events: Iterable[Event], after: int, last: int, backward: bool
) -> Iterator[Event]:
    start, end = (last + 1, after) if backward else (after, last + 1)
    time = now()
    mark = partial(Event, type="missed", environment_id=store.environment_id)
    for event in events:
        if (missed := abs(event.seq - start) - 1) > 0:
            yield mark(max(event.seq, start) - 1, event.time, missed=missed)
        elif missed:
            store.note_repeat(event.seq)
        yield event
        start, time = event.seq, event.time
    if after < last and (missed := abs(end - start) - 1):
        yield mark(max(end, start) - 1, time, missed=missed)


def _explain_marks(events: Iterable[Event], last_cut: int) -> Iterator[Event]:
    for event in events:
        is_cut = event.missed and not event.message and event.seq - event.missed < last_cut
        yield replace(event, message=_BEYOND_REPLY) if is_cut else event


def _tests(query: EventQuery) -> list[Callable[[Event], object]]:
    tests: list[Callable[[Event], object]] = []
    if server := query.server:
        tests.append(lambda event: server in (event.server, event.server_id))
    if since := query.since:
        tests.append(lambda event: event.time >= since)
    if run := query.run:
        tests.append(lambda event: run in (event.runs or ()))
    if project := query.project and os.path.normpath(query.project):
        tests.append(lambda event: event.caller and event.caller.project == project)
    if parent_pid := query.parent_pid:
        tests.append(lambda event: event.caller and event.caller.parent_pid == parent_pid)
    if query.type:
        is_type = re.compile(fnmatch.translate(query.type)).match
        tests.append(lambda event: is_type(event.type))
    if tool := query.tool:
        is_tool = re.compile(fnmatch.translate(tool)).match
        tests.append(lambda e: e.tool is not None and (e.tool == tool or is_tool(e.tool)))
    if query.mentions:
        spelled = _as_in_json(query.mentions)
        tests.append(lambda event: spelled in msgspec.json.encode(event))
    return tests


def _texts(query: EventQuery) -> list[bytes]:
    """Texts that must appear in the line of any event that matches."""
    globs = [glob.partition("[")[0] for glob in (query.type, query.tool) if glob]
    literals = [literal for glob in globs for literal in re.split(r"[*?]", glob)]
    parts = query.mentions, query.parent_pid and str(query.parent_pid), *literals
    wholes = query.server, query.run, query.project and os.path.normpath(query.project)
    return [
        *(msgspec.json.encode(text) for text in wholes if text),
        *(_as_in_json(text) for text in parts if text),
    ]


def _as_in_json(text: str) -> bytes:
    return msgspec.json.encode(text)[1:-1]
