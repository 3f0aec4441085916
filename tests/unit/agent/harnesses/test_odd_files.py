"""Whatever a harness's file holds, both commands work or say what is wrong with it."""

import contextlib

import pytest
import tomlkit
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from paddock_agent.harnesses.common.launchers import LaunchCommand
from paddock_agent.harnesses.common.setup import HarnessPlace
from paddock_agent.harnesses.formats.files import ConfigError
from paddock_agent.harnesses.importing.sources import read_users_source
from paddock_agent.harnesses.importing.steps import plan
from paddock_agent.harnesses.registering.moving import Move
from paddock_agent.harnesses.table import HARNESSES
from paddock_protocol.destinations import digest
from paddock_protocol.hello import ServerDestination
from tests.support.harness_files import write

SETTINGS = [
    "projects",
    "permissions",
    "permission",
    "tools",
    "mcp",
    "hooks",
    "agent",
    "env",
    "rule",
    "policyPaths",
    "coreTools",
    "deniedMcpServers",
]
INNER = [
    "deny",
    "allowed",
    "exclude",
    "matcher",
    "action",
    "effect",
    "serverName",
    "mcpServers",
    "servers",
    "S",
    "S_*",
]
FIELDS = [
    "args",
    "env",
    "cwd",
    "url",
    "type",
    "enabled",
    "tools",
    "envFile",
    "oauth",
    "headers",
    "env_vars",
    "timeout",
    "auth",
]

values = st.recursive(
    st.sampled_from([True, 1, "", "S", "*", "mcp__S__a", "mcp_S_a", "S_a", "${A}", "./\x00"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(INNER), inner, max_size=2)
    ),
    max_leaves=5,
)


def tables(keys):
    return st.dictionaries(st.sampled_from(keys), values, max_size=3)


@pytest.mark.parametrize("name", HARNESSES)
@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), max_examples=60)
@given(others=tables(SETTINGS), fields=tables(FIELDS))
def test_odd_values_never_crash_a_move(home, tmp_path, name, others, fields):
    harness, place = HARNESSES[name], HarnessPlace(home, tmp_path, {})
    content = others | {harness.servers_key: {"S": {"command": "x", **fields}}}
    write(harness.user_file(place), tomlkit.dumps(content) if name == "codex" else content)
    with contextlib.suppress(ConfigError):
        plan(read_users_source(harness, {}), [], None, None)

    move = Move(harness, place, None, replace=True)
    launcher = LaunchCommand("s", ["paddock-connect", "s", "--runtime-dir", "/run/p"])
    move.run([launcher], [ServerDestination("s", True, digest(["x"]))], "/run/p", None)
    entries = move.target.data[harness.servers_key]
    assert "s" in entries
    assert "S" not in entries or move.problems
