"""The daemon's values in words for people: amounts, configuration, failures and events."""

import difflib
import shlex
from collections.abc import Collection
from datetime import datetime, timedelta
from typing import Any, Final

import msgspec

from paddock_agent.frontend.text import Cell, Styled, one_line
from paddock_protocol import rawjson
from paddock_protocol.callers import Caller
from paddock_protocol.calls import Approval, Mark
from paddock_protocol.config import Consequence
from paddock_protocol.confinement import Confinement, describe
from paddock_protocol.pins import Pins
from paddock_protocol.remedies import explain
from paddock_protocol.rules import Rule
from paddock_protocol.servers import Check, ServerSpec, ToolListing, ToolPolicy
from paddock_protocol.settings import Setting
from paddock_protocol.shapes import now
from paddock_protocol.status import Author, Change, Event, ServerStatus

NOTHING: Final = Styled("-", "dim")
NO_SERVERS: Final = "No servers yet. Add one with `paddock add` or `paddock import`."

_STYLES: Final = {
    **dict.fromkeys(("running", "connected", "allowed", "added", "ok"), "green"),
    **dict.fromkeys(("failed", "unavailable", "denied", "removed", "error"), "red"),
    **dict.fromkeys(("idle", "disabled", "reads"), "dim"),
    "destructive": "red",
}


def state(word: str) -> Styled:
    return Styled(word, _STYLES.get(word, "yellow"))


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def timestamp(time: datetime) -> str:
    return time.astimezone().strftime("%b %d %H:%M:%S")


def duration(length: timedelta) -> str:
    seconds = max(0, round(length.total_seconds()))
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{round(seconds / size)} {unit}"
    return f"{seconds} s"


def age(since: datetime) -> str:
    return duration(now() - since)


def memory(size: int) -> str:
    return f"{size / 2**20:.0f} MiB"


def sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}."


def did_you_mean(word: str, known: Collection[str]) -> str:
    """A question that names the nearest of `known`, or "" if none is near."""
    by_folded = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=0.7)
    return f"did you mean `{by_folded[nearest[0]]}`?" if nearest else ""


def target(spec: ServerSpec) -> str:
    return spec.url or shlex.join([spec.command or "", *(spec.args or [])])


def policy(tool_policy: ToolPolicy) -> str:
    names = ", ".join(tool_policy.tools)
    if tool_policy.mode == "allow":
        return f"only {names}" if names else "no tools"
    return f"all but {names}" if names and tool_policy.mode == "deny" else "all tools"


def setting_value(setting: Setting, value: Any) -> str:
    if setting.kind == "switch":
        return "yes" if value else "no"
    if setting.kind == "list":
        return shlex.join(value)
    if setting.kind == "variables":
        return shlex.join(f"{name}={text}" for name, text in value.items())
    if setting.kind == "object" and value:
        members = msgspec.to_builtins(value)
        return _json(members) if members else ""
    return "" if value is msgspec.UNSET else str(value)


def limit_fields(confinement: Confinement) -> list[tuple[str, Cell]]:
    return [(part.capitalize(), text) for part, text in describe(confinement).items()]


def rule_summary(rule: Rule) -> str:
    return f"{' '.join(rule.tools)}: {rule_in_words(rule)}"


def rule_in_words(rule: Rule) -> str:
    conditions = [f"{name} under {' or '.join(each)}" for name, each in (rule.paths or {}).items()]
    if rule.except_ and conditions:
        conditions[-1] += f" except {' or '.join(rule.except_)}"
    if rule.arguments is not None:
        conditions.append(f"arguments that satisfy {rawjson.encode(rule.arguments).decode()}")
    parts = [
        rule.deny and "deny",
        conditions and f"{' and '.join(conditions)}, otherwise {rule.otherwise or 'deny'}",
        rule.ask and "ask",
        rule.ask_seconds and f"reject after {rule.ask_seconds:g} s without a decision",
        rule.rate and f"at most {rule.rate.calls} calls in {rule.rate.seconds:g} s",
        rule.timeout_seconds and f"cancel after {rule.timeout_seconds:g} s",
        rule.record and "record",
    ]
    scope = [
        *(
            [f"if it {'writes' if rule.when == 'writes' else 'is destructive'}"]
            if rule.when
            else ()
        ),
        *([f"after {' or '.join(earlier_calls(rule))}"] if rule.after else ()),
    ]
    return ", ".join([*scope, "; ".join(part for part in parts if isinstance(part, str))])


def earlier_calls(rule: Rule) -> list[str]:
    return [f"{each.server}:{','.join(each.tools)}" for each in rule.after or ()]


def time_left(approval: Approval) -> str:
    return f"{duration(approval.expires_at - now())} left" if approval.expires_at else "no limit"


def mark_cells(mark: Mark) -> list[Cell]:
    names = [mark.server or "(any)", mark.tool or "(any)"]
    caller = caller_in_words(mark.caller) if mark.caller else NOTHING
    return [*names, mark.call_id or NOTHING, age(mark.since), caller]


def message_of(subject: Event | ToolListing | Pins | ServerStatus, advice: str = "") -> str:
    """The message or last error, with its remedy worded for an operator, or else with `advice`."""
    if isinstance(subject, ServerStatus):
        message = subject.last_error
        cause, remedy = subject.last_error_cause, subject.last_error_remedy
    else:
        message, cause, remedy = subject.message, subject.cause, subject.remedy
    if cause and remedy:
        return explain(cause, remedy, "operator")
    return "; ".join(filter(None, [message, advice]))


def check_message(check: Check, status: ServerStatus | None) -> str:
    """A check's message, or that of the status if it has a remedy, which a check cannot carry."""
    return message_of(status) if status and has_remedy(check, status) else check.message or ""


def has_remedy(check: Check, status: ServerStatus | None) -> bool:
    """Whether the check failed, and the status has a remedy for a failure that is still current."""
    if check.status == "connected" or not (status and status.last_error_remedy):
        return False
    is_failing = status.state in ("failed", "authentication-required")
    return is_failing or status.last_error == check.message


def consequence_in_words(consequence: Consequence) -> str:
    return one_line(explain(f"this {consequence.message}", consequence.remedy, "operator"))


def event_details(event: Event) -> list[Cell]:
    """The event's fields other than its time and type, each preceded by two spaces."""
    details: list[Cell | None] = [
        Styled(one_line(event.server), "cyan") if event.server else None,
        f"revision {event.revision}" if event.revision and not event.tool else None,
        event.tool and one_line(event.tool),
        state(event.outcome) if event.outcome else None,
        None if event.duration_ms is None else f"{event.duration_ms:.0f} ms",
        None if event.arguments is None else _json(event.arguments),
        Styled(f"{event.missed} missing", "yellow") if event.missed else None,
        one_line(message_of(event)),
        None if event.type == "server.created" else "; ".join(map(_change, event.changes or ())),
        event.call_id,
        Styled(f"from {caller_in_words(event.caller)}", "dim") if event.caller else None,
        Styled(f"in {', '.join(event.runs)}", "dim") if event.runs else None,
        Styled(f"by {_author(event.by)}", "dim") if event.by else None,
    ]
    return [part for detail in details if detail for part in ("  ", detail)]


def caller_in_words(caller: Caller) -> str:
    parts = [caller.client and one_line(caller.client), *_process(caller)]
    parts += [f"parent {caller.parent_pid}" if caller.parent_pid else None]
    parts += [caller.project and one_line(caller.project)]
    return ", ".join(filter(None, [*parts, f"session {caller.session}"]))


def _author(author: Author) -> str:
    place = ", ".join(_process(author)) or author.address or author.via
    who = [author.name and one_line(author.name), author.token and f"token {author.token}"]
    return ", ".join(filter(None, [*who, place]))


def _process(who: Caller | Author) -> list[str]:
    return [
        f"{key} {number}" for key in ("pid", "uid") if (number := getattr(who, key)) is not None
    ]


def _change(change: Change) -> str:
    before, after = (
        _json(each) if each not in (None, []) else "" for each in (change.before, change.after)
    )
    if before and after:
        return f"{change.field}: {before} to {after}"
    return change.field + (f": {after} added" if after else f": {before} removed" if before else "")


def _json(value: object) -> str:
    return rawjson.encode(value).decode()
