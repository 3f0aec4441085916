import codecs
import json
import os
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddock_agent.cli.support.changing import change_server
from paddock_agent.cli.support.invocation import Invocation
from paddock_agent.frontend.draft import policy_patch
from paddock_protocol.policy import allows
from paddock_protocol.servers import ToolPolicy
from paddock_protocol.settings import SETTINGS
from tests.support.daemon import ALL_TOOLS, SERVERS, allow, data, deny
from tests.support.terminal import Terminal

SCRIPTED = ["--", sys.executable, "-S", SERVERS / "scripted.py"]
URL = "http://127.0.0.1:9/mcp"
SECRET = "s3cret-välue with spaces"
PEM = "-----BEGIN KEY-----\nhunter2hunter2\n-----END KEY-----"
KEY_JSON = json.dumps({"private_key": PEM, "owner": {"id": 1}}, indent=2)


def only_server(daemon):
    [server] = data(daemon.api.get("mcp-servers"))
    return server


def codes(preview):
    return [each["code"] for each in preview["consequences"]]


def variables_of(paddock, name):
    return json.loads(paddock("call", name, "whoami").stdout)["env"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--", "npx", "-y", "--json", ""], {"command": "npx", "args": ["-y", "--json", ""]}),
        (["--disabled", "--deny", "a", "--", "x"], {"enabled": False, "toolPolicy": deny("a")}),
        ([URL, "--allow", "a"], {"transport": "http", "url": URL, "toolPolicy": allow("a")}),
        (["http://127.0.0.1:9/sse?a=b"], {"transport": "sse"}),
        (["http://127.0.0.1:9/sse", "--transport", "http"], {"transport": "http"}),
        ([URL, "--bearer", "env:KEY"], {"authentication": "headers", "credentialConfigured": True}),
        ([URL, "--scope", "a b"], {"authentication": "oauth", "oauth": {"scopes": ["a", "b"]}}),
        ([URL, "--client-id", "me", "--client-secret", "env:KEY"], {"credentialConfigured": True}),
    ],
)
def test_add(daemon, paddock, words, expected):
    printed = json.loads(paddock("add", "x", "--json", *words, env={"KEY": "key"}).stdout)
    assert printed == only_server(daemon)
    assert expected.items() <= printed.items()


def test_a_relative_command_is_found_from_where_it_was_added(daemon, paddock, scratch, monkeypatch):
    monkeypatch.chdir(scratch)
    paddock("add", "x", "--", "./bin/server")
    assert only_server(daemon)["command"] == f"{scratch}/bin/server"


def test_an_edit_of_the_arguments_keeps_a_command_that_is_relative_to_its_folder(daemon, paddock):
    paddock("add", "x", "--cwd", "/opt/x", "--", "./server")
    paddock("edit", "x", "--", "./server", "--verbose")
    assert only_server(daemon)["command"] == "./server"
    paddock("edit", "x", "--cwd=", "--", "./server")
    assert only_server(daemon)["command"] == os.path.abspath("server")


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["x"], 2, "Give a URL"),
        (["x", "npx", "-y", "server"], 2, "Put -- before a command"),
        (["x", "127.0.0.1:9/mcp"], 2, "https:// before a URL"),
        (["x", URL, "extra"], 2, "takes no arguments"),
        (["x", "--allow", "a", "--deny", "b", "--", "y"], 2, "not both"),
        (["x", "--deny", "a,b", "--", "y"], 2, "not in a list with commas"),
        (["x", "--unset", "A", "--", "y"], 2, "A is not"),
        (["x", "--run-as", "agent", "--env", "PATH", "--", "y"], 2, "agent"),
        (["x", "--run-as", "agent", "--", "y", "--token=${secret:T}"], 2, "agent"),
        (["x", "--transport", "sse", "--", "y"], 2, "is for a URL"),
        (["x", URL, "--oauth-override", "colour=red"], 2, "sendResource"),
        (["x", URL, "--oauth-override", "assumePkce=maybe"], 1, "assumePkce"),
        (["x", URL, "--oauth-override", "tokenParams.code=1"], 1, "set by the flow"),
        (["My Tools", "--", "y"], 1, "name"),
        (["x", "ftp://127.0.0.1/"], 1, "Error: url: "),
        (["x", "--", "caf\udce9"], 1, "not UTF-8"),
        (["x", "--env", "A=env:UNSET_VARIABLE", "--", "y"], 1, "UNSET_VARIABLE is unset"),
        (["x", "--env", "A=file:/nonexistent", "--", "y"], 1, "No such file"),
    ],
)
def test_a_refused_add_names_the_cause_and_stores_nothing(daemon, paddock, words, status, cause):
    assert cause in paddock("add", *words, status=status).stderr
    assert data(daemon.api.get("mcp-servers")) == []


@pytest.mark.parametrize(
    "words", [("--env", "KEY=hunter2"), ("-H", "X-Key: hunter2"), ("--bearer", "hunter2")]
)
def test_a_secret_in_an_argument_is_refused_and_not_repeated(paddock, words):
    refusal = paddock("add", "x", URL, *words, status=2).output
    assert "env:VARIABLE" in refusal
    assert "hunter2" not in refusal


def test_secrets_come_from_the_environment_a_file_and_standard_input(daemon, paddock, scratch):
    (scratch / "key").write_bytes(codecs.BOM_UTF8 + SECRET.encode() + b"\r\n")
    sources = ["A", "B=env:A", f"C=file:{scratch}/key", "D=-", "E"]
    added = daemon.cli(
        *("add", "x", *(f"--env={source}" for source in sources), *SCRIPTED),
        env={"A": SECRET},
        input=f"{SECRET}\r\n{SECRET}",
    )
    assert added.returncode == 0, added.stderr
    assert dict.fromkeys("ABCDE", SECRET).items() <= variables_of(paddock, "x").items()
    assert SECRET not in added.stdout + added.stderr + paddock("show", "x").stdout


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("\ufeff key-0123456789 \r\n  \r\n", "key-0123456789"),
        ("\ufeff" + f"{PEM} \n \n".replace("\n", "\r\n"), PEM),
        (f"{PEM}\n{PEM}\n", f"{PEM}\n{PEM}"),
        (f"{KEY_JSON}\n", KEY_JSON),
    ],
    ids=["line", "pem", "chain", "json"],
)
def test_every_source_gives_the_same_secret(daemon, paddock, scratch, given, expected):
    (scratch / "key").write_bytes(given.encode())
    sources = [f"--env=A=file:{scratch}/key", "--env=B", "--env=C=-"]
    words = ["add", "x", "--no-mask-results", *sources, *SCRIPTED]
    added = daemon.cli(*words, env={"B": given}, input=given)
    assert added.returncode == 0, added.stderr
    assert dict.fromkeys("ABC", expected).items() <= variables_of(paddock, "x").items()


def test_a_piped_key_file_leaves_the_next_line_to_the_next_secret(daemon, paddock):
    words = ["add", "x", "--no-mask-results", "--env=A=-", "--env=B=-", *SCRIPTED]
    assert daemon.cli(*words, input=f"{PEM}\n{SECRET}\n").returncode == 0
    assert {"A": PEM, "B": SECRET}.items() <= variables_of(paddock, "x").items()


def test_a_file_of_white_space_is_no_secret(daemon, paddock, scratch):
    (scratch / "key").write_text(" \n")
    assert "is empty" in paddock("add", "x", URL, f"--bearer=file:{scratch}/key", status=1).stderr
    assert data(daemon.api.get("mcp-servers")) == []


@pytest.mark.parametrize("secret", [SECRET, PEM], ids=["line", "pem"])
def test_a_secret_typed_at_the_prompt_is_whole_and_not_shown(daemon, paddock, secret):
    with Terminal(daemon, "add", "x", "--no-mask-results", "--env", "KEY", *SCRIPTED) as terminal:
        terminal.expect("Value of KEY")
        terminal.sendline(f"{secret} ")
        assert terminal.finish() == 0
    assert not any(line in terminal.screen for line in secret.splitlines())
    assert variables_of(paddock, "x")["KEY"] == secret


@pytest.mark.parametrize(
    "words",
    [("remove",), ("logout",), ("edit", "--", "other"), ("edit", "--env", "PATH"), ("edit", URL)],
)
def test_credentials_are_not_dropped_without_consent(daemon, paddock, words):
    server = daemon.add_scripted("x", material={"env": {"KEY": SECRET}})
    assert "--yes" in paddock(words[0], "x", *words[1:], status=1).stderr
    assert only_server(daemon) == server
    paddock(words[0], "x", "--yes", *words[1:])
    assert data(daemon.api.get("mcp-servers")) != [server]


def test_logout_asks_before_it_drops_the_headers_of_an_oauth_server(daemon, paddock):
    paddock("add", "x", URL, "--auth=oauth", "--header=X-Team=env:TEAM", env={"TEAM": "blue"})
    assert "--yes" in paddock("logout", "x", status=1).stderr
    assert daemon.get(only_server(daemon), "credentials")["stored"] == ["X-Team"]


@pytest.mark.parametrize(("answer", "status", "left"), [("n", 1, 1), ("y", 0, 0)])
def test_at_a_terminal_it_asks(daemon, answer, status, left):
    daemon.add_scripted("x", material={"env": {"KEY": SECRET}})
    with Terminal(daemon, "remove", "x") as terminal:
        terminal.expect("drops the stored credentials of x")
        terminal.sendline(answer)
        assert terminal.finish() == status
    assert len(daemon.status()["servers"]) == left


@pytest.mark.parametrize(
    ("words", "kept"),
    [
        (["--name", "y"], True),
        (["http://127.0.0.1:9/other"], True),
        (["--transport", "sse"], True),
        (["http://127.0.0.1:10/mcp"], False),
        (["--auth", "oauth"], False),
    ],
)
def test_edit_asks_exactly_when_the_daemon_would_drop_credentials(daemon, paddock, words, kept):
    daemon.add("x", url=URL, authentication="headers", material={"headers": {"X-Key": "key"}})
    paddock("edit", "x", *words, status=0 if kept else 1)
    if not kept:
        paddock("edit", "x", "--yes", *words)
    after = only_server(daemon)
    assert (after["revision"], after["credentialConfigured"]) == (2, kept)


def test_a_commands_options_are_not_taken_for_ours(daemon, paddock):
    server = daemon.add_scripted("x", material={"env": {"KEY": SECRET}})
    assert "Put -- before" in paddock("edit", "x", "npx", "-y", "server", status=2).stderr
    assert only_server(daemon) == server


def test_settings_are_set_kept_and_undone(daemon, paddock):
    override = "--oauth-override"
    paddock("add", "x", URL, "--pin-tools", override, "sendResource=false")
    paddock("edit", "x", "--isolation=session", "--cwd=/tmp", override, "tokenParams.a.b=1")
    server = only_server(daemon)
    assert daemon.get(server, "settings") == {
        "revision": 2,
        "isolation": "session",
        "cwd": "/tmp",
        "pinTools": True,
        "oauth": {"sendResource": False, "tokenParams": {"a.b": "1"}},
    }
    assert '"sendResource":false' in paddock("show", "x").stdout
    undo = (override, "sendResource=", override, "tokenParams.a.b=")
    paddock("edit", "x", "--no-pin-tools", "--cwd=", *undo)
    expected = {"revision": 3, "isolation": "session", "pinTools": False, "oauth": {}}
    assert {"oauth": {}} | daemon.get(server, "settings") == expected
    assert "OAuth" not in paddock("show", "x").stdout


def test_a_change_that_alters_nothing_fences_nobody(daemon, paddock):
    server = daemon.add_scripted("x")
    paddock("enable", "x")
    paddock("edit", "x", "--name", "x", "--isolation", "shared")
    assert "--only" in paddock("allow", "x", "echo").stderr
    assert only_server(daemon) == server


def test_policy_commands(daemon, paddock):
    daemon.add_scripted("x")
    for words, expected in [
        ("deny x a b a", deny("a", "b")),
        ("allow x a", deny("b")),
        ("allow x --only c", allow("c")),
        ("allow x d", allow("c", "d")),
        ("deny x c", allow("d")),
        ("deny x --all", allow()),
        ("allow x --all", ALL_TOOLS),
    ]:
        paddock(*words.split())
        assert only_server(daemon)["toolPolicy"] == expected
    paddock("allow", "x", status=2)
    assert "commas" in paddock("deny", "x", "a,b", status=2).stderr


def test_a_restart_that_starts_nothing_is_a_failure(daemon, paddock):
    daemon.add_scripted("x")
    paddock("suspend", "x")
    assert "it is suspended" in paddock("restart", "x", status=1).stderr


names = st.lists(st.sampled_from("abcd"))


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(["all", "allow", "deny"]), names, st.sampled_from(["allow", "deny"]), names)
def test_a_verdict_changes_the_named_tools_and_no_other(mode, listed, verdict, named):
    before = ToolPolicy(mode, listed)
    patch = policy_patch(before, verdict, named)
    after = ToolPolicy(**patch["toolPolicy"]) if patch else before
    for tool in "abcde":
        assert allows(after, tool) == (
            verdict == "allow" if tool in named else allows(before, tool)
        )


def test_a_change_that_came_between_is_kept(daemon):
    server = daemon.add_scripted("x")
    cli = Invocation(str(daemon.runtime_dir), as_json=False)

    def deny_echo(current):
        if current.revision == 1:
            daemon.put(server, toolPolicy=deny("danger"))
        return {"toolPolicy": deny(*current.tool_policy.tools, "echo")}

    with cli.resources:
        change_server(cli, "x", deny_echo)
    assert only_server(daemon)["toolPolicy"] == deny("danger", "echo")


def test_what_is_exported_can_be_applied(daemon, paddock, scratch):
    daemon.add_scripted("kept", toolPolicy=deny("danger"))
    exported = paddock("export").stdout
    saved = scratch / "servers.json"
    saved.write_text(exported, encoding="utf-8-sig", newline="\r\n")
    paddock("allow", "kept", "--all")
    daemon.add_scripted("extra", material={"env": {"KEY": SECRET}})
    assert "credentials of extra" in paddock("apply", saved, status=1).stderr
    assert paddock("apply", saved, "--yes").stdout == "Updated: kept\nDeleted: extra\n"
    assert paddock("export").stdout == exported
    assert paddock("apply", "-", input=exported).stdout == "Unchanged: kept\n"
    assert "paddock import" in paddock("apply", "-", input='{"mcpServers": {}}', status=1).stderr


def test_apply_names_the_line_of_a_syntax_error(paddock):
    broken = '{\n  "version": 1,\n  "servers": [,]\n}'
    assert "line 3" in paddock("apply", "-", input=broken, status=1).stderr


def test_a_dry_run_of_apply_tells_what_it_would_do(daemon, paddock):
    empty = paddock("export").stdout
    server = daemon.add_scripted("x", material={"env": {"KEY": SECRET}})
    told = paddock("apply", "-", "--dry-run", input=empty).stdout
    assert told.startswith("Would delete: x\n")
    assert "drops the stored credentials of x" in told
    preview = json.loads(paddock("apply", "-", "--dry-run", "--json", input=empty).stdout)
    assert preview["deleted"] == ["x"]
    assert "credentials_dropped" in codes(preview)
    assert only_server(daemon) == server


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("add y -- server --token=${secret:T}", "credentials_missing"),
        ("edit x -- other", "credentials_dropped"),
        ("disable x", "sessions_fenced"),
        ("deny x echo", "sessions_fenced"),
        ("confine x --processes 4", "sessions_fenced"),
        ("rules x add echo --deny", None),
    ],
)
def test_a_dry_run_asks_nothing_and_changes_nothing(daemon, paddock, line, expected):
    daemon.add_scripted("x", material={"env": {"KEY": SECRET}})
    exported, (command, *rest) = paddock("export").stdout, line.split()
    found = codes(json.loads(paddock(command, "--dry-run", "--json", *rest).stdout))
    assert expected in found if expected else found == []
    assert paddock(command, "--dry-run", *rest).stdout.endswith("Nothing was changed.\n")
    assert paddock("export").stdout == exported


def test_add_gives_keys_and_settings_in_one_change(daemon, paddock):
    paddock("add", "x", "--env=KEY", "--set=A=1", "--pin-tools", *SCRIPTED, env={"KEY": SECRET})
    config = json.loads(paddock("show", "x", "--config").stdout)
    assert config == daemon.get(only_server(daemon), "config")
    assert (config["revision"], config["materialNames"]) == (1, {"env": ["KEY"]})
    assert {"env": {"A": "1"}, "pinTools": True}.items() <= config["settings"].items()
    assert [event["type"] for event in daemon.events()] == ["server.created"]


@pytest.mark.parametrize("env", [{"B": SECRET}, {}], ids=["no consent", "no value"])
def test_an_edit_that_cannot_go_on_changes_nothing(daemon, env):
    server = daemon.add_scripted("s", material={"env": {"A": SECRET}})
    daemon.put_settings(server, runAs="server")
    before = daemon.get(server, "config")
    refused = daemon.cli("edit", "s", "--run-as", "private", "--env", "B", env=env, input="")
    assert refused.returncode == 1
    assert daemon.get(server, "config") == before


def test_a_secret_and_another_user_are_one_change(daemon, paddock):
    server = daemon.add_scripted("s")
    daemon.put_settings(server, runAs="agent")
    paddock("edit", "s", "--env", "B", env={"B": SECRET}, status=1)
    paddock("edit", "s", "--run-as", "server", "--env", "B", env={"B": SECRET})
    config = daemon.get(server, "config")
    assert (config["revision"], config["settings"]["runAs"]) == (3, "server")


def test_the_secrets_of_an_edit_replace_the_stored_ones(daemon, paddock):
    server = daemon.add_scripted("s", material={"env": {"A": SECRET, "B": SECRET}})
    paddock("edit", "s", "--yes", "--env=B", "--env=C", env={"B": SECRET, "C": SECRET})
    assert daemon.get(server, "credentials") == {"stored": ["B", "C"], "missing": []}


def test_an_edit_that_only_renews_a_secret_says_that_it_changed(daemon, paddock):
    server = daemon.add_scripted("s", material={"env": {"API_KEY": "the-first-value"}})
    daemon.put_settings(server, maskResults=False)
    assert "s is changed" in paddock("edit", "s", "--env=API_KEY", env={"API_KEY": SECRET}).stdout
    assert variables_of(paddock, "s")["API_KEY"] == SECRET


def test_a_confined_server_is_not_given_a_url_without_consent(daemon, paddock):
    server = daemon.add_scripted("x")
    paddock("confine", "x", "--processes", 4)
    before = daemon.get(server, "config")
    preview = json.loads(paddock("edit", "x", URL, "--dry-run", "--json").stdout)
    assert [each["code"] for each in preview["consequences"] if each.get("confirm")] == [
        "limit_lost"
    ]
    assert "--yes" in paddock("edit", "x", URL, status=1).stderr
    assert daemon.get(server, "config") == before
    assert "processes" in paddock("edit", "x", "--yes", URL).stderr
    paddock("edit", "x", *SCRIPTED)
    assert daemon.get(server, "config")["confinement"] == {}


def test_apply_refuses_the_broker_that_confine_refuses(daemon, paddock):
    daemon.add_scripted("x", material={"env": {"KEY": SECRET}})
    exported = paddock("export").stdout
    document = json.loads(exported)
    document["servers"][0]["confinement"] = {"broker": {"KYE": ["api.example.test"]}}
    for refusal in (
        paddock("confine", "x", "--json", "--broker", "KYE=api.example.test", status=1),
        paddock("apply", "-", "--json", input=json.dumps(document), status=1),
    ):
        assert json.loads(refusal.stderr)["error"]["details"]["field"].endswith("broker.KYE")
    assert paddock("export").stdout == exported


@pytest.mark.parametrize("setting", SETTINGS, ids=lambda setting: setting.key)
def test_each_declared_setting_has_an_option_and_a_line_in_show(daemon, paddock, setting):
    words, value = {
        "switch": (
            ["--no" + setting.flag[1:] if setting.default else setting.flag],
            not setting.default,
        ),
        "choice": ([setting.flag, *setting.choices[-1:]], "".join(setting.choices[-1:])),
        "number": ([setting.flag, 7], 7),
        "path": ([setting.flag, "/usr"], "/usr"),
        "list": ([setting.flag, "a/*", setting.flag, "b"], ["a/*", "b"]),
        "variables": ([setting.flag, "A=1"], {"A": "1"}),
        "object": ([setting.flag, "assumePkce=true"], {"assumePkce": True}),
    }[setting.kind]
    server = daemon.add_scripted("x", enabled=False)
    paddock("edit", "x", *words)
    assert daemon.get(server, "config")["settings"][setting.key] == value
    assert f"\n{setting.label}  " in paddock("show", "x").stdout


def test_the_last_output_of_a_failed_start_keeps_its_lines(daemon, paddock):
    daemon.add("broken", command="sh", args=["-c", "printf 'first\\nsecond\\n' >&2; exit 1"])
    assert "\n  first\n  second" in paddock("call", "broken", "tool", status=1).stderr


def test_a_dry_run_shows_the_rule_that_it_would_add_or_remove(daemon, paddock):
    daemon.add_scripted("x")
    assert "echo: deny" in paddock("rules", "x", "add", "echo", "--deny", "--dry-run").stdout
    paddock("rules", "x", "add", "echo", "--ask")
    assert "echo: ask" in paddock("rules", "x", "remove", "1", "--dry-run").stdout


def test_a_call_outside_the_servers_project_is_told_where_to_go(daemon, paddock, scratch):
    (project := scratch / "elsewhere").mkdir()
    daemon.add_scripted("x")
    paddock("edit", "x", "--project", project)
    error = json.loads(paddock("call", "x", "echo", "--json", status=1).stderr)["error"]
    remedy = {"action": "enter_project", "server": "x", "values": [str(project)]}
    assert error["details"]["remedy"] == remedy
    assert "paddock logs" not in paddock("call", "x", "echo", status=1).stderr
