"""The servers, and the actions that apply to a whole server."""

from collections.abc import Iterator
from typing import ClassVar, Final

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from paddock_agent.frontend import protection, upgrades, wording
from paddock_agent.frontend.text import Cell, Styled, one_line
from paddock_agent.tui.forms.credentials import LoginForm, RotationForm
from paddock_agent.tui.forms.server import ServerForm
from paddock_agent.tui.panes.feeds import FeedView
from paddock_agent.tui.parts.changing import change_server
from paddock_agent.tui.parts.environment import ServerView
from paddock_agent.tui.parts.frame import Label, confirm, show_title
from paddock_agent.tui.parts.table import Table
from paddock_agent.tui.parts.tabs import Pane, on_selected
from paddock_agent.tui.parts.text import dim, lines

_NEXT_STEP: Final = {
    "idle": "It starts at first need.",
    "failed": "Press c to try again, or enter for its log.",
    "suspended": "Its calls are refused. Press s to resume it.",
    "disabled": "No harness is offered it. Press x to enable it.",
    "paused": "It is stopped while a rollback lasts.",
}


class ServersPane(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "open", "Open"),
        Binding("a", "add", "Add"),
        Binding("e", "edit", "Edit"),
        Binding("c", "check", "Check"),
        Binding("r", "restart", "Restart"),
        Binding("s", "suspend", "Suspend"),
        Binding("s", "resume", "Resume"),
        Binding("x", "disable", "Disable"),
        Binding("x", "enable", "Enable"),
        Binding("l", "log_in", "Log in"),
        Binding("k", "rotate", "Rotate secrets"),
        Binding("u", "upgrade", "Upgrade"),
        Binding("d", "remove", "Remove"),
    ]
    tab_name = "Servers"

    def compose(self) -> ComposeResult:
        headings = ["SERVER", "STATE", "MEMORY", "SESSIONS", "CALLS", "TOOLS", "PROTECTION"]
        self.table = Table(headings, _row)
        self._details = Label(id="details", classes="panel")
        self._events = FeedView(kept=50, id="recent")
        self._events.can_focus = False
        self._events.add_class("panel").border_title = "Latest events"
        self._applies: dict[str, bool] | None = None
        yield from (self.table, self._details, self._events)

    def update(self) -> None:
        environment = self.app.environment
        empty = "No servers yet. Press a to add one." if environment.status else ""
        self.table.show(environment.servers, empty=empty)
        self.table.styles.height = len(environment.servers) + 2
        view = self.table.selected
        show_title(self._details, view.name if view else "")
        self._details.show(lines(_details(view) if view else ()))
        self._events.catch_up()
        if (applies := _which_keys_apply(view) if view else None) != self._applies:
            self._applies = applies
            self.refresh_bindings()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Textual neither lists nor runs a key whose action this refuses."""
        if not (view := self.table.selected):
            return action == "add"
        return _which_keys_apply(view).get(action, True)

    async def action_open(self) -> None:
        if view := self.table.selected:
            await self.app.run_action(f"open_server({view.id!r})")

    def action_add(self) -> None:
        self.app.attempt(self._add())

    async def _add(self) -> str | None:
        known = set(self.app.environment.servers)
        outcome = await self.present(ServerForm())
        await self.app.environment.refresh()
        self.update()
        for key in self.app.environment.servers.keys() - known:
            self.table.select(key)
        return outcome

    @on_selected
    async def action_edit(self, server: ServerView) -> str | None:
        return await self.present(ServerForm(await self.app.client.get_config(server.id)))

    @on_selected
    async def action_check(self, server: ServerView) -> str | None:
        self.app.show_progress(f"Checking {server.name}…")
        check = await self.app.client.check_server(server.id)
        if check.status == "connected":
            return f"{server.name} answers, and offers {wording.count(len(check.tools), 'tool')}."
        await self.app.environment.refresh()
        after = self.app.environment.servers.get(server.id)
        why = one_line(wording.check_message(check, after.status if after else None))
        self.app.show_error(f"{server.name} is {check.status}: {why}")
        return None

    @on_selected
    async def action_restart(self, server: ServerView) -> str | None:
        question = f"Restart {server.name}? Its calls in flight fail, and its state is lost."
        if not await confirm(self.app, question):
            return None
        self.app.show_progress(f"Restarting {server.name}…")
        status = await self.app.client.restart_server(server.id)
        return f"Restarted {server.name}. It is {status.state}."

    @on_selected
    async def action_upgrade(self, server: ServerView) -> str | None:
        self.app.show_progress(f"Looking for newer releases of {server.name}…")
        planned = await self.app.client.upgrade_package(server.id, dry_run=True)
        outlook = upgrades.summary(server.name, planned, dry_run=True)
        if not planned.packages:
            return outlook
        if not await confirm(self.app, f"{outlook} Upgrade it, and end its sessions?"):
            return None
        self.app.show_progress(f"Upgrading {server.name}…")
        done = await self.app.client.upgrade_package(server.id)
        return upgrades.summary(server.name, done, dry_run=False)

    @on_selected
    async def action_suspend(self, server: ServerView) -> str:
        await self.app.client.suspend_server(server.id)
        return f"Suspended {server.name}."

    @on_selected
    async def action_resume(self, server: ServerView) -> str:
        await self.app.client.resume_server(server.id)
        return f"Resumed {server.name}."

    @on_selected
    async def action_disable(self, server: ServerView) -> str | None:
        return await self._switch(server, enabled=False)

    @on_selected
    async def action_enable(self, server: ServerView) -> str | None:
        return await self._switch(server, enabled=True)

    async def _switch(self, server: ServerView, *, enabled: bool) -> str | None:
        config = await self.app.client.get_config(server.id)
        done = f"{'Enabled' if enabled else 'Disabled'} {server.name}."
        return await change_server(self.app, config, {"enabled": enabled}, done)

    @on_selected
    async def action_log_in(self, server: ServerView) -> str | None:
        self.app.show_progress(f"Finding the provider of {server.name}…")
        start = await self.app.client.start_authorization(server.id)
        return await self.present(LoginForm(server, start))

    @on_selected
    async def action_rotate(self, server: ServerView) -> str | None:
        names = await self.app.client.get_credentials(server.id)
        if not (names.stored or names.missing):
            return f"{server.name} has no secrets to rotate. Press e to give it some."
        config = await self.app.client.get_config(server.id)
        return await self.present(RotationForm(config, names))

    @on_selected
    async def action_remove(self, server: ServerView) -> str | None:
        if not await confirm(self.app, f"Remove {server.name}, with its secrets and its rules?"):
            return None
        await self.app.client.delete_server(server.id)
        return f"Removed {server.name}."


def _which_keys_apply(view: ServerView) -> dict[str, bool]:
    suspended = view.status.state == "suspended"
    return {
        "suspend": not suspended,
        "resume": suspended,
        "disable": view.server.enabled,
        "enable": not view.server.enabled,
        "upgrade": view.status.package is not None,
        "log_in": view.server.authentication == "oauth",
    }


def _row(view: ServerView) -> list[Cell]:
    server, status = view
    state = wording.state(status.state)
    if status.state == "authentication-required":
        logs_in = server.authentication == "oauth" and not status.missing
        state = Styled("needs login" if logs_in else "needs secrets", state.style)
    return [
        server.name,
        state,
        wording.memory(status.memory_bytes) if status.memory_bytes else wording.NOTHING,
        str(status.sessions) if status.sessions else wording.NOTHING,
        str(status.calls_in_flight) if status.calls_in_flight else wording.NOTHING,
        wording.policy(server.tool_policy),
        protection.summary(status),
    ]


def _details(view: ServerView) -> Iterator[list[Cell]]:
    server, status = view
    yield [one_line(wording.target(server))]
    facts = [
        f"{server.transport}, revision {status.revision}",
        status.run_as and f"runs as {status.run_as}",
        status.pid and f"pid {status.pid}",
        status.restarts and wording.count(status.restarts, "restart"),
    ]
    yield [dim(", ".join(str(fact) for fact in facts if fact))]
    if package := upgrades.package_state(status):
        yield [dim(one_line(package))]
    for each in status.projects or ():
        usage = f"{wording.memory(each.memory_bytes)}, {wording.count(each.sessions, 'session')}"
        yield [one_line(each.project), dim(f"  pid {each.pid}, {usage}")]
    if status.last_error:
        # Where a key fixes it, the next line names that key, so the remedy's command is left out.
        has_key = status.missing or status.state == "authentication-required"
        error = (has_key and status.last_error_cause) or wording.message_of(status)
        yield [Styled(one_line(error), "red")]
    if status.missing:
        yield [one_line(f"Press k to give it {', '.join(status.missing)}.")]
    elif status.state == "authentication-required":
        if server.authentication == "oauth":
            yield ["Press l to log in."]
        elif server.credential_configured:
            yield ["Press k to give it a new secret."]
        else:
            yield ["Press e to give it a secret header, or to turn OAuth on."]
    elif status.state in _NEXT_STEP:
        yield [_NEXT_STEP[status.state]]
