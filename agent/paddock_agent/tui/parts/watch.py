"""The Environment as it was last seen, and why something could not be done to it."""

import asyncio
from typing import Final, NamedTuple

import click

from paddock_agent.cli.support import wording
from paddock_agent.client import AsyncClient, PaddockError
from paddock_protocol.calls import Approval, CallInFlight
from paddock_protocol.errors import ControlError
from paddock_protocol.servers import Server
from paddock_protocol.shapes import now
from paddock_protocol.status import Lock, ServerStatus, Status

CONFLICT: Final = "mcp_revision_conflict"
_PATIENCE_SECONDS: Final = 5

Problem = PaddockError | ControlError | click.UsageError
PROBLEMS: Final = (PaddockError, ControlError, click.UsageError)


class Seen(NamedTuple):
    """A server's definition, and how it does."""

    server: Server
    status: ServerStatus


class Watch:
    """What was seen last stays while the daemon is away. `outage` then says why it is."""

    def __init__(self, client: AsyncClient) -> None:
        self._client = client
        self.status: Status | None = None
        self.servers: dict[str, Seen] = {}
        self.approvals: list[Approval] = []
        self.calls: list[CallInFlight] = []
        self.outage: str | None = None
        # Of two looks at once, the older could end last, and bring back what is gone.
        self._turn = asyncio.Lock()

    @property
    def epoch(self) -> object:
        """Changes with a restart or a fork, after which a feed may count from 1 again."""
        return self.status and (self.status.started_at, self.status.environment_id)

    async def look(self) -> None:
        try:
            async with self._turn, asyncio.timeout(_PATIENCE_SECONDS):
                await self._look()
            self.outage = None
        except PaddockError as error:
            self.outage = error.message
        except TimeoutError:
            self.outage = f"the daemon has not answered for {_PATIENCE_SECONDS} s"

    async def _look(self) -> None:
        status = await self._client.get_status()
        definitions = {key: seen.server for key, seen in self.servers.items()}
        known = {(server.id, server.revision) for server in definitions.values()}
        # A definition comes with its last check, which can be large, so it is not polled.
        if known != {(server.id, server.revision) for server in status.servers}:
            definitions = {server.id: server for server in await self._client.list_servers()}
        self.calls = await self._client.list_calls()
        held = {call.id for call in self.calls if call.state == "held"}
        if held != {approval.id for approval in self.approvals}:
            self.approvals = await self._client.list_approvals()
        self.status = status
        ordered = sorted(status.servers, key=lambda each: each.name)
        self.servers = {s.id: Seen(definitions[s.id], s) for s in ordered if s.id in definitions}

    def explain(self, problem: Problem) -> str:
        code = None if isinstance(problem, click.UsageError) else problem.code
        if code == "environment_busy" and self.status and self.status.lock.holders:
            return (
                f"Nothing was changed. {describe_lock(self.status.lock)} "
                "If its holder is gone, `paddock release` ends it."
            )
        if code == CONFLICT:
            return "Nothing was changed: someone else changed this meanwhile. Look, and try again."
        return problem.message


def describe_lock(lock: Lock) -> str:
    left = wording.span(max(holder.expires_at for holder in lock.holders) - now())
    holder = "A Run (a stretch of agent work)" if lock.state == "run" else "A rollback"
    return f"{holder} locks the servers' definitions until it ends, or for {left} unless renewed."
