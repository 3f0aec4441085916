"""The options of `rules add`, and the rule that they make."""

import fnmatch
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

import click
import msgspec

from paddock_agent.cli.support import arguments
from paddock_agent.cli.support.options import option_group, parse_seconds
from paddock_agent.frontend import input_schemas
from paddock_agent.frontend.draft import earlier_calls_from, group_pairs
from paddock_agent.frontend.wording import did_you_mean
from paddock_protocol import rawjson, rule_schemas, shapes
from paddock_protocol.rules import CHARACTER_CLASS, Rule

# The input schema of each tool that a server lists.
Schemas = Mapping[str, dict[str, Any]]

rule_options: Final = option_group(
    click.option("--deny", is_flag=True, help="Hide the tools, and refuse calls to them."),
    click.option("--ask", is_flag=True, help="Hold each call until it is approved."),
    click.option(
        "--ask-for", metavar="TIME", help="Reject a held call after this time, as in 10m."
    ),
    click.option(
        "--path",
        multiple=True,
        metavar="ARG=FOLDER",
        help="The argument must be a path under this folder. Repeat it for more folders.",
    ),
    click.option(
        "--except",
        multiple=True,
        metavar="GLOB",
        help="With --path: nor may it match this, or lie under what does, as in '**/.env'.",
    ),
    click.option(
        "--equals",
        multiple=True,
        metavar="ARG=VALUE",
        help="The argument must have this value. Repeat it for more values.",
    ),
    click.option(
        "--match",
        multiple=True,
        metavar="ARG=REGEX",
        help="The argument must be text that this matches from end to end.",
    ),
    click.option("--schema", metavar="JSON|@FILE", help="The arguments must satisfy this schema."),
    click.option(
        "--otherwise",
        type=click.Choice(["deny", "ask"]),
        help="What happens to a call whose arguments fail one of those.  [default: deny]",
    ),
    click.option("--rate", metavar="CALLS/TIME", help="Limit the rate, as in 60/min or 5/10s."),
    click.option(
        "--timeout", metavar="TIME", help="Cancel a call after this time, as in 30s or 2m."
    ),
    click.option("--record", is_flag=True, help="Keep the arguments in the audit trail."),
    click.option("--writes", is_flag=True, help="Only for tools that are not declared read-only."),
    click.option(
        "--destructive",
        is_flag=True,
        help="Only for tools that are declared neither read-only nor non-destructive.",
    ),
    click.option(
        "--after",
        multiple=True,
        metavar="SERVER:TOOLS",
        help="Only once such a call has been sent, as in 'fetch:*'. Repeat it for other calls.",
    ),
)
# These options say when or how a rule acts, and so make no rule by themselves.
QUALIFIERS: Final = frozenset({"otherwise", "ask_for", "except", "writes", "destructive", "after"})


def rule_from(tools: Sequence[str], options: Mapping[str, Any], schemas: Schemas) -> Rule:
    if options["writes"] and options["destructive"]:
        raise click.UsageError("Give --writes or --destructive. The first includes the second.")
    if options["except"] and not options["path"]:
        raise click.UsageError("--except goes with --path; for any folder, give --path ARG=/.")
    if options["ask_for"] and not (options["ask"] or options["otherwise"] == "ask"):
        raise click.UsageError("--ask-for goes with --ask or --otherwise ask.")
    fields = {
        "tools": list(dict.fromkeys(tools)),
        **{key: options[key] for key in ("deny", "ask", "otherwise", "record")},
        "paths": group_pairs(options["path"], "--path takes ARG=FOLDER.") or None,
        "arguments": _schema(options, _matching_tools(tools, schemas)),
        "rate": options["rate"] and _rate(options["rate"]),
        "timeoutSeconds": options["timeout"] and parse_seconds(options["timeout"], "--timeout"),
        "when": next((key for key in ("writes", "destructive") if options[key]), None),
        "except": list(dict.fromkeys(options["except"])) or None,
        "after": earlier_calls_from(options["after"]) or None,
        "askSeconds": options["ask_for"] and parse_seconds(options["ask_for"], "--ask-for"),
    }
    return shapes.convert(fields, Rule, "the rule")


def misspellings(rule: Rule, schemas: Schemas) -> Iterator[str]:
    """Describe the rule's patterns and argument names that match nothing on the server."""
    for pattern in rule.tools:
        # A set of characters leaves names out on purpose, so only the rest can be misspelled.
        if not _matches(CHARACTER_CLASS.sub("?", pattern), schemas):
            advice = did_you_mean(pattern, schemas)
            yield f"`{pattern}` matches no tool of the server{advice and '; '}{advice}"
    names = set(rule.paths or ())
    # A stored schema may be one that this release refuses. `doctor` reports that.
    with suppress(ValueError):
        names.update(rule_schemas.survey(rule.arguments or {}).names[0])
    for tool, schema in _matching_tools(rule.tools if names else [], schemas).items():
        declared = input_schemas.properties(schema)
        for name in sorted(names.difference(declared)):
            advice = did_you_mean(name, declared) or f"it has {', '.join(declared) or 'none'}"
            yield f"{tool} lists no argument `{name}`; {advice}"


def _matching_tools(patterns: Sequence[str], schemas: Schemas) -> Schemas:
    return {name: schemas[name] for pattern in patterns for name in _matches(pattern, schemas)}


def _matches(pattern: str, names: Collection[str]) -> list[str]:
    """Most patterns begin with plain text, which rules names out faster than the whole glob."""
    prefix = re.split(r"[*?[]", pattern)[0]
    if prefix == pattern:
        return [pattern] if pattern in names else []
    candidates = [name for name in names if name.startswith(prefix)]
    return candidates if pattern == f"{prefix}*" else fnmatch.filter(candidates, pattern)


def _schema(options: Mapping[str, Any], schemas: Schemas) -> dict[str, Any] | None:
    if (given := options["schema"]) is not None:
        if options["equals"] or options["match"]:
            raise click.UsageError(
                "Give --schema in a rule of its own, without --equals or --match."
            )
        data = Path(given[1:]).read_bytes() if given.startswith("@") else given.encode()
        members = arguments.json_object(data, "--schema")
        return {key: msgspec.json.decode(value) for key, value in members.items()}
    properties: dict[str, dict[str, Any]] = {}
    for name, texts in group_pairs(options["equals"], "--equals takes ARG=VALUE.").items():
        schema = next(
            (each for each in schemas.values() if name in input_schemas.properties(each)), None
        )
        typed = [arguments.parse([f"{name}={text}"], schema) for text in texts]
        values = [rawjson.load(value) for each in typed for value in each.values()]
        properties[name.removesuffix(":")] = {"enum": values}
    for name, patterns in group_pairs(options["match"], "--match takes ARG=REGEX.").items():
        whole = {"type": "string", "pattern": f"^(?:{'|'.join(patterns)})$"}
        properties.setdefault(name, {}).update(whole)
    return {"required": list(properties), "properties": properties} if properties else None


def _rate(text: str) -> dict[str, float]:
    if not (match := re.fullmatch(r"([0-9]{1,15})/(.+)", text)):
        raise click.UsageError(f"--rate takes CALLS/TIME, as in 60/min or 5/10s, not {text!r}.")
    period = match[2] if match[2][0].isdigit() else f"1{match[2]}"
    return {"calls": int(match[1]), "seconds": parse_seconds(period, "--rate")}
