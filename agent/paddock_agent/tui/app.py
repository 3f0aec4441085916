"""The application, and its two main screens: the Environment, and one server."""

from collections.abc import Iterator
from typing import ClassVar, Final

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from paddock_agent.client import AsyncClient
from paddock_agent.frontend import wording
from paddock_agent.frontend.text import Cell, Styled
from paddock_agent.tui.panes.calls import ApprovalsPane, CallsPane, MarksPane
from paddock_agent.tui.panes.feeds import FeedPane
from paddock_agent.tui.panes.limits import LimitsPane, RulesPane
from paddock_agent.tui.panes.servers import ServersPane
from paddock_agent.tui.panes.tools import PinsPane, ToolsPane
from paddock_agent.tui.parts.environment import ServerView
from paddock_agent.tui.parts.frame import Page
from paddock_agent.tui.parts.polling import PollingApp
from paddock_agent.tui.parts.tabs import Pane, Scroller, Tabbed
from paddock_agent.tui.parts.text import bold, dim, lines

_BACK: Final = Binding("escape", "dismiss", "Back", key_display="esc")
_HELP: Final = {
    "1-5, ← →": "Change the tab. The bottom lines name the keys that work there.",
    "↑ ↓": "Move in a list, or scroll. Page Up, Page Down, Home and End too.",
    "tab": "Move between a list and the text below it.",
    "esc": "Go back, and change nothing.",
    "": "",
    "harness": "The agent program, such as Claude Code.",
    "session": "A harness's link to one server.",
    "revision": "A number that rises with each change of a server. A change ends",
    " ": "the server's open sessions.",
    "Run": "A stretch of agent work. While it lasts, no definition changes.",
    "  ": "Decisions, rules, rotation, suspension and restarts still work.",
    "suspend": "Refuse a server's calls at once, until you resume it.",
    "disable": "Offer a server to no harness.",
    "rule": "Denies, limits, or asks you about the calls of some tools.",
    "mark": "An earlier call that has put a rule with `after` in force.",
    "pin": "A tool's approved definition. A tool that differs is held back.",
    "confinement": "The files, hosts, memory and processes that a server may use.",
}


class Home(Tabbed):
    def __init__(self) -> None:
        super().__init__(
            [ServersPane(), ApprovalsPane(), CallsPane(), FeedPane("Events"), MarksPane()]
        )

    def heading(self) -> list[Cell]:
        if not (status := self.app.environment.status):
            return [dim("connecting…")]
        memory = status.memory_bytes + sum(each.memory_bytes or 0 for each in status.servers)
        facts = f"{wording.count(len(status.servers), 'server')}, {wording.memory(memory)} in all"
        return [status.environment_id, dim(f"  {facts}")]

    def alerts(self) -> Iterator[Cell]:
        yield from super().alerts()
        if not isinstance(self.pane, ApprovalsPane):
            yield from _held_calls(self.app, "2")


class ServerScreen(Tabbed):
    BINDINGS: ClassVar[list[BindingType]] = [_BACK]

    def __init__(self, view: ServerView) -> None:
        self._server = server = view.server
        panes: list[Pane] = [ToolsPane(server), RulesPane(server), PinsPane(server)]
        if server.command:
            panes.append(LimitsPane(server))
        first = len(panes) if view.status.state == "failed" else 0
        super().__init__([*panes, FeedPane("Log", server.id)], first)

    def heading(self) -> list[Cell]:
        view = self.app.environment.servers.get(self._server.id)
        name = (view.server if view else self._server).name
        return [f"{name}  ", wording.state(view.status.state if view else "removed")]

    def alerts(self) -> Iterator[Cell]:
        yield from super().alerts()
        yield from _held_calls(self.app, "esc and 2")


class Help(Page[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        _BACK,
        Binding("q,question_mark", "dismiss", show=False),
    ]

    def heading(self) -> list[Cell]:
        return ["Keys and words"]

    def body(self) -> ComposeResult:
        scroller = Scroller()
        entries: list[list[Cell]] = [[bold(f"{key:12}"), words] for key, words in _HELP.items()]
        scroller.label.show(lines([[], *entries]))
        yield scroller


def _held_calls(app: PollingApp, keys: str) -> Iterator[Cell]:
    if held := len(app.environment.approvals):
        calls = "A call waits" if held == 1 else f"{held} calls wait"
        yield Styled(f"{calls} for your decision: press {keys}.", "bold yellow")


class PaddockApp(PollingApp):
    TITLE = "paddock tui"
    CSS_PATH = "style.tcss"
    ENABLE_COMMAND_PALETTE = False

    def __init__(self, client: AsyncClient, interval: float = 1) -> None:
        super().__init__(client, interval)
        self.theme = "ansi-dark"

    def get_default_screen(self) -> Home:
        return Home()

    def action_help(self) -> None:
        self.push_screen(Help())

    def action_help_quit(self) -> None:
        """Quit on Ctrl-C, as other commands do. Textual would only show a hint."""
        self.exit()

    def action_open_server(self, server_id: str) -> None:
        if view := self.environment.servers.get(server_id):
            self.push_screen(ServerScreen(view))


async def run(runtime_dir: str) -> int:
    async with AsyncClient(runtime_dir, timeout=600, retry_seconds=0) as client:
        app = PaddockApp(client)
        # With the mouse left to the terminal, text can be selected and copied as usual.
        await app.run_async(mouse=False)
    return app.return_code or 0
