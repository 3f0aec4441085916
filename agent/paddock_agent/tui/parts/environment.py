"""The Environment as the last poll found it, and why a change to it failed."""

import asyncio
from typing import Final, NamedTuple

from msgspec.structs import replace

from paddock_agent.client import AsyncClient, PaddockError
from paddock_agent.frontend import wording
from paddock_agent.frontend.errors import UsageError
from paddock_protocol import remedies
from paddock_protocol.calls import Approval, CallInFlight, Mark
from paddock_protocol.errors import ControlError
from paddock_protocol.servers import Server
from paddock_protocol.shapes import now
from paddock_protocol.status import Lock, ServerStatus, Status

CONFLICT: Final = "mcp_revision_conflict"
_TIMEOUT_SECONDS: Final = 5
_POLLS_BETWEEN_MEASURES: Final = 15

Problem = PaddockError | ControlError | UsageError
PROBLEMS: Final = (PaddockError, ControlError, UsageError)


class ServerView(NamedTuple):
    """A server's definition, with its status."""

    server: Server
    status: ServerStatus

    @property
    def id(self) -> str:
        return self.server.id

    @property
    def name(self) -> str:
        return self.server.name


class EnvironmentView:
    """The polled state. While the daemon is unreachable it is kept, and `outage` says why."""

    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self.status: Status | None = None
        self.servers: dict[str, ServerView] = {}
        self.approvals: list[Approval] = []
        self.calls: list[CallInFlight] = []
        self.marks: list[Mark] = []
        self.outage: str | None = None
        self._brief: Status | None = None
        self._polls_to_measure = 0
        # Of two polls at once, the older could end last and overwrite the newer one's data.
        self._lock = asyncio.Lock()

    @property
    def epoch(self) -> object:
        """This changes with a restart or a fork, after which a feed may count from 1 again."""
        return self.status and (self.status.started_at, self.status.environment_id)

    async def refresh(self) -> None:
        try:
            async with self._lock, asyncio.timeout(_TIMEOUT_SECONDS):
                await self._fetch()
            self.outage = None
        except PaddockError as error:
            self.outage = error.explain("operator")
        except TimeoutError:
            self.outage = f"the daemon has not answered for {_TIMEOUT_SECONDS} s"

    async def _fetch(self) -> None:
        """While nothing happens, a poll is one request, for which no server is measured."""
        brief = await self._client.get_status(usage=False)
        self._polls_to_measure -= 1
        before = self._brief if self._polls_to_measure > 0 and not self.outage else None
        if before and self.status and before.servers == brief.servers:
            status = replace(brief, servers=self.status.servers)
            # A call that is not held can change its state without an event.
            if brief.last_seq and brief.last_seq == before.last_seq and self._all_calls_are_held():
                self.status = status
                return
        else:
            status = await self._client.get_status()
            self._polls_to_measure = _POLLS_BETWEEN_MEASURES
        await self._fetch_the_rest(status)
        self._brief = brief

    def _all_calls_are_held(self) -> bool:
        return all(call.state == "held" for call in self.calls)

    async def _fetch_the_rest(self, status: Status) -> None:
        definitions = {key: view.server for key, view in self.servers.items()}
        known = {(server.id, server.revision) for server in definitions.values()}
        # A definition comes with its last check, which can be large, so it is not polled.
        if known != {(server.id, server.revision) for server in status.servers}:
            definitions = {server.id: server for server in await self._client.list_servers()}
        self.calls = await self._client.list_calls()
        held = {call.id for call in self.calls if call.state == "held"}
        marks = await self._client.list_marks()
        # A new mark can change why a call is held.
        if held != {approval.id for approval in self.approvals} or marks != self.marks:
            self.approvals, self.marks = await self._client.list_approvals(), marks
        self.status = status
        ordered = sorted(status.servers, key=lambda each: each.name)
        self.servers = {
            s.id: ServerView(definitions[s.id], s) for s in ordered if s.id in definitions
        }

    def explain(self, problem: Problem) -> str:
        if isinstance(problem, UsageError):
            return str(problem)
        if problem.code == "environment_busy" and self.status and self.status.lock.holders:
            return (
                f"Nothing was changed. {describe_lock(self.status.lock)} "
                "If its holder is gone, `paddock release` ends it."
            )
        if problem.code == CONFLICT:
            return "Nothing was changed: someone else changed this meanwhile. Look, and try again."
        if isinstance(problem, PaddockError):
            return problem.explain("operator")
        return remedies.explain(problem.cause, problem.remedy, "operator")


def describe_lock(lock: Lock) -> str:
    left = wording.duration(max(holder.expires_at for holder in lock.holders) - now())
    holder = "A Run (a stretch of agent work)" if lock.state == "run" else "A rollback"
    if label := next((each.label for each in lock.holders if each.label), None):
        holder = f"A Run ({label})"
    return f"{holder} locks the servers' definitions until it ends, or for {left} unless renewed."
