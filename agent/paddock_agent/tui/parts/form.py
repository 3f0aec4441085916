"""Forms and their fields. Enter saves, and what was typed stays when that fails."""

import asyncio
import contextlib
import math
import re
import shlex
import traceback
from collections.abc import Mapping, Sequence
from typing import ClassVar, Final

from textual import events, on, work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.content import Content
from textual.message import Message
from textual.reactive import reactive
from textual.widget import Widget
from textual.widgets import Input

from paddock_agent.frontend.draft import group_pairs
from paddock_agent.frontend.errors import UsageError
from paddock_agent.frontend.text import Cell, Styled, safe
from paddock_agent.tui.parts.environment import PROBLEMS
from paddock_agent.tui.parts.frame import Label, Page
from paddock_agent.tui.parts.text import dim, text
from paddock_protocol.credentials import clean_secret

NO_YES: Final = ("no", "yes")

# Terminals paste a line end as a carriage return.
_LINE_END: Final = re.compile(r"\r\n|\r|\n")


async def _run_binding(field: Widget, event: events.Key) -> None:
    """Act on a key at once.

    Textual looks bindings up later, so of keys that arrive together, one could reach the field
    that has the focus by then.
    """
    for binding in Binding.make_bindings(field.BINDINGS):
        if binding.key == event.key and await field.app.run_action(binding.action, field):
            event.stop()


class TextBox(Input):
    """One line of text. A secret shows as dots."""

    def __init__(self, value: str = "", example: str = "", *, secret: bool = False) -> None:
        self._original = value
        self._original_escaped = safe(value).replace("\n", "\\n").replace("\t", "\\t")
        super().__init__(
            self._original_escaped, example, password=secret, compact=True, select_on_focus=False
        )

    @property
    def changed(self) -> bool:
        return self.value != self._original_escaped

    @property
    def typed(self) -> str:
        """The value. An untouched field gives the original, with its control characters."""
        if not self.changed:
            return self._original
        return clean_secret(self.value) if self.password else self.value.strip()

    async def on_key(self, event: events.Key) -> None:
        await _run_binding(self, event)

    def on_paste(self, event: events.Paste) -> None:
        """Take every line. Textual keeps only the first, which silently cuts a key file short."""
        event.prevent_default().stop()
        separator = "\n" if self.password else " "
        self.replace(separator.join(_LINE_END.split(event.text)), *sorted(self.selection))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return not (self.password and action in ("copy", "cut"))


class Choice(Widget, can_focus=True):
    """A choice among a few words. Textual's own switches show their state by colour alone."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "step(1)", "Choose"),
        Binding("right", "step(1)", show=False),
        Binding("left", "step(-1)", show=False),
    ]

    class Changed(Message):
        pass

    typed = reactive("", layout=True)

    def __init__(self, options: Sequence[str], chosen: str | bool) -> None:
        super().__init__()
        self._options = options
        self._original = self.typed = options[chosen] if isinstance(chosen, bool) else chosen

    @property
    def changed(self) -> bool:
        return self.typed != self._original

    def render(self) -> Content:
        style = "bold reverse" if self.has_focus else "bold"
        return Content("  ").join(
            text(Styled(f"(•) {word}", style) if word == self.typed else dim(f"( ) {word}"))
            for word in self._options
        )

    async def on_key(self, event: events.Key) -> None:
        await _run_binding(self, event)

    def action_step(self, step: int) -> None:
        index = self._options.index(self.typed) + step
        self.typed = self._options[index % len(self._options)]
        self.post_message(self.Changed())


class Row(Horizontal):
    def __init__(self, label: str, *fields: TextBox | Choice, hint: str = "") -> None:
        super().__init__(Label(label or " ", classes="name"), *fields)
        self.label = label.strip()
        self.fields = fields
        self.field = fields[-1]
        self.hint = hint


class Form(Page[str | None]):
    """A page of fields. Its result is the message from `save`, or None if it was cancelled."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "save", "Save", priority=True),
        Binding("down", "move(1)", "Next field", key_display="↓ ↑", priority=True),
        Binding("up", "move(-1)", show=False, priority=True),
        Binding("escape", "cancel", "Cancel", key_display="esc"),
    ]
    AUTO_FOCUS = "TextBox, Choice"

    def __init__(self, title: str, rows: Mapping[str, Row], preface: str = "") -> None:
        super().__init__()
        self._title = title
        self._preface = preface
        self.rows = dict(rows)
        self._saving = False

    async def save(self) -> str | None:
        """Make the change. Returns the message for the user, or None to leave the form open."""
        raise NotImplementedError

    def update_rows(self) -> None:
        """Show the rows that apply, and hide the others. This runs after each change of a field."""

    def heading(self) -> list[Cell]:
        return [self._title]

    def body(self) -> ComposeResult:
        with VerticalScroll(id="fields", can_focus=False):
            yield Label(self._preface, id="preface")
            yield from self.rows.values()
        yield Label(id="hint")
        yield Label(id="problem")

    def on_mount(self) -> None:
        self.app.say(None)
        self.update_rows()

    @on(Input.Changed)
    @on(Choice.Changed)
    def _field_changed(self) -> None:
        self.update_rows()

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        if isinstance(row := event.widget.parent, Row):
            self.query_one("#hint", Label).show(text(dim(row.hint)))

    def typed(self, key: str) -> str:
        """The value of a row, or "" while the row is hidden."""
        return self.rows[key].field.typed if self.rows[key].display else ""

    def changed(self, key: str) -> bool:
        return self.rows[key].display and self.rows[key].field.changed

    def is_on(self, key: str) -> bool:
        return self.typed(key) == "yes"

    def words(self, key: str) -> list[str]:
        try:
            return shlex.split(self.typed(key))
        except ValueError as error:
            raise UsageError(f"{self.rows[key].label}: {str(error).lower()}.") from None

    def groups(self, key: str, form: str) -> dict[str, list[str]]:
        """The values of NAME=VALUE words, by name."""
        return group_pairs(self.words(key), f"{self.rows[key].label}: write each as {form}.")

    def number(self, key: str) -> float | None:
        if not self.typed(key):
            return None
        # JSON has no `nan` or `inf`, which would be sent as null, and so remove a limit.
        with contextlib.suppress(ValueError):
            if math.isfinite(number := float(self.typed(key))):
                return int(number) if number.is_integer() else number
        raise UsageError(f"{self.rows[key].label}: give a number.")

    async def action_move(self, step: int) -> None:
        # Keys that arrived together with this one may reveal a row, so let the field take them.
        await asyncio.sleep(0)
        self.update_rows()
        # Textual's own order goes by position on the screen, which such a row does not have yet.
        fields = [each for row in self.query(Row) if row.display for each in row.fields]
        index = next((n for n, each in enumerate(fields) if each is self.focused), -step)
        self.set_focus(fields[(index + step) % len(fields)])

    def action_cancel(self) -> None:
        if not self._saving:
            self.dismiss(None)

    def action_save(self) -> None:
        if not self._saving:
            self._saving = True
            self._save()

    @work
    async def _save(self) -> None:
        label = self.query_one("#problem", Label)
        label.show(text(dim("Saving…")))
        problem = ""
        try:
            if outcome := await self.save():
                self.dismiss(outcome)
        except PROBLEMS as error:
            problem = self.app.environment.explain(error)
        except Exception as error:
            # Textual would print the traceback with its variables, the typed secrets among them.
            place = traceback.extract_tb(error.__traceback__)[-1]
            problem = f"Internal error: {type(error).__name__} in {place.name}, line {place.lineno}"
        self._saving = False
        label.show(text(Styled(problem, "bold red")))


def as_words(groups: Mapping[str, Sequence[str]]) -> str:
    return shlex.join(f"{name}={value}" for name, values in groups.items() for value in values)
