"""Rules, which narrow a server's tool policy by what a call holds and how often it comes."""

import fnmatch
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Final, Literal

from msgspec import Meta, field

from paddock_protocol import rule_schemas
from paddock_protocol.errors import ControlError
from paddock_protocol.shapes import ClosedShape, InvalidField, Shape, Word

LONGEST_SECONDS: Final = 31 * 86_400
LONGEST_TOOL_NAME: Final = 256

_MOST_GLOBS: Final = 1024
_MOST_SCHEMA_PARTS: Final = 10_000
_MOST_PATTERNS: Final = 64
CHARACTER_CLASS: Final = re.compile(r"\[!?\]?[^\]]*\]")

_Folder = Annotated[str, Meta(min_length=1, max_length=4096)]
_Folders = Annotated[list[_Folder], Meta(min_length=1, max_length=64)]
_Globs = Annotated[list[Word], Meta(min_length=1, max_length=64)]
_Seconds = Annotated[float, Meta(gt=0, le=LONGEST_SECONDS)]

# What a call of a tool may do, by the tool's annotations. A destructive tool also writes.
Effect = Literal["reads", "writes", "destructive"]


class Rate(ClosedShape, frozen=True):
    """At most so many calls in any stretch of so many seconds.

    Only calls that were sent while some rate applied to their tool count. The count outlasts edits
    of the rule, revisions and restarts, after which a call may count longer by 1% of its age or by
    50 ms. A fork starts afresh. With `calls` of at most 1,000, a SIGKILL loses no count unless the
    disk hangs. With more, it can lose the last 0.2 s.
    """

    calls: Annotated[int, Meta(ge=1, le=2**53 - 1)]
    seconds: _Seconds


class EarlierCall(ClosedShape, frozen=True):
    """A call of one of `tools`, at a server whose name `server` matches. All are globs.

    A call that is refused or held does not count. A call that the rule would cover waits until an
    earlier one has been sent or has failed. With `after`, `deny` leaves a tool listed.
    """

    server: Word
    tools: _Globs

    def matches(self, server: str, tool: str) -> bool:
        """An empty name stands for one that is not known, and so matches every glob."""
        is_server = not server or fnmatch.fnmatchcase(server, self.server)
        return is_server and (not tool or matches_any(tool, self.tools))


class Rule(ClosedShape, frozen=True):
    """Applies to each call of a tool that one of the globs in `tools` matches.

    Globs have `*`, `?` and `[...]`, and case matters. In `except`, case is ignored, `**` stands for
    any folders, and a glob without a leading / matches in any folder. `when` takes a tool that the
    server does not list for destructive. If several rules ask, the shortest `askSeconds` counts.

    `arguments` is JSON Schema 2020-12, unless its `$schema` names an earlier draft, and `format` is
    checked. Annotations and `x-` keywords are accepted. These are refused: an unknown keyword or
    format, a limit that has no effect in its draft or its place, a `$ref` that is circular or leads
    out of the schema, and a pattern with a look-around or a back-reference. A stored rule that
    would be refused denies its tools, and shows in the status as `unenforceableRules`.

    A schema may have 64 KiB, and 4,096 parts and 32 levels with each `$ref` written out. An
    argument under `paths` may have 1,024 paths of 4,096 characters, and 131,072 characters in all.
    A check gets 10 s and 1 GiB. A path through /proc is refused, and so is a folder behind a link
    that anyone but root or the daemon's user could have made. A call that cannot be judged is
    refused even if `otherwise` is `ask`.
    """

    tools: _Globs
    deny: Annotated[bool, Meta(description="Hide the tools, and refuse calls to them")] = False
    arguments: Annotated[
        dict[str, Any] | None, Meta(description="A JSON Schema that the arguments must satisfy")
    ] = None
    paths: (
        Annotated[
            dict[Word, _Folders],
            Meta(min_length=1, max_length=16, description="The folders that each argument lies in"),
        ]
        | None
    ) = None
    otherwise: Annotated[
        Literal["deny", "ask"] | None,
        Meta(description="For a call that fails `arguments` or `paths`; deny by default"),
    ] = None
    ask: Annotated[bool, Meta(description="Hold each call for a decision")] = False
    rate: Rate | None = None
    timeout_seconds: Annotated[
        _Seconds | None, Meta(description="Cancel a call, or its task, so long after it was sent")
    ] = None
    record: Annotated[bool, Meta(description="Keep the arguments in the call's event")] = False
    when: Annotated[
        Literal["writes", "destructive"] | None,
        Meta(description="Only tools that are not declared read-only; or that may also destroy"),
    ] = None
    except_: Annotated[
        _Folders | None, Meta(description="With `paths`: globs that no path may match or lie under")
    ] = field(default=None, name="except")
    after: Annotated[
        Annotated[list[EarlierCall], Meta(min_length=1, max_length=16)] | None,
        Meta(description="The rule applies only once such a call has been sent, by any session"),
    ] = None
    ask_seconds: Annotated[
        _Seconds | None, Meta(description="A held call is rejected after so many seconds")
    ] = None

    def matches(self, tool: str) -> bool:
        return matches_any(tool, self.tools)

    def covers(self, effect: Effect) -> bool:
        return self.when in (None, effect) or effect == "destructive"


RuleList = Annotated[list[Rule], Meta(max_length=256)]


class RuleSet(ClosedShape, frozen=True):
    """A server's rules, with their version.

    The version starts at 0, and a PUT with a stale one gets `mcp_revision_conflict`. A change sends
    harnesses `list_changed`. The rules may have 1,024 globs, 10,000 schema parts and 64 patterns in
    all. A server with rules refuses a tool's name of more than 256 characters.
    """

    version: Annotated[int, Meta(ge=0, le=2**53 - 1)]
    rules: RuleList


class Trial(ClosedShape, frozen=True):
    """A call to be judged without being made."""

    tool: Word
    arguments: dict[str, Any] | None = None


class TrialVerdict(Shape, frozen=True):
    """`rules` are the numbers, from 1, of those that apply. `code` is that of the refusal."""

    verdict: Literal["allow", "ask", "deny"]
    rules: list[int]
    code: str | None = None
    message: str | None = None


def effect_of(tool: Mapping[str, Any]) -> Effect:
    """Reads a tool's definition. As in MCP, a hint that is not given has its worse value."""
    hints = tool.get("annotations")
    if not isinstance(hints, dict):
        return "destructive"
    if hints.get("readOnlyHint") is True:
        return "reads"
    return "writes" if hints.get("destructiveHint") is False else "destructive"


def matches_any(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs)


def is_pattern(word: str) -> bool:
    return any(character in word for character in "*?[")


def bad_rule(index: int, key: str, problem: str) -> ControlError:
    """The API counts from 0, and people count rules from 1."""
    return InvalidField(f"rules[{index}]{key and '.'}{key}", f"{problem} (in rule {index + 1})")


def validate_rules(rules: Sequence[Rule], *, runs_here: bool) -> None:
    """Checks all that needs no schema engine. `runs_here` is true for a stdio server."""
    globs = parts = patterns = 0
    for index, rule in enumerate(rules):
        if fault := _fault(rule, runs_here):
            raise bad_rule(index, *fault)
        globs += len(rule.tools) + len(rule.except_ or ())
        if (globs := globs + sum(len(each.tools) for each in rule.after or ())) > _MOST_GLOBS:
            raise bad_rule(index, "tools", f"a server's rules may have {_MOST_GLOBS} globs in all")
        try:
            survey = rule_schemas.survey(rule.arguments or {})
        except ValueError as error:
            raise bad_rule(index, "arguments", str(error)) from None
        parts, patterns = parts + survey.parts, patterns + survey.patterns
        if parts > _MOST_SCHEMA_PARTS or patterns > _MOST_PATTERNS:
            most = f"{_MOST_SCHEMA_PARTS} parts and {_MOST_PATTERNS} patterns"
            raise bad_rule(index, "arguments", f"a server's schemas may have {most} in all")


def _fault(rule: Rule, runs_here: bool) -> tuple[str, str] | None:
    if problem := _fault_in_globs(rule.tools):
        return "tools", problem
    for earlier in rule.after or ():
        if problem := _fault_in_globs([earlier.server, *earlier.tools]):
            return "after", problem
    for glob in rule.except_ or ():
        if problem := _fault_in_path_glob(glob):
            return "except", problem
    if rule.except_ and not rule.paths:
        return "except", "needs `paths`"
    if rule.ask_seconds and not (rule.ask or rule.otherwise == "ask"):
        return "askSeconds", "needs `ask`, or an `otherwise` that asks"
    has_condition = rule.arguments is not None or rule.paths
    if rule.otherwise and not has_condition:
        return "otherwise", "needs `arguments` or `paths`"
    effects = rule.deny, rule.ask, rule.rate, rule.timeout_seconds, rule.record
    if not has_condition and not any(effects):
        return "", "says nothing of the tools that it matches"
    if rule.paths and not runs_here:
        return "paths", "is only for stdio servers, since a remote one has other files"
    for name, folders in (rule.paths or {}).items():
        for folder in folders:
            if not folder.startswith("/") or "\0" in folder:
                return f"paths.{name}", f"{folder!r:.100} is not an absolute path"
            if "*" in folder:
                return f"paths.{name}", f"{folder!r:.100} is a pattern; name the folder itself"
    return None


def _fault_in_globs(globs: Iterable[str]) -> str | None:
    for glob in globs:
        if "[" in CHARACTER_CLASS.sub("", glob):
            return f"{glob!r} has a [ that is not closed"
        if re.search(r"[,|{}()^$\\]|\A\s|\s\Z", glob):
            return f"{glob!r} is no glob: give each by itself, with only *, ? and [...]"
    return None


def _fault_in_path_glob(glob: str) -> str | None:
    """Refuses a glob that would match less than its author expects."""
    names, shown = glob.split("/"), f"{glob!r:.100}"
    if glob.startswith(("~", "$", "!")):
        return f"{shown} would be taken literally; give an absolute path, or **/NAME"
    if any("[" in CHARACTER_CLASS.sub("", name) for name in names):
        return f"{shown} has a [ that is not closed"
    if re.search(r"[,{}\\\0]|\s\Z", CHARACTER_CLASS.sub("", glob)):
        return f"{shown} is no glob: give each by itself, with only **, *, ? and [...]"
    if any(name in (".", "..") or ("**" in name and name != "**") for name in names):
        return f"{shown} may have no . or .. in it, and ** only between slashes"
    return None
