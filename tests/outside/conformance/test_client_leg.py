"""The official conformance suite's servers and providers against Paddock as their client."""

import json
import re
import shlex
import subprocess
import sys

import pytest
import yaml

from tests.support.harness import LEGACY, MODERN
from tests.support.node import node_path, npm_install
from tests.support.paths import CHECKOUT

SUITE = "@modelcontextprotocol/conformance"
SECONDS = 600

# In these the client must give up, and for this reason. In all others it must run to its end.
REFUSALS = {
    "auth/scope-retry-limit": "lacks the scope `mcp:admin`",
    "auth/resource-mismatch": "is for another resource",
    "auth/metadata-issuer-mismatch": "names another issuer",
    "auth/iss-supported-missing": "has no `iss`",
    "auth/iss-wrong-issuer": "`iss` is not the issuer",
    "auth/iss-unexpected": "`iss` is not the issuer",
    "auth/iss-normalized": "`iss` is not the issuer",
}

pytestmark = pytest.mark.timeout(SECONDS)


@pytest.fixture(scope="module")
def modules():
    return npm_install(f"{SUITE}@0.2.0-alpha.12")


def run_suite(modules, results, *selection):
    """Each scenario that ran, with what went wrong in it."""
    # The suite starts every scenario at once; the lock has their daemons take turns.
    driver = [
        "flock",
        results / "turn",
        sys.executable,
        "-m",
        "tests.outside.conformance.client_driver",
    ]
    command = [modules / ".bin/conformance", "client", "--command", shlex.join(map(str, driver))]
    subprocess.run(
        [*command, *selection, "--timeout", f"{SECONDS}000", "--output-dir", results],
        cwd=CHECKOUT,
        env={"PATH": node_path()},
        capture_output=True,
    )
    outcomes = {}
    for path in results.rglob("checks.json"):
        scenario = re.sub(r"-\d{4}-\d\d-\d\dT.*", "", str(path.parent.relative_to(results)))
        outcomes[scenario] = problems(scenario, path.parent)
    return outcomes


def problems(scenario, directory):
    """Stricter than the suite's own verdict, which overlooks warnings and a client that fails."""
    checks = json.loads((directory / "checks.json").read_text())
    found = [
        f"{check['id']}: {check.get('errorMessage') or check['description']}"
        for check in checks
        if check["status"] in ("FAILURE", "WARNING")
    ]
    if not any(check["status"] == "SUCCESS" for check in checks):
        found.append("no check succeeded")
    complaint = (directory / "stderr.txt").read_text()
    if REFUSALS[scenario] not in complaint if scenario in REFUSALS else complaint:
        found.append(f"the client ended with: {complaint[-1000:]}")
    return found


@pytest.mark.parametrize(("revision", "count"), [(LEGACY, 18), (MODERN, 32)])
def test_every_required_scenario_passes(modules, tmp_path, revision, count):
    requirements = (modules / SUITE / "requirements" / f"{revision}.yaml").read_text()
    required = yaml.safe_load(requirements)["client"]
    outcomes = run_suite(modules, tmp_path, "--requirements", revision)
    failed = {scenario: outcomes[scenario] for scenario in required if outcomes[scenario]}
    print(f"client leg, {revision}: {len(required) - len(failed)} of {len(required)}")
    assert not failed, json.dumps(failed, indent=2)
    assert len(required) == count


def test_the_fallbacks_of_2025_03_26_pass(modules, tmp_path):
    assert run_suite(modules, tmp_path, "--suite", "backcompat") == {
        "auth/2025-03-26-oauth-metadata-backcompat": [],
        "auth/2025-03-26-oauth-endpoint-fallback": [],
    }


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
@pytest.mark.parametrize("method", ["basic", "jwt"])
def test_the_extension_for_client_credentials_passes(modules, tmp_path, method, revision):
    scenario = f"auth/client-credentials-{method}"
    selection = "--scenario", scenario, "--spec-version", revision, "--force"
    assert run_suite(modules, tmp_path, *selection) == {scenario: []}
