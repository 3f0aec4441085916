"""`paddock tui` as a program, and beside a daemon that comes and goes."""

import re
import subprocess
import sys

from tests.support.daemon import BIN
from tests.support.terminal import Terminal
from tests.support.tui import operating, under_asyncio


@under_asyncio
async def test_it_outlives_a_restart_of_the_daemon(start_daemon):
    daemon = start_daemon()
    daemon.add_scripted()
    daemon.harness().call("stderr", {"parts": ["one\ntwo\nthree\nfour\nbefore\n"]})
    async with operating(daemon) as user:
        await user.open("enter", "1 Tools")
        await user.press("5")
        await user.sees("before")
        daemon.stop()
        await user.sees("Not live, and trying again")
        await user.press("escape", "s")
        await user.sees("cannot reach Paddock", "scripted")
        await user.open("enter", "1 Tools")
        await user.press("5")
        daemon.start()
        daemon.harness().call("stderr", {"parts": ["after\n"]})
        await user.sees("after", gone=["Not live"])


@under_asyncio
async def test_many_servers_fit_a_small_screen(daemon):
    for number in range(30):
        daemon.add(f"{'long-' * 8}{number:02}", command=f"command{number}")
    async with operating(daemon) as user:
        await user.press("end")
        await user.sees("command29", "idle - - - all tools", "q Quit")
        await user.press("question_mark")
        await user.sees("Keys and words", "confinement The files")


def test_ctrl_c_quits_at_a_question_too(daemon):
    daemon.add_scripted()
    with Terminal(daemon, "tui", columns=80) as terminal:
        terminal.expect("Remove")
        terminal.send("d")
        terminal.expect("with its secrets")
        terminal.sendintr()
        assert terminal.finish() == 0


def test_with_no_color_it_uses_none_and_the_cursor_still_shows(daemon):
    daemon.add_scripted()
    with Terminal(daemon, "tui", columns=80, NO_COLOR="1") as terminal:
        terminal.expect(r"\x1b\[(\d+;)*7(;\d+)*mscripted")
        terminal.sendintr()
        assert terminal.finish() == 0
    codes = {
        int(n) for sgr in re.findall(r"\x1b\[([\d;]+)m", terminal.screen) for n in sgr.split(";")
    }
    assert codes <= {0, 1, 2, 3, 7, 39, 49}


def test_without_a_terminal_it_says_what_to_use(daemon):
    result = daemon.cli("tui")
    assert result.returncode == 1
    assert "paddock status --json" in result.stderr


def test_no_other_command_loads_textual():
    helping = [sys.executable, "-X", "importtime", BIN / "paddock", "--help"]
    result = subprocess.run(helping, capture_output=True, text=True, check=True)
    assert "tui" in result.stdout
    assert " click\n" in result.stderr
    assert "textual" not in result.stderr
