"""A table with a cursor, whose rows are replaced at each poll."""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Final, Generic, TypeVar

from rich.cells import cell_len
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from paddock_agent.frontend.text import Cell, one_line, plain
from paddock_agent.tui.parts.frame import Label
from paddock_agent.tui.parts.text import bold, dim, flat, text

T = TypeVar("T")

_WIDEST_COLUMN: Final = 30
_LONGEST_ROW: Final = 400


class Rows(ScrollView, can_focus=True, inherit_bindings=False):
    """Draws only the rows that are in view, since a server can have thousands of tools."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "step(-1)", show=False),
        Binding("down", "step(1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
        Binding("home", "first", show=False),
        Binding("end", "last", show=False),
    ]

    class CursorMoved(Message):
        pass

    def __init__(self) -> None:
        super().__init__()
        self.cursor = 0
        self._cells: list[Sequence[Cell]] = []
        self._widths: list[int] = []

    def show(self, cells: list[Sequence[Cell]], widths: list[int]) -> None:
        self._cells, self._widths = cells, widths
        self.virtual_size = Size(0, len(cells))
        self.refresh()

    def move_to(self, index: int) -> None:
        index = max(0, min(index, len(self._cells) - 1))
        if index != self.cursor:
            self.cursor = index
            self.call_after_refresh(self._scroll_to_cursor)
            self.refresh()
            self.post_message(self.CursorMoved())

    def _scroll_to_cursor(self) -> None:
        self.scroll_to_region(Region(0, self.cursor, 1, 1), animate=False, immediate=True)

    def action_step(self, rows: int) -> None:
        self.move_to((self.cursor + rows) % max(1, len(self._cells)))

    def action_page(self, pages: int) -> None:
        self.move_to(self.cursor + pages * self.scrollable_content_region.height)

    def action_first(self) -> None:
        self.move_to(0)

    def action_last(self) -> None:
        self.move_to(len(self._cells))

    def render_line(self, y: int) -> Strip:
        index, width = self.scroll_offset.y + y, self.scrollable_content_region.width
        if index >= len(self._cells):
            return Strip.blank(width, self.rich_style)
        row = _aligned(self._cells[index], self._widths).truncate(width, ellipsis=True, pad=True)
        if index == self.cursor:
            row = Content.styled(row.plain, "reverse")
        return Content.to_strips(self, row, width, 1, self.visual_style)[0]


class Table(Vertical, Generic[T]):
    """Shows one item in each row. The cursor stays with its item's key when the rows change."""

    def __init__(self, headings: Sequence[str], cells_of: Callable[[T], Sequence[Cell]]) -> None:
        self._header = Label(classes="header")
        self._rows = Rows()
        super().__init__(self._header, self._rows)
        self._headings = [*map(bold, headings)]
        self._cells_of = cells_of
        self._items: Mapping[str, T] = {}
        self._keys: list[str] = []
        self._cells: list[Sequence[Cell]] = []

    @property
    def selected(self) -> T | None:
        return self._items[self._keys[self._rows.cursor]] if self._keys else None

    def select(self, key: str) -> None:
        self._rows.move_to(self._keys.index(key))

    def show(self, items: Mapping[str, T], *, empty: str) -> None:
        """Replace the rows. If there are none, show the text `empty`.

        The mapping that is already shown is taken to be unchanged, and costs nothing.
        """
        self._header.set_class(not items, "empty")
        if not items:
            self._header.show(text(dim(empty)))
        if items is self._items:
            return
        selected = self._keys[self._rows.cursor] if self._keys else None
        self._items, self._keys = items, list(items)
        if (cells := [*map(self._cells_of, items.values())]) != self._cells:
            self._cells = cells
            *columns, _ = zip(self._headings, *cells, strict=True)
            widths = [min(_WIDEST_COLUMN, max(map(_width, set(each)))) for each in columns]
            self._rows.show(cells, widths)
            if items:
                self._header.show(_aligned(self._headings, widths))
        if selected is not None and selected in items:
            self.select(selected)
        else:
            self._rows.move_to(self._rows.cursor)


def _width(cell: Cell) -> int:
    return cell_len(one_line(plain(cell)))


def _aligned(cells: Sequence[Cell], widths: Sequence[int]) -> Content:
    """Pad or cut all columns but the last to their widths."""
    *first, last = (flat(cell)[:_LONGEST_ROW] for cell in cells)
    padded = [c.truncate(n, ellipsis=True, pad=True) for c, n in zip(first, widths, strict=True)]
    return Content("  ").join([*padded, last])
