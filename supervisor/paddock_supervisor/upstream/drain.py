"""A connection that has been replaced, as for new credentials, and finishes the work that it has.

Theory of operation. The connection gets no new work, and is closed as soon as its calls and tasks
have ended, or after 30 seconds. Until then, a request about one of its tasks still goes to it.

A task's outcome is lost with the process, but its harness may not fetch it for a long time, and
the next process cannot start until this one is gone. So the daemon fetches the outcome itself, and
keeps the server's replies for an hour, to answer from once the connection has closed.
"""

from contextlib import suppress
from typing import Final

import trio
from msgspec import Raw

from paddock_protocol import rawjson
from paddock_protocol.errors import INVALID_PARAMS, Refusal, RpcError
from paddock_protocol.jsonrpc import Reply
from paddock_supervisor.base.budget import Share, no_room
from paddock_supervisor.upstream.calls import Recipient
from paddock_supervisor.upstream.connection import Connection
from paddock_supervisor.upstream.tasks import Task, has_ended

_DRAIN_SECONDS: Final = 30.0
_KEEP_SECONDS: Final = 3600.0
_CALL_POLL_SECONDS: Final = 0.1
_TASK_POLL_SECONDS: Final = 0.5


class Drain:
    """What is still unfinished after the 30 seconds fails with `cause`."""

    def __init__(self, connection: Connection, cause: Refusal, *, is_process: bool) -> None:
        self.connection = connection
        self._cause = cause
        self._is_process = is_process
        self._share = Share(connection.budget)
        self._unfinished = set(connection.tasks.unfetched)
        # For each task that has ended, the server's reply to each method that fetches from it.
        self._replies: dict[Task, dict[str, Reply]] = {}
        self._scope = trio.CancelScope()

    @property
    def _is_open(self) -> bool:
        return self.connection.ending is None

    async def run(self) -> None:
        """Finish the work, close the connection, and then keep the replies for an hour."""
        try:
            with self._scope:
                with trio.move_on_after(_DRAIN_SECONDS):
                    await self._finish_work()
                self.connection.close(self._cause)
                if self._replies or self._unfinished:
                    await trio.sleep(_KEEP_SECONDS)
        finally:
            self._share.release(self._share.size)

    def stop(self, cause: Refusal, *, graceful: bool = True) -> None:
        self._scope.cancel()
        self.connection.close(cause, graceful=graceful)

    def task_of(self, session: Recipient, task_id: str | None) -> Task | None:
        """The session's task with that id, if requests about it are to be answered here."""
        task = self.connection.tasks.find(task_id)
        if task is None or not task.is_open_to(session):
            return None
        if self._is_open or task in self._replies:
            return task
        # A remote server's modern task belongs to no connection, so the next one can reach it.
        is_lost = self._is_process or task.era == "legacy"
        return task if is_lost and task in self._unfinished else None

    def answer(self, task: Task, method: str) -> Reply | None:
        """The answer to a request about a task. None if the connection itself is to be asked."""
        if task not in self._replies:
            if self._is_open:
                return None
            raise self._cause.copy()
        if reply := self._replies[task].get(method):
            return reply
        if task.era == "legacy":
            raise RpcError(INVALID_PARAMS, "the task has already ended")
        return Reply.of({"resultType": "complete"})

    def states_of(self, session: Recipient) -> list[Raw]:
        """The session's ended tasks, as `tasks/list` would give them."""
        own = (kept["tasks/get"] for task, kept in self._replies.items() if task.session is session)
        return [reply.result for reply in own if not reply.error]

    async def _finish_work(self) -> None:
        connection = self.connection
        while self._is_open:
            for task in list(self._unfinished):
                with suppress(Refusal):
                    await self._fetch_if_ended(task)
            # A call that was in flight may have become a task.
            self._unfinished |= connection.tasks.unfetched - self._replies.keys()
            if not self._unfinished and not connection.usage.has_requests_that_end():
                return
            await trio.sleep(_TASK_POLL_SECONDS if self._unfinished else _CALL_POLL_SECONDS)

    async def _fetch_if_ended(self, task: Task) -> None:
        if task.id is None:
            return
        tasks = self.connection.tasks
        reply = await tasks.ask("tasks/get", task.id).result()
        state = rawjson.members_or_none(reply.result)
        if not reply.error and not has_ended(state):
            return
        tasks.note_status(state)
        replies = {"tasks/get": reply}
        if task.era == "legacy":
            replies["tasks/result"] = await tasks.ask("tasks/result", task.id).result()
        if not self._share.take(sum(len(r.result) + len(r.error) for r in replies.values())):
            replies = dict.fromkeys(replies, Reply.failure(no_room("the task's result")))
        self._replies[task] = replies
        self._unfinished.remove(task)
