"""A server's tools, gathered from all of its pages."""

from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any, Final

import trio
from msgspec import Raw

from paddock_protocol import headers, limits, pins, rawjson
from paddock_protocol.eras import SHARED_CLIENT, Client
from paddock_protocol.errors import Unavailable
from paddock_protocol.jsonrpc import Reply
from paddock_protocol.rawjson import BadJson, Members
from paddock_supervisor.base.buffers import too_large
from paddock_supervisor.observe.server_log import ServerLog

_ANNOTATION: Final = headers.ANNOTATION.encode()
_TRIES: Final = 3


class ListingRefused(Unavailable):
    """The server answered `tools/list` with an error, which is kept as `reply`."""

    reply: Reply


class Tool:
    def __init__(self, name: str, source: Raw) -> None:
        self.name = name
        self.source = source
        self.mirrored: headers.Mirrored = {}

    def definition(self) -> dict[str, Any]:
        try:
            definition: dict[str, Any] = rawjson.load(self.source)
        except BadJson:
            return {"name": self.name, "unreadable": bytes(self.source).decode()}
        return definition

    @cached_property
    def digest(self) -> str:
        return pins.digest(self.definition())


class Listing:
    """`fields` are the result's other members; `invalid` says why a tool was left out."""

    def __init__(self) -> None:
        self.tools: list[Tool] = []
        self.by_name: dict[str, list[Tool]] = {}
        self.fields: Members = {}
        self.invalid: dict[str, str] = {}
        self._seen: set[bytes] = set()

    def mirrored(self, name: str) -> headers.Mirrored:
        return self.by_name[name][0].mirrored if name in self.by_name else {}

    def add(self, source: Raw, *, headers_matter: bool) -> None:
        name = rawjson.get_text(rawjson.members_or_none(source), "name")
        spelled = bytes(source)
        if name is None or spelled in self._seen:
            return
        self._seen.add(spelled)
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


class ToolList:
    """A connection's last complete listing, `kept` until it may have changed."""

    def __init__(
        self, ask: Callable[[Members, Client], Awaitable[Listing]], log: ServerLog
    ) -> None:
        self._ask = ask
        self._log = log
        self._changes = 0
        self._renewing = trio.Lock()
        self.kept: Listing | None = None

    async def fetch(self, params: Members | None = None, client: Client = SHARED_CLIENT) -> Listing:
        params, changes = params or {}, self._changes
        listing = await self._ask(params, client)
        for name, problem in listing.invalid.items():
            self._log.note(f"tool {name} is left out: {problem}")
        if changes == self._changes and "cursor" not in params:
            self.kept = listing
        return listing

    async def current(self) -> Listing:
        """The kept listing, or a new one that all who wait for it share."""
        if self.kept:
            return self.kept
        async with self._renewing:
            # Bounded, for a server that announces a change with every listing.
            for _ in range(_TRIES):
                listing = self.kept or await self.fetch()
                if self.kept:
                    break
        return listing

    def forget(self) -> None:
        self.kept = None
        self._changes += 1


async def gather(
    fetch: Callable[[Members], Awaitable[Reply]], params: Members, *, headers_matter: bool
) -> Listing:
    listing = Listing()
    cursors: set[str] = set()
    size = 0
    while True:
        reply = await fetch(params)
        if reply.error:
            refusal = ListingRefused(f"the server refused tools/list: {reply.error_message}")
            refusal.reply = reply
            raise refusal
        if (size := size + len(reply.result)) > limits.MESSAGE_BYTES:
            raise too_large("the server's list of tools")
        page = rawjson.members_or_none(reply.result)
        try:
            sources = rawjson.items(page.pop("tools"))
        except (KeyError, BadJson):
            raise Unavailable("the server's tools/list has no array of tools") from None
        for source in sources:
            listing.add(source, headers_matter=headers_matter)
        cursor = rawjson.get_text(page, "nextCursor")
        next_page = page.pop("nextCursor", None)
        listing.fields = page | listing.fields
        # Some servers mark the last page with an empty cursor, or with one already given.
        if next_page is None or not cursor or cursor in cursors:
            return listing
        cursors.add(cursor)
        params = {**params, "cursor": next_page}
