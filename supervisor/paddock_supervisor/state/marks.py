"""The first call of each tool, which is what a rule's `after` asks about.

Every tool is remembered, whether or not a rule names it, so that a rule which is added later knows
what the agent has read by then. A mark belongs to a server's name, and so outlasts the server.

A killed daemon must not forget a mark whose call it has sent. So a call that a rule names is sent
only once its mark is in the file. No other call waits for the file.

A reboot empties the state directory, and the mirror then brings back the rules, while a harness may
resume its conversation. So the marks that rules name also have a copy beside the mirror.
"""

import logging
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

import msgspec
import trio
from msgspec.structs import replace

from paddock_protocol.callers import Caller
from paddock_protocol.calls import Mark
from paddock_protocol.rules import LONGEST_TOOL_NAME, EarlierCall
from paddock_protocol.shapes import now
from paddock_supervisor.base.files import write_atomically
from paddock_supervisor.state.mirror import Mirror

# A harness chooses the names. Any further tools of a server share one mark, which counts for all.
_MOST_TOOLS: Final = 512

_log: Final = logging.getLogger("paddock")


class ExpectedCall(NamedTuple):
    """A call that has been admitted, and will set a mark unless it fails before it is sent."""

    server: str
    tool: str
    started: float


class Marks:
    """The marks of all servers, by the names of the server and the tool.

    `version` rises with each change, and `stored` are the keys of the marks that are in the file.
    The owner sets three functions. `named_calls` returns the `after` of all rules, `on_named` is
    called when a mark that they name is set, and `to_copy` returns those marks, free of secrets.
    """

    def __init__(self) -> None:
        self.version = 0
        self.stored: Collection[tuple[str, str]] = ()
        self.expected: dict[object, ExpectedCall] = {}
        self.named_calls: Callable[[], list[EarlierCall]] = list
        self.on_named: Callable[[Mark], None] = lambda mark: None
        self.to_copy: Callable[[], list[Mark]] = list
        self._marks: dict[tuple[str, str], Mark] = {}
        self._path: Path | None = None
        self._mirror = Mirror(None)
        self._copied: list[Mark] = []
        self._stored_version = 0
        self._writing = trio.Lock()
        self._fewer_expected = trio.Event()

    def open(self, path: Path, mirror: Mirror) -> None:
        """Blocks."""
        self._path, self._mirror = path, mirror
        if (marks := _read(path)) is not None:
            self.stored = {(mark.server, mark.tool) for mark in marks}
        elif mirror.marks_path and (marks := _read(mirror.marks_path)):
            self.version += 1
        self._marks = {(mark.server, mark.tool): mark for mark in marks or ()}

    def named(self) -> list[Mark]:
        after = self.named_calls()
        return [mark for mark in self._marks.values() if _is_among(mark, after)]

    def is_named(self, mark: Mark) -> bool:
        return _is_among(mark, self.named_calls())

    def first(self, after: Collection[EarlierCall], but: str | None = None) -> Mark | None:
        """The oldest mark that `after` names. `but` is the id of a call to leave out."""
        for mark in self._marks.values():
            is_own = but is not None and mark.call_id == but
            if not is_own and _is_among(mark, after):
                return mark
        return None

    def find(self, server: str, tool: str) -> Mark | None:
        return self._marks.get((server, tool)) or self._marks.get((server, ""))

    def add(self, server: str, tool: str, call_id: str, caller: Caller | None) -> Mark:
        """Sets the mark in memory, where it counts at once. `store` writes it."""
        is_full = sum(name == server for name, _ in self._marks) >= _MOST_TOOLS
        tool = "" if is_full or len(tool) > LONGEST_TOOL_NAME else tool
        mark = self._marks[server, tool] = Mark(server, tool, now(), call_id, caller)
        self.version += 1
        if self.is_named(mark):
            self.on_named(mark)
        return mark

    def follow_rename(self, old: str, new: str) -> None:
        """The marks count under both names, since a rule may have either. `store` writes that."""
        for (server, tool), mark in list(self._marks.items()):
            if server == old and (new, tool) not in self._marks:
                self._marks[new, tool] = replace(mark, server=new)
                self.version += 1

    def clear(self, keep: Collection[Mark | None] = ()) -> None:
        """Forgets the marks in memory. `store` writes that."""
        self._marks = {key: mark for key, mark in self._marks.items() if mark in keep}
        self.stored = self._marks.keys() & self.stored
        self.version += 1

    async def store(self) -> None:
        """Returns once the file has all changes so far. Raises `OSError`."""
        wanted = self.version
        with trio.CancelScope(shield=True):
            async with self._writing:
                if self._stored_version < wanted:
                    version, marks = self.version, dict(self._marks)
                    if (named := self.to_copy()) != self._copied:
                        await self._copy(named)
                    if self._path:
                        data = msgspec.json.encode(list(marks.values()))
                        await trio.to_thread.run_sync(write_atomically, self._path, data, 0o600)
                    self._stored_version = version
                    # Some may have been cleared, and even set again, during the write.
                    self.stored = {key for key in marks if self._marks.get(key) is marks[key]}

    async def catch_up(self) -> None:
        """Brings both files up to date, after a change of the servers or a rollback."""
        if self._mirror.path:
            async with self._writing:
                await self._copy(self.to_copy())
        with suppress(OSError):  # The next call that a rule names tries again, and reports it.
            await self.store()

    async def _copy(self, named: list[Mark]) -> None:
        await trio.to_thread.run_sync(self._mirror.write_marks, named)
        self._copied = named

    def expects(self, after: Collection[EarlierCall], before: float) -> bool:
        """Whether a call that `after` names arrived before that time, and is still on its way."""
        earlier = (call for call in self.expected.values() if call.started < before)
        return any(each.matches(call.server, call.tool) for call in earlier for each in after)

    def stop_expecting(self, call: object) -> None:
        if self.expected.pop(call, None):
            self._fewer_expected.set()
            self._fewer_expected = trio.Event()

    async def wait_while_expecting(self, after: Collection[EarlierCall], before: float) -> None:
        while self.expects(after, before):
            await self._fewer_expected.wait()


def _is_among(mark: Mark, after: Iterable[EarlierCall]) -> bool:
    return any(each.matches(mark.server, mark.tool) for each in after)


def _read(path: Path) -> list[Mark] | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[Mark])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        _log.warning("every rule with `after` applies, as %s is unusable: %s", path, error)
        return [Mark("", "", now())]
