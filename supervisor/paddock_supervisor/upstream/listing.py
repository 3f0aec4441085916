"""Reads a server's lists from all of their pages, and keeps a connection's list of tools.

A listing can be megabytes long. Concurrent requests therefore share one listing and one encoded
answer, and a large listing counts against the budget until it is garbage collected.
"""

import hashlib
import math
import weakref
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any, Final, Self

import trio
from msgspec import Raw

from paddock_protocol import downgrades, eras, headers, limits, pins, rawjson
from paddock_protocol.eras import SHARED_CLIENT, Era, McpClient
from paddock_protocol.errors import LimitExceeded, Refusal, Unavailable
from paddock_protocol.jsonrpc import Reply
from paddock_protocol.rawjson import BadJson, Members
from paddock_protocol.rules import Effect, effect_of
from paddock_supervisor.base.budget import Budget, Share, no_room, too_large
from paddock_supervisor.observe.server_log import ServerLog
from paddock_supervisor.upstream.calls import Call

# The member of each list's result that holds its items.
ITEMS_OF: Final = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}

_ANNOTATION: Final = headers.ANNOTATION.encode()
_TRIES: Final = 3
_MOST_ITEMS: Final = 65536
_LARGEST_TOOL: Final = 4 * limits.MIB
_OVERHEAD_OF_A_TOOL: Final = 512
_UNCOUNTED_BYTES: Final = 256 * 1024
_BYTES_BETWEEN_CHECKPOINTS: Final = 256 * 1024
# Requests whose `_meta` differs only in keys with these prefixes can share a listing.
_IRRELEVANT_META: Final = ("io.modelcontextprotocol/", "progressToken", "trace", "baggage")


class ListingRefused(Unavailable):
    """The server answered a request for a list with an error, which is kept as `reply`."""

    reply: Reply

    def copy(self) -> "ListingRefused":
        refusal = ListingRefused(self.cause)
        refusal.reply = self.reply
        return refusal


class Pages:
    """Iterates over the items of each page of a list. The first page is asked for at once.

    `size` and `count` are the bytes, and the items and pages, that have been read so far. `fields`
    are the other members of the results, merged as if the list had come in one page.
    """

    def __init__(
        self, start: Callable[[str, Members], Call], method: str, params: Members, era: Era
    ) -> None:
        self.method = method
        self.era = era
        self.size = self.count = 0
        self.fields: Members = {}
        self.fresh_until = math.inf
        self._start = start
        self._params: Members | None = params
        self._cursors: set[str] = set()
        self._first: Call | None = start(method, params)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Raw]:
        if self._params is None:
            raise StopAsyncIteration
        call, self._first = self._first or self._start(self.method, self._params), None
        page, items = self._parse(await call.result())
        cursor = self._take_cursor(page)
        self._params = None if cursor is None else {**self._params, "cursor": cursor}
        self._merge_fields(page)
        return items

    def _parse(self, reply: Reply) -> tuple[Members, list[Raw]]:
        key = ITEMS_OF[self.method]
        if reply.error:
            refusal = ListingRefused(f"the server refused {self.method}: {reply.error_message}")
            refusal.reply = reply
            raise refusal
        page = rawjson.members_or_none(reply.result)
        try:
            items = rawjson.items(page.pop(key))
        except (KeyError, BadJson):
            raise Unavailable(f"the server's {self.method} has no array of {key}") from None
        self.size += len(reply.result)
        self.count += len(items) + 1
        if self.size > limits.MESSAGE_BYTES:
            raise too_large(f"the server's list of {key}")
        if self.count > _MOST_ITEMS:
            raise LimitExceeded(f"the server's list has more than {_MOST_ITEMS} {key} and pages")
        return page, items

    def _take_cursor(self, page: Members) -> Raw | None:
        """Remove the next page's cursor from `page`. None if this page is the last."""
        cursor = rawjson.get_text(page, "nextCursor")
        spelled = page.pop("nextCursor", None)
        # Some servers mark the last page with a cursor already given, and legacy ones with "".
        if cursor is None or cursor in self._cursors or (self.era, cursor) == ("legacy", ""):
            return None
        self._cursors.add(cursor)
        return spelled

    def _merge_fields(self, page: Members) -> None:
        """The shortest `ttlMs` and a private `cacheScope` win. Otherwise the first page does."""
        ttl, least = (eras.seconds_of(each, "ttlMs") for each in (page, self.fields))
        if self.era == "modern":
            ttl = ttl or 0.0
            self.fresh_until = min(self.fresh_until, trio.current_time() + ttl)
        self.fields = page | self.fields
        if ttl is not None and (least is None or ttl <= least):
            self.fields["ttlMs"] = rawjson.raw(round(ttl * 1000))
        if rawjson.get_text(page, "cacheScope") == "private":
            self.fields["cacheScope"] = page["cacheScope"]


class Tool:
    def __init__(self, name: str, source: Raw) -> None:
        self.name = name
        self.source = source
        self.mirrored: headers.Mirrored = {}
        self._effect: Effect | None = None
        self._digest: str | None = None

    def definition(self) -> dict[str, Any]:
        try:
            definition: dict[str, Any] = rawjson.load(self.source)
        except BadJson:
            return {"name": self.name, "unreadable": bytes(self.source).decode()}
        return definition

    @cached_property
    def legacy_source(self) -> Raw:
        return downgrades.legacy_tool(self.source)

    @property
    def effect(self) -> Effect:
        self._effect = self._effect or effect_of(self.definition())
        return self._effect

    @property
    def digest(self) -> str:
        self._digest = self._digest or pins.digest(self.definition())
        return self._digest

    def learn_from(self, earlier: "Tool") -> None:
        """Spare parsing a tool that an earlier listing had too, byte for byte."""
        if earlier.source == self.source:
            self._effect, self._digest = earlier._effect, earlier._digest


class Listing:
    """A list of tools. `fields` are its other members, and `invalid` says why one is left out."""

    def __init__(self, era: Era = "legacy") -> None:
        self.era = era
        self.tools: list[Tool] = []
        self.by_name: dict[str, list[Tool]] = {}
        self.fields: Members = {}
        self.invalid: dict[str, str] = {}
        self.is_large = False
        self.fresh_until = math.inf
        self._seen: set[bytes] = set()
        self._answer: tuple[object, Reply] | None = None

    @property
    def is_stale(self) -> bool:
        return trio.current_time() >= self.fresh_until

    def answer(self, visible: list[Tool], era: Era) -> Reply:
        """The answer to `tools/list`: one page, since some harnesses read no further."""
        downgraded = era == "legacy" and self.era == "modern"
        key = visible, downgraded, dict(self.fields)
        if self._answer is None or self._answer[0] != key:
            sources = [tool.legacy_source if downgraded else tool.source for tool in visible]
            self._answer = key, Reply.of({"tools": sources, **self.fields})
        return self._answer[1]

    def mirrored(self, name: str) -> headers.Mirrored:
        return self.by_name[name][0].mirrored if name in self.by_name else {}

    def add(self, source: Raw, *, headers_matter: bool) -> None:
        name = rawjson.get_text(rawjson.members_or_none(source), "name")
        spelled = bytes(source)
        if name is None or (digest := hashlib.sha256(spelled).digest()) in self._seen:
            return
        self._seen.add(digest)
        if len(spelled) > _LARGEST_TOOL:
            self.invalid[name[:128]] = f"it is larger than {_LARGEST_TOOL // limits.MIB} MiB"
            return
        tool = Tool(name, source)
        try:
            if _ANNOTATION in spelled:
                tool.mirrored = headers.mirrored_arguments(tool.definition().get("inputSchema"))
        except ValueError as error:
            if headers_matter:
                self.invalid[name] = str(error)
                return
        self.tools.append(tool)
        self.by_name.setdefault(name, []).append(tool)


class _PendingListing:
    """A listing that is being read. It has no outcome if the task that read it was cancelled."""

    def __init__(self) -> None:
        self.done = trio.Event()
        self.outcome: Listing | Refusal | None = None


class ToolList:
    """A connection's last complete listing of tools, `kept` until it may have changed.

    Calls are judged by it, so unlike the `ListingCache` it never outlives the connection. A large
    listing is kept only once a call has needed it.
    """

    def __init__(
        self, ask: Callable[[Members, McpClient], Awaitable[Listing]], log: ServerLog
    ) -> None:
        self._ask = ask
        self._log = log
        self._changes = 0
        self._needed = False
        self._pending: dict[bytes, _PendingListing] = {}
        self.kept: Listing | None = None

    async def fetch(
        self, params: Members | None = None, client: McpClient = SHARED_CLIENT
    ) -> Listing:
        """Get a new listing. Equal requests that overlap in time share one."""
        params, changes = params or {}, self._changes
        key = _key(params, client)
        while pending := self._pending.get(key):
            await pending.done.wait()
            if isinstance(pending.outcome, Refusal):
                raise pending.outcome.copy()
            if pending.outcome:
                return pending.outcome
        pending = self._pending[key] = _PendingListing()
        try:
            pending.outcome = listing = await self._ask(params, client)
        except Refusal as failure:
            pending.outcome = failure.copy()
            raise
        finally:
            pending.done.set()
            if self._pending.get(key) is pending:
                del self._pending[key]
        for tool, earlier in zip(listing.tools, self.kept.tools if self.kept else (), strict=False):
            tool.learn_from(earlier)
        for name, problem in listing.invalid.items():
            self._log.note(f"tool {name} is left out: {problem}")
        if changes == self._changes and "cursor" not in params:
            self.kept = listing if self._needed or not listing.is_large else None
        return listing

    async def current(self) -> Listing:
        """The kept listing while its `ttlMs` lasts, or else a new one."""
        self._needed = True
        if self.kept and not self.kept.is_stale:
            return self.kept
        # Bounded, for a server that announces a change with every listing.
        for _ in range(_TRIES):
            listing = await self.fetch()
            if self.kept:
                return self.kept
        return listing

    def forget(self) -> None:
        self.kept = None
        self._changes += 1
        self._pending.clear()


async def read_tools(pages: Pages, budget: Budget, *, headers_matter: bool) -> Listing:
    listing, share = Listing(pages.era), Share(budget)
    release = weakref.finalize(listing, lambda: share.release(share.size))
    try:
        async for sources in pages:
            # The size counts twice, since the answer to a harness is a copy.
            cost = 2 * pages.size + pages.count * _OVERHEAD_OF_A_TOOL
            listing.is_large = cost > _UNCOUNTED_BYTES
            if listing.is_large and not share.take(cost - share.size):
                raise no_room("the server's list of tools")
            await _add_tools(listing, sources, headers_matter=headers_matter)
    except BaseException:
        release()
        raise
    listing.fields, listing.fresh_until = pages.fields, pages.fresh_until
    return listing


async def _add_tools(listing: Listing, sources: list[Raw], *, headers_matter: bool) -> None:
    work = 0
    for source in sources:
        listing.add(source, headers_matter=headers_matter)
        if (work := work + len(source) + _OVERHEAD_OF_A_TOOL) > _BYTES_BETWEEN_CHECKPOINTS:
            work = 0
            await trio.lowlevel.checkpoint()


def _key(params: Members, client: McpClient) -> bytes:
    meta = {k: v for k, v in eras.meta_of(params).items() if not k.startswith(_IRRELEVANT_META)}
    asked = {**params, "_meta": meta}, client.capabilities
    return hashlib.sha256(rawjson.encode(asked)).digest()
