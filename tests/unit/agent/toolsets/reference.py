"""Writes the reference part of docs/toolsets.md: python -m tests.unit.agent.toolsets.reference"""

import json

from paddock_agent.toolsets import SET_ACCESS
from paddock_agent.toolsets.main import SETS
from tests.support.paths import CHECKOUT

PAGE = CHECKOUT / "docs/toolsets.md"
MARK = "<!-- The rest is generated: python -m tests.unit.agent.toolsets.reference -->\n"


def current_page():
    lines = []
    for name, tools in SETS.items():
        lines += ["", f"## The `{name}` set", "", f"Needs {SET_ACCESS[name]} access."]
        for tool in tools:
            lines += _section(tool.listing())
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


def _section(tool):
    read_only = " Read-only." if tool["annotations"]["readOnlyHint"] else ""
    lines = ["", f"### `{tool['name']}`", "", tool["description"] + read_only]
    if rows := list(_rows(tool["inputSchema"])):
        lines += ["", "| Argument | Type | Default | Meaning |", "|---|---|---|---|", *rows]
    return [*lines, "", f"Result: `{_outline(tool['outputSchema']['anyOf'][0])}`"]


def _rows(schema, prefix=""):
    for name, member in schema["properties"].items():
        default = f"`{json.dumps(member['default'])}`" if "default" in member else "none"
        if name in schema.get("required", ()):
            default = "required"
        meaning = member.get("description", "")
        yield f"| `{prefix}{name}` | {_type(member)} | {default} | {meaning} |"
        if "properties" in member:
            yield from _rows(member, f"{prefix}{name}.")


def _type(schema):
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    if "items" in schema:
        return f"list of {_type(schema['items'])}s"
    if "maximum" in schema and schema["maximum"] < 2**32:
        return f"{schema['minimum']} to {schema['maximum']:,}"
    return schema["type"]


def _outline(schema, depth=2):
    """The members' names, with `?` after the optional ones."""
    if "items" in schema:
        inner = _outline(schema["items"], depth)
        return inner and f"[{inner}]"
    if "properties" not in schema or depth == 0:
        return ""
    members = []
    for name, member in schema["properties"].items():
        inner = _outline(member, depth - 1)
        members.append(
            name + "?" * (name not in schema.get("required", ())) + (inner and f": {inner}")
        )
    return "{" + ", ".join(members) + "}"


if __name__ == "__main__":
    PAGE.write_text(current_page())
