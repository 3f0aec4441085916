"""Puts a section's results between its two marks in docs/performance.md."""

from pathlib import Path

PATH = Path(__file__).parents[1] / "docs/performance.md"

_AFTER_THE_RESULTS = "## Running it\n"


def filled(text, name, heading, results):
    """A section that has no marks yet gets them, under its own heading."""
    begin, end = f"<!-- {name}: begin -->", f"<!-- {name}: end -->"
    if begin not in text:
        place = text.index(_AFTER_THE_RESULTS)
        text = f"{text[:place]}## {heading}\n\n{begin}{end}\n\n{text[place:]}"
    return f"{text[: text.index(begin)]}{begin}\n\n{results}\n\n{text[text.index(end) :]}"
