"""What reaches a terminal or a pipe."""

import json
import re
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from paddock_agent.frontend.text import safe
from tests.support.terminal import Terminal

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m\u202e\r[red]:smile:"
SPELLED = r"\x1b]0;title\x07\x1b[2J\x9b31m\u202e\r[red]:smile:"


def assert_inert(text):
    assert not re.search("\x1b]|\x1b\\[2J|[\x07\x9b\u202e]", text)


@pytest.fixture
def hostile(daemon, offer):
    """A server with escape sequences in all that it says."""
    server = offer({"name": "echo"})
    daemon.put_settings(server, pinTools=True)
    daemon.check(server)
    schema = {"properties": {HOSTILE: {"type": HOSTILE, "description": HOSTILE}}}
    offer({"name": "echo"}, {"name": HOSTILE, "description": HOSTILE, "inputSchema": schema})
    daemon.harness(face="http").call(HOSTILE)
    noisy = daemon.add_scripted("noisy", "--require-env", HOSTILE)
    daemon.check(noisy)
    said = json.dumps(json.dumps(HOSTILE))
    error = json.dumps(json.dumps({"code": 1, "message": HOSTILE}))
    daemon.add_scripted("plain")
    return [
        *("check scripted", "tools scripted --all", "pins scripted", "events -n 20"),
        *("check noisy", "logs noisy", "show noisy", "status", "list"),
        *(f"call plain echo text:={said}", f"call plain fail error:={error}"),
    ]


def test_escape_sequences_reach_a_terminal_as_text(daemon, hostile):
    with Terminal(daemon, "shell", columns=400) as terminal:
        for line in hostile:
            terminal.expect_exact("\x1b[?2004h")
            terminal.sendline(line)
            terminal.expect_exact("\x1b[?2004l")
            terminal.expect(r"\\x1b.{0,12}\].{0,12}0.{0,12};.{0,12}title")
        terminal.expect_exact("\x1b[?2004h")
        terminal.sendeof()
        assert terminal.finish() == 0
    assert_inert(terminal.screen)
    assert SPELLED in terminal.screen


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_escape_sequences_reach_a_pipe_as_text(daemon, hostile, flags):
    result = daemon.cli("shell", *flags, input="\n".join(hostile))
    assert "\x1b" not in result.stdout + result.stderr
    assert_inert(result.stdout + result.stderr)
    assert (json.dumps(HOSTILE) if flags else SPELLED) in result.stdout


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters() | st.characters(max_codepoint=0x9F)))
def test_no_control_character_survives(text):
    shown = safe(text)
    assert {c for c in shown if unicodedata.category(c) in ("Cc", "Cs")} <= {"\n", "\t"}
    assert safe(shown) == shown


def test_ordinary_text_is_left_alone():
    text = "naïve 東京 می‌خواهم 👩‍💻\tend"
    assert safe(text) == text


def test_a_table_fits_a_terminal_and_is_whole_in_a_pipe(daemon, paddock, offer):
    offer(
        {"name": "東京", "description": "word " * 40 + "\nend"}, {"name": "b", "description": "x"}
    )
    assert paddock("tools", "scripted").stdout.splitlines() == [
        "TOOL  EFFECT       DESCRIPTION",
        "東京  destructive  " + "word " * 40 + "end",
        "b     destructive  x",
    ]
    with Terminal(daemon, "tools", "scripted", columns=43) as terminal:
        assert terminal.finish() == 0
    assert "destructive  \x1b[0mword word word word wor…\r\n" in terminal.screen


@pytest.mark.parametrize(("env", "styled"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_no_color(daemon, env, styled):
    daemon.add_scripted()
    with Terminal(daemon, "status", **env) as terminal:
        assert terminal.finish() == 0
    assert "scripted" in terminal.screen
    assert ("\x1b" in terminal.screen) == styled


def test_wide_characters_are_cut_and_wrapped_by_their_columns(daemon):
    daemon.add("wide", command="true", args=["日本語" * 40])
    for command, whole in (["list"], False), (["show", "wide"], True):
        with Terminal(daemon, *command, columns=100, NO_COLOR="1") as terminal:
            assert terminal.finish() == 0
        assert max(map(cell_len, terminal.screen.splitlines())) in (99, 100)
        assert (terminal.screen.count("語") == 40) == whole
