"""`baseline`."""

import shlex

from paddock_agent.cli.support import output
from paddock_agent.cli.support.invocation import Invocation, command
from paddock_agent.frontend import wording
from paddock_agent.frontend.text import Cell
from paddock_protocol.operations import GET_BASELINE


@command("baseline", GET_BASELINE.summary, examples=["paddock baseline", "paddock baseline --json"])
def baseline(cli: Invocation) -> None:
    """It comes from the file that `paddock serve --baseline` names, and no command changes it."""
    found = cli.client.get_baseline()
    fields: list[tuple[str, Cell]] = []
    if allowed := found.allow:
        lists = {
            "Commands": map(shlex.join, allowed.commands),
            "Packages": allowed.packages,
            "URLs": allowed.urls,
            "Variables": allowed.variables,
        }
        fields += [(label, "\n".join(each) or "none") for label, each in lists.items()]
    for number, rule in enumerate(found.rules, 1):
        fields.append((f"Rule {number}", wording.rule_summary(rule)))
    fields += wording.limit_fields(found.confinement)
    if cli.as_json or not fields:
        cli.report(found, "There is no baseline: any server may be configured.")
    else:
        output.fields(fields)
