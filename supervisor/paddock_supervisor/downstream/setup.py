"""The requests that set a session up, which the daemon answers itself, and the state they set.

The daemon owns the handshake with a server, so a harness's greeting, log level and subscriptions
are kept here, and applied to whichever link serves the session. These requests are safe to
repeat, so with `follow` they go on at a new revision instead of failing.

Only a subscription to a resource needs the server's process. The others do not start it.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Final, TypeVar

import trio
from msgspec import structs

from paddock_protocol import conversions, eras, jsonrpc, rawjson
from paddock_protocol.eras import McpClient, Peer
from paddock_protocol.errors import INVALID_PARAMS, METHOD_NOT_FOUND, Refusal, RpcError
from paddock_protocol.jsonrpc import Reply, Request
from paddock_protocol.rawjson import Members
from paddock_supervisor.downstream.route import Route
from paddock_supervisor.downstream.subscribers import HarnessSubscriber, ListenStream
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.pipeline.waiting import Wait
from paddock_supervisor.revision import Revision
from paddock_supervisor.upstream.connection import Connection
from paddock_supervisor.upstream.link import Link
from paddock_supervisor.upstream.links import Work
from paddock_supervisor.upstream.listing import ITEMS_OF

T = TypeVar("T")

METHODS: Final = eras.LEGACY_ONLY_METHODS | eras.MODERN_ONLY_METHODS

# What a session is told of a server that belongs to another project.
_NO_SERVER: Final = Peer(eras.MODERN_VERSION, {"tools": rawjson.EMPTY_OBJECT}, eras.OWN_INFO, {})


class SessionSetup:
    """`notify` sends a notification to a legacy harness."""

    def __init__(
        self, route: Route, notify: Callable[[str, Members], None], *, follow: bool
    ) -> None:
        self._route = route
        self._notify = notify
        self._follow = follow
        self._peer: Peer | None = None
        self._listens: set[ListenStream] = set()
        self._closed = False
        self.client = eras.UNINITIALIZED_CLIENT
        self.subscriber = HarnessSubscriber(notify, eras.DEFAULT_LOG_LEVEL, route.revision.budget)

    @property
    def initialized(self) -> bool:
        return self._peer is not None

    def client_of(self, request: Request) -> McpClient:
        """The sender of a request. An `initialize` applies at once to the requests behind it."""
        meta = eras.meta_of(request.params)
        if eras.claims_modern(request.method, meta):
            return eras.modern_client(meta)
        if request.method == "initialize":
            self.client = eras.legacy_client(request.params)
        return self.client

    async def answer(self, exchange: Exchange) -> None:
        """Answer a request that has one of `METHODS`."""
        exchange.finish(await self._reply_to(exchange))

    def answer_outside(self, exchange: Exchange, refusal: Refusal) -> Wait | None:
        """In another project, the server appears to have nothing, and so shows no error."""
        method = exchange.request.method
        if method in ("initialize", "server/discover", "subscriptions/listen", "ping"):
            return Wait(partial(self.answer, exchange))
        if method not in eras.LIST_METHODS and method != "logging/setLevel":
            raise refusal.copy()
        reply = Reply.of({ITEMS_OF[method]: []} if method in eras.LIST_METHODS else {})
        client = exchange.client
        exchange.finish(
            conversions.reply_for(exchange.request, reply, client, client.era == "modern")
        )
        return None

    async def _reply_to(self, exchange: Exchange) -> Reply:
        method, params = exchange.request.method, exchange.request.params
        if method in eras.LEGACY_ONLY_METHODS and exchange.client.era != "legacy":
            raise RpcError(METHOD_NOT_FOUND, f"{method} is not part of {eras.MODERN_VERSION}")
        if self._route.outside and method in ("initialize", "server/discover"):
            self._peer = _NO_SERVER if method == "initialize" else self._peer
            client = self.client if method == "initialize" else exchange.client
            return self._introduction(_NO_SERVER, client)
        work: Work[Reply]
        match method:
            case "initialize":
                # A connection made for an earlier `server/discover` has other capabilities.
                self._route.release()
                if known := await self._route.cached(self.client):
                    self._peer = known.peer
                    self.subscriber.join(known.link)
                    return self._introduction(known.peer, self.client)
                work = self._initialize
            case "logging/setLevel":
                self.subscriber.log_level = level = eras.log_level(params, "level")
                self.client = structs.replace(self.client, log_level=level)
                if link := self._route.asleep(self.client):
                    self.subscriber.join(link)
                    link.log_level.want(level)
                    return jsonrpc.DONE
                work = partial(self._set_log_level, level)
            case "resources/subscribe":
                # Noted even if the server is down: after a restart the bridge replays this
                # request, and the harness would never learn that it had failed.
                self.subscriber.uris.add(uri := _uri(params))
                work = partial(self.subscriber.subscribe, uri)
            case "resources/unsubscribe":
                exchange.queue.leave(exchange)
                return await self.subscriber.unsubscribe(_uri(params))
            case "server/discover":
                if known := await self._route.cached(exchange.client):
                    return self._introduction(known.peer, exchange.client)
                work = partial(self._introduce, exchange.client)
            case "subscriptions/listen":
                return await self._listen(exchange)
            case _:
                assert method == "ping"
                return jsonrpc.DONE
        return await self._use(exchange, work)

    async def _use(self, exchange: Exchange, work: Work[T]) -> T:
        """The session's later requests wait until the work has begun, and not for its end."""

        async def begin(link: Link, connection: Connection) -> T:
            exchange.queue.leave(exchange)
            return await work(link, connection)

        return await self._route.use_following(exchange.client, begin)

    def announce(self, method: str) -> None:
        """Send the harness a `list_changed` for a change that the daemon has made."""
        if self.client is not eras.UNINITIALIZED_CLIENT:
            self._notify(method, {})
        for listen in self._listens:
            listen.notify(method, {})

    def reconnect(self) -> None:
        """Restore the subscriptions, since a harness that only listens makes no request."""
        if self.subscriber.uris:
            self._rejoin(self.subscriber, self.client)
        for listen in self._listens:
            self._rejoin(listen, listen.exchange.client)

    def move_to(self, successor: Revision) -> None:
        self._route.move_to(successor)
        for listen in self._listens:
            listen.leave()
        self.reconnect()
        for kind, method, _ in eras.LISTS:
            if kind == "tools" or self._peer is None or kind in self._peer.capabilities:
                self.announce(method)

    def close(self) -> None:
        self._closed = True
        # An MCP task may refer to the session for long after this. Its capabilities are dropped,
        # since they no longer count in the budget.
        self.client = eras.UNINITIALIZED_CLIENT
        self.subscriber.close()

    @property
    def _changing_lists(self) -> tuple[str, ...]:
        # A rule can hide a tool at any time, and the next process may have other lists.
        if self._follow or self._route.revision.traits.runs_process:
            return ("tools", "prompts", "resources")
        return ("tools",)

    def _introduction(self, peer: Peer, client: McpClient) -> Reply:
        shared = self._route.owner is None
        return conversions.introduction(peer, client, self._changing_lists, shared=shared)

    async def _initialize(self, link: Link, connection: Connection) -> Reply:
        reply = await self._introduce(self.client, link, connection)
        self._peer = connection.peer
        await self._set_log_level(None, link, connection)
        return reply

    async def _introduce(self, client: McpClient, link: Link, connection: Connection) -> Reply:
        assert connection.peer is not None
        return self._introduction(connection.peer, client)

    async def _set_log_level(self, level: str | None, link: Link, connection: Connection) -> Reply:
        self.subscriber.join(link)
        await link.log_level.set(connection, level)
        return jsonrpc.DONE

    async def _listen(self, exchange: Exchange) -> Reply:
        listen = ListenStream(exchange, self._route.revision.budget)
        try:
            known = None if self._route.outside else await self._route.cached(exchange.client)
            if self._route.outside:
                listen.acknowledge(self._changing_lists, _NO_SERVER, uris=[])
            elif known and not listen.needs_server(known.peer):
                listen.join(known.link)
                listen.acknowledge(self._changing_lists, known.peer, uris=[])
            else:
                await self._use(exchange, partial(listen.open, self._changing_lists))
            exchange.queue.leave(exchange)
            self._listens.add(listen)
            await trio.sleep_forever()
        finally:
            self._listens.discard(listen)
            listen.close()

    def _rejoin(self, subscriber: HarnessSubscriber, client: McpClient) -> None:
        route, revision = self._route, self._route.revision

        def is_wanted() -> bool:
            is_open = subscriber is self.subscriber or subscriber in self._listens
            return is_open and not self._closed and revision is route.revision

        async def join(link: Link, connection: Connection) -> None:
            if is_wanted():
                subscriber.join(link)

        async def rejoin() -> None:
            with suppress(Refusal):
                known = None if subscriber.uris else await route.cached(client)
                if is_wanted() and known:
                    subscriber.join(known.link)
                elif is_wanted():
                    await route.use(client, join)
            # The session may have left meanwhile, before there was a connection to release.
            if self._closed:
                route.release()

        with suppress(Refusal):
            revision.spawn(rejoin)


def _uri(params: Members) -> str:
    uri = rawjson.get_text(params, "uri")
    if uri is None:
        raise RpcError(INVALID_PARAMS, "params.uri must be a string")
    return uri
