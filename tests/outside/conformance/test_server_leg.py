"""The official conformance suite against Paddock's HTTP face, with the fixture server behind it."""

import contextlib
import json
import re
import subprocess

import pytest
import yaml

from tests.support.fixture import RemoteFixture, stdio_fixture
from tests.support.harness import LEGACY, MODERN
from tests.support.node import node_path, npm_install

pytestmark = pytest.mark.own_daemon

SUITE = "@modelcontextprotocol/conformance"
REQUIRED = {LEGACY: 30, MODERN: 37}
RESULT_DIRECTORY = re.compile(r"server-(.*)-\d{4}-\d\d-\d\dT")
FLAGS = ("--catalog", "conformance")

# No harness is asked for roots by a shared process, nor by a shared legacy connection.
NEED_ROOTS = {
    "input-required-result-basic-list-roots",
    "input-required-result-multiple-input-requests",
}
# These look at what only a modern server has: the names that it gives to its input requests, and
# each caller's own capabilities.
NEED_A_MODERN_SERVER = NEED_ROOTS | {
    "input-required-result-basic-elicitation",
    "input-required-result-ignore-extra-params",
    "input-required-result-capability-check",
    "server-stateless",
}


def run_suite(daemon, revision, results):
    """The required scenarios, each with the checks that it did not pass."""
    modules = npm_install(f"{SUITE}@0.2.0-alpha.12")
    url = f"{daemon.endpoints['mcpUrl']}/mcp/fixture"
    command = [modules / ".bin/conformance", "server", "--url", url, "--requirements", revision]
    env = {"PATH": node_path()}
    subprocess.run([*command, "--output-dir", results], env=env, capture_output=True, timeout=170)
    checks = {
        RESULT_DIRECTORY.match(path.parent.name)[1]: json.loads(path.read_text())
        for path in results.glob("*/checks.json")
    }
    requirements = (modules / SUITE / "requirements" / f"{revision}.yaml").read_text()
    return {
        scenario: [
            f"{check['id']}: {check.get('errorMessage')}"
            for check in checks[scenario]
            if check["status"] in ("FAILURE", "WARNING")
        ]
        for scenario in yaml.safe_load(requirements)["server"]
    }


@pytest.mark.parametrize(
    ("revision", "transport", "era", "isolation", "out_of_reach"),
    [
        (LEGACY, "http", "dual", "shared", set()),
        (MODERN, "http", "dual", "shared", set()),
        (LEGACY, "http", "modern", "shared", set()),
        (MODERN, "http", "legacy", "shared", NEED_A_MODERN_SERVER),
        (LEGACY, "sse", "legacy", "shared", set()),
        (LEGACY, "stdio", "dual", "shared", set()),
        (MODERN, "stdio", "modern", "session", set()),
        (MODERN, "stdio", "modern", "shared", NEED_ROOTS),
        (MODERN, "stdio", "dual", "shared", NEED_A_MODERN_SERVER),
    ],
)
def test_required_scenarios(
    start_daemon, tmp_path, revision, transport, era, isolation, out_of_reach
):
    daemon = start_daemon("--mcp-auth", "none")
    with contextlib.ExitStack() as stack:
        if transport == "stdio":
            fields = stdio_fixture(*FLAGS, "--era", era)
        else:
            remote = stack.enter_context(RemoteFixture(*FLAGS))
            fields = remote.at("sse" if transport == "sse" else era)
        server = daemon.add("fixture", **fields)
        daemon.put_settings(server, isolation=isolation)
        assert daemon.check(server)["status"] == "connected"
        scenarios = run_suite(daemon, revision, tmp_path)
    failed = {scenario: checks for scenario, checks in scenarios.items() if checks}
    score = f"{len(scenarios) - len(failed)} of {len(scenarios)}"
    print(f"server leg, {revision}, {era} server over {transport}, {isolation}: {score}")
    assert len(scenarios) == REQUIRED[revision]
    assert failed.keys() == out_of_reach, json.dumps(failed, indent=1)
