"""A real harness starts with no server running, and its first call starts one."""

import json

import pytest

from tests.outside.interop.test_harnesses import HARNESSES, converse, set_up
from tests.support.shared_daemon import Tenant
from tests.support.sleeper import Sleeper

pytestmark = [pytest.mark.timeout(900), pytest.mark.own_daemon]


@pytest.mark.parametrize("name", HARNESSES)
def test_a_harness_has_all_tools_and_wakes_only_the_server_that_it_calls(daemon, scratch, name):
    plan = {"capabilities": {"tools": {}, "logging": {}}}
    called = Sleeper(Tenant(daemon), scratch / "a", fields={"name": "scripted"}, **plan)
    spared = Sleeper(Tenant(daemon), scratch / "b", tools=["spared"], **plan)
    home = set_up(daemon, scratch / "home", name)
    # A check works in this folder, and so is remembered for the harness that starts there.
    (home / "project").mkdir()
    daemon.flags += ["--workdir", str(home / "project")]
    daemon.stop()
    daemon.start()
    called.check(), spared.check()
    daemon.stop()
    daemon.start()

    tools, (result,) = converse(name, home, [("count", {"text": "awake"})])

    assert "spared" in json.dumps(tools)
    assert "awake" in result
    assert (called.starts, spared.starts) == (2, 1)
