import json
import shutil
import sys

import pytest

from paddock_protocol.credentials import is_plain
from tests.support.daemon import SERVERS, data
from tests.support.harness_files import write
from tests.support.resident import ask

RESIDENT = {"command": sys.executable, "args": [str(SERVERS / "resident.py")]}
URL = "http://127.0.0.1:9/mcp"


@pytest.fixture
def paddock(daemon, scratch, app):
    (home := scratch / "home").mkdir()

    def run(*args, cwd=app, status=0):
        ran = daemon.cli(*args, cwd=cwd, env={"HOME": str(home), "PWD": str(cwd), "TOKEN": "t0k3n"})
        assert ran.returncode == status, ran.stdout + ran.stderr
        return ran.stdout + ran.stderr

    return run


def config(daemon, name):
    return data(daemon.api.get(f"mcp-servers/{name}/config"))


def test_a_projects_entry_runs_that_projects_file_alone(daemon, paddock, app, feature, other):
    for folder in app, feature, other:
        shutil.copy(SERVERS / "resident.py", folder / "server.py")
    entry = {"command": sys.executable, "args": ["./server.py", "${PWD}/data"], "cwd": "."}
    write(app / ".mcp.json", {"mcpServers": {"own": entry}})
    paddock("import", ".mcp.json")
    imported = config(daemon, "own")
    assert imported["args"] == ["./server.py", "./data"]
    assert imported["settings"]["project"] == str(app) and "cwd" not in imported["settings"]
    assert ask(daemon.harness("own", cwd=feature))["cwd"] == str(feature)
    assert daemon.harness("own", cwd=other).tool_names() == []
    for folder, status in (feature, 0), (other, 1):
        shutil.copy(app / ".mcp.json", folder)
        paddock("import", ".mcp.json", cwd=folder, status=status)


def test_only_the_entries_of_one_project_get_a_project(daemon, paddock, scratch, app):
    relative = {**RESIDENT, "args": [*RESIDENT["args"], "."]}
    local = {"mcpServers": {"local": relative, "both": relative}}
    user = {"user": relative, "both": RESIDENT, "fixed": {**RESIDENT, "cwd": str(app)}}
    write(scratch / "home/.claude.json", {"mcpServers": user, "projects": {str(app): local}})
    write(scratch / "any.json", {"mcpServers": {"loose": RESIDENT, "tied": relative}})
    paddock("import", "claude")
    paddock("import", scratch / "any.json")
    placed = {
        server["name"]: [key for key in ("cwd", "project") if server["settings"].get(key)]
        for server in data(daemon.api.get("mcp-config"))["servers"]
    }
    assert placed == {
        "user": [],
        "loose": [],
        "local": ["project"],
        "tied": ["project"],
        "both": ["cwd"],
        "fixed": ["cwd"],
    }


def test_another_projects_entry_of_the_same_name_is_not_retired(paddock, scratch, app, other):
    projects = {str(folder): {"mcpServers": {"db": RESIDENT}} for folder in (app, other)}
    write(file := scratch / "home/.claude.json", {"projects": projects})
    paddock("import", "claude")
    paddock("harness", "claude", "--replace", status=1)
    left = json.loads(file.read_text())["projects"]
    assert [list(left[str(folder)]["mcpServers"]) for folder in (app, other)] == [[], ["db"]]


@pytest.mark.parametrize(
    "value",
    [
        *("100", "2.5", "30s", "512MiB", "1.2.3", "1280x720"),
        *("prod", "gemini-cli", "us-east-1", "gpt-4o", "en_US"),
        *("--headless", "--no-warnings --max-old-space-size=4096"),
    ],
)
def test_a_number_a_flag_or_a_word_is_plain_unless_its_name_says_otherwise(value):
    assert is_plain("AGENT", value)
    assert not any(is_plain(name, value) for name in ("DB_PASSWORD", "API_KEY", "PIN"))
    assert not is_plain("OPTIONS", f"--pin={value}")


def test_harmless_variables_leave_a_server_in_its_project(daemon, paddock, app):
    harmless = {"MAX_RESULTS": "100", "AGENT": "gemini-cli", "STAGE": "prod"}
    entries = {
        "plain": {**RESIDENT, "env": harmless},
        "keyed": {**RESIDENT, "env": {"API_KEY": "k"}},
    }
    write(app / ".mcp.json", {"mcpServers": entries})
    notes = json.loads(paddock("import", ".mcp.json", "--json"))["notes"]
    assert config(daemon, "plain")["settings"]["env"] == harmless
    assert ask(daemon.harness("plain", cwd=app))["cwd"] == str(app)
    assert ["keyed" in note for note in notes] == [True]
    added = paddock("add", "other", "--env", "TOKEN", "--dry-run", "--json", "--", "true")
    assert [each["code"] for each in json.loads(added)["consequences"]] == ["runs_apart"]


def test_harness_keeps_follow_until_it_is_told_otherwise(daemon, paddock, scratch):
    def following(*flags):
        paddock("harness", "claude", *flags)
        entries = json.loads((scratch / "home/.claude.json").read_text())["mcpServers"]
        return [name for name, entry in entries.items() if "--follow" in entry["args"]]

    daemon.add("first", command="true")
    assert following() == []
    assert following("--follow", "--set", "runtime") == ["first"]
    daemon.add("second", command="true")
    assert following() == ["first", "second"]
    assert "updated" not in paddock("harness", "claude")
    assert following("--no-follow") == []


@pytest.mark.parametrize(
    ("words", "env", "expected", "headers"),
    [
        (f"npx -y mcp-remote@latest {URL} 9696 --allow-http", {}, ("http", "oauth"), []),
        (f"/usr/bin/npx -p mcp-remote@0.1 mcp-remote {URL}", {}, ("http", "oauth"), []),
        (
            f"mcp-remote {URL} --transport sse-only --header X-Key:k",
            {},
            ("sse", "oauth"),
            ["X-Key"],
        ),
        (
            f"npx mcp-remote {URL} --header Authorization:${{AUTH}}",
            {"AUTH": "Bearer ${TOKEN}"},
            ("http", "headers"),
            ["Authorization"],
        ),
        (f"npx mcp-remote {URL} --ignore-tool drop*", {}, ("stdio", "none"), []),
        (f"npx mcp-remote {URL}", {"NODE_EXTRA_CA_CERTS": "/ca.pem"}, ("stdio", "none"), []),
        (f"npx other-server mcp-remote {URL}", {}, ("stdio", "none"), []),
    ],
)
def test_mcp_remote_becomes_a_remote_server(
    daemon, paddock, scratch, words, env, expected, headers
):
    command, *args = words.split()
    entry = {"type": "stdio", "command": command, "args": args, "env": env}
    write(file := scratch / "home/.claude.json", {"mcpServers": {"far": entry}})
    paddock("import", "claude")
    imported = config(daemon, "far")
    assert (imported["transport"], imported["authentication"]) == expected
    assert imported.get("url") == (None if expected[0] == "stdio" else URL)
    assert imported["materialNames"].get("headers", []) == headers
    paddock("import", "claude")
    paddock("harness", "claude", "--replace")
    assert "mcp-remote" not in file.read_text()


def test_the_headers_of_mcp_remote_reach_the_server(daemon, paddock, app, stand_in):
    args = ["mcp-remote", stand_in.url, "--header", "Authorization: Bearer ${KEY}"]
    entry = {"command": "npx", "args": args, "env": {"KEY": "${TOKEN}"}}
    write(app / ".mcp.json", {"mcpServers": {"far": entry}})
    paddock("import", ".mcp.json")
    assert daemon.harness("far", cwd=app).tool_names()
    assert {each.headers["authorization"] for each in stand_in.exchanges} == {"Bearer t0k3n"}
    assert not daemon.events("process.started")
