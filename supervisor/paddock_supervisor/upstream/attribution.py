"""Finds the session that a server's message is for, if the message does not name one.

Theory of operation. Over stdio, a question or a log message names no call. It can only be for a
session that the server is working for, so it is delivered only if there is exactly one of those.
The server may be working for more sessions than have calls in flight:

- A server is free to ignore a cancellation, and one that heeds it sends nothing to say so. A call
  that was given up therefore counts until the server answers it, or for ten silent minutes.
- A task counts until it ends.

An open stream of events does not count. Its messages name it, and it may stay open for days.
"""

import itertools
import weakref
from collections.abc import Collection, Iterable, Iterator, KeysView
from typing import Final, NamedTuple

import trio

from paddock_protocol import eras, limits, rawjson
from paddock_protocol.rawjson import Members
from paddock_supervisor.upstream.calls import Call, PendingCalls, Recipient, fingerprint
from paddock_supervisor.upstream.tasks import Tasks

_GIVEN_UP_SECONDS: Final = 600.0
_MOST_ELICITATIONS: Final = 1024
_NO_WORK: Final = eras.LIST_METHODS | {eras.EVENT_STREAM}


class _GivenUp(NamedTuple):
    """The reference is weak: a session that has ended then counts as an unknown one."""

    session: "weakref.ref[Recipient]"
    until: float


class Attribution:
    def __init__(self, calls: PendingCalls, tasks: Tasks) -> None:
        self._calls = calls
        self._tasks = tasks
        self._given_up: dict[int, _GivenUp] = {}
        self._overflowed_until = 0.0
        # Whether a call that was given up has ever been dropped from the table unanswered.
        self._lost_track = False
        self._elicitations: dict[bytes, Recipient] = {}
        self.was_used = False
        # The session that has made every call so far. Asking for a list does not count.
        self.only_user: Recipient | None = None

    def note_call(self, session: Recipient, method: str) -> None:
        if session is not self.only_user and method not in eras.LIST_METHODS:
            self.only_user = None if self.was_used else session
            self.was_used = True

    def give_up(self, call: Call) -> None:
        """Record that nobody waits any longer for a call that the server has received."""
        if (session := call.session) is None or call.method in _NO_WORK:
            return
        self._drop_expired()
        if len(self._given_up) >= limits.CALLS_IN_FLIGHT:
            self._overflowed_until = self._given_up.pop(next(iter(self._given_up))).until
            self._lost_track = True
        until = trio.current_time() + _GIVEN_UP_SECONDS
        self._given_up[call.id] = _GivenUp(weakref.ref(session), until)

    def note_progress(self, call_id: int) -> None:
        if given_up := self._given_up.pop(call_id, None):
            self._given_up[call_id] = given_up._replace(
                until=trio.current_time() + _GIVEN_UP_SECONDS
            )

    def note_late_reply(self, call_id: int) -> bool:
        """Stop counting a call that was given up. Returns whether there was such a call."""
        return self._given_up.pop(call_id, None) is not None

    @property
    def given_up(self) -> KeysView[int]:
        self._drop_expired()
        return self._given_up.keys()

    @property
    def may_have_other_work(self) -> bool:
        """Whether the server may have work for which no call is in flight."""
        return self._lost_track or bool(self._given_up) or any(self._tasks.working_sessions())

    def candidates(self, *, for_question: bool = False) -> Collection[Recipient | None]:
        """The sessions that the server may be working for, up to two. None is an unknown one.

        A stateless harness that never answers a question has no way to say so, and would keep all
        other sessions from being asked. So while its call waits for an answer, a further question
        is taken to be for another session's call, if there is one.
        """
        sessions: Iterable[Recipient] = filter(self.newest_call, self._calls.by_session)
        if for_question:
            working = filter(self.newest_call, self._calls.by_session)
            present = itertools.filterfalse(self._is_gathering_answers, working)
            sessions = list(itertools.islice(present, 2)) or sessions
        found: set[Recipient | None] = set()
        for session in itertools.chain(sessions, self._sessions_without_calls()):
            found.add(session)
            if len(found) == 2:
                break
        return found

    def newest_call(self, session: Recipient | None) -> Call | None:
        """The call that a message for the session goes with, if it has one in flight."""
        if session is None or not (calls := self._calls.by_session.get(session)):
            return None
        parked = None
        for call in reversed(calls.values()):
            if call.method != eras.EVENT_STREAM:
                if not call.parked:
                    return call
                parked = parked or call
        return parked

    def note_url_elicitation(self, session: Recipient, elicitation: Members) -> None:
        """Record which session was asked to visit a URL, to notify it of the completion."""
        if (visit := rawjson.get_text(elicitation, "elicitationId")) is not None:
            if len(self._elicitations) >= _MOST_ELICITATIONS:
                del self._elicitations[next(iter(self._elicitations))]
            self._elicitations[fingerprint(visit)] = session

    def pop_elicitation_owner(self, completion: Members) -> Recipient | None:
        visit = rawjson.get_text(completion, "elicitationId") or ""
        return self._elicitations.pop(fingerprint(visit), None)

    def _is_gathering_answers(self, session: Recipient) -> bool:
        calls = self._calls.by_session[session].values()
        return session.stateless and all(call.parked for call in calls)

    def _sessions_without_calls(self) -> Iterator[Recipient | None]:
        self._drop_expired()
        if trio.current_time() < self._overflowed_until:
            yield None
        for given_up in self._given_up.values():
            yield given_up.session()
        yield from self._tasks.working_sessions()

    def _drop_expired(self) -> None:
        now = trio.current_time()
        old = itertools.takewhile(lambda entry: entry[1].until <= now, self._given_up.items())
        for call_id, _ in list(old):
            del self._given_up[call_id]
            self._lost_track = True
