"""`rules`."""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, Final

import click
import msgspec

from paddock_agent.cli.support import arguments, output
from paddock_agent.cli.support.changing import change_options, change_server
from paddock_agent.cli.support.completers import all_tool_names, server_argument
from paddock_agent.cli.support.invocation import Failure, Invocation, command
from paddock_agent.cli.support.rule_options import (
    QUALIFIERS,
    Schemas,
    misspellings,
    rule_from,
    rule_options,
)
from paddock_agent.client import PaddockError
from paddock_agent.frontend import wording
from paddock_agent.frontend.text import one_line
from paddock_agent.frontend.wording import did_you_mean, rule_in_words
from paddock_protocol.config import MergePatch, ServerConfig
from paddock_protocol.rules import EarlierCall, Rule
from paddock_protocol.servers import Server

_VERDICTS: Final = {"allow": "allowed", "ask": "held for approval", "deny": "denied"}


@command(
    "rules",
    examples=[
        "paddock rules fs",
        "paddock rules fs add 'write_*' --path path=/workspace/src --otherwise ask",
        "paddock rules github add create_issue --equals repo=site --record",
        "paddock rules github add '*' --rate 60/min --timeout 2m",
        "paddock rules fs add move_file --deny",
        "paddock rules notion add '*' --destructive --ask --ask-for 10m",
        "paddock rules fs add read_text_file --path path=/workspace --except '**/.env'",
        "paddock rules slack add 'post_*' --after 'fetch:*' --ask",
        "paddock rules fs test write_file path=/etc/hosts content=x",
        "paddock rules fs remove 2",
    ],
)
@server_argument
@click.argument(
    "action",
    type=click.Choice(["list", "add", "remove", "test"]),
    default="list",
    metavar="[add|remove|test]",
)
@click.argument("words", nargs=-1, metavar="[WORD]...", shell_complete=all_tool_names)
@rule_options
@click.option("--all", "every", is_flag=True, help="With remove: every rule.")
@change_options
def rules(
    cli: Invocation, server: str, action: str, words: Sequence[str], every: bool, **options: Any
) -> int:
    """Limit calls by their arguments or rate, or hold them for approval.

    \b
    add TOOL... OPTIONS       add a rule for these tools; a TOOL may be a glob
    remove NUMBER...          remove rules
    test TOOL [KEY=VALUE]...  show the verdict without calling; status 1 if it is denied

    Every rule that matches a tool applies to its calls. A change takes effect at once, even during
    a Run, and restarts nothing.
    """
    if (given := [name for name, value in options.items() if value]) and action != "add":
        raise click.UsageError(f"--{given[0].replace('_', '-')} goes with `add`.")
    if every and action != "remove":
        raise click.UsageError("--all goes with `remove`. For every tool, give '*'.")
    found = cli.config(server)
    if action == "test":
        return _test(cli, found, words)
    if action == "add":
        _add(cli, found, words, options)
    elif action == "remove":
        _remove(cli, found, words, every)
    elif words:
        raise click.UsageError("`list` takes no further words.")
    else:
        _list(cli, found)
    return 0


def _list(cli: Invocation, server: ServerConfig) -> None:
    current = cli.client.get_rules(server.id)
    if cli.as_json:
        output.say_json(current)
        return
    if cli.client.get_baseline().rules:
        output.note("The baseline's rules apply too; see `paddock baseline`.")
    if not current.rules:
        output.note(f"No rules. Add one with `paddock rules {server.name} add`.")
    else:
        numbered = list(enumerate(current.rules, 1))
        rows = [
            (str(number), " ".join(rule.tools), rule_in_words(rule)) for number, rule in numbered
        ]
        output.table(["#", "TOOLS", "RULE"], rows, wrap=True)
        if schemas := _schemas(cli, server):
            for number, rule in numbered:
                _warn_of_misspellings(number, rule, schemas)


def _add(
    cli: Invocation, server: ServerConfig, tools: Sequence[str], options: dict[str, Any]
) -> None:
    if not tools:
        raise click.UsageError("Name the tools, or give '*' for all.")
    if not any(value for name, value in options.items() if name not in QUALIFIERS):
        raise click.UsageError("Say what the rule does, such as --deny, --ask, --path or --rate.")
    # --equals needs the arguments' types. Any other rule is saved before the server is asked for
    # its tools, so that a slow start cannot delay it.
    schemas = _schemas(cli, server) if options["equals"] else None
    rule = rule_from(tools, options, schemas or {})
    verb = "Would keep" if rule in server.rules else "Would add"
    after = _save(
        cli,
        server,
        lambda current: current if rule in current else [*current, rule],
        [f"{verb} this rule of {server.name}: {wording.rule_summary(rule)}."],
    )
    number = after.index(rule) + 1
    summary = f"Rule {number} of {server.name}: {wording.rule_summary(rule)}."
    cli.report(cli.client.get_rules(server.id), summary)
    if schemas := _schemas(cli, server) if schemas is None else schemas:
        _warn_of_misspellings(number, rule, schemas)
    if rule.after:
        _warn_about_earlier_calls(cli, number, rule.after)
    for other_number, other in enumerate(after, 1):
        shared = (other.paths or {}).keys() & (rule.paths or {}).keys()
        if other != rule and shared and not set(other.tools).isdisjoint(rule.tools):
            output.warn(
                f"rule {other_number} limits `{min(shared)}` too, and a call must pass both; "
                "to allow either folder, repeat --path in one rule"
            )


def _warn_about_earlier_calls(cli: Invocation, number: int, after: list[EarlierCall]) -> None:
    """A misspelled name would keep the rule from ever applying."""
    servers = {server.name: server for server in cli.client.list_servers()}
    for earlier in after:
        if not any(fnmatchcase(name, earlier.server) for name in servers):
            advice = did_you_mean(earlier.server, servers) or "see `paddock list`"
            output.warn(one_line(f"rule {number}: `{earlier.server}` matches no server; {advice}"))
        elif (server := servers.get(earlier.server)) and earlier.tools != ["*"]:
            schemas = _schemas(cli, server)
            for misspelling in misspellings(Rule(earlier.tools), schemas) if schemas else ():
                output.warn(one_line(f"rule {number}, after {earlier.server}: {misspelling}"))
    for mark in cli.client.list_marks():
        if any(earlier.matches(mark.server, mark.tool) for earlier in after):
            output.warn(
                f"rule {number} applies already, after {one_line(mark.in_words())}, "
                f"{wording.age(mark.since)} ago; `paddock marks --clear` forgets that"
            )
            break


def _remove(cli: Invocation, server: ServerConfig, words: Sequence[str], every: bool) -> None:
    if every == bool(words):
        raise click.UsageError("Give the rules' numbers, or --all alone.")
    known = {str(number): rule for number, rule in enumerate(server.rules, 1)}
    if unknown := [word for word in words if word not in known]:
        raise Failure(f"there is no rule {unknown[0]}; `paddock rules {server.name}` numbers them")
    gone = {number: rule for number, rule in known.items() if every or number in words}

    def without_them(current: list[Rule]) -> list[Rule]:
        if current != server.rules:
            message = "the rules have changed, so the numbers may now mean other rules"
            raise PaddockError("mcp_revision_conflict", message)
        return [rule for number, rule in known.items() if number not in gone]

    described = [f"rule {n}: {wording.rule_summary(r)}." for n, r in gone.items()]
    _save(cli, server, without_them, [f"Would remove {each}" for each in described])
    lines = [f"Removed {each}" for each in described]
    cli.report(cli.client.get_rules(server.id), "\n".join(lines) or f"{server.name} has no rules.")


def _save(
    cli: Invocation,
    server: ServerConfig,
    change: Callable[[list[Rule]], list[Rule]],
    intent: Sequence[str],
) -> list[Rule]:
    def patch_for(current: ServerConfig) -> MergePatch:
        return {"rules": msgspec.to_builtins(change(current.rules))}

    return change_server(cli, server.id, patch_for, intent=intent).after.rules


def _test(cli: Invocation, server: ServerConfig, words: Sequence[str]) -> int:
    if not words:
        raise click.UsageError("Name a tool, and then its arguments as KEY=VALUE.")
    tool, schemas = words[0], _schemas(cli, server)
    if schemas and tool not in schemas:
        output.warn(
            f"the server lists no tool `{tool}`; {did_you_mean(tool, schemas) or 'see its tools'}"
        )
    trial = cli.client.try_rules(server.id, tool, arguments.parse(words[1:], schemas.get(tool)))
    if cli.as_json:
        output.say_json(trial)
    else:
        applying = f"rules that apply: {', '.join(map(str, trial.rules)) or 'none'}"
        detail = one_line(trial.message or applying)
        output.say(wording.state(_VERDICTS[trial.verdict]), f": {detail}")
    return int(trial.verdict == "deny")


def _schemas(cli: Invocation, server: ServerConfig | Server) -> Schemas:
    with output.spinner(f"Asking {server.name} for its tools"):
        listing = cli.client.list_tools(server.id)
    if listing.status != "connected":
        why = one_line(wording.message_of(listing) or listing.status)
        output.warn(f"cannot check names against the server's tools: {why}")
    return {tool.name: tool.input_schema for tool in listing.tools}


def _warn_of_misspellings(number: int, rule: Rule, schemas: Schemas) -> None:
    for misspelling in misspellings(rule, schemas):
        output.warn(one_line(f"rule {number}: {misspelling}"))
