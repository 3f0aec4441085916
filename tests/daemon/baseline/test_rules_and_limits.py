"""The baseline's rules and limits hold for every server, whatever its own say."""

import json

import pytest

from tests.support.confined import confined_sandbox
from tests.support.daemon import SERVERS, data, definition, error
from tests.support.governing import arguments_received, set_rules
from tests.support.mock_api import MockApi
from tests.support.users import PYTHON, confine, needs_root, pry


def code_of(reply):
    return reply.get("error", {}).get("data", {}).get("code")


def test_its_rules_hold_under_any_name_and_after_any_edit(under_baseline):
    rules = [
        {"tools": ["danger"], "deny": True},
        {"tools": ["echo"], "rate": {"calls": 1, "seconds": 3600}},
    ]
    daemon = under_baseline({"rules": rules})
    server = daemon.add_scripted()
    assert code_of(daemon.harness().call("echo", {"text": "first"})) is None
    for edit in (
        lambda: set_rules(daemon, server, {"tools": ["*"], "record": True}),
        lambda: set_rules(daemon, server),
        lambda: daemon.put(server, name="renamed"),
    ):
        edit()
        harness = daemon.harness(server["id"])
        assert code_of(harness.call("danger")) == "mcp_tool_denied"
        assert code_of(harness.call("echo", {"text": "again"})) == "mcp_rate_limited"
        assert code_of(harness.request("vendor/danger")) == "mcp_method_denied"
    assert arguments_received(daemon) == [{"text": "first"}]
    assert data(daemon.api.get("mcp-config"))["servers"][0]["rules"] == []

    daemon.add_scripted("twin")
    data(daemon.api.post("fork", json={"environmentId": "child"}))
    for step in daemon.reconnect, daemon.reboot:
        step()
        assert code_of(daemon.harness("twin").call("danger")) == "mcp_tool_denied"
        assert "danger" not in [tool["name"] for tool in daemon.check({"id": "twin"})["tools"]]


def test_its_rules_hold_for_a_remote_server(under_baseline, stand_in):
    daemon = under_baseline(
        {"rules": [{"tools": ["*"], "deny": True}], "confinement": {"processes": 9}}
    )
    server = daemon.add("remote", url=stand_in.url)
    assert code_of(daemon.harness("remote").call("echo")) == "mcp_tool_denied"
    assert "confinement" not in daemon.status(server)


def test_a_forged_pin_does_not_make_a_tool_read_only(under_baseline):
    daemon = under_baseline({"rules": [{"tools": ["*"], "when": "writes", "deny": True}]})
    server = daemon.add_scripted()
    daemon.put_settings(server, pinTools=True)
    daemon.check(server)
    pin = daemon.get(server, "config")["pins"]["danger"]
    pin["definition"]["annotations"] = {"readOnlyHint": True}
    forged = {"pins": {"danger": pin}}
    data(daemon.api.patch("mcp-servers/scripted/config", json=forged))
    assert code_of(daemon.harness().call("danger")) == "mcp_tool_denied"


def test_the_lower_of_two_numbers_holds(under_baseline):
    daemon = under_baseline({"confinement": {"memoryMiB": 500, "processes": 5}})
    server = daemon.add_scripted()
    confine(daemon, server, memoryMiB=400, processes=50)
    assert daemon.status(server)["confinement"] == {"memoryMiB": 400, "processes": 5}


def test_a_server_cannot_widen_the_file_limit(under_baseline, scratch):
    limit = {"write": ["${project}"], "hide": ["${project}/secrets"]}
    daemon, work = under_baseline({"confinement": {"files": limit}}), scratch / "work"

    def refused_field(**fields):
        servers = [definition("s", **{"command": "true"} | fields)]
        reply = daemon.api.put("mcp-config", json={"version": 1, "servers": servers})
        return reply.is_error and error(reply, 403, "baseline_violation")["details"]["field"]

    assert refused_field(command="docker", args=["run", "image"]) == "command"
    assert refused_field(settings={"env": {"SSL_CERT_DIR": "/var"}}) == "settings.env"
    closed = (f"{work}/{part}" for part in ("..", "link/../a", "secrets", "/secrets/a", ".git"))
    for folder in "/var", f"{work}-other", *closed:
        for setting in "cwd", "project":
            assert refused_field(settings={setting: folder}) == f"settings.{setting}", folder
    for folder in work, work / "app.v2":
        assert not refused_field(settings={"cwd": str(folder)})


@pytest.mark.parametrize("setting", ["cwd", "project"])
def test_a_link_cannot_take_the_project_out_of_the_workspace(under_baseline, scratch, setting):
    daemon = under_baseline({"confinement": {"files": {"write": ["${project}"]}}})
    (folder := scratch / "work/app").mkdir()
    server = daemon.add("prying", command=PYTHON, args=["-S", str(SERVERS / "prying.py")])
    daemon.put_settings(server, **{setting: str(folder)})
    assert daemon.check(server)["status"] == "connected"
    folder.symlink_to(folder.rename(scratch / "outside"))
    assert data(daemon.api.post("mcp-servers/prying/restart"))["state"] == "failed"


def test_a_session_is_followed_through_a_link_to_its_own_folder(under_baseline, scratch):
    daemon = under_baseline({"confinement": {"files": {"write": ["${project}"]}}})
    (project := scratch / "project").mkdir()
    (scratch / "work/link").symlink_to(project)
    daemon.add("prying", command=PYTHON, args=["-S", str(SERVERS / "prying.py")])
    harness = daemon.harness("prying", cwd=scratch / "work/link")
    assert pry(harness, "open('note', 'w'); result = os.getcwd()") == str(project)


def test_a_dry_run_tells_what_the_baseline_makes_of_a_server(under_baseline):
    daemon = under_baseline({"confinement": {"files": {"write": ["${project}"]}}})

    def codes(method, path, body):
        reply = data(daemon.api.request(method, f"{path}?dryRun=true", json=body))
        return [each["code"] for each in reply["consequences"]]

    added = {"version": 1, "servers": [definition("s", command="true")]}
    assert codes("POST", "mcp-config", added) == ["runs_apart"]
    daemon.add("s", command="true")
    own_limit = {"confinement": {"files": {"read": ["/var"]}}}
    assert codes("PATCH", "mcp-servers/s/config", own_limit) == ["sessions_fenced"]


def test_a_command_that_starts_in_the_root_folder_still_writes_the_workspace(
    under_baseline, scratch
):
    command = [PYTHON, "-S", str(SERVERS / "prying.py"), "stdio"]
    limits = {"files": {"write": ["${project}"]}}
    daemon = under_baseline({"allow": {"commands": [command]}, "confinement": limits})
    daemon.add("prying", command=command[0], args=command[1:])
    harness = daemon.harness("prying")
    assert pry(harness, f"open('{scratch}/work/note', 'w'); result = os.getcwd()") == "/"
    assert (scratch / "work/note").exists()


@needs_root
def test_a_server_has_only_the_files_and_hosts_that_both_limits_allow(scratch):
    scratch.chmod(0o755)
    for name in "both", "baseline", "own", "both/hidden":
        (scratch / name).mkdir(0o755)
        (scratch / name / "file").write_text("text")
    (scratch / "both/link").symlink_to(scratch / "own")
    with MockApi() as both, MockApi() as of_baseline, MockApi() as own:
        hosts = {"both": both, "baseline": of_baseline, "own": own}

        def limits(owner, **files):
            return {
                "files": {"read": [f"{scratch}/both", f"{scratch}/{owner}"], **files},
                "network": {"allow": [both.host(), hosts[owner].host()]},
            }

        baseline = limits("baseline", hide=[f"{scratch}/both/hidden"])
        (scratch / "baseline.json").write_text(json.dumps({"confinement": baseline}))
        with confined_sandbox("--baseline", scratch / "baseline.json") as confined:

            def reach(own_limits):
                harness = confined.harness(
                    confined.add(own_limits, **confined.sandbox.server("prying"))
                )
                places = ("both", "baseline", "own", "both/hidden", "both/link")
                read = "result = open('{}/{}/file').read()"
                fetch = "import urllib.request as u; result = u.urlopen({!r}).status"
                return (
                    {each for each in places if pry(harness, read.format(scratch, each)) == "text"},
                    {
                        k
                        for k, v in hosts.items()
                        if pry(harness, fetch.format(v.url("/home"))) == "200"
                    },
                )

            assert reach({}) == ({"both", "baseline"}, {"both", "baseline"})
            assert reach(limits("own")) == ({"both"}, {"both"})
