"""Learns a process's handshake and lists, and answers from them while it is not running.

Theory of operation. Each new process is asked for its lists before any request of a harness reaches
it, so what is cached is what a fresh process says. Those lists are also compared with what the
link's harnesses were last served, and the harnesses get `list_changed` if there is a difference.

A process may change its lists later. Nothing is cached then, because the call that starts the next
process would meet the original lists again. If no call caused the change, as when a server finds
its tools some time after its start, then its harnesses need the process to stay up.

Resources depend on a server's state more than its other lists do. A change of them therefore drops
only them from the cache, and they are not cached for a server whose starts have differed.

A server may fail to list its resources, as when its database is down. Starting it for that list
would keep its tools from a harness's first turn, and a remembered error would make some harnesses
drop its tools after the database is back. So the list is answered as empty until the next start.

What a harness was served cannot always be compared, as when a running process listed its resources.
Such a list is announced as changed when the next process is ready.

A legacy server learns who its client is from the handshake, and a modern one from each request.
The key of a snapshot therefore covers both clients.
"""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Final

import trio
from msgspec import Raw

from paddock_protocol import conversions, eras, rawjson
from paddock_protocol.eras import McpClient, Peer
from paddock_protocol.errors import METHOD_NOT_FOUND, Refusal, RpcError
from paddock_protocol.jsonrpc import Reply
from paddock_supervisor.state.listing_store import (
    FAILED,
    MOST_SNAPSHOTS,
    NO_SUCH_METHOD,
    ProgramVersion,
    Snapshot,
)
from paddock_supervisor.upstream.connection import Connection
from paddock_supervisor.upstream.context import ServerContext
from paddock_supervisor.upstream.handshake import HandshakeOptions
from paddock_supervisor.upstream.listing import ITEMS_OF, Listing, Pages
from paddock_supervisor.upstream.whole_lists import RESOURCES, TOOLS, offers, read_all

_RESOURCES_CHANGED: Final = "notifications/resources/list_changed"
_CHANGED_BY: Final = {
    eras.TOOLS_CHANGED: TOOLS,
    "notifications/prompts/list_changed": "prompts/list",
}
# Bounds the work for a server that announces a change with every listing.
_CHANGES_FOLLOWED: Final = 8
_RENEWAL_SECONDS: Final = 600.0
# Each kind of client is kept for as long as the link, so it must not be large.
_CLIENT_BYTES: Final = 16 * 1024


@dataclass
class _ClientKind:
    """The harnesses that share a snapshot.

    `served` has a hash of each list that they were given, or None if that is not known.
    """

    client: McpClient
    served: dict[str, int | None] = field(default_factory=dict)


@dataclass
class _LiveLists:
    """What the running process has listed for one kind of client, as hashes."""

    when_fresh: int | None = None
    resources_when_fresh: int | None = None
    tools: int | None = None
    refreshed_at: float = 0.0
    refreshing: trio.Event | None = None
    refresh_again: bool = False


@dataclass
class _Process:
    """The running process, and how many changes of its lists it has announced."""

    connection: Connection
    peer: Peer
    program: ProgramVersion
    live: dict[bytes, _LiveLists] = field(default_factory=dict)
    changes: int = 0
    resource_changes: int = 0
    changes_by_itself: bool = False


class ListingCache:
    """Fills the `ListingStore` from one link's processes. `announce` sends a `list_changed`."""

    def __init__(
        self, server: ServerContext, handshake: HandshakeOptions, announce: Callable[[str], None]
    ) -> None:
        self._store = server.listing_store
        self._folder = server.folder
        self._timeout = server.connect_timeout
        self._handshake = handshake
        self._announce = announce
        self._kinds: dict[bytes, _ClientKind] = {}
        self._to_announce_at_start: set[str] = set()
        self._process: _Process | None = None

    @property
    def needs_process(self) -> bool:
        """Whether the running process is of use even to a harness that asks nothing of it."""
        if (process := self._process) is None:
            return False
        return process.changes_by_itself or self._sends_unprompted(process.peer)

    def peer(self) -> Peer | None:
        """The cached handshake."""
        if (kept := self._look_up(self._handshake.client)) is None:
            return None
        capabilities, other_fields = map(rawjson.members, (kept.capabilities, kept.other_fields))
        return Peer(kept.version, capabilities, Raw(kept.info), other_fields)

    def reply(self, peer: Peer, method: str, client: McpClient) -> Reply | None:
        """The cached answer to one of `LIST_METHODS`, in one page."""
        result: bytes | None = NO_SUCH_METHOD
        if offers(peer, method):
            if method == RESOURCES and self._store.varies:
                return None
            snapshot = self._look_up(self._client_seen_by(peer, client), method)
            result = snapshot.lists.get(method) if snapshot else None
        if result == FAILED:
            modern = conversions.UNCACHED if peer.era == "modern" else {}
            return Reply.of({"resources": [], **modern})
        if result == NO_SUCH_METHOD:
            return Reply.failure(RpcError(METHOD_NOT_FOUND, "Method not found"))
        return Reply(Raw(result)) if result else None

    def process_ready(self, connection: Connection, program: ProgramVersion) -> None:
        assert connection.peer is not None
        self._process = process = _Process(connection, connection.peer, program)
        while self._to_announce_at_start:
            self._announce(self._to_announce_at_start.pop())
        if self._kinds or not self._sends_unprompted(connection.peer):
            self._register_kind(self._handshake.client)
            for key in self._kinds:
                self._refresh(process, key, at_start=True)

    def process_gone(self, *, has_listeners: bool) -> None:
        process, self._process = self._process, None
        has_listed = process and process.connection.usage.has_listed_resources
        if process and has_listed and process.peer.has("resources", "listChanged"):
            self._to_announce_at_start.add(_RESOURCES_CHANGED)
        if not has_listeners:
            self._to_announce_at_start.clear()

    def note_notification(self, notification: str) -> None:
        if (process := self._process) is None or not process.live:
            return
        if method := _CHANGED_BY.get(notification):
            self._store.invalidate()
            process.changes += 1
            for key, kind in self._kinds.items():
                kind.served[method] = None
                if process.changes <= _CHANGES_FOLLOWED:
                    self._refresh(process, key)
        elif notification == _RESOURCES_CHANGED and process.resource_changes < _CHANGES_FOLLOWED:
            # It covers templates too, but seldom means them, so look before dropping anything.
            process.resource_changes += 1
            for key in process.live:
                self._refresh(process, key)

    def note_tools(self, listing: Listing, client: McpClient) -> None:
        """Refresh the cache if a listing that was fetched for a session differs from it."""
        if (process := self._process) is None:
            return
        asker = self._client_seen_by(process.peer, client)
        if not process.live or (key := self._register_kind(asker)) is None:
            self._to_announce_at_start.add(eras.TOOLS_CHANGED)
            return
        live = process.live.get(key)
        if live is None:
            self._refresh(process, key)
        elif live.refreshing is not None or live.tools is None:
            return
        elif live.tools != _hash_of(tool.source for tool in listing.tools):
            self._store.invalidate()
            self._refresh(process, key)
        elif trio.current_time() > live.refreshed_at + _RENEWAL_SECONDS:
            self._refresh(process, key)

    async def wait_until_refreshed(self) -> None:
        for live in list(self._process.live.values()) if self._process else ():
            if live.refreshing is not None:
                await live.refreshing.wait()

    def _sends_unprompted(self, peer: Peer) -> bool:
        """Whether the server sends messages that no request has caused.

        It may push them through an experimental capability, other than the `tasks` that FastMCP 2
        declares for every server. If it is offered roots, it asks for them as it starts, so the
        call that started it would be judged without them.
        """
        experimental = rawjson.members_or_none(peer.capabilities.get("experimental"))
        pushes = any(name != "tasks" for name in experimental)
        gets_roots = self._handshake.private and "roots" in self._handshake.client.capabilities
        return pushes or gets_roots

    def _client_seen_by(self, peer: Peer, client: McpClient) -> McpClient:
        return client if peer.era == "modern" else self._handshake.client

    def _key(self, client: McpClient) -> bytes:
        _, first_client, private = self._handshake
        clients = [(one.era, one.capabilities, one.info) for one in (first_client, client)]
        return hashlib.sha256(rawjson.encode([private, *clients])).digest()

    def _register_kind(self, client: McpClient) -> bytes | None:
        """Add the client to `_kinds` if it is new. Returns its key, or None if it has no room."""
        key = self._key(client)
        if key not in self._kinds:
            size = len(client.info) + len(rawjson.encode(client.capabilities))
            if len(self._kinds) >= MOST_SNAPSHOTS or size > _CLIENT_BYTES:
                return None
            # Without a copy, a modern client would keep its whole request in memory.
            capabilities = {name: value.copy() for name, value in client.capabilities.items()}
            self._kinds[key] = _ClientKind(
                McpClient(client.version, capabilities, client.info.copy())
            )
        return key

    def _look_up(self, client: McpClient, asked: str | None = None) -> Snapshot | None:
        """Get a snapshot, and note that such harnesses have now been served its lists."""
        snapshot = self._store.get(self._key(client), self._folder)
        if snapshot is None or (key := self._register_kind(client)) is None:
            return None
        served = self._kinds[key].served
        for method, result in snapshot.lists.items():
            is_served = method != RESOURCES or method == asked
            if is_served and served.setdefault(method, hash(result)) != hash(result):
                served[method] = None
        return snapshot

    def _refresh(self, process: _Process, key: bytes, *, at_start: bool = False) -> None:
        """Ask for the lists. The first pages go out in this step, ahead of any call that waits."""
        connection, peer = process.connection, process.peer
        live = process.live.setdefault(key, _LiveLists())
        if live.refreshing is not None:
            live.refresh_again = True
            return
        start = partial(connection.start, client=self._kinds[key].client)
        methods = [method for method in ITEMS_OF if offers(peer, method)]
        if RESOURCES in methods and self._store.varies:
            methods.remove(RESOURCES)
        try:
            lists = [Pages(start, method, {}, peer.era) for method in methods]
        except Refusal:
            return
        done = trio.Event()
        live.refreshing, live.refreshed_at = done, trio.current_time()
        is_fresh = at_start or not (connection.usage.has_served or process.changes)

        async def finish() -> None:
            try:
                results = await read_all(lists, self._timeout)
                if self._process is process:
                    self._compare(key, results, methods, announce=at_start)
                    self._update_store(process, key, results, is_fresh=is_fresh)
            finally:
                done.set()

        connection.spawn(finish)

    def _compare(
        self, key: bytes, lists: dict[str, bytes], asked: Iterable[str], *, announce: bool
    ) -> None:
        kind = self._kinds[key]
        hashes = {method: hash(lists[method]) if method in lists else None for method in asked}
        served, kind.served = kind.served, hashes
        changed = [m for m, known in served.items() if known is None or known != hashes.get(m)]
        kind.served.pop(RESOURCES, None)
        for name in dict.fromkeys(method.partition("/")[0] for method in changed if announce):
            self._announce(f"notifications/{name}/list_changed")

    def _update_store(
        self, process: _Process, key: bytes, lists: dict[str, bytes], *, is_fresh: bool
    ) -> None:
        peer, live = process.peer, process.live[key]
        fields = (rawjson.raw(peer.capabilities), peer.info, rawjson.raw(peer.other_fields))
        capabilities, info, other_fields = map(bytes, fields)
        snapshot = Snapshot(peer.version, capabilities, info, other_fields, lists)
        tools = lists.get(TOOLS)
        live.tools = _hash_of(rawjson.items(rawjson.members(tools)["tools"])) if tools else None
        live.refreshing = None
        listed = hash(frozenset(each for each in lists.items() if each[0] != RESOURCES))
        resources = hash(lists.get(RESOURCES))
        if live.when_fresh is None and is_fresh:
            live.when_fresh, live.resources_when_fresh = listed, resources
        has_tools = live.tools not in (None, _hash_of(()))
        # Without tools, no call would ever start the server again and so mend a failed list.
        is_stuck = lists.get(RESOURCES) == FAILED and not has_tools
        if is_stuck or live.resources_when_fresh not in (None, resources):
            lists.pop(RESOURCES, None)
        if live.when_fresh not in (None, listed) and not process.connection.usage.has_served:
            process.changes_by_itself = True
        # Its tools are probably yet to come, and it could be stopped before they do.
        if tools and not has_tools and peer.has("tools", "listChanged"):
            process.changes_by_itself = True
        # Likewise, it may find its tools in its folder, which is empty while an image is built.
        if self._folder and not has_tools and "tools" in peer.capabilities:
            lists.pop(TOOLS, None)
        if live.refresh_again:
            live.refresh_again = False
            self._refresh(process, key)
        elif self.needs_process or process.changes > _CHANGES_FOLLOWED:
            self._store.invalidate()
        elif live.when_fresh == listed:
            self._store.put(process.program, key, snapshot)
        elif self._store.get(key, self._folder) not in (None, snapshot):
            self._store.invalidate()


def _hash_of(items: Iterable[Raw]) -> int:
    return hash(frozenset(map(bytes, items)))
