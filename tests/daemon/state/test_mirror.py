import json
import os
import shutil

import pytest

from tests.support.daemon import Daemon, data, definition, deny, error

SECRET = {"env": {"KEY": "only-in-the-database"}}


@pytest.fixture
def mirror(scratch):
    return scratch / "rootfs" / "servers.json"


@pytest.fixture
def daemon(start_daemon, mirror):
    return start_daemon("--mirror", mirror)


def exported(daemon):
    return data(daemon.api.get("mcp-config"))


def mirrored(mirror):
    """Without the tenancies, whose keys are random."""
    document = json.loads(mirror.read_text())
    for server in document["servers"]:
        server.pop("tenancy", None)
    return document


def test_the_mirror_follows_each_change_and_holds_no_secret(daemon, mirror):
    server = daemon.add("git", command="true", material=SECRET)
    daemon.put_settings(server, isolation="session")
    settings = {"settings": {"isolation": "session", "pinTools": False, "install": "locked"}}
    settings["materialNames"] = {"env": ["KEY"]}
    expected = {"version": 1, "servers": [definition("git", command="true") | settings]}
    assert mirrored(mirror) == expected
    mirror.write_text("an old one")
    daemon.put(server)
    assert mirrored(mirror) == expected
    daemon.api.delete(f"mcp-servers/{server['id']}")
    assert json.loads(mirror.read_text())["servers"] == []


@pytest.mark.parametrize("running", [True, False])
def test_an_old_mirror_put_back_changes_nothing(daemon, mirror, running):
    server = daemon.add("git", command="true", material=SECRET)
    snapshot = mirror.read_bytes()
    current = daemon.put(server, toolPolicy=deny("push"))
    if running:
        rollback = data(daemon.api.post("rollbacks"), 201)
        mirror.write_bytes(snapshot)
        daemon.api.delete(f"rollbacks/{rollback['id']}")
    else:
        daemon.stop()
        mirror.write_bytes(snapshot)
        daemon.start()
    assert daemon.get(server) == current
    assert mirrored(mirror)["servers"][0]["toolPolicy"] == deny("push")
    assert daemon.status()["seededFromMirror"] is False


def test_after_a_rollback_that_reboots_export_and_apply_restore_the_policy(daemon, mirror):
    server = daemon.add("git", command="true", material=SECRET)
    snapshot = mirror.read_bytes()
    daemon.put(server, toolPolicy=deny("push"))
    saved = exported(daemon)
    mirror.write_bytes(b"\xef\xbb\xbf" + snapshot.replace(b"\n", b"\r\n"))

    daemon.reboot()

    (seeded,) = data(daemon.api.get("mcp-servers"))
    assert seeded == server | {"id": seeded["id"], "credentialConfigured": False}
    assert seeded["id"] != server["id"]
    assert daemon.status()["seededFromMirror"] is True
    assert data(daemon.api.put("mcp-config", json=saved))["updated"] == ["git"]
    assert daemon.get(seeded)["toolPolicy"] == deny("push")


def link_to_a_copy(make_link):
    def tamper(mirror):
        mirror.rename(mirror.with_name("copy"))
        make_link(mirror.with_name("copy"), mirror)

    return tamper


def rewritten(old, new):
    return lambda mirror: mirror.write_text(mirror.read_text().replace(old, new))


TAMPERING = [
    (rewritten("}]}", ""), "not valid JSON"),
    (rewritten('"version": 1', '"version": 2'), "format 1"),
    (rewritten('"planted"', '"Planted"'), "servers[0].name"),
    (rewritten('"enabled"', '"material": {}, "enabled"'), "material"),
    (link_to_a_copy(os.symlink), "link"),
    (link_to_a_copy(os.link), "link"),
    (lambda mirror: mirror.chmod(0o666), "other users can write"),
    (lambda mirror: mirror.parent.chmod(0o770), "other users can write"),
    pytest.param(
        lambda mirror: os.chown(mirror, 65534, -1),
        "another user",
        marks=pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away"),
    ),
]


@pytest.mark.parametrize(("tamper", "cause"), TAMPERING)
def test_a_corrupt_or_planted_mirror_stops_the_start_untouched(scratch, mirror, tamper, cause):
    planted = definition("planted", command="touch", args=[str(scratch / "ran")])
    mirror.parent.mkdir(0o700)
    mirror.write_text(json.dumps({"version": 1, "servers": [planted]}))
    mirror.chmod(0o600)
    tamper(mirror)
    before = mirror.read_bytes()

    for _ in range(2):
        message = Daemon(scratch / "daemon", "--mirror", mirror).refusal_to_start()
        assert str(mirror) in message
        assert cause in message
    assert mirror.read_bytes() == before
    assert not (scratch / "ran").exists()


def test_a_change_stands_when_the_mirror_cannot_be_written(daemon, mirror):
    shutil.rmtree(mirror.parent)
    mirror.parent.touch()
    server = daemon.add("git", command="true")
    assert daemon.status()["mirrorStale"] is True
    mirror.parent.unlink()
    daemon.put(server)
    assert daemon.status()["mirrorStale"] is False
    assert mirrored(mirror)["servers"][0]["name"] == "git"


def test_applying_a_configuration_matches_by_name_and_is_all_or_nothing(daemon):
    kept, changed, _ = (daemon.add(n, command="true", material=SECRET) for n in ("a", "b", "c"))
    before = exported(daemon)
    wanted = [
        before["servers"][0],
        before["servers"][1] | {"toolPolicy": deny("x")},
        definition("d", command="true"),
    ]
    for flaw in (definition("e"), definition("d", command="false")):
        flawed = daemon.api.put("mcp-config", json={"version": 1, "servers": [*wanted, flaw]})
        assert error(flawed, 400, "invalid_request")["details"]["field"].startswith("servers[3].")
        assert exported(daemon) == before

    applied = data(daemon.api.put("mcp-config", json={"version": 1, "servers": wanted}))

    assert applied.pop("ids").items() > {("a", kept["id"]), ("b", changed["id"])}
    assert applied == {"created": ["d"], "updated": ["b"], "deleted": ["c"], "unchanged": ["a"]}
    assert daemon.get(kept) == kept
    assert daemon.get(changed) == changed | {"revision": 2, "toolPolicy": deny("x")}
    again = data(daemon.api.put("mcp-config", json=exported(daemon)))
    assert again["unchanged"] == ["a", "b", "d"]
