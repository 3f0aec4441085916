"""`approvals`, `approve`, `reject`, `calls`, `cancel` and `marks`."""

import itertools
import sys
import termios
from collections.abc import Sequence
from typing import Final

import click

from paddock_agent.cli.support import output
from paddock_agent.cli.support.invocation import Failure, Invocation, command
from paddock_agent.client import PaddockError
from paddock_agent.frontend import wording
from paddock_agent.frontend.review import argument_lines
from paddock_agent.frontend.text import Cell, Styled, one_line
from paddock_protocol.calls import Approval, CallInFlight, Decision
from paddock_protocol.operations import LIST_CALLS

_ANSWERS: Final = {
    **dict.fromkeys(("y", "yes"), Decision("allow")),
    **dict.fromkeys(("n", "no"), Decision("deny")),
    **dict.fromkeys(("s", "skip")),
}
_FOR_SESSION: Final = {"a": Decision("allow", for_="session")}

_by_option: Final = click.option("--by", metavar="NAME", help="Who decides, for the audit trail.")
_ids_argument: Final = click.argument("ids", nargs=-1, required=True, metavar="ID...")


@command("approvals", examples=["paddock approvals", "paddock approvals -f"])
@click.option("-f", "--follow", is_flag=True, help="Wait for more; at a terminal, decide each.")
@_by_option
def approvals(cli: Invocation, follow: bool, by: str | None) -> None:
    """Show the calls that wait for a decision, with all of their arguments.

    A rule with --ask or --otherwise ask holds them. With --follow, each new one rings the bell.
    """
    if follow:
        _follow(cli, by)
    elif cli.as_json:
        output.say_json(cli.client.list_approvals())
    elif held := cli.client.list_approvals():
        for approval in held:
            _show(approval)
        output.note("Decide with `paddock approve ID` or `paddock reject ID`.")
    else:
        output.note("No call waits for a decision.")


@command("approve", examples=["paddock approve call_3f9a1c0b7e42"])
@_ids_argument
@click.option("--session", is_flag=True, help="Also allow the tool for the rest of that session.")
@_by_option
def approve(cli: Invocation, ids: Sequence[str], session: bool, by: str | None) -> None:
    """Let held calls go on."""
    for each in ids:
        _decide(cli, each, Decision("allow", for_="session" if session else None), by)


@command("reject", examples=["paddock reject call_3f9a1c0b7e42 --reason 'Use the staging bucket'"])
@_ids_argument
@click.option("--reason", metavar="TEXT", help="What the agent is told.")
@_by_option
def reject(cli: Invocation, ids: Sequence[str], reason: str | None, by: str | None) -> None:
    """Fail held calls, which the server then never sees."""
    for each in ids:
        _decide(cli, each, Decision("deny", reason), by)


def _decide(cli: Invocation, call_id: str, given: Decision, by: str | None) -> None:
    decided = cli.client.decide_approval(
        call_id, given.decision, given.reason, for_=given.for_, by=by
    )
    more = ", and its tool for the rest of the session" if given.for_ else ""
    cli.report(
        decided, f"{'Approved' if given.decision == 'allow' else 'Rejected'} {call_id}{more}."
    )


def _follow(cli: Invocation, by: str | None) -> None:
    asks = sys.stdin.isatty() and not cli.as_json
    shown: set[str] = set()
    # The stream is opened first, so that no call slips between it and the list.
    with cli.client.follow_events(type="approval.requested", limit=1) as events:
        if not cli.as_json:
            output.note("Waiting for calls that need a decision. Ctrl-C ends this.")
        for _ in itertools.chain([None], events):
            while new := [each for each in cli.client.list_approvals() if each.id not in shown]:
                # A question takes a while, so the list is read again after each.
                for approval in new[:1] if asks else new:
                    shown.add(approval.id)
                    if cli.as_json:
                        output.say_json(approval, indent=0)
                    else:
                        _show(approval)
                        _ring_bell()
                    if asks:
                        _ask(cli, approval, by)
    raise Failure("cannot follow further: the daemon ended the stream; see `paddock status`")


def _ring_bell() -> None:
    if sys.stderr.isatty():
        print("\a", end="", file=sys.stderr, flush=True)


def _ask(cli: Invocation, approval: Approval, by: str | None) -> None:
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # What was typed ahead was not about this call.
    answers = _ANSWERS if approval.stateless else _ANSWERS | _FOR_SESSION
    for_session = "" if approval.stateless else "[a]lways for this session, "
    # The arguments may have scrolled the heading away.
    call = f"{one_line(approval.tool)} on {approval.server}"
    question = f"Allow {call}? [y]es, {for_session}[n]o, [s]kip"
    answer = ""
    while answer not in answers:
        answer = click.prompt(question, err=True).strip().lower()
    try:
        if decision := answers[answer]:
            _decide(cli, approval.id, decision, by)
    except PaddockError as error:
        if error.code != "approval_not_found":
            raise
        output.warn("the call was decided or withdrawn meanwhile, or its time ran out")


def _show(approval: Approval) -> None:
    waited = wording.age(approval.since)
    if approval.expires_at:
        waited += f", {wording.time_left(approval)}"
    heading = f"{approval.server} {one_line(approval.tool)}"
    output.say(Styled(approval.id, "cyan"), "  ", Styled(heading, "bold"), f"  held for {waited}")
    output.say(Styled(f"  from {wording.caller_in_words(approval.caller)}", "dim"))
    output.say(Styled(f"  {one_line(approval.reason)}", "dim"))
    for line in argument_lines(approval.arguments):
        output.say(*line)
    output.say("" if approval.arguments else "  no arguments\n")


@command("calls", LIST_CALLS.summary, examples=["paddock calls"])
def calls(cli: Invocation) -> None:
    in_flight = cli.client.list_calls()
    if cli.as_json:
        output.say_json(in_flight)
    elif not in_flight:
        output.note("No tool call is in flight.")
    else:
        output.table(["ID", "SERVER", "TOOL", "STATE", "FOR", "CALLER"], map(_row, in_flight))


def _row(call: CallInFlight) -> list[Cell]:
    age, caller = wording.age(call.since), wording.caller_in_words(call.caller)
    return [call.id, call.server, call.tool, wording.state(call.state), age, caller]


@command("cancel", examples=["paddock cancel call_3f9a1c0b7e42"])
@_ids_argument
def cancel(cli: Invocation, ids: Sequence[str]) -> None:
    """Cancel calls at their servers, and fail them.

    `paddock calls` shows their ids. A server may have done the work already.
    """
    for each in ids:
        cli.client.cancel_call(each)
        cli.report({"cancelled": each}, f"Cancelled {each}.")


@command("marks", examples=["paddock marks", "paddock marks --clear"])
@click.option("--clear", is_flag=True, help="Forget them, so that those rules wait for new calls.")
def marks(cli: Invocation, clear: bool) -> None:
    """Show the earlier calls that have put rules with --after in force.

    Clear them only when the agent that made them is gone, along with what it has read.
    """
    if clear:
        cli.client.clear_marks()
    left = cli.client.list_marks()
    if cli.as_json:
        output.say_json(left)
    elif not left:
        output.note("Cleared the marks." if clear else "No call has put a rule in force.")
    else:
        if clear:
            output.warn("these marks stay, since their tools are running")
        output.table(["SERVER", "TOOL", "CALL", "AGO", "CALLER"], map(wording.mark_cells, left))
