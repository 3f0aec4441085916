"""The shell's prompt: history, and the same completion that bash gets."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Final

import click
from click.shell_completion import ShellComplete, split_arg_string
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.history import FileHistory, History, InMemoryHistory

from paddock_agent.cli.support import output
from paddock_protocol.extraction import Extraction

_SECRET_OPTION: Final = re.compile(
    r"\s['\"]?(--(env|header|bearer|client-secret|private-key)|-[eH])"
)


def typed_lines(root: click.Command, shared: list[str]) -> Iterator[str]:
    session = PromptSession[str](
        [("bold", "paddock> ")],
        history=_history(),
        completer=_Completer(root, shared),
        # Completing a tool's name may start its server, so it waits for Tab and never blocks keys.
        complete_while_typing=False,
        complete_in_thread=True,
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


class _Completer(Completer):
    def __init__(self, root: click.Command, shared: list[str]) -> None:
        self._click = ShellComplete(root, {}, "paddock", "")
        self._shared = shared

    def get_completions(
        self, document: Document, complete_event: CompleteEvent
    ) -> Iterator[Completion]:
        before, _, typed = document.text_before_cursor.rpartition(" ")
        words = split_arg_string(before)
        if words[:1] in (["help"], ["paddock"]):
            del words[0]
        # Click completes only the value of `--option=value`.
        replaced = typed.partition("=")[2] if typed.startswith("-") and "=" in typed else typed
        for item in self._click.get_completions([*self._shared, *words], typed):
            if item.type != "plain":
                paths = PathCompleter(only_directories=item.type == "dir")
                yield from paths.get_completions(Document(replaced), complete_event)
            elif words or item.value not in ("serve", "shell", "dial-stdio"):
                text = shlex.quote(item.value) + ("" if item.value.endswith("=") else " ")
                yield Completion(text, -len(replaced), item.value, item.help or "")


class _FilteredHistory(FileHistory):
    """Leaves out the lines that may hold a secret."""

    def store_string(self, string: str) -> None:
        extraction = Extraction()
        extraction.from_arguments(split_arg_string(string))
        if not (extraction.env or _SECRET_OPTION.search(string)):
            super().store_string(string)


def _history() -> History:
    """Only its owner can read the file, since the arguments of a call can be private."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    path = Path(state, "paddock", "history")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    except OSError as error:
        output.warn(f"cannot keep the history in {path}: {error.strerror}")
        return InMemoryHistory()
    return _FilteredHistory(path)
