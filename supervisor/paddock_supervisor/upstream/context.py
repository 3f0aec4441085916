"""The settings and services with which links and connections reach one revision of a server."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Protocol

from paddock_protocol.errors import Refusal
from paddock_protocol.rawjson import Members
from paddock_protocol.servers import Settings
from paddock_supervisor.observe.monitor import Monitor
from paddock_supervisor.state.listing_store import ListingStore
from paddock_supervisor.transports.base import Transport
from paddock_supervisor.transports.traits import Traits


class WhyUnavailable(Protocol):
    def __call__(self, *, even_if_disabled: bool = False) -> Refusal | None:
        """The reason why no request may go to the server now, or None."""


@dataclass(frozen=True)
class ServerContext:
    name: str
    settings: Settings
    traits: Traits
    connect_timeout: float
    monitor: Monitor
    new_transport: Callable[[], Transport]
    why_unavailable: WhyUnavailable
    screen: Callable[[str, Members], Members | None]
    """Filters the params of a notification that belongs to no call. None drops it."""
    listing_store: ListingStore
    folder: str | None = None
    """Where the processes start, if the server follows the project. Each folder has a context."""
    names_folder: Callable[[str], Awaitable[bool]] | None = None
    """Given that folder: whether one of the server's arguments names a folder."""
