"""What surrounds every screen's content: the title, alerts, the latest notice, and the keys."""

from collections.abc import Iterator
from typing import ClassVar, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.screen import ModalScreen, Screen
from textual.widget import Widget
from textual.widgets import Static

from paddock_agent.frontend.text import Cell, Styled
from paddock_agent.tui.parts.environment import describe_lock
from paddock_agent.tui.parts.polling import PollingApp
from paddock_agent.tui.parts.text import bold, flat, lines, text

R = TypeVar("R")


class Label(Static):
    """Text that takes up no room while it is empty."""

    def __init__(self, *cells: Cell, id: str | None = None, classes: str | None = None) -> None:
        super().__init__(markup=False, id=id, classes=classes)
        self._shown = text(*cells)
        self.display = bool(self._shown)

    def render(self) -> Content:
        return self._shown

    def show(self, content: Content) -> None:
        if not content.is_same(self._shown):
            self._shown = content
            self.display = bool(content)
            self.refresh(layout=True)


def show_title(panel: Widget, words: str) -> None:
    """Textual would redraw the panel even if its title stayed the same."""
    if (title := flat(words)).markup != panel.border_title:
        panel.border_title = title


class KeyBar(Label):
    """The keys that work now. Unlike Textual's footer, it wraps where they do not fit."""

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self._list_keys())
        self._list_keys()

    def _list_keys(self) -> None:
        rows: list[list[Cell]] = [[]]
        for _, binding, enabled, _ in self.screen.active_bindings.values():
            if binding.show and enabled:
                name = Styled(binding.key_display or binding.key, "bold cyan")
                key: list[Cell] = [name, f" {binding.description}", "  "]
                if text(*rows[-1], *key).cell_length > self.app.size.width:
                    rows.append([])
                rows[-1] += key
        self.show(lines(row[:-1] for row in rows))

    def on_resize(self) -> None:
        self._list_keys()


class Page(Screen[R]):
    app: PollingApp

    def heading(self) -> list[Cell]:
        raise NotImplementedError

    def body(self) -> ComposeResult:
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        yield Label(id="heading")
        yield Label(id="alerts")
        yield from self.body()
        yield Label(id="notice")
        yield KeyBar()

    def on_mount(self) -> None:
        self.app.updated.subscribe(self, lambda _: self.update())
        self.call_after_refresh(self.update)

    def update(self) -> None:
        """Redraw. This runs after each poll."""
        self.query_one("#heading", Label).show(text(bold("Paddock  "), *self.heading()))
        self.query_one("#alerts", Label).show(Content("\n").join(map(text, self.alerts())))
        self.query_one("#notice", Label).show(text(self.app.notice or ""))

    def alerts(self) -> Iterator[Cell]:
        environment = self.app.environment
        if environment.outage:
            yield Styled(f"Not live, and trying again: {environment.outage}", "bold red")
        elif status := environment.status:
            if status.lock.holders:
                yield Styled(describe_lock(status.lock), "yellow")
            if status.storage_error:
                yield Styled(f"Changes are not stored yet: {status.storage_error}", "bold red")


class Confirm(ModalScreen[bool]):
    """Asks for y or n. Enter is not a yes, since it may still be held down from the last screen."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss(True)"),
        Binding("n,escape", "dismiss(False)"),
        Binding("ctrl+c", "app.quit"),
    ]

    def __init__(self, question: str) -> None:
        super().__init__()
        self._question = question

    def compose(self) -> ComposeResult:
        keys: list[Cell] = [Styled("y", "bold cyan"), " Yes   ", Styled("n", "bold cyan"), " No"]
        yield Label(self._question, "\n\n", *keys)


async def confirm(app: PollingApp, question: str) -> bool:
    return await app.push_screen_wait(Confirm(question))
