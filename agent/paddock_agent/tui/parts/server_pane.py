"""A pane about one server, whose content has to be asked for."""

from typing import Generic, TypeVar

from textual import work

from paddock_agent.client import PaddockError
from paddock_agent.tui.parts.tabs import Pane
from paddock_protocol.servers import Server

T = TypeVar("T")


class ServerPane(Pane, Generic[T]):
    """It asks when it is opened, and when the server or the daemon has changed.

    Until `found` is there, `lack` says why it is not.
    """

    def __init__(self, server: Server) -> None:
        super().__init__()
        self.server = server
        self.found: T | None = None
        self.lack = "Asking…"
        self._asked_at: object = None

    async def ask(self) -> T:
        raise NotImplementedError

    def draw(self) -> None:
        raise NotImplementedError

    def opened(self) -> None:
        self._asked_at = None

    def update(self) -> None:
        watch = self.app.environment
        if seen := watch.servers.get(self.server.id):
            self.server = max(seen.server, self.server, key=lambda server: server.revision)
        if (moment := (watch.epoch, self.server.revision)) != self._asked_at and not watch.outage:
            self._asked_at = moment
            self._reload_apart()
        self.draw()

    @work(exclusive=True)
    async def _reload_apart(self) -> None:
        await self.reload()

    async def reload(self) -> None:
        try:
            self.found = await self.ask()
        except PaddockError as error:
            self.found, self.lack = None, self.app.environment.explain(error)
        self.draw()
