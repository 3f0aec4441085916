"""The typed client of Paddock's control API. docs/client.md says what is public."""

from typing import TYPE_CHECKING

from paddock_agent.client.errors import PaddockError
from paddock_agent.client.synchronous import Client

__all__ = ["AsyncClient", "Client", "PaddockError"]

if TYPE_CHECKING:
    from paddock_agent.client.asynchronous import AsyncClient
else:

    def __getattr__(name: str) -> object:
        """`AsyncClient` loads at first use, since its libraries would slow each command down."""
        if name != "AsyncClient":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from paddock_agent.client.asynchronous import AsyncClient

        return AsyncClient
