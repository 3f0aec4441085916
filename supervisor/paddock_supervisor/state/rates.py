"""The times of the calls that rates count, in memory and in a file for each server.

A count that belonged to a rule would start afresh whenever the rule was rewritten. So the calls are
kept by tool, apart from any rule, and each version of the rules derives its counts from them.

A task writes the files at most five times a second, or at once for a call that waits for `flush`.
So a killed daemon forgets only the last calls that did not wait.
"""

import logging
import math
import os
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from copy import copy
from operator import attrgetter
from pathlib import Path
from typing import Final, cast

import msgspec
import trio

from paddock_protocol.rules import LONGEST_SECONDS, Effect, Rate

_FINEST_SLICE_SECONDS: Final = 0.05
_SLICE_PER_AGE: Final = 0.01
_SLICES_BETWEEN_MERGES: Final = 128
_SLICES_IN_WINDOW: Final = 1000
# A harness chooses the names. Calls of any further tools are kept together, and count for all.
_MOST_TOOLS: Final = 256
_OTHER_TOOLS: Final = ""
_BATCH_SECONDS: Final = 0.2
_FLUSH_SECONDS: Final = 0.5
_RETRY_SECONDS: Final = 2.0

_log: Final = logging.getLogger("paddock")


class Slice(msgspec.Struct, array_like=True, gc=False):
    """`count` calls that came after the previous slice, the last of them at the time `end`."""

    end: float
    count: int


class Timeline:
    """The times of calls. Those that are close together share a slice, to bound the memory.

    A call is treated as if it came at the end of its slice. So a rate may count it a little too
    long, and never too briefly.
    """

    def __init__(
        self, slices: Iterable[Slice] = (), slice_seconds: float = _FINEST_SLICE_SECONDS
    ) -> None:
        self.slices = deque(slices)
        self.total = sum(each.count for each in self.slices)
        self._slice_seconds = slice_seconds
        self._slice_closes = -math.inf
        self._merge_at = 0

    def add(self, now: float) -> None:
        if now > self._slice_closes:
            self._compact(now)
            self._slice_closes = now + self._slice_seconds
            self.slices.append(Slice(now, 0))
        newest = self.slices[-1]
        newest.end = now
        newest.count += 1
        self.total += 1

    def remove(self, when: float) -> None:
        for each in self.slices:
            if each.end >= when and each.count:
                each.count -= 1
                self.total -= 1
                return

    def forget_until(self, when: float) -> None:
        while self.slices and self.slices[0].end <= when:
            self.total -= self.slices.popleft().count

    def _compact(self, now: float) -> None:
        """Merges old slices, since the times of old calls need not be known as exactly."""
        if len(self.slices) > self._merge_at:
            self.forget_until(now - LONGEST_SECONDS)
            merged: deque[Slice] = deque()
            for each in self.slices:
                longest = (now - each.end) * _SLICE_PER_AGE
                if len(merged) > 1 and each.end - merged[-2].end <= longest:
                    each.count += merged.pop().count
                merged.append(each)
            self.slices, self._merge_at = merged, len(merged) + _SLICES_BETWEEN_MERGES


class RateWindow(Timeline):
    """The calls that one rate counts at present."""

    def __init__(self, rate: Rate, slices: Iterable[Slice] = ()) -> None:
        super().__init__(slices, rate.seconds / _SLICES_IN_WINDOW)
        self.rate = rate

    def wait(self, now: float) -> float:
        """Returns the seconds until there is room for a call."""
        self._compact(now)
        too_many = self.total - self.rate.calls + 1
        for each in self.slices if too_many > 0 else ():
            if (too_many := too_many - each.count) <= 0:
                return each.end - (now - self.rate.seconds)
        return 0

    def _compact(self, now: float) -> None:
        self.forget_until(now - self.rate.seconds)


class _Saved(msgspec.Struct):
    """Adding `epoch` to one of the times gives the time on the wall clock."""

    epoch: float
    tools: dict[str, list[Slice]]


def counted_as(tool: str, effect: Effect | None) -> str:
    """A call whose effect is not known counts as destructive. No tool's name has a NUL."""
    return tool if effect in (None, "destructive") else f"{tool}\0{effect}"


class SentCalls:
    """One server's calls, by the key that `counted_as` gives. Times are on trio's clock."""

    def __init__(self, files: "RateFiles | None" = None) -> None:
        self.files = files or RateFiles()
        self.is_saved = True
        self._by_tool: dict[str, Timeline] = {}

    def add(self, tool: str, now: float) -> None:
        (self._by_tool.get(tool) or self._timeline_of(tool)).add(now)
        if self.is_saved:
            self.is_saved = False
            self.files.save_soon()

    def remove(self, tool: str, when: float) -> None:
        """Removes a call that was taken back before the server had read it."""
        self._timeline_of(tool).remove(when)
        self.is_saved = False
        self.files.save_soon()

    def slices_of(
        self, matches: Callable[[str], bool], covers: Callable[[Effect], bool] = bool
    ) -> list[Slice]:
        """Returns copies of the slices of the matching tools and effects, oldest first."""

        def counts(key: str) -> bool:
            tool, _, effect = key.partition("\0")
            return matches(tool) and covers(cast(Effect, effect or "destructive"))

        tools = [key for key in self._by_tool if key == _OTHER_TOOLS or counts(key)]
        slices = (copy(each) for tool in tools for each in self._by_tool[tool].slices)
        return sorted(slices, key=attrgetter("end"))

    def encode(self) -> bytes:
        tools = {tool: list(timeline.slices) for tool, timeline in self._by_tool.items()}
        return msgspec.json.encode(_Saved(time.time() - trio.current_time(), tools))

    def restore(self, data: bytes) -> None:
        saved, now = msgspec.json.decode(data, type=_Saved), trio.current_time()
        shift = saved.epoch - (time.time() - now)
        for tool, slices in saved.tools.items():
            # No call lies in the future, even if the wall clock has been set back.
            timeline = Timeline(Slice(min(each.end + shift, now), each.count) for each in slices)
            timeline.forget_until(now - LONGEST_SECONDS)
            if timeline.total:
                self._by_tool[tool] = timeline

    def _timeline_of(self, tool: str) -> Timeline:
        has_room = tool in self._by_tool or len(self._by_tool) < _MOST_TOOLS
        return self._by_tool.setdefault(tool if has_room else _OTHER_TOOLS, Timeline())


class RateFiles:
    """The sent calls of all servers. It `is_working` while `run` succeeds in writing them."""

    def __init__(self) -> None:
        self.is_working = False
        self._directory: Path | None = None
        self._calls: dict[str, SentCalls] = {}
        self._any_change = trio.Event()
        self._write_now = trio.Event()
        self._next_write = trio.Event()

    def load(self, server_id: str) -> SentCalls:
        """Call this once for each server. Blocks."""
        calls = self._calls[server_id] = SentCalls(self)
        if self._directory:
            path = self._directory / server_id
            try:
                with suppress(FileNotFoundError):
                    calls.restore(path.read_bytes())
            except (OSError, ValueError, msgspec.DecodeError) as error:
                _log.warning("a server's rates start afresh, as %s is unusable: %s", path, error)
        return calls

    def keep_only(self, server_ids: Collection[str]) -> None:
        if removed := self._calls.keys() - server_ids:
            self._calls = {key: calls for key, calls in self._calls.items() if key not in removed}
            self.save_soon()

    def save_soon(self) -> None:
        self._any_change.set()

    async def flush(self) -> None:
        """Waits until the calls so far are written, unless the disk hangs."""
        self._any_change.set()
        self._write_now.set()
        with trio.move_on_after(_FLUSH_SECONDS):
            await self._next_write.wait()

    async def run(
        self, directory: Path, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        self._directory, self.is_working = directory, True
        task_status.started()
        try:
            while True:
                await self._any_change.wait()
                with trio.move_on_after(_BATCH_SECONDS if self.is_working else _RETRY_SECONDS):
                    await self._write_now.wait()
                await self._save(directory)
        finally:
            if self._any_change.is_set():
                await self._save(directory)

    async def _save(self, directory: Path) -> None:
        written, files = self._next_write, {}
        self._any_change, self._write_now, self._next_write = (trio.Event() for _ in range(3))
        for server_id, calls in self._calls.items():
            if not (calls.is_saved and self.is_working):
                files[server_id], calls.is_saved = calls.encode(), True
        try:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(_write, directory, files, set(self._calls))
            self.is_working = True
        except OSError as error:
            if self.is_working:
                _log.warning("the counts of rates are only in memory for now: %s", error)
            self.is_working = False
            self.save_soon()
        written.set()


def _write(directory: Path, files: dict[str, bytes], servers: Collection[str]) -> None:
    """Also removes the files of all but `servers`. A sync would only delay the next write."""
    for server_id, data in files.items():
        directory.mkdir(0o700, exist_ok=True)
        (directory / ".new").write_bytes(data)
        os.replace(directory / ".new", directory / server_id)
    for path in directory.glob("*"):
        if path.name not in servers:
            path.unlink()
