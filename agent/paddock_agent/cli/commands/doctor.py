"""`doctor`."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final

import click

from paddock_agent.agent_user import Agent
from paddock_agent.cli.support import output
from paddock_agent.cli.support.installing import check_when_installed, showing_steps
from paddock_agent.cli.support.invocation import Failure, Invocation, command
from paddock_agent.doctor import FINDINGS, Finding, Severity, protections, sandbox
from paddock_agent.doctor.servers import ServerChecks
from paddock_agent.frontend import wording
from paddock_agent.frontend.protection import lacks_credentials
from paddock_agent.frontend.security_plan import SecurityPlan
from paddock_agent.frontend.text import Cell, Styled, one_line
from paddock_agent.harnesses.common.setup import HarnessPlace
from paddock_protocol.status import Setup, Status

_STYLES: Final[dict[Severity, str]] = {"error": "red", "warning": "yellow", "note": "dim"}


def _ignored(text: str) -> tuple[str, str | None]:
    code, _, server = text.partition(":")
    if code not in FINDINGS:
        advice = wording.did_you_mean(code, FINDINGS) or "see `paddock doctor --json`"
        raise ValueError(f"no finding has the code `{one_line(code)}`; {advice}")
    return code, server or None


@command(
    "doctor",
    examples=[
        "paddock doctor",
        "sudo paddock doctor --json",
        "paddock doctor --check --strict --ignore state_in_root_filesystem",
    ],
)
@click.option(
    "--agent-home",
    type=click.Path(file_okay=False),
    metavar="DIR",
    help="Where the harnesses' files are.  [default: the agent's home, else yours]",
)
@click.option("--check", is_flag=True, help="Also try each enabled server that has its secrets.")
@click.option("--strict", is_flag=True, help="Exit with 1 on a warning too.")
@click.option(
    "--ignore",
    type=_ignored,
    multiple=True,
    metavar="CODE[:SERVER]",
    help="Leave out the findings that have this code.",
)
def doctor(
    cli: Invocation,
    agent_home: str | None,
    check: bool,
    strict: bool,
    ignore: Sequence[tuple[str, str | None]],
) -> int:
    """Find what lets the agent reach a credential or get round the policy.

    It also says what this sandbox can enforce. A finding is an error, a warning or a note, and it
    exits with 1 if there is an error. Run it as root, so that it can read the agent's files.
    What the agent can change is judged by owners and modes, and not by ACLs.
    """
    # The checks come first, since a server's first start is what locks its package.
    findings = list(_failed_checks(cli)) if check else []
    status = cli.client.get_status(usage=False)
    if status.setup is None:
        raise Failure("cannot examine an older daemon; restart it")
    agent = Agent.from_name(status.agent_user) if status.agent_user else None
    findings += sandbox.of_daemon(status, status.setup, agent, cli.runtime_dir)
    causes = status.cannot_enforce or {}
    for server, config, each in cli.overview(status).values():
        plan = SecurityPlan(config, each, status)
        checks = ServerChecks(server, config, each, status.setup, agent, causes, plan.has_own_uid)
        findings += [*checks.findings(), *protections.of_server(plan)]
    findings += protections.of_machine(status)
    findings += sandbox.of_harnesses(_place(agent, agent_home, status.setup))
    findings = [f for f in findings if {(f.code, None), (f.code, f.server)}.isdisjoint(ignore)]
    findings.sort(key=lambda finding: list(_STYLES).index(finding.severity))
    obstacles = _obstacles(status)
    if cli.as_json:
        can = {part: obstacle is None for part, obstacle in obstacles.items()}
        why = {part: obstacle for part, obstacle in obstacles.items() if obstacle}
        listed = [finding.as_json() for finding in findings]
        output.say_json({"canEnforce": can, "obstacles": why, "findings": listed})
    else:
        _say(obstacles, findings)
    failing = ("error", "warning") if strict else ("error",)
    return int(any(finding.severity in failing for finding in findings))


def _failed_checks(cli: Invocation) -> Iterator[Finding]:
    for status in cli.client.get_status(usage=False).servers:
        server = cli.client.get_server(status.id)
        if not server.enabled or lacks_credentials(server, status):
            continue
        with showing_steps(cli, server, f"Checking {server.name}"):
            check = check_when_installed(cli, server)
        if check.status != "connected":
            why = wording.check_message(check, cli.status_of(server.id))
            mend = f"paddock logs {server.name}"
            yield Finding("check_failed", f"It is {check.status}: {why}", mend, server.name)


def _place(agent: Agent | None, home: str | None, setup: Setup) -> HarnessPlace:
    """Where the harnesses' files are. Our own variables apply only if we are the agent."""
    if agent and agent.uid != os.geteuid():
        home = home or agent.home
    if home:
        return HarnessPlace(Path(home), Path(setup.workdir), {})
    return HarnessPlace(Path.home(), Path(setup.workdir), os.environ)


def _obstacles(status: Status) -> dict[str, str | None]:
    """For each kind of limit, why this sandbox cannot enforce it, or None if it can."""
    causes = status.cannot_enforce or {}
    shared = None if status.servers_apart else "one user runs every server"
    return {
        "uids": shared,
        "files": causes.get("files"),
        "network": causes.get("network"),
        "broker": shared and causes.get("network"),
        "memory": None,
    }


def _say(obstacles: dict[str, str | None], findings: list[Finding]) -> None:
    rows: list[list[Cell]] = [
        [part, Styled(f"no: {obstacle}", "yellow") if obstacle else Styled("yes", "green")]
        for part, obstacle in obstacles.items()
    ]
    output.table(["LIMIT", "CAN BE ENFORCED HERE"], rows, wrap=True)
    for finding in findings:
        output.say()
        output.say(Styled(finding.severity, _STYLES[finding.severity]), f" ({finding.code})")
        server = Styled(f"{finding.server}: " if finding.server else "", "bold")
        output.say("  ", server, finding.problem.replace("\n", "\n  "))
        output.say("  ", Styled(finding.mend, "cyan"))
    counts = Counter(finding.severity for finding in findings)
    summary = ", ".join(wording.count(number, severity) for severity, number in counts.items())
    output.say()
    output.say(f"{summary or 'No findings'}.")
