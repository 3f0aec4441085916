"""The commands that govern calls, beginning with the five jobs of the manual."""

import json

import pytest

from tests.support.daemon import data
from tests.support.governing import approvals, arguments_received, held_call, set_rules
from tests.support.harness import refusal_of, text_of
from tests.support.terminal import Terminal, running
from tests.support.waiting import eventually


@pytest.fixture
def server(offer):
    typed = {"text": {"type": "string"}, "delay": {"type": "number"}}
    return offer({"name": "echo", "inputSchema": {"properties": typed}}, {"name": "danger"})


def test_allow_a_tool_on_one_path_only(daemon, paddock, server, scratch):
    added = paddock("rules", "scripted", "add", "ec*", "--path", f"text={scratch}")
    assert (added.stdout, added.stderr) == (
        f"Rule 1 of scripted: ec*: text under {scratch}, otherwise deny.\n",
        "",
    )
    assert "allowed" in paddock("rules", "scripted", "test", "echo", f"text={scratch}/a").stdout
    tested = paddock("rules", "scripted", "test", "echo", f"text={scratch}/..", status=1)
    assert "denied: the call breaks rule 1" in tested.stdout
    assert arguments_received(daemon) == []
    assert "rule 1" in paddock("call", "scripted", "echo", "text=/tmp", status=1).stderr
    assert paddock("call", "scripted", "echo", f"text={scratch}").stdout == f"{scratch}\n"


def test_allow_a_tool_only_with_approval(daemon, paddock, server):
    paddock("rules", "scripted", "add", "echo", "--ask")
    assert "held for approval" in paddock("rules", "scripted", "test", "echo").stdout
    harness = daemon.harness()
    call = harness.send_call("echo", {"text": "one\n  delay: 0\x1b[2J"})
    approval = held_call(daemon)
    assert "  text:\n    | one\n    |   delay: 0\\x1b[2J\n" in paddock("approvals").stdout
    assert f"{approval['id']}  scripted  echo  held" in paddock("calls").stdout
    paddock("approve", approval["id"])
    assert "result" in harness.response(call)
    assert "paddock approvals" in paddock("reject", approval["id"], status=1).stderr

    for verb in (["reject", "--reason", "not now"], ["cancel"]):
        call = harness.send_call("echo")
        paddock(*verb, held_call(daemon)["id"])
        assert refusal_of(harness.response(call)) == "mcp_call_rejected"


def test_what_shows_as_nothing_is_spelled_out_for_who_decides(daemon, paddock, server):
    set_rules(daemon, server, {"tools": ["echo"], "ask": True})
    arguments = {"path": "/é\u200d\xad\xa0\U000e0100", "text": "a\r\n\tb\u3164"}
    daemon.harness().send_call("echo", arguments)
    held_call(daemon)
    shown = 'path: "/é\\u200d\\xad\\xa0\\U000e0100"\n  text:\n    | a\\r\n    | \tb\\u3164\n'
    assert shown in paddock("approvals").stdout


def test_stop_a_loop(daemon, paddock, server):
    paddock("rules", "scripted", "add", "*", "--rate", "2/h", "--timeout", "2m")
    rule = {"tools": ["*"], "rate": {"calls": 2, "seconds": 3600}, "timeoutSeconds": 120}
    assert daemon.get(server, "rules")["rules"] == [rule]
    for _ in range(2):
        paddock("rules", "scripted", "test", "danger")
        paddock("call", "scripted", "danger")
    assert "2 calls in 3600 s" in paddock("call", "scripted", "danger", status=1).stderr


def test_deny_one_tool_during_a_run(daemon, paddock, server):
    data(daemon.api.post("runs", json={}), 201)
    advice = paddock("deny", "scripted", "danger", status=1).stderr
    assert "`paddock rules scripted add danger --deny`" in advice
    paddock("rules", "scripted", "add", "danger", "--deny")
    assert daemon.harness().tool_names() == ["echo"]


def test_learn_which_call_touched_a_file(daemon, paddock, server):
    paddock("rules", "scripted", "add", "echo", "--record")
    run = data(daemon.api.post("runs", json={}), 201)
    harness = daemon.harness()
    for name in ("/work/a.txt", "/work/résumé.txt", "/work/c.txt"):
        harness.call("echo", {"text": name})
    found = paddock("events", "--tool", "echo", "--mentions", "résumé.txt", "--since", "5m")
    (line,) = found.stdout.splitlines()
    for fact in ('{"text":"/work/résumé.txt"}', f"pid {harness.process.pid}", f"in {run['id']}"):
        assert fact in line
    change = paddock("events", "--server", server["id"], "--type", "rules.*").stdout
    assert '"record":true}] added  by pid ' in change


def test_what_matches_nothing_is_pointed_out(paddock, server):
    added = paddock("rules", "scripted", "add", "ecko", "echo", "--path", "txt=/tmp")
    for warnings in added.stderr, paddock("rules", "scripted").stderr:
        assert "`ecko` matches no tool of the server; did you mean `echo`?" in warnings
        assert "echo lists no argument `txt`; did you mean `text`?" in warnings


@pytest.mark.parametrize("action", ["--deny", "--ask"])
def test_a_pattern_for_other_spellings_is_a_mistake_only_if_the_rest_is(paddock, server, action):
    added = paddock("rules", "scripted", "add", "ec[!a-z]o", "[A-Z]cho", "ek[!a-z]o", action)
    for warnings in added.stderr, paddock("rules", "scripted").stderr:
        assert "ek[" in warnings and "ec[" not in warnings and "[A-Z]" not in warnings


@pytest.mark.parametrize("verb", ["allow", "deny"])
def test_a_policy_refuses_a_pattern(daemon, paddock, server, verb):
    assert "paddock rules scripted add" in paddock(verb, "scripted", "dan*", status=2).stderr
    assert daemon.get(server)["revision"] == 1


def test_values_are_typed_by_the_listing_and_rules_are_removed_by_number(daemon, paddock, server):
    equals = ["--equals", "text=007", "--equals", "delay=0", "--equals", "delay=0.5"]
    for _ in range(2):
        paddock("rules", "scripted", "add", "echo", *equals)
    paddock("rules", "scripted", "add", "echo", "--match", "text=[0-9]", "--otherwise", "ask")
    first, second = daemon.get(server, "rules")["rules"]
    expected = {"text": {"enum": ["007"]}, "delay": {"enum": [0, 0.5]}}
    assert first["arguments"] == {"required": ["text", "delay"], "properties": expected}
    tested = paddock("rules", "scripted", "test", "echo", "text=007", "delay=0", "--json")
    assert json.loads(tested.stdout)["verdict"] == "ask"

    assert "no rule 3" in paddock("rules", "scripted", "remove", "1", "3", status=1).stderr
    paddock("rules", "scripted", "remove", "1")
    assert json.loads(paddock("rules", "scripted", "--json").stdout)["rules"] == [second]
    paddock("rules", "scripted", "remove", "--all")
    assert "No rules" in paddock("rules", "scripted").stderr


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["add", "echo"], "Say what the rule does"),
        (["add", "--deny"], "Name the tools"),
        (["add", "echo", "--rate", "fast"], "60/min"),
        (["add", "echo", "--timeout", "0"], "such as 30s"),
        (["add", "echo", "--path", "/tmp"], "ARG=FOLDER"),
        (["add", "echo", "--path", "text=src"], "not an absolute path"),
        (["add", "echo", "--match", "text=("], "no usable pattern"),
        (["add", "echo", "--schema", "{"], "not a JSON object"),
        (["test", "echo", "--deny"], "goes with `add`"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(daemon, server, paddock, words, complaint):
    by_daemon = complaint in ("not an absolute path", "no usable pattern")
    assert complaint in paddock("rules", "scripted", *words, status=1 if by_daemon else 2).stderr
    assert daemon.get(server, "rules")["version"] == 0


def test_following_asks_at_a_terminal_and_only_shows_in_a_pipe(daemon, server):
    set_rules(daemon, server, {"tools": ["echo"], "ask": True})
    harness = daemon.harness()
    early = harness.send_call("echo", {"text": "early"})
    with running(daemon, "approvals", "-f", "--json") as piped:
        assert json.loads(piped.stdout.readline())["arguments"] == {"text": "early"}
        terminal = Terminal(daemon, "approvals", "-f", NO_COLOR="1")
        terminal.expect(r'(?s)text: "early".*\[s\]kip: ')
        terminal.sendline("y")
        assert text_of(harness.response(early)) == "early"
        late = harness.send_call("echo", {"text": "late"})
        assert json.loads(piped.stdout.readline())["arguments"] == {"text": "late"}
    terminal.expect(r'(?s)text: "late".*\[s\]kip: ')
    terminal.sendline("n")
    assert refusal_of(harness.response(late)) == "mcp_call_rejected"
    eventually(lambda: not approvals(daemon))
    terminal.sendintr()
    assert terminal.finish() in (1, 130)
    terminal.close()


def test_following_rings_shows_the_time_left_and_allows_for_a_session(daemon, server):
    set_rules(daemon, server, {"tools": ["echo"], "ask": True, "askSeconds": 3600})
    harness = daemon.harness()
    call = harness.send_call("echo")
    terminal = Terminal(daemon, "approvals", "-f", "--by", "Ada", NO_COLOR="1")
    terminal.expect(r"(?s)(60|59) min left.*\a.*\[a\].*\[s\]kip: ")
    terminal.sendline("a")
    assert "result" in harness.response(call)
    assert "result" in harness.call("echo")
    assert daemon.events("approval.allowed")[0]["by"]["name"] == "Ada"
    terminal.sendintr()
    terminal.finish()
    terminal.close()
