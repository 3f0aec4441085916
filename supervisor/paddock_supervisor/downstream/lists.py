"""The list requests that the daemon answers itself: from its cache, or by filtering the tools."""

from typing import Final

import trio

from paddock_protocol import conversions
from paddock_protocol.eras import Era
from paddock_protocol.jsonrpc import Reply
from paddock_supervisor.base.budget import Budget
from paddock_supervisor.downstream.route import Route
from paddock_supervisor.downstream.subscribers import HarnessSubscriber
from paddock_supervisor.pipeline.exchange import Exchange
from paddock_supervisor.upstream.connection import Connection
from paddock_supervisor.upstream.link import Link
from paddock_supervisor.upstream.listing import Listing, ListingRefused

# A harness lists resources by itself as it starts. Later, somebody wants to see the current ones.
_SESSION_START_SECONDS: Final = 10.0
_ROOM_SECONDS: Final = 10.0
_ROOM_POLL_SECONDS: Final = 0.05


async def answer(
    exchange: Exchange, route: Route, subscriber: HarnessSubscriber, session_age: float
) -> None:
    """Answer a request that has one of `LIST_METHODS`, or leave it unfinished to be relayed."""
    request, client, revision = exchange.request, exchange.client, route.revision

    def allowed_tools(listing: Listing) -> Reply:
        tools = [tool for tool in listing.tools if revision.chain.judge_tool(tool) == "allowed"]
        return listing.answer(tools, client.era)

    def join(link: Link) -> None:
        if client.era == "legacy":
            subscriber.join(link)

    def finish(reply: Reply, server_era: Era | None) -> None:
        exchange.finish(conversions.reply_for(request, reply, client, server_era != client.era))

    async def list_tools(link: Link, connection: Connection) -> None:
        exchange.queue.leave(exchange)
        join(link)
        era = connection.era
        try:
            listing = await revision.listings.fetch(connection, request.params, client)
        except ListingRefused as refusal:
            finish(refusal.reply, era)
            return
        reply = allowed_tools(listing)
        if listing.is_large:
            await _wait_for_room(revision.budget, len(reply.result))
        finish(reply, era)

    is_late = request.method == "resources/list" and session_age > _SESSION_START_SECONDS
    known = await route.cached(client)
    if known and not (is_late and "resources" in known.peer.capabilities):
        join(known.link)
        if reply := revision.listings.from_cache(known, request, client, allowed_tools):
            finish(reply, known.peer.era)
            return
    if request.method == "tools/list":
        await route.use(client, list_tools)


async def _wait_for_room(budget: Budget, size: int) -> None:
    """Sessions that share a large listing each need a copy, so they wait for room in turn."""
    with trio.move_on_after(_ROOM_SECONDS):
        while not budget.take(size, held=size):  # noqa: ASYNC110
            await trio.sleep(_ROOM_POLL_SECONDS)
        budget.release(size)
