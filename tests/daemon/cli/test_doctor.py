"""`paddock doctor` among real users. It runs in the daemon's view, where their accounts exist."""

import json
import os
import shlex
import subprocess
import tempfile

import pytest

from tests.support.daemon import ALL_TOOLS, BIN
from tests.support.seccomp import without
from tests.support.users import AGENT, DAEMON, confine, needs_root, open_sandbox

KEY = "sk-live-9fQ2xL7pVb31mZ0cT8"


@pytest.fixture
def sandbox():
    with open_sandbox() as sandbox:
        yield sandbox


@pytest.fixture
def off_root():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        os.chown(folder, DAEMON.uid, DAEMON.uid)
        yield folder


def run(daemon, *command, **env):
    own = {"PATH": f"{BIN}:{os.defpath}", "PADDOCK_RUNTIME_DIR": str(daemon.runtime_dir)}
    return subprocess.run(
        ["nsenter", "--mount", f"--target={daemon.process.pid}", *command],
        env={"HOME": str(daemon.home), **own, **env},
        input="blue\n",
        capture_output=True,
        text=True,
    )


def findings(daemon):
    done = run(daemon, "paddock", "doctor", "--json")
    assert KEY not in done.stdout
    found = json.loads(done.stdout)["findings"]
    assert done.returncode == any(each["severity"] == "error" for each in found)
    return {
        (each["code"], each.get("server")): each for each in found if each["severity"] != "warning"
    }


@needs_root
def test_each_mistake_is_found_and_its_command_mends_it(sandbox, off_root):
    with sandbox.daemon("--state-dir", off_root, "--operator-group", DAEMON.uid) as daemon:
        daemon.add("sound", **sandbox.server("scripted", key=KEY))
        assert findings(daemon) == {}
        assert run(daemon, "paddock", "doctor", "--strict").returncode == 1

        material = {"env": {"API_KEY": KEY}}
        sandbox.as_agent("touch server.py")
        script = str(sandbox.workspace / "server.py")
        daemon.add("edited", command="python3", args=[script], material=material)
        headers = {"authentication": "headers", "material": {"headers": {"X-Team": "blue"}}}
        inline = daemon.add("inline", url=f"http://127.0.0.1:9/mcp?api_key={KEY}", **headers)
        daemon.add("listed", command="true", args=["--token=${secret:API_KEY}"])
        settings = {"maskResults": False, "runAs": "server", "cwd": str(sandbox.workspace)}
        daemon.put_settings(daemon.add("lax", command="true", material=material), **settings)
        daemon.put_settings(daemon.add("plain", command="true"), env={"API_KEY": KEY})
        bypass = {"mcpServers": {"own": {"command": "server"}}}
        (sandbox.agent_home / ".claude.json").write_text(json.dumps(bypass))

        found = findings(daemon)
        beyond_paddock = {
            ("writable_command", "edited"),
            ("secret_in_ps", "listed"),
            ("harness_bypass", None),
        }
        assert found.keys() == beyond_paddock | {
            ("secret_in_definition", "inline"),
            ("missing_credentials", "listed"),
            ("masking_off", "lax"),
            ("shared_user", "lax"),
            ("writable_directory", "lax"),
            ("secret_in_plain_variable", "plain"),
        }
        assert script in found["writable_command", "edited"]["mend"]
        for key in found.keys() - beyond_paddock:
            mended = run(daemon, *shlex.split(found[key]["mend"]), API_KEY=KEY)
            assert mended.returncode == 0, mended.stderr
        assert findings(daemon).keys() == beyond_paddock
        assert daemon.get(inline, "credentials")["stored"] == ["API_KEY", "X-Team"]


@needs_root
def test_a_stand_in_is_no_leak_and_a_tight_set_up_has_no_finding(sandbox, off_root):
    with sandbox.daemon("--state-dir", off_root, "--operator-group", DAEMON.uid) as daemon:
        fields = sandbox.server("scripted", "--token=${secret:API_KEY}", key=KEY)
        server = daemon.add("listed", **fields)
        daemon.put_settings(server, maskResults=False)
        assert findings(daemon).keys() == {("secret_in_ps", "listed"), ("masking_off", "listed")}
        hosts = ["api.example.test"]
        confine(daemon, server, files={}, network={"allow": hosts}, broker={"API_KEY": hosts})
        strict = run(daemon, "paddock", "doctor", "--strict", "--ignore=confinement_gap")
        assert (strict.returncode, strict.stdout.splitlines()[-1]) == (0, "No findings.")


@needs_root
def test_an_agent_among_the_operators_is_found(sandbox):
    with sandbox.daemon() as daemon:
        mend = findings(daemon)["agent_has_control", None]["mend"]
    assert mend == f"sudo gpasswd --delete {AGENT.name} paddock-operator"


@needs_root
def test_an_operator_group_without_a_name_is_given_by_number(sandbox):
    with sandbox.daemon() as daemon:
        os.chown(daemon.runtime_dir / "control.token", -1, 54321)
        (daemon.runtime_dir / "control.token").chmod(0o644)
        assert "54321" in findings(daemon)["agent_has_control", None]["mend"]


def test_one_user_for_all_is_found(paddock, scratch):
    report = paddock("doctor", "--agent-home", scratch, status=1).stdout
    assert "each can read every credential" in report
    assert "paddock serve --server-user" in report


def test_a_stored_rule_that_cannot_be_enforced_is_found_and_removed(start_daemon, scratch):
    lax = {"$schema": "http://json-schema.org/draft-04/schema#", "const": {}}
    rules = [{"tools": ["a"], "deny": True}, {"tools": ["b"], "arguments": lax}]
    definition = {"name": "old", "transport": "stdio", "command": "true", "enabled": True}
    server = definition | {"authentication": "none", "toolPolicy": ALL_TOOLS, "rules": rules}
    mirror = scratch / "mirror.json"
    mirror.write_text(json.dumps({"version": 1, "servers": [server]}))
    daemon = start_daemon("--mirror", mirror)

    def mends():
        done = daemon.cli("doctor", "--json", "--agent-home", scratch)
        assert done.stderr == ""
        report = json.loads(done.stdout)
        return [each["mend"] for each in report["findings"] if each["code"] == "unenforceable_rule"]

    (mend,) = mends()
    assert daemon.cli("rules", "old").returncode == 0
    assert daemon.cli(*shlex.split(mend, comments=True)[1:]).returncode == 0
    assert mends() == []
    assert json.loads(daemon.cli("rules", "old", "--json").stdout)["rules"] == rules[:1]


def gate(daemon, scratch, *options):
    """The exit status and the findings about servers, where one user for all is accepted."""
    accepted = ["one_user", "state_in_root_filesystem"]
    ignored = [f"--ignore={code}" for code in accepted]
    done = daemon.cli("doctor", "--json", "--agent-home", scratch, *ignored, *options)
    found = json.loads(done.stdout)["findings"]
    assert not {each["code"] for each in found} & set(accepted)
    errors = {(each["code"], each["server"]) for each in found if each["severity"] == "error"}
    return done.returncode, errors


def test_missing_credentials_do_not_fail_a_build(daemon, scratch):
    daemon.add("keyed", url="http://127.0.0.1:9/$%7Bsecret:KEY%7D/mcp")
    daemon.add("logged-out", url="http://127.0.0.1:9/mcp", authentication="oauth")
    assert gate(daemon, scratch, "--check", "--strict") == (0, set())
    assert daemon.cli("doctor", "--agent-home", scratch).stdout.count("missing_credentials") == 2


def test_check_tries_each_enabled_server(daemon, scratch):
    daemon.add_scripted()
    daemon.add("broken", command="false")
    daemon.add("off", command="false", enabled=False)
    assert gate(daemon, scratch) == (0, set())
    assert daemon.received() == []
    assert gate(daemon, scratch, "--check") == (1, {("check_failed", "broken")})
    assert daemon.received(method="tools/list")
    assert gate(daemon, scratch, "--check", "--ignore=check_failed:scripted")[0] == 1
    assert gate(daemon, scratch, "--check", "--ignore=check_failed:broken") == (0, set())


def test_a_misspelled_code_is_refused(paddock):
    assert "one_user" in paddock("doctor", "--ignore", "one_usr", status=2).stderr


def test_without_landlock_it_says_why_a_server_has_no_file_limit(start_daemon, scratch):
    daemon = start_daemon(launcher=without("landlock"))
    daemon.add_scripted()
    report = json.loads(daemon.cli("doctor", "--json", "--agent-home", scratch).stdout)
    (finding,) = (each for each in report["findings"] if each["code"] == "no_file_limit")
    assert daemon.status()["cannotEnforce"]["files"] in finding["problem"]


def test_without_namespaces_the_advice_lets_a_brokered_server_start(start_daemon, scratch):
    daemon = start_daemon(launcher=without("namespaces"))
    server = daemon.add_scripted(material={"env": {"API_KEY": KEY}})
    hosts = ["api.example.test"]
    confine(daemon, server, network={"allow": hosts}, broker={"API_KEY": hosts})
    report = json.loads(daemon.cli("doctor", "--json", "--agent-home", scratch).stdout)
    (mend,) = (each["mend"] for each in report["findings"] if each["code"] == "cannot_enforce")
    assert daemon.cli(*shlex.split(mend, comments=True)[1:], "--yes").returncode == 0
    assert daemon.check(server)["status"] == "connected"


def test_secure_is_not_advised_for_a_network_that_it_leaves_open(daemon, scratch):
    server = daemon.add("reader", command="true", args=["https://api.example.com"])

    def mend():
        report = json.loads(daemon.cli("doctor", "--json", "--agent-home", scratch).stdout)
        return next(f["mend"] for f in report["findings"] if f["code"] == "no_network_limit")

    assert mend() == "paddock secure reader"
    tool = {"name": "read", "inputSchema": {"required": ["url"]}}
    pins = {"read": {"digest": "sha256:" + "0" * 64, "definition": tool}}
    patch = {"settings": {"pinTools": True}, "pins": pins}
    daemon.api.patch(f"mcp-servers/{server['id']}/config", json=patch).raise_for_status()
    assert mend().startswith("paddock confine reader ")
