"""A harness's standing wish to be told things: a legacy session, or a `subscriptions/listen`."""

from collections import deque
from collections.abc import Callable, Collection

from paddock_protocol import eras, limits, rawjson
from paddock_protocol.errors import INVALID_PARAMS, LimitExceeded, RpcError
from paddock_protocol.jsonrpc import DONE, Reply
from paddock_protocol.rawjson import Members
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.upstream.connection import Connection
from paddock_supervisor.upstream.link import Link


class Interest:
    """Is a `Member` of the link that serves its harness."""

    def __init__(self, hear: Callable[[str, Members], None], log_level: str | None) -> None:
        self._hear = hear
        self.log_level = log_level
        self.link: Link | None = None
        self.uris: set[str] = set()

    def hear(self, method: str, params: Members) -> None:
        self._hear(method, params)

    def join(self, link: Link) -> None:
        if link is not self.link:
            self.leave()
            self.link = link
            link.members.add(self)
            for uri in self.uris:
                link.subscriptions.adopt(uri, self)

    def leave(self) -> None:
        """Leave the link. `uris` are kept for the next."""
        if self.link:
            self.link.members.discard(self)
            for uri in self.uris:
                self.link.subscriptions.remove(uri, self)
            self.link = None

    def close(self) -> None:
        self.leave()
        self.uris = set()

    def want(self, uri: str) -> None:
        """Note a subscription, to be put in force on whichever link is joined next."""
        limit = limits.SUBSCRIPTIONS_PER_CONNECTION
        if len(uri) > limits.SUBSCRIBED_URI_LENGTH or len(self.uris - {uri}) >= limit:
            raise LimitExceeded(f"at most {limit} resources can be subscribed to, by short URIs")
        self.uris.add(uri)

    async def subscribe(self, uri: str, link: Link, connection: Connection) -> Reply:
        self.uris.discard(uri)
        self.join(link)
        # Noted first, so that leaving in the meantime takes the subscription along.
        self.want(uri)
        reply = None
        try:
            reply = await link.subscriptions.add(connection, uri, self)
            return reply
        finally:
            if reply is None or reply.error:
                self.uris.discard(uri)

    async def unsubscribe(self, uri: str) -> Reply:
        self.uris.discard(uri)
        return await self.link.unsubscribe(uri, self) if self.link else DONE


class Listen(Interest):
    """A modern harness's `subscriptions/listen`."""

    def __init__(self, exchange: Exchange) -> None:
        super().__init__(self._pass_on, log_level=None)
        self.exchange = exchange
        self._wanted = rawjson.members_or_none(exchange.request.params.get("notifications"))
        self._methods: set[str] = set()
        # Nothing may come before the acknowledgement.
        self._early: deque[tuple[str, Members]] | None = deque(maxlen=100)

    async def open(
        self, also_changing: Collection[str], link: Link, connection: Connection
    ) -> None:
        """Acknowledge what the server agreed to, and the lists that the daemon itself changes."""
        peer = connection.peer
        assert peer is not None
        self.join(link)
        granted: dict[str, object] = {}
        await link.subscriptions.lists_acknowledged(connection)
        for kind, method, key in eras.LISTS:
            announced = kind in also_changing or peer.has(kind, "listChanged")
            if announced and rawjson.get(self._wanted, key) is True:
                granted[key] = True
                self._methods.add(method)
        uris = self._wanted_uris() if peer.has("resources", "subscribe") else []
        uris = [uri for uri in uris if not (await self.subscribe(uri, link, connection)).error]
        if uris:
            granted["resourceSubscriptions"] = uris
            self._methods.add(eras.RESOURCE_UPDATED)
        self._send(eras.ACKNOWLEDGED, {"notifications": rawjson.raw(granted)})
        early, self._early = self._early or (), None
        for method, params in early:
            self._pass_on(method, params)

    def _wanted_uris(self) -> list[str]:
        uris = rawjson.get(self._wanted, "resourceSubscriptions") or []
        if not isinstance(uris, list) or not all(isinstance(uri, str) for uri in uris):
            raise RpcError(INVALID_PARAMS, "resourceSubscriptions must be an array of URIs")
        return uris

    def _pass_on(self, method: str, params: Members) -> None:
        if self._early is None:
            if method in self._methods:
                self._send(method, params)
        else:
            self._early.append((method, params))

    def _send(self, method: str, params: Members) -> None:
        meta = {**eras.meta_of(params), eras.META_SUBSCRIPTION: self.exchange.request.id}
        self.exchange.tell(method, {**params, "_meta": rawjson.raw(meta)})
