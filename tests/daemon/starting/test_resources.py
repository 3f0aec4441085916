"""Remembered resources answer a harness's start, and nothing that comes later."""

import signal

import pytest

from tests.support.daemon import Daemon
from tests.support.harness import LEGACY, MODERN
from tests.support.shared_daemon import Tenant
from tests.support.sleeper import Sleeper
from tests.support.waiting import eventually

RESOURCES_CHANGED = "notifications/resources/list_changed"
PLAN = {"capabilities": {"tools": {}, "resources": {}}, "resources": ["first"]}


def resource_names(harness):
    return [each["name"] for each in harness.request("resources/list")["result"]["resources"]]


@pytest.mark.parametrize("version", [LEGACY, MODERN])
def test_a_new_session_gets_the_resources_of_a_fresh_process(sleeper, version):
    server = sleeper(**PLAN).check().put_to_sleep()
    assert (resource_names(server.harness("bridge", version)), server.starts) == (["first"], 1)


def test_after_ten_seconds_a_session_gets_the_current_resources(scratch):
    with Daemon(scratch / "daemon", patches=["jumping-clock"]) as daemon:
        server = Sleeper(Tenant(daemon), scratch / "server", **PLAN).check().put_to_sleep()
        server.plan(**PLAN | {"resources": ["other"]})
        harness = server.harness()
        assert resource_names(harness) == ["first"]
        for _ in range(2):
            daemon.process.send_signal(signal.SIGUSR1)
            harness.request("ping")
        assert resource_names(harness) == ["other"]


def test_a_request_without_a_session_is_never_taken_for_a_start(sleeper):
    server = sleeper(**PLAN).check().put_to_sleep()
    server.plan(**PLAN | {"resources": ["other"]})
    assert resource_names(server.harness("http", MODERN)) == ["other"]


def test_resources_that_are_the_same_at_the_next_start_are_not_announced(sleeper):
    server = sleeper(**PLAN).check().put_to_sleep()
    harness = server.harness()
    resource_names(harness)
    server.check()
    harness.call("count")
    assert not harness.inbox


def test_once_two_starts_differ_the_harness_is_told_and_the_server_is_always_asked(sleeper):
    server = sleeper(**PLAN).check().put_to_sleep()
    server.plan(**PLAN | {"resources": ["other"]})
    harness = server.harness()
    assert harness.greeting["result"]["capabilities"]["resources"]["listChanged"]
    assert resource_names(harness) == ["first"]
    harness.call("count")
    harness.message(RESOURCES_CHANGED)
    for starts in (3, 4):
        harness = server.check().put_to_sleep().harness()
        assert (harness.tool_names(), server.starts) == (["count"], starts - 1)
        assert (resource_names(harness), server.starts) == (["other"], starts)


def test_resources_that_a_call_has_changed_are_forgotten_and_the_tools_are_not(sleeper):
    server = sleeper(tools=["write"], **PLAN).check()
    server.harness().call("write")
    eventually(lambda: server.diary.count("resources/list") == 2)
    harness = server.check().put_to_sleep().harness()
    assert (harness.tool_names(), server.starts) == (["write"], 1)
    assert (resource_names(harness), server.starts) == (["first"], 2)


@pytest.mark.parametrize("version", [LEGACY, MODERN])
def test_resources_that_failed_start_nothing_and_come_with_the_first_call(sleeper, version):
    server = sleeper(**PLAN, fails="resources/list").check().put_to_sleep()
    server.plan(**PLAN)
    harness = server.harness("bridge", version)
    assert (resource_names(harness), harness.tool_names(), server.starts) == ([], ["count"], 1)
    harness.call("count")
    if version == LEGACY:
        harness.message(RESOURCES_CHANGED)
    assert resource_names(harness) == ["first"]
    # The failure does not count as a start that differed.
    harness = server.check().put_to_sleep().harness()
    assert (resource_names(harness), server.starts) == (["first"], 2)


def test_a_server_without_tools_is_asked_again_for_resources_that_failed(sleeper):
    server = sleeper(**PLAN, tools=[], fails="resources/list").check().put_to_sleep()
    server.plan(**PLAN, tools=[])
    assert resource_names(server.harness()) == ["first"]


def test_very_many_resources_do_not_cost_a_server_its_remembered_tools(sleeper):
    server = sleeper(**PLAN | {"resources": [f"{number:0480}" for number in range(2100)]})
    harness = server.check().put_to_sleep().harness()
    assert (harness.tool_names(), server.starts) == (["count"], 1)
    assert len(resource_names(harness)) == 2100
