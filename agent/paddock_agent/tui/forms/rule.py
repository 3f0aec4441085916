"""Adding and editing one rule."""

import json
import shlex
from typing import Any

import msgspec

from paddock_agent.frontend.draft import earlier_calls_from
from paddock_agent.frontend.errors import UsageError
from paddock_agent.frontend.wording import earlier_calls
from paddock_agent.tui.parts.changing import ConfigForm
from paddock_agent.tui.parts.form import NO_YES, Choice, Row, TextBox, as_words
from paddock_protocol.config import ServerConfig
from paddock_protocol.rules import Rule
from paddock_protocol.shapes import convert


class RuleForm(ConfigForm):
    def __init__(self, config: ServerConfig, old: Rule | None = None) -> None:
        self.config = config
        self._old = old
        title = f"{'Edit a rule of' if old else 'Add a rule to'} {config.name}"
        super().__init__(title, _rows(old or Rule(tools=[], ask=True)))

    def update_rows(self) -> None:
        self.rows["otherwise"].display = bool(self.typed("paths") or self.typed("arguments"))
        self.rows["seconds"].display = bool(self.typed("calls"))
        self.rows["except"].display = bool(self.typed("paths"))
        self.rows["ask_for"].display = "ask" in (self.typed("verdict"), self.typed("otherwise"))

    async def save(self) -> str | None:
        rules = list(self.config.rules)
        if self._old in rules:
            rules[rules.index(self._old)] = self._rule()
        else:
            # This is a new rule, or someone else has changed or removed the one that was edited.
            rules.append(self._rule())
        done = "Saved. The rule applies to every call that has not been sent yet."
        return await self.send({"rules": msgspec.to_builtins(rules)}, done)

    def _rule(self) -> Rule:
        if not self.typed("tools"):
            raise UsageError("Name the tools that the rule is for; * is all of them.")
        try:
            schema = json.loads(self.typed("arguments") or "null")
        except (ValueError, RecursionError) as error:
            raise UsageError(f"Schema: it is not JSON: {error}.") from None
        rate = {"calls": self.number("calls"), "seconds": self.number("seconds")}
        fields: dict[str, Any] = {
            "tools": self.words("tools"),
            "deny": self.typed("verdict") == "deny",
            "ask": self.typed("verdict") == "ask",
            "paths": self.groups("paths", "ARGUMENT=FOLDER") or None,
            "arguments": schema,
            "otherwise": "ask" if self.typed("otherwise") == "ask" else None,
            "rate": rate if self.typed("calls") else None,
            "timeoutSeconds": self.number("timeout"),
            "record": self.is_on("record"),
            "when": None if self.typed("when") == "any" else self.typed("when"),
            "except": self.words("except") or None,
            "after": earlier_calls_from(self.words("after")) or None,
            "askSeconds": self.number("ask_for"),
        }
        given = {key: value for key, value in fields.items() if value is not None}
        return convert(given, Rule, "rule", strict=False)


def _rows(rule: Rule) -> dict[str, Row]:
    schema = "" if rule.arguments is None else msgspec.json.encode(rule.arguments).decode()
    verdict = "deny" if rule.deny else "ask" if rule.ask else "let through"
    return {
        "tools": Row(
            "Tools",
            TextBox(shlex.join(rule.tools), "such as write_file move_*"),
            hint="Names or patterns, with spaces between. Every rule that matches a call applies.",
        ),
        "when": Row(
            "  Only if",
            Choice(("any", "writes", "destructive"), rule.when or "any"),
            hint="By the tool's annotations. One that has none writes, and is destructive.",
        ),
        "after": Row(
            "Only after",
            TextBox(shlex.join(earlier_calls(rule)), "such as fetch:*"),
            hint="SERVER:TOOLS: the rule applies only once such a call has been sent.",
        ),
        "verdict": Row(
            "Each call",
            Choice(("ask", "deny", "let through"), verdict),
            hint="ask holds the call for your decision. deny also hides the tool.",
        ),
        "paths": Row(
            "Paths",
            TextBox(as_words(rule.paths or {}), "such as path=/workspace/src"),
            hint="ARGUMENT=FOLDER: that argument must lie in the folder. Repeat it for more.",
        ),
        "except": Row(
            "  Except",
            TextBox(shlex.join(rule.except_ or ()), "such as **/.env **/.git"),
            hint="No path may match one of these globs, or lie under what does.",
        ),
        "arguments": Row(
            "Schema",
            TextBox(schema, 'such as {"required": ["repo"]}'),
            hint="A JSON Schema that the arguments must satisfy.",
        ),
        "otherwise": Row("  Otherwise", Choice(("deny", "ask"), rule.otherwise or "deny")),
        "ask_for": Row(
            "Ask for",
            TextBox(_number_text(rule.ask_seconds), "no limit"),
            hint="A held call is rejected after this many seconds.",
        ),
        "calls": Row("Most calls", TextBox(str(rule.rate.calls) if rule.rate else "", "no limit")),
        "seconds": Row(
            "  In seconds", TextBox(_number_text(rule.rate.seconds if rule.rate else 60))
        ),
        "timeout": Row(
            "Timeout",
            TextBox(_number_text(rule.timeout_seconds), "none"),
            hint="The call is cancelled after this many seconds.",
        ),
        "record": Row(
            "Record", Choice(NO_YES, rule.record), hint="Keep the arguments in the call's event."
        ),
    }


def _number_text(number: float | None) -> str:
    return "" if number is None else str(number).removesuffix(".0")
