"""`status`: the state of everything, and then the servers that need attention."""

from collections.abc import Iterator
from typing import Final

from paddock_agent.cli.support import output
from paddock_agent.cli.support.invocation import Invocation, command
from paddock_agent.frontend import protection, wording
from paddock_agent.frontend.text import Cell, Styled, one_line
from paddock_agent.frontend.upgrades import package_state
from paddock_protocol.confinement import Confinement, describe
from paddock_protocol.operations import GET_STATUS
from paddock_protocol.servers import Server
from paddock_protocol.shapes import now
from paddock_protocol.status import Lock, ServerStatus, Status

_HEADINGS: Final = (
    *("NAME", "STATE", "REV", "RUNS AS", "PID"),
    *("MEMORY", "CPU", "RESTARTS", "SESSIONS", "CALLS"),
)
_NEXT_STEP: Final = {
    "failed": "See `paddock logs {name}`; `paddock check {name}` tries again.",
    "authentication-required": "See `paddock check {name}`.",
    "suspended": "Resume it with `paddock resume {name}`.",
}


@command("status", GET_STATUS.summary, examples=["paddock status", "paddock status --json"])
def status(cli: Invocation) -> None:
    """An idle server has no process, and starts one at first need."""
    report = cli.client.get_status()
    if cli.as_json:
        output.say_json(report)
        return
    about = [("Daemon", _daemon(report)), ("Users", _users(report)), ("Mirror", _mirror(report))]
    output.fields([*about, *_lock(report.lock)])
    if report.storage_error:
        output.say(Styled(f"Changes are in force but not stored: {report.storage_error}", "red"))
    output.say()
    if not report.servers:
        output.say(wording.NO_SERVERS)
        return
    output.table(_HEADINGS, map(_row, report.servers))
    if projects := [row for server in report.servers for row in _project_rows(server)]:
        output.say()
        output.table(["SERVER", "PID", "MEMORY", "SESSIONS", "PROJECT"], projects)
    _show_protection(cli.client.list_servers(), report.servers)
    _show_confinement(report.servers)
    _show_gaps(report)
    for server in report.servers:
        _explain(server)


def _daemon(report: Status) -> str:
    return (
        f"Paddock {report.version} for environment {report.environment_id}, pid {report.pid}, "
        f"up {wording.age(report.started_at)}, {wording.memory(report.memory_bytes)}"
    )


def _users(report: Status) -> Cell:
    if not report.servers_apart:
        return Styled("one user runs every server, so they are not kept apart", "yellow")
    others = f"as the agent, {report.agent_user}" if report.agent_user else "as the server user"
    return f"a server with secrets has a uid of its own; the others run {others}"


def _mirror(report: Status) -> Cell:
    text = report.mirror
    if report.seeded_from_mirror:
        text += " (the servers were seeded from it, without credentials)"
    if report.mirror_stale:
        return Styled(f"{text} is stale: it cannot be written; see the daemon's log", "yellow")
    return text


def _lock(lock: Lock) -> Iterator[tuple[str, Cell]]:
    if not lock.holders:
        yield "Lock", "free"
        return
    yield "Lock", Styled("held, so changes and checks are refused", "yellow")
    for holder in lock.holders:
        held, left = wording.age(holder.acquired_at), wording.duration(holder.expires_at - now())
        label = f" ({one_line(holder.label)})" if holder.label else ""
        yield "", f"{holder.kind} {holder.id}{label}: held for {held}, expires in {left}"
    lease = lock.holders[0].id if len(lock.holders) == 1 else "LEASE"
    yield "", f"If its holder is gone: `paddock release {lease}`"


def _row(server: ServerStatus) -> list[Cell]:
    return [
        server.name,
        wording.state(server.state),
        str(server.revision),
        server.run_as or wording.NOTHING,
        str(server.pid) if server.pid else wording.NOTHING,
        wording.memory(server.memory_bytes) if server.memory_bytes else wording.NOTHING,
        wording.NOTHING if server.cpu_seconds is None else f"{server.cpu_seconds:.1f} s",
        str(server.restarts),
        str(server.sessions),
        str(server.calls_in_flight),
    ]


def _project_rows(server: ServerStatus) -> Iterator[list[Cell]]:
    for each in server.projects or ():
        memory = wording.memory(each.memory_bytes)
        yield [server.name, str(each.pid), memory, str(each.sessions), each.project]


def _show_protection(servers: list[Server], statuses: list[ServerStatus]) -> None:
    commands = {server.id: server for server in servers if server.command}
    rows = [
        [status.name, *protection.details(commands[status.id], status)]
        for status in statuses
        if status.id in commands
    ]
    if rows:
        output.say()
        output.table(["NAME", *protection.HEADINGS], rows, wrap=True)


def _show_confinement(servers: list[ServerStatus]) -> None:
    rows = [
        [server.name, part, text]
        for server in servers
        if server.confinement
        for part, text in describe(server.confinement).items()
    ]
    if rows:
        output.say()
        output.table(["CONFINED", "IN", "TO"], rows, wrap=True)


def _show_gaps(report: Status) -> None:
    limits = [each.confinement or Confinement() for each in report.servers]
    gaps = report.confinement_gaps or {}
    lines = []
    if cause := (report.cannot_enforce or {}).get("files"):
        lines.append(f"the default file limit cannot be applied: {cause}")
    if "mounts" in gaps and any(each.files for each in limits):
        lines.append(gaps["mounts"])
    if "sockets" in gaps and any(each.files or each.network for each in limits):
        lines.append(gaps["sockets"])
    for line in lines:
        output.say()
        output.say(Styled(wording.sentence(line), "yellow"))


def _explain(server: ServerStatus) -> None:
    if server.installing or (server.not_locked and server.not_locked.code != "launcher"):
        output.say()
        output.say(Styled(f"{server.name}: ", "bold"), package_state(server) or "")
    has_remedy = server.last_error_remedy and server.state != "suspended"
    next_step = None if has_remedy else _NEXT_STEP.get(server.state)
    if not (next_step or server.last_error):
        return
    cause = wording.message_of(server) or server.state
    if server.last_error and server.state not in ("failed", "authentication-required"):
        cause = f"{server.state} now; last error: {cause}"
    output.say()
    output.say(Styled(f"{server.name}: ", "bold"), cause.replace("\n", "\n  "))
    if next_step:
        output.say("  ", next_step.format(name=server.name))
