"""The tasks of one connection, and which session each belongs to.

A task is a call that the server has answered with an id, and goes on working on. The server sees
all sessions of a shared connection as one client, so only the daemon can keep their tasks apart.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Final, TypeAlias

import trio
from msgspec import Raw

from paddock_protocol import eras, limits, rawjson
from paddock_protocol.eras import Era, McpClient
from paddock_protocol.errors import INVALID_PARAMS, Refusal, RpcError
from paddock_protocol.jsonrpc import Reply
from paddock_protocol.rawjson import Members
from paddock_supervisor.base.tasks import do_nothing
from paddock_supervisor.upstream.calls import Call, Recipient, fingerprint

# A modern server answers requests about tasks only for a client that declares the extension.
_DAEMON_CLIENT: Final = McpClient(
    eras.MODERN_VERSION, {"extensions": rawjson.raw({eras.TASKS_EXTENSION: {}})}
)

_MOST_TASKS: Final = 4096
# The longest id or progress token that is kept.
_LONGEST_ID: Final = 4096
_FINAL_STATUSES: Final = ("completed", "failed", "cancelled")

CancelTask: TypeAlias = Callable[[str], None]


class Task:
    """`id` is None if it is too long to keep; the daemon then cannot ask about the task itself.

    `on_end` is called once: when the task is seen to end, is cancelled, or loses its connection.
    """

    def __init__(
        self, call: Call, session: Recipient, state: Members, era: Era, send_cancel: CancelTask
    ) -> None:
        task_id, token = rawjson.get_text(state, "taskId") or "", call.progress_token
        ttl = eras.seconds_of(state, "ttlMs" if era == "modern" else "ttl")
        self.id = task_id if len(task_id) <= _LONGEST_ID else None
        self.era = era
        self.call_id = call.id
        self.session = session
        self.progress_token = token if token and len(token) <= _LONGEST_ID else None
        self.expires = trio.current_time() + (limits.INPUT_SECONDS if ttl is None else ttl)
        self.ended = False
        self.on_end: Callable[[], None] = do_nothing
        self.restate_progress: Callable[[Members], Members] = dict
        self._send_cancel = send_cancel

    def cancel(self) -> None:
        """Ask the server to stop it. The harness learns of that from the task's status."""
        if not self.ended and self.id is not None:
            self._send_cancel(self.id)
        self.end()

    def end(self) -> None:
        on_end, self.on_end, self.ended = self.on_end, do_nothing, True
        on_end()

    def is_open_to(self, session: Recipient) -> bool:
        """A legacy task is bound to its session. A modern one can be taken up once that is gone."""
        owner = self.session
        if owner is session or self.era == "legacy":
            return owner is session
        return session.stateless if owner.stateless else owner.closed


class Tasks:
    """`start` sends a request of the daemon's own on the connection."""

    def __init__(self, start: Callable[[str, Members, McpClient], Call]) -> None:
        self._start = start
        self._by_id: dict[bytes, Task] = {}
        self._by_call: dict[int, Task] = {}
        self._working: set[Task] = set()
        # The tasks whose outcome no harness has fetched yet, whether or not they have ended.
        self.unfetched: set[Task] = set()

    def working_sessions(self) -> Iterator[Recipient]:
        """A task counts until it is seen to end, or its lifetime runs out."""
        now = trio.current_time()
        self._working -= {task for task in self._working if task.expires <= now}
        return (task.session for task in self._working)

    def has_results_to_fetch(self) -> bool:
        now = trio.current_time()
        return any(task.expires > now for task in self.unfetched)

    def find(self, task_id: str | None) -> Task | None:
        return None if task_id is None else self._by_id.get(fingerprint(task_id))

    def find_by_call(self, call_id: int) -> Task | None:
        return self._by_call.get(call_id)

    def is_open_to(self, session: Recipient, task_id: str | None, era: Era) -> bool:
        """A modern task that is unknown here may have been begun on an earlier connection."""
        task = self.find(task_id)
        return task.is_open_to(session) if task else era == "modern"

    def require_open_to(self, session: Recipient, task_id: str | None, era: Era) -> None:
        """Another session's task is refused in the same words as one that does not exist."""
        if not self.is_open_to(session, task_id, era):
            raise RpcError(INVALID_PARAMS, "this session has no task with that taskId")

    def ask(self, method: str, task_id: str) -> Call:
        """Send a `tasks/...` request in the daemon's own name."""
        return self._start(method, {"taskId": rawjson.raw(task_id)}, _DAEMON_CLIENT)

    def note_reply(self, call: Call, session: Recipient, reply: Reply) -> None:
        """Learn from a reply that a task has begun, has ended, or has been fetched."""
        result = reply.result_members()
        if not call.method.startswith("tasks/"):
            if begun := task_in(result):
                task = self._add(call, session, *begun)
                call.task = None if task.ended else task
        elif (known := self.find(call.task_id)) and (
            call.method == "tasks/result" or has_ended(result)
        ):
            self._end(known)
            # Only a legacy `tasks/get` reports the end without giving the outcome.
            if (known.era, call.method) != ("legacy", "tasks/get"):
                self.unfetched.discard(known)

    def note_late_reply(self, reply: Reply) -> bool:
        """If a call that was cancelled has become a task, cancel that too and return True."""
        begun = task_in(rawjson.members_or_none(reply.result))
        if begun and (task_id := rawjson.get_text(begun[0], "taskId")):
            self._send_cancel(task_id)
        return begun is not None

    def note_status(self, state: Members) -> None:
        if has_ended(state) and (task := self.find(rawjson.get_text(state, "taskId"))):
            self._end(task)

    def filter_page(self, session: Recipient, reply: Reply) -> Reply:
        """A page of `tasks/list`, without the tasks of other sessions."""
        result = rawjson.members_or_none(reply.result)
        if reply.error:
            return reply
        own = []
        for source in eras.array_in(result, "tasks"):
            task = self.find(rawjson.get_text(rawjson.members_or_none(source), "taskId"))
            if task and task.session is session:
                own.append(source)
        return Reply.of({**result, "tasks": own})

    def close(self) -> None:
        """The connection has closed. Who owns each task is still known afterwards."""
        for task in self._by_id.values():
            self._end(task)

    def _add(self, call: Call, session: Recipient, state: Members, era: Era) -> Task:
        if (key := fingerprint(rawjson.get_text(state, "taskId") or "")) in self._by_id:
            self._forget(key)
        elif len(self._by_id) >= _MOST_TASKS:
            ended = (key for key, task in self._by_id.items() if task not in self._working)
            self._forget(next(ended, None) or next(iter(self._by_id)))
        task = Task(call, session, state, era, self._send_cancel)
        self._by_id[key] = self._by_call[call.id] = task
        self._working.add(task)
        self.unfetched.add(task)
        self.note_status(state)
        return task

    def _send_cancel(self, task_id: str) -> None:
        def note_answer() -> None:
            call.refuse_questions()
            if isinstance(call.outcome, Reply):
                self.note_status(rawjson.members_or_none(call.outcome.result))

        with suppress(Refusal):
            call = self.ask("tasks/cancel", task_id)
            call.on_change = note_answer

    def _end(self, task: Task) -> None:
        self._working.discard(task)
        task.end()

    def _forget(self, key: bytes) -> None:
        task = self._by_id.pop(key)
        del self._by_call[task.call_id]
        self.unfetched.discard(task)
        self._end(task)


def task_in(result: Members) -> tuple[Members, Era] | None:
    """The state of the task that a call's result announces, and the era of its form."""
    is_modern = rawjson.get_text(result, "resultType") == "task"
    state = result if is_modern else rawjson.members_or_none(result.get("task"))
    if rawjson.get_text(state, "taskId") is None:
        return None
    return state, "modern" if is_modern else "legacy"


def has_ended(state: Members) -> bool:
    return rawjson.get_text(state, "status") in _FINAL_STATUSES


def task_id_of(params: Mapping[str, object]) -> str | None:
    given = params.get("taskId")
    return rawjson.get_text({"taskId": given}, "taskId") if isinstance(given, Raw) else None
