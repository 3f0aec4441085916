"""Reads lists from all of their pages into one page each, which is how they are cached."""

from contextlib import suppress
from typing import Final

import trio
from msgspec import Raw

from paddock_protocol import rawjson
from paddock_protocol.eras import Peer
from paddock_protocol.errors import METHOD_NOT_FOUND, Refusal
from paddock_supervisor.state.listing_files import SERVER_BYTES
from paddock_supervisor.state.listing_store import FAILED, NO_SUCH_METHOD
from paddock_supervisor.upstream.listing import ITEMS_OF, ListingRefused, Pages

TOOLS: Final = "tools/list"
RESOURCES: Final = "resources/list"

# A cached list is parsed in one step of the event loop, so it must not be long.
_MOST_ITEMS: Final = 4096
# A server may have a resource for every file or table. Those must leave room for its tools.
_RESOURCES_BYTES: Final = SERVER_BYTES // 16


def offers(peer: Peer, method: str) -> bool:
    """Whether the list is worth asking for. Some servers have tools without declaring them."""
    return method == TOOLS or method.partition("/")[0] in peer.capabilities


async def read_all(lists: list[Pages], seconds: float) -> dict[str, bytes]:
    """Each list as one page, by its method; or `NO_SUCH_METHOD`; or for resources, `FAILED`.

    Any other list that fails or is too long is left out. That is no error until a harness asks.
    """
    results: dict[str, bytes] = {}

    async def read(pages: Pages) -> None:
        items: list[Raw] = []
        most_bytes = _RESOURCES_BYTES if pages.method == RESOURCES else SERVER_BYTES
        with trio.move_on_after(seconds), suppress(Refusal):
            try:
                async for page in pages:
                    if pages.size > most_bytes or pages.count > _MOST_ITEMS + 1:
                        return
                    items += page
            except ListingRefused as refusal:
                if refusal.reply.error_code == METHOD_NOT_FOUND and not pages.count:
                    results[pages.method] = NO_SUCH_METHOD
                elif pages.method == RESOURCES:
                    results[RESOURCES] = FAILED
            else:
                result = {ITEMS_OF[pages.method]: items, **pages.fields}
                results[pages.method] = bytes(rawjson.encode(result))

    async with trio.open_nursery() as nursery:
        for pages in lists:
            nursery.start_soon(read, pages)
    return results
