"""`paddock prepare` leaves what a sandbox needs at its first start, and nothing secret."""

import json
import subprocess
import sys

import pytest

from tests.daemon.starting.test_remembering import TOKEN, WITH_TOKEN
from tests.support.daemon import BIN, SERVERS, Daemon, definition
from tests.support.harness import text_of


@pytest.fixture
def daemon(scratch):
    """Not yet started."""
    return Daemon(scratch / "image", "--mirror", scratch / "image/disk/servers.json")


def sleeper(scratch, name, *args, plan=None, **fields):
    (folder := scratch / name).mkdir()
    (folder / "plan.json").write_text(json.dumps(plan or {}))
    args = ["-S", str(SERVERS / "sleeper.py"), str(folder), *args]
    return definition(name, command=sys.executable, args=args, **fields)


def starts(scratch, name):
    diary = scratch / name / "diary"
    return diary.read_text().count("start") if diary.exists() else 0


def prepare(daemon, *servers, flags=("--json",)):
    serve_flags = daemon.command[daemon.command.index("serve") + 1 :]
    return subprocess.run(
        [BIN / "paddock", "prepare", "-", *serve_flags, *flags],
        input=json.dumps({"version": 1, "servers": servers}),
        capture_output=True,
        text=True,
        timeout=120,
    )


def outcomes(done):
    return {server["name"]: server["outcome"] for server in json.loads(done.stdout)}


def test_a_sandbox_lists_what_was_prepared_and_has_no_secret_of_the_build(daemon, scratch):
    done = prepare(
        daemon,
        sleeper(scratch, "plain", settings={"pinTools": True}),
        sleeper(scratch, "keyed", **WITH_TOKEN),
        sleeper(scratch, "off", enabled=False),
        sleeper(scratch, "own", settings={"isolation": "session"}),
        definition("remote", url="http://127.0.0.1:9/"),
    )
    assert done.returncode == 0, done.stderr
    unlisted = dict.fromkeys(("keyed", "off", "own", "remote"), "not-listed")
    assert outcomes(done) == {"plain": "listed", **unlisted}
    assert "plain" in done.stderr
    assert not daemon.state_dir.exists()
    assert not daemon.runtime_dir.exists()
    files = [path for path in daemon.home.rglob("*") if path.is_file()]
    assert not [path for path in files if TOKEN.encode() in path.read_bytes()]

    with daemon:
        harness = daemon.harness("plain")
        assert harness.tool_names() == ["count"]
        assert [starts(scratch, name) for name in ("plain", "keyed", "off")] == [1, 0, 0]
        assert text_of(harness.call("count")) == "1"
        assert daemon.status()["servers"][0]["missing"] == ["API_TOKEN"]


def test_a_server_that_fails_fails_the_build_after_the_others_are_prepared(daemon, scratch):
    done = prepare(daemon, sleeper(scratch, "bad", plan={"broken": True}), sleeper(scratch, "good"))
    assert (done.returncode, outcomes(done)) == (1, {"bad": "failed", "good": "listed"})
    assert "the database is gone" in done.stdout


def test_a_server_that_makes_a_file_of_its_arguments_is_listed_all_the_same(daemon, scratch):
    server = sleeper(scratch, "database", str(scratch / "data.db"))
    script = 'for last; do :; done; [ -e "$last" ] || : > "$last"; exec "$@"'
    server |= {"command": "sh", "args": ["-c", script, "sh", sys.executable, *server["args"]]}
    assert outcomes(prepare(daemon, server)) == {"database": "listed"}


def test_a_second_run_keeps_each_servers_home(daemon, scratch):
    server, mirror = sleeper(scratch, "plain"), daemon.home / "disk/servers.json"
    assert prepare(daemon, server, flags=()).returncode == 0
    first = mirror.read_text()
    assert prepare(daemon, server, flags=()).returncode == 0
    assert mirror.read_text() == first


@pytest.mark.parametrize("fault", ["no mirror", "same names", "a running daemon"])
def test_a_refusal_is_one_line_and_prepares_nothing(daemon, scratch, fault):
    server = sleeper(scratch, "plain")
    if fault == "a running daemon":
        with daemon:
            done = prepare(daemon, server)
    elif fault == "no mirror":
        done = prepare(daemon, server, flags=["--mirror=off"])
    else:
        done = prepare(daemon, server, server)
    assert (done.returncode, done.stderr.count("\n"), starts(scratch, "plain")) == (1, 1, 0)
