"""`secure`."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Final, Literal

import click

from paddock_agent.cli.support import output
from paddock_agent.cli.support.changing import change_options
from paddock_agent.cli.support.completers import server_names
from paddock_agent.cli.support.invocation import Invocation, command
from paddock_agent.cli.support.tightening import Tightening
from paddock_agent.frontend import wording
from paddock_agent.frontend.needed_hosts import Resolver, addresses_of
from paddock_agent.frontend.protection import lacks_credentials
from paddock_agent.frontend.security_plan import Gap, Measure, Part, SecurityPlan
from paddock_agent.frontend.text import Styled, one_line
from paddock_protocol.servers import Server
from paddock_protocol.shapes import Shape

_CHECKS_AT_ONCE: Final = 3

_State = Literal["proposed", "applied", "undone", "open"]
_STYLES: Final[dict[_State, str]] = {
    "proposed": "cyan",
    "applied": "green",
    "undone": "red",
    "open": "yellow",
}


class StepReport(Shape, frozen=True):
    """`text` says what a measure does, or why it was undone, or why a part stays open."""

    part: Part
    state: _State
    text: str
    note: str | None = None
    mend: str | None = None


class ServerReport(Shape, frozen=True):
    """`skipped` says why it cannot be checked, and `failed` how it fails as it is."""

    name: str
    steps: list[StepReport]
    skipped: str | None = None
    failed: str | None = None


@command(
    "secure",
    examples=[
        "paddock secure --dry-run",
        "paddock secure --yes",
        "paddock secure github slack --ask-destructive",
    ],
)
@click.argument("servers", metavar="[SERVER]...", nargs=-1, shell_complete=server_names)
@click.option(
    "--ask-destructive", is_flag=True, help="Also hold calls of destructive tools for approval."
)
@change_options
def secure(cli: Invocation, servers: Sequence[str], ask_destructive: bool) -> int:
    """Lock, confine, broker and pin servers, as far as that is known to work.

    With no SERVER, it takes all that are enabled. It shows what it proposes, and asks. It checks
    each server before and after, undoes what breaks one, and says what it left open and why. It
    never changes a limit that a server has. It exits with 1 if a server fails before any change.
    """
    named = list(dict.fromkeys(cli.server(name).id for name in servers))
    daemon = cli.client.get_status(usage=False)
    # Each name is looked up once, so that the addresses that are applied are those that were shown.
    resolve = functools.cache(addresses_of)
    known = cli.overview(daemon)
    plans, reports = [], []
    for server, config, status in (known[each] for each in named or known if each in known):
        plans.append(SecurityPlan(config, status, daemon, resolve))
        reports.append(_proposal(server, plans[-1], ask_destructive, is_named=bool(named)))
    pending = [index for index, report in enumerate(reports) if _has(report, "proposed")]
    applies = bool(pending) and not cli.dry_run
    if not cli.as_json:
        for report in reports:
            if not (applies and cli.yes and _has(report, "proposed")):
                _say(report)
    if applies:
        # This is slow to load, and a plan alone does not need it.
        from multiprocessing.pool import ThreadPool

        _require_no_run(cli, plans[pending[0]])
        changed = wording.count(len(pending), "server")
        cli.confirm(f"this restarts {changed}, and ends their open sessions")
        # The first checks are mostly installs, which wait for a registry, so several run at once.
        with output.spinner(f"Checking {changed}"), ThreadPool(_CHECKS_AT_ONCE) as pool:
            checked = pool.map(lambda index: Tightening(cli, plans[index]), pending, chunksize=1)
        for index, tightening in zip(pending, checked, strict=True):
            with output.spinner(f"Securing {reports[index].name}"):
                reports[index] = _apply(cli, plans[index], tightening, ask_destructive)
            if not cli.as_json:
                _say(reports[index])
    cli.report({"servers": reports}, _summary(reports))
    return int(any(report.failed for report in reports))


def _plan(cli: Invocation, server_id: str, resolve: Resolver) -> SecurityPlan:
    daemon, config = cli.client.get_status(usage=False), cli.config(server_id)
    status = next(each for each in daemon.servers if each.id == server_id)
    return SecurityPlan(config, status, daemon, resolve)


def _require_no_run(cli: Invocation, plan: SecurityPlan) -> None:
    """The daemon refuses even a dry run during a Run, which spares a question and the installs."""
    if plan.daemon.lock.state != "free":
        cli.client.preview_patch(plan.config.id, {"settings": {"pinTools": True}})


def _proposal(server: Server, plan: SecurityPlan, ask: bool, *, is_named: bool) -> ServerReport:
    name, steps = plan.config.name, list(plan.steps(ask_destructive=ask))
    if any(isinstance(step, Measure) for step in steps):
        if lacks_credentials(server, plan.status):
            return ServerReport(name, [], "it cannot be checked until it has its credentials")
        if plan.status.state == "suspended":
            return ServerReport(name, [], "it cannot be checked while it is suspended")
        if not (plan.config.enabled or is_named):
            return ServerReport(name, [], "it is disabled, and is taken only if it is named")
    return ServerReport(name, [_report(step, "proposed") for step in steps])


def _apply(
    cli: Invocation, agreed: SecurityPlan, tightening: Tightening, ask: bool
) -> ServerReport:
    """The lock comes first, since only a start shows whether a package can be locked.

    The plan is then made again. Of the new one, only the measures that were shown are applied.
    """
    server_id, name = agreed.config.id, agreed.config.name
    shown = [step for step in agreed.steps(ask_destructive=ask) if isinstance(step, Measure)]
    if tightening.failure:
        return ServerReport(name, [], failed=tightening.failure)
    lock = [step for step in shown if step.part == "lock"]
    causes = tightening.apply(cli.config(server_id), [step for step in lock if step.patch])
    plan = _plan(cli, server_id, agreed.resolve)
    plan = replace(plan, lock_failed=bool(causes), needs_any_host=tightening.needs_any_host())
    steps = [step for step in plan.steps(ask_destructive=ask) if step.part != "lock"]
    measures = [step for step in steps if isinstance(step, Measure) and step in shown]
    causes |= tightening.apply(plan.config, measures)
    gaps = [step for step in plan.steps() if isinstance(step, Gap)]
    again = f"paddock secure {name}"
    gaps += [
        Gap(step.part, "what it needs has changed since the proposal", again)
        for step in steps
        if isinstance(step, Measure) and step not in shown
    ]
    if package := plan.status.package:
        lock = [step._replace(summary=f"{package.name} {package.version}") for step in lock]
    tried = [*(lock if package or "lock" in causes else []), *measures]
    return ServerReport(name, [*_outcomes(tried, causes), *(_report(gap, "open") for gap in gaps)])


def _outcomes(measures: list[Measure], causes: dict[str, str]) -> Iterator[StepReport]:
    for measure in measures:
        if cause := causes.get(measure.part):
            yield StepReport(measure.part, "undone", cause)
        else:
            yield _report(measure, "applied")


def _report(step: Measure | Gap, state: _State) -> StepReport:
    if isinstance(step, Gap):
        return StepReport(step.part, "open", step.cause, mend=step.mend)
    return StepReport(step.part, state, step.summary, step.note)


def _has(report: ServerReport, state: _State) -> bool:
    return any(step.state == state for step in report.steps)


def _say(report: ServerReport) -> None:
    name = Styled(report.name, "bold")
    if report.failed:
        output.say(name, Styled(" fails as it is, and was left alone: ", "red"), report.failed)
    elif report.skipped:
        output.say(name, Styled(" was left alone: ", "yellow"), report.skipped)
    else:
        output.say(name, "" if report.steps else " has nothing left to tighten.")
    for step in report.steps:
        state = Styled(step.state.ljust(10), _STYLES[step.state])
        output.say("  ", state, step.part.ljust(9), one_line(step.text))
        if step.note or step.mend:
            output.say(" " * 21, Styled(step.note or f"To limit it yourself: {step.mend}", "dim"))


def _summary(reports: list[ServerReport]) -> str:
    if not reports:
        return wording.NO_SERVERS
    states = Counter(step.state for report in reports for step in report.steps)
    counts = ", ".join(f"{states[state]} {state}" for state in _STYLES if state in states)
    return f"{counts or 'Nothing to do'}." + (" Nothing was changed." * ("proposed" in states))
