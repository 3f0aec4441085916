"""The control operations that ask a server for its tools: a check, a listing, and pins."""

import time
from typing import Any, Final, NamedTuple

import trio
from msgspec.structs import replace

from paddock_protocol import eras, pins, policy, rawjson, shapes
from paddock_protocol.errors import (
    METHOD_NOT_FOUND,
    AuthenticationRequired,
    ControlError,
    Fenced,
    Refusal,
    Unavailable,
)
from paddock_protocol.pins import Pin, PinChange, Pins
from paddock_protocol.remedies import Remedy, explain
from paddock_protocol.servers import Check, CheckedTool, CheckStatus, ToolListing, ToolVerdict
from paddock_supervisor.environment.server import ManagedServer
from paddock_supervisor.state.records import ServerRecord
from paddock_supervisor.upstream.calls import Question
from paddock_supervisor.upstream.connection import Connection
from paddock_supervisor.upstream.link import Link
from paddock_supervisor.upstream.listing import Listing, ListingRefused, Tool
from paddock_supervisor.upstream.states import State

_CACHING_SECONDS: Final = 1.0


class _Outcome(NamedTuple):
    """`cause` is why the server could not be asked, or else a warning. It is masked already."""

    status: CheckStatus
    tools: list[Tool]
    cause: str | None
    remedy: Remedy | None = None

    @property
    def message(self) -> str | None:
        return self.cause and explain(self.cause, self.remedy, "api")

    @property
    def as_data(self) -> dict[str, Any]:
        """The fields with which a client can word the remedy for its own reader."""
        return {"cause": self.cause, "remedy": self.remedy} if self.remedy else {}


class _CheckOwner:
    """Owns the connection to a disabled server, so that it is closed right after the check."""

    def ask(self, question: Question) -> None:
        question.refuse("no harness is there to answer")


class Inspection:
    """Asks a server for its tools, at the revision that it has when this is made."""

    def __init__(self, server: ManagedServer, *, may_start: bool = True) -> None:
        self._may_start = may_start
        self._why_unavailable = server.why_unavailable
        revision = server.revision
        self._record = revision.record
        self._links = revision.links
        self._listings = revision.listings
        self._judge = revision.chain.judge_tool
        self._stored = server.stored
        self._monitor = server.monitor
        self._redactor = server.monitor.secrets.redactor

    async def check(self) -> Check:
        outcome = await self._ask_server()
        allowed = [tool for tool in outcome.tools if self._judge(tool) == "allowed"]
        described = [CheckedTool(**self._describe(tool)) for tool in allowed]
        return Check(outcome.status, described, shapes.now(), outcome.message)

    async def list_tools(self) -> ToolListing:
        outcome = await self._ask_server()
        verdicts = [(tool, self._judge(tool)) for tool in outcome.tools]
        described = [
            ToolVerdict(
                **self._describe(tool),
                allowed=verdict == "allowed",
                verdict=verdict,
                effect=tool.effect,
            )
            for tool, verdict in verdicts
        ]
        return ToolListing(outcome.status, described, outcome.message, **outcome.as_data)

    async def pending_pins(self) -> Pins:
        if not self._listings.pinned:
            return self._pins_reply(None)
        current, outcome = await self.current_pins()
        report = self._pins_reply(current)
        if current is None:
            return replace(report, message=outcome.message, **outcome.as_data)
        return report

    async def approve_pins(self, digest: str) -> Pins:
        if not self._listings.pinned:
            raise shapes.InvalidField("digest", "there is nothing to approve while pinTools is off")
        current, outcome = await self.current_pins()
        chosen: list[PinChange] = []

        def approve(record: ServerRecord) -> ServerRecord:
            if current is None:
                why = outcome.cause or "the server cannot be asked"
                raise _conflict(record, why, outcome.remedy)
            if record.revision != self._record.revision:
                raise _conflict(record, "the server has changed")
            changes = pins.differences(record.pins or {}, current)
            everything = digest == pins.digest_of_all(changes)
            chosen.extend(change for change in changes if everything or change.digest == digest)
            if not chosen and not everything:
                raise _conflict(record, "this digest is not that of the current changes")
            names = {change.name for change in chosen}
            kept = {name: pin for name, pin in (record.pins or {}).items() if name not in names}
            return replace(record, pins=kept | {n: p for n, p in current.items() if n in names})

        if not await self._stored.amend(approve):
            raise ControlError("mcp_server_not_found", "the server has been removed")
        if chosen:
            names = ", ".join(change.name for change in chosen)
            self._monitor.report("pins.approved", f"approved: {names}")
        return self._pins_reply(current)

    async def _ask_server(self) -> _Outcome:
        redact = self._redactor.text
        owner = None if self._record.spec.enabled else _CheckOwner()
        began = time.perf_counter()
        try:
            listing = await (self._new_listing(owner) if self._may_start else self._known_listing())
        except AuthenticationRequired as failure:
            return _Outcome("authentication-required", [], redact(failure.cause), failure.remedy)
        except Fenced:
            return _Outcome("unavailable", [], "the server changed while it was asked; ask again")
        except Refusal as failure:
            explained = self._monitor.denials.explain(failure, began)
            cause = redact(explained.cause)
            if explained is not failure:
                # The reply to a check has no field for a remedy, so the status has to carry it.
                self._monitor.last_failure = type(failure)(cause, explained.remedy)
            return _Outcome("unavailable", [], cause, explained.remedy)
        finally:
            if owner:
                self._links.release(owner)
        return _Outcome("connected", listing.tools, redact(self._warnings(listing)) or None)

    async def _new_listing(self, owner: _CheckOwner | None) -> Listing:
        self._links.reset_backoff()
        return await self._links.use(eras.SHARED_CLIENT, owner, self._fetch, even_if_disabled=True)

    async def _known_listing(self) -> Listing:
        """The tools of an open connection, or else the remembered ones. This approves no pins."""
        if refusal := self._why_unavailable():
            raise refusal
        for connection in self._links.connections:
            if connection.state is State.READY:
                return await connection.tools.fetch()
        cached = await self._links.cached(eras.SHARED_CLIENT, None)
        reply = cached and cached.link.cache.reply(cached.peer, "tools/list", eras.SHARED_CLIENT)
        if not cached or not reply or reply.error:
            raise Unavailable("the server is not running, and a limited token cannot start it")
        listing = Listing(cached.peer.era)
        for source in rawjson.items(rawjson.members(reply.result)["tools"]):
            listing.add(source, headers_matter=False)
        return listing

    async def _fetch(self, link: Link, connection: Connection) -> Listing:
        try:
            listing = await self._listings.fetch(connection)
        except ListingRefused as refusal:
            # A server that has only prompts or resources is healthy.
            toolless = connection.peer is not None and "tools" not in connection.peer.capabilities
            if not toolless and refusal.reply.error_code != METHOD_NOT_FOUND:
                raise
            listing = Listing()
        # Wait for the cache to be written, since the daemon may be stopped right after a check.
        with trio.move_on_after(_CACHING_SECONDS):
            await link.cache.wait_until_refreshed()
        return listing

    def _warnings(self, listing: Listing) -> str:
        warnings = [f"tool {name} is left out: {why}" for name, why in listing.invalid.items()]
        if unmatched := policy.unmatched_names(self._record.spec.tool_policy, listing.by_name):
            warnings.append(f"these names in the policy match no tool: {', '.join(unmatched)}")
        if changed := [tool.name for tool in listing.tools if self._judge(tool) == "changed"]:
            warnings.append(f"these tools await approval: {', '.join(changed)}")
        return "; ".join(warnings)

    def _describe(self, tool: Tool) -> dict[str, Any]:
        definition = self._redactor.value(tool.definition())
        description, schema = definition.get("description"), definition.get("inputSchema")
        return {
            "name": self._redactor.shared.text(tool.name),
            "description": description if isinstance(description, str) else None,
            "input_schema": schema if isinstance(schema, dict) else {"type": "object"},
        }

    async def current_pins(self) -> tuple[dict[str, Pin] | None, _Outcome]:
        outcome = await self._ask_server()
        if outcome.status != "connected":
            return None, outcome
        tools = outcome.tools
        # A server may show more tools to a session that has a connection of its own.
        names = {tool.name for tool in tools}
        listings = filter(None, (connection.tools.kept for connection in self._links.connections))
        further = [tool for listing in listings for tool in listing.tools if tool.name not in names]
        return self._listings.pins_of([*tools, *further]), outcome

    def _pins_reply(self, current: dict[str, Pin] | None) -> Pins:
        changes = [] if current is None else pins.differences(self._listings.approved, current)
        return Pins(self._listings.pinned, pins.digest_of_all(changes), changes)


def _conflict(record: ServerRecord, why: str, remedy: Remedy | None = None) -> ControlError:
    details = {"currentRevision": record.revision}
    remedy = remedy or Remedy("approve_pins", record.spec.name)
    return ControlError("mcp_revision_conflict", f"cannot approve: {why}", details, remedy)
