"""A server with a file limit, as an unprivileged user, tries what it should not be able to do."""

import itertools
import os
from pathlib import Path

import psutil
import pytest

from tests.support.seccomp import without
from tests.support.users import (
    AGENT,
    confine,
    needs_root,
    open_sandbox,
    pry,
    run_as,
    whoami,
)

pytestmark = needs_root

KEY = "kT9x2LmQ7vB4nR8sW1zY"
names = (f"prying-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def sandbox():
    # Not in /tmp, where a server finds only what is listed.
    with open_sandbox(parent="/var/tmp") as sandbox:
        # Every user may use these, so that only the limit can refuse them.
        sandbox.as_agent(
            "mkdir in out; echo -n listed > in/file; echo -n unlisted > other; chmod -R a+rwX *"
        )
        yield sandbox


@pytest.fixture(scope="module")
def daemon(sandbox):
    with sandbox.daemon() as daemon:
        yield daemon


def confined(sandbox, daemon, key=None, **files):
    server = daemon.add(next(names), **sandbox.server("prying", key=key))
    files = files or {"read": ["in"], "write": ["out"]}
    paths = {part: [str(sandbox.workspace / name) for name in files[part]] for part in files}
    confine(daemon, server, files=paths)
    return server


@pytest.fixture(scope="module", params=[None, KEY], ids=["agent", "private"])
def harness(request, sandbox, daemon):
    harness = daemon.harness(confined(sandbox, daemon, request.param)["name"])
    pry(harness, f"os.chdir('{sandbox.workspace}')")
    return harness


def test_it_uses_what_is_listed_and_what_is_its_own(harness):
    assert pry(harness, "result = open('in/file').read()") == "listed"
    moves = "mkdir out/a; echo x > out/a/f; mv out/a/f out/f; rm -r out/a out/f"
    own = "echo x > ~/f; ln ~/f $(mktemp -d)/f; cat /etc/passwd > /dev/null; echo x > /dev/stderr"
    code = f"result = subprocess.run(['sh', '-ec', '{moves}; {own}']).returncode"
    assert pry(harness, code) == "0"


@pytest.mark.parametrize(
    "code",
    [
        "open('other')",
        "os.listdir('.')",
        "open('out/../other')",
        "open('in/file', 'a')",
        "open('in/new', 'w')",
        "os.remove('in/file')",
        "os.rename('other', 'out/taken')",
        "os.link('other', 'out/hard')",
        "os.symlink('../other', link := f'out/link{os.getpid()}'); open(link)",
        "open('/proc/self/cwd/other')",
        "open(f'/proc/self/root{os.getcwd()}/other')",
        "open(f'/proc/self/fd/{os.open(\"other\", os.O_PATH)}')",
        "os.listdir('/var/tmp')",
    ],
)
def test_it_reaches_nothing_else(harness, code):
    outcome = pry(harness, code)
    assert "Permission denied" in outcome or "Invalid cross-device link" in outcome


def test_a_child_in_a_session_of_its_own_is_bound_too(harness):
    code = "result = subprocess.getoutput('setsid --fork --wait cat in/file other')"
    assert pry(harness, code) == "listedcat: other: Permission denied"


def test_an_unconfined_process_of_its_own_user_is_no_way_round(sandbox, daemon):
    daemon.add("free", **sandbox.server("scripted"))
    pid = whoami(daemon.harness("free"))["pid"]
    harness = daemon.harness(confined(sandbox, daemon)["name"])
    assert pry(harness, "result = os.getuid()") == str(AGENT.uid)
    for part in "cwd/other", f"root{sandbox.workspace}/other", "environ", "mem", "fd/0":
        assert run_as(AGENT.uid, f"exec < /proc/{pid}/{part}").returncode == 0
        assert pry(harness, f"open('/proc/{pid}/{part}')").startswith("PermissionError"), part
    assert pry(harness, f"os.listdir('{sandbox.agent_home}')").startswith("PermissionError")


def test_its_home_lasts_and_its_temporary_folder_does_not(sandbox, daemon):
    server = confined(sandbox, daemon)
    harness = daemon.harness(server["name"])
    places = "places = [os.environ[name] + '/kept' for name in ('HOME', 'TMPDIR')]\n"
    pid = pry(harness, places + "[open(each, 'w') for each in places]; result = os.getpid()")
    keeper = psutil.Process(int(pid)).parent()
    assert (keeper.ppid(), len(keeper.children(recursive=True))) == (daemon.process.pid, 1)
    assert daemon.api.post(f"mcp-servers/{server['id']}/restart").is_success
    assert pry(harness, places + "result = list(map(os.path.exists, places))") == "[True, False]"


def test_a_home_that_the_agent_could_write_is_left_when_the_server_gets_a_key(sandbox, daemon):
    server = confined(sandbox, daemon)
    before = Path(daemon.status(server)["home"])
    assert daemon.check(server)["status"] == "connected"
    daemon.put(server, material={"env": {"API_KEY": KEY}})
    assert daemon.check(server)["status"] == "connected"
    after = Path(daemon.status(server)["home"])
    assert before.stat().st_uid == AGENT.uid != after.stat().st_uid


def test_a_listed_path_cannot_be_turned_into_a_link(sandbox, daemon):
    server = confined(sandbox, daemon, write=["later"])
    later = sandbox.workspace / "later"
    sandbox.as_agent("ln -s / later")
    assert f"leads through the link {later}" in daemon.check(server)["message"]
    later.unlink()
    os.symlink("out", later)
    assert daemon.check(server)["status"] == "connected"


def test_a_workspace_in_a_system_folder_is_closed_too(scratch):
    script = "mkdir -p src/app tool; echo -n open > tool/file; ln -s src/app link; chmod 755 ."
    run_as(0, script, cwd=scratch, check=True)
    with (
        open_sandbox({"/opt": scratch}) as sandbox,
        sandbox.daemon("--workdir", "/opt/src/app") as daemon,
    ):
        harness = daemon.harness(confined(sandbox, daemon, read=[])["name"])
        assert pry(harness, "result = open('/opt/tool/file').read()") == "open"
        assert pry(harness, "os.listdir('/opt/src/app')").startswith("PermissionError")


@pytest.mark.parametrize(
    ("lacking", "part", "limit", "cause"),
    [
        ("landlock", "files", {}, "needs Landlock"),
        ("namespaces", "network", {"allow": []}, "needs user and network namespaces"),
    ],
)
def test_without_the_means_the_server_does_not_start(daemon, lacking, part, limit, cause):
    assert daemon.status()["cannotEnforce"] == {}
    with open_sandbox() as sandbox, sandbox.daemon(launcher=without(lacking)) as poorer:
        server = poorer.add("toucher", command="touch", args=["ran"])
        confine(poorer, server, **{part: limit})
        check = poorer.check(server)
        assert check["status"] == "unavailable"
        assert cause in check["message"]
        remedy = {"action": "lift_limit", "server": "toucher", "values": [part]}
        assert poorer.get(server, "tools")["remedy"] == remedy
        assert not (sandbox.workspace / "ran").exists()
        ((named, why),) = poorer.status()["cannotEnforce"].items()
        assert named == part and cause in why
