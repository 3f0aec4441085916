"""`paddock secure` against a real daemon, and how the other commands show its result."""

import contextlib
import json
import os
import shlex
import shutil
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from paddock_agent.cli.support import tightening
from paddock_agent.cli.support.invocation import Invocation
from paddock_agent.cli.support.tightening import Tightening
from paddock_agent.client import Client, PaddockError
from tests.support.daemon import SERVERS, data
from tests.support.harness import refusal_of
from tests.support.users import PYTHON, pry
from tests.support.waiting import eventually

API = {"API_URL": "http://127.0.0.1:9/v1"}


def secure(paddock, *args, status=0):
    """Each server's report, with the state of each part."""
    servers = json.loads(paddock("secure", "--json", *args, status=status).stdout)["servers"]
    return {
        server["name"]: server | {step["part"]: step["state"] for step in server["steps"]}
        for server in servers
    }


@pytest.fixture
def add(daemon, scratch):
    """Adds a server that runs `code` before it serves, and has `env` as its plain variables."""

    def add(name, code="", env=API, **fields):
        script = scratch / f"{name}.py"
        serve = (SERVERS / "scripted.py").read_text()
        script.write_text(f"import os, sys\n{code}\nexec({serve!r})\n")
        server = daemon.add(name, command=PYTHON, args=["-S", str(script)], **fields)
        daemon.put_settings(server, env=env)
        return server

    return add


def test_it_shows_first_and_changes_nothing_without_consent(paddock, daemon, add):
    add("api")
    before = data(daemon.api.get("mcp-config"))
    proposed = secure(paddock, "--dry-run")["api"]
    assert [proposed[part] for part in ("files", "network", "pins")] == ["proposed"] * 3
    assert "127.0.0.1:9" in paddock("secure", status=1).stdout
    assert data(daemon.api.get("mcp-config")) == before
    assert daemon.status()["servers"][0]["state"] == "idle"


def test_an_overview_has_each_whole_configuration_but_cannot_be_written_back(daemon, add):
    kept, renamed = add("kept"), add("renamed")
    cli = Invocation(str(daemon.runtime_dir), as_json=False)
    status = cli.client.get_status()
    cli.client.patch_config(renamed["id"], {"name": "other"})
    add("renamed", env={"IS_NEW": "1"})
    known = cli.overview(status)
    assert known.keys() == {kept["id"], renamed["id"]}
    for server_id, (server, config, _) in known.items():
        assert server == cli.server(server_id)
        assert replace(config, etag="") == replace(cli.config(server_id), etag="")
    with pytest.raises(PaddockError) as refused:
        cli.client.patch_config(kept["id"], {"enabled": False, "etag": known[kept["id"]][1].etag})
    assert refused.value.code == "mcp_revision_conflict"


def test_it_tightens_in_one_revision_and_a_second_run_changes_nothing(paddock, daemon, add):
    server, other = add("api"), add("other")
    revision = daemon.get(server)["revision"]
    assert secure(paddock, "api", "--yes").keys() == {"api"}
    config = daemon.get(server, "config")
    assert config["revision"] == revision + 1
    assert config["confinement"]["network"] == {"allow": ["127.0.0.1:9"]}
    assert config["confinement"]["files"]["write"] == ["${project}"]
    assert config["pins"]
    assert daemon.get(other, "config")["confinement"] == {}
    assert secure(paddock, "api", "--yes")["api"]["steps"] == []
    assert daemon.get(server, "config") == config


def test_only_the_measure_that_breaks_a_server_is_undone(paddock, daemon, add, scratch):
    (unnamed := scratch / "settings").touch()
    server = add("api", f"try: open({str(unnamed)!r})\nexcept OSError: sys.exit(1)")
    report = secure(paddock, "--yes")["api"]
    assert (report["files"], report["network"], report["pins"]) == ("undone", "applied", "applied")
    assert daemon.get(server, "config")["confinement"].keys() == {"network"}
    assert daemon.check(server)["status"] == "connected"


def test_a_limit_that_costs_a_server_a_tool_is_undone(paddock, add, scratch):
    (plugins := scratch / "tools.json").write_text('[{"name": "extra", "inputSchema": {}}]')
    path = repr(str(plugins))
    code = f"try: open({path}); sys.argv += ['--tools-file', {path}]\nexcept OSError: pass"
    add("api", code)
    assert secure(paddock, "--yes")["api"]["files"] == "undone"


def test_tools_that_differ_at_each_start_are_not_pinned(paddock, daemon, add, scratch):
    (scratch / "data").mkdir()
    code = (
        "import json; path = os.environ['DATA'] + '/tools'; sys.argv += ['--tools-file', path]\n"
        "tool = {'name': 'a', 'description': os.urandom(4).hex(), 'inputSchema': {}}\n"
        "with open(path, 'w') as file: json.dump([tool], file)"
    )
    server = add("api", code, {"DATA": str(scratch / "data")})
    report = secure(paddock, "--yes")["api"]
    assert (report["files"], report["network"], report["pins"]) == ("applied", "open", "undone")
    assert [tool["name"] for tool in daemon.check(server)["tools"]] == ["a"]


def test_hosts_from_urls_are_undone_if_the_server_asks_for_another(paddock, add):
    # It asks only in a network of its own, so that no lookup leaves the machine.
    code = (
        "import contextlib, urllib.request\n"
        f"if os.readlink('/proc/self/ns/net') != {os.readlink('/proc/self/ns/net')!r}:\n"
        "    with contextlib.suppress(OSError): urllib.request.urlopen('http://b.example.test')"
    )
    add("api", code)
    assert secure(paddock, "--yes")["api"]["network"] == "undone"


def test_a_server_that_cannot_be_checked_is_left_alone(paddock, daemon, add):
    add("broken", "sys.exit(1)")
    add("off", enabled=False)
    daemon.add("keyless", command="true", args=["${secret:KEY}"])
    before = data(daemon.api.get("mcp-config"))
    reports = secure(paddock, "--yes", status=1)
    assert reports["broken"]["failed"] and reports["off"]["skipped"]
    assert reports["keyless"]["skipped"]
    assert data(daemon.api.get("mcp-config")) == before
    assert secure(paddock, "off", "--yes")["off"]["files"] == "applied"


def test_an_interrupted_check_leaves_no_unchecked_limit(paddock, daemon, add, monkeypatch):
    add("api")
    before = data(daemon.api.get("mcp-config"))

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Tightening, "_compare", interrupt)
    paddock("secure", "--yes", status=130)
    assert data(daemon.api.get("mcp-config")) == before


def test_an_undo_never_removes_what_someone_else_has_set(paddock, daemon, add, monkeypatch):
    server, theirs = add("api"), {"network": {"allow": []}}

    def tighten_and_interrupt(*_):
        data(daemon.api.patch(f"mcp-servers/{server['id']}/config", json={"confinement": theirs}))
        raise KeyboardInterrupt

    monkeypatch.setattr(Tightening, "_compare", tighten_and_interrupt)
    paddock("secure", "--yes", status=1)
    assert daemon.get(server, "config")["confinement"]["network"] == theirs["network"]


def test_during_a_run_it_starts_and_changes_nothing(paddock, daemon, add):
    add("api")
    with Client(runtime_dir=daemon.runtime_dir) as client, client.hold_run():
        refusal = json.loads(paddock("secure", "--yes", "--json", status=1).stderr)
    assert refusal["error"]["code"] == "environment_busy"
    assert daemon.status()["servers"][0]["state"] == "idle"


def test_an_undo_waits_for_a_run_that_began_during_the_check(paddock, daemon, add, monkeypatch):
    add("api")
    before = data(daemon.api.get("mcp-config"))
    with Client(runtime_dir=daemon.runtime_dir) as client, contextlib.ExitStack() as run:

        def begin_a_run_and_interrupt(*_):
            run.enter_context(client.hold_run())
            raise KeyboardInterrupt

        monkeypatch.setattr(Tightening, "_compare", begin_a_run_and_interrupt)
        monkeypatch.setattr(tightening, "time", SimpleNamespace(sleep=lambda _: run.close()))
        paddock("secure", "--yes", status=130)
    assert data(daemon.api.get("mcp-config")) == before


def test_a_server_whose_tool_takes_any_url_keeps_its_network(paddock, add):
    tools = json.dumps([{"name": "read_page", "inputSchema": {"required": ["url"]}}])
    code = (
        "import tempfile; path = tempfile.mktemp(); sys.argv += ['--tools-file', path]\n"
        f"with open(path, 'w') as file: file.write({tools!r})"
    )
    add("search", code)
    report = secure(paddock, "--yes")["search"]
    assert (report["files"], report["network"]) == ("applied", "open")


def test_a_server_keeps_the_login_that_it_had_in_its_users_home(start_daemon, scratch):
    login = scratch / "home/.config/calendar-mcp/token"
    login.parent.mkdir(parents=True)
    login.write_text("granted")
    (scratch / "home/.bashrc").touch()
    script = shutil.copy(SERVERS / "prying.py", scratch / "calendar_mcp.py")
    daemon = start_daemon(env={"HOME": str(scratch / "home")})
    daemon.add("agenda", command=PYTHON, args=["-S", str(script)])
    (report,) = json.loads(daemon.cli("secure", "--yes", "--json").stdout)["servers"]
    assert {step["part"]: step["state"] for step in report["steps"]}["files"] == "applied"
    harness = daemon.harness("agenda")
    read = "result = open(os.path.expanduser({!r})).read()".format
    assert "granted" in pry(harness, read("~/.config/calendar-mcp/token"))
    assert "Error" in pry(harness, read(str(scratch / "home/.bashrc")))


def test_import_leaves_a_package_its_own_folder_and_no_other(paddock, daemon, scratch, monkeypatch):
    for name in (".gmail-mcp", ".ssh"):
        (scratch / "home" / name).mkdir(parents=True)
    monkeypatch.setenv("HOME", str(scratch / "home"))
    entries = {name: {"command": "npx", "args": [f"{name}-mcp"]} for name in ("gmail", "ssh")}
    (scratch / "home/.claude.json").write_text(json.dumps({"mcpServers": entries}))
    paddock("import", "claude")
    limits = {name: json.loads(paddock("confine", name, "--json").stdout) for name in entries}
    assert limits["gmail"]["files"]["write"] == ["${project}", str(scratch / "home/.gmail-mcp")]
    assert limits["ssh"]["files"]["write"] == ["${project}"]


def test_ask_destructive_adds_its_rule_once_and_keeps_the_others(paddock, daemon, add):
    server = add("api")
    paddock("rules", "api", "add", "fail", "--deny")
    for _ in range(2):
        paddock("secure", "--yes", "--ask-destructive")
    asking = {"tools": ["*"], "when": "destructive", "ask": True, "askSeconds": 600}
    assert daemon.get(server, "config")["rules"] == [{"tools": ["fail"], "deny": True}, asking]
    harness = daemon.harness("api")
    call = harness.send_call("echo")
    (held,) = eventually(lambda: json.loads(paddock("approvals", "--json").stdout))
    paddock("reject", held["id"])
    assert refusal_of(harness.response(call))


def test_list_status_and_doctor_show_the_difference(paddock, add, scratch):
    add("tight")
    add("loose", material={"env": {"API_KEY": "sk-live-9fQ2xL7pVb31mZ0cT8"}})
    paddock("secure", "tight", "--yes")
    rows = {line.split()[0]: line.split() for line in paddock("list").stdout.splitlines()}
    assert "confined" in rows["tight"] and "none" in rows["loose"]
    lines = [line.split() for line in paddock("status").stdout.splitlines()]
    assert ["tight", "-", "files,", "network", "-"] in lines
    assert ["loose", "-", "no", "no"] in lines
    report = json.loads(paddock("doctor", "--json", "--agent-home", scratch, status=1).stdout)
    found = {(f["server"], f["code"], f["severity"]) for f in report["findings"] if "server" in f}
    codes = ("no_file_limit", "no_network_limit", "not_brokered")
    assert found == {("loose", code, "warning") for code in codes}


@pytest.mark.parametrize("code", ["no_file_limit", "no_network_limit", "not_brokered"])
def test_a_server_still_starts_after_the_advised_command(paddock, daemon, add, scratch, code):
    secrets = {"API_KEY": "sk-live-9fQ2xL7pVb31mZ0cT8", "CONFIG_PATH": str(scratch)}
    server = add("api", env={}, material={"env": secrets})
    report = json.loads(paddock("doctor", "--json", "--agent-home", scratch, status=1).stdout)
    (mend,) = (finding["mend"] for finding in report["findings"] if finding["code"] == code)
    filled = mend.replace("HOST", "api.example.test").replace("PATH", str(scratch))
    paddock(*shlex.split(filled, comments=True)[1:])
    assert daemon.get(server, "config")["confinement"]
    assert daemon.check(server)["status"] == "connected"


@pytest.mark.parametrize(
    "value", ["postgres://me:hunter2hunter2@db/a", "-----BEGIN PRIVATE KEY-----"]
)
def test_nobody_is_told_to_broker_a_value_that_the_daemon_would_refuse(paddock, add, value):
    add("api", material={"env": {"APP_SECRET": value}})
    (step,) = (s for s in secure(paddock, "--dry-run")["api"]["steps"] if s["part"] == "broker")
    assert (step["state"], step.get("mend")) == ("open", None)
