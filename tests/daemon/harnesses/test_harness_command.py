"""`paddock harness`, against a real daemon."""

import json
import os
import subprocess
import sys

import pytest

from paddock_agent.harnesses.common.launchers import argv_of
from paddock_agent.harnesses.table import HARNESSES
from tests.support.daemon import BIN
from tests.support.users import needs_root

FILES = {
    "claude": ".claude.json",
    "codex": ".codex/config.toml",
    "gemini": ".gemini/settings.json",
    "opencode": ".config/opencode/opencode.json",
}
LIMITS = {"codex": ("tool_timeout_sec", 86_400)}


def entries(home, name):
    harness, path = HARNESSES[name], home / FILES[name]
    return harness.syntax(path, path.read_bytes().decode()).data[harness.servers_key]


def outcomes(daemon, *args, status=0):
    ran = daemon.cli("harness", *args, "--json")
    assert ran.returncode == status, ran.stderr
    return json.loads(ran.stdout)["entries"]


def write(home, name, text):
    path = home / FILES[name]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def test_each_harness_gets_a_command_that_works_in_an_empty_environment(daemon, home):
    daemon.add_scripted()
    daemon.add_scripted("off", enabled=False)
    for name in FILES:
        ran = daemon.cli("harness", name)
        assert ran.returncode == 0, ran.stderr
        assert "scripted" in ran.stdout
        assert "Restart" in ran.stdout.splitlines()[-1]
        assert list(entries(home, name)) == ["scripted"]
        entry = entries(home, name)["scripted"]
        argv = argv_of(entry)
        bridge = [
            str(BIN / "paddock-connect"),
            "scripted",
            "--runtime-dir",
            str(daemon.runtime_dir),
        ]
        assert argv == bridge + ["--text"] * (name == "gemini")
        key, a_day = LIMITS.get(name, ("timeout", 86_400_000))
        assert a_day < entry[key] < 2**31
        assert daemon.token("harness") not in (home / FILES[name]).read_text()
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={}) as bridge:
        bridge.stdin.write(b'{"jsonrpc":"2.0","id":1,"method":"ping"}\n')
        bridge.stdin.flush()
        assert json.loads(bridge.stdout.readline())["result"] == {}


@pytest.mark.parametrize(
    ("name", "original"),
    [
        (
            "gemini",
            '\ufeff{\r\n  // mine\r\n  "mcpServers": {\r\n    "my": {"url": "u"},\r\n  },\r\n}',
        ),
        (
            "codex",
            '\ufeff# mine\r\n[mcp_servers.my]\r\nurl = "u"\r\n\r\n# work\r\n[profiles.w]\r\n',
        ),
    ],
)
def test_it_keeps_the_rest_and_a_second_run_changes_nothing(daemon, home, name, original):
    path = write(home, name, original)
    server = daemon.add_scripted()
    printed = daemon.cli("harness", name, "--print").stdout
    assert path.read_bytes().decode() == original

    assert outcomes(daemon, name) == {"scripted": "added"}
    assert path.read_text("utf-8-sig").strip() == printed.strip()
    written = path.stat()
    assert outcomes(daemon, name) == {"scripted": "unchanged"}
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (written.st_ino, written.st_mtime_ns)

    daemon.put(server, enabled=False)
    assert outcomes(daemon, name) == {"scripted": "removed"}
    assert path.read_bytes().decode().rstrip() == original.rstrip()


def test_entries_that_are_not_ours_stay_unless_replace_is_given(daemon, home):
    others = {
        "git": {"command": "uvx", "args": ["mcp-server-git"]},
        "alias": {"command": "paddock-connect", "args": ["time", "--follow"]},
        "far": {"command": "/bin/paddock-connect", "args": ["far", "--runtime-dir", "/run/other"]},
    }
    write(home, "claude", json.dumps({"mcpServers": others}))
    daemon.add_scripted("git")
    daemon.add_scripted("time")
    ran = daemon.cli("harness", "claude")
    assert ran.returncode == 1
    assert "cannot register `git`" in ran.stderr
    assert entries(home, "claude") == others | {"time": entries(home, "claude")["time"]}

    assert outcomes(daemon, "claude", "--replace") == {"git": "replaced", "time": "unchanged"}
    assert entries(home, "claude")["git"]["command"] == str(BIN / "paddock-connect")


def test_an_update_keeps_what_the_user_added_to_our_entry(daemon, home):
    ours = {"command": "/old/paddock-connect", "args": ["scripted", "--runtime-dir", "/old"]}
    write(
        home,
        "gemini",
        json.dumps({"mcpServers": {"scripted": ours | {"trust": True, "timeout": 5}}}),
    )
    daemon.add_scripted()
    assert outcomes(daemon, "gemini", "--follow") == {"scripted": "updated"}
    entry = entries(home, "gemini")["scripted"]
    assert (entry["trust"], entry["timeout"], entry["args"][-1]) == (True, 5, "--follow")


def test_a_file_that_cannot_be_used_is_left_alone(daemon, home):
    daemon.add_scripted()
    for name, text, cause in [
        ("claude", '{\n"a": oops}', "line 2"),
        ("codex", "a = 1\n[broken", "cannot parse"),
        ("opencode", '{"mcp": []}', "`mcp` is not an object"),
    ]:
        path = write(home, name, text)
        ran = daemon.cli("harness", name)
        assert (ran.returncode, len(ran.stderr.splitlines())) == (1, 1)
        assert cause in ran.stderr
        assert path.read_text() == text


def test_a_set_is_registered_only_on_request_and_with_its_access(daemon, scratch, home):
    assert outcomes(daemon, "codex", "--set", "management") == {"paddock-management": "added"}
    assert argv_of(entries(home, "codex")["paddock-management"])[1:3] == ["--set", "management"]
    assert outcomes(daemon, "codex") == {"paddock-management": "removed"}

    harness_view = scratch / "view"
    harness_view.mkdir()
    (harness_view / "mcp.sock").symlink_to(daemon.runtime_dir / "mcp.sock")
    without_control = ["claude", "--runtime-dir", harness_view]
    ran = daemon.cli("harness", *without_control, "--set", "observability")
    assert ran.returncode == 1
    assert "control.sock" in ran.stderr
    assert not (home / FILES["claude"]).exists()
    assert outcomes(daemon, *without_control, "--set", "runtime") == {"paddock-runtime": "added"}


@pytest.mark.parametrize(
    ("name", "variable", "file"),
    [
        ("claude", "CLAUDE_CONFIG_DIR", ".claude.json"),
        ("codex", "CODEX_HOME", "config.toml"),
        ("gemini", "GEMINI_CLI_HOME", ".gemini/settings.json"),
        ("opencode", "XDG_CONFIG_HOME", "opencode/opencode.json"),
    ],
)
def test_a_moved_file_is_followed(daemon, paddock, home, name, variable, file):
    daemon.add_scripted()
    paddock("harness", name, env={variable: str(home / "moved")})
    assert [path for path in home.rglob("*") if path.is_file()] == [home / "moved" / file]
    paddock("harness", name, env={variable: ""})
    assert list(entries(home, name)) == ["scripted"]


def test_another_file_is_edited_on_its_own(daemon, paddock, home):
    daemon.add_scripted()
    mine = write(home, "codex", 'mcp_servers.scripted.command = "x"')
    paddock("harness", "codex", "--replace", "--file", home / "other.toml")
    assert "paddock-connect" in (home / "other.toml").read_text()
    assert mine.read_text() == 'mcp_servers.scripted.command = "x"'


def test_only_sets_leaves_the_direct_entries_out(daemon, paddock, home):
    daemon.add_scripted()
    paddock("harness", "claude")
    paddock("harness", "claude", "--only-sets", status=2)
    paddock("harness", "claude", "--set", "runtime", "--only-sets")
    assert list(entries(home, "claude")) == ["paddock-runtime"]


def test_a_directory_that_a_harness_would_expand_is_refused(daemon, home):
    (home / "$USER").symlink_to(daemon.runtime_dir)
    ran = daemon.cli("harness", "gemini", "--runtime-dir", home / "$USER")
    assert ran.returncode == 1
    assert "may take $USER for a variable" in ran.stderr


def test_files_are_written_with_the_rights_of_the_owner_of_home(daemon, scratch):
    daemon.add_scripted()
    theirs, closed = scratch / "theirs", scratch / "closed"
    theirs.mkdir()
    closed.mkdir(mode=0o555)
    scratch.chmod(0o755)
    owner = os.geteuid() or 12345
    os.chown(theirs, owner, -1)
    env = {"HOME": str(theirs)}
    assert daemon.cli("harness", "codex", env=env).returncode == 0
    assert [path.stat().st_uid for path in theirs.rglob("*")] == [owner, owner]

    (theirs / ".claude.json").symlink_to(closed / "target")
    assert "Permission denied" in daemon.cli("harness", "claude", env=env).stderr
    assert list(closed.iterdir()) == []


WITHOUT_IMPORTS_AS_OWNER = """
import os, sys
def refuse(event, details):
    if event == "import" and os.geteuid() != 0:
        sys.exit(f"{details[0]} was imported with the owner's rights")
sys.addaudithook(refuse)
from paddock_agent.cli.main import main
main()
"""


@needs_root
@pytest.mark.parametrize("name", FILES)
def test_the_owner_of_home_need_not_be_able_to_read_python(daemon, scratch, name):
    daemon.add_scripted()
    home = scratch / "theirs"
    (home / "project/.git").mkdir(parents=True)
    (home / ".env").write_text("REGION=north\n")
    (home / ".mcp.json").write_text('{"mcpServers": {"other": {"command": "other"}}}')
    scratch.chmod(0o755)
    os.chown(home, 12345, -1)
    command = [sys.executable, "-c", WITHOUT_IMPORTS_AS_OWNER, "harness", name, "--replace"]
    env = {"HOME": str(home), "PADDOCK_RUNTIME_DIR": str(daemon.runtime_dir), "PATH": str(BIN)}
    for _ in "first", "again":
        done = subprocess.run(
            command, env=env, cwd=home / "project", capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
    assert "scripted" in entries(home, name)


@pytest.mark.parametrize("name", FILES)
def test_remove_takes_out_paddocks_entries_alone_and_needs_no_daemon(daemon, home, name):
    own = {"type": "local", "command": ["cat"]} if name == "opencode" else {"command": "cat"}
    text = json.dumps({HARNESSES[name].servers_key: {"own": own}})
    write(home, name, '[mcp_servers.own]\ncommand = "cat"\n' if name == "codex" else text)
    daemon.add_scripted()
    outcomes(daemon, name, "--set", "runtime")
    remove = name, "--remove", "--runtime-dir", home / "no-daemon"
    assert outcomes(daemon, *remove) == {"scripted": "removed", "paddock-runtime": "removed"}
    assert entries(home, name) == {"own": own}
    assert outcomes(daemon, *remove) == {}
