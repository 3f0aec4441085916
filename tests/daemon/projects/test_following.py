import json
import os
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from paddock_protocol import limits
from tests.support.checkouts import new_worktree
from tests.support.daemon import SERVERS, data, error
from tests.support.harness import LEGACY, MODERN, refusal_of, text_of
from tests.support.resident import add_resident, ask, change
from tests.support.waiting import eventually

eras = pytest.mark.parametrize("version", [LEGACY, MODERN])
KEY = {"env": {"API_KEY": "sk-4f9a8b7c6d5e4f3a2b1c"}}
PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}


@pytest.fixture
def greet(daemon):
    """Opens a session by hand, and returns the answer to its first request."""
    connections = []

    def greet(**hello):
        connections.append(connection := socket.socket(socket.AF_UNIX))
        connection.connect(str(daemon.runtime_dir / "mcp.sock"))
        lines = {"version": 1, "server": "resident", **hello}, PING
        connection.sendall("".join(f"{json.dumps(line)}\n" for line in lines).encode())
        with connection.makefile() as replies:
            welcome = json.loads(replies.readline())
            return welcome if "error" in welcome else json.loads(replies.readline())

    greet.connections = connections
    yield greet
    for connection in connections:
        connection.close()


@eras
def test_each_folder_has_one_process_for_its_sessions(daemon, app, feature, scratch, face, version):
    server = add_resident(daemon)
    (scratch / "link").symlink_to(app)
    folders = app, feature, scratch / "link"
    first, second, third = (ask(daemon.harness("resident", face, version, cwd=f)) for f in folders)
    assert (first["cwd"], second["cwd"]) == (str(app), str(feature))
    assert first["pid"] == third["pid"] != second["pid"]
    shown = {each["project"]: each["pid"] for each in daemon.status(server)["projects"]}
    assert shown == {str(app): first["pid"], str(feature): second["pid"]}


def test_without_a_folder_it_works_in_the_workdir(daemon):
    add_resident(daemon)
    workdir = daemon.status()["setup"]["workdir"]
    answer = ask(daemon.harness("resident", "http"))
    assert answer["cwd"] == workdir
    assert ask(daemon.harness("resident", cwd=workdir))["pid"] == answer["pid"]


def test_the_commands_use_their_own_folder_and_show_each_process(daemon, app, feature):
    add_resident(daemon)
    for folder in app, feature:
        answer = json.loads(daemon.cli("call", "resident", "where", cwd=folder).stdout)
        assert answer["cwd"] == str(folder)
        lines = daemon.cli("status").stdout.splitlines()
        assert any(str(answer["pid"]) in line and line.endswith(str(folder)) for line in lines)


def test_a_server_with_a_key_never_starts_in_the_sessions_folder(daemon, app, diary, face):
    add_resident(daemon, material=KEY, diary=diary)
    answer = ask(daemon.harness("resident", face, cwd=app))
    assert answer["key"] and not answer["declared"]
    assert str(app) not in diary.read_text()


def test_a_server_that_is_given_a_key_leaves_the_sessions_folder(daemon, app):
    server = add_resident(daemon, runAs="server")
    staying, moving = (daemon.harness("resident", cwd=app, **f) for f in ({}, {"follow": True}))
    assert ask(moving)["cwd"] == str(app)
    change(daemon, server, materialNames={"env": ["API_KEY"]})
    data(daemon.rotate(server, **KEY))
    assert refusal_of(staying.call("where")) == "mcp_revision_fenced"
    answer = ask(moving)
    assert answer["key"] and answer["cwd"] != str(app)


@eras
def test_a_projects_server_is_offered_only_there(daemon, app, feature, other, diary, face, version):
    add_resident(daemon, project=str(app), diary=diary)
    for options in {"cwd": other}, {"cwd": app.parent}, {}:
        stranger = daemon.harness("resident", face, version, **options)
        assert stranger.tool_names() == []
        assert refusal_of(stranger.call("where")) == "mcp_unavailable"
    assert diary.read_text() == ""
    (feature / "src").mkdir()
    for folder in app, feature, feature / "src":
        assert ask(daemon.harness("resident", face, version, cwd=folder))["cwd"] == str(folder)


def test_a_projects_server_with_a_key_is_offered_in_its_worktrees(daemon, app, feature, other):
    add_resident(daemon, project=str(feature), material=KEY)
    assert ask(daemon.harness("resident", cwd=app))["cwd"] not in (str(app), str(feature))
    assert daemon.harness("resident", cwd=other).tool_names() == []


def test_a_project_outlasts_a_put_that_omits_it_and_an_export_restores_it(daemon, app):
    server = add_resident(daemon)
    export = data(daemon.api.get("mcp-config"))
    change(daemon, server, settings={"project": str(app)})
    all_others = {k: v for k, v in export["servers"][0]["settings"].items() if k != "project"}
    assert daemon.put_settings(server, **all_others)["project"] == str(app)
    data(daemon.api.put("mcp-config", json=export))
    assert "project" not in daemon.get(server, "settings")


def test_a_check_runs_the_projects_own_file(daemon, app):
    shutil.copy(SERVERS / "resident.py", app / "server.py")
    server = daemon.add("own", command=sys.executable, args=["./server.py"])
    change(daemon, server, settings={"project": str(app)})
    assert daemon.check(server)["status"] == "connected"
    assert ask(daemon.harness("own", cwd=app))["pid"] == daemon.status(server)["pid"]
    assert len(daemon.events("process.started")) == 1


def test_a_session_that_follows_revisions_gains_a_server_moved_to_its_project(daemon, app, other):
    server = add_resident(daemon, project=str(other))
    harness = daemon.harness("resident", cwd=app, follow=True)
    change(daemon, server, settings={"project": str(app)})
    harness.message("notifications/tools/list_changed")
    assert ask(harness)["cwd"] == str(app)


def test_lists_may_differ_by_folder(daemon, app, feature):
    add_resident(daemon)
    (feature / "tools").write_text("extra")
    for _ in range(2):
        assert daemon.harness("resident", cwd=app).tool_names() == ["where", "roots"]
        assert daemon.harness("resident", cwd=feature).tool_names() == ["where", "roots", "extra"]


def test_an_empty_list_of_tools_is_not_remembered_for_a_folder(daemon, app, scratch):
    (plan := scratch / "plan.json").write_text('{"tools": []}')
    daemon.add("finder", command=sys.executable, args=[str(SERVERS / "sleeper.py"), str(scratch)])
    assert daemon.harness("finder", cwd=app).tool_names() == []
    assert daemon.cli("suspend", "finder").returncode == 0
    plan.write_text('{"tools": ["build"]}')
    assert daemon.cli("resume", "finder").returncode == 0
    assert daemon.harness("finder", cwd=app).tool_names() == ["build"]


def test_a_third_worktree_starts_nothing_if_two_have_agreed(daemon, app, feature, scratch, diary):
    add_resident(daemon, diary=diary)
    third = new_worktree(app, scratch / "third")
    for folder in app, feature:
        harness = daemon.harness("resident", cwd=folder)
        assert harness.tool_names() == ["where", "roots"]
    harness = daemon.harness("resident", cwd=third)
    assert harness.tool_names() == ["where", "roots"]
    assert diary.read_text().splitlines() == [str(app), str(feature)]
    assert ask(harness)["cwd"] == str(third)


def test_a_projects_script_counts_as_the_same_program_only_with_the_same_contents(daemon, scratch):
    daemon.add("own", command=sys.executable, args=["./server.py"])
    source = (SERVERS / "resident.py").read_text()
    listed = []
    for number, text in enumerate([source] * 3 + [source.replace('"where"', '"other"')]):
        (folder := scratch / str(number)).mkdir()
        (folder / "server.py").write_text(text)
        listed.append(daemon.harness("own", cwd=folder).tool_names()[0])
    assert listed == ["where", "where", "where", "other"]
    assert len(daemon.events("process.started")) == 3


def test_a_suspension_and_a_fence_end_every_folders_process(daemon, app, feature):
    server = add_resident(daemon)
    harnesses = [daemon.harness("resident", cwd=folder) for folder in (app, feature)]
    pids = [ask(harness)["pid"] for harness in harnesses]
    assert daemon.cli("suspend", "resident").returncode == 0
    assert {refusal_of(each.call("where")) for each in harnesses} == {"mcp_unavailable"}
    assert daemon.cli("resume", "resident").returncode == 0
    pids += [ask(harness)["pid"] for harness in harnesses]
    change(daemon, server, settings={"idleStopSeconds": 900})
    assert {refusal_of(each.call("where")) for each in harnesses} == {"mcp_revision_fenced"}
    assert len(set(pids)) == 4
    eventually(lambda: not any(map(psutil.pid_exists, pids)))


def test_rules_rates_and_pins_bind_every_folders_process(daemon, app, feature):
    server = add_resident(daemon, pinTools=True)
    (feature / "tools").write_text("extra")
    first, second = (daemon.harness("resident", cwd=folder) for folder in (app, feature))
    assert first.tool_names() == second.tool_names() == ["where", "roots"]
    assert refusal_of(second.call("extra")) == "mcp_tool_changed"
    assert daemon.cli("rules", "resident", "add", "where", "--rate", "1/1h").returncode == 0
    assert daemon.cli("rules", "resident", "add", "roots", "--deny").returncode == 0
    assert ask(first)
    assert refusal_of(second.call("where")) == "mcp_rate_limited"
    assert refusal_of(second.call("roots")) == "mcp_tool_denied"
    assert [each["name"] for each in daemon.get(server, "pins")["changes"]] == ["extra"]


def test_a_thousand_folders_are_refused_at_the_limit(daemon, scratch, greet):
    add_resident(daemon)
    for number in range(1000):
        (folder := scratch / str(number)).mkdir()
        answer = greet(cwd=str(folder))
        if number < limits.PROJECTS:
            assert "result" in answer
        else:
            assert refusal_of(answer) == "mcp_limit_exceeded"
            assert str(limits.PROJECTS) in answer["error"]["message"]
            greet.connections.pop().close()
    assert "result" in greet(cwd=str(scratch / "1"))
    greet.connections[0].close()
    eventually(lambda: "result" in greet(cwd=str(scratch / "999")))


@pytest.mark.parametrize("cwd", ["", "relative", "/nul\0", "/" + "x" * 4096, 7])
def test_a_folder_that_is_no_absolute_path_is_refused(daemon, greet, cwd):
    add_resident(daemon)
    assert greet(cwd=cwd)["error"]["code"] == -32600


def test_a_deleted_folder_is_named_in_the_error(daemon, app):
    add_resident(daemon)
    add_resident(daemon, name="fixed", cwd="/")
    script = 'cd "$0" && rm -r "$0" && exec "$@"'
    answers = []
    for name in "resident", "fixed":
        app.mkdir(exist_ok=True)
        command = ["sh", "-c", script, app, *daemon.bridge_command(name)]
        answers.append(
            json.loads(subprocess.check_output(command, input=json.dumps(PING).encode()))
        )
    assert refusal_of(answers[0]) == "mcp_unavailable"
    assert str(app) in answers[0]["error"]["message"]
    assert "result" in answers[1]


def test_a_call_that_fails_after_the_deletion_of_its_folder_says_so(daemon, app):
    add_resident(daemon)
    harness, failing = daemon.harness("resident", cwd=app), {"repository": "missing"}
    assert len(harness.call("git", failing)["result"]["content"]) == 1
    shutil.rmtree(app)
    _, remark = harness.call("git", failing)["result"]["content"]
    assert str(app) in remark["text"]


def test_a_call_that_fails_in_a_folder_that_was_made_again_works_the_next_time(daemon, app):
    add_resident(daemon)
    harness, failing = daemon.harness("resident", cwd=app), {"repository": "missing"}
    pid = ask(harness)["pid"]
    shutil.rmtree(app)
    (app / "new").mkdir(parents=True)
    _, remark = harness.call("git", failing)["result"]["content"]
    assert str(app) in remark["text"]
    answer = ask(harness)
    assert answer["files"] == ["new"] and answer["pid"] != pid
    assert len(harness.call("git", failing)["result"]["content"]) == 1


def test_a_process_that_cannot_start_in_a_deleted_folder_names_it(daemon, app, feature):
    server = add_resident(daemon)
    gone, staying = (daemon.harness("resident", cwd=folder) for folder in (feature, app))
    assert daemon.cli("suspend", "resident").returncode == 0
    shutil.rmtree(feature)
    assert daemon.cli("resume", "resident").returncode == 0
    answer = gone.call("where")
    assert refusal_of(answer) == "mcp_unavailable"
    assert str(feature) in answer["error"]["message"]
    assert ask(staying)["cwd"] == str(app)
    assert daemon.status(server)["state"] == "running"


def test_a_folder_that_is_made_again_gets_a_new_process(daemon, app):
    add_resident(daemon)
    old = daemon.harness("resident", cwd=app)
    pid = ask(old)["pid"]
    shutil.rmtree(app)
    (app / "new").mkdir(parents=True)
    answer = ask(daemon.harness("resident", cwd=app))
    assert answer["files"] == ["new"] and answer["pid"] != pid
    assert ask(old)["pid"] == answer["pid"]


def test_another_folder_under_the_same_path_is_refused(daemon, app, other, greet):
    add_resident(daemon)
    found = other.stat()
    answer = greet(cwd=str(app), inode=[found.st_dev, found.st_ino])
    assert refusal_of(answer) == "mcp_unavailable"
    assert "private /tmp" in answer["error"]["message"]


@pytest.mark.own_daemon
def test_events_give_one_harnesss_calls_over_all_servers(daemon, app, feature):
    add_resident(daemon)
    add_resident(daemon, name="keyed", material=KEY)
    for name in "resident", "keyed":
        ask(daemon.harness(name, cwd=app))
        ask(daemon.harness(name, "http", cwd=feature))
    for options in ("--parent-pid", os.getpid()), ("--project", "."):
        events = json.loads(daemon.cli("events", "--json", *options, cwd=app).stdout)
        seen = [(e["server"], e["caller"]["project"], e["caller"]["parentPid"]) for e in events]
        assert seen == [(name, str(app), os.getpid()) for name in ("resident", "keyed")]


def test_a_runs_commands_and_urls_name_its_folder(daemon, feature):
    add_resident(daemon)
    error(daemon.api.post("runs", json={"cwd": "relative"}), 400, "invalid_request")
    run = data(daemon.api.post("runs", json={"cwd": str(feature)}), 201)
    assert data(daemon.api.put(f"runs/{run['id']}", json={}))["servers"] == run["servers"]
    (server,) = run["servers"]
    call = {**PING, "method": "tools/call", "params": {"name": "where"}}
    output = subprocess.check_output(
        [server["command"], *server["args"]], input=json.dumps(call).encode(), cwd="/"
    )
    assert json.loads(text_of(json.loads(output)))["cwd"] == str(feature)
    harness = daemon.harness("resident", "http", greet=False)
    harness.path = server["url"].removeprefix(daemon.endpoints["mcpUrl"])
    harness.greet()
    assert ask(harness)["cwd"] == str(feature)


def test_a_server_follows_again_once_its_key_is_removed(daemon, app):
    server = add_resident(daemon, material=KEY)
    change(daemon, server, material=None, materialNames=None)
    assert ask(daemon.harness("resident", cwd=app))["cwd"] == str(app)
