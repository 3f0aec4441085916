"""One held call, to approve or reject.

It has a screen of its own because the list moves: a key pressed there could apply to a call
that has just taken the place of the one that the user read.
"""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from paddock_agent.frontend.review import argument_lines
from paddock_agent.frontend.text import Cell, one_line
from paddock_agent.frontend.wording import caller_in_words, time_left
from paddock_agent.tui.parts.form import Form, Row, TextBox
from paddock_agent.tui.parts.frame import Page
from paddock_agent.tui.parts.tabs import Scroller
from paddock_agent.tui.parts.text import bold, dim, lines
from paddock_protocol.calls import Approval


def describe_call(call: Approval) -> list[list[Cell]]:
    return [
        [dim("Tool    "), bold(one_line(call.tool)), f" of {call.server}"],
        [dim("Caller  "), caller_in_words(call.caller)],
        [dim("Why     "), one_line(call.reason)],
        [],
        [dim("Arguments" if call.arguments else "No arguments")],
        *argument_lines(call.arguments),
    ]


class DecisionPage(Page[str | None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss('allow')", "Approve"),
        Binding("a", "dismiss('session')", "Approve for this session"),
        Binding("n", "dismiss('deny')", "Reject"),
        Binding("escape", "dismiss(None)", "Decide later", key_display="esc"),
    ]

    def __init__(self, call: Approval) -> None:
        super().__init__()
        self._call = call
        self._scroller = Scroller()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        return not (parameters == ("session",) and self._call.stateless)

    def heading(self) -> list[Cell]:
        call = next(
            (each for each in self.app.environment.approvals if each.id == self._call.id), None
        )
        if call is None:
            return ["This call no longer waits."]
        left = f", with {time_left(call)}" if call.expires_at else ""
        longer = " It goes on below: press ↓." if self._scroller.max_scroll_y else ""
        return [f"A call waits for you{left}.{longer}"]

    def body(self) -> ComposeResult:
        self._scroller.label.show(lines([[], *describe_call(self._call)]))
        yield self._scroller


class RejectionForm(Form):
    def __init__(self, call: Approval) -> None:
        self._call = call
        row = Row("Reason", TextBox(example="optional"), hint="The agent is told this.")
        super().__init__(f"Reject {one_line(call.tool)}", {"reason": row})

    async def save(self) -> str:
        await self.app.client.decide_approval(self._call.id, "deny", self.typed("reason") or None)
        return f"Rejected {self._call.tool}."
