"""What the manual says of servers, sessions and calls, in code that shares none with Paddock."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.harness import MODERN, Harness

OK = "ok"
DENIED = "mcp_tool_denied"
FENCED = "mcp_revision_fenced"
UNAVAILABLE = "mcp_unavailable"
ARGUMENTS_DENIED = "mcp_arguments_denied"
REJECTED = "mcp_call_rejected"
HELD = "held"
EXPIRED = "expired"

# The one tool that rules apply to, and for each set of them its verdicts on a good and a bad call.
RULED = "result"
_IS_GOOD = {"properties": {"value": {"properties": {"good": {"const": True}}}}}
# A call of this tool, on any server, puts in force the rules whose names begin with "after".
MARKING = "whoami"
_AFTER = {"after": [{"server": "server*", "tools": [MARKING]}]}
RULES = {
    "none": ([], OK, OK),
    "deny": ([{"deny": True}, {"ask": True}], DENIED, DENIED),
    "ask": ([{"ask": True}], HELD, HELD),
    "only good": ([{"arguments": _IS_GOOD}, {"ask": True}], HELD, ARGUMENTS_DENIED),
    "else ask": ([{"arguments": _IS_GOOD, "otherwise": "ask"}], OK, HELD),
    "ask briefly": ([{"ask": True, "askSeconds": 0.01}], EXPIRED, EXPIRED),
    "after, ask": ([{"ask": True, **_AFTER}], HELD, HELD),
    "after, only good": ([{"arguments": _IS_GOOD, **_AFTER}], OK, ARGUMENTS_DENIED),
}


@dataclass(eq=False)
class Edition:
    """One definition of a server. Each has a record of its own, so a call shows which it met."""

    record: Path
    policy: dict
    enabled: bool

    def allows(self, tool):
        named = tool in self.policy["tools"]
        return {"all": True, "allow": named, "deny": not named}[self.policy["mode"]]

    def received(self):
        lines = self.record.read_bytes().split(b"\n")[:-1] if self.record.exists() else []
        return [json.loads(line) for line in lines]


@dataclass(eq=False)
class Server:
    id: str
    name: str
    edition: Edition
    marks: set[str]
    revision: int = 1
    isolated: bool = False
    keyed: bool = False
    suspended: bool = False
    deleted: bool = False
    crashes: int = 0
    rules: str = "none"
    rules_version: int = 0

    def verdict(self, call):
        applies = call.tool == RULED and (self.marks or not self.rules.startswith("after"))
        return RULES[self.rules][1 if call.is_good else 2] if applies else OK

    @property
    def asking_rule(self):
        """An allowance for a session covers this rule, at this revision."""
        return self.revision, RULES[self.rules][0][-1]

    @property
    def path(self):
        return f"mcp-servers/{self.id}"


@dataclass(eq=False)
class Session:
    """`binding` is how it was opened: `plain`, `follow` or `revision`."""

    harness: Harness
    server: Server
    face: str
    binding: str
    revision: int
    folder: Path
    waived: list = field(default_factory=list)

    @property
    def stateless(self):
        return self.face == "http" and self.harness.version == MODERN

    @property
    def follows(self):
        return self.binding == "follow" or (self.stateless and self.binding == "plain")

    @property
    def process(self):
        """Equal for sessions that share a process."""
        if self.server.isolated and not self.stateless:
            return self
        return self.server, None if self.server.keyed else self.folder

    def refusals(self, tool, *, rolling_back):
        """The refusals that may answer a request now. With none, it must go through."""
        server = self.server
        if server.deleted:
            return {UNAVAILABLE if self.stateless and self.binding == "plain" else FENCED}
        if self.revision != server.revision and not self.follows:
            return {FENCED}
        cut_off = rolling_back or server.suspended or not server.edition.enabled
        denied = tool is not None and not server.edition.allows(tool)
        return {code for code, holds in ((UNAVAILABLE, cut_off), (DENIED, denied)) if holds}


@dataclass(eq=False)
class Call:
    """`may_reach` has the editions whose process may receive it."""

    session: Session
    tool: str
    tag: str
    request_id: int
    may_reach: list[Edition] = field(default_factory=list)
    outcome: str | None = None
    is_good: bool = True
    approval_id: str | None = None
    asked_by: tuple | None = None

    def is_in(self, message):
        return tag_of(message) == self.tag

    def has_arrived(self):
        return any(map(self.is_in, self.may_reach[0].received()))

    def was_cancelled_at_server(self):
        messages = iter(self.may_reach[0].received())
        sent_as = next(filter(self.is_in, messages))["id"]
        cancellations = (m for m in messages if m.get("method") == "notifications/cancelled")
        return any(each["params"]["requestId"] == sent_as for each in cancellations)

    def count_answers(self):
        messages = map(json.loads, self.session.harness.lines)
        return sum("method" not in each and each["id"] == self.request_id for each in messages)


def tag_of(message):
    is_call = message.get("method") == "tools/call"
    return message["params"]["_meta"]["tag"] if is_call else None
