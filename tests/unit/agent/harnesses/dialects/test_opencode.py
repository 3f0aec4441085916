"""opencode's rules for tools."""

import re

import pytest

from paddock_agent.harnesses.formats.files import ConfigError
from tests.support.daemon import ALL_TOOLS, allow, deny
from tests.support.harness_files import body


@pytest.mark.parametrize(
    ("settings", "policy"),
    [
        ({"tools": {"s_a": False, "other_b": False, "bash": False}}, deny("a")),
        ({"tools": {"s*": False, "s_a": True}}, allow("a")),
        ({"tools": {"s_a": True, "s_*": False}}, allow()),
        ({"tools": {"s_a": True}, "permission": {"s_a": "deny", "s_b": "ask"}}, deny("a")),
        ({"permission": {"*": "deny", "s_a": "ask", "s_ab": "allow", "s_?b": "deny"}}, allow("a")),
        ({"permission": {"s_a": {"*": "deny"}}}, deny("a")),
        ({"permission": "deny"}, allow()),
        ({"tools": {"s_*": False, "s_get*": True}}, allow()),
        ({"tools": {"other_x*": False}}, ALL_TOOLS),
    ],
)
def test_opencode_rules_apply_in_order(read, settings, policy):
    assert body(read({"command": ["x"]}, key="mcp", **settings))["toolPolicy"] == policy


@pytest.mark.parametrize("pattern", ["s_delete*", "*_delete", "s_?"])
def test_a_denial_that_no_policy_can_state_stops_the_entry(read, pattern):
    with pytest.raises(ConfigError, match=re.escape(f"cannot deny `{pattern}`")):
        read({"command": ["x"]}, key="mcp", tools={pattern: False})
