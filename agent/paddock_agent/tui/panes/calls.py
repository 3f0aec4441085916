"""Held calls, all calls in flight, and the marks of earlier ones."""

from typing import ClassVar, Final

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from paddock_agent.frontend.text import Cell, one_line
from paddock_agent.frontend.wording import age, caller_in_words, mark_cells, state, time_left
from paddock_agent.tui.forms.decision import DecisionPage, RejectionForm, describe_call
from paddock_agent.tui.parts.frame import Label, confirm
from paddock_agent.tui.parts.table import Table
from paddock_agent.tui.parts.tabs import Pane, on_selected
from paddock_agent.tui.parts.text import lines
from paddock_protocol.calls import Approval, CallInFlight, Mark

_LONGEST_PREVIEW: Final = 2000


class ApprovalsPane(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "review", "Review and decide")]
    tab_name = "Approvals"

    def compose(self) -> ComposeResult:
        self.table = Table(["WAITED", "TIME", "SERVER", "TOOL", "CALLER"], _approval_row)
        self._preview = Label(id="preview", classes="panel")
        self._previewed: Approval | None = None
        yield from (self.table, self._preview)

    def count(self) -> int:
        return len(self.app.environment.approvals)

    def update(self) -> None:
        empty = "No call waits. A rule that says `ask` holds calls here for your decision."
        self.table.show({call.id: call for call in self.app.environment.approvals}, empty=empty)
        if (call := self.table.selected) is not self._previewed:
            self._previewed = call
            self._preview.show(lines(describe_call(call) if call else ())[:_LONGEST_PREVIEW])

    @on_selected
    async def action_review(self, call: Approval) -> str | None:
        match await self.present(DecisionPage(call)):
            case "allow":
                await self.app.client.decide_approval(call.id, "allow")
                return f"Approved {call.tool}."
            case "session":
                await self.app.client.decide_approval(call.id, "allow", for_="session")
                return f"Approved {call.tool} for the rest of its session."
            case "deny":
                return await self.app.push_screen_wait(RejectionForm(call))
        return None


class CallsPane(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("d", "cancel", "Cancel the call")]
    tab_name = "Calls"

    def compose(self) -> ComposeResult:
        self.table = Table(["FOR", "STATE", "SERVER", "TOOL", "CALLER"], _call_row)
        yield self.table

    def count(self) -> int:
        return len(self.app.environment.calls)

    def update(self) -> None:
        calls = {call.id: call for call in self.app.environment.calls}
        self.table.show(calls, empty="No call is in flight.")

    @on_selected
    async def action_cancel(self, call: CallInFlight) -> str | None:
        tool = one_line(call.tool)
        if not await confirm(self.app, f"Cancel this call of {tool} at {call.server}?"):
            return None
        await self.app.client.cancel_call(call.id)
        return f"Cancelled {tool}."


class MarksPane(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("d", "clear", "Clear them all")]
    tab_name = "Marks"

    def compose(self) -> ComposeResult:
        self.table = Table(["SERVER", "TOOL", "CALL", "AGO", "CALLER"], mark_cells)
        yield self.table

    def count(self) -> int:
        return len(self.app.environment.marks)

    def update(self) -> None:
        marks = {f"{mark.server}:{mark.tool}": mark for mark in self.app.environment.marks}
        self.table.show(marks, empty="No call has put a rule with `after` in force.")

    @on_selected
    async def action_clear(self, mark: Mark) -> str | None:
        if not await confirm(self.app, "Lift these rules, though the agent may still be running?"):
            return None
        await self.app.client.clear_marks()
        return "Cleared the marks."


def _approval_row(call: Approval) -> list[Cell]:
    return [age(call.since), time_left(call), call.server, call.tool, caller_in_words(call.caller)]


def _call_row(call: CallInFlight) -> list[Cell]:
    caller = caller_in_words(call.caller)
    return [age(call.since), state(call.state), call.server, call.tool, caller]
