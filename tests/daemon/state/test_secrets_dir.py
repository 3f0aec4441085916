"""`--secrets-dir`: keys come from files, and go only to the destination that they first served."""

import itertools
import json
import os
import pwd
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.confined import answer, confined_sandbox
from tests.support.daemon import BIN, SERVERS, data, definition, error
from tests.support.mock_api import MockApi
from tests.support.users import AGENT, DAEMON, needs_root, pry
from tests.support.waiting import eventually

KEY, NEXT_KEY = "ghp_" + "First0Key" * 4, "ghp_" + "Other1Key" * 4

_versions = itertools.count()


def mount(folder, owner=-1, **files):
    """Write files as Kubernetes does: each name is a link through `..data`, which is swapped."""
    version = folder / f"..{next(_versions)}"
    version.mkdir(parents=True)
    for name, text in files.items():
        (version / name).write_bytes(text.encode())
        (version / name).chmod(0o400)
        os.chown(version / name, owner, -1)
    (folder / "..next").symlink_to(version.name)
    (folder / "..next").rename(folder / "..data")
    for name in files:
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")


@pytest.fixture
def secrets(scratch):
    return scratch / "secrets"


@pytest.fixture
def daemon(start_daemon, scratch, secrets):
    mount(secrets / "vault", API_TOKEN=f"{KEY}\n", UNASKED="x")
    daemon = start_daemon("--secrets-dir", secrets, "--mirror", scratch / "mirror/servers.json")
    apply(daemon, prying())
    return daemon


def prying(*args, name="vault"):
    command = {"command": sys.executable, "args": ["-S", str(SERVERS / "prying.py"), *args]}
    fields = {"materialNames": {"env": ["API_TOKEN"]}, "settings": {"maskResults": False}}
    return definition(name, **command, **fields)


def apply(daemon, *servers):
    data(daemon.api.put("mcp-config", json={"version": 1, "servers": servers}))


def variable(harness, name="API_TOKEN"):
    return pry(harness, f"result = os.environ.get({name!r}, 'unset')")


def status(daemon):
    return daemon.status()["servers"][0]


def test_servers_work_after_a_reboot_or_a_fork_with_no_request(daemon, scratch):
    harness = daemon.harness("vault")
    assert (variable(harness), variable(harness, "UNASKED")) == (KEY, "unset")
    daemon.reboot()
    assert variable(daemon.harness("vault")) == KEY
    data(daemon.api.post("fork", json={"environmentId": "child"}))
    assert variable(daemon.harness("vault")) == KEY
    assert KEY not in daemon.log + (scratch / "mirror/servers.json").read_text()


def test_a_changed_file_is_a_rotation_also_in_a_run_or_while_the_daemon_is_down(daemon, secrets):
    harness = daemon.harness("vault")
    data(daemon.api.post("runs", json={}), 201)
    mount(secrets / "vault", API_TOKEN=f"\ufeff{NEXT_KEY}\r\n")
    eventually(lambda: len(daemon.events("credentials.rotated")) == 2)
    assert (variable(harness), status(daemon)["revision"]) == (NEXT_KEY, 1)

    data(daemon.rotate(status(daemon), env={"API_TOKEN": "given-by-request"}))
    daemon.stop()
    daemon.start()
    assert variable(daemon.harness("vault")) == "given-by-request"
    daemon.stop()
    mount(secrets / "vault", API_TOKEN=KEY)
    daemon.start()
    assert variable(daemon.harness("vault")) == KEY


def test_a_value_that_is_no_credential_waits_for_the_run_to_end(daemon, secrets):
    mount(secrets / "region", REGION="eu")
    apply(daemon, prying(name="region") | {"materialNames": {"env": ["REGION"]}})
    run = data(daemon.api.post("runs", json={}), 201)
    mount(secrets / "region", REGION="us")
    eventually(lambda: daemon.events("credentials.refused"))
    assert variable(daemon.harness("region"), "REGION") == "eu"
    daemon.api.delete(f"runs/{run['id']}")
    eventually(lambda: status(daemon)["revision"] == 2)
    assert variable(daemon.harness("region"), "REGION") == "us"


def test_a_folder_serves_another_destination_only_on_request(daemon):
    def assert_withheld():
        found = status(daemon)
        assert (found["name"], found["missing"]) == ("vault", ["API_TOKEN"])
        assert found["lastErrorRemedy"] == {"action": "take_secret_files", "server": "vault"}

    apply(daemon, prying("edited"))
    assert_withheld()
    apply(daemon)
    daemon.reboot()
    apply(daemon, prying("made again"))
    assert_withheld()
    apply(daemon, prying("renamed", name="other"))
    data(daemon.api.post("fork", json={"environmentId": "child"}))
    daemon.stop()
    daemon.start()
    data(daemon.api.patch("mcp-servers/other/config", json={"name": "vault"}))
    assert_withheld()

    assert daemon.cli("rotate", "vault", "--from-files").returncode == 0
    assert "lastError" not in status(daemon)
    daemon.reboot()
    assert variable(daemon.harness("vault")) == KEY


def test_a_bad_file_is_reported_and_the_stored_key_stays(daemon, secrets):
    file, path = secrets / "vault/API_TOKEN", "mcp-servers/vault/credentials"
    for content in b"", b"\xff\xfe", b"a\0b", b"x" * 9000, b"x" * 10**6, None:
        file.unlink()
        os.mkfifo(file) if content is None else file.write_bytes(content)
        assert daemon.api.put(path, json={"fromFiles": True}).status_code in (400, 409)
    eventually(lambda: daemon.events("credentials.refused"))
    shutil.rmtree(secrets)
    error(daemon.api.put(path, json={"fromFiles": True}), 409, "secret_file_refused")
    assert variable(daemon.harness("vault")) == KEY


def test_headers_and_a_client_secret_come_from_files_too(daemon, secrets, provider, site):
    provider.clients["robot"] = KEY
    mount(secrets / "notes", **{"clientSecret": f"{KEY}\n", "x-team": "blue\n"})
    entry = definition("notes", url=site.url, authentication="oauth", oauth={"clientId": "robot"})
    entry["materialNames"] = {"headers": ["X-Team"], "clientSecret": True}
    apply(daemon, entry | {"settings": {"oauth": {"grant": "client_credentials"}}})
    daemon.reboot()
    assert "result" in daemon.harness("notes").call("read")
    assert site.requests[-1].headers["X-Team"] == "blue"


def test_prepare_reads_no_key_and_keeps_what_each_folder_has_served(daemon, scratch):
    daemon.stop()
    mirror, file = scratch / "mirror/servers.json", scratch / "export.json"
    served = json.loads(mirror.read_text())["secretFolders"]
    file.write_text(json.dumps({"version": 1, "servers": [prying()]}))
    flags = daemon.command[daemon.command.index("serve") + 1 :]
    (prepared,) = json.loads(daemon.cli("prepare", file, "--json", *flags).stdout)
    assert prepared["outcome"] == "not-listed"
    assert json.loads(mirror.read_text())["secretFolders"] == served


def test_without_the_flag_there_are_no_files_to_take(start_daemon):
    daemon = start_daemon()
    apply(daemon, prying())
    reply = daemon.api.put("mcp-servers/vault/credentials", json={"fromFiles": True})
    assert error(reply, 409, "secret_file_refused")
    error(daemon.api.put("mcp-servers/vault/credentials", json={}), 400, "invalid_request")


@pytest.fixture(scope="module")
def among_users():
    """A daemon with the unit's users and capabilities, and its folder of secrets."""
    with tempfile.TemporaryDirectory(prefix="paddock-") as folder:
        os.chmod(folder, 0o755)
        with confined_sandbox(env={"PADDOCK_SECRETS_DIR": folder}) as confined:
            yield confined, Path(folder)


@needs_root
def test_a_replaced_file_rotates_a_brokered_key_with_no_restart(among_users):
    confined, secrets = among_users
    daemon = confined.daemon
    mount(secrets / "brokered", DAEMON.uid, TOKEN=f"{KEY}\n")
    with MockApi(confined.authority) as api:
        limits = {"network": {"allow": [api.host()]}, "broker": {"TOKEN": [api.host()]}}
        entry = definition("brokered", **confined.sandbox.server("visitor"), confinement=limits)
        apply(daemon, entry | {"materialNames": {"env": ["TOKEN"]}})
        harness = daemon.harness("brokered", "http")

        def sent():
            answer(harness, "fetch", url=api.url(), headers={"Authorization": "Bearer $TOKEN"})
            return api.seen[-1].headers["authorization"]

        assert sent() == f"Bearer {KEY}"
        before = status(daemon)["pid"]
        mount(secrets / "brokered", DAEMON.uid, TOKEN=f"{NEXT_KEY}\n")
        eventually(lambda: sent() == f"Bearer {NEXT_KEY}")
        assert status(daemon)["pid"] == before


@needs_root
def test_without_an_agent_user_no_member_of_the_harness_group_may_own_a_file(
    start_daemon, scratch, secrets
):
    member = pwd.getpwnam("nobody")
    scratch.chmod(0o755)
    mount(secrets / "vault", member.pw_uid, API_TOKEN=KEY)
    daemon = start_daemon("--secrets-dir", secrets, "--harness-group", member.pw_gid)
    apply(daemon, prying())
    assert status(daemon)["lastErrorRemedy"] == {"action": "protect_secret_file"}
    mount(secrets / "vault", API_TOKEN=KEY)
    eventually(lambda: "missing" not in status(daemon))


def let_the_agent_read(file):
    entries = (1, 4, -1), (2, 4, AGENT.uid), (4, 0, -1), (16, 4, -1), (32, 0, -1)
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    os.setxattr(file, "system.posix_acl_access", acl)


@needs_root
@pytest.mark.parametrize(
    ("name", "expose"),
    [
        ("anyone", lambda file: file.chmod(0o444)),
        ("group", lambda file: (file.chmod(0o440), os.chown(file, -1, AGENT.uid))),
        ("acl", let_the_agent_read),
        ("folder", lambda file: file.parent.chmod(0o777)),
        ("link", lambda file: os.lchown(file, AGENT.uid, -1)),
    ],
)
def test_a_file_that_the_agent_can_read_or_replace_is_refused(among_users, name, expose):
    confined, secrets = among_users
    daemon = confined.daemon
    mount(secrets / name, DAEMON.uid, API_TOKEN=KEY)
    expose(secrets / name / "API_TOKEN")
    apply(daemon, prying(name=name))
    found = status(daemon)
    assert found["missing"] == ["API_TOKEN"]
    assert found["lastErrorRemedy"] == {"action": "protect_secret_file"}
    if name == "anyone":
        doctor = ["nsenter", "--mount", f"--target={daemon.process.pid}", BIN / "paddock", "doctor"]
        doctor += ["--json", "--runtime-dir", daemon.runtime_dir]
        assert b"secret_file_exposed" in subprocess.run(doctor, capture_output=True).stdout
    told = daemon.harness(name, "http", greet=False).request("initialize")
    assert str(secrets) not in json.dumps(told)

    shutil.rmtree(secrets / name)
    mount(secrets / name, DAEMON.uid, API_TOKEN=KEY)
    eventually(lambda: "missing" not in status(daemon))


def test_a_dry_run_misses_only_the_keys_that_no_file_would_supply(daemon, secrets):
    mount(secrets / "filed", API_TOKEN=KEY)
    servers = [prying("--other-destination"), prying(name="filed"), prying(name="unfiled")]
    body = {"version": 1, "servers": servers}
    found = data(daemon.api.put("mcp-config?dryRun=true", json=body))["consequences"]
    missing = {each["server"] for each in found if each["code"] == "credentials_missing"}
    assert missing == {"vault", "unfiled"}
