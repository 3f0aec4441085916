"""The part of the application that every screen uses: the client, the poll, and the notice line."""

import asyncio
import contextlib
from collections.abc import Awaitable
from typing import Final

from textual.app import App
from textual.signal import Signal
from textual.timer import Timer

from paddock_agent.client import AsyncClient
from paddock_agent.frontend.text import Styled
from paddock_agent.tui.parts.environment import PROBLEMS, EnvironmentView

_NOTICE_SECONDS: Final = 6
_PROBLEM_SECONDS: Final = 20
_PROGRESS_SECONDS: Final = 600


class PollingApp(App[None]):
    """Polls the daemon, and publishes `updated` after each poll and each change of `notice`.

    Polling, unlike a stream, needs no code for reconnecting: the next poll simply succeeds.
    """

    def __init__(self, client: AsyncClient, interval: float) -> None:
        super().__init__(ansi_color=True)
        self.client = client
        self.environment = EnvironmentView(client)
        self.notice: Styled | None = None
        self.updated = Signal[None](self, "updated")
        self._interval = interval
        self._stale = asyncio.Event()
        self._notice_timer: Timer | None = None

    def on_mount(self) -> None:
        self.run_worker(self._poll())

    def say(
        self, words: str | None, style: str = "green", seconds: float = _NOTICE_SECONDS
    ) -> None:
        if self._notice_timer:
            self._notice_timer.stop()
        self.notice = Styled(words, style) if words else None
        self._notice_timer = self.set_timer(seconds, lambda: self.say(None)) if words else None
        self.updated.publish(None)

    def show_progress(self, words: str) -> None:
        """The notice stays until the outcome replaces it."""
        self.say(words, "dim", _PROGRESS_SECONDS)

    def show_error(self, words: str) -> None:
        self.say(words, "bold red", _PROBLEM_SECONDS)

    def attempt(self, action: Awaitable[str | None]) -> None:
        """Run an action in the background, and show what it returns, or why it failed."""

        async def run() -> None:
            try:
                if outcome := await action:
                    self.say(outcome)
            except PROBLEMS as problem:
                self.show_error(self.environment.explain(problem))
            self._stale.set()

        self.run_worker(run())

    async def _poll(self) -> None:
        while True:
            self._stale.clear()
            known = {approval.id for approval in self.environment.approvals}
            await self.environment.refresh()
            if any(approval.id not in known for approval in self.environment.approvals):
                self.bell()
            self.updated.publish(None)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._interval):
                    await self._stale.wait()
