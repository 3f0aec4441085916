"""The newest events, or the newest lines of a server's log."""

from collections import deque
from collections.abc import Sequence
from typing import Final

from textual import work
from textual.content import Content

from paddock_agent.client import PaddockError
from paddock_agent.frontend.text import Cell, Styled
from paddock_agent.frontend.wording import event_details
from paddock_agent.tui.parts.polling import PollingApp
from paddock_agent.tui.parts.tabs import Pane, Scroller
from paddock_agent.tui.parts.text import bold, dim, text
from paddock_protocol.status import Event, LogLine

_LONGEST_LINE: Final = 2000


class FeedView(Scroller):
    """Shows the log of a server, or with no `server_id` the events.

    It follows the end, unless it has been scrolled back.
    """

    app: PollingApp

    def __init__(self, server_id: str | None = None, *, kept: int = 300, id: str | None = None):
        super().__init__(id=id)
        self._server_id = server_id
        self._lines = deque[Content](maxlen=kept)
        self._after = 0
        self._epoch: object = None
        self._reading = False

    def on_mount(self) -> None:
        self.anchor()

    def catch_up(self) -> None:
        status = self.app.environment.status
        has_all_events = status and not self._server_id and status.last_seq == self._after
        is_current = has_all_events and self._epoch == self.app.environment.epoch
        if not (self._reading or (is_current and self._lines)):
            self._reading = True
            self._catch_up()

    @work
    async def _catch_up(self) -> None:
        if self._epoch != self.app.environment.epoch:
            self._epoch, self._after = self.app.environment.epoch, 0
            self._lines.clear()
        try:
            entries = await self._fetch()
        except PaddockError:
            return  # The alert at the top says why.
        finally:
            self._reading = False
        for entry in entries:
            self._after = max(self._after, entry.seq)
            line = text(*_describe(entry))
            self._lines.append(line.truncate(_LONGEST_LINE, ellipsis=True))
        if entries or not self._lines:
            self.label.show(Content("\n").join(self._lines) or text(dim("Nothing yet.")))

    async def _fetch(self) -> Sequence[Event | LogLine]:
        client, after, limit = self.app.client, self._after, self._lines.maxlen
        if self._server_id:
            return await client.get_logs(self._server_id, after=after, limit=limit)
        return await client.get_events(after=after, limit=limit)


class FeedPane(Pane):
    def __init__(self, tab_name: str, server_id: str | None = None) -> None:
        self.tab_name = tab_name
        self._feed = FeedView(server_id)
        super().__init__(self._feed)

    def update(self) -> None:
        self._feed.catch_up()


def _describe(entry: Event | LogLine) -> list[Cell]:
    time = dim(entry.time.astimezone().strftime("%H:%M:%S "))
    if isinstance(entry, Event):
        return [time, bold(f" {entry.type:18}"), *event_details(entry)]
    return [time, Styled(entry.text, "cyan") if entry.stream == "paddock" else entry.text]
