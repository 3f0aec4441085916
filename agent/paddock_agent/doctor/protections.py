"""Findings about servers that are not locked, confined or brokered."""

from collections.abc import Iterator
from typing import Final

from paddock_agent.doctor import Finding
from paddock_agent.frontend.security_plan import Gap, SecurityPlan
from paddock_agent.frontend.wording import sentence
from paddock_protocol.status import Status

_FINDINGS: Final = {
    "lock": ("not_locked", "Its package is not locked"),
    "files": ("no_file_limit", "It can use all of its user's files"),
    "network": ("no_network_limit", "It can reach any host"),
    "broker": ("not_brokered", "It holds a key that is not brokered"),
}


def of_server(plan: SecurityPlan) -> Iterator[Finding]:
    name = plan.config.name
    for step in plan.steps():
        # The limits in the status include those of the baseline.
        is_limited = step.part != "broker" and getattr(plan.status.confinement, step.part, None)
        if is_limited or step.part not in _FINDINGS:
            continue
        code, problem = _FINDINGS[step.part]
        if isinstance(step, Gap):
            mend = step.mend or f"paddock doctor --ignore {code}:{name}  # to accept it"
            yield Finding(code, f"{problem}. {sentence(step.cause)}", mend, name)
            continue
        if step.part == "lock":
            why = plan.status.not_locked
            problem += f": {why.cause if why else 'it has not been installed yet'}"
        yield Finding(code, f"{problem}.", f"paddock secure {name}", name)


def of_machine(status: Status) -> Iterator[Finding]:
    """What a file limit leaves open on this machine. That matters only if a server has one."""
    if any(server.confinement and server.confinement.files for server in status.servers):
        for gap in (status.confinement_gaps or {}).values():
            mend = "paddock doctor --ignore confinement_gap  # or use another sandbox"
            yield Finding("confinement_gap", gap, mend)
