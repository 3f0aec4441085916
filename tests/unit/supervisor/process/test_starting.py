"""What a command is given, and what is said when it cannot start."""

import os
import resource
import signal
from pathlib import Path

import psutil
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from paddock_supervisor.process import CannotStart, Homes, Users
from tests.support.launching import output_of, own_launcher, refusal, running


def variables(listing):
    return dict(entry.split("=", 1) for entry in listing.split("\0")[:-1])


async def test_only_the_listed_variables_are_inherited(launcher, monkeypatch):
    passed = {"https_proxy": "http://proxy", "SSL_CERT_FILE": "/ca", "LC_TIME": "C", "TZ": "UTC"}
    withheld = dict.fromkeys(["AWS_SECRET_ACCESS_KEY", "NOTIFY_SOCKET", "PADDOCK_MIRROR"], "x")
    for name, value in (passed | withheld).items():
        monkeypatch.setenv(name, value)
    seen = variables(await output_of(launcher, "env", "-0", env={"TZ": "CET", "KEY": "mine"}))
    expected = passed | {"TZ": "CET", "KEY": "mine", "PATH": os.environ["PATH"]}
    assert expected.items() <= seen.items()
    assert {"HOME", "USER"} <= seen.keys()
    assert not seen.keys() & {*withheld, "PYTEST_CURRENT_TEST", "PWD", "SHLVL"}


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(words=st.lists(TEXT, max_size=5), value=TEXT)
async def test_text_arrives_as_it_was_given(words, value):
    words = [*words, "$(false) `false` * ~ \"'"]
    launcher = own_launcher(Path("/"))
    async with trio.open_nursery() as nursery:
        await nursery.start(launcher.run)
        printed = await output_of(launcher, "printf", r"%s\0", *words)
        listing = await output_of(launcher, "env", "-0", env={"a.b": value})
        nursery.cancel_scope.cancel()
    assert printed.split("\0")[:-1] == words
    assert variables(listing)["a.b"] == value


async def test_the_largest_definition_starts(launcher):
    env = {f"V{index}": "v" * 8192 for index in range(64)}
    args = ["a" * 4096] * 64
    assert (await output_of(launcher, "echo", *args, env=env)).split() == args


async def test_the_keeper_sees_nothing_of_the_command(launcher):
    # PYTHONHOME would stop any interpreter of ours that it reached.
    env = {"KEY": "hidden-value", "PYTHONHOME": "/nowhere"}
    async with running(launcher, "sh", "-c", "read hidden_argument", env=env) as server:
        keeper = psutil.Process(server.pid).parent()
        assert keeper.ppid() == os.getpid()
        assert "hidden" not in str([keeper.cmdline(), keeper.environ()])
        assert "PATH" not in keeper.environ()


async def test_no_descriptor_is_inherited(launcher, scratch):
    with open(scratch / "private", "w") as private:
        os.set_inheritable(private.fileno(), True)
        listing = await output_of(launcher, "sh", "-c", "ls /proc/$$/fd; true")
    assert listing.split() == ["0", "1", "2"]


async def test_no_privilege_or_signal_state_is_inherited(launcher):
    handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    try:
        listing = await output_of(launcher, "cat", "/proc/self/status")
    finally:
        signal.signal(signal.SIGHUP, handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    status = dict(line.split(":", 1) for line in listing.splitlines())
    for field in "CapInh", "CapPrm", "CapEff", "CapAmb", "SigBlk":
        assert int(status[field], 16) == 0, field
    # The C library keeps a few signals to itself, and leaves them ignored in what make starts.
    ignored = int(status["SigIgn"], 16)
    assert [number for number in signal.valid_signals() if ignored >> (number - 1) & 1] == []
    assert int(status["NoNewPrivs"]) == 1


async def test_the_descriptor_limit_rises_for_the_daemon_alone(scratch, nursery):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (777, most))
    launcher = own_launcher(scratch)
    await nursery.start(launcher.run)
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == (most, most)
    assert await output_of(launcher, "sh", "-c", "ulimit -n") == "777\n"


async def test_the_working_directory_is_resolved_at_each_start(launcher, scratch):
    work = scratch / "work"
    assert await output_of(launcher, "pwd") == f"{scratch}\n"
    for _ in range(2):
        work.mkdir()
        assert await output_of(launcher, "pwd", cwd="work") == f"{work}\n"
        work.rmdir()
        assert f"{work} does not exist" in await refusal(launcher, "pwd", cwd=str(work))


async def test_the_command_is_looked_up_on_its_own_path(launcher, scratch):
    for directory, mode in ("first", 0o644), ("second", 0o755):
        (scratch / directory).mkdir()
        (scratch / directory / "tool").write_text(f"#!/bin/sh\necho {directory}")
        (scratch / directory / "tool").chmod(mode)
    path = f"{scratch}/first:{scratch}/second"
    assert await output_of(launcher, "tool", env={"PATH": path}) == "second\n"


@pytest.mark.parametrize("command", ["no-such-command", "/no/such/command", "true; true"])
async def test_a_missing_command_is_named(launcher, command):
    assert await refusal(launcher, command) == f"command not found: {command}"


@pytest.mark.parametrize(
    ("content", "mode", "cause"),
    [
        ("#!/bin/sh\n", 0o644, "Permission denied"),
        ("#!/bin/sh\r\n", 0o755, "its interpreter does not exist"),
        ("echo this needs a shell\n", 0o755, "Exec format error"),
    ],
)
async def test_a_file_that_cannot_run_gives_the_cause(launcher, scratch, content, mode, cause):
    (scratch / "tool").write_text(content)
    (scratch / "tool").chmod(mode)
    message = await refusal(launcher, "./tool")
    assert message.startswith("command not executable")
    assert message.endswith(f"./tool: {cause}")


async def test_a_start_without_descriptors_fails_cleanly(launcher):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    before = psutil.Process().num_fds()
    outcomes = set()
    for limit in range(before, before + 20):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
        try:
            outcomes.add(await output_of(launcher, "echo", "ran"))
        except CannotStart as error:
            outcomes.add(str(error))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert outcomes == {"cannot start a process: Too many open files", "ran\n"}
    assert psutil.Process().num_fds() <= before


async def test_a_start_can_be_cancelled_at_any_moment(launcher):
    before = set(psutil.Process().children(recursive=True))
    for milliseconds in range(0, 60, 4):
        with trio.move_on_after(milliseconds / 1000):
            await output_of(launcher, "cat")
        assert set(psutil.Process().children(recursive=True)) <= before


def test_an_unknown_user_is_named():
    with pytest.raises(CannotStart, match="as no-such-user: no such user"):
        Users("no-such-user", None, Homes(Path("/"), range(1)))
