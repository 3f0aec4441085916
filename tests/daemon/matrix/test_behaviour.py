import pytest

from tests.support.daemon import deny
from tests.support.eras import (
    ALL_INPUT,
    all_pages,
    call_with_logs,
    converse,
    converse_with_tool,
    listen,
    oblige,
    whoami,
)
from tests.support.harness import LEGACY, META, MODERN, refusal_of, text_of
from tests.support.waiting import eventually

UPDATED = "notifications/resources/updated"


def test_greeting(harness, back):
    greeting = harness.greeting["result"]
    assert greeting["instructions"] == "A server for tests."
    assert greeting["capabilities"].keys() >= {"tools", "prompts", "resources", "completions"}
    if harness.version == MODERN:
        assert MODERN in greeting["supportedVersions"]
        assert greeting["_meta"][META + "serverInfo"]["name"] == "fixture"
    else:
        assert (greeting["protocolVersion"], greeting["serverInfo"]["name"]) == (LEGACY, "fixture")
        assert harness.request("ping")["result"] == {}
    dual = harness.version if back.transport == "http" else LEGACY
    assert (
        whoami(harness)["version"] == {"legacy": LEGACY, "modern": MODERN, "dual": dual}[back.era]
    )


def test_tools_and_policy(harness, journal, tag):
    names = harness.tool_names()
    assert (names[0], names[-1]) == ("echo", "step_out"), "one page should hold all the pages"
    assert "danger" not in names
    assert refusal_of(harness.call("danger", {"tag": tag})) == "mcp_tool_denied"
    assert text_of(harness.call("echo", {"text": "a\u2028b\n🐎"})) == "a\u2028b\n🐎"
    assert harness.call("stumble")["result"]["isError"]
    assert harness.call("unheard_of")["error"]["code"] == -32602
    assert not journal.calls(tag)


def test_resources_prompts_and_completion(harness, back):
    resources = all_pages(harness, "resources/list", "resources")
    assert [resource["uri"] for resource in resources] == [f"test://note/{n}" for n in range(10)]
    note = harness.request("resources/read", {"uri": "test://note/7"})["result"]
    assert note["contents"][0]["text"] == "note 7"
    missing = harness.request("resources/read", {"uri": "test://nothing"})["error"]
    all_legacy = harness.version == LEGACY and back.era != "modern"
    assert missing["code"] == (-32002 if all_legacy else -32602)
    assert len(all_pages(harness, "resources/templates/list", "resourceTemplates")) == 1

    assert all_pages(harness, "prompts/list", "prompts")[0]["name"] == "greeting"
    prompt = harness.request("prompts/get", {"name": "greeting", "arguments": {"name": "Ada"}})
    assert prompt["result"]["messages"][0]["content"]["text"] == "Greet Ada"
    reference = {"type": "ref/prompt", "name": "greeting"}
    asked = {"ref": reference, "argument": {"name": "name", "value": "pa"}}
    completion = harness.request("completion/complete", asked)["result"]["completion"]
    assert completion["values"] == ["paddock", "pasture"]


@pytest.mark.parametrize("face", ["bridge", "http"])
def test_a_modern_harness_gets_result_types_and_cache_hints(paddock, back, face):
    harness = paddock.harness(back.server, face, MODERN)
    assert harness.call("echo")["result"]["resultType"] == "complete"
    listings = ("tools", "prompts", "resources", "resources/templates")
    responses = [harness.request(f"{kind}/list") for kind in listings]
    responses.append(harness.request("resources/read", {"uri": "test://note/1"}))
    for result in (response["result"] for response in responses):
        assert result["resultType"] == "complete"
        assert result["ttlMs"] >= 0
        assert result["cacheScope"] in ("public", "private")


def test_progress_and_logging(harness, tag):
    assert text_of(harness.call("progress", {"steps": 3}, _meta={"progressToken": tag}))
    reports = [harness.message("notifications/progress")["params"] for _ in range(3)]
    assert [(r["progressToken"], r["progress"]) for r in reports] == [(tag, n) for n in (1, 2, 3)]

    assert text_of(call_with_logs(harness, "warning", "log", {"tag": tag}))
    logs = [harness.message("notifications/message")["params"] for _ in range(2)]
    assert [(log["level"], log["data"]) for log in logs] == [("warning", tag), ("error", tag)]


def test_cancellation(paddock, back, harness, journal, tag):
    # The SDK never answers a cancelled call, whose questions the daemon would go on expecting.
    if back.era != "modern" and back.transport != "http":
        paddock.callback(paddock.daemon.api.post, f"mcp-servers/{back.server['id']}/restart")
    spared = harness.send_call("meet", {"tag": f"spared {tag}", "party": 2})
    call = harness.send_call("hang", {"tag": tag})
    eventually(lambda: journal.calls(tag))
    harness.cancel(call)
    eventually(lambda: journal.calls(tag, "cancelled"))
    harness.call("meet", {"tag": f"spared {tag}", "party": 2})
    assert text_of(harness.response(spared)) == "met"
    assert not [message for message in harness.inbox if message.get("id") == call]


def test_list_changed(harness):
    kinds = ("tools", "prompts", "resources")
    listen(harness, **{f"{kind}ListChanged": True for kind in kinds})
    for kind in kinds:
        harness.call("announce", {"what": kind})
        harness.message(f"notifications/{kind}/list_changed")


def test_subscriptions(paddock, back, harness, tag):
    shared, own = f"test://{tag}/shared", f"test://{tag}/own"
    neighbour = paddock.harness(back.server, "http", harness.version)
    stop = listen(harness, resourceSubscriptions=[shared])
    listen(neighbour, resourceSubscriptions=[shared, own])
    for uri in (own, shared):
        harness.call("announce", {"what": uri})
        assert neighbour.message(UPDATED)["params"]["uri"] == uri
    assert harness.message(UPDATED)["params"]["uri"] == shared
    stop()
    harness.call("announce", {"what": shared})
    assert neighbour.message(UPDATED)["params"]["uri"] == shared


def test_elicitation_and_sampling(harness):
    assert text_of(converse_with_tool(harness, "interview")) == "GREET ADA"
    declined = converse_with_tool(harness, "interview", respond=lambda _: {"action": "decline"})
    assert text_of(declined) == "decline"
    prompt = converse(harness, "prompts/get", {"name": "personal"}, oblige)
    assert prompt["result"]["messages"][0]["content"]["text"] == "Greet Ada"


def test_an_abandoned_question_blocks_nobody(paddock, back, every_front):
    server = paddock.add(**back.fields)
    fickle = paddock.harness(server, "http", MODERN, capabilities=ALL_INPUT)
    assert fickle.call("interview")["result"]["resultType"] == "input_required"
    for front in every_front:
        harness = paddock.harness(server, *front, capabilities=ALL_INPUT)
        assert text_of(converse_with_tool(harness, "interview")) == "GREET ADA"


def test_a_harness_is_not_asked_what_it_cannot_answer(paddock, back, front):
    harness = paddock.harness(back.server, *front)
    response = converse_with_tool(harness, "interview", respond=pytest.fail)
    assert "error" in response


def test_a_shared_process_is_offered_the_daemons_capabilities(harness, back):
    if back.transport == "stdio":
        assert whoami(harness)["can"] == ["elicitation", "roots", "sampling"]
    else:
        assert {"elicitation", "sampling"} <= set(whoami(harness)["can"])


@pytest.mark.parametrize("version", ["2024-11-05", "2025-03-26", "2025-06-18"])
def test_an_older_harness_keeps_its_revision(paddock, back, face, version):
    harness = paddock.harness(back.server, face, version)
    assert harness.greeting["result"]["protocolVersion"] == version
    assert text_of(harness.call("echo", {"text": version})) == version


def test_fence(paddock, back, every_front, journal, tag):
    server = paddock.add(**back.fields)
    pinned = [paddock.harness(server, *front, revision=1) for front in every_front]
    followers = [paddock.harness(server, *front, follow=True) for front in every_front]
    bystander = paddock.harness(back.server)
    for follower in followers:
        listen(follower, toolsListChanged=True)
    calls = [harness.send_call("hang", {"tag": tag}) for harness in pinned]
    eventually(lambda: len(journal.calls(tag)) == len(calls))

    paddock.daemon.put(server, toolPolicy=deny("danger"))

    for harness, call in zip(pinned, calls, strict=True):
        assert refusal_of(harness.response(call)) == "mcp_revision_fenced"
        assert refusal_of(harness.call("danger", {"tag": tag})) == "mcp_revision_fenced"
    eventually(lambda: len(journal.calls(tag, "cancelled")) == len(calls))
    for follower in followers:
        follower.message("notifications/tools/list_changed")
        assert refusal_of(follower.call("danger", {"tag": tag})) == "mcp_tool_denied"
        assert text_of(follower.call("echo", {"text": "moved"})) == "moved"
    assert len(journal.calls(tag)) == len(calls)
    assert text_of(bystander.call("echo", {"text": "calm"})) == "calm"


def test_isolation(paddock, back, every_front):
    server = paddock.add(**back.fields)
    paddock.daemon.put_settings(server, isolation="session")
    harnesses = [paddock.harness(server, *front, capabilities=ALL_INPUT) for front in every_front]
    for harness in harnesses[:-1]:
        assert text_of(converse_with_tool(harness, "roots")) == "file:///work"
    identities = [whoami(harness) for harness in harnesses]
    links = [i["link"] for i in identities if back.transport == "stdio" or i["version"] != MODERN]
    assert len(set(links)) == len(links)
    stateless_twin = paddock.harness(server, *every_front[-1])
    assert whoami(stateless_twin)["link"] == identities[-1]["link"]
