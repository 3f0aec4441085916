"""A screen with tabs, and the base classes of the panes that the tabs show."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll

from paddock_agent.client import PaddockError
from paddock_agent.frontend.text import Cell, Styled
from paddock_agent.tui.parts.frame import Label, Page
from paddock_agent.tui.parts.polling import PollingApp
from paddock_agent.tui.parts.table import Table
from paddock_agent.tui.parts.text import text
from paddock_protocol.config import ServerConfig
from paddock_protocol.servers import Server

T = TypeVar("T")
P = TypeVar("P", bound="Pane")


class Pane(Vertical):
    app: PollingApp
    tab_name: str
    # Only the panes that have one set this.
    table: Table[Any]

    def count(self) -> int:
        """The number that follows the tab's name, unless it is 0."""
        return 0

    def update(self) -> None:
        """Redraw. This runs after each poll, while the pane is shown."""

    def invalidate(self) -> None:
        """Forget that the data is current. This runs when the tab is chosen."""

    async def present(self, page: Page[str | None]) -> str | None:
        """Show a page, unless the user has left this screen while its content was fetched."""
        return await self.app.push_screen_wait(page) if self.screen.is_active else None

    def on_rows_cursor_moved(self) -> None:
        self.update()


def on_selected(method: Callable[[P, Any], Awaitable[str | None]]) -> Callable[[P], None]:
    """Make a key's action of a method that takes the item under the cursor of the pane's table.

    The item is read when the key is pressed. The method then runs by `PollingApp.attempt`.
    """

    def action(pane: P) -> None:
        if (item := pane.table.selected) is not None:
            pane.app.attempt(method(pane, item))

    return action


class ServerPane(Pane, Generic[T]):
    """A pane about one server, with data that the poll does not include.

    The data is fetched when the tab is chosen, and when the server's revision or the daemon has
    changed. While there is no `data`, `placeholder` says why.
    """

    def __init__(self, server: Server) -> None:
        super().__init__()
        self.server = server
        self.data: T | None = None
        self.placeholder = "Asking…"
        self._fetched_at: object = None

    async def fetch(self) -> T:
        raise NotImplementedError

    def draw(self) -> None:
        raise NotImplementedError

    async def config(self) -> ServerConfig:
        return await self.app.client.get_config(self.server.id)

    def invalidate(self) -> None:
        self._fetched_at = None

    def update(self) -> None:
        environment = self.app.environment
        if view := environment.servers.get(self.server.id):
            self.server = max(view.server, self.server, key=lambda server: server.revision)
        version = environment.epoch, self.server.revision
        if version != self._fetched_at and not environment.outage:
            self._fetched_at = version
            self._reload()
        self.draw()

    @work(exclusive=True)
    async def _reload(self) -> None:
        try:
            self.data = await self.fetch()
        except PaddockError as error:
            self.data, self.placeholder = None, self.app.environment.explain(error)
        self.draw()


class Scroller(VerticalScroll):
    """Text that the arrow keys scroll, once Tab has reached it."""

    def __init__(self, *, id: str | None = None) -> None:
        self.label = Label()
        super().__init__(self.label, id=id)


class Tabbed(Page[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        *(Binding(str(number + 1), f"open({number})", show=False) for number in range(9)),
        Binding("left", "step(-1)", show=False, priority=True),
        Binding("right", "step(1)", show=False, priority=True),
        Binding("question_mark", "app.help", "Help", key_display="?"),
        Binding("q", "app.quit", "Quit"),
    ]

    def __init__(self, panes: Sequence[Pane], first: int = 0) -> None:
        super().__init__()
        self._panes = panes
        self._current = first

    @property
    def pane(self) -> Pane:
        return self._panes[self._current]

    def body(self) -> ComposeResult:
        yield Label(id="tabs")
        yield from self._panes

    def on_mount(self) -> None:
        self.action_open(self._current)

    def on_screen_resume(self) -> None:
        self.update()

    def update(self) -> None:
        super().update()
        cells: list[Cell] = []
        for index, pane in enumerate(self._panes):
            style = "bold reverse" if index == self._current else ""
            count = f" ({pane.count()})" if pane.count() else ""
            cells += [Styled(f" {index + 1} {pane.tab_name}{count} ", style), " "]
        self.query_one("#tabs", Label).show(text(*cells))
        if self.is_current:
            self.pane.update()

    def action_open(self, index: int) -> None:
        if index >= len(self._panes):
            return
        self._current = index
        for position, pane in enumerate(self._panes):
            pane.display = position == index
        pane = self._panes[index]
        self.set_focus(next(widget for widget in pane.query("*") if widget.can_focus))
        pane.invalidate()
        self.update()

    def action_step(self, step: int) -> None:
        self.action_open((self._current + step) % len(self._panes))
