"""A server's tools with their verdicts, and the changes to pinned ones."""

from typing import ClassVar, Final

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from paddock_agent.frontend import input_schemas, wording
from paddock_agent.frontend.draft import policy_patch
from paddock_agent.frontend.review import difference
from paddock_agent.frontend.text import Cell, one_line
from paddock_agent.tui.parts.changing import change_server
from paddock_agent.tui.parts.frame import confirm, show_title
from paddock_agent.tui.parts.table import Table
from paddock_agent.tui.parts.tabs import Scroller, ServerPane, on_selected
from paddock_agent.tui.parts.text import dim, lines
from paddock_protocol import policy
from paddock_protocol.pins import PinChange, Pins
from paddock_protocol.servers import ToolListing, ToolVerdict

_LONGEST_DESCRIPTION: Final = 10_000


class ToolsPane(ServerPane[ToolListing]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("space", "switch", "Allow or deny")]
    tab_name = "Tools"

    def compose(self) -> ComposeResult:
        self.table = Table(["TOOL", "VERDICT", "EFFECT", "DESCRIPTION"], _tool_row)
        self._about = Scroller(id="about").add_class("panel")
        self._listing: ToolListing | None = None
        self._tools: dict[str, ToolVerdict] = {}
        yield from (self.table, self._about)

    async def fetch(self) -> ToolListing:
        return await self.app.client.list_tools(self.server.id)

    def draw(self) -> None:
        if self.data is not self._listing:
            self._listing = self.data
            self._tools = {tool.name: tool for tool in self.data.tools} if self.data else {}
        none = self.data and (wording.message_of(self.data) or "It offers no tools.")
        self.table.show(self._tools, empty=none or self.placeholder)
        tool = self.table.selected
        self._about.display = bool(tool)
        if tool:
            show_title(self._about, tool.name)
            self._about.label.show(lines(self._describe(tool)))

    def _describe(self, tool: ToolVerdict) -> list[list[Cell]]:
        names = one_line(", ".join(input_schemas.properties(tool.input_schema)))
        described: list[list[Cell]] = [
            [(tool.description or "")[:_LONGEST_DESCRIPTION]],
            [dim("Arguments: "), names or "none"],
        ]
        if tool.verdict == "changed":
            described.insert(0, [wording.state("changed"), ": review it under Pins."])
        elif not tool.allowed and policy.allows(self.server.tool_policy, tool.name):
            described.insert(0, [wording.state("denied"), " by a rule: see Rules."])
        return described

    @on_selected
    async def action_switch(self, tool: ToolVerdict) -> str | None:
        denying = policy.allows(self.server.tool_policy, tool.name)
        config = await self.config()
        patch = policy_patch(config.tool_policy, "deny" if denying else "allow", [tool.name])
        done = f"The policy now {'denies' if denying else 'allows'} {one_line(tool.name)}."
        outcome = await change_server(self.app, config, patch, done)
        self.server = await self.app.client.get_server(config.id)
        return outcome


class PinsPane(ServerPane[Pins]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "approve", "Approve this change"),
        Binding("tab", "app.focus_next", "Scroll the change"),
    ]
    tab_name = "Pins"

    def compose(self) -> ComposeResult:
        self.table = Table(["TOOL", "CHANGE"], _change_row)
        self._difference = Scroller(id="difference").add_class("panel")
        self._drawn: PinChange | None = None
        self._difference.display = False
        yield from (self.table, self._difference)

    async def fetch(self) -> Pins:
        return await self.app.client.get_pins(self.server.id)

    def draw(self) -> None:
        changes = {change.digest: change for change in self.data.changes} if self.data else {}
        self.table.show(changes, empty=self._why_empty())
        change = self.table.selected
        if change is not self._drawn:
            self._drawn, self._difference.display = change, bool(change)
            if change:
                show_title(self._difference, change.name)
                self._difference.label.show(lines(difference(change)))

    def _why_empty(self) -> str:
        if not self.data:
            return self.placeholder
        if not self.data.pin_tools:
            return "Its tools are not pinned. Edit the server to hold back tools that change."
        return wording.message_of(self.data) or "No tool differs from what was approved."

    @on_selected
    async def action_approve(self, change: PinChange) -> str | None:
        name = one_line(change.name)
        if not await confirm(self.app, f"Approve the change of {name}?"):
            return None
        try:
            await self.app.client.approve_pins(self.server.id, change.digest)
        finally:
            self.invalidate()
        return f"Approved the change of {name}."


def _tool_row(tool: ToolVerdict) -> list[Cell]:
    effect = wording.state(tool.effect) if tool.effect else ""
    return [tool.name, wording.state(tool.verdict), effect, dim((tool.description or "")[:400])]


def _change_row(change: PinChange) -> list[Cell]:
    return [change.name, wording.state(change.change)]
