"""The cheap way for a call's paths to pass: one thread takes those of all calls that wait.

A task and a thread for each call would cost more than the call itself. A batch only ever says that
paths are inside. Any other call, and any that a slow filesystem has held up, is left to be judged
by itself. So one path that hangs delays the others of its batch for a moment, and refuses none.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Final

import trio

from paddock_supervisor.base.tasks import StartSoon
from paddock_supervisor.pipeline.rules.arguments import CannotJudge, PathsToCheck
from paddock_supervisor.pipeline.rules.paths import Lookups

_PATIENCE_SECONDS: Final = 0.5


class PathBatches:
    def __init__(self, spawn: StartSoon) -> None:
        self._spawn = spawn
        self._waiting: list[tuple[list[PathsToCheck], Callable[[bool], None]]] = []
        self._is_running = False
        self._thread = trio.CapacityLimiter(1)

    def check(self, paths: list[PathsToCheck], tell: Callable[[bool], None]) -> None:
        """`tell` hears later, and once, whether they are known to be inside."""
        if not self._is_running:
            self._spawn(self._run)
            self._is_running = True
        self._waiting.append((paths, tell))

    async def _run(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            passed = [False] * len(batch)
            if self._thread.available_tokens:  # Or else an earlier batch still hangs.
                await self._resolve([paths for paths, _ in batch], passed)
            for (_, tell), is_inside in zip(batch, passed, strict=True):
                tell(is_inside)
        self._is_running = False

    async def _resolve(self, batch: list[list[PathsToCheck]], passed: list[bool]) -> None:
        def resolve() -> None:
            lookups = Lookups()
            for place, paths in enumerate(batch):
                if patience.cancelled_caught:
                    return
                with suppress(CannotJudge):
                    passed[place] = not lookups.breaches_in(paths)

        # Whatever fails here fails again, and is reported, when its call is judged by itself.
        with trio.move_on_after(_PATIENCE_SECONDS) as patience, suppress(Exception):
            await trio.to_thread.run_sync(resolve, abandon_on_cancel=True, limiter=self._thread)
