import json
import stat

import pexpect
import pytest

from tests.support.terminal import Terminal
from tests.support.waiting import eventually

# The prompt turns bracketed paste on while it reads a line.
READING = "\x1b[?2004h"
UP = "\x1b[A"
CLEAR = "\x15"


@pytest.fixture
def open_shell(daemon, scratch):
    return lambda: Terminal(daemon, "shell", XDG_STATE_HOME=str(scratch))


def enter(shell, keys):
    shell.expect_exact(READING)
    shell.send(keys)


def leave(shell):
    enter(shell, "\x04")
    assert shell.finish() == 0
    assert "Traceback" not in shell.screen


def test_tab_completes_commands_servers_tools_and_arguments(daemon, offer, open_shell):
    offer({"name": "echo", "inputSchema": {"properties": {"text": {"type": "string"}}}})
    with open_shell() as shell:
        shell.expect_exact(READING)
        words = [("susp", "end"), (CLEAR + "call s", "cripted"), ("e", "cho"), ("t", "ext=")]
        for typed, completed in words:
            shell.send(typed + "\t")
            shell.expect_exact(completed)
        shell.send("42\r")
        leave(shell)
    [call] = daemon.received(method="tools/call")
    assert (call["params"]["name"], call["params"]["arguments"]) == ("echo", {"text": "42"})


def test_a_name_that_a_shell_would_interpret_is_not_offered(daemon, offer):
    offer({"name": "echo"}, {"name": "e; touch x"}, {"name": "e$(x)"}, {"name": "e\nplain,x"})
    words = {"COMP_WORDS": "paddock call scripted e", "COMP_CWORD": "3"}
    assert daemon.cli(env={"_PADDOCK_COMPLETE": "bash_complete", **words}).stdout == "plain,echo\n"


def test_history_outlasts_the_shell_and_is_private(daemon, open_shell, scratch):
    daemon.add_scripted()
    with open_shell() as shell:
        enter(shell, "call scripted echo text=again\r")
        enter(shell, "edit scripted --env KEY=typed-by-mistake\r")
        leave(shell)
    with open_shell() as shell:
        shell.expect_exact("paddock>")
        eventually(lambda: shell.send(UP) and shell.expect(["again", pexpect.TIMEOUT], 1) == 0)
        shell.send("\r")
        leave(shell)
    assert len(daemon.received(method="tools/call")) == 2
    assert stat.S_IMODE((scratch / "paddock/history").stat().st_mode) == 0o600
    assert "by-mistake" not in (scratch / "paddock/history").read_text()


def test_mistakes_and_ctrl_c_leave_the_shell_running(daemon, open_shell):
    daemon.add_scripted()
    with open_shell() as shell:
        for line, answer in [
            ("show 'open", "no closing quotation"),
            ("lsit", "Did you mean 'list'"),
            ("serve", "cannot run `serve`"),
            ("help call", "Examples:"),
            ("paddock show missing", "no server is called"),
        ]:
            enter(shell, line + "\r")
            shell.expect_exact(answer)
        enter(shell, "half a line\x03")
        enter(shell, "call scripted hang\r")
        eventually(lambda: daemon.received(method="tools/call"))
        shell.sendintr()
        shell.expect_exact("Interrupted.")
        eventually(lambda: daemon.received(method="notifications/cancelled"))
        leave(shell)


def test_piped_input_goes_on_past_a_failure_and_reports_it(daemon):
    daemon.add_scripted()
    script = (
        "\ufeff# remark\r\n\r\nshow missing\r\ncall scripted echo 'text=a #b'\r\nexit\r\nlist\r\n"
    )
    result = daemon.cli("shell", input=script)
    assert (result.returncode, result.stdout) == (1, "a #b\n")
    assert len(result.stderr.splitlines()) == 1


def test_a_piped_command_takes_its_secret_from_the_next_line(daemon):
    daemon.add_scripted()
    script = "edit scripted --no-mask-results --env KEY=-\nsesame\ncall scripted whoami\n"
    result = daemon.cli("shell", input=script)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.splitlines()[-1])["env"]["KEY"] == "sesame"
