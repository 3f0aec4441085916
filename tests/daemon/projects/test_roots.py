import pytest

from tests.support.harness import LEGACY, MODERN
from tests.support.resident import add_resident, ask

eras = pytest.mark.parametrize("version", [LEGACY, MODERN])
ELSEWHERE = [{"uri": "file:///elsewhere"}]


def roots_of(folder):
    return [{"uri": folder.as_uri(), "name": folder.name}]


@eras
@pytest.mark.parametrize("flags", [(), ("--modern",)])
def test_the_folder_is_the_root_whatever_the_harness_has(daemon, feature, face, version, flags):
    add_resident(daemon, *flags)
    harness = daemon.harness("resident", face, version, cwd=feature, capabilities={"roots": {}})
    answer = ask(harness, "roots")
    assert (answer["declared"], answer["roots"]) == (True, roots_of(feature))
    assert [event["tool"] for event in daemon.events("tool.called")] == ["roots"]


def test_a_server_has_its_roots_before_the_call_that_starts_it(daemon, app):
    add_resident(daemon)
    assert ask(daemon.harness("resident", version=MODERN, cwd=app, greet=False))[
        "roots"
    ] == roots_of(app)


@pytest.mark.parametrize("argument", ["{}", "--folder={}", "tee log | serve '{}'"])
def test_roots_do_not_displace_a_folder_that_the_arguments_name(daemon, app, other, argument):
    add_resident(daemon, argument.format(other))
    harness = daemon.harness("resident", cwd=app)
    answer = ask(harness)
    assert (answer["declared"], answer["roots"]) == (False, None)
    assert ask(harness, "roots")["roots"] == roots_of(app)


def test_a_server_that_does_not_follow_gets_no_roots(daemon, app, other):
    add_resident(daemon, cwd=str(other))
    answer = ask(daemon.harness("resident", cwd=app, capabilities={"roots": {}}), "roots")
    assert (answer["declared"], answer["roots"]) == (False, None)


def test_a_modern_harness_is_asked_the_other_questions_of_a_round(daemon, app):
    add_resident(daemon, "--modern")
    harness = daemon.harness("resident", version=MODERN, cwd=app, capabilities={"elicitation": {}})
    asked = harness.call("roots", {"elicit": True})["result"]
    assert list(asked["inputRequests"]) == ["e"]
    answers = {"inputResponses": {"e": {"action": "decline"}}, "requestState": "s"}
    assert ask(harness, "roots", {"elicit": True}, **answers)["roots"] == roots_of(app)


def test_a_legacy_harness_gives_its_own_process_its_own_roots(daemon, app):
    add_resident(daemon, isolation="session")
    harness = daemon.harness("resident", cwd=app, capabilities={"roots": {}})
    harness.answer(harness.message("roots/list"), {"roots": ELSEWHERE})
    answer = ask(harness)
    assert (answer["cwd"], answer["roots"]) == (str(app), ELSEWHERE)


@pytest.mark.parametrize("settings", [{}, {"cwd": "/"}])
def test_a_modern_harness_is_asked_for_its_roots_before_its_first_call(daemon, app, settings):
    add_resident(daemon, isolation="session", **settings)
    harness = daemon.harness("resident", version=MODERN, cwd=app, capabilities={"roots": {}})
    assert harness.tool_names()
    ((key, request),) = harness.call("where")["result"]["inputRequests"].items()
    assert request["method"] == "roots/list"
    assert ask(harness, inputResponses={key: {"roots": ELSEWHERE}})["roots"] == ELSEWHERE
    assert ask(harness)["roots"] == ELSEWHERE
    assert len(daemon.events("tool.called")) == 2


def test_a_modern_request_gives_a_modern_server_its_own_roots(daemon, app, face):
    add_resident(daemon, "--modern", isolation="session")
    harness = daemon.harness("resident", face, MODERN, cwd=app, capabilities={"roots": {}})
    ((key, request),) = harness.call("roots")["result"]["inputRequests"].items()
    assert request["method"] == "roots/list"
    answers = {"inputResponses": {key: {"roots": ELSEWHERE}}, "requestState": "s"}
    assert ask(harness, "roots", **answers)["roots"] == ELSEWHERE
