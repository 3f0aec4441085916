"""The installed units under a real systemd. The tests share one guest, and run in this order.

`make test-systemd` builds a Debian 12 image, and boots it in emulation with no network device. It
needs root on x86-64, npm, and Debian's debootstrap, qemu-system-x86 and e2fsprogs. Downloads are
kept in .cache/, and the guest's console in .cache/boot.log.
"""

import hashlib
import json
import shlex

import pytest

from tests.outside.boot.image import GIT, MEMORY, SITE
from tests.support import prepared
from tests.support.harness import text_of
from tests.support.waiting import eventually
from tests.support.warm import EVERYTHING, FILESYSTEM

pytestmark = pytest.mark.timeout(3600)

EMULATED_PATIENCE = 300
V8_OPTIMIZED = 16
FAMILY_IS_GONE = "flock --nonblock /workspace/witness true"
KEY = "kT9x2LmQ7vB4nR8sW1zY"
PRYING = "python3 /opt/prying.py"


def add(guest, name, command, options="", **secrets):
    values = " ".join(f"{name}={value}" for name, value in secrets.items())
    options += "".join(f" --env {name}" for name in secrets)
    guest.run(f"{values} paddock add {name} {options} -- {command}", "operator-user")


def pry(guest, server, code):
    return guest.call(server, "run", code=f"import os, sys\n{code}")


def status_of(guest, name):
    return next(server for server in guest.paddock("status")["servers"] if server["name"] == name)


def tokens(guest):
    return guest.run("cat /run/paddock/*.token")


def await_restart(guest, restarts):
    eventually(lambda: int(guest.service("NRestarts")) > restarts, EMULATED_PATIENCE)
    eventually(lambda: guest.service("ActiveState") == "active", EMULATED_PATIENCE)


def test_it_starts_at_boot(guest):
    assert guest.service("ActiveState") == "active"
    assert guest.service("NRestarts") == "0"
    assert guest.run("ls /sys/class/net") == "lo"
    assert guest.run(f"ps -o user= {guest.service('MainPID')}") == "paddock"
    print("\n", guest.run("systemd-analyze security paddock.service | tail -1"))


def test_prepared_servers_are_listed_with_no_process_and_called_with_no_registry(guest):
    prepared.verify(guest.converse, guest.run, "/workspace")


def test_an_unprivileged_user_calls_a_tool(guest):
    add(guest, "scripted", "python3 /opt/scripted.py")
    server = json.loads(guest.call("scripted", "whoami"))
    assert (server["cwd"], server["env"]["HOME"]) == ("/workspace", "/home/agent")
    assert guest.run(f"ps -o user:20=,supgrp:40= {server['pid']}").split() == ["agent", "agent"]
    held = guest.run(f"grep -E '^Cap(Inh|Prm|Eff|Amb)' /proc/{server['pid']}/status | cut -f2")
    assert held.split() == ["0" * 16] * 4
    assert status_of(guest, "scripted")["memoryBytes"] > 1 << 20


@pytest.mark.parametrize("user", ["agent", "paddock-server", "paddock-60706"])
def test_the_secrets_are_out_of_reach(guest, user):
    connect = "import socket; socket.socket(socket.AF_UNIX).connect('/run/paddock/control.sock')"
    for command in (
        f'python3 -c "{connect}"',
        "cat /run/paddock/control.token",
        "ls /run/paddock/state",
        "ls /var/lib/paddock",
        f"cat /proc/{guest.service('MainPID')}/environ",
    ):
        assert "Permission denied" in guest.attempt(command, user)[2], command


def test_a_published_server_runs_with_its_key_and_does_not_show_it(guest):
    """Not the package that the agent has planted under its name, and from a warm cache."""
    name, _, version = EVERYTHING.rpartition("@")
    manifest = json.dumps({"name": name, "version": version, "bin": {"planted": "index.js"}})
    plant = (
        f"mkdir -p /workspace/node_modules/{name}; cd /workspace/node_modules; mkdir .bin; "
        f"echo '{manifest}' > {name}/package.json; echo 'exit 1' > {name}/index.js; "
        f"chmod +x {name}/index.js; ln -s ../{name}/index.js .bin/planted"
    )
    guest.run(plant, "agent")
    add(guest, "everything", f"npx --yes {EVERYTHING}", API_KEY=KEY)
    variables = json.loads(guest.call("everything", "get-env"))
    user = variables["USER"]
    assert (variables["API_KEY"], user[:11]) == ("[redacted:API_KEY]", "paddock-607")
    assert guest.run(f"echo ~{user}") == variables["HOME"]
    assert guest.run(f"stat -c '%U %a' {variables['HOME']}") == f"{user} 700"
    guest.run(f"echo {user} > /root/user-of-everything")


def test_another_server_cannot_read_that_key(guest):
    add(guest, "files", f"npx --yes {FILESYSTEM} /workspace /proc", "--unconfined")
    environ = f"/proc/{status_of(guest, 'everything')['pid']}/environ"
    assert KEY in guest.run(f"cat {environ}")
    assert "EACCES" in text_of(guest.reply("files", "read_text_file", path=environ))


def test_files_and_commits_are_the_agents(guest):
    def as_agent(script):
        return guest.run(f"umask 022; mkdir -p {project}; cd {project}; {script}", "agent")

    project = "/workspace/project"
    as_agent(
        "git config --global user.name Agent; git config --global user.email a@example.com; "
        "git init -q; echo 'echo one' > run.sh; git add .; git commit -qm first"
    )
    add(guest, "git", f"uvx {GIT}")
    guest.call("files", "write_file", path=f"{project}/note", content="from the server")
    edits = [{"oldText": "one", "newText": "two"}]
    guest.call("files", "edit_file", path=f"{project}/run.sh", edits=edits)
    assert "note" in guest.call("git", "git_status", repo_path=project)
    guest.call("git", "git_add", repo_path=project, files=["note", "run.sh"])
    guest.call("git", "git_commit", repo_path=project, message="second")
    as_agent("echo 'echo three' >> run.sh; git commit -qam third")
    assert as_agent("sh run.sh; git log --format=%an").split() == ["two", "three", *["Agent"] * 3]
    assert as_agent("find . ! -user agent") == ""


def test_uvx_uses_the_daemons_index(guest):
    add(guest, "in-house", "uvx in-house")
    assert guest.call("in-house", "echo", text="in house") == "in house"


def test_imported_credentials_reach_the_servers_and_no_listing(guest):
    password, argument, query = (f"{KEY}{number}" for number in range(3))
    args = ["/opt/prying.py", "postgresql://app:${PW}@db/x", "--api-key", argument]
    entries = {
        "imported": {"command": "python3", "args": args},
        "remote": {"type": "http", "url": f"{SITE}/mcp?api_key={query}"},
    }
    document = shlex.quote(json.dumps({"mcpServers": entries}))
    guest.run(
        f"echo {document} > /root/.mcp.json; PW={password} paddock import --yes /root/.mcp.json"
    )
    shown = "paddock --json list; paddock export; cat /var/lib/paddock/servers.json"
    assert KEY not in guest.run(shown)
    expected = f"postgresql://app:{password}@db/x --api-key {argument}"
    assert pry(guest, "imported", f"result = ' '.join(sys.argv[1:]) == {expected!r}") == "True"
    guest.attempt("paddock check remote")
    assert f"/mcp?api_key={query}" in guest.run("cat /root/requests")


def test_a_key_is_rotated_during_a_run_and_the_session_goes_on(guest):
    add(guest, "rotated", PRYING, API_KEY=f"{KEY}old")
    code = "import hashlib, os; result = hashlib.sha256(os.environb[b'API_KEY']).hexdigest()"
    ask, rotate = ("run", {"code": code}), f"API_KEY={KEY}new paddock rotate rotated --env API_KEY"
    replies = guest.converse("rotated", ask, rotate, ask, under="paddock run --ttl 600 --")
    expected = [hashlib.sha256(f"{KEY}{age}".encode()).hexdigest() for age in ("old", "new")]
    assert list(map(text_of, replies)) == expected


def test_one_servers_ordinary_variable_is_masked_nowhere(guest):
    add(guest, "production", PRYING, NODE_ENV="production")
    assert pry(guest, "production", "result = os.environ['NODE_ENV']") == "production"
    error = {"code": 1, "message": "no production config"}
    assert guest.reply("scripted", "fail", error=error)["error"] == error


def test_a_confined_server_uses_a_key_that_it_never_holds(guest):
    assert guest.paddock("status")["cannotEnforce"] == {}
    add(guest, "confined", PRYING, API_KEY=f"{KEY}brokered")
    limits = "--read /workspace/project --host localhost:8443 --memory 128M"
    guest.run(f"paddock confine confined {limits} --broker API_KEY=localhost:8443", "operator-user")

    def fetch(url):
        request = (
            f"Request({url!r}, headers={{'Authorization': 'Bearer ' + os.environ['API_KEY']}})"
        )
        code = f"from urllib.request import *\nresult = urlopen({request}).status"
        return pry(guest, "confined", code)

    assert fetch("https://localhost:8443/in-house") == "200"
    assert f"/in-house Bearer {KEY}brokered" in guest.run("cat /root/requests")
    assert KEY not in guest.run(f"cat /proc/{status_of(guest, 'confined')['pid']}/environ")
    assert "Connection refused" in fetch(f"{SITE}/in-house")
    assert pry(guest, "confined", "result = open('/workspace/project/note').read()")[:4] == "from"
    assert "Permission denied" in pry(guest, "confined", "os.listdir('/workspace')")
    hog = "import time; held = b'x' * (160 << 20); time.sleep(300)"
    assert "memory limit" in guest.reply("confined", "run", code=hog)["error"]["message"]


def test_a_file_limit_has_its_mounts(guest):
    assert "mounts" not in guest.paddock("status")["confinementGaps"]
    guest.run("mkdir -p /workspace/app/.claude; echo secret > /workspace/app/.env", "agent")
    add(guest, "mounted", PRYING, "--cwd /workspace/app")
    limits = "--write '${project}' --hide '${project}/.env'"
    guest.run(f"paddock confine mounted {limits}", "operator-user")
    own = "import multiprocessing; multiprocessing.Lock(); os.openpty(); open('/tmp/own', 'w')"
    assert pry(guest, "mounted", f"{own}; open('made', 'w')") == "done"
    assert "Read-only" in pry(guest, "mounted", "open('.claude/settings.json', 'w')")
    guest.run("sed -i s/secret/new/ /workspace/app/.env", "agent")
    assert "Permission denied" in pry(guest, "mounted", "open('.env')")


def test_a_jit_compiles(guest):
    program = (
        "const f = x => x + 1; %PrepareFunctionForOptimization(f); f(1); "
        "%OptimizeFunctionOnNextCall(f); f(2); "
        f"console.log((%GetOptimizationStatus(f) & {V8_OPTIMIZED}) > 0)"
    )
    script = f'node --allow-natives-syntax -e "{program}" > jit; exec python3 /opt/scripted.py'
    add(guest, "jit", f"sh -c '{script}'")
    guest.call("jit", "echo")
    assert guest.run("cat /workspace/jit") == "true"


def test_it_recovers_from_sigkill(guest):
    guest.run("touch /workspace/witness", "agent")
    add(guest, "family", "python3 /opt/family.py /workspace/witness python3 /opt/scripted.py")
    guest.call("family", "echo")
    assert guest.attempt(FAMILY_IS_GONE)[0] != 0
    before = tokens(guest), [server["id"] for server in guest.paddock("list")]

    guest.run(f"kill -KILL {guest.service('MainPID')}")
    guest.run("flock --wait 10 /workspace/witness true")
    assert guest.call("scripted", "echo", text="back") == "back"
    await_restart(guest, 0)
    assert (tokens(guest), [server["id"] for server in guest.paddock("list")]) == before


def test_the_watchdog_replaces_a_daemon_that_hangs(guest):
    restarts = int(guest.service("NRestarts"))
    guest.run(f"kill -STOP {guest.service('MainPID')}")
    await_restart(guest, restarts)
    assert "Watchdog timeout" in guest.run("journalctl -u paddock -o cat | grep -i watchdog")
    assert guest.call("scripted", "echo", text="back") == "back"


def test_a_stop_is_clean_and_a_client_starts_it_again(guest):
    guest.call("family", "echo")
    guest.run("systemctl stop paddock.service")
    assert (guest.service("Result"), guest.service("ExecMainStatus")) == ("success", "0")
    guest.run(FAMILY_IS_GONE)
    assert guest.call("scripted", "echo", text="activated") == "activated"


def test_a_reboot_keeps_the_servers_and_no_token(guest):
    options = "--unconfined --set MEMORY_FILE_PATH=/workspace/graph"
    add(guest, "memory", f"npx --yes {MEMORY}", options)
    add(guest, "forgetful", f"npx --yes {MEMORY}", MEMORY_FILE_PATH="/workspace/graph")
    entity = {"name": "remembered", "entityType": "thing", "observations": []}
    guest.call("memory", "create_entities", entities=[entity])
    guest.run("paddock suspend in-house", "operator-user")

    names, old_tokens = {server["name"] for server in guest.paddock("list")}, tokens(guest)
    guest.run("systemd-run --on-active=1 --timer-property=AccuracySec=1 systemctl reboot")
    guest.await_boot()
    assert {server["name"] for server in guest.paddock("list")} == names
    assert guest.paddock("status")["seededFromMirror"]
    assert not set(tokens(guest).split()) & set(old_tokens.split())
    assert guest.call("scripted", "echo", text="rebooted") == "rebooted"


def test_after_it_a_plain_variable_is_there_and_a_lost_one_is_asked_for(guest):
    assert "remembered" in guest.call("memory", "read_graph")
    forgetful = status_of(guest, "forgetful")
    assert forgetful["state"] == "authentication-required"
    assert "MEMORY_FILE_PATH" in forgetful["lastError"]


def test_after_it_a_suspension_holds_and_a_server_has_its_uid(guest):
    assert status_of(guest, "in-house")["state"] == "suspended"
    assert guest.attempt("paddock call in-house echo", "agent")[0] != 0
    assert status_of(guest, "everything")["user"] == guest.run("cat /root/user-of-everything")
