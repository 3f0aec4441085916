"""A person's own daemon keeps its state on disk, and takes over what release 0.2 left in memory."""

import os
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from paddock_agent import runtime
from tests.support.daemon import BIN, SERVERS, Daemon
from tests.support.earlier_release import earlier_release
from tests.support.file_limits import shell
from tests.support.users import PYTHON, confine

KEY = "ghp_" + "Lasting0K" * 4
UID = os.geteuid() or 41010
# The capability lets that user read a checkout or a Python in root's home.
AS_A_PERSON = (
    *("setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
) * (os.geteuid() == 0)

# Ends a takeover before its first operation on a file, then before its second, and so on.
KILLED_AT_EACH_STEP = """
import itertools, os, shutil, sys
from pathlib import Path
from paddock_agent.daemon.personal_state import open_taking_over
from paddock_supervisor.state.mirror import Mirror
from paddock_supervisor.state.store import open_state

original, root = map(Path, sys.argv[1:])
former, lasting = root / "run/state", root / "disk/state"

def take_over():
    store, contents = open_taking_over(
        lasting, former, lambda place: open_state(place, Mirror(None), "local", None)
    )
    store.close()
    return contents.servers[0].material.env

def trail(state):
    return {p.name: p.read_bytes() for p in (state / "audit").rglob("*") if p.is_file()}

for step in itertools.count():
    shutil.rmtree(root, ignore_errors=True)
    shutil.copytree(original, former)
    lasting.parent.mkdir()
    if os.fork() == 0:
        seen = itertools.count()
        changes = "open", "os.rename", "os.remove", "os.rmdir", "os.mkdir"
        sys.addaudithook(lambda name, _: name in changes and next(seen) == step and os._exit(9))
        take_over()
        os._exit(0)
    was_killed = os.wait()[1] == 9 << 8
    assert trail(original), original
    print(take_over()["API_TOKEN"], trail(lasting) == trail(original))
    assert (os.listdir(former.parent), os.listdir(lasting.parent)) == ([], ["state"]), step
    if not was_killed:
        break
"""


class PersonalDaemon(Daemon):
    """`paddock serve` as a person starts it, with `session` as their XDG_RUNTIME_DIR."""

    def __init__(self, home, session, *flags):
        folders = {"HOME": str(home), "XDG_STATE_HOME": "", "XDG_RUNTIME_DIR": str(session)}
        super().__init__(home, *flags, env=folders | {"PADDOCK_MCP_LISTEN": "off"})
        self.runtime_dir = session / "paddock"
        self.state_dir = home / ".local/state/paddock/state"

    @property
    def command(self):
        return [*AS_A_PERSON, str(BIN / "paddock"), "serve", *self.flags]

    def reboot(self):
        self.stop()
        shutil.rmtree(self.runtime_dir)
        self.start()


@pytest.fixture
def personal(scratch):
    with tempfile.TemporaryDirectory(prefix="paddock-", dir="/dev/shm") as session:
        for folder in scratch, session:
            os.chown(folder, UID, -1)
        yield lambda *flags: PersonalDaemon(scratch, Path(session), *flags)


def add_key(daemon):
    return daemon.add("vault", command="vault-mcp", material={"env": {"API_TOKEN": KEY}})


def test_it_takes_over_from_0_2_and_keeps_keys_and_trail_over_a_reboot(personal, tmp_path):
    earlier = personal()
    with earlier_release() as variables:
        earlier.env |= variables
        with earlier:
            server, trail = add_key(earlier), earlier.events()
    former = earlier.runtime_dir / "state"
    shutil.copytree(former, tmp_path / "left")

    with personal() as daemon:
        assert not former.exists()
        daemon.reboot()
        assert daemon.get(server, "credentials") == {"stored": ["API_TOKEN"], "missing": []}
        assert daemon.events()[: len(trail)] == trail != []
        for path in daemon.state_dir.parent, daemon.state_dir, *daemon.state_dir.rglob("*"):
            assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
        assert daemon.status()["setup"]["stateOutlastsReboot"]
        assert (
            "state_in_root_filesystem" not in daemon.cli("doctor", "--json", env=daemon.env).stdout
        )

    script = [sys.executable, "-c", KILLED_AT_EACH_STEP, tmp_path / "left", tmp_path / "trial"]
    outcomes = subprocess.check_output(script, text=True).splitlines()
    assert (len(outcomes) > 20, set(outcomes)) == (True, {f"{KEY} True"})


def test_a_server_that_may_read_home_reads_no_other_servers_key(personal, scratch):
    secrets = scratch / "secrets"
    (secrets / "vault").mkdir(parents=True)
    (secrets / "vault/API_TOKEN").write_text(KEY)
    (scratch / "notes").write_text("shown")
    script = shutil.copy(SERVERS / "prying.py", scratch)
    with personal("--secrets-dir", secrets, "--workdir", scratch) as daemon:
        add_key(daemon)
        server = daemon.add("prying", command=PYTHON, args=["-S", script])

        def files_with_the_key(**files):
            confine(daemon, server, files=files)
            harness = daemon.harness("prying")
            assert shell(harness, "cat notes") == "shown"
            return shell(harness, f"grep -rls {KEY[:12]} . || true").split()

        assert files_with_the_key(read=[str(scratch)]) == []
        assert files_with_the_key(write=[str(scratch)]) == []
        on_purpose = files_with_the_key(read=[str(scratch), str(secrets / "vault")])
        assert on_purpose == ["./secrets/vault/API_TOKEN"]


def test_a_sandboxs_state_stays_in_memory_and_is_not_taken_from_it(personal):
    with personal("--environment", "tenant") as sandboxed:
        server = add_key(sandboxed)
        assert not sandboxed.status()["setup"]["stateOutlastsReboot"]
    assert "Environment tenant" in personal().refusal_to_start()
    assert not sandboxed.state_dir.exists()
    with personal("--environment", "tenant") as sandboxed:
        assert sandboxed.get(server, "credentials")["stored"] == ["API_TOKEN"]


def test_it_takes_another_port_if_the_default_one_is_in_use(personal):
    daemon = personal()
    del daemon.env["PADDOCK_MCP_LISTEN"]
    with socket.socket() as holder:
        # If this fails, some other program holds the port.
        with suppress(OSError):
            holder.bind(("127.0.0.1", 7421))
            holder.listen()
        with daemon:
            url = urlsplit(runtime.read_endpoints(daemon.runtime_dir)["mcpUrl"])
            assert url.port != 7421
            socket.create_connection((url.hostname, url.port)).close()


def test_no_umask_opens_the_folders_that_it_makes(personal):
    umask = os.umask(0o002)
    try:
        with personal() as daemon:
            made = daemon.state_dir, *daemon.state_dir.parents[:3]
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in made} == {0o700}


def test_a_second_state_in_memory_neither_replaces_the_one_on_disk_nor_is_deleted(personal):
    with personal() as daemon:
        server = add_key(daemon)
    with personal("--mirror", "off") as other:
        assert other.status()["servers"] == []
    with personal() as daemon:
        assert daemon.get(server, "credentials")["stored"] == ["API_TOKEN"]
    assert (daemon.runtime_dir / "state/paddock.db").exists()


def test_without_a_home_to_write_to_it_runs_with_its_state_in_memory(personal):
    daemon = personal()
    daemon.env["HOME"] = "/proc/none"
    with daemon:
        assert daemon.status()["setup"]["stateDir"] == str(daemon.runtime_dir / "state")


def test_doctor_only_warns_a_person_of_having_one_user(personal, scratch):
    with personal() as daemon:
        words = "doctor", "--agent-home", scratch
        done = daemon.cli(*words)
        assert (done.returncode, daemon.cli(*words, "--strict").returncode) == (0, 1)
        assert "warning (one_user)" in done.stdout and "sudo" not in done.stdout
