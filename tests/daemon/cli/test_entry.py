"""What all commands share: help, options, and how they fail when the daemon is out of reach."""

import json
import re
import shlex
import subprocess
import sys

import click
import pytest

from paddock_agent.cli.main import paddock as root
from paddock_agent.cli.support.summaries import SUMMARIES
from paddock_protocol import __version__
from tests.support.daemon import deny
from tests.support.terminal import environment, unprivileged_shell

NAMES = root.list_commands(click.Context(root))
WITH_A_NAME = """show logs enable disable remove login logout check tools restart suspend resume
    rotate rules confine approve reject cancel upgrade"""
LINES = [
    *("list", "status", "events", "events -f", "logs x -f", "export", "pins x", "release x"),
    *(f"{name} x" for name in WITH_A_NAME.split()),
    *("doctor", "secure", "approvals", "approvals -f", "calls", "marks", "tokens", "baseline"),
    *("add x -- true", "edit x --name y", "allow x t", "deny x t", "call x t a=1", "run -- true"),
    *("apply {home}/exported.json", "import {home}/mcp.json", "harness claude"),
]


@pytest.fixture
def lines(scratch):
    (scratch / "exported.json").write_text('{"version": 1, "servers": []}')
    (scratch / "mcp.json").write_text('{"mcpServers": {"x": {"command": "true"}}}')
    left_out = {"autostart", "serve", "prepare", "dial-stdio", "shell", "completion", "tui"}
    assert {line.split()[0] for line in LINES} == set(NAMES) - left_out
    return [line.format(home=scratch) for line in LINES]


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_with_the_daemon_down_each_command_prints_one_helpful_line(start_daemon, lines, how):
    daemon = start_daemon()
    getattr(daemon, how)()
    result = unprivileged_shell(daemon, *lines)
    assert (result.returncode, result.stdout) == (1, "")
    pattern = f"Error: cannot reach Paddock at {daemon.runtime_dir}/.*`paddock serve`.*\n"
    assert re.fullmatch(f"({pattern}){{{len(lines)}}}", result.stderr), result.stderr


@pytest.mark.parametrize("closed", ["*.sock", "."])
def test_without_permission_each_command_prints_one_helpful_line(start_daemon, lines, closed):
    daemon = start_daemon()
    for path in [daemon.runtime_dir] if closed == "." else daemon.runtime_dir.glob(closed):
        path.chmod(0)
    result = unprivileged_shell(daemon, *lines)
    daemon.runtime_dir.chmod(0o755)
    assert (result.returncode, result.stdout) == (1, "")
    pattern = "Error: cannot reach Paddock .*Permission denied.*--(operator|harness)-group\n"
    assert re.fullmatch(f"({pattern}){{{len(lines)}}}", result.stderr), result.stderr


def test_harness_access_alone_lists_and_calls_tools(start_daemon):
    daemon = start_daemon()
    daemon.add_scripted(toolPolicy=deny("danger"))
    for path in daemon.runtime_dir.glob("control.*"):
        path.chmod(0)
    result = unprivileged_shell(daemon, "tools scripted", "call scripted echo text=hello")
    assert result.returncode == 0, result.stderr
    assert "Say the text back." in result.stdout
    assert "danger" not in result.stdout
    assert result.stdout.endswith("hello\n")
    assert "--operator-group" in unprivileged_shell(daemon, "tools scripted --all").stderr


def test_control_access_alone_lists_the_allowed_tools(start_daemon):
    daemon = start_daemon()
    daemon.add_scripted(toolPolicy=deny("danger"))
    (daemon.runtime_dir / "mcp.sock").chmod(0)
    result = unprivileged_shell(daemon, "tools scripted", "call scripted echo")
    assert "Say the text back." in result.stdout
    assert "danger" not in result.stdout
    assert "--harness-group" in result.stderr


def test_shared_options_work_before_and_after_the_command(daemon):
    server = daemon.add_scripted()
    elsewhere = {"PADDOCK_RUNTIME_DIR": "/nonexistent"}
    options = ["--json", "--runtime-dir", daemon.runtime_dir]
    assert json.loads(daemon.cli(*options, "list", env=elsewhere).stdout) == [server]
    assert json.loads(daemon.cli("list", *options, env=elsewhere).stdout) == [server]


def test_with_json_a_failure_is_the_error_envelope_on_standard_error(daemon, paddock):
    daemon.add_scripted("taken")
    result = paddock("add", "taken", "--json", "--", "true", status=1)
    assert result.stdout == ""
    assert json.loads(result.stderr)["error"]["code"] == "mcp_server_name_taken"
    assert json.loads(result.stderr)["error"]["requestId"]


def test_misspellings_get_a_suggestion(daemon, paddock):
    daemon.add_scripted("github")
    assert "Did you mean 'list'?" in paddock("lsit", status=2).stderr
    assert "did you mean `github`?" in paddock("show", "GitHib", status=1).stderr


def test_the_summaries_are_those_of_the_commands():
    commands = {name: root.get_command(click.Context(root), name) for name in NAMES}
    assert {name: each.get_short_help_str(100) for name, each in commands.items()} == SUMMARIES


def test_version(paddock):
    assert paddock("--version").stdout == f"paddock {__version__}\n"


@pytest.mark.parametrize("name", sorted(set(NAMES) - {"serve"}))
def test_each_command_has_examples_that_parse(paddock, name):
    examples = paddock(name, "--help").stdout.partition("Examples:")[2]
    assert f"paddock {name}" in examples
    for example in re.findall(rf"^ +paddock {name}\b([^<>|\n]*)", examples, re.MULTILINE):
        command = root.get_command(click.Context(root), name)
        assert not command.make_parser(click.Context(command)).parse_args(shlex.split(example))[1]


def test_serve_loads_nothing_of_the_cli_but_its_entry_point():
    script = """
import atexit, sys
from paddock_agent.cli.main import main
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
main()
"""
    command = [sys.executable, "-c", script, "--runtime-dir", "/nonexistent", "serve", "--help"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    unwanted = ("paddock_agent.cli", "rich", "httpx", "prompt_toolkit")
    found = {name for name in loaded if name.startswith(unwanted)}
    assert found == {"paddock_agent.cli", "paddock_agent.cli.main"}


@pytest.mark.parametrize(
    "line",
    [
        *("--help", "list", "status", "events", "calls", "secure --dry-run", "check scripted"),
        *("show scripted", "tools scripted", "rules scripted", "call scripted echo text=a"),
    ],
)
def test_a_reading_command_loads_no_library_that_is_slow_to_load(daemon, line):
    daemon.add_scripted()
    done = daemon.cli(*line.split(), env={"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {each.rpartition("|")[2].strip() for each in done.stderr.splitlines()}
    assert (done.returncode, "click.core" in loaded) == (0, True)
    assert not loaded & {"prompt_toolkit", "textual", "paddock_supervisor"}
    assert not loaded & {"anyio", "httpx", "rich", "ssl", "trio"}


def test_doctor_loads_nothing_for_importing_or_writing_once_a_harness_has_moved(daemon, scratch):
    daemon.add_scripted()
    env = {"HOME": str(scratch), "PYTHONPROFILEIMPORTTIME": "1"}
    assert daemon.cli("harness", "claude", env=env, cwd=scratch).returncode == 0
    done = daemon.cli("doctor", "--agent-home", scratch, env=env)
    loaded = {each.rpartition("|")[2].strip() for each in done.stderr.splitlines()}
    assert "paddock_agent.harnesses.table" in loaded
    assert not loaded & {"paddock_agent.harnesses.importing", "shutil", "tempfile"}


def test_a_closed_standard_input_is_like_an_empty_one(daemon):
    daemon.add_scripted("x", material={"env": {"KEY": "a-stored-key"}})
    for line in ("paddock remove x --json <&-", "paddock rotate x --env KEY --json <&-"):
        done = subprocess.run(["bash", "-c", line], env=environment(daemon), capture_output=True)
        assert (done.returncode, json.loads(done.stderr)["error"]["code"]) == (1, "command_failed")


def test_bash_completes_servers_and_tools(daemon):
    daemon.add_scripted()
    script = """
eval "$(paddock completion bash)"
try() { COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1)); COMPREPLY=(); _paddock_completion paddock; }
try paddock su; echo "${COMPREPLY[@]}"
try paddock --js; echo "${COMPREPLY[@]}"
try paddock logs scr; echo "${COMPREPLY[@]}"
try paddock deny scripted da; echo "${COMPREPLY[@]}"
"""
    done = subprocess.run(["bash", "-c", script], env=environment(daemon), capture_output=True)
    assert done.stdout == b"suspend\n--json\nscripted\ndanger\n", done.stderr


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("paddock status | true", ""),
        ("paddock export > /dev/full", "Error: .*No space left on device"),
        ("PYTHONIOENCODING=latin-1 paddock list", ""),
    ],
)
def test_output_that_cannot_be_written_gives_no_traceback(daemon, line, complaint):
    daemon.add("x", command="東京")
    done = subprocess.run(["bash", "-c", line], env=environment(daemon), capture_output=True)
    assert re.fullmatch(complaint, done.stderr.decode().partition("\n")[0]), done.stderr
    assert b"Traceback" not in done.stderr
