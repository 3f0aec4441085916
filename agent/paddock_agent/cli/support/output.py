"""All that the CLI prints. Text goes through `safe`, so no server can drive a terminal.

Loading Rich would add a third to the time of a command. So it is loaded only to measure text that
is not ASCII, and for a spinner that has something to wait for.
"""

import contextlib
import os
import queue
import sys
import textwrap
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Final

import click
import msgspec

from paddock_agent.frontend.text import Cell, Styled, one_line, plain, safe, safe_json

_NARROWEST_COLUMN: Final = 12
_SECONDS_BEFORE_SPINNER: Final = 0.15


def say(*parts: Cell, err: bool = False) -> None:
    """Print a line without wrapping it."""
    click.echo("".join(_paint(safe(plain(part)), part, err=err) for part in parts), err=err)


def note(text: str) -> None:
    """Print a remark that is not the command's result, on standard error."""
    say(Styled(text, "dim"), err=True)


def warn(text: str) -> None:
    say(Styled("Warning: ", "yellow"), text, err=True)


def error(text: str) -> None:
    say(Styled("Error: ", "red"), text, err=True)


def say_json(value: object, *, indent: int = 2, err: bool = False) -> None:
    """Print JSON. With `indent` 0, it takes one line."""
    encoded = msgspec.json.encode(value)
    text = (msgspec.json.format(encoded, indent=indent) if indent else encoded).decode()
    click.echo(safe_json(text).encode(), err=err)


def table(headings: Sequence[str], rows: Iterable[Sequence[Cell]], *, wrap: bool = False) -> None:
    """Print columns. A terminal gets the last one cut or wrapped to fit, and a pipe whole rows."""
    lines: list[Sequence[Cell]] = [[Styled(heading, "bold") for heading in headings], *rows]
    texts = [[one_line(plain(cell)) for cell in line] for line in lines]
    *columns, _ = zip(*texts, strict=True)
    widths = [max(map(_width, column)) + 2 for column in columns]
    indent = sum(widths)
    room = _room_after(indent)
    rows_shown = []
    for line, (*first, last) in zip(lines, texts, strict=True):
        padded = [text + " " * (n - _width(text)) for text, n in zip(first, widths, strict=True)]
        if not room or (len(last) <= 2 * room and _width(last) <= room):
            fitted = last
        else:
            fitted = (
                _wrapped(last, room, indent)
                if wrap
                else _chopped(last[: 2 * room], room - 1)[0] + "…"
            )
        rows_shown.append("".join(map(_paint, [*padded, fitted], line)).rstrip())
    click.echo("\n".join(rows_shown))


def fields(pairs: Sequence[tuple[str, Cell]]) -> None:
    """Print labels with their values. No value is cut short."""
    indent = max(_width(one_line(label)) for label, _ in pairs) + 2
    room = _room_after(indent)
    for label, value in pairs:
        padded = one_line(label) + " " * (indent - _width(one_line(label)))
        shown = _wrapped(safe(plain(value)), room, indent)
        click.echo(_paint(padded, Styled(label, "bold")) + _paint(shown, value))


@contextlib.contextmanager
def spinner(text: str) -> Iterator[Callable[[str], None]]:
    """Show a spinner on standard error during the block, if that is a terminal.

    The block gets a function that shows progress: beside the spinner, or else on a line of its own.
    """
    if not sys.stderr.isatty():
        yield lambda progress: note(one_line(progress))
        return
    # None ends the spinner.
    texts = queue.SimpleQueue[str | None]()
    thread = threading.Thread(target=_spin, args=(text, texts), daemon=True)
    thread.start()
    try:
        yield texts.put
    finally:
        texts.put(None)
        thread.join()


def _spin(text: str | None, texts: queue.SimpleQueue[str | None]) -> None:
    with contextlib.suppress(queue.Empty):
        text = texts.get(timeout=_SECONDS_BEFORE_SPINNER)
    if text is None:
        return
    from rich.console import Console
    from rich.text import Text

    # While it spins, Rich puts what the command prints above it.
    colours: Final = "auto" if _is_coloured(err=True) else None
    console = Console(stderr=True, color_system=colours)
    with console.status(Text(one_line(text))) as status:
        while (text := texts.get()) is not None:
            status.update(Text(one_line(text)))


def _paint(text: str, cell: Cell, *, err: bool = False) -> str:
    """The text in the style of `cell`, if the stream shows styles."""
    if isinstance(cell, str) or not (text and cell.style and _is_coloured(err=err)):
        return text
    words = set(cell.style.split())
    colour = min(words - {"bold", "dim"}, default=None)
    return click.style(text, colour, bold="bold" in words or None, dim="dim" in words or None)


def _is_coloured(*, err: bool) -> bool:
    is_wanted = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return (sys.stderr if err else sys.stdout).isatty() and is_wanted


def _room_after(indent: int) -> int | None:
    """The width of the last column, or None if it is not to be fitted."""
    if not sys.stdout.isatty():
        return None
    chosen = os.environ.get("COLUMNS", "")
    room = (int(chosen) if chosen.isdecimal() else os.get_terminal_size().columns) - indent
    return room if room >= _NARROWEST_COLUMN else None


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _chopped(line: str, room: int) -> list[str]:
    """The line in pieces that each fit in `room` columns."""
    if line.isascii():
        return [line[start : start + room] for start in range(0, len(line), room)]
    from rich.cells import chop_cells

    return chop_cells(line, room)


def _wrapped(text: str, room: int | None, indent: int) -> str:
    lines = text.split("\n")
    if room:
        # textwrap counts characters, some of which take two columns.
        lines = [
            piece
            for line in lines
            for short in textwrap.wrap(line, room, break_on_hyphens=False) or [""]
            for piece in _chopped(short, room) or [""]
        ]
    return ("\n" + " " * indent).join(lines)
