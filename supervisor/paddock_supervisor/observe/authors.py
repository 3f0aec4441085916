"""Who is making the change at hand, and what it changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Final

import msgspec
import trio

from paddock_protocol.changes import Author, Change
from paddock_supervisor.base.redaction import Redactor
from paddock_supervisor.state.records import ServerRecord

# A secret may be among these before anyone has said that it is one.
_NAMED_ONLY: Final = frozenset({"args", "url", "settings.env", "settings.oauth", "pins"})
_LONGEST_VALUE: Final = 4096

_acting: Final[ContextVar[tuple[trio.lowlevel.Task, Author] | None]] = ContextVar(
    "acting", default=None
)


@contextmanager
def acting_as(author: Author) -> Iterator[None]:
    token = _acting.set((trio.lowlevel.current_task(), author))
    try:
        yield
    finally:
        _acting.reset(token)


def current_author() -> Author | None:
    """A task that the request starts inherits its context, and what that does later is its own."""
    acting = _acting.get()
    return acting[1] if acting and acting[0] is trio.lowlevel.current_task() else None


def changes_between(old: ServerRecord | None, new: ServerRecord, shared: Redactor) -> list[Change]:
    redactor = Redactor(shared)  # The new record's secrets are known nowhere yet.
    redactor.remember(new.id, [*new.secrets(), *(old.secrets() if old else ())])
    before, after = _fields(old) if old else {}, _fields(new)
    changes = []
    for name in after | before:
        was, now = before.get(name), after.get(name)
        if was != now:
            if name == "rules" and was and now:
                was, now = [r for r in was if r not in now], [r for r in now if r not in was]
            shown = (None, None) if name in _NAMED_ONLY else (was, now)
            changes.append(Change(name, *(_shown(value, redactor) for value in shown)))
    if old and old.material != new.material:
        changes.append(Change("material"))
    return changes


def _fields(record: ServerRecord) -> dict[str, Any]:
    fields = msgspec.json.decode(msgspec.json.encode(record.exported()))
    settings = {f"settings.{name}": value for name, value in fields.pop("settings", {}).items()}
    return {**fields, **settings}


def _shown(value: Any, redactor: Redactor) -> Any:
    return redactor.value(value) if len(msgspec.json.encode(value)) <= _LONGEST_VALUE else None
