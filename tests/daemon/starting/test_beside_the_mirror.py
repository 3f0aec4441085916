"""The listings of a server without material are kept where snapshots and images include them."""

import shutil

import pytest

from tests.daemon.starting.test_remembering import TOKEN, WITH_TOKEN
from tests.support.daemon import Daemon, data
from tests.support.shared_daemon import Tenant
from tests.support.sleeper import Sleeper


@pytest.fixture
def disk(scratch):
    return scratch / "disk"


@pytest.fixture
def daemon(scratch, disk):
    with Daemon(scratch / "daemon", "--mirror", disk / "servers.json") as daemon:
        yield daemon


def add(daemon, scratch, name, **fields):
    return Sleeper(Tenant(daemon), scratch / name, fields={"name": name, **fields}).check()


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_reboot_a_copy_and_a_fork_keep_them_and_never_have_a_key(daemon, scratch, disk):
    plain, keyed = add(daemon, scratch, "plain"), add(daemon, scratch, "keyed", **WITH_TOKEN)
    assert keyed.file.exists()
    assert not [path for path in files_in(disk) if TOKEN.encode() in path.read_bytes()]

    # In an image, every file is a copy.
    shutil.copy2(plain.script, scratch / "copy").replace(plain.script)
    daemon.reboot()
    assert (daemon.harness("plain").tool_names(), plain.starts) == (["count"], 1)
    data(daemon.api.post("fork", json={"environmentId": "child"}))
    daemon.reconnect()
    assert (daemon.harness("plain").tool_names(), plain.starts) == (["count"], 1)

    plain.script.write_text(plain.script.read_text() + "\n")
    assert (daemon.harness("plain").tool_names(), plain.starts) == (["count"], 2)


@pytest.mark.parametrize("change", ["key", "remote", "delete"])
def test_the_file_goes_when_the_server_may_no_longer_have_one(daemon, scratch, disk, change):
    server = add(daemon, scratch, "plain")
    assert len(files_in(disk)) == 2
    if change == "delete":
        assert daemon.api.delete(server.path).is_success
    elif change == "key":
        data(daemon.api.patch(f"{server.path}/config", json=WITH_TOKEN))
        assert server.check().file.exists()
    else:
        remote = {"transport": "http", "url": "http://127.0.0.1:9/", "command": None, "args": None}
        data(daemon.api.patch(f"{server.path}/config", json=remote))
    assert files_in(disk) == [disk / "servers.json"]


@pytest.mark.parametrize("fault", ["writable", "link"])
def test_a_folder_that_others_could_fill_is_neither_read_nor_emptied(daemon, scratch, disk, fault):
    server, folder = add(daemon, scratch, "plain"), disk / "servers.json.remembered"
    daemon.stop()
    if fault == "link":
        folder.symlink_to(folder.rename(scratch / "elsewhere"))
    else:
        folder.chmod(0o1777)
    (folder / "bystander").touch()
    daemon.start()
    assert (daemon.harness("plain").tool_names(), server.starts) == (["count"], 2)
    assert server.check().file.exists()
    assert (folder / "bystander").exists()
